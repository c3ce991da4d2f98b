"""What the gate says about one model: its checks, the ops to blame, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from itertools import zip_longest
from typing import Any

from ..core import metrics
from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check, Comparison, OpChange, Part, Record
from ..core.metrics import BUDGETS, METRICS, Rule
from ..core.results import Result
from ..core.units import format_bytes, format_seconds, format_shape
from ..gate.diff.align import signature
from ..gate.diff.changes import time_field
from ..gate.growth import power_name
from ..gate.parts import worst
from . import sweep
from .figures import shapes_text
from .options import Options
from .tables import Block, Column, Row, Table, Text, first_rows, signed
from .views import View, caveats, has_times
from .words import WORDS, change_text, check_name

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_BUDGET_COLUMNS = {marker.metric.name: marker.columns for marker in BUDGETS.values()}
_DELTAS = (metrics.FLOPS, metrics.ELEMENTWISE, metrics.MEMORY, metrics.RESIDENT, metrics.TIME)
_MOST_CAUSES = 8
_LARGE_TENSOR_BYTES = 1 << 20
_BOUNDLESS_ERROR = 1e4


def _amount(check: Check, value: float | str | None) -> str:
    if check.metric == "growth" and isinstance(value, int):
        return power_name(value)
    if value is None or isinstance(value, str):
        return "-" if value is None else "see below"
    return METRICS[check.metric].format(value) if check.metric in METRICS else str(value)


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
        word = WORDS[check.verdict]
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


def _in_the_table(comparison: Comparison) -> tuple[Check, ...]:
    """A sweep has a table of its own, so only its worst size is told in full."""
    parts = comparison.parts or [Part("", comparison)]
    unrecorded = {part.label for part in parts if not part.comparison.reference}
    checks = [each for each in comparison.checks if not (each.verdict == MISSING and each.part in unrecorded)]
    if comparison.is_sweep:
        sizes, told = {part.label for part in parts}, worst(parts).label
        checks = [each for each in checks if each.part not in sizes or (each.part == told and each.verdict != PASS)]
    return tuple(checks)


def _to_explain(comparison: Comparison) -> list[Part]:
    """The size that did worst, or each phase that failed, the worse first."""
    if not comparison.parts:
        return [Part("", comparison)]
    first = worst(comparison.parts)
    others = [each for each in comparison.parts if each is not first and each.comparison.failures and not each.sizes]
    over_budget = tuple(check for check in comparison.failures if check.kind == "budget" and not check.part)
    return [first, *others, *([Part("", Comparison(comparison.result, checks=over_budget))] if over_budget else [])]


def _explanation(comparison: Comparison, limit: int | None, hint: str) -> Iterator[Table]:
    yield from _error_table(comparison, limit, hint)
    yield from diff_tables(comparison, limit, hint)
    yield from _causes_of_failures(comparison, limit)


def verdict_blocks(comparison: Comparison, limit: int | None = 12, hint: str = "", accept: str = "") -> list[Block]:
    """`limit` bounds the rows of each table. `accept` is the command that would record the current state."""
    checks: Sequence[Check] = comparison.checks
    blocks: list[Block] = [sweep.sizes_table(comparison)] if comparison.is_sweep else []
    if shown := _in_the_table(comparison):
        blocks.append(checks_table(replace(comparison, checks=shown)))
    blocks += map(Text, dict.fromkeys([*(check.note for check in checks if check.note), *comparison.notes]))
    for part in _to_explain(comparison):
        for table in _explanation(part.comparison, limit, hint):
            where = f"{'At' if part.sizes else 'In'} {part.label}: {table.title[:1].lower()}{table.title[1:]}"
            blocks.append(replace(table, title=where) if part.label else table)
    blocks += caveats(comparison.result)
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
    changes = (" ".join(filter(None, (check_name(check), change_text(check)))) for check in record.accepted)
    return f"{record.title} has accepted a regression since {record.base.revision}: {', '.join(changes)}"


def accepted_blocks(record: Record, limit: int | None, hint: str = "") -> list[Block]:
    """What its baseline has accepted since the merge base, with the ops to blame."""
    base = record.base
    if not (base and base.comparison and record.accepted):
        return []
    rows = replace(base.comparison, checks=tuple(each for each in base.comparison.checks if each.verdict != PASS))
    names = {*map(check_name, record.accepted), *(check.part for check in record.accepted)}

    def as_accepted(block: Block) -> Block:
        if not (isinstance(block, Table) and block.name in ("checks", "sizes")):
            return block
        return replace(
            block, rows=[{**row, "verdict": "accepted"} if row["name"] in names else row for row in block.rows]
        )

    blocks = [Text(accepted_line(record), "heading"), *map(as_accepted, verdict_blocks(rows, limit, hint))]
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
    if outcome is Status.MISSING and record.comparison.has_reference:
        return Text(f"{name} could not be fully checked against {record.against}", "heading")
    if record.against and outcome not in (Status.OVER_BUDGET, Status.MISSING):
        return Text(f"{name} {outcome.value} against {record.against}", "heading")
    return Text(f"{name} {outcome.value}", "heading")
