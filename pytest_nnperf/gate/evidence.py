"""Measuring what a plan asks for. It returns plain data, and asks the judge only when it may stop."""

from __future__ import annotations

import time
from dataclasses import replace

from ..core.checks import FAIL, PASS
from ..core.metrics import Budget
from ..core.progress import Progress
from ..core.results import Result
from ..measure import paired, profiling, timing
from ..measure.paired import Replay
from ..measure.timing import Samples
from ..measure.worker import start_worker
from ..subjects.base import Side
from . import statistics
from .judge import Evidence, drift_check
from .plan import Latency, Plan, Situation

_FEWEST_RUNS_TO_REPORT, _FEWEST_RUNS_TO_JUDGE = 3, 10
_ATTEMPTS = 3
"""Noise only ever adds time, so a time that would fail is measured again."""
_PAUSE_S = 0.1


def gather(situation: Situation, plan: Plan, new: Side, old: Side | None, progress: Progress) -> Evidence:
    replay, latency_moved = None, False
    if plan.latency is Latency.REPLAYED:
        tolerance = situation.settings.tolerance["latency"]
        assert old and tolerance is not None
        replay = paired.replay(
            old, new, lambda found: statistics.decide(found.log_ratios, tolerance).is_settled, progress
        )
        latency_moved = statistics.decide(replay.log_ratios, tolerance).verdict != PASS
    samples = _own_times(situation, plan, new, replay, progress)
    undisturbed_s = _undisturbed_s(situation, plan, new, replay, samples, progress)
    new = new._replace(counts=replace(new.counts, timing=samples.timing()))
    old_counts = situation.old_counts
    if old_counts and replay:
        old_counts = replace(old_counts, timing=replay.old.timing())
    drift = drift_check(situation, plan, replay, undisturbed_s)
    # Today's runtime cannot show what an op cost on the old one. The stored times do.
    is_the_runtimes_doing = plan.stored and drift and drift.verdict != PASS and not situation.settings.baseline_python
    if old and old_counts and (plan.profiles_old_side or latency_moved) and not is_the_runtimes_doing:
        new_counts, old_counts = profiling.profile([new, old._replace(counts=old_counts)], progress)
    else:
        (new_counts,) = profiling.profile([new], progress)
    return Evidence(new_counts, old_counts, replay, undisturbed_s)


def _own_times(situation: Situation, plan: Plan, new: Side, replay: Replay | None, progress: Progress) -> Samples:
    """The times behind `Result.timing`. A replay has them already, unless the user has said how to take them."""
    settings = situation.settings
    if budget := situation.budget("latency"):
        return _against_budget(budget, new, progress)
    if replay and settings.runs is None and not settings.delay:
        return replay.new
    fewest = _FEWEST_RUNS_TO_REPORT if plan.latency is Latency.UNCHANGED else _FEWEST_RUNS_TO_JUDGE
    return timing.time_alone(new, fewest, progress)


def _against_budget(budget: Budget, new: Side, progress: Progress) -> Samples:
    deadline, attempts = time.perf_counter() + new.subject.settings.max_time, []
    for attempt in range(_ATTEMPTS):
        time.sleep(_PAUSE_S * attempt)
        attempts.append(timing.time_alone(new, _FEWEST_RUNS_TO_JUDGE, progress))
        if attempts[-1].median_s <= budget.limit or time.perf_counter() > deadline:
            break
    return min(attempts, key=lambda samples: samples.median_s)


def _undisturbed_s(
    situation: Situation, plan: Plan, new: Side, replay: Replay | None, samples: Samples, progress: Progress
) -> float:
    best_s = samples.undisturbed_s
    for _ in range(_ATTEMPTS - 1):
        drift = drift_check(situation, plan, replay, best_s)
        if drift and drift.verdict == FAIL:
            best_s = min(best_s, timing.time_alone(new, _FEWEST_RUNS_TO_JUDGE, progress).undisturbed_s)
    return best_s


def with_limits(result: Result, side: Side) -> Result:
    """The result with the best rates of the device that timed it, which the page draws as a roofline."""
    if not result.profile:
        return result
    return replace(result, profile=replace(result.profile, roofline=side.subject.limits(start_worker)))
