"""Ordinary pull requests: a better model never fails, and a worse one never passes."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from pytest_nnperf import NnperfError, compare, profile
from tests import models
from tests.baseline.test_twins import save_quantised
from tests.models import graph, info, make, node, rand

V1 = Path(__file__).parents[1] / "release" / "v1"
linux = pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured on Linux")


def checks(result):
    return {check["metric"]: check for check in result.tests[0]["checks"]}


# A proxy yields to the measurement.


def test_a_quantised_model_that_is_no_slower_passes_though_it_has_more_elementwise_work(project):
    project.record()
    save_quantised(project.path / "model.onnx", static=True)
    result = project.check("--nnperf-tolerance=peak_activation_bytes=off")
    assert result.ret == 0 and checks(result)["elementwise_flops"]["ratio"] > 2
    assert "more elementwise FLOPs, but the model is no slower" in result.words


@pytest.mark.parametrize(
    ("slowdown", "flags"),
    [(2, []), (1, ["--nnperf-tolerance=elementwise_flops=1%"]), (1, ["--nnperf-tolerance=latency=off"])],
)
def test_elementwise_work_fails_if_it_is_slower_or_named_or_not_timed(project, clock, slowdown, flags):
    project.record()
    save_quantised(project.path / "model.onnx", static=True)
    clock.seconds = lambda spec: 1e-3 * (slowdown if spec.model == str(project.path / "model.onnx") else 1)
    assert project.check(*flags).verdicts["elementwise_flops"] == "fail"


def gelu(written_out):
    """The runtime fuses the written-out form into the other."""
    nodes = [node("Gelu", ["x"], ["y"])]
    if written_out:
        nodes = [node("Div", ["x", "root"], ["d"]), node("Erf", ["d"], ["e"]), node("Add", ["e", "one"], ["a"])]
        nodes += [node("Mul", ["x", "a"], ["m"]), node("Mul", ["m", "half"], ["y"])]
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    return make(nodes, {"x": [64, 256]}, constants if written_out else {})


def reports_its_arena():
    return tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 28)


@pytest.mark.skipif(not reports_its_arena(), reason="the arena's peak came with onnxruntime 1.28")
def test_counted_activations_yield_to_the_runtimes_own_peak(project):
    project.save(gelu(False))
    project.record()
    project.save(gelu(True))
    result = project.check()
    assert result.ret == 0 and checks(result)["peak_activation_bytes"]["ratio"] == 2
    assert project.check("--nnperf-tolerance=peak_activation_bytes=1%").ret == 1
    project.save(make([node("Sin", ["x"], ["s"]), node("Tile", ["s", "n"], ["y"])], {"x": [64, 256]}, {"n": [4, 1]}))
    assert project.check().verdicts["peak_activation_bytes"] == "fail"


@pytest.mark.skipif(not reports_its_arena(), reason="the arena's peak came with onnxruntime 1.28")
def test_the_arenas_peak_includes_the_first_ops_scratch(clock):
    up = node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2], pads=[3] * 4)
    result = profile(make([up], {"x": [1, 16, 32, 32]}, {"w": rand(16, 16, 8, 8)}), device="cpu", runs=1)
    assert result.profile.arena_peak_bytes > 16 * 8 * 8 * 32 * 32 * 4


# What is committed is part of the subject.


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
    assert [check.metric for check in found.failures] == ["latency"] and "session_options was {}" in found.view(
        width=300
    )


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


# Measured memory and start-up.


def embedding(rows):
    """One small weight, which the graph repeats into a table."""
    nodes = [node("Tile", ["seed", "times"], ["table"], "expand"), node("Gather", ["table", "x"], ["y"], "lookup")]
    return make(nodes, {"x": np.zeros(4, "i8")}, {"seed": rand(128, 256), "times": np.array([rows // 128, 1])})


@linux
def test_a_small_weight_expanded_into_a_table_fails_on_what_the_process_takes(project):
    project.configure("tolerance = { latency = '200%', mean_latency = 'off' }")
    project.test("@pytest.mark.memory_budget('16 MiB')\ndef test_model(nnperf): nnperf('model.onnx')")
    project.save(embedding(128))
    project.record(apart=True)
    project.save(embedding(1 << 18))
    result = project.check(apart=True)
    assert (result.ret, result.verdicts["memory"], result.verdicts["peak_rss_bytes"]) == (1, "pass", "fail")
    assert result.tests[0]["result"]["peak_rss_bytes"] > 256 << 20
    assert result.tests[0]["op_diff"][0]["name"] == "expand"
    assert "which the runtime keeps made by size shape expand 256 MiB 262144x256" in result.words
    assert "To size a container, use rss_budget" in result.words


@linux
def test_an_rss_budget(project):
    project.save(embedding(1 << 16))
    source = "@pytest.mark.rss_budget('{}')\ndef test_model(nnperf): nnperf('model.onnx', baseline=False)"
    project.test(source.format("48 MiB"))
    assert "rss budget was not checked" in project.run().text
    result = project.check(apart=True)
    assert result.verdicts == {"peak_rss_bytes": "fail"} and "Costliest ops for the rss budget" in result.text
    project.test(source.format("1 GiB"))
    assert project.check(apart=True).ret == 0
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
    project.record()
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


# The mean, and percentiles.


def sometimes_slow(share):
    """In this share of its calls, it does some thousand times the work."""
    steps = [node("MatMul", [f"t{index}", "big"], [f"t{index + 1}"], f"extra.{index}") for index in range(40)]
    slow = graph([node("Mul", ["big", "draw"], ["t0"]), *steps], outputs=[info("t40")])
    nodes = [node("RandomUniform", [], ["draw"], shape=[1]), node("Greater", ["draw", "limit"], ["flag"])]
    quick = graph([node("Neg", ["x"], ["n"])], outputs=[info("n")])
    nodes.append(node("If", ["flag"], ["y"], then_branch=slow, else_branch=quick))
    return make(nodes, {"x": [4, 4]}, {"limit": np.float32([1 - share]), "big": rand(128, 128) / 4})


def test_one_call_in_twenty_that_is_far_slower_fails_on_the_mean(project):
    project.configure("tolerance = { latency = '200%' }")
    project.save(sometimes_slow(0))
    project.record(apart=True)
    project.save(sometimes_slow(0.05))
    result = project.check(apart=True)
    assert (result.ret, result.verdicts["latency"], result.verdicts["mean_latency"]) == (1, "pass", "fail")


@pytest.fixture
def one_in_twenty(clock):
    calls = iter(range(10**6))
    clock.seconds = lambda spec: 0.05 if next(calls) % 20 == 19 else 1e-3


@pytest.mark.usefixtures("one_in_twenty")
@pytest.mark.parametrize(("percentile", "verdict", "runs"), [(None, "pass", 10), (90, "pass", 50), (99, "fail", 500)])
def test_a_latency_budget_takes_enough_runs_for_its_percentile(project, percentile, verdict, runs):
    marker = f"@pytest.mark.latency_budget('5 ms', percentile={percentile})"
    project.test(f"{marker}\ndef test_model(nnperf): nnperf('model.onnx', baseline=False)")
    result = project.check()
    timing = result.tests[0]["result"]["timing"]
    assert result.verdicts == {"latency": verdict} and timing["count"] >= runs
    assert timing["p99_s"] == (0.05 if runs >= 100 else None)


def test_a_percentile_that_there_are_too_few_runs_for_says_so(project):
    marker = "@pytest.mark.latency_budget('5 ms', percentile={})"
    source = marker + "\ndef test_model(nnperf): nnperf('model.onnx', baseline=False, runs=20)"
    project.test(source.format(99.9))
    result = project.check()
    assert result.verdicts == {"latency": "inconclusive"} and "needs 1,000 runs, and had 20" in result.words
    assert project.check("--nnperf-fail-on=inconclusive").ret == 1
    project.test(source.format(0.99))
    assert "Write it like 99" in project.run().words


# Outputs.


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


# A new check never fails a test that uses only released features.


def nan_mlp():
    model = models.mlp()
    model.graph.initializer[3].CopyFrom(onnx.numpy_helper.from_array(np.full(16, np.inf, "f4"), "b1"))
    return model


def test_against_a_format_1_baseline_a_new_check_is_a_note_until_it_is_named_or_updated(project):
    shutil.copytree(V1 / "baselines", project.path / "baselines")
    project.save(nan_mlp())
    result = project.check()
    assert result.ret == 0 and "hold NaN or infinity: y" in result.words and "only a note" in result.words
    assert project.check("--nnperf-tolerance=finite=0").verdicts["finite"] == "fail"
    project.save(models.mlp())
    assert "now in format 2" in project.record().text
    assert any(key.startswith("fixture") for key in json.loads(project.baseline.read_text())["times"])
    project.save(nan_mlp())
    assert project.check().ret == 1


def test_beside_a_reference_a_new_check_is_a_note_until_it_is_named(clock):
    found = compare(models.mlp(), nan_mlp(), device="cpu", fail_on=["improved", "inconclusive"])
    assert found.passed and "hold NaN" in found.view()
    assert not compare(models.mlp(), nan_mlp(), device="cpu", tolerance={"finite": 0}).passed


# Counts alone.


@pytest.mark.parametrize("why", ["unknown op", "absent weights"])
def test_a_model_that_cannot_run_here_gets_a_baseline_of_counts_alone(project, why):
    def save(width):
        model = models.mlp((32, width, 16))
        if why == "unknown op":
            model.graph.node[-1].op_type, model.graph.node[-1].domain = "Mystery", "com.example"
            model.opset_import.add(domain="com.example", version=1)
        onnx.save(model, "model.onnx", save_as_external_data=why != "unknown op", location="weights.bin")
        if os.path.exists("weights.bin"):
            os.remove("weights.bin")

    save(64)
    assert project.run("--nnperf-update").ret == 1
    project.configure("tolerance = { latency = 'off', drift = 'off' }")
    assert "counts alone" in project.record().text
    assert "no baseline was changed" in project.record().text
    result = project.check()
    assert result.ret == 0 and "Only counts were taken" in result.words
    save(128)
    assert project.check().verdicts["flops"] == "fail"


def test_a_model_that_ran_when_it_was_recorded_must_still_load(project):
    project.configure("tolerance = { latency = 'off', drift = 'off' }")
    project.record()
    model = models.mlp()
    model.ir_version = 99
    project.save(model)
    assert project.check().ret == 1
    assert "it no longer runs here" in project.record().words and project.check().ret == 0
