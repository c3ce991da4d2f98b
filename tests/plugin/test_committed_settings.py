"""What is committed is part of the subject."""

import json
from pathlib import Path

import onnxruntime as ort
import pytest

from pytest_nnperf import NnperfError, compare, profile
from tests import models
from tests.conftest import checks


@pytest.fixture
def slow_unoptimised(clock):
    clock.seconds = lambda spec: 2e-3 if spec.optimization == "none" else 1e-3


@pytest.mark.usefixtures("slow_unoptimised")
@pytest.mark.parametrize("seed", [0, 1], ids=["same weights", "retrained"])
@pytest.mark.parametrize("place", ["call", "marker", "project", "options"])
def test_a_committed_setting_that_makes_it_slower_fails_and_is_shown_as_the_cause(project, place, seed):
    project.record()
    project.save(models.mlp(seed=seed))
    if place == "project":
        project.configure('optimization = "none"')
    elif place == "options":
        project.configure('session_options = { graph_optimization_level = "ORT_DISABLE_ALL" }')
    elif place == "marker":
        project.test("@pytest.mark.nnperf(optimization='none')\ndef test_model(nnperf): nnperf('model.onnx')")
    else:
        project.test("def test_model(nnperf): nnperf('model.onnx', optimization='none')")
    result = project.check()
    assert (result.ret, result.verdicts["latency"]) == (1, "fail")
    assert "optimization was 'all', and is now 'none'" in result.words
    project.record()
    assert project.check().ret == 0


@pytest.mark.usefixtures("slow_unoptimised")
def test_a_flag_applies_to_both_sides_and_is_not_recorded(project):
    project.record("--nnperf-optimization=none")
    assert json.loads(project.baseline.read_text())["committed"]["optimization"] == "all"
    project.save(models.mlp(seed=1))
    for flags in ([], ["--nnperf-optimization=none"]):
        assert project.check(*flags).verdicts["latency"] == "pass"


@pytest.mark.usefixtures("slow_unoptimised")
def test_a_flag_that_a_call_overrides_reaches_neither_side(project):
    project.test("def test_model(nnperf): nnperf('model.onnx', optimization='all')")
    project.record()
    project.save(models.mlp(seed=1))
    assert checks(project.check("--nnperf-optimization=none"))["latency"]["ratio"] == 1


def production_options():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 2, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


TABLE = {
    "intra_op_num_threads": 2,
    "enable_cpu_mem_arena": False,
    "graph_optimization_level": "ORT_ENABLE_BASIC",
    "session": {"disable_prepacking": True},
}


@pytest.mark.parametrize("form", ["table", "object", "session from a file", "session from bytes"])
def test_the_session_that_production_opens_is_the_one_that_is_timed(project, clock, monkeypatch, form):
    subject, settings = "model.onnx", {"session_options": TABLE if form == "table" else production_options()}
    if form.startswith("session"):
        source = subject if form.endswith("file") else Path(subject).read_bytes()
        subject, settings = ort.InferenceSession(source, production_options(), ["CPUExecutionProvider"]), {}
    opened, real = [], ort.InferenceSession
    monkeypatch.setattr(
        ort, "InferenceSession", lambda *given, **named: opened.append(given[1]) or real(*given, **named)
    )
    result = profile(subject, device="cpu", **settings)
    assert (result.timing.threads, result.macs) == (2, models.mlp_macs())
    for options in opened:
        assert not options.enable_cpu_mem_arena and options.graph_optimization_level.name == "ORT_ENABLE_BASIC"
        assert options.get_session_config_entry("session.disable_prepacking") == "1"
    assert profile(subject, device="cpu", threads=1, **settings).timing.threads == 1


def test_two_sessions_are_compared_each_with_its_own_options(project, clock):
    clock.seconds = lambda spec: 2e-3 if spec.session_options else 1e-3
    plain = ort.SessionOptions()
    plain.intra_op_num_threads = 2
    old, new = (
        ort.InferenceSession("model.onnx", each, ["CPUExecutionProvider"]) for each in (plain, production_options())
    )
    found = compare(old, new)
    assert [check.metric for check in found.failures] == [
        "latency",
        "mean_latency",
    ] and "session_options was {}" in found.view(width=300)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_mem_patern": False}, "Did you mean 'enable_mem_pattern'"),
        ({"session.disable_prepackng": "1"}, "Did you mean 'session.disable_prepacking'"),
        ({"execution_mode": "parallel"}, "not a choice"),
        ("fast", "neither a SessionOptions nor a table"),
    ],
)
def test_a_wrong_session_option(options, message):
    with pytest.raises(NnperfError, match=message):
        profile(models.mlp(), session_options=options)
