"""Tables that explain a failure, other than the op diff: the costliest ops, large tensors and numerical errors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..core.checks import FAIL, Comparison
from ..core.metrics import BUDGETS
from ..core.results import Result
from ..core.units import format_bytes, format_seconds, format_shape
from ..gate.diff.likeness import LARGE_TENSOR_BYTES
from .diff import edits_of
from .options import Options
from .phrases import check_name
from .tables import Column, Row, Table, first_rows
from .views import View, has_times

_BUDGET_COLUMNS = {marker.metric.name: marker.columns for marker in BUDGETS.values()}
_MAX_CAUSES, _MAX_TENSORS = 8, 3
_MAX_SHOWN_ERROR = 1e4
_EXPLAINED_BY_THE_DIFF = {"flops", "params", "weight_bytes", "time_s"}
"""If one of these failed too, the op diff already explains the growth in memory, so the memory tables are left out."""


def error_table(comparison: Comparison, limit: int | None, hint: str) -> Iterator[Table]:
    rows: list[Row] = [
        {
            "name": change.op.label,
            "type": change.op_type,
            "error_added": change.error_added,
            "time_saved_s": change.time_saved_s,
            "source": change.op.source or "",
        }
        for change in comparison.op_diff
        if change.error_added is not None
    ]
    columns = [Column("name", "op"), Column("type", "type"), Column("error_added", "error added", _error_text, True)]
    if any(row["time_saved_s"] is not None for row in rows):
        columns.append(Column("time_saved_s", "time saved", format_seconds, True))
    if any(row["source"] for row in rows):
        columns.append(Column("source", "source", narrow="wrap"))
    if rows:
        shown, footnote = first_rows(rows, limit, hint)
        yield Table("errors", "Where the error enters, worst first", columns, shown, None, footnote)


def _error_text(share: float) -> str:
    return f"{share:.2%}" if share < _MAX_SHOWN_ERROR else "boundless"


def _folded_table(result: Result, limit: int | None) -> Iterator[Table]:
    """The table of large constant-folded tensors. Small ones, which are mostly shapes, are left out."""
    ops = sorted((op for op in result.ops if op.folded_bytes >= LARGE_TENSOR_BYTES), key=lambda op: -op.folded_bytes)
    rows = [{"name": op.label, "bytes": op.folded_bytes, "shape": format_shape(op.output_shapes[0])} for op in ops]
    columns = [Column("name", "made by"), Column("bytes", "size", format_bytes, True), Column("shape", "shape")]
    if rows:
        shown, footnote = first_rows(rows, limit)
        yield Table("folded", "Tensors computed from weights, which the runtime keeps", columns, shown, None, footnote)


def _peak_table(result: Result, limit: int | None) -> Table:
    rows = [
        {"name": name, "producer": op, "shape": format_shape(shape) if shape is not None else "", "bytes": size}
        for name, op, shape, size in result.peak_tensors
    ]
    columns = [
        Column("name", "tensor"),
        Column("bytes", "size", format_bytes, True),
        Column("shape", "shape"),
    ]
    if not all(tensor.name.startswith(tensor.producer) for tensor in result.peak_tensors):
        columns.append(Column("producer", "made by", narrow="wrap"))
    title = f"Alive at the peak of {format_bytes(result.peak_activation_bytes)}"
    if result.profile and result.profile.arena_peak_bytes is not None:
        title += f" (the runtime's arena peaked at {format_bytes(result.profile.arena_peak_bytes)})"
    shown, footnote = first_rows(rows, limit)
    return Table("peak", title, columns, shown, None, footnote)


def device_memory_table(comparison: Comparison, limit: int | None) -> Iterator[Table]:
    """The tensors that explain a rise in device memory, or a breach of its budget."""
    if not any((check.metric, check.verdict) == ("peak_device_bytes", FAIL) for check in comparison.checks):
        return

    def sizes(result: Result | None) -> dict[str, int]:
        held = {each.name: each.bytes for each in result.device_tensors} if result else {}
        return held | {"(activations at their peak)": result.peak_activation_bytes if result else 0}

    new, is_budget = comparison.result, not any(x.metric == "peak_device_bytes" and x.moved for x in comparison.checks)
    before, shapes = sizes(None if is_budget else comparison.reference), {x.name: x.shape for x in new.device_tensors}
    rows: list[Row] = [
        {
            "name": name,
            "bytes": size - before.get(name, 0),
            "shape": format_shape(shapes[name]) if name in shapes else "",
        }
        for name, size in sorted(sizes(new).items(), key=lambda item: before.get(item[0], 0) - item[1])
        if size > before.get(name, 0)
    ]
    columns = [Column("name", "held by"), Column("bytes", "size" if is_budget else "added", format_bytes, True)]
    if rows:
        shown, footnote = first_rows(rows, limit and min(limit, _MAX_CAUSES))
        title = "Largest cause first (memory on the device)"
        yield Table("device_memory", title, [*columns, Column("shape", "shape")], shown, None, footnote)


def causes_of_failures(comparison: Comparison, limit: int | None) -> Iterator[Table]:
    result, failed = comparison.result, [check for check in comparison.checks if check.verdict == FAIL]
    for check in failed:
        keys = _BUDGET_COLUMNS.get(check.metric) if check.kind == "budget" else None
        if keys and (check.metric != "latency" or has_times(result)):
            if check.metric == "memory" and result.peak_activation_bytes > result.weight_bytes:
                keys = keys[::-1]
            sources = ("source",) if any(op.source for op in result.ops) else ()
            options = Options(
                select=("type", *keys, "shapes", *sources), order_by=keys[0], top=limit and min(limit, _MAX_CAUSES)
            )
            table = View("graph", result, None, options).table()
            columns = [column for column in table.columns if column.key != "cumulative"]
            rows = [row for row in table.rows if row[keys[0]] != 0]
            title = f"Costliest ops for the {check_name(check)}"
            yield replace(table, name=f"costliest_{check.metric}", title=title, columns=columns, rows=rows, footnote="")
    names = {check.metric for check in failed}
    if limit and {check.op_field for check in failed if check.kind == "baseline"} & _EXPLAINED_BY_THE_DIFF:
        names &= {"memory"}
    has_edits = bool(limit and edits_of(comparison))  # The edit's row has the memory that it adds.
    if names & {"peak_rss_bytes", "startup"} and not has_edits:
        yield from _folded_table(result, limit and min(limit, _MAX_TENSORS))
    activations_matter = (
        "peak_rss_bytes" in names and result.peak_activation_bytes >= LARGE_TENSOR_BYTES and not has_edits
    )
    if result.peak_tensors and (activations_matter or names & {"memory", "peak_activation_bytes"}):
        yield _peak_table(result, limit and min(limit, _MAX_CAUSES if "memory" in names else _MAX_TENSORS))
