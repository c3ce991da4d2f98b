"""The checks of outputs, and that a new check never fails a test that uses only released features."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from pytest_nnperf import compare
from tests import models
from tests.models import make, node, rand

pytestmark = pytest.mark.quick
V1 = Path(__file__).parents[1] / "release" / "v1"


def not_a_number():
    return make([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 32]}, {"w": np.full((32, 16), np.nan, "f4")})


def test_weights_that_are_all_nan_fail(project):
    project.save(make([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 32]}, {"w": rand(32, 16)}))
    project.record()
    project.save(not_a_number())
    result = project.check()
    assert (result.ret, result.verdicts["finite"]) == (1, "fail") and "hold NaN or infinity: y" in result.words
    assert project.check("--nnperf-tolerance=latency=off,peak_rss_bytes=off").verdicts["finite"] == "fail"
    assert project.check("--nnperf-tolerance=finite=off").ret == 0


def test_an_output_that_was_not_finite_when_recorded_need_not_be(project):
    def masked(seed):
        nodes = [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "low"], ["y"])]
        return make(nodes, {"x": [4, 32]}, {"w": rand(32, 16, seed=seed), "low": np.float32("-inf")})

    project.save(masked(0))
    project.record()
    project.save(masked(1))
    assert project.check().verdicts["finite"] == "pass"


def test_dropping_an_output_does_not_hide_a_larger_model(project):
    def two_heads(width):
        nodes = [node("MatMul", ["x", "a"], ["y"], "main"), node("MatMul", ["x", "b"], ["z"], "aux")]
        return make(nodes, {"x": [4, 32]}, {"a": rand(32, width), "b": rand(32, 256)}, outputs=["y", "z"])

    project.save(two_heads(64))
    project.record()
    project.save(two_heads(256))
    result = project.check("--nnperf-outputs=y")
    assert (result.ret, result.verdicts["outputs"]) == (1, "fail") and "were y, z. Now they are y" in result.words


def nan_mlp():
    model = models.mlp()
    model.graph.initializer[3].CopyFrom(onnx.numpy_helper.from_array(np.full(16, np.inf, "f4"), "b1"))
    return model


def test_nan_outputs_fail_against_a_format_1_baseline(project):
    shutil.copytree(V1 / "baselines", project.path / "baselines")
    project.save(nan_mlp())
    result = project.check()
    assert (result.ret, result.verdicts["finite"]) == (1, "fail") and "hold NaN or infinity: y" in result.words
    project.save(models.mlp())
    assert "now in format 4" in project.record().text
    assert any(key.startswith("fixture") for key in json.loads(project.baseline.read_text())["times"])
    project.save(nan_mlp())
    assert project.check().ret == 1


def test_beside_a_reference_nan_outputs_fail(clock):
    found = compare(models.mlp(), nan_mlp(), device="cpu")
    assert not found.passed and "hold NaN" in found.view()
    assert compare(models.mlp(), nan_mlp(), device="cpu", tolerance={"finite": "off"}).passed
