"""The checks of what a new process shows: start-up, compile time, memory, leaks and finite outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.checks import FAIL, INCONCLUSIVE, PASS, Check
from ..core.metrics import METRICS, Budget, Metric
from ..core.units import some_of
from ..measure.starts import Starts
from ..subjects.base import Leak
from . import counts

METRIC_NAMES = ("startup", "peak_rss_bytes", "peak_device_bytes")
"""The metrics that each start gives."""
_WHY_UNKNOWN = {
    "rss_budget": ("resident memory can be measured only on Linux, and in a worker process", "Run the test on Linux."),
    "device_memory_budget": (
        "it ran on no accelerator whose memory can be read",
        "Run the test on a GPU. On any machine, memory_budget limits the counted memory.",
    ),
}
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


def compile_check(tolerance: float, tries: Sequence[Sequence[float]]) -> Check:
    old, new = map(min, zip(*tries, strict=True))
    return _check(METRICS["compile_time"], old, new, tolerance, len(tries))


def leak_check(tolerance: float, first_look: Leak, leaks: Sequence[Leak | None]) -> Check:
    """`leaks` is empty if the first look found none. The old side then has no figure, since it was not measured."""
    if not leaks or (new := leaks[1]) is None:
        return Check("leak_bytes", "baseline", PASS, None, first_look.bytes_per_call, tolerance=tolerance)
    metric = METRICS["leak_bytes"]
    old_bytes = leaks[0].bytes_per_call if leaks[0] and leaks[0].bytes_per_call >= metric.floor / 2 else 0
    check = _check(metric, old_bytes, new.bytes_per_call, tolerance, ATTEMPTS)
    if check.verdict != FAIL:
        return check
    where = f" It is allocated at {new.source}" if new.source else ""
    note = (
        f"Each call keeps {metric.format(new.bytes_per_call)} more on the {'device' if new.is_on_device else 'host'}, "
        f"and that had not stopped after {new.calls:,} calls. If a cache fills later, raise max_time.{where}"
    )
    return replace(check, note=note)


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


def memory_budget_check(budget: Budget, figures: Sequence[int | None]) -> Check:
    """The check of a budget on measured memory, by the least of its figures."""
    if known := [each for each in figures if each is not None]:
        return counts.budget_check(budget, min(known))
    check = Check.not_compared(budget.marker, *_WHY_UNKNOWN[budget.marker])
    return replace(check, metric=budget.metric.name, kind="budget", baseline=budget.limit)
