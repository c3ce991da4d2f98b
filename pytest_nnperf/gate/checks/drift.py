"""The check of today's time against this machine's stored one, where the old side cannot be replayed in full."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.checks import FAIL, Check
from ...core.progress import Progress
from ...core.results import describe_runtime
from ...measure.load import time_by_itself
from ...measure.paired import Replay
from ...measure.rounds import run_rounds, until
from ...measure.timing import FEWEST_RUNS, Samples
from ...subjects.base import Side
from .. import statistics
from ..plan import Drift, Plan, Situation
from . import counts

_ATTEMPTS = 3


def measure(
    situation: Situation, plan: Plan, new: Side, replay: Replay | None, first: Samples, progress: Progress
) -> float:
    """The time as a baseline stores it. One that would fail is measured again, since noise only ever adds time."""

    def attempt(number: int) -> float:
        return (time_by_itself(new, FEWEST_RUNS, progress) if number else first).undisturbed_s

    def is_clear(times: Sequence[float]) -> bool:
        return not (found := check(situation, plan, replay, min(times))) or found.verdict != FAIL

    return min(run_rounds(attempt, until(is_clear, _ATTEMPTS, _ATTEMPTS), 0.0))


def no_stored_time(situation: Situation) -> tuple[str, str]:
    """The change of runtime since the baseline, such as "onnxruntime 1.20.1 -> 1.21.0", and how to measure it."""
    assert situation.baseline
    then, now = describe_runtime(situation.baseline.runtime), describe_runtime(situation.runtime)
    change = f"{then} -> {now.removeprefix(then.rpartition(' ')[0]).strip()}"
    fix = "Set install_old_packages = true or --nnperf-baseline-python. To accept the change, update the baseline."
    return change, f"No time is stored for this machine. {fix}"


def check(situation: Situation, plan: Plan, replay: Replay | None, undisturbed_s: float | None) -> Check | None:
    tolerance, stored = situation.settings.tolerance["drift"], plan.stored
    if plan.drift is Drift.NO_STORED_TIME:
        return Check.not_compared("drift", *no_stored_time(situation))
    if plan.drift is Drift.NOT_WANTED:
        return None
    assert stored and undisturbed_s is not None and tolerance is not None
    old, current = stored.undisturbed_s, undisturbed_s
    if replay:  # Without what the replay has shown, the rest is due to what both sides share.
        current /= statistics.estimate(replay.log_ratios).ratio
    is_upgraded = stored.runtime != situation.runtime
    note = f"Recorded on {describe_runtime(stored.runtime)}, now on {situation.runtime}." if is_upgraded else ""
    if not note and (gap := situation.old.not_reproduced):
        note = f"This machine's stored time stands in for a replay: {gap.reason}."
    verdict = counts.within(current, old, tolerance)
    return Check("drift", "baseline", verdict, old, current, current / old, tolerance, note=note)
