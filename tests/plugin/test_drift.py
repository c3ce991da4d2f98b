"""Runtime upgrades, and models with no validated twin."""

import json
import re
import sys

import onnxruntime
import pytest

from tests import models
from tests.conftest import checks


@pytest.fixture
def upgraded(project, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.0.0")
    project.record()
    monkeypatch.setattr(onnxruntime, "__version__", "2.0.0")
    return project


def test_an_upgrade_that_keeps_the_speed_passes_and_rewrites_nothing_for_its_time(upgraded):
    result = upgraded.check()
    assert (result.ret, result.verdicts["drift"]) == (0, "pass")
    assert "no baseline was changed" in upgraded.record().text


@pytest.mark.parametrize(("machine", "factor"), [((), 2), (("--nnperf-machine=other",), 1)])
def test_an_update_stores_the_time_without_which_drift_cannot_pass(upgraded, clock, machine, factor):
    clock.factor = factor
    assert "time stored for 2.0.0" in upgraded.record(*machine).text
    assert "drift" not in upgraded.check(*machine).verdicts


def test_a_slower_runtime_fails_with_both_versions_and_the_kernels_that_came_and_went(upgraded, clock):
    def as_if_fused(data):
        (stored,) = data["times"].values()
        stored["kernels"] = {"OneFusedKernel": 1}
        stored["op_times_us"] = [0] * 6

    upgraded.edit_baseline(as_if_fused)
    clock.factor = 2
    result = upgraded.check()
    assert (result.ret, result.verdicts["latency"], result.verdicts["drift"]) == (1, "pass", "fail")
    assert "Recorded on onnxruntime 1.0.0, now on 2.0.0" in result.words
    assert "Kernels that went: 1 OneFusedKernel" in result.words and "Kernels that came: 2 FusedGemm" in result.words


def test_an_upgrade_with_no_time_for_this_machine_is_not_compared_and_shows_no_ratio(upgraded):
    reports = ("--nnperf-report=report.md", "--nnperf-report=report.html", "--junitxml=junit.xml")
    result = upgraded.check("--nnperf-machine=other", "--nnperf-allow-unmeasured=true", *reports)
    result.assert_outcomes(passed=1, warnings=1)
    for check in (checks(result)["drift"], checks(result)["latency"]):
        assert (check["verdict"], check["ratio"]) == ("inconclusive", None)
        assert check["unmeasured"] == "onnxruntime 1.0.0 -> 2.0.0"
    assert "(latency not compared, drift not compared)" in result.words
    for text in (result.words, *((upgraded.path / f"report.{kind}").read_text("utf-8") for kind in ("md", "html"))):
        assert "not compared" in text and "nnperf-baseline-python" in text.replace("\\", "")
        assert not re.search(r"latency [+-]\d", text)
    assert "latency_ratio" not in (upgraded.path / "junit.xml").read_text()
    failed = upgraded.check("--nnperf-machine=other", "--nnperf-fail-on=unmeasured")
    assert failed.ret == 1 and "test_model was not compared against" in failed.words


def test_the_old_side_can_run_in_another_interpreter(project):
    project.save(models.power(2))
    project.record()
    project.save(models.power(2.5))
    result = project.check(f"--nnperf-baseline-python={sys.executable}", in_subprocess=True)
    assert (result.verdicts["latency"], result.tests[0]["op_diff"][0]["name"]) == ("fail", "power")


def test_an_interpreter_that_is_absent_is_an_error(project):
    project.record_or_copy()
    result = project.run("--nnperf-baseline-python=/absent/python", in_subprocess=True)
    assert result.ret == 1 and "baseline_python '/absent/python' cannot be used" in result.text


@pytest.fixture
def unproven(project):
    project.save(models.weight_shaped())
    assert "no validated twin: the model's output shape depends on its weights" in project.record().text
    assert list(project.files()) == ["test_it/test_model.json"]
    return project


def test_with_no_twin_drift_is_checked_in_its_place(unproven, clock):
    unproven.save(models.weight_shaped(seed=1))
    result = unproven.check()
    assert result.ret == 0 and "latency" not in result.verdicts
    assert "drift is checked in its place" in result.words and "reference=" in result.words
    clock.factor = 2
    assert unproven.check().verdicts["drift"] == "fail"


def test_with_no_twin_and_no_time_only_the_very_same_model_passes(unproven):
    assert unproven.check("--nnperf-machine=other").verdicts["latency"] == "pass"
    unproven.save(models.weight_shaped(seed=1))
    result = unproven.check("--nnperf-machine=other")
    assert (result.ret, result.verdicts["latency"]) == (1, "missing")
    assert "reference=" in result.words and '"off"' in result.words
    assert unproven.check("--nnperf-machine=other", "--nnperf-tolerance=latency=off").ret == 0


def test_a_twin_that_runs_at_another_speed_is_not_proven(project, clock):
    clock.seconds = lambda spec: 1e-3 if spec.model == str(project.path / "model.onnx") else 2e-3
    assert "time changes by +100.0%" in project.record().text
    assert json.loads(project.baseline.read_text())["twin_sha256"] is None


def test_a_count_that_does_not_repeat_is_reported_and_not_gated(project, monkeypatch):
    import dataclasses

    from pytest_nnperf.subjects.onnx.subject import OnnxSubject

    real, macs = OnnxSubject.count, iter(range(1, 9))
    project.save(models.branching())
    with monkeypatch.context() as patch:
        patch.setattr(OnnxSubject, "count", lambda *given: dataclasses.replace(real(*given), macs=next(macs)))
        assert "does not repeat: flops" in project.record().text
    project.edit_baseline(lambda data: data["counts"].update(flops=2))
    result = project.check()
    assert (result.ret, result.verdicts["flops"]) == (0, "inconclusive")


def test_with_no_twin_an_update_accepts_new_weights_for_other_machines_too(project):
    project.save(models.weight_shaped())
    project.record()
    project.save(models.weight_shaped(seed=1))
    assert project.check("--nnperf-machine=other").verdicts["latency"] == "missing"
    assert "new weights" in project.record().text
    assert project.check("--nnperf-machine=other").verdicts["latency"] == "pass"
    assert "no baseline was changed" in project.record().text


def test_a_graph_whose_recorded_runtime_is_another_package_gets_it_or_is_not_compared(project, monkeypatch):
    project.record_or_copy()
    project.edit_baseline(lambda data: data["environment"]["packages"].update(onnxruntime="1.0.0"))
    result = project.check("--nnperf-fail-on=unmeasured")
    assert (result.ret, result.verdicts["drift"]) == (1, "pass")
    assert checks(result)["latency"]["unmeasured"].startswith("onnxruntime 1.0.0 -> ")
    asked = []
    monkeypatch.setattr(
        "pytest_nnperf.references.packages.old_environment.install", lambda *given: asked.append(given[1:3]) or "/"
    )
    result = project.check("--nnperf-fail-on=unmeasured", "--nnperf-install-old-packages=true")
    assert (result.ret, asked, "drift" in result.verdicts) == (0, [("onnxruntime", "1.0.0")], False)
    assert checks(result)["latency"]["interval"]
