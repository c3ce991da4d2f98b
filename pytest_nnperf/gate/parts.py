"""From the comparisons of a sweep's sizes, or a generation's phases, to one. Nothing here runs anything."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.checks import FAIL, INCONCLUSIVE, MISSING, PASS, Check, Comparison, Part
from ..core.metrics import Budget, Rule
from ..core.results import Result
from ..core.settings import Settings
from ..core.units import some_of
from ..subjects.grouping import Grouping
from ..subjects.subject_arguments import label_of, sizes_in
from .checks import counts, service

_MAX_DOUBLINGS = 16


def _total_budgets(result: Result, budgets: Sequence[Budget], settings: Settings) -> Iterator[Check]:
    yield from counts.against_budgets(result, budgets, settings)
    for budget in budgets:
        if budget.metric.name == "latency" and result.timing:
            yield counts.budget_check(budget, result.timing.median_s)


def _last_that_fits(grouping: Grouping, main: Part, budget: Budget, axis: str, low: int, high: int | None) -> str:
    """A sentence on the largest size within the budget, found by exact counts between `low`, which fits, and `high`."""
    assert grouping.count_at
    count_at, top, gaps = grouping.count_at, main.sizes, main.comparison.result.uncounted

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


def _what_fits(grouping: Grouping, parts: Sequence[Part], budget: Budget) -> Iterator[str]:
    """A note for each axis on the largest size that fits the budget, with the other axes at their largest."""
    main = parts[grouping.main_index]
    top, name = main.sizes, budget.marker.replace("_", " ")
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
            is_exact = grouping.count_at and budget.metric.rule is Rule.EXACT and low
            more = _last_that_fits(grouping, main, budget, axis, low, high) if is_exact else ""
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
    """The part that did worst. Of equals, it is the last."""
    return max(reversed(parts), key=_severity)


def combined(
    grouping: Grouping,
    comparisons: Mapping[str, Comparison],
    settings: Settings,
    budgets: Sequence[Budget] = (),
    dropped: Sequence[str] = (),
) -> Comparison:
    """One comparison from those of the parts, by label. `dropped` has the parts that only the baseline has."""
    if "" in comparisons:
        return service.as_reported(comparisons[""], settings.tolerance)
    own, parts = list[Check](), list[Part]()
    for label, comparison in comparisons.items():
        own += [check for check in comparison.checks if check.metric == "growth"]
        labelled = tuple(replace(check, part=label) for check in comparison.checks if check.metric != "growth")
        parts.append(Part(label, grouping.finish_part(label, replace(comparison, checks=labelled)), sizes_in(label)))
    main, notes = parts[grouping.main_index].comparison, list[str]()
    if dropped:
        note = f"The baseline also has {some_of(dropped)}, which the test no longer measures."
        own.append(Check("inputs", "baseline", FAIL, ", ".join(dropped), "", note=note))
    if total := grouping.total([part.comparison.result for part in parts]):
        main = replace(main, result=total, reference=None)
        own += _total_budgets(total, budgets, settings)
        if not main.result.timing and any(each.metric.name == "latency" for each in budgets):
            notes.append("The latency budget was not checked: it needs --nnperf.")
    else:
        notes += [note for budget in budgets for note in _what_fits(grouping, parts, budget)]
    checks = (*(check for part in parts for check in part.comparison.checks), *own)
    notes += dict.fromkeys(note for part in parts for note in part.comparison.notes)
    op_diff = worst(parts).comparison.op_diff
    return replace(main, checks=checks, op_diff=op_diff, notes=tuple(notes), parts=tuple(parts))
