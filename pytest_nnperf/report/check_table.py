"""The table of checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core import metrics
from ..core.checks import FAIL, PASS, Check, Comparison
from ..core.metrics import METRICS, Rule
from ..core.results import Result
from ..core.units import format_rough_seconds, plural
from ..gate.checks.growth import power_name
from .phrases import (
    FEW_SAMPLES,
    change_text,
    check_name,
    clock_note,
    has_counts,
    metric_name,
    shown_figures,
    verdict_word,
)
from .tables import Block, Column, Row, Table, Text


def _amount(check: Check, value: float | str | None) -> str:
    if check.metric == "growth" and isinstance(value, int):
        return power_name(value)
    if value is None or isinstance(value, str):
        return "-" if value is None else "see below"
    if check.metric == "finite":
        return plural(int(value), "output")
    if check.metric in FEW_SAMPLES and check.kind == "baseline":
        return format_rough_seconds(value)
    return METRICS[check.metric].format(value) if check.metric in METRICS else str(value)


def _allowed(check: Check) -> str:
    """The tolerance or, where that allows more, the metric's floor."""
    if check.tolerance is None:
        return ""
    metric = METRICS.get(check.metric)
    old = 0 if check.baseline is None and check.metric == "leak_bytes" else check.baseline
    if metric and isinstance(old, int | float) and metric.floor > abs(old) * check.tolerance:
        return f"+{metric.format(metric.floor)}"
    return f"{'-' if metric and metric.higher_is_better else '+'}{check.tolerance * 100:.4g}%"


def _is_only_a_note(check: Check) -> bool:
    """Whether it passes though it is beyond its tolerance, for the reason in its note."""
    if check.verdict != PASS or not check.note:
        return False
    return check.ratio is not None and check.tolerance is not None and check.ratio > 1 + check.tolerance


def _passed_line(checks: Sequence[Check]) -> str:
    """The line that names what passed. A metric that passed in only some sizes or phases is left to the table."""
    others = {check.metric for check in checks if check.verdict != PASS}
    passed = [
        check for check in checks if check.verdict == PASS and (check.metric not in others or check.kind == "budget")
    ]
    names = (
        f"{check_name(each)} {change_text(each).partition(' ')[0]}".strip() if each.is_speed else metric_name(each)
        for each in passed
    )
    return f"Passed: {', '.join(dict.fromkeys(names))}." if passed else ""


def _counts_nothing(check: Check, result: Result) -> bool:
    is_count = check.metric in METRICS and METRICS[check.metric].rule is Rule.EXACT
    return is_count and (check.kind, check.verdict) == ("baseline", PASS) and not has_counts(result)


def checks_blocks(comparison: Comparison, checks: Sequence[Check], *, in_full: bool) -> list[Block]:
    """The table of checks. Those that passed share one line, unless `in_full`."""
    checks = [check for check in checks if not _counts_nothing(check, comparison.result_for(check))]
    listed = checks if in_full else [check for check in checks if check.verdict != PASS]
    single = () if comparison.result.service else listed
    timed = next((each for each in single if each.op_field == metrics.TIME.op_field and each.kind == "baseline"), None)
    lines: tuple[str, ...] = (
        "" if in_full else _passed_line(checks),
        clock_note(comparison.result_for(timed)) if timed else "",
    )
    if timed and timed.metric != "per_token" and any(check.metric == "per_token" for check in listed):
        lines = (*lines, "per_token is a mean.")
    if not listed:
        return [Text(line) for line in lines if line]
    return [replace(_table(comparison, listed), footnote=" ".join(filter(None, lines)))]


def _table(comparison: Comparison, checks: Sequence[Check]) -> Table:
    rows: list[Row] = []
    for check in checks:
        before, after = (_amount(check, each) for each in shown_figures(check, comparison.result_for(check)))
        is_count = check.metric in METRICS and METRICS[check.metric].rule is Rule.EXACT
        if before == after and check.verdict == FAIL and is_count and check.ratio:  # Rounding hides the breach.
            before, after = f"{check.baseline:,}", f"{check.current:,}"
        word = "note" if _is_only_a_note(check) else verdict_word(check)
        rows.append({
            "name": check_name(check),
            "baseline": before,
            "current": after,
            "change": change_text(check),
            "allowed": _allowed(check),
            "verdict": word.upper() if check in comparison.failures else word,
            "raw": {
                "baseline": check.baseline, "current": check.current, "allowed": check.tolerance,
                "change": None if check.ratio is None else check.ratio - 1, "verdict": check.verdict,
            },
        })  # fmt: skip
    kinds = {check.kind for check in checks}
    columns = [
        Column("name", "check"),
        Column("baseline", kinds.pop() if len(kinds) == 1 else "against", numeric=True),
        Column("current", "current", numeric=True),
        Column("change", "change"),
        Column("allowed", "allowed"),
        Column("verdict", ""),
    ]
    return Table("checks", "", columns, rows)
