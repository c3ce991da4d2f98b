"""From the comparisons of a sweep's sizes, or a generation's phases, to one. Nothing here runs anything."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from ..core.checks import FAIL, INCONCLUSIVE, MISSING, PASS, Check, Comparison, Part
from ..core.errors import NnperfError
from ..core.metrics import OF_PHASES, Budget, Rule
from ..core.results import DECODE, Result, Timing
from ..core.units import some_of
from ..subjects.base import Side, SubjectGroup
from ..subjects.given import label_of, sizes_in
from . import counts

_MAX_DOUBLINGS = 16
_OF_A_RUN = ("first_run_s", "min_s", "median_s", "mean_s", "p95_s", "max_s")


def budgets_of(group: SubjectGroup, side: Side, budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
    """Each size must keep to the budgets. Those of a generation limit all of it, and its memory peaks in the end."""
    if not group.is_generation:
        return budgets
    if any(budget.percentile for budget in budgets):
        raise NnperfError(
            "A generation's latency_budget limits its whole time, and takes no percentile. "
            "For the slowest steps, assert on result.decode.timing."
        )
    return tuple(each for each in budgets if each.metric.name == "peak_rss_bytes" and side is group.main)


def _as_a_phase(side: Side, comparison: Comparison) -> Comparison:
    """Its latency goes by the phase's name. Decoding's is the mean of its steps."""

    def with_time(result: Result) -> Result:
        timing = result.timing
        if timing and side.part == DECODE:
            batch = (result.inputs[0].shape or (1,))[0]
            return replace(result, per_token_s=timing.mean_s, tokens_per_s=batch / timing.mean_s)
        return replace(result, first_token_s=timing.median_s) if timing else result

    new = with_time(comparison.result)

    def renamed(check: Check) -> Check:
        if not check.is_latency:
            return check
        now = new.per_token_s or check.current
        old = now / check.ratio if isinstance(now, float) and check.ratio else check.baseline
        return replace(check, metric=OF_PHASES[side.part], baseline=old, current=now)

    old = comparison.reference and with_time(comparison.reference)
    return replace(comparison, result=new, reference=old, checks=tuple(map(renamed, comparison.checks)))


def _total_timing(prefill: Timing, step: Timing, steps: int) -> Timing:
    """Each prefill, followed by the steps at their mean."""
    rest_s, own_rest_s = steps * step.mean_s, steps * fmean(step.steady_samples_s)
    later = {name: getattr(prefill, name) + rest_s for name in _OF_A_RUN}
    later["samples_s"] = tuple(each + rest_s for each in prefill.samples_s)
    later["own_samples_s"] = tuple(each + own_rest_s for each in prefill.own_samples_s)
    return replace(prefill, **later, p99_s=None)


def _generation(group: SubjectGroup, parts: Sequence[Part]) -> Result:
    prefill, last = parts[0].comparison.result, parts[-1].comparison.result
    decode = last if len(parts) > 1 else None
    steps = group.main.steps if decode else 0
    return replace(
        group.total or last,
        prefill=prefill,
        decode=decode,
        first_token_s=prefill.first_token_s,
        per_token_s=last.per_token_s,
        tokens_per_s=last.tokens_per_s,
        timing=_total_timing(prefill.timing, last.timing, steps) if prefill.timing and last.timing else None,
        peak_rss_bytes=last.peak_rss_bytes and max(last.peak_rss_bytes, prefill.peak_rss_bytes or 0),
    )


def _generation_budgets(result: Result, budgets: Sequence[Budget], group: SubjectGroup) -> Iterator[Check]:
    yield from counts.against_budgets(result, budgets, group.main.subject.settings)
    for budget in budgets:
        if budget.metric.name == "latency" and result.timing:
            yield counts.budget_check(budget, result.timing.median_s)


def _last_that_fits(
    group: SubjectGroup, budget: Budget, top: dict[str, int], axis: str, low: int, high: int | None
) -> str:
    """By exact counts, between a size that fits and one that does not."""
    assert group.count_at
    count_at, gaps = group.count_at, group.main.counts.uncounted

    def fits(size: int) -> bool | None:
        found = count_at(top | {axis: size})
        value = budget.metric.of(found) if found and found.uncounted == gaps else None
        return None if value is None else value <= budget.limit

    for _ in range(_MAX_DOUBLINGS):
        if high is None:
            low, high = (2 * low, None) if fits(2 * low) else (low, 2 * low)
    if high is None:
        return ""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return f" By exact counts, it holds up to {axis}={low}." if fits(high) is False else ""


def _what_fits(group: SubjectGroup, parts: Sequence[Part], budget: Budget) -> Iterator[str]:
    """For each axis, with the others at their largest."""
    top, name = sizes_in(group.main.part), budget.marker.replace("_", " ")
    for axis in top:
        verdicts = {
            part.sizes[axis]: check.verdict
            for part in parts
            for check in part.comparison.checks
            if (check.kind, check.metric) == ("budget", budget.metric.name) and part.sizes | {axis: top[axis]} == top
        }
        low = max((size for size, verdict in verdicts.items() if verdict == PASS), default=None)
        high = min((size for size in verdicts if size > (low or 0)), default=None)
        if low is not None:
            is_exact = group.count_at and budget.metric.rule is Rule.EXACT and low
            more = _last_that_fits(group, budget, top, axis, low, high) if is_exact else ""
            yield f"The largest size that fits the {name} is {label_of(top | {axis: low})}.{more}"
        elif verdicts:
            yield f"No size fits the {name}, down to {label_of(top | {axis: min(verdicts)})}."


def _severity(part: Part) -> tuple[bool, bool, float]:
    checks = part.comparison.checks
    slowed = (each.ratio or 1 for each in checks if each.is_latency and each.verdict == FAIL)
    grown = (each.ratio or 1 for each in checks if each.verdict == FAIL)
    has_moved = any(each.verdict not in (PASS, MISSING, INCONCLUSIVE) for each in checks)
    return not part.comparison.passed, has_moved, 1000 * max(slowed, default=0) + max(grown, default=0)


def worst(parts: Sequence[Part]) -> Part:
    """Of equals, the last."""
    return max(reversed(parts), key=_severity)


def combined(
    group: SubjectGroup, comparisons: Sequence[Comparison], budgets: Sequence[Budget] = (), dropped: Sequence[str] = ()
) -> Comparison:
    """`dropped` has the parts that only the baseline has."""
    if not group.main.part:
        return comparisons[0]
    own, parts = list[Check](), list[Part]()
    for side, comparison in zip(group.parts, comparisons, strict=True):
        own += [check for check in comparison.checks if check.metric == "growth"]
        labelled = tuple(replace(check, part=side.part) for check in comparison.checks if check.metric != "growth")
        comparison = replace(comparison, checks=labelled)
        comparison = _as_a_phase(side, comparison) if group.is_generation else comparison
        parts.append(Part(side.part, comparison, sizes_in(side.part)))
    main, notes = parts[group.main_index].comparison, list[str]()
    if dropped:
        note = f"The baseline also has {some_of(dropped)}, which the test no longer measures."
        own.append(Check("inputs", "baseline", FAIL, ", ".join(dropped), "", note=note))
    if group.is_generation:
        main = replace(main, result=_generation(group, parts), reference=None)
        own += _generation_budgets(main.result, budgets, group)
        if not main.result.timing and any(each.metric.name == "latency" for each in budgets):
            notes.append("The latency budget was not checked: it needs --nnperf.")
    else:
        notes += [note for budget in budgets for note in _what_fits(group, parts, budget)]
    checks = (*(check for part in parts for check in part.comparison.checks), *own)
    notes += dict.fromkeys(note for part in parts for note in part.comparison.notes)
    op_diff = worst(parts).comparison.op_diff
    return replace(main, checks=checks, op_diff=op_diff, notes=tuple(notes), parts=tuple(parts))
