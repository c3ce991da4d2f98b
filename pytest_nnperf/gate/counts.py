"""Checks of counts: against a baseline, and against budgets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from fractions import Fraction

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Check
from ..core.metrics import BUDGETS, COUNTS
from ..core.results import Measurement
from ..core.settings import Settings
from ..references.baseline.document import describe_inputs
from ..subjects.onnx.counting.walk import NO_FORMULA

Budgets = Mapping[str, float]
"""Limits by marker name."""


def ratio(current: float, baseline: float) -> float | None:
    return current / baseline if baseline else None if current else 1.0


def within(current: float, baseline: float, tolerance: float) -> str:
    """Exact, so that a change of just the tolerance passes."""
    slack = Fraction(baseline) * Fraction(str(tolerance))
    change = Fraction(current) - Fraction(baseline)
    return FAIL if change > slack else IMPROVED if -change > slack else PASS


def _uncounted(result: Measurement, settings: Settings) -> Counter[str]:
    allowed = set(settings.allow_uncounted)
    return Counter(
        op.op_type
        for op in result.ops
        if op.uncounted and allowed.isdisjoint((op.op_type, f"{op.domain}::{op.op_type}", f"{op.domain}.{op.op_type}"))
    )


def _uncounted_advice(op_types: Collection[str], result: Measurement) -> str:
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


def against_baseline(
    old: Measurement, new: Measurement, settings: Settings, ungated: Mapping[str, str] | None = None
) -> list[Check]:
    """`ungated` gives the reason for each metric that is only reported."""
    checks = []
    before, after = describe_inputs(old.inputs), describe_inputs(new.inputs)
    if before != after:
        checks.append(
            Check("inputs", "baseline", FAIL, before, after, note=f"The inputs were {before}. Now they are {after}.")
        )
    for metric in COUNTS:
        tolerance = settings.tolerance[metric.name]
        if tolerance is not None:
            baseline, current = getattr(old, metric.name), getattr(new, metric.name)
            verdict, note = within(current, baseline, tolerance), (ungated or {}).get(metric.name, "")
            if note:
                verdict = PASS if verdict == PASS else INCONCLUSIVE
            checks.append(
                Check(
                    metric.name, "baseline", verdict, baseline, current, ratio(current, baseline), tolerance, note=note
                )
            )
    was, now = _uncounted(old, settings), _uncounted(new, settings)
    if now - was:
        checks.append(
            Check("uncounted", "baseline", FAIL, was.total(), now.total(), note=_uncounted_advice(now - was, new))
        )
    return checks


def budget_check(metric: str, limit: float, current: float, note: str = "") -> Check:
    """Budgets are inclusive. A note gives another reason to fail."""
    return Check(
        metric, "budget", FAIL if note or current > limit else PASS, limit, current, ratio(current, limit), note=note
    )


def against_budgets(result: Measurement, budgets: Budgets, settings: Settings) -> list[Check]:
    checks, hidden = [], _uncounted(result, settings)
    for marker, limit in budgets.items():
        budget = BUDGETS[marker]
        if budget.field:
            note = _uncounted_advice(hidden, result) if hidden and budget.needs_all_ops else ""
            checks.append(budget_check(budget.metric, limit, getattr(result, budget.field), note))
    return checks
