"""The library's `compare` and `profile`."""

import dataclasses
import json
import os
import time

import pytest

from pytest_nnperf import NnperfError, analyze, compare, profile
from pytest_nnperf.measure import paired
from tests import models


def verdicts(comparison):
    return {check.metric: check.verdict for check in comparison.checks}


def test_a_slowdown_that_no_count_shows_fails_and_names_its_op(clock):
    clock.slow_down_powers()
    found = compare(models.power(2), models.power(2.5), device="cpu")
    assert [check.metric for check in found.failures] == ["latency", "mean_latency"]
    assert (found.op_diff[0].name, found.op_diff[0].change) == ("power", "changed")
    assert found.new.timing.median_s > found.old.timing.median_s


def test_several_threads_are_judged_on_wall_time(clock):
    clock.waiting = lambda spec: 1e-3 if os.path.getsize(spec.model) > 20_000 else 0
    clock.seconds = lambda spec: 1e-3
    found = compare(models.mlp((32, 128, 16)), models.mlp(), device="cpu", threads=2)
    assert found.passed and verdicts(found)["latency"] == "improved"
    assert found.new.timing.threads == 2


@pytest.mark.parametrize(("width", "verdict"), [(101, "pass"), (102, "fail"), (99, "pass"), (98, "improved")])
def test_a_change_of_exactly_the_tolerance_passes(width, verdict):
    assert verdicts(compare(models.mlp((8, 100)), models.mlp((8, width)), timing=False))["flops"] == verdict


def test_results_can_be_compared_and_a_metric_turned_off():
    found = compare(analyze(models.mlp((8, 8))), analyze(models.mlp((8, 16))), tolerance={"flops": "off"})
    assert "flops" not in verdicts(found) and verdicts(found)["params"] == "fail"
    assert json.loads(json.dumps(found.to_dict()))["passed"] is False


def test_timing_statistics_and_the_settings_that_fix_them(clock):
    calls = iter(range(1, 1000))
    clock.seconds = lambda spec: next(calls) / 1000
    started = time.monotonic()
    timing = profile(models.mlp(), device="cpu", warmup=3, runs=5, delay="20 ms").timing
    assert time.monotonic() - started >= 0.1
    assert (timing.device, timing.warmup_runs, timing.count, timing.first_run_s) == ("cpu", 3, 5, 0.001)
    figures = timing.min_s, timing.median_s, timing.mean_s, timing.p95_s, timing.max_s, timing.stdev_s
    assert figures == pytest.approx((0.004, 0.006, 0.006, 0.0078, 0.008, 0.0025**0.5 / 1000**0.5))


@pytest.mark.parametrize(("seconds", "verdict"), [(0.08, "fail"), (0.8, "fail"), (6.0, "inconclusive")])
def test_a_slow_model_gets_its_verdict_within_max_time(clock, monkeypatch, seconds, verdict):
    now, spans, real = [0.0], [], paired.PairSampler.run

    def spend(spec):
        taken = seconds * (1.5 if os.path.getsize(spec.model) > 20_000 else 1)
        now[0] += taken
        return taken

    def watched(*arguments):
        started, check = now[0], real(*arguments)
        spans.append(now[0] - started)
        return check

    clock.seconds = spend
    monkeypatch.setattr("pytest_nnperf.core.clocks.wall_s", lambda: now[0])
    monkeypatch.setattr(paired.PairSampler, "run", watched)
    found = compare(models.mlp(), models.mlp((32, 128, 16)), device="cpu", max_time=30)
    assert verdicts(found)["latency"] == verdict
    assert spans[0] <= 30
    assert ("max_time allowed only" in found.view()) == (verdict == "inconclusive")


def test_a_result_is_immutable_and_plain_as_json():
    result = analyze(models.mlp())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.macs = 0
    data = json.loads(json.dumps(result.to_dict()))
    assert (data["flops"], data["timing"], data["ops"][0]["flops"]) == (2 * models.mlp_macs(), None, 2 * 4 * 32 * 64)


def test_the_old_model_need_not_have_the_new_ones_dynamic_axes():
    assert compare(models.mlp(batch=4), models.mlp(batch="N"), dims={"N": 4}, timing=False).passed


def test_a_misspelt_setting_is_refused():
    with pytest.raises(NnperfError, match="unknown setting 'thraeds'. Did you mean 'threads'"):
        analyze(models.mlp(), thraeds=2)


@pytest.mark.parametrize(
    ("width", "new_s", "tolerance", "passes"),
    [
        (128, 1e-3, {}, True),
        (128, 2e-3, {}, False),
        (128, 1e-3, {"flops": "1%"}, False),
        (4096, 1e-3, {}, False),
    ],
    ids=["a gain", "no gain", "a named tolerance", "over 1 MFLOP"],
)
def test_a_tiny_count_passes_only_beside_a_measured_gain(clock, width, new_s, tolerance, passes):
    clock.seconds = lambda spec: new_s if os.path.getsize(spec.model) > 20_000 else 2e-3
    found = compare(models.mlp(), models.mlp((32, width, 16)), device="cpu", tolerance=tolerance)
    assert (found.passed, verdicts(found)["flops"]) == (passes, "pass" if passes else "fail")
