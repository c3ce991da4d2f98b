"""The options of a view: columns, order and filters."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..core import units
from ..core.errors import NnperfError, suggest
from ..core.results import Op, Result
from .figures import FIGURES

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
        by_row: dict[int, list[Any]] = {index: [] for index in range(len(rows))}
        for span in spans:
            by_row[span.op].append(span)
        for index, op in enumerate(rows):
            if op.kernel and op.time_s is not None:
                cpu = sum(span.cpu_s for span in by_row[index])
                device = sum(span.accelerator_s or 0.0 for span in by_row[index])
                start = min((span.start_s for span in by_row[index]), default=None)
                total = cpu + device
                rows[index] = replace(
                    op, time_s=total, mean_time_s=total, cpu_time_s=cpu, accelerator_time_s=device, start_s=start
                )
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
