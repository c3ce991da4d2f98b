"""Measured memory and start-up."""

import json
import sys

import numpy as np
import pytest

from tests import models
from tests.conftest import GIVEN_DEVICE_LIMITS
from tests.models import make, node, rand

linux = pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured on Linux")


def embedding(rows):
    """One small weight, which the graph repeats into a table."""
    nodes = [node("Tile", ["seed", "times"], ["table"], "expand"), node("Gather", ["table", "x"], ["y"], "lookup")]
    return make(nodes, {"x": np.zeros(4, "i8")}, {"seed": rand(128, 256), "times": np.array([rows // 128, 1])})


@linux
def test_a_small_weight_expanded_into_a_table_fails_on_what_the_process_takes(project):
    project.configure("tolerance = { latency = '200%', mean_latency = 'off' }\ntwin = 'exact'")
    project.test(GIVEN_DEVICE_LIMITS, "conftest.py")
    project.test("@pytest.mark.memory_budget('16 MiB')\ndef test_model(nnperf): nnperf('model.onnx')")
    project.save(embedding(128))
    project.record(in_subprocess=True)
    project.save(embedding(1 << 18))
    result = project.check(in_subprocess=True)
    assert (result.ret, result.verdicts["memory"], result.verdicts["peak_rss_bytes"]) == (1, "pass", "fail")
    assert result.tests[0]["result"]["peak_rss_bytes"] > 256 << 20
    assert result.tests[0]["op_diff"][0]["name"] == "expand"
    assert "mostly from expand" in result.words and "+256 MiB" in result.words
    assert "To size a container, use rss_budget" in result.words


@linux
def test_an_rss_budget(project):
    project.test(GIVEN_DEVICE_LIMITS, "conftest.py")
    project.save(embedding(1 << 16))
    source = "@pytest.mark.rss_budget('{}')\ndef test_model(nnperf): nnperf('model.onnx', baseline=False)"
    project.test(source.format("48 MiB"))
    assert "rss budget was not checked" in project.run().text
    result = project.check(in_subprocess=True)
    assert result.verdicts == {"peak_rss_bytes": "fail"} and "Costliest ops for the rss budget" in result.text
    project.test(source.format("1 GiB"))
    assert project.check(in_subprocess=True).ret == 0
    assert project.check().verdicts == {"peak_rss_bytes": "inconclusive"}  # Hosted in this process, it is unknown.


def with_slow_first_run(project, clock, first_s):
    seen = []

    def seconds(spec):
        is_first = not any(each is spec for each in seen)
        seen.append(spec)
        return first_s if is_first and spec.model == str(project.path / "model.onnx") else 1e-3

    clock.seconds = seconds


@pytest.mark.parametrize(("first_s", "verdict"), [(0.02, "pass"), (1.5, "fail")])
def test_a_slower_start_fails_from_50_ms(project, clock, first_s, verdict):
    project.record_or_copy()
    project.save(models.mlp(seed=1))
    with_slow_first_run(project, clock, first_s)
    result = project.check()
    assert (result.verdicts["startup"], result.verdicts["latency"]) == (verdict, "pass")
    assert verdict == "pass" or "+50.0 ms FAIL" in result.words


def test_a_twin_that_starts_sooner_than_its_model_is_allowed_for(project, clock):
    with_slow_first_run(project, clock, 1.5)
    project.record()
    assert json.loads(project.baseline.read_text())["twin_factors"]["startup"] > 10
    project.save(models.mlp(seed=1))
    project.edit_baseline(lambda data: data["twin_factors"].update(startup=10 * data["twin_factors"]["startup"]))
    assert project.check().verdicts["startup"] != "fail"
