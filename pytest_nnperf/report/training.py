"""The totals of a training step's forward, recompute, backward and optimiser."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core.results import BACKWARD, OPTIMISER, RECOMPUTE, Op, Result
from .figures import FIGURES
from .tables import Column, Row, Table
from .views import has_times

_NAMES = {"": "forward", RECOMPUTE: "recompute", BACKWARD: "backward", OPTIMISER: "optimiser"}
_OUTSIDE = "Python and waiting"


def _rows_of(result: Result, name: str) -> list[Op]:
    return [op for op in result.rows if (_NAMES[op.phase] if op.kind == "op" else _OUTSIDE) == name]


def totals(result: Result, old: Result | None = None) -> Iterator[Table]:
    """One table, if either side is a training step."""
    if not any(op.phase for side in (result, old) if side for op in side.ops):
        return
    is_timed = has_times(result, old)
    figures = [FIGURES[key] for key in ("flops", "elementwise_flops", "time")[: 2 + is_timed]]
    rows: list[Row] = []
    for name in (*_NAMES.values(), *[_OUTSIDE] * is_timed):
        now, before = _rows_of(result, name), _rows_of(old, name) if old else []
        row: dict[str, Any] = {"name": name}
        for figure in figures:
            value, was = figure.of(now), figure.of(before)
            row |= {figure.key: value, f"delta_{figure.key}": None if None in (value, was) else value - was}
        rows += [row] if now or before else []
    columns = [column for each in figures for column in (each.column(), each.delta_column())[: 1 + bool(old)]]
    columns = [each for each in columns if not (old and "elementwise" in each.key)]
    yield Table("training", "", [Column("name", "training step"), *columns], rows)
