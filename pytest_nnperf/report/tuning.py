"""The result of `nnperf tune`: one ranked table, and the settings to paste."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from ..core.cores import usable_core_count
from ..core.units import format_rate, format_seconds, plural
from ..gate.tuning import Candidate
from ..measure.load import TAIL_REQUESTS
from .tables import Block, Column, Row, Table, Text

_SETTINGS = ("model", "threads", "optimization", "clients")
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}


def _column_key(name: str) -> str:
    return name if name in _SETTINGS else f"dim_{name}"


def _row(rank: int, candidate: Candidate, p99_s: float | None) -> Row:
    row: dict[str, Any] = {"name": str(rank) if candidate.meets(p99_s) else "-", "note": candidate.left_out}
    row |= {_column_key(key): value for key, value in candidate.label.items()}
    if not candidate.rounds:
        return row
    samples, (rate, low, high, rounds) = candidate.samples, candidate.items_per_s
    notes = [
        candidate.left_out or ("" if candidate.meets(p99_s) else "over the p99 limit"),
        f"dropped after {plural(rounds, 'round')}" * candidate.was_dropped,
        samples.shortage and f"too few cores: {samples.shortage}",
        f"p99 is of {len(samples.runs)} requests" * (len(samples.runs) < TAIL_REQUESTS and not candidate.was_dropped),
    ]
    is_bounded, digits = math.isfinite(high) and high < 10 * low, ",.4g" if high < 1e4 else ",.0f"
    return row | {
        "items_per_s": rate,
        "interval": f"{low:{digits}}..{high:{digits}}" if is_bounded else "",
        "p50_s": samples.median_s,
        "p99_s": samples.tail_s,
        "cpu_s_per_item": samples.cpu_s_per_request / candidate.items,
        "note": "; ".join(filter(None, notes)),
    }


def _to_paste(best: Candidate) -> list[Block]:
    label, model = best.label, json.dumps(str(best.label["model"]), ensure_ascii=False)
    dims = json.dumps({name: size for name, size in label.items() if name not in _SETTINGS})
    session = [
        "options = onnxruntime.SessionOptions()",
        f"options.intra_op_num_threads = {label['threads']}",
        "options.graph_optimization_level = (",
        f"    onnxruntime.GraphOptimizationLevel.ORT_{_LEVELS[str(label['optimization'])]}",
        ")",
        f"session = onnxruntime.InferenceSession({model}, options)",
    ]
    settings = f'clients={label["clients"]}, threads={label["threads"]}, optimization="{label["optimization"]}"'
    arguments = "".join(f"        {line},\n" for line in (model, f"[{dims}]", settings))
    test = f"def test_service(nnperf):\n    nnperf.serve(\n{arguments}    )"
    lead = f"In production, with {plural(int(str(label['clients'])), 'request')} at a time:"
    return [Text("\n".join(session), "code", lead), Text(test, "code", "As a test:")]


def blocks(candidates: Sequence[Candidate], p99_s: float | None, *, shows_all: bool) -> list[Block]:
    """`candidates` are in order. Unless `shows_all`, a setting that all of them share has no column."""
    labels = [each.label for each in candidates]
    varied = [key for key in labels[0] if shows_all or len({str(each[key]) for each in labels}) > 1]
    columns = [
        Column("name", "rank"),
        *(Column(_column_key(key), key, narrow="wrap" if key == "model" else "keep") for key in varied),
        Column("items_per_s", "items", format_rate, True),
        Column("interval", "95% interval"),
        Column("p50_s", "p50", format_seconds, True, "drop"),
        Column("p99_s", "p99", format_seconds, True),
        Column("cpu_s_per_item", "CPU/item", format_seconds, True, "drop"),
        Column("note", "", narrow="wrap"),
    ]
    limit = "" if p99_s is None else f", within a p99 of {format_seconds(p99_s)}"
    title = f"Items per second on {plural(usable_core_count(), 'core')}{limit}"
    table = Table("tune", title, columns, [_row(rank, each, p99_s) for rank, each in enumerate(candidates, 1)])
    if candidates[0].meets(p99_s):
        return [table, *_to_paste(candidates[0])]
    return [table, Text("No candidate is within the limits. Try a higher --p99, a smaller batch or fewer clients.")]
