"""Checks of counts: against a baseline, and against budgets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Check, Verdict
from ...core.key_names import named_like
from ...core.metrics import BUDGETS, COUNTS, METRICS, Budget, Rule
from ...core.results import NO_FORMULA, UNWATCHED, Result, describe_tensors
from ...core.settings import Settings
from . import growth

_NOTHING_COUNTED = (
    "No op was counted, so the budget would hold whatever the call does. Use latency_budget or rss_budget."
)


def ratio(current: float, baseline: float) -> float | None:
    return current / baseline if baseline else None if current else 1.0


def within(current: float, baseline: float, tolerance: float) -> Verdict:
    """Exact, so that a change of just the tolerance passes."""
    slack = Fraction(baseline) * Fraction(str(tolerance))
    change = Fraction(current) - Fraction(baseline)
    return FAIL if change > slack else IMPROVED if -change > slack else PASS


def _uncounted(result: Result, settings: Settings) -> Counter[str]:
    allowed = set(settings.allow_uncounted)
    return Counter(
        op.op_type
        for op in result.ops
        if op.uncounted and allowed.isdisjoint((op.op_type, f"{op.domain}::{op.op_type}", f"{op.domain}.{op.op_type}"))
    )


def _uncounted_advice(op_types: Collection[str], result: Result) -> str:
    unknown = list(dict.fromkeys(op.op_type for op in result.ops if op.uncounted == NO_FORMULA))
    shapeless = [op_type for op_type in op_types if op_type not in unknown]
    if unknown and shapeless:
        return (
            f"Not counted: {', '.join(op_types)}. Shapes are unknown after {', '.join(unknown)}. Give them with "
            "pytest_nnperf.register_formula(..., shapes=), or name the library in custom_op_libraries."
        )
    return (
        f"Not counted: {', '.join(op_types)}. Teach the counter with pytest_nnperf.register_formula, "
        f"or accept the gap with allow_uncounted={list(op_types)}."
    )


def inputs_check(old: Result, new: Result, *, by_name: bool = True) -> Check | None:
    """A failure if the two sides' inputs differ, so that a smaller batch cannot hide a larger model."""
    old_inputs = named_like(old.inputs, new.inputs)
    sides = old_inputs, named_like(new.inputs, old_inputs)
    before, after = (describe_tensors(sorted(side, key=lambda each: each.name)) for side in sides)
    unnamed = (Counter((each.dtype, each.shape) for each in side.inputs) for side in (old, new))
    if before == after or (not by_name and next(unnamed) == next(unnamed)):
        return None
    return Check("inputs", "baseline", FAIL, before, after, note=f"The inputs were {before}. Now they are {after}.")


def _as_exported(side: Result) -> int:
    """What can be compared with the parameters of a file, or of a module's export."""
    return side.params if side.exported_params is None else side.exported_params


def against_reference(old: Result, new: Result, settings: Settings, ungated: Mapping[str, str]) -> list[Check]:
    """The checks of the counts. `ungated` gives the reason for each metric that is only reported."""
    if any(op.uncounted == UNWATCHED for op in (*old.ops[:1], *new.ops[:1])):
        return []
    checks = []
    for metric in COUNTS:
        tolerance, baseline, current = settings.tolerance[metric.name], metric.of(old), metric.of(new)
        if tolerance is None or baseline is None or current is None:
            continue
        if metric.name == "params" and (old.exported_params is None) != (new.exported_params is None):
            baseline, current = (_as_exported(side) for side in (old, new))
        verdict, note = within(current, baseline, tolerance), ungated.get(metric.name, "")
        if note and verdict != PASS:
            verdict = INCONCLUSIVE
        checks.append(
            Check(metric.name, "baseline", verdict, baseline, current, ratio(current, baseline), tolerance, note=note)
        )
    if settings.tolerance["growth"] is not None:
        checks += growth.checks(old, new)
    was, now = _uncounted(old, settings), _uncounted(new, settings)
    if now - was:
        checks.append(
            Check("uncounted", "baseline", FAIL, was.total(), now.total(), note=_uncounted_advice(now - was, new))
        )
    return checks


def allowing_for_draws(check: Check, new: Result, draws: Sequence[Result]) -> Check:
    """Widens the tolerance of a count by how much that varies between a random model's draws."""
    metric = METRICS[check.metric]
    if metric not in COUNTS or check.tolerance is None or not isinstance(check.baseline, int):
        return check
    values = [metric.of(each) or 0 for each in (new, *draws)]
    if not (spread := round((max(values) - min(values)) / (min(values) or 1), 3)):
        return check
    tolerance = round(check.tolerance + spread, 6)
    note = f"{check.metric} varies by {spread:.1%} between {len(values)} random draws, which is added to its tolerance."
    return replace(check, verdict=within(values[0], check.baseline, tolerance), tolerance=tolerance, note=note)


def budget_check(budget: Budget, current: float, fault: str = "") -> Check:
    """The check of one budget. `fault` is another reason to fail than being over the limit."""
    verdict: Verdict = FAIL if fault or current > budget.limit else PASS
    return Check(budget.metric.name, "budget", verdict, budget.limit, current, ratio(current, budget.limit), note=fault)


def against_budgets(result: Result, budgets: Sequence[Budget], settings: Settings) -> list[Check]:
    """The checks of those budgets that limit a count."""
    checks, hidden = [], _uncounted(result, settings)
    gap = _uncounted_advice(hidden, result) if hidden else "" if result.ops else _NOTHING_COUNTED
    for budget in budgets:
        if budget.metric.rule is Rule.EXACT and (current := budget.metric.of(result)) is not None:
            checks.append(budget_check(budget, current, gap if BUDGETS[budget.marker].needs_all_ops else ""))
    return checks
