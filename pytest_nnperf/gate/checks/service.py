"""The checks of a service under load, and the notes that explain them. Nothing here runs anything."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from statistics import median

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Check, Comparison
from ...core.metrics import METRICS, SERVICE_METRICS, Budget
from ...core.results import WAITING, Result
from ...core.units import format_change, format_rate, format_seconds, plural
from ...measure.load import TAIL_REQUESTS, LoadSamples
from ...measure.paired import Replay
from ...measure.timing import Samples
from .. import statistics
from ..statistics import Decision

_FIGURES = {"tail_latency": "tail_s", "cpu_per_request": "cpu_s_per_request"}
_FEW_CORES = "Too few cores were free: {}. Run it on a larger or a quieter machine."
_SLOWER, _FAR_SLOWER = 1.05, 1.5
_FAR_MORE = 2.5
"""Some requests stand out if they slowed so many times as much as the rest."""


def _sides(replay: Replay) -> tuple[LoadSamples, LoadSamples]:
    assert isinstance(replay.old, LoadSamples) and isinstance(replay.new, LoadSamples)
    return replay.old, replay.new


def _decide(replay: Replay, metric: str, tolerance: float) -> Decision:
    """These are noisier than throughput, so they get more rounds only if they look too high."""
    if metric == "latency":
        return statistics.decide_latency(replay.log_ratios, replay.lowest_log_ratios, tolerance, is_costly=True)
    figure = attrgetter("tail_log_ratio" if metric == "tail_latency" else "cpu_log_ratio")
    ratios, lowest = replay.independent(figure), replay.independent(lambda each: figure(each) - each.noise_allowance)
    decision = statistics.decide_latency(ratios, lowest, tolerance, is_costly=True)
    old, new = (getattr(side, _FIGURES[metric]) for side in _sides(replay))
    is_small = abs(new - old) < METRICS[metric].floor
    # A round with few requests may lack the slow ones, which all rounds together show.
    ratio = max(decision.estimate.ratio, new / old if len(replay.new.runs) < TAIL_REQUESTS * len(ratios) else 0)
    if not is_small and (decision.verdict == IMPROVED or ratio > 1 + tolerance):
        return decision._replace(verdict=INCONCLUSIVE, is_settled=False) if decision.verdict == PASS else decision
    if metric == "tail_latency" and len(replay.new.runs) < TAIL_REQUESTS:
        return Decision(INCONCLUSIVE, decision.estimate, False)
    return statistics.passing(decision.estimate, tolerance)


def decisions(paired: Mapping[str, float], replay: Replay) -> dict[str, Decision]:
    found = {name: _decide(replay, name, paired[name]) for name in ("latency", *_FIGURES) if name in paired}
    for name, each in found.items():
        if _why_no_pass(name, replay, paired[name]) and len(replay.rounds) >= statistics.MIN_ROUNDS:
            # More rounds could give only a failure.
            found[name] = each._replace(is_settled=each.is_settled or each.estimate.ratio <= 1 + paired[name])
    if any(each.verdict == FAIL and each.is_settled for each in found.values()):  # More rounds would change nothing.
        has_rounds = len(replay.rounds) >= statistics.MIN_ROUNDS
        return {name: each._replace(is_settled=each.is_settled or has_rounds) for name, each in found.items()}
    return found


def is_overloaded(replay: Replay) -> bool:
    return isinstance(replay.new, LoadSamples) and replay.new.is_overloaded


def _why_no_pass(metric: str, replay: Replay, tolerance: float) -> str:
    """A note, if this machine could hide a regression of that metric."""
    old, new = _sides(replay)
    if metric != "cpu_per_request" and (shortage := new.shortage or old.shortage):
        return _FEW_CORES.format(shortage)
    if metric == "tail_latency" and (stall_s := max(old.stall_s, new.stall_s)) > tolerance * old.tail_s:
        return (
            f"Other programs held up one request in a hundred by {format_seconds(stall_s)}, which is as large as the "
            "change that p99 must show. Run it on a quieter machine."
        )
    return ""


def replayed_checks(paired: Mapping[str, float], replay: Replay, advice: str) -> Iterator[Check]:
    """`advice` is for a check that noise leaves undecided."""
    new = _sides(replay)[1]
    for metric, (verdict, found, _) in decisions(paired, replay).items():
        current = 1 / new.requests_per_s if metric == "latency" else getattr(new, _FIGURES[metric])
        note = advice if verdict == INCONCLUSIVE else ""
        if metric == "tail_latency" and verdict == INCONCLUSIVE and len(new.runs) < TAIL_REQUESTS:
            note = (
                f"p99 needs {TAIL_REQUESTS} requests, and there was time for {len(new.runs)}. Raise --nnperf-max-time."
            )
        if verdict != FAIL and (why := _why_no_pass(metric, replay, paired[metric])):
            verdict, note = INCONCLUSIVE, why
        if replay.disturbance and not statistics.is_large_slowdown(replay.lowest_log_ratios, paired[metric]):
            verdict, note = INCONCLUSIVE, f"The times cannot be trusted: {replay.disturbance}. Run it again."
        interval = (found.low, found.high) if math.isfinite(found.high) else None
        old = current / found.ratio
        yield Check(metric, "baseline", verdict, old, current, found.ratio, paired[metric], interval, note)


def agreeing_with(checks: Iterable[Check], old: Result) -> Result:
    """The old side with the figures of the checks, which come from paired ratios and not from pooled requests."""
    found = {x.metric: x.baseline for x in checks if x.kind == "baseline" and x.ratio and isinstance(x.baseline, float)}
    if not (old.service and old.timing):
        return old
    return replace(
        old,
        requests_per_s=1 / found["latency"] if "latency" in found else old.requests_per_s,
        cpu_s_per_request=found.get("cpu_per_request", old.cpu_s_per_request),
        timing=replace(old.timing, p99_s=old.timing.p99_s and found.get("tail_latency", old.timing.p99_s)),
    )


def rate_check(result: Result) -> Iterator[Check]:
    """A failure if the service could not keep up with its rate."""
    if not ((service := result.service) and service.is_overloaded and service.rate and result.requests_per_s):
        return
    rate, reached = service.rate, result.requests_per_s
    note = (
        f"The service cannot keep up with rate={rate:g}: it answers {format_rate(reached)} with "
        f"{plural(service.clients, 'client')}, so its queue would grow without bound."
    )
    if service.shortage:
        note = f"{note} {_FEW_CORES.format(service.shortage)}"
    yield Check(
        "throughput", "budget", INCONCLUSIVE if service.shortage else FAIL, rate, reached, reached / rate, note=note
    )


def budget_check(budget: Budget, attempts: Sequence[Samples]) -> Check:
    """Checks a lower limit on throughput by the best attempt, since noise only ever lowers it."""
    best = max(attempts, key=lambda each: each.requests_per_s)
    reached, shortage = best.requests_per_s, best.shortage if isinstance(best, LoadSamples) else ""
    check = Check("throughput", "budget", PASS, budget.limit, reached, reached / budget.limit)
    if reached >= budget.limit:
        return check
    return replace(check, verdict=INCONCLUSIVE if shortage else FAIL, note=shortage and _FEW_CORES.format(shortage))


def _which_requests(replay: Replay, sizes: Sequence[int], tail: float | None = None) -> str:
    """A sentence on which requests got slower. `tail` is the ratio of `tail_latency`, if that was checked."""
    old, new = _sides(replay)
    ordered = sorted(sizes)
    shortest, longest = ordered[0], ordered[-1]
    short, long = min(ordered[len(sizes) // 3], longest - 1), max(ordered[2 * len(sizes) // 3], shortest + 1)

    def change(low: int, high: int) -> float:
        sides = ([x.end_s - x.due_s for x in side.answers if low <= sizes[x.number] <= high] for side in (old, new))
        before, after = (median(each or [1.0]) for each in sides)
        return after / before

    shorts = longs = overall = new.median_s / old.median_s
    tail = tail or new.tail_s / old.tail_s
    figures = f"median latency {format_change(overall)}, p99 {format_change(tail)}"
    if shortest < longest:
        shorts, longs = change(shortest, short), change(long, longest)
        figures = f"short ones {format_change(shorts)}, long ones {format_change(longs)}, p99 {format_change(tail)}"
    if tail > _SLOWER and tail - 1 > _FAR_MORE * (max(shorts, longs, _SLOWER) - 1):
        return f"A few requests got much slower than the rest: {figures}."
    for name, own, other in (("long", longs, shorts), ("short", shorts, longs)):
        if own > _SLOWER and own - 1 > _FAR_MORE * (other - 1):
            who = (
                f"All requests got slower, the {name} ones most"
                if other > _FAR_SLOWER
                else f"The {name} requests got slower"
            )
            return f"{who}: {figures}."
    return f"{'All requests got slower' if overall > _SLOWER else 'Requests are no slower'}: {figures}."


def _where_the_time_went(old: Result, new: Result) -> str:
    def totals(result: Result) -> dict[str, float]:
        found = dict.fromkeys(("ops", "waiting", "Python", "native threads"), 0.0)
        for op in result.rows:
            other = "waiting" if op.op_type == WAITING else "Python" if op.stack else "native threads"
            found[other if op.kind == "python" else "ops"] += op.time_s or 0.0
        return found

    before, after = totals(old), totals(new)
    most, *others = sorted(after, key=lambda name: before[name] - after[name])
    told = (
        f"{x} {format_seconds(before[x])} -> {format_seconds(after[x])}"
        for x in (most, *others)
        if after[x] or before[x]
    )
    return f"The time went to {most}. For each request: {', '.join(told)}." if after[most] > before[most] else ""


def notes(new: Result, old: Result | None, replay: Replay | None, checks: Sequence[Check]) -> Iterator[str]:
    if not (service := new.service):
        return
    has_failed = any(each.verdict == FAIL and each.metric in ("latency", *_FIGURES) for each in checks)
    if replay and has_failed:
        yield _which_requests(
            replay, service.sizes, next((x.ratio for x in checks if x.metric == "tail_latency"), None)
        )
    if has_failed and old and old.profile and new.profile and (where := _where_the_time_went(old, new)):
        yield where


def as_reported(comparison: Comparison, tolerances: Mapping[str, float | None]) -> Comparison:
    """Turns the gate's `latency`, which is the time per request, into `throughput`.

    If it was not replayed, what it says holds for the other checks of the service too.
    """
    if not comparison.result.service:
        return comparison

    def inverse(value: float | str | None) -> float | None:
        return 1 / value if isinstance(value, float) and value else None

    def reported(check: Check) -> Iterator[Check]:
        if (check.metric, check.kind) != ("latency", "baseline"):
            yield check
            return
        for name in SERVICE_METRICS[: 1 if check.ratio else None]:
            tolerance = None if check.tolerance is None else tolerances[name]
            note = check.note.replace("latency was not", "The service was not", 1) if check.unmeasured else check.note
            old, new, ratio = (
                inverse(x) if check.ratio else None for x in (check.baseline, check.current, check.ratio)
            )
            interval = check.interval and tuple(sorted(1 / each for each in check.interval))
            if tolerances[name] is not None:
                yield Check(
                    name, "baseline", check.verdict, old, new, ratio, tolerance, interval, note, "", check.unmeasured
                )

    return replace(comparison, checks=tuple(each for check in comparison.checks for each in reported(check)))
