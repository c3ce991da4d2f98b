"""The checks of what a new process shows: start-up, resident memory, and whether the outputs are finite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.checks import FAIL, INCONCLUSIVE, PASS, Check
from ..core.metrics import METRICS, Budget, Metric
from ..core.units import some_of
from ..measure.starts import Starts
from ..measure.timing import Samples
from . import counts

METRIC_NAMES = ("startup", "peak_rss_bytes")
ATTEMPTS = 4
"""How many starts of each side a change must last through. Two are enough if there is no time for more."""


def best(metric: str, starts: Sequence[Starts]) -> tuple[float, float] | None:
    """The old and the new side's least, since noise only ever adds time and memory. None if it cannot be measured."""
    olds, news = ([getattr(start, metric) for start in side] for side in zip(*starts, strict=True))
    return None if None in olds or None in news else (min(olds), min(news))


def _check(metric: Metric, old: float, new: float, tolerance: float, attempts: int) -> Check:
    verdict, note = counts.within(new, old, tolerance) if abs(new - old) > metric.floor else PASS, ""
    if verdict != PASS and attempts < 2:
        verdict, note = INCONCLUSIVE, f"max_time left no time to measure {metric.label} again. Raise it."
    return Check(metric.name, "baseline", verdict, old, new, counts.ratio(new, old), tolerance, note=note)


def paired_checks(
    tolerances: Mapping[str, float], starts: Sequence[Starts], factors: Mapping[str, float]
) -> list[Check]:
    """The checks of start-up and memory. `factors` turn a twin's figures into those of its model."""
    checks = []
    for name in METRIC_NAMES:
        if name in tolerances and starts and (found := best(name, starts)):
            old, new = found
            old = type(old)(old * factors.get(name, 1))
            checks.append(_check(METRICS[name], old, new, tolerances[name], len(starts)))
    return checks


def as_in_production(check: Check, peak_rss_bytes: int | None) -> Check:
    """The sides are compared without what the allocator happens to keep, and the row shows the process with it."""
    if peak_rss_bytes is None or not check.ratio:
        return check
    return replace(check, baseline=round(peak_rss_bytes / check.ratio), current=peak_rss_bytes)


def finite_check(recorded: Mapping[str, bool] | None, outputs: Mapping[str, bool]) -> Check:
    """Fails if a finite output no longer is. A new output must be finite unless some old one was not."""
    was_finite = recorded or {}
    lost = [name for name, finite in outputs.items() if not finite and was_finite.get(name, all(was_finite.values()))]
    before, now = sum(was_finite.values()) if recorded else None, sum(outputs.values())
    note = f"These outputs hold NaN or infinity: {some_of(lost)}. Check the weights and the inputs." if lost else ""
    return Check("finite", "baseline", FAIL if lost else PASS, before, now, note=note)


def rss_budget_check(budget: Budget, attempts: Sequence[Samples]) -> Check:
    figures = [each.peak_rss_bytes for each in attempts if each.peak_rss_bytes is not None]
    if figures:
        return counts.budget_check(budget, min(figures))
    reason = "resident memory can be measured only on Linux, and in a worker process"
    check = Check.not_compared(budget.marker, reason, "Run the test on Linux.")
    return replace(check, metric=budget.metric.name, kind="budget", baseline=budget.limit)
