"""The budgets that are measured: on latency, on throughput and on memory."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...core.checks import FAIL, INCONCLUSIVE, Check
from ...core.metrics import Budget, Rule
from ...core.progress import Progress
from ...core.units import plural
from ...measure.load import time_by_itself
from ...measure.rounds import run_rounds, until
from ...measure.starts import start_alone
from ...measure.timing import Samples
from ...subjects.base import Side
from ..evidence import Evidence
from ..plan import Situation
from . import counts, service

_ATTEMPTS, _PAUSE_S = 3, 0.1
_RUNS_BEYOND_A_PERCENTILE = 5
"""How many runs should lie beyond a budget's percentile, on average. One is the least that says anything."""
_WHY_UNKNOWN = {
    "rss_budget": ("resident memory can be measured only on Linux, and in a worker process", "Run the test on Linux."),
    "device_memory_budget": (
        "it ran on no accelerator whose memory can be read",
        "Run the test on a GPU. On any machine, memory_budget limits the counted memory.",
    ),
}


def measure(situation: Situation, new: Side, progress: Progress, *, reads_outputs: bool) -> list[Samples]:
    """Times the side by itself, and again while a budget fails, since noise only ever adds time."""

    def attempt(number: int) -> Samples:
        time.sleep(_PAUSE_S * number)
        fewest = max(
            _RUNS_BEYOND_A_PERCENTILE * _fewest_runs(each.percentile or 50) for each in situation.timed_budgets
        )
        samples = time_by_itself(new, fewest, progress, reads_outputs=reads_outputs)
        if situation.budget("peak_rss_bytes") and new.subject.program.origin:
            samples.peak_rss_bytes = start_alone(new).peak_rss_bytes
        return samples

    def is_clear(attempts: Sequence[Samples]) -> bool:
        return all(check.verdict != FAIL for check in _timed(situation, attempts))

    rule = until(is_clear, _ATTEMPTS)
    return run_rounds(attempt, rule, situation.settings.max_time) if situation.timed_budgets else []


def _timed(situation: Situation, attempts: Sequence[Samples]) -> Iterator[Check]:
    for budget in situation.timed_budgets if attempts else ():
        if budget.metric.name == "latency":
            yield _latency_check(budget, attempts, situation.settings.runs)
        elif budget.metric.name == "throughput":
            yield service.budget_check(budget, attempts)
        else:
            yield _memory_check(budget, [each.peak_rss_bytes for each in attempts])


def checks(situation: Situation, evidence: Evidence) -> Iterator[Check]:
    yield from _timed(situation, evidence.attempts)
    if situation.timed and not evidence.cannot_run and (budget := situation.budget("peak_device_bytes")):
        yield _memory_check(budget, [evidence.new.peak_device_bytes])
    for budget in situation.budgets:
        if situation.untimeable and budget.metric.rule is not Rule.EXACT:
            yield _not_compared(budget, situation.untimeable.reason, "Remove that marker.")


def _not_compared(budget: Budget, reason: str, fix: str) -> Check:
    return replace(
        Check.not_compared(budget.marker, reason, fix), metric=budget.metric.name, kind="budget", baseline=budget.limit
    )


def _memory_check(budget: Budget, figures: Sequence[int | None]) -> Check:
    known = [each for each in figures if each is not None]
    return counts.budget_check(budget, min(known)) if known else _not_compared(budget, *_WHY_UNKNOWN[budget.marker])


def _fewest_runs(percentile: float) -> int:
    return math.ceil(round(100 / (100 - percentile), 6))


def _latency_check(budget: Budget, attempts: Sequence[Samples], fixed_runs: int | None) -> Check:
    """Checks a latency budget on the best attempt, since noise only ever adds time."""
    needed = _fewest_runs(budget.percentile) if budget.percentile else 1
    long_enough = [each for each in attempts if len(each.runs) >= needed]
    best = min(long_enough or attempts, key=lambda each: each.percentile_s(budget.percentile))
    check, runs = counts.budget_check(budget, best.percentile_s(budget.percentile)), len(best.runs)
    if budget.percentile is None:
        return check
    what = f"The latency budget is on percentile {budget.percentile:g}"
    over = sum(run.wall_s > budget.limit for run in best.runs)
    if long_enough or over > 1:  # Two slow runs are too many, however the rest would have gone.
        return replace(check, note=f"{what}, of {plural(runs, 'run')}.")
    fix = f"Add --nnperf-runs={needed}" if fixed_runs else f"Add --nnperf-max-time={2 * needed * best.median_s:.3g}s"
    return replace(check, verdict=INCONCLUSIVE, note=f"{what}, which needs {needed:,} runs, and had {runs:,}. {fix}.")
