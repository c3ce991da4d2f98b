"""Tables that explain a failure: the edits and ops that changed, the costliest ops, tensors and numerical errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..core.checks import FAIL, PASS, Comparison, OpChange
from ..core.metrics import BUDGETS, COLLECTIVES, ELEMENTWISE, FLOPS, MEMORY, RESIDENT, SYNCS, TIME
from ..core.results import Result, Shape
from ..core.units import format_bytes, format_seconds, format_shape, plural
from ..gate.diff.changes import change_under_load_s, is_edited, moved_checks, moved_fields, time_field
from ..gate.diff.edits import replaces_ops
from ..gate.diff.likeness import LARGE_TENSOR_BYTES, attribute_changes
from .options import Options, shapes_text
from .origins import reshaping_edit
from .phrases import check_name, is_count, shown_figures
from .tables import Block, Column, Row, Table, Text, signed
from .views import View, has_times

_BUDGET_COLUMNS = {marker.metric.name: marker.columns for marker in BUDGETS.values()}
_TENSOR_COLUMNS = Column("bytes", "size", format_bytes, True), Column("shape", "shape")
_MAX_CAUSES, _MAX_TENSORS = 8, 3
_MAX_SHOWN_ERROR = 1e4
_EXPLAINED_BY_THE_DIFF = {"flops", "params", "weight_bytes", "time_s"}
"""If one of these failed too, the op diff already explains the growth in memory, so the memory tables are left out."""
_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_MARK_COLUMN = Column("change", "", _MARKS.__getitem__)
_LEGEND = "+ added, - removed, ~ changed"
_DELTAS = (SYNCS, COLLECTIVES, FLOPS, ELEMENTWISE, MEMORY, RESIDENT, TIME)
_FEW_EDITS, _MAX_EDITS = 2, 5
_NOTABLE_SHARE = 0.15
"""An edit is listed if it changes a failed quantity by this fraction of what the largest edit does."""
_OPPOSITE_WEIGHT = 0.3
"""The weight of a change in the opposite direction, which must therefore be larger to be listed."""
_ALL_RANGE = (0.995, 1.05)
"""The range of fractions of a change that are reported as "all" of it. The times of ops never add up exactly."""
_MAX_SHOWN_SHARE = 1.25
_NOUNS = {
    "time_s": "time", "mean_time_s": "mean time", "flops": "FLOPs", "elementwise_flops": "elementwise FLOPs",
    "params": "params", "host_syncs": "host syncs", "weight_bytes": "weights",
}  # fmt: skip
"""The display name of each field of `Op` whose total is a sum over the ops."""


def _shape_changes(pairs: Iterable[tuple[Shape | None, Shape | None]]) -> list[str]:
    return [f"{format_shape(old)} -> {format_shape(new)}" for old, new in dict.fromkeys(pairs) if old != new]


def _difference(change: OpChange) -> str:
    """What is different about an op: its shapes, and anything else that changed."""
    old, new = change.old, change.new
    if change.op.kind == "python":
        return change.op.stack[-1].text if change.op.stack else ""
    if old is None or new is None:
        return shapes_text(change.op) if change.op.output_shapes else ""
    parts = _shape_changes(zip_longest(old.input_shapes, new.input_shapes))
    parts = parts or _shape_changes(zip_longest(old.output_shapes, new.output_shapes))
    if new.trees:  # Their attributes are the trees themselves.
        is_resized = old.trees and old.trees != new.trees
        return ", ".join([*parts, f"{old.trees} -> {new.trees}" if is_resized else f"other trees: {new.trees}"])
    removed, added = attribute_changes(old, new)
    others = {
        "": (" ".join(removed), " ".join(added)),
        "op ": (old.op_type, new.op_type),
        "type ": (old.dtype, new.dtype),
        "calls ": (str(old.calls), str(new.calls)),
        "device ": (old.device, new.device) if old.device and new.device else ("", ""),
        "kernel ": (old.kernel or "none", new.kernel or "none") if old.device and new.device else ("", ""),
    }
    parts += [f"{what}{was or 'default'} -> {now or 'default'}" for what, (was, now) in others.items() if was != now]
    text = ", ".join(parts) or (shapes_text(new) if new.output_shapes else "")
    return f"{text} (did not run)" if not new.calls and new.parent is not None else text


def _source_with_text(change: OpChange) -> str:
    source = change.op.source or ""
    text = next((each.text for each in change.op.stack if f"{each.file}:{each.line}" == source), "")
    return f"{source}: {text}" if text else source


def _resizing(change: OpChange) -> str:
    """The operand shapes that changed in a product that was replaced. Scales and zero points are left out."""
    if not (change.old and change.new and change.delta("macs")):
        return ""
    old, new = ([shape for shape in op.input_shapes if shape and len(shape) > 1] for op in (change.old, change.new))
    return ", ".join(_shape_changes(zip(old, new, strict=False)))


def _delta_columns(comparison: Comparison) -> list[Column]:
    """The columns of changes. Elementwise FLOPs get one only if their check moved, or if no op's FLOPs changed."""
    moved = {check.op_field for check in comparison.checks if check.verdict != PASS}
    columns = []
    for quantity in _DELTAS:
        column = Column(quantity.op_field, quantity.title, signed(quantity.format), numeric=True)
        if quantity in (SYNCS, COLLECTIVES) and quantity.op_field not in moved:
            continue
        if quantity is TIME and not has_times(comparison.result, comparison.reference):
            continue
        if quantity is TIME and (field := time_field(comparison.checks)) != quantity.op_field:
            column = replace(column, key=field, title="mean time")
        if quantity is (MEMORY if RESIDENT.op_field in moved else RESIDENT):
            continue
        if quantity is ELEMENTWISE:
            if quantity.op_field not in moved and any(each.delta("flops") for each in comparison.op_diff):
                continue
            column = replace(column, narrow="drop" if "flops" in moved else "keep")
        columns.append(column)
    return columns


def _cost_changes(comparison: Comparison) -> list[OpChange]:
    """The changed ops, without those that are listed only because an error enters there."""
    return [change for change in comparison.op_diff if change.error_added is None or is_edited(change)]


def op_tables(comparison: Comparison, limit: int | None, hint: str = "") -> list[Table]:
    if not (changes := _cost_changes(comparison)):
        return []
    columns = _delta_columns(comparison)
    rows: list[Row] = []
    by_type: dict[str, list[OpChange]] = {}
    for change in changes:
        row = {"change": change.change, "name": change.op.label, "type": change.op_type, **_deltas([change], columns)}
        rows.append(row | {"shapes": _difference(change), "source": change.op.source or ""})
        by_type.setdefault(change.op_type, []).append(change)
    type_rows = [
        {"name": name, **{kind: sum(x.change == kind for x in group) for kind in _MARKS}, **_deltas(group, columns)}
        for name, group in by_type.items()
    ]
    leading = [_MARK_COLUMN, Column("name", "op"), Column("type", "type")]
    trailing = [Column(key, key, narrow="wrap") for key in ("shapes", "source") if any(row[key] for row in rows)]
    counts = [Column(kind, kind, numeric=True) for kind in _MARKS]
    return [
        Table("op_diff", f"Every op that changed ({_LEGEND})", leading + columns + trailing, rows).first(limit, hint),
        Table("type_diff", "Change by op type", [Column("name", "op type"), *counts, *columns], type_rows).first(limit),
    ]


def edits_of(comparison: Comparison) -> dict[str, list[OpChange]]:
    """The changes by edit title, largest cause first. In an older report without titles, each op is its own edit."""
    changes = _cost_changes(comparison)
    has_failed_a_count = any(check.verdict == FAIL and is_count(check) for check in comparison.checks)
    edits: dict[str, list[OpChange]] = {}
    for change in [each for each in changes if not each.is_minor] or (changes if has_failed_a_count else []):
        edits.setdefault(change.edit or change.op.label, []).append(change)
    return edits


def _delta(changes: Sequence[OpChange], field: str) -> float | None:
    deltas = [change.delta(field) for change in changes]
    return None if None in deltas else sum(delta for delta in deltas if delta is not None)


def _deltas(changes: Sequence[OpChange], columns: Sequence[Column]) -> dict[str, Any]:
    return {column.key: _delta(changes, column.key) for column in columns}


def _notable(comparison: Comparison, edits: dict[str, list[OpChange]]) -> list[str]:
    fields, direction = moved_fields(comparison.checks)
    if len(edits) <= _FEW_EDITS or not fields:
        return list(edits)
    first = next(iter(edits))
    origin = reshaping_edit(comparison, edits[first])
    notable = {first}
    # Elementwise work grows with any wider layer, so it selects rows only if it is the most important change.
    totals = [each for each in fields if each in _NOUNS and each != ELEMENTWISE.op_field]
    for field in {"flops", fields[0], *(totals or fields)}:
        sizes = {title: direction * (_delta(changes, field) or 0) for title, changes in edits.items()}
        threshold = _NOTABLE_SHARE * max(sizes.values())
        notable |= {title for title, size in sizes.items() if max(size, -size * _OPPOSITE_WEIGHT) >= threshold > 0}
    return list(dict.fromkeys([first, *([origin] if origin in edits else []), *filter(notable.__contains__, edits)]))


def share_of_change(comparison: Comparison, field: str, changes: Sequence[OpChange]) -> float | None:
    """The share of a moved check's change that these rows account for. None if its total is no sum, or unknown."""
    old, new = shown_figures(moved_checks(comparison.checks)[field], comparison.result)
    if field == TIME.op_field and comparison.result.service and comparison.reference:
        old, new = 0.0, change_under_load_s(comparison.reference, comparison.result, moved_fields(comparison.checks)[1])
    if field not in _NOUNS or not (isinstance(old, int | float) and isinstance(new, int | float)) or old == new:
        return None
    return None if (delta := _delta(changes, field)) is None else delta / (new - old)


def _explained(comparison: Comparison, shown: Sequence[OpChange]) -> str:
    field = next((each for each in moved_checks(comparison.checks) if each in _NOUNS), None)
    if not field or (share := share_of_change(comparison, field, shown)) is None:
        return ""
    amount = "all" if share >= _ALL_RANGE[0] else f"{share:.0%}" if share >= 0.005 else "none"
    if _ALL_RANGE[1] < share <= _MAX_SHOWN_SHARE:
        return f"That is {share:.0%} of the change in {_NOUNS[field]}."
    if share > _MAX_SHOWN_SHARE:
        why = "ops are timed in separate runs" if field.endswith("time_s") else "other rows moved the other way"
        return f"That is more than the whole change in {_NOUNS[field]}, since {why}."
    return f"That explains {amount} of the change in {_NOUNS[field]}."


def edit_blocks(comparison: Comparison, limit: int | None, hint: str = "") -> list[Block]:
    edits, minor = edits_of(comparison), sum(change.is_minor for change in comparison.op_diff)
    if not edits:
        only = f"{plural(minor, 'op')} changed only in constants, shape arithmetic or spelling{hint}."
        return [Text(only)] if minor else []
    titles = list(edits) if limit is None else _notable(comparison, edits)[: min(limit, _MAX_EDITS)]
    columns, rows = _delta_columns(comparison), list[Row]()
    for title in titles:
        changes = edits[title]
        first = changes[0]
        kinds = {change.change for change in changes if change.op.kind == first.op.kind}
        rows.append({
            "change": "changed" if len(kinds) > 1 else first.change,
            "name": title,
            **_deltas(changes, columns),
            "shapes": _resizing(first) if replaces_ops(changes) else _difference(first),
            "source": "" if first.op.kind == "python" else _source_with_text(first),  # A line's name has it.
        })  # fmt: skip
    moved = moved_fields(comparison.checks)[0]
    columns = [each for each in columns if each.key in moved or any(row[each.key] != 0 for row in rows)]
    shown = [change for title in titles for change in edits[title]]
    others = len(_cost_changes(comparison)) - len(shown)
    footnote = f"{_explained(comparison, shown)} {f'Smaller changes: {others:,}{hint}.' if others else ''}".strip()
    leading = [_MARK_COLUMN, Column("name", "edit")]
    is_code = [edits[title][0].op.kind == "python" for title in titles]
    headers = {"shapes": "code" if all(is_code) else "shapes or code" if any(is_code) else "shapes", "source": "source"}
    trailing = [Column(key, header, narrow="wrap") for key, header in headers.items() if any(x[key] for x in rows)]
    return [Table("edits", f"Largest cause first ({_LEGEND})", leading + columns + trailing, rows, None, footnote)]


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
        yield Table("errors", "Where the error enters, worst first", columns, rows).first(limit, hint)


def _error_text(share: float) -> str:
    return f"{share:.2%}" if share < _MAX_SHOWN_ERROR else "boundless"


def _folded_table(result: Result, limit: int | None) -> Iterator[Table]:
    """The table of large constant-folded tensors. Small ones, which are mostly shapes, are left out."""
    ops = sorted((op for op in result.ops if op.folded_bytes >= LARGE_TENSOR_BYTES), key=lambda op: -op.folded_bytes)
    rows = [{"name": op.label, "bytes": op.folded_bytes, "shape": format_shape(op.output_shapes[0])} for op in ops]
    columns = [Column("name", "made by"), *_TENSOR_COLUMNS]
    if rows:
        yield Table("folded", "Tensors computed from weights, which the runtime keeps", columns, rows).first(limit)


def _peak_table(result: Result, limit: int | None) -> Table:
    rows = [
        {"name": name, "producer": op, "shape": format_shape(shape) if shape is not None else "", "bytes": size}
        for name, op, shape, size in result.peak_tensors
    ]
    columns = [Column("name", "tensor"), *_TENSOR_COLUMNS]
    if not all(tensor.name.startswith(tensor.producer) for tensor in result.peak_tensors):
        columns.append(Column("producer", "made by", narrow="wrap"))
    title = f"Alive at the peak of {format_bytes(result.peak_activation_bytes)}"
    if result.profile and result.profile.arena_peak_bytes is not None:
        title += f" (the runtime's arena peaked at {format_bytes(result.profile.arena_peak_bytes)})"
    return Table("peak", title, columns, rows).first(limit)


def device_memory_table(comparison: Comparison, limit: int | None) -> Iterator[Table]:
    """The tensors that explain a rise in device memory, or a breach of its budget."""
    if not any((check.metric, check.verdict) == ("peak_device_bytes", FAIL) for check in comparison.checks):
        return

    def sizes(result: Result | None) -> Counter[str]:
        held = {tensor.name: tensor.bytes for tensor in result.device_tensors} if result else {}
        return Counter(held | {"(activations at their peak)": result.peak_activation_bytes if result else 0})

    is_budget = not any(check.metric == "peak_device_bytes" and check.moved for check in comparison.checks)
    added = sizes(comparison.result) - sizes(None if is_budget else comparison.reference)
    shapes = {tensor.name: format_shape(tensor.shape) for tensor in comparison.result.device_tensors}
    rows = [{"name": name, "bytes": size, "shape": shapes.get(name, "")} for name, size in added.most_common()]
    size_column = Column("bytes", "size" if is_budget else "added", format_bytes, True)
    columns = [Column("name", "held by"), size_column, Column("shape", "shape")]
    if rows:
        table = Table("device_memory", "Largest cause first (memory on the device)", columns, rows)
        yield table.first(limit and min(limit, _MAX_CAUSES))


def causes_of_failures(comparison: Comparison, limit: int | None) -> Iterator[Table]:
    result, failed = comparison.result, [check for check in comparison.checks if check.verdict == FAIL]
    for check in failed:
        keys = _BUDGET_COLUMNS.get(check.metric) if check.kind == "budget" else None
        if keys and (check.metric != "latency" or has_times(result)):
            if check.metric == "memory" and result.peak_activation_bytes > result.weight_bytes:
                keys = keys[::-1]
            sources = ("source",) if any(op.source for op in result.ops) else ()
            top = limit and min(limit, _MAX_CAUSES)
            options = Options(select=("type", *keys, "shapes", *sources), order_by=keys[0], top=top)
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
    explains_rss = "peak_rss_bytes" in names and result.peak_activation_bytes >= LARGE_TENSOR_BYTES and not has_edits
    if result.peak_tensors and (explains_rss or names & {"memory", "peak_activation_bytes"}):
        yield _peak_table(result, limit and min(limit, _MAX_CAUSES if "memory" in names else _MAX_TENSORS))
