"""The mean, and percentiles."""

import numpy as np
import pytest

from tests.conftest import GIVEN_DEVICE_LIMITS
from tests.models import graph, info, make, node, power, rand


def sometimes_slow(share):
    """In this share of its calls, it does some thousand times the work."""
    steps = [node("MatMul", [f"t{index}", "big"], [f"t{index + 1}"], f"extra.{index}") for index in range(40)]
    slow = graph([node("Mul", ["big", "draw"], ["t0"]), *steps], outputs=[info("t40")])
    nodes = [node("RandomUniform", [], ["draw"], shape=[1]), node("Greater", ["draw", "limit"], ["flag"])]
    quick = graph([node("Neg", ["x"], ["n"])], outputs=[info("n")])
    nodes.append(node("If", ["flag"], ["y"], then_branch=slow, else_branch=quick))
    return make(nodes, {"x": [4, 4]}, {"limit": np.float32([1 - share]), "big": rand(128, 128) / 4})


def test_one_call_in_twenty_that_is_far_slower_fails_on_the_mean(project):
    project.configure("tolerance = { latency = '200%' }\ntwin = 'exact'")
    project.test(GIVEN_DEVICE_LIMITS, "conftest.py")
    project.save(sometimes_slow(0))
    project.record(in_subprocess=True)
    project.save(sometimes_slow(0.05))
    result = project.check(in_subprocess=True)
    assert (result.ret, result.verdicts["latency"], result.verdicts["mean_latency"]) == (1, "pass", "fail")


def test_a_wide_tolerance_for_latency_covers_a_mean_that_only_rises_with_it(project, clock):
    project.save(power(2))
    project.record()
    project.save(power(2.5))
    clock.slow_down_powers()
    result = project.check("--nnperf-tolerance=latency=2000%")
    assert (result.ret, result.verdicts["mean_latency"]) == (0, "pass") and "rose with latency" in result.words
    assert project.check("--nnperf-tolerance=latency=2000%,mean_latency=25%").verdicts["mean_latency"] == "fail"
    assert project.check().verdicts["mean_latency"] == "fail"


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
