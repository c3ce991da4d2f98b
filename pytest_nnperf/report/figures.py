"""The columns that views can show, and how each is worked out for a group of ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core import metrics, units
from ..core.results import Op
from .tables import Column, Narrow, signed

_MAX_DISTINCT = 3


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    of: Callable[[Sequence[Op]], Any]
    format: Callable[[Any], str] = str
    adds_up: bool = False
    needs_timing: bool = False
    narrow: Narrow = "keep"

    def column(self, narrow: Narrow | None = None) -> Column:
        return Column(self.key, self.title, self.format, self.format is not str, narrow or self.narrow)

    def delta_column(self, narrow: Narrow = "keep") -> Column:
        return Column(f"delta_{self.key}", f"+/-{self.title}", signed(self.format), True, narrow)

    def self_column(self, narrow: Narrow = "keep") -> Column:
        return Column(f"self_{self.key}", f"self {self.title}", self.format, True, narrow)


def _count(field: str) -> Callable[[Sequence[Op]], int | None]:
    """A function that sums a field's known values, as the totals do. It returns None if no value is known."""

    def total(ops: Sequence[Op]) -> int | None:
        known = [value for op in ops if (value := getattr(op, field)) is not None]
        return sum(known) if known or not ops else None

    return total


def _time(field: str) -> Callable[[Sequence[Op]], float | None]:
    """A function that sums a time field. It returns None if an op that ran has no time, as a partial sum misleads."""

    def total(ops: Sequence[Op]) -> float | None:
        has_unattributed = any(op.kind == "unattributed" for op in ops)  # It has the time of ops with no kernel.
        values = [getattr(op, field) for op in ops if op.calls and (op.kernel or not has_unattributed)]
        return None if None in values else float(sum(values))

    return total


def _earliest(ops: Sequence[Op]) -> float | None:
    return min((op.start_s for op in ops if op.start_s is not None), default=None)


def _distinct(texts: Iterable[str | None]) -> str:
    found = list(dict.fromkeys(filter(None, texts)))
    return "; ".join(found if len(found) <= _MAX_DISTINCT else [*found[:_MAX_DISTINCT], "..."])


def shapes_text(op: Op) -> str:
    inputs, outputs = (", ".join(map(units.format_shape, shapes)) for shapes in (op.input_shapes, op.output_shapes))
    text = f"{inputs} => {outputs}" if inputs else outputs
    return f"{op.trees}; {text}" if op.trees else text


def _timed(key: str, title: str, field: str) -> Figure:
    return Figure(key, title, _time(field), units.format_seconds, True, True)


def _counted(key: str, quantity: metrics.Quantity) -> Figure:
    return Figure(key, quantity.title, _count(quantity.op_field), quantity.format, True)


FIGURES = {
    figure.key: figure
    for figure in (
        _timed("time", "time", "time_s"),
        _timed("cpu_time", "cpu", "cpu_time_s"),
        _timed("accelerator_time", "accelerator", "accelerator_time_s"),
        _timed("first", "first", "first_time_s"),
        _timed("average", "average", "mean_time_s"),
        Figure("start", "start", _earliest, units.format_seconds, needs_timing=True),
        _counted("flops", metrics.FLOPS),
        _counted("elementwise_flops", metrics.ELEMENTWISE),
        _counted("params", metrics.PARAMS),
        _counted("weight_bytes", metrics.WEIGHTS),
        _counted("bytes", metrics.ACTIVATIONS),
        Figure("occurrences", "count", lambda ops: sum(op.kind != "unused" for op in ops), "{:,}".format, True),
        Figure("calls", "calls", _count("calls"), "{:,}".format, True),
        Figure("type", "type", lambda ops: _distinct(op.op_type for op in ops)),
        Figure("kernel", "kernel", lambda ops: _distinct(op.kernel for op in ops), needs_timing=True),
        Figure("device", "device", lambda ops: _distinct(op.device for op in ops), needs_timing=True),
        Figure("shapes", "shapes", lambda ops: _distinct(map(shapes_text, ops)), narrow="wrap"),
        Figure("source", "source", lambda ops: _distinct(op.source for op in ops), narrow="wrap"),
        _counted("resident", metrics.RESIDENT),
    )
}  # fmt: skip
