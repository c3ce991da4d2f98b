"""A sweep as one table."""

from __future__ import annotations

from typing import Any

from ..core.checks import PASS, Comparison, Part
from ..core.metrics import FLOPS, MEMORY, TIME
from ..core.units import format_change
from ..gate.checks.growth import power_name
from .phrases import change_text, moved_text
from .tables import Column, Row, Table, Text


def _row(part: Part) -> Row:
    comparison = part.comparison
    new, old = comparison.result, comparison.reference
    row: dict[str, Any] = {"name": part.label, "flops": new.flops, "memory": new.memory_bytes}
    if old and old.flops and old.flops != new.flops:
        row["flops_change"] = format_change(new.flops / old.flops)
    if new.timing:
        row["latency"] = new.timing.undisturbed_s
    for check in comparison.checks:
        if check.is_latency and check.interval:
            row["latency_change"] = change_text(check)
    if comparison.checks:
        row["verdict"] = "FAIL" if comparison.failures else "ok"
    if others := [check for check in comparison.checks if check.verdict != PASS]:
        row["checks"] = moved_text(comparison, others, with_figures=False)
    return row


def sizes_table(comparison: Comparison) -> Table:
    rows = list(map(_row, comparison.parts))
    columns = [
        Column("name", "size"),
        Column("flops", FLOPS.title, FLOPS.format, True),
        Column("flops_change", "change"),
        Column("memory", MEMORY.title, MEMORY.format, True, "drop"),
        Column("latency", "latency", TIME.format, True),
        Column("latency_change", "change"),
        Column("verdict", ""),
        Column("checks", "", narrow="wrap"),
    ]
    return Table("sizes", "", [column for column in columns if any(column.key in row for row in rows)], rows)


def growth_line(comparison: Comparison) -> Text:
    known = {curve.axis: curve for curve in comparison.result.curves if curve.quantity == "flops"}

    def describe(axis: str) -> str:
        if axis not in known:
            return f"of unknown growth in {axis}"
        steepest = f" (most of all {known[axis].ops[0]})" if known[axis].power > 1 else ""
        return f"{power_name(known[axis].power)} in {axis}{steepest}"

    return Text(f"FLOPs are {', and '.join(map(describe, comparison.parts[0].sizes))}.")
