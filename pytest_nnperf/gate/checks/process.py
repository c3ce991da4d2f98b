"""The checks of what a start shows: start-up time, resident and device memory, leaks and compile time."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...core.checks import FAIL, INCONCLUSIVE, PASS, Check
from ...core.metrics import METRICS, Metric
from ...core.progress import Progress
from ...measure.rounds import StoppingRule, run_rounds, until
from ...measure.starts import Starts, compile_both, leaks_of_both, start_both
from ...subjects.base import Leak, Side
from ..evidence import Evidence
from . import counts

_OF_EACH_START = ("startup", "peak_rss_bytes", "peak_device_bytes")
ATTEMPTS, _COMPILE_ATTEMPTS = 4, 2
"""How many starts of each side a change must last through. Two are enough if there is no time for more."""


def start_until(old: Side, new: Side, rule: StoppingRule[Starts], progress: Progress) -> list[Starts]:
    def start(number: int) -> Starts:
        progress(f"starting afresh, try {number + 1}")
        return start_both(old, new, number)

    return run_rounds(start, rule, new.subject.settings.max_time)


def measure(
    tolerances: Mapping[str, float],
    factors: Mapping[str, float],
    evidence: Evidence,
    old: Side,
    new: Side,
    progress: Progress,
) -> Evidence:
    """A call's lone runs had other tests before them. They can clear it, and only starts by itself can fail it."""

    def is_clear(starts: Sequence[Starts]) -> bool:
        return all(each.verdict == PASS for each in _start_checks(tolerances, starts, factors))

    starts = (
        [Starts(old.lone_run, new.lone_run)] if old.lone_run and new.lone_run and "startup" not in tolerances else []
    )
    lacks_memory = (
        "peak_rss_bytes" in tolerances and sys.platform == "linux" and not (starts and best("peak_rss_bytes", starts))
    )
    if not starts or lacks_memory or not is_clear(starts):
        fewest = 2 if new.policy.runs_python else 1  # A call's first start may fill caches on disk.
        starts = start_until(old, new, until(is_clear, ATTEMPTS, fewest), progress)
    evidence, leak = replace(evidence, starts=starts), starts[0].new.leak
    if "leak_bytes" in tolerances and leak and leak.bytes_per_call >= METRICS["leak_bytes"].floor:
        progress("looking for a leak")
        evidence = replace(evidence, leaks=leaks_of_both(old, new))
    if "compile_time" not in tolerances or not new.policy.compiles:
        return evidence
    runs = (side.lone_run and side.lone_run.long_run for side in (old, new))
    seen = [run.compile_s for run in runs if run and run.compile_s is not None]
    if seen[1:] and max(seen) < METRICS["compile_time"].floor:  # No change of that size could fail.
        return replace(evidence, compile_times=[seen])
    progress("compiling with empty caches")
    rule: StoppingRule[list[float]] = until(
        lambda tries: _compile_check(tolerances, tries).verdict == PASS, _COMPILE_ATTEMPTS, _COMPILE_ATTEMPTS
    )
    return replace(evidence, compile_times=run_rounds(partial(compile_both, old, new), rule, 0.0))


def checks(tolerances: Mapping[str, float], factors: Mapping[str, float], evidence: Evidence) -> Iterator[Check]:
    """`factors` turn a twin's figures into those of its model."""
    for check in _start_checks(tolerances, evidence.starts, factors):
        yield _as_in_production(check, evidence.new.peak_rss_bytes) if check.metric == "peak_rss_bytes" else check
    if "leak_bytes" in tolerances and evidence.starts and (first_look := evidence.starts[0].new.leak):
        yield _leak_check(tolerances["leak_bytes"], first_look, evidence.leaks)
    if evidence.compile_times:
        yield _compile_check(tolerances, evidence.compile_times)


def best(metric: str, starts: Sequence[Starts]) -> tuple[float, float] | None:
    """The old and the new side's least, since noise only ever adds time and memory. None if it cannot be measured."""
    olds, news = zip(*(each.figures(metric) for each in starts), strict=True)
    return None if None in olds or None in news else (min(olds), min(news))


def _check(metric: Metric, old: float, new: float, tolerance: float, attempts: int) -> Check:
    verdict, note = counts.within(new, old, tolerance) if abs(new - old) > metric.floor else PASS, ""
    if verdict != PASS and attempts < 2:
        verdict, note = INCONCLUSIVE, f"There was no time to measure {metric.label} again. Raise --nnperf-max-time."
    return Check(metric.name, "baseline", verdict, old, new, counts.ratio(new, old), tolerance, note=note)


def _start_checks(
    tolerances: Mapping[str, float], starts: Sequence[Starts], factors: Mapping[str, float]
) -> list[Check]:
    checks = []
    for name in _OF_EACH_START:
        if name in tolerances and starts and (found := best(name, starts)):
            old, new = found
            old = type(old)(old * factors.get(name, 1))
            checks.append(_check(METRICS[name], old, new, tolerances[name], len(starts)))
    return checks


def _compile_check(tolerances: Mapping[str, float], tries: Sequence[Sequence[float]]) -> Check:
    old, new = map(min, zip(*tries, strict=True))
    return _check(METRICS["compile_time"], old, new, tolerances["compile_time"], len(tries))


def _leak_check(tolerance: float, first_look: Leak, leaks: Sequence[Leak | None]) -> Check:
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
        f"and that had not stopped after {new.calls:,} calls. If a cache fills later, raise --nnperf-max-time.{where}"
    )
    return replace(check, note=note)


def _as_in_production(check: Check, peak_rss_bytes: int | None) -> Check:
    """The sides are compared without what the allocator happens to keep, and the row shows the process with it."""
    if peak_rss_bytes is None or not check.ratio:
        return check
    return replace(check, baseline=round(peak_rss_bytes / check.ratio), current=peak_rss_bytes)
