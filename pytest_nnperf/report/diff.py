"""Tables of the ops that changed: a summary by edit, and the full list by op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..core import metrics
from ..core.checks import FAIL, PASS, Comparison, OpChange
from ..core.metrics import METRICS, Rule
from ..core.units import format_shape, plural
from ..gate.diff.changes import change_under_load_s, is_edited, moved_checks, moved_fields, time_field
from ..gate.diff.likeness import attribute_changes
from .figures import shapes_text
from .origins import reshaping_edit
from .phrases import shown_figures
from .tables import Block, Column, Row, Table, Text, first_rows, signed
from .views import has_times

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_LEGEND = "+ added, - removed, ~ changed"
_DELTAS = (
    metrics.SYNCS,
    metrics.COLLECTIVES,
    metrics.FLOPS,
    metrics.ELEMENTWISE,
    metrics.MEMORY,
    metrics.RESIDENT,
    metrics.TIME,
)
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


def _difference(change: OpChange) -> str:
    """What is different about an op: its shapes, and anything else that changed."""
    old, new = change.old, change.new
    if change.op.kind == "python":
        return change.op.stack[-1].text if change.op.stack else ""
    if old is None or new is None:
        return shapes_text(change.op) if change.op.output_shapes else ""
    parts: list[str] = []
    for side in ("input_shapes", "output_shapes"):
        pairs = dict.fromkeys(zip_longest(getattr(old, side), getattr(new, side)))
        parts = parts or [
            f"{format_shape(before)} -> {format_shape(after)}" for before, after in pairs if before != after
        ]
    if new.trees:  # Their attributes are the trees themselves.
        is_resized = old.trees and old.trees != new.trees
        return ", ".join([*parts, f"{old.trees} -> {new.trees}" if is_resized else f"other trees: {new.trees}"])
    was, now = attribute_changes(old, new)
    others = {
        "": (" ".join(was), " ".join(now)),
        "op ": (old.op_type, new.op_type),
        "type ": (old.dtype, new.dtype),
        "calls ": (str(old.calls), str(new.calls)),
        "device ": (old.device, new.device) if old.device and new.device else ("", ""),
        "kernel ": (old.kernel or "none", new.kernel or "none") if old.device and new.device else ("", ""),
    }
    parts += [
        f"{what}{before or 'default'} -> {after or 'default'}"
        for what, (before, after) in others.items()
        if before != after
    ]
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
    pairs = dict.fromkeys(zip(old, new, strict=False))
    return ", ".join(f"{format_shape(before)} -> {format_shape(after)}" for before, after in pairs if before != after)


def _delta_columns(comparison: Comparison) -> list[Column]:
    """The columns of changes. Elementwise FLOPs get one only if their check moved, or if no op's FLOPs changed."""
    moved = {check.op_field for check in comparison.checks if check.verdict != PASS}
    columns = []
    for quantity in _DELTAS:
        column = Column(quantity.op_field, quantity.title, signed(quantity.format), numeric=True)
        if quantity in (metrics.SYNCS, metrics.COLLECTIVES) and quantity.op_field not in moved:
            continue
        if quantity is metrics.TIME and not has_times(comparison.result, comparison.reference):
            continue
        if quantity is metrics.TIME and (field := time_field(comparison.checks)) != quantity.op_field:
            column = replace(column, key=field, title="mean time")
        if quantity is (metrics.MEMORY if metrics.RESIDENT.op_field in moved else metrics.RESIDENT):
            continue
        if quantity is metrics.ELEMENTWISE:
            if quantity.op_field not in moved and any(each.delta("flops") for each in comparison.op_diff):
                continue
            column = replace(column, narrow="drop" if "flops" in moved else "keep")
        columns.append(column)
    return columns


def op_tables(comparison: Comparison, limit: int | None, hint: str = "") -> list[Table]:
    changes = [change for change in comparison.op_diff if change.error_added is None or is_edited(change)]
    if not changes:
        return []
    columns = _delta_columns(comparison)
    rows: list[Row] = []
    by_type: dict[str, dict[str, Any]] = {}
    for change in changes:
        deltas = {column.key: change.delta(column.key) for column in columns}
        where = {"shapes": _difference(change), "source": change.op.source or ""}
        rows.append({"change": change.change, "name": change.op.label, "type": change.op_type, **deltas, **where})
        group = by_type.setdefault(change.op_type, {"name": change.op_type, **dict.fromkeys([*_MARKS, *deltas], 0)})
        group[change.change] += 1
        group.update(
            {key: None if None in (group[key], value) else group[key] + value for key, value in deltas.items()}
        )
    leading = [Column("change", "", _MARKS.__getitem__), Column("name", "op"), Column("type", "type")]
    trailing = [Column(key, key, narrow="wrap") for key in ("shapes", "source") if any(row[key] for row in rows)]
    counts = [Column(kind, kind, numeric=True) for kind in _MARKS]
    shown, footnote = first_rows(rows, limit, hint)
    types, more_types = first_rows(list(by_type.values()), limit)
    return [
        Table("op_diff", f"Every op that changed ({_LEGEND})", leading + columns + trailing, shown, None, footnote),
        Table(
            "type_diff", "Change by op type", [Column("name", "op type"), *counts, *columns], types, None, more_types
        ),
    ]


def edits_of(comparison: Comparison) -> dict[str, list[OpChange]]:
    """The changes by edit title, largest cause first. In an older report without titles, each op is its own edit."""
    changes = [change for change in comparison.op_diff if change.error_added is None or is_edited(change)]
    has_failed_a_count = any(
        each.verdict == FAIL and METRICS[each.metric].rule is Rule.EXACT
        for each in comparison.checks
        if each.metric in METRICS
    )
    edits: dict[str, list[OpChange]] = {}
    for change in [each for each in changes if not each.is_minor] or (changes if has_failed_a_count else []):
        edits.setdefault(change.edit or change.op.label, []).append(change)
    return edits


def _delta(changes: Sequence[OpChange], field: str) -> float | None:
    deltas = [change.delta(field) for change in changes]
    return None if None in deltas else sum(filter(None, deltas))


def _notable(comparison: Comparison, edits: dict[str, list[OpChange]]) -> list[str]:
    fields, direction = moved_fields(comparison.checks)
    if len(edits) <= _FEW_EDITS or not fields:
        return list(edits)
    first = next(iter(edits))
    origin = reshaping_edit(comparison, edits[first])
    notable = {first}
    # Elementwise work grows with any wider layer, so it selects rows only if it is the most important change.
    totals = [each for each in fields if each in _NOUNS and each != metrics.ELEMENTWISE.op_field]
    for field in {"flops", fields[0], *(totals or fields)}:
        sizes = {title: direction * (_delta(changes, field) or 0) for title, changes in edits.items()}
        threshold = _NOTABLE_SHARE * max(sizes.values())
        notable |= {title for title, size in sizes.items() if max(size, -size * _OPPOSITE_WEIGHT) >= threshold > 0}
    return list(dict.fromkeys([first, *([origin] if origin in edits else []), *filter(notable.__contains__, edits)]))


def share_of_change(comparison: Comparison, field: str, changes: Sequence[OpChange]) -> float | None:
    """The share of a moved check's change that these rows account for. None if its total is no sum, or unknown."""
    old, new = shown_figures(moved_checks(comparison.checks)[field], comparison.result)
    if field == metrics.TIME.op_field and comparison.result.service and comparison.reference:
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
        return f"That is more than the whole change in {_NOUNS[field]}, since other rows moved the other way."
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
            **{column.key: _delta(changes, column.key) for column in columns},
            "shapes": _resizing(first) if " -> " in title else _difference(first),
            "source": "" if first.op.kind == "python" else _source_with_text(first),  # A line's name has it.
        })  # fmt: skip
    moved = moved_fields(comparison.checks)[0]
    columns = [each for each in columns if each.key in moved or any(row[each.key] != 0 for row in rows)]
    shown = [change for title in titles for change in edits[title]]
    others = (
        len(comparison.op_diff)
        - len(shown)
        - sum(each.error_added is not None and not is_edited(each) for each in comparison.op_diff)
    )
    footnote = f"{_explained(comparison, shown)} {f'Smaller changes: {others:,}{hint}.' if others else ''}".strip()
    leading = [Column("change", "", _MARKS.__getitem__), Column("name", "edit")]
    has_code = any(edits[title][0].op.kind == "python" for title in titles)
    headers = {"shapes": "shapes or code" if has_code else "shapes", "source": "source"}
    trailing = [Column(key, header, narrow="wrap") for key, header in headers.items() if any(x[key] for x in rows)]
    return [Table("edits", f"Largest cause first ({_LEGEND})", leading + columns + trailing, rows, None, footnote)]
