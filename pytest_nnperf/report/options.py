"""The options of a view: columns, order and filters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..core import metrics, units
from ..core.errors import NnperfError, suggest
from ..core.results import Op, Result, Span
from .tables import Column, Narrow, signed

VIEWS = ("op", "scope", "code", "graph", "summary")
FORMATS = ("text", "markdown", "csv", "json", "html", "trace")
TRACKER_FORMATS = ("bencher", "github-action-benchmark")
"""The formats of benchmark trackers. They apply only to an entire run."""
_MINIMUMS = {
    "min_time": ("time", units.parse_latency),
    "min_flops": ("flops", units.parse_flops),
    "min_bytes": ("bytes", units.parse_bytes),
    "min_params": ("params", units.parse_params),
}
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
    distinct = list(dict.fromkeys(filter(None, texts)))
    return "; ".join(distinct if len(distinct) <= _MAX_DISTINCT else [*distinct[:_MAX_DISTINCT], "..."])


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


def _option(default: Any, summary: str) -> Any:
    return field(default=default, metadata={"help": summary})


@dataclass(frozen=True)
class Options:
    select: Sequence[str] = _option((), f"columns to show, from: {', '.join(FIGURES)}")
    order_by: str | None = _option(None, "a column to sort by, or name")
    depth: int | None = _option(None, "levels of a tree to show (default: all)")
    top: int | None = _option(None, "rows to show; in a tree, under each parent")
    min_time: float | None = _option(None, "hide rows with less time, such as 0.1ms")
    min_flops: float | None = _option(None, "hide rows with fewer FLOPs, such as 1M")
    min_bytes: float | None = _option(None, "hide rows with less memory, such as 1MiB")
    min_params: float | None = _option(None, "hide rows with fewer parameters")
    start: Sequence[str] = _option((), "begin at the rows whose names match this regex")
    show: Sequence[str] = _option((), "show only the rows whose names match this regex")
    hide: Sequence[str] = _option((), "hide the rows whose names match this regex")
    op_types: Sequence[str] = _option((), "account only for op types that match this regex in full")
    devices: Sequence[str] = _option((), "account only for ops that ran on this device")
    step: int | None = _option(None, "use the times of one profiled run, counting from 0")
    all_frames: bool = _option(False, "in the code view, show torch's and the exporter's own frames too")
    width: int | None = _option(None, "columns of text (default: the terminal's)")

    def accounts_for(self, op: Op) -> bool:
        wanted_type = not self.op_types or any(re.fullmatch(pattern, op.op_type) for pattern in self.op_types)
        return wanted_type and (not self.devices or op.device in [name.partition(":")[0] for name in self.devices])

    def starts_at(self, name: str) -> bool:
        return not self.start or _matches(self.start, name)

    def shows(self, name: str, ops: Sequence[Op], old_ops: Sequence[Op] = ()) -> bool:
        if (self.show and not _matches(self.show, name)) or _matches(self.hide, name):
            return False
        for option, (key, _) in _MINIMUMS.items():
            if minimum := getattr(self, option):
                values = [FIGURES[key].of(side) for side in (ops, old_ops)]
                if None not in values and max(values) < minimum:
                    return False
        return True

    def at_step(self, result: Result) -> Result:
        """The result with the times of the chosen run in place of those over all runs."""
        if self.step is None:
            return result
        if not result.profile or self.step >= len(result.profile.steps):
            kept = f"{units.plural(len(result.profile.steps), 'run')} kept" if result.profile else "it was only counted"
            raise NnperfError(f"There is no step {self.step}: {kept}. Use profile() with runs={self.step + 1}.")
        spans, rows = result.profile.steps[self.step], list(result.rows)
        by_row = defaultdict[int, list[Span]](list)
        for span in spans:
            by_row[span.op].append(span)
        for index, op in enumerate(rows):
            if op.kernel and op.time_s is not None:
                cpu = sum(span.cpu_s for span in by_row[index])
                device = sum(span.accelerator_s or 0.0 for span in by_row[index])
                start = min((span.start_s for span in by_row[index]), default=None)
                op = replace(op, cpu_time_s=cpu, accelerator_time_s=device, start_s=start)
                rows[index] = replace(op, time_s=cpu + device, mean_time_s=cpu + device)
        count = len(result.ops)
        glue = tuple(rows[count : count + len(result.profile.glue)])
        profile = replace(result.profile, glue=glue, steps=(spans,), run_s=result.profile.run_s[self.step :][:1])
        return replace(result, ops=tuple(rows[:count]), profile=profile)


HELP: dict[str, str] = {each.name: each.metadata["help"] for each in fields(Options)}
LISTS = tuple(each.name for each in fields(Options) if each.default == ())
WHOLE_NUMBERS = ("depth", "top", "step", "width")


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def parse_options(given: Mapping[str, Any]) -> Options:
    values = {}
    for name, value in given.items():
        if name not in HELP:
            raise NnperfError(f"Unknown view option {name!r}. {suggest(name, HELP)}")
        if value is not None:
            values[name] = _parse(name, value)
    return Options(**values)


def _parse(name: str, value: Any) -> Any:
    if name in _MINIMUMS:
        return _MINIMUMS[name][1](value, name)
    if name in WHOLE_NUMBERS and (type(value) is not int or value < 0):
        raise NnperfError(f"{name}: {value!r} is not a whole number, 0 or more.")
    if name in LISTS:
        items = list(value) if isinstance(value, list | tuple | set) else [value]
        value = [getattr(item, "pattern", str(item)) for item in items]
        if name in ("select", "devices") or (name == "op_types" and not any("{" in item for item in value)):
            value = [part.strip() for item in value for part in item.split(",") if part.strip()]
    if name in ("select", "order_by"):
        choices = [*FIGURES, "name"]
        for key in value if name == "select" else [value]:
            if key not in choices:
                raise NnperfError(f"{name}: there is no column {key!r}. {suggest(key, choices)}")
    elif name in LISTS:
        for pattern in value:
            try:
                re.compile(pattern)
            except re.error as error:
                raise NnperfError(f"{name}: {pattern!r} is not a valid regex ({error}). Escape its brackets.") from None
    return value
