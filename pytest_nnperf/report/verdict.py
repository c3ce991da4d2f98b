"""What the gate says about one model: its checks, the ops to blame, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check, Judgement, OpChange, Record
from ..core.metrics import METRICS
from ..core.results import Measurement
from ..core.units import format_bytes, format_change, format_count, format_seconds, format_shape
from .figures import shapes_text
from .options import Options
from .tables import Block, Column, Row, Table, Text, first_rows, signed
from .views import View, caveats, has_times

_WORDS = {PASS: "ok", FAIL: "FAIL", IMPROVED: "improved", INCONCLUSIVE: "inconclusive", MISSING: "MISSING"}
_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_BUDGET_COLUMNS = {
    "flops": ("flops",),
    "params": ("params",),
    "memory": ("weight_bytes", "bytes"),
    "latency": ("time", "flops"),
}
_DELTAS = (
    ("flops", "FLOPs", format_count),
    ("elementwise_flops", "elementwise", format_count),
    ("memory_bytes", "memory", format_bytes),
    ("time_s", "time", format_seconds),
)


def _amount(check: Check, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "-" if value is None else "see below"
    return METRICS[check.metric].format(value) if check.metric in METRICS else str(value)


def change_text(check: Check) -> str:
    if check.ratio is None:
        return "from 0" if check.baseline == 0 and check.current else ""
    low, high = ((bound - 1) * 100 for bound in check.interval or (1, 1))
    return format_change(check.ratio) + f" ({low:.1f}..{high:.1f})" * bool(check.interval)


def check_name(check: Check) -> str:
    return f"{check.metric} budget" if check.kind == "budget" else check.metric


def checks_table(judgement: Judgement) -> Table:
    rows: list[Row] = []
    for check in judgement.checks:
        before, after = _amount(check, check.baseline), _amount(check, check.current)
        if before == after and check.verdict == FAIL and isinstance(check.current, int):  # Rounding hides the breach.
            before, after = f"{check.baseline:,}", f"{check.current:,}"
        word = _WORDS[check.verdict]
        rows.append({
            "name": check_name(check),
            "baseline": before,
            "current": after,
            "change": change_text(check),
            "allowed": "" if check.tolerance is None else f"+{check.tolerance * 100:g}%",
            "verdict": word.upper() if check in judgement.failures else word,
            "raw": {
                "baseline": check.baseline, "current": check.current, "allowed": check.tolerance,
                "change": None if check.ratio is None else check.ratio - 1, "verdict": check.verdict,
            },
        })  # fmt: skip
    kinds = " / ".join(dict.fromkeys(check.kind for check in judgement.checks))
    columns = [
        Column("name", "check"),
        Column("baseline", kinds if len(kinds) < 9 else "against", numeric=True),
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
    idle = not new.calls and new.parent is not None
    return ", ".join(parts or [shapes_text(new)] * bool(new.output_shapes)) + " (did not run)" * idle


def diff_tables(judgement: Judgement, limit: int | None, hint: str = "") -> list[Table]:
    changes = judgement.op_diff
    if not changes:
        return []
    moved = {
        METRICS[check.metric].op_field
        for check in judgement.checks
        if check.verdict != PASS and check.metric in METRICS
    }
    timed = has_times(judgement.result, judgement.reference)
    columns = [
        Column(
            key, title, signed(formatter), True, "drop" if key == "elementwise_flops" and "flops" in moved else "keep"
        )
        for key, title, formatter in _DELTAS
        if (key != "time_s" or timed)
        and (key != "elementwise_flops" or key in moved or not any(each.delta("flops") for each in changes))
    ]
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


def _peak_table(result: Measurement, limit: int | None) -> Table:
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


def _causes_of_failures(judgement: Judgement, limit: int | None) -> Iterator[Table]:
    result, failed = judgement.result, [check for check in judgement.checks if check.verdict == FAIL]
    for check in failed:
        keys = _BUDGET_COLUMNS.get(check.metric) if check.kind == "budget" else None
        if keys and (check.metric != "latency" or has_times(result)):
            if check.metric == "memory" and result.peak_activation_bytes > result.weight_bytes:
                keys = keys[::-1]
            sources = ("source",) * any(op.source for op in result.ops)
            options = Options(select=("type", *keys, "shapes", *sources), order_by=keys[0], top=limit and min(limit, 8))
            table = View("graph", result, None, options).table()
            columns = [column for column in table.columns if column.key != "cumulative"]
            rows = [row for row in table.rows if row[keys[0]] != 0]
            title = f"Costliest ops for the {check.metric} budget"
            yield replace(table, name=f"costliest_{check.metric}", title=title, columns=columns, rows=rows, footnote="")
    if result.peak_tensors and any(check.metric in ("memory", "peak_activation_bytes") for check in failed):
        yield _peak_table(result, limit and min(limit, 8))


def status(judgement: Judgement) -> str:
    """A few words on the outcome."""
    failures = judgement.failures
    for verdict, kind, words in (
        (FAIL, "baseline", "regressed"),
        (FAIL, "budget", "is over budget"),
        (MISSING, "baseline", "has no usable baseline"),
        (INCONCLUSIVE, "baseline", "is inconclusive"),
        (IMPROVED, "baseline", "improved"),
    ):
        if any(check.verdict == verdict and check.kind == kind for check in failures or judgement.checks):
            return words
    return "passed"


def verdict_blocks(judgement: Judgement, limit: int | None = 12, hint: str = "") -> list[Block]:
    """`limit` bounds the rows of each table."""
    checks: Sequence[Check] = judgement.checks
    unrecorded = judgement.reference is None
    shown = replace(judgement, checks=tuple(check for check in checks if not (unrecorded and check.verdict == MISSING)))
    blocks: list[Block] = [checks_table(shown)] if shown.checks else []
    notes = dict.fromkeys([*(check.note for check in checks if check.note), *judgement.notes])
    blocks += [
        *map(Text, notes),
        *diff_tables(judgement, limit, hint),
        *_causes_of_failures(judgement, limit),
        *caveats(judgement.result),
    ]
    if isinstance(judgement, Record) and judgement.accept:
        verdicts = {check.verdict for check in checks if check.kind == "baseline"}
        leads = {
            FAIL: "Intended? Accept it with:",
            MISSING: "Record it with:",
            IMPROVED: "Improved: update to lock it in:",
        }
        if lead := next((lead for verdict, lead in leads.items() if verdict in verdicts), None):
            blocks.append(Text(judgement.accept, "command", lead))
    return blocks


def heading(record: Record) -> Text:
    name = record.title.partition("::")[2] or record.title
    words = status(record)
    against = (
        f" against {record.against}"
        if record.against and words in ("regressed", "improved", "passed", "is inconclusive")
        else ""
    )
    return Text(f"{name} {words}{against}", "heading")


def figures_line(result: Measurement) -> str:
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


def moved_text(judgement: Judgement) -> str:
    """The checks that did not simply pass, and the paired latency change in any case."""
    parts: dict[str, None] = {}
    for check in judgement.checks:
        change = format_change(check.ratio) if check.ratio else ""
        if check.verdict == MISSING and judgement.reference is None:
            parts["no baseline"] = None
        elif check.verdict != PASS:
            word = "" if check.verdict == FAIL and change else _WORDS[check.verdict].lower()
            parts[" ".join(filter(None, (check_name(check), change, word)))] = None
        elif check.interval:
            parts[f"{check.metric} {change}"] = None
    return ", ".join(parts)
