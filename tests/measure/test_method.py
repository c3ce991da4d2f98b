"""Each part of the method has a made-up machine on which the verdict is wrong without it."""

import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_nnperf import compare, profile
from pytest_nnperf.core import clocks
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.gate import statistics
from pytest_nnperf.measure import paired, rounds, worker
from pytest_nnperf.measure.paired import SerialSampler
from pytest_nnperf.measure.starts import open_group
from pytest_nnperf.subjects.onnx.runtime.session import Session
from pytest_nnperf.subjects.runners import Sample
from pytest_nnperf.subjects.subject_arguments import SubjectArguments
from tests import models, needs

WEIGHT_BOUND = models.mlp((1024, 1024), batch=1)


def latency(old, new, **settings):
    return next(each for each in compare(old, new, device="cpu", **settings).checks if each.metric == "latency")


@pytest.fixture
def pair(project, clock):
    """Two files of one model, and a test of whether a session is the new one's."""
    clock.seconds = lambda spec: 1e-3
    project.save(models.mlp(), "new.onnx")
    return "model.onnx", "new.onnx"


def is_new(spec):
    return spec.model.endswith("new.onnx")


def test_time_spent_waiting_for_a_core_is_not_the_models(pair, clock):
    clock.waiting = lambda spec: 1e-3 if is_new(spec) else 0
    assert latency(*pair).verdict == "pass"
    assert latency(*pair, threads=2).verdict == "fail"


@pytest.mark.parametrize(("waiting_s", "threads", "expected_s"), [(12e-3, 1, 3e-3), (0, 1, 15e-3), (12e-3, 2, 15e-3)])
def test_an_op_too_long_to_escape_waiting_is_given_its_cpu_time(clock, waiting_s, threads, expected_s):
    clock.kernel_us = lambda spec, op_type: 15_000 if op_type == "Pow" else 500
    clock.seconds, clock.waiting = lambda spec: 4e-3, lambda spec: waiting_s
    result = profile(models.power(2.5), device="cpu", threads=threads)
    assert [op.time_s for op in result.ops] == pytest.approx([0.5e-3, 0.5e-3, expected_s])


@pytest.mark.parametrize(("disturbed_profiles", "says_so"), [(1, False), (9, True)])
def test_ops_that_add_up_to_more_than_their_run_are_profiled_again(clock, monkeypatch, disturbed_profiles, says_so):
    profiles, finish = [], Session.profile
    monkeypatch.setattr(Session, "profile", lambda session: profiles.append(1) or finish(session))
    clock.kernel_us = lambda spec, op_type: 3900 if len(profiles) <= disturbed_profiles else 1000
    clock.seconds = lambda spec: 3e-3
    result = profile(models.power(2.5), device="cpu")
    assert any("add up to more than a run" in note for note in result.notes) == says_so
    assert result.ops[0].time_s == pytest.approx(3.9e-3 if says_so else 1e-3)


@pytest.mark.parametrize(("heavy_from", "verdict"), [(0, "fail"), (1 << 30, "inconclusive")])
def test_loading_a_heavy_model_does_not_cost_the_rounds_that_a_failure_needs(
    pair, clock, monkeypatch, heavy_from, verdict
):
    start, loading = Session.__init__, []
    monkeypatch.setattr("pytest_nnperf.subjects.policy._HEAVY_BYTES", heavy_from)
    monkeypatch.setattr(Session, "__init__", lambda *arguments: loading.append(6.0) or start(*arguments))
    monkeypatch.setattr(rounds, "clocks", SimpleNamespace(wall_s=lambda: sum(loading)))
    clock.seconds = lambda spec: 1.5e-3 if is_new(spec) else 1e-3
    assert latency(*pair, max_time=30).verdict == verdict


@pytest.mark.parametrize(("old_s", "new_s"), [(1, 5), (0.02, 12)])
def test_a_large_slowdown_fails_though_one_round_uses_up_the_time(pair, clock, monkeypatch, old_s, new_s):
    spent = []
    monkeypatch.setattr(rounds, "clocks", SimpleNamespace(wall_s=lambda: sum(spent)))
    clock.seconds = lambda spec: spent.append(new_s if is_new(spec) else old_s) or spent[-1]
    assert latency(*pair, max_time=5).verdict == "fail"


def test_waiting_that_hits_most_of_one_sides_calls_is_no_large_slowdown(pair, clock, monkeypatch):
    spent, waits = [], itertools.cycle([0, 4e-3, 4e-3, 4e-3, 4e-3])
    monkeypatch.setattr(rounds, "clocks", SimpleNamespace(wall_s=lambda: sum(spent)))
    clock.waiting = lambda spec: spent.append(1) or (next(waits) if is_new(spec) else 0)
    check = latency(*pair, threads=2, max_time=5)
    assert check.ratio > 2 and check.verdict == "inconclusive"


@pytest.mark.parametrize(("on_one_thread", "verdict"), [(1, "inconclusive"), (3, "fail")])
def test_a_large_slowdown_in_a_crowded_round_counts_only_if_one_thread_shows_it(
    pair, clock, monkeypatch, on_one_thread, verdict
):
    ticks = itertools.count(step=10)
    monkeypatch.setattr(rounds, "clocks", SimpleNamespace(wall_s=lambda: next(ticks)))
    monkeypatch.setattr(worker.Worker, "waited_s", lambda self: 10 * next(ticks))
    clock.seconds = lambda spec: 1e-3 * ((on_one_thread if spec.threads == 1 else 5) if is_new(spec) else 1)
    check = latency(*pair, threads=2, max_time=5)
    assert (check.verdict, check.ratio) == (verdict, pytest.approx(on_one_thread))


@pytest.fixture
def coarse_cpu_clock(monkeypatch):
    """It ticks every 10 ms, as gVisor's does."""
    monkeypatch.setattr(clocks, "thread_cpu_s", lambda read=time.thread_time: int(read() * 100) / 100)
    clocks.has_fine_cpu_clock.cache_clear()
    yield
    clocks.has_fine_cpu_clock.cache_clear()


def test_a_coarse_cpu_clock_is_not_used(pair, clock, coarse_cpu_clock):
    assert clocks.cpu_tick_s() == pytest.approx(0.01)
    clock.seconds, clock.waiting = lambda spec: 0.0, lambda spec: 2e-3 if is_new(spec) else 1e-3
    assert latency(*pair).ratio == pytest.approx(2)


def test_on_a_coarse_cpu_clock_the_rows_of_a_call_still_have_times(coarse_cpu_clock):
    result = profile(lambda: sum(range(1000)), runs=3)
    assert result.timing.undisturbed_s > 0 and sum(row.time_s for row in result.rows) > 0


def test_a_machine_that_keeps_slowing_down_is_no_regression(pair, clock):
    clock.seconds = lambda spec: 1e-3 * 1.08 ** len(clock.calls)
    check = latency(*pair)
    assert (check.verdict, check.ratio) == ("pass", pytest.approx(1, abs=0.01))


def test_one_unlucky_session_is_no_regression(pair, clock):
    new_sessions = []

    def seconds(spec):
        if is_new(spec) and not any(each is spec for each in new_sessions):
            new_sessions.append(spec)
        return 2e-3 if any(each is spec for each in new_sessions[:2]) else 1e-3

    clock.seconds = seconds
    assert latency(*pair).verdict == "pass"


def test_one_unlucky_process_is_no_regression_of_a_model_bound_by_its_weights(pair, project, clock, monkeypatch):
    for name in pair:
        project.save(WEIGHT_BOUND, name)
    real, asked, hosts_of_new = worker._ThisProcess.ask, [], {}

    def ask(process, *arguments):
        asked.append(process)
        return real(process, *arguments)

    def seconds(spec):
        is_slow = is_new(spec) and hosts_of_new.setdefault(asked[-1], len(hosts_of_new)) < 2
        return 2e-3 if is_slow else 1e-3

    monkeypatch.setattr(worker._ThisProcess, "ask", ask)
    clock.seconds = seconds
    assert latency(*pair).verdict == "pass"


def test_a_call_that_finds_the_other_sides_weights_in_the_cache_is_not_timed(pair, monkeypatch):
    """A cold call takes as long on either side, and would water the slowdown down."""
    last = []

    def run(session, calls, dropped=0, with_copies=False):
        is_cold = last[-1:] != [session] and not dropped
        last.append(session)
        seconds = 9e-3 if is_cold else 2.2e-3 if is_new(session._spec) else 2e-3
        return [(seconds, seconds)] * calls

    monkeypatch.setattr(Session, "run", run)
    assert latency(*pair, tolerance={"startup": "off"}).ratio == pytest.approx(1.1)


def test_the_first_call_on_another_core_is_not_timed(pair, clock, monkeypatch):
    moves = []
    monkeypatch.setattr(paired, "share_a_core", lambda *arguments, **options: moves.append(15e-3))
    clock.seconds = lambda spec: 15e-3 + (moves.pop() if moves and is_new(spec) else 0)
    comparison = compare(*pair, device="cpu")
    assert comparison.passed and comparison.result.timing.max_s == pytest.approx(15e-3)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.0, "pass"), (1.2, "fail")])
def test_threads_that_wait_for_cores_are_compared_on_one_and_the_note_says_so(
    pair, clock, monkeypatch, slowdown, verdict
):
    waited = itertools.count()
    monkeypatch.setattr(worker.Worker, "waited_s", lambda self: next(waited))
    clock.waiting = lambda spec: 5e-3 if is_new(spec) else 0
    clock.seconds = lambda spec: 1e-3 * (slowdown if is_new(spec) else 1)
    check = latency(*pair, threads=2)
    assert check.verdict == verdict and "too busy to time 2 threads" in check.note


def test_an_unchanged_model_is_opened_in_place_and_not_replayed_and_still_has_its_times(
    project, clock, tmp_path, monkeypatch
):
    needs.release("onnxruntime", "1.22", "a graph cannot refer to weights in another folder")
    project.save(WEIGHT_BOUND)
    project.record()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    written = []
    clock.calls.clear()
    clock.seconds = lambda spec: written.append(sum(each.stat().st_size for each in tmp_path.rglob("*.*"))) or 1e-3
    result = project.check()
    assert result.verdicts["latency"] == "pass" and "(unchanged)" in result.words
    timed, _ = dict.fromkeys(clock.calls)
    assert timed._spec.model == str(project.path / "model.onnx")
    assert max(written) < os.path.getsize("model.onnx") / 10
    measured = result.tests[0]["result"]
    assert measured["timing"]["median_s"] == 1e-3 and measured["ops"][0]["kernel"]


def test_one_drawn_twin_serves_every_test_of_its_graph(project, clock):
    project.save(models.mlp(batch="n"))
    project.test(
        "@pytest.mark.parametrize('n', [1, 2, 3])\ndef test_model(nnperf, n): nnperf('model.onnx', dims={'n': n})"
    )
    project.record()
    project.save(models.mlp(batch="n", seed=1))
    clock.calls.clear()
    project.check().assert_outcomes(passed=3)
    assert len({each._spec.model for each in clock.calls if not each._spec.profile_folder}) == 2


def test_rendering_a_page_runs_nothing(pair, clock):
    found = compare(*pair, device="cpu")
    clock.calls.clear()
    assert "Roofline" in found.view(format="html") and not clock.calls


def test_a_large_unchanged_model_is_opened_once_unless_its_memory_is_asked_for(project, clock, monkeypatch):
    monkeypatch.setattr("pytest_nnperf.gate.plan._SLOW_TO_OPEN_BYTES", 0)
    project.record()
    body = (
        "def test_model(nnperf):\n    result = nnperf('model.onnx')\n    assert result.timing and result.ops[0].kernel"
    )
    for marker, sessions in (("", 1), ("@pytest.mark.rss_budget('1 GiB')\n", 2)):
        project.test(marker + body)
        clock.calls.clear()
        assert project.run("--nnperf", "--nnperf-allow-unmeasured=true").ret == 0
        assert len(set(clock.calls)) == sessions


def test_a_first_run_that_uses_up_the_time_never_stands_for_the_profile(clock, monkeypatch):
    monkeypatch.setattr(clocks, "wall_s", lambda real=time.perf_counter: real() + 100 * len(clock.calls))
    runs = itertools.count()
    clock.kernel_us = lambda spec, op_type: 5000 if next(runs) == 0 else 50
    (op,) = profile(models.make([models.node("Relu", ["x"], ["y"])], {"x": [4]}), device="cpu").ops
    assert (op.first_time_s, op.time_s) == pytest.approx((5e-3, 5e-5))


@pytest.mark.parametrize(("helpers_s", "is_plain"), [(0.0, True), (1e-5, False)])
def test_a_short_call_that_hands_work_to_a_thread_needs_more_to_fail_at_once(monkeypatch, helpers_s, is_plain):
    def batches(sampler, number):
        sampler.replay.new.has_helpers = bool(helpers_s)
        pair = [Sample(2e-5, 2e-5, 0.0, helpers_s)], [Sample(5e-5, 5e-5, 0.0, helpers_s)]
        return [pair], False

    monkeypatch.setattr(SerialSampler, "_batches", batches)
    with open_group(SubjectArguments(bool), Settings(), Path()) as group:
        taken = SerialSampler(group.main, group.main).sample(0)
    assert statistics.is_large_slowdown([taken.log_ratio - taken.noise_allowance] * 2, 0.05) == is_plain


@pytest.mark.parametrize(
    ("old_faults", "new_faults", "new_work", "max_time", "verdict"),
    [
        ("0011", "1100", 1, 30, "pass"),
        ("0011", "1100", 1, 1e-3, "inconclusive"),
        ("00001111", "11110000", 1, 30, "pass"),
        ("11110000", "00001111", 1, 30, "pass"),
        ("0", "1", 1, 1e-3, "fail"),
        ("1", "0", 1, 30, "improved"),
        ("01", "1", 1, 30, "fail"),
        ("0011", "1100", 4, 30, "fail"),
    ],
)
def test_page_faults_that_differ_by_chance_between_processes_are_no_change(
    pair, monkeypatch, old_faults, new_faults, new_work, max_time, verdict
):
    """Each digit is one process. In those marked 1, glibc returns freed memory, which triples a call's time."""
    real = SerialSampler._batches

    def batches(sampler, number):
        real(sampler, number)
        sampler._generation, replay, sides = number, sampler.replay, []
        for samples, pattern, work in ((replay.old, old_faults, 1), (replay.new, new_faults, new_work)):
            faults = 8000 * int(pattern[number % len(pattern)]) * (not replay.method.keeps_freed_memory)
            seconds = 8e-3 * work + 2e-6 * faults
            samples.runs[number:] = [Sample(seconds, seconds, page_faults=faults)]
            sides.append(samples.runs[-1:])
        return [tuple(sides)], False

    monkeypatch.setattr(SerialSampler, "_batches", batches)
    assert latency(*pair, max_time=max_time).verdict == verdict
