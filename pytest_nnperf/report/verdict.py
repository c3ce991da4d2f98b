"""What the gate says about one model: its checks, the ops to blame, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from itertools import zip_longest
from typing import Any

from ..core import metrics
from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check, Comparison, OpChange, Record
from ..core.metrics import BUDGETS, METRICS, Rule
from ..core.results import Result
from ..core.units import format_bytes, format_change, format_count, format_seconds, format_shape
from ..gate.diff.align import signature
from ..gate.diff.changes import time_field
from .figures import shapes_text
from .options import Options
from .tables import Block, Column, Row, Table, Text, first_rows, signed
from .views import View, caveats, has_times

_WORDS = {PASS: "ok", FAIL: "FAIL", IMPROVED: "improved", INCONCLUSIVE: "inconclusive", MISSING: "MISSING"}
_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_BUDGET_COLUMNS = {marker.metric.name: marker.columns for marker in BUDGETS.values()}
_BUDGET_NAMES = {marker.metric.name: name.replace("_", " ") for name, marker in BUDGETS.items()}
_DELTAS = (metrics.FLOPS, metrics.ELEMENTWISE, metrics.MEMORY, metrics.RESIDENT, metrics.TIME)
_MOST_CAUSES = 8
_LARGE_TENSOR_BYTES = 1 << 20
_BOUNDLESS_ERROR = 1e4


def _amount(check: Check, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "-" if value is None else "see below"
    return METRICS[check.metric].format(value) if check.metric in METRICS else str(value)


def change_text(check: Check) -> str:
    if check.ratio is None:
        return "from 0" if check.baseline == 0 and check.current else ""
    return format_change(check.ratio, check.interval)


def check_name(check: Check) -> str:
    return _BUDGET_NAMES.get(check.metric, check.metric) if check.kind == "budget" else check.metric


def _allowed(check: Check) -> str:
    """The tolerance or, where that allows more, the metric's floor."""
    if check.tolerance is None:
        return ""
    metric = METRICS.get(check.metric)
    if metric and isinstance(check.baseline, int | float) and metric.floor > abs(check.baseline) * check.tolerance:
        return f"+{metric.format(metric.floor)}"
    return f"+{check.tolerance * 100:g}%"


def checks_table(comparison: Comparison) -> Table:
    rows: list[Row] = []
    for check in comparison.checks:
        before, after = _amount(check, check.baseline), _amount(check, check.current)
        is_count = check.metric in METRICS and METRICS[check.metric].rule is Rule.EXACT
        if before == after and check.verdict == FAIL and is_count and check.ratio:  # Rounding hides the breach.
            before, after = f"{check.baseline:,}", f"{check.current:,}"
        word = _WORDS[check.verdict]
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
    kinds = {check.kind for check in comparison.checks}
    columns = [
        Column("name", "check"),
        Column("baseline", kinds.pop() if len(kinds) == 1 else "against", numeric=True),
        Column("current", "current", numeric=True),
        Column("change", "change"),
        Column("allowed", "allowed"),
        Column("verdict", ""),
    ]
    return Table("checks", "", columns, rows)


def _difference(change: OpChange) -> str:
    """What is different about an op: its shapes, and anything else that changed."""
    old, new = change.old, change.new
    if old is None or new is None:
        return shapes_text(change.op) if change.op.output_shapes else ""
    parts: list[str] = []
    for side in ("input_shapes", "output_shapes"):
        pairs = dict.fromkeys(zip_longest(getattr(old, side), getattr(new, side)))
        parts = parts or [
            f"{format_shape(before)} -> {format_shape(after)}" for before, after in pairs if before != after
        ]
    was, now = old.attributes.split(), new.attributes.split()
    others = {
        "": (" ".join(each for each in was if each not in now), " ".join(each for each in now if each not in was)),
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


def _delta_columns(comparison: Comparison) -> list[Column]:
    """Elementwise work has a column only if it moved, or if nothing else would show the change in work."""
    moved = {check.op_field for check in comparison.checks if check.verdict != PASS}
    columns = []
    for quantity in _DELTAS:
        column = Column(quantity.op_field, quantity.title, signed(quantity.format), numeric=True)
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


def diff_tables(comparison: Comparison, limit: int | None, hint: str = "") -> list[Table]:
    changes = [change for change in comparison.op_diff if change.error_added is None or _is_edited(change)]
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
        Table("op_diff", "Ops that changed, largest cause first", leading + columns + trailing, shown, None, footnote),
        Table(
            "type_diff", "Change by op type", [Column("name", "op type"), *counts, *columns], types, None, more_types
        ),
    ]


def _is_edited(change: OpChange) -> bool:
    return change.old is None or change.new is None or signature(change.old) != signature(change.new)


def _error_table(comparison: Comparison, limit: int | None, hint: str) -> Iterator[Table]:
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
    return f"{share:.2%}" if share < _BOUNDLESS_ERROR else "boundless"


def _folded_table(result: Result, limit: int | None) -> Iterator[Table]:
    """Only tensors large enough to matter: most that are computed from weights are shapes."""
    ops = sorted((op for op in result.ops if op.folded_bytes >= _LARGE_TENSOR_BYTES), key=lambda op: -op.folded_bytes)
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


def _causes_of_failures(comparison: Comparison, limit: int | None) -> Iterator[Table]:
    result, failed = comparison.result, [check for check in comparison.checks if check.verdict == FAIL]
    for check in failed:
        keys = _BUDGET_COLUMNS.get(check.metric) if check.kind == "budget" else None
        if keys and (check.metric != "latency" or has_times(result)):
            if check.metric == "memory" and result.peak_activation_bytes > result.weight_bytes:
                keys = keys[::-1]
            sources = ("source",) if any(op.source for op in result.ops) else ()
            options = Options(
                select=("type", *keys, "shapes", *sources), order_by=keys[0], top=limit and min(limit, _MOST_CAUSES)
            )
            table = View("graph", result, None, options).table()
            columns = [column for column in table.columns if column.key != "cumulative"]
            rows = [row for row in table.rows if row[keys[0]] != 0]
            title = f"Costliest ops for the {check_name(check)}"
            yield replace(table, name=f"costliest_{check.metric}", title=title, columns=columns, rows=rows, footnote="")
    names = {check.metric for check in failed}
    if names & {"peak_rss_bytes", "startup"}:
        yield from _folded_table(result, limit and min(limit, _MOST_CAUSES))
    activations_matter = "peak_rss_bytes" in names and result.peak_activation_bytes >= _LARGE_TENSOR_BYTES
    if result.peak_tensors and (activations_matter or names & {"memory", "peak_activation_bytes"}):
        yield _peak_table(result, limit and min(limit, _MOST_CAUSES))


class Status(Enum):
    """The outcome in a few words, gravest first."""

    REGRESSED = "regressed"
    OVER_BUDGET = "is over budget"
    MISSING = "has no usable baseline"
    INCONCLUSIVE = "is inconclusive"
    IMPROVED = "improved"
    PASSED = "passed"


def status(comparison: Comparison) -> Status:
    def of(check: Check) -> Status:
        if check.verdict == FAIL:
            return Status.REGRESSED if check.kind == "baseline" else Status.OVER_BUDGET
        return _STATUSES[check.verdict]

    found = set(map(of, comparison.failures or comparison.checks))
    return next((each for each in Status if each in found), Status.PASSED)


_STATUSES = {MISSING: Status.MISSING, INCONCLUSIVE: Status.INCONCLUSIVE, IMPROVED: Status.IMPROVED, PASS: Status.PASSED}


def _needs_a_reference(check: Check) -> bool:
    """No update would mend it."""
    return check.metric == "parity" and check.verdict == MISSING


def verdict_blocks(comparison: Comparison, limit: int | None = 12, hint: str = "", accept: str = "") -> list[Block]:
    """`limit` bounds the rows of each table. `accept` is the command that would record the current state."""
    checks: Sequence[Check] = comparison.checks
    unrecorded = comparison.reference is None
    shown = replace(
        comparison, checks=tuple(check for check in checks if not (unrecorded and check.verdict == MISSING))
    )
    blocks: list[Block] = [checks_table(shown)] if shown.checks else []
    notes = dict.fromkeys([*(check.note for check in checks if check.note), *comparison.notes])
    blocks += [
        *map(Text, notes),
        *_error_table(comparison, limit, hint),
        *diff_tables(comparison, limit, hint),
        *_causes_of_failures(comparison, limit),
        *caveats(comparison.result),
    ]
    if accept:
        verdicts = {check.verdict for check in checks if check.kind == "baseline" and not _needs_a_reference(check)}
        leads = {
            FAIL: "Intended? Accept it with:",
            MISSING: "Record it with:",
            IMPROVED: "Improved: update to lock it in:",
        }
        if lead := next((lead for verdict, lead in leads.items() if verdict in verdicts), None):
            blocks.append(Text(accept, "command", lead))
    return blocks


def accepted_line(record: Record) -> str:
    assert record.base
    changes = (" ".join(filter(None, (check.metric, change_text(check)))) for check in record.accepted)
    return f"{record.title} has accepted a regression since {record.base.revision}: {', '.join(changes)}"


def accepted_blocks(record: Record, limit: int | None, hint: str = "") -> list[Block]:
    """What its baseline has accepted since the merge base, with the ops to blame."""
    base = record.base
    if not (base and base.comparison and record.accepted):
        return []
    rows = replace(base.comparison, checks=tuple(each for each in base.comparison.checks if each.verdict != PASS))
    table, *explanation = verdict_blocks(rows, limit, hint)
    assert isinstance(table, Table)
    names = {check.metric for check in record.accepted}
    table = replace(table, rows=[{**row, "verdict": "accepted"} if row["name"] in names else row for row in table.rows])
    blocks = [Text(accepted_line(record), "heading"), table, *explanation]
    if "accepted" in record.comparison.fail_on:
        blocks.append(Text("That fails, since fail_on has 'accepted'. Undo it, or name a later revision in `against`."))
    return blocks


def record_blocks(record: Record, limit: int | None, hint: str = "") -> list[Block]:
    """Its own verdict comes first if it is a failure, and otherwise what it has accepted."""
    own = verdict_blocks(record.comparison, limit, hint, record.accept)
    own += [Text(record.base.note)] if record.base and record.base.note else []
    if not (accepted := accepted_blocks(record, limit, hint)):
        return own
    return (
        [*accepted, Text("Against its own baseline", "heading"), *own]
        if record.comparison.passed
        else [*own, *accepted]
    )


def heading(record: Record) -> Text:
    name = record.title.partition("::")[2] or record.title
    outcome = status(record.comparison)
    if outcome is Status.MISSING and record.comparison.reference:
        return Text(f"{name} could not be fully checked against {record.against}", "heading")
    if record.against and outcome not in (Status.OVER_BUDGET, Status.MISSING):
        return Text(f"{name} {outcome.value} against {record.against}", "heading")
    return Text(f"{name} {outcome.value}", "heading")


def figures_line(result: Result) -> str:
    parts = [
        f"{format_count(result.flops)}FLOPs" if result.flops >= 1000 else f"{result.flops} FLOPs",
        f"{format_count(result.params)} params",
        format_bytes(result.memory_bytes),
    ]
    if result.timing:
        parts.append(f"{format_seconds(result.timing.median_s)} on {result.timing.device}")
    if result.uncounted:
        parts.append(f"uncounted: {' '.join(result.uncounted)}")
    return ", ".join(parts)


def moved_text(comparison: Comparison) -> str:
    """The checks that did not simply pass, and the paired latency change in any case."""
    parts: dict[str, None] = {}
    for check in comparison.checks:
        change = format_change(check.ratio) if check.ratio else ""
        if check.verdict == MISSING and comparison.reference is None:
            parts["no baseline"] = None
        elif check.verdict != PASS:
            word = "" if check.verdict == FAIL and change else _WORDS[check.verdict].lower()
            parts[" ".join(filter(None, (check_name(check), change, word)))] = None
        elif check.interval and check.metric == "latency":
            parts[f"{check.metric} {change}"] = None
    return ", ".join(parts)
