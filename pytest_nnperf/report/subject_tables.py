"""The tables and advice that only one kind of subject has: a generation, a training step, a sweep or a service."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.checks import PASS, Comparison, Part
from ..core.metrics import FLOPS, MEMORY, TIME
from ..core.results import BACKWARD, COPIED_CACHE, OPTIMISER, RECOMPUTE, SHARED_CACHE, Op, Result
from ..core.units import (
    bits_of,
    format_bytes,
    format_change,
    format_count,
    format_rate,
    format_seconds,
    plural,
    some_of,
)
from ..gate.checks.growth import power_name
from .options import FIGURES
from .phrases import change_text, has_counts, moved_text, tokens_per_s
from .tables import Block, Column, Row, Table, Text
from .views import has_times

_Fact = tuple[str, float | None, Callable[[Any], str]]
"""One figure of a result: its name, its value and how to format it."""
_TRAINING_NAMES = {"": "forward", RECOMPUTE: "recompute", BACKWARD: "backward", OPTIMISER: "optimiser"}
_OUTSIDE = "Python and waiting"
_LOOKUPS = ("Gather", "GatherBlockQuantized", "embedding")
_WITH_ROTARY_TABLES = ("GroupQueryAttention", "PagedAttention")
_NOTABLE_SHARE = 0.05
_LARGE_OP_SHARE = 0.01
"""An op is large if its weights are at least this fraction of the bytes that a step reads."""
_MAX_QUANTISED_BITS, _FLOAT_BITS = 12, 32
"""The bits per parameter, scales included, up to which an op counts as quantised, and from which as float."""


def _phases(comparison: Comparison) -> tuple[Result, Result | None]:
    prefill, *others = (part.comparison.result for part in comparison.parts)
    return prefill, next(iter(others), None)


def _batch(result: Result) -> int:
    return (result.inputs[0].shape or (1,))[0]


def bytes_read(step: Result) -> int:
    """The bytes that one step reads: the weights and the KV cache, without embedding tables (it reads one row).

    Shared weights are charged to their first reader, which may be a lookup or a branch that is not taken. A product
    with no weights of its own is matched to those by their parameter count.
    """
    own = [op for op in step.ops if op.calls and op.op_type not in _LOOKUPS]
    unread_bytes = {op.params: op.weight_bytes for op in step.ops if not op.calls or op.op_type in _LOOKUPS}
    shared = (unread_bytes.get(op.macs // _batch(step), 0) for op in own if op.macs and not op.params)
    filled_bytes = sum(math.prod(each.shape or ()) * bits_of(each.dtype) for each in step.outputs[1:]) // 8
    return sum(op.weight_bytes for op in own) + sum(shared) + filled_bytes


def _phase_facts(result: Result) -> Iterator[_Fact]:
    yield "FLOPs", result.flops, format_count
    yield "parameters", result.params, format_count
    yield "weights", result.weight_bytes, format_bytes
    yield "peak activations", result.peak_activation_bytes, format_bytes
    yield "KV cache, afterwards", result.kv_cache_bytes, format_bytes
    yield "time", result.shown_s, format_seconds
    yield "tokens per second", tokens_per_s(result), "{:,.1f}".format
    yield "peak resident memory", result.peak_rss_bytes, format_bytes


def phases_table(comparison: Comparison) -> Table:
    results = {part.label: part.comparison.result for part in comparison.parts}
    results["whole"] = replace(comparison.result, first_token_s=None, per_token_s=None, tokens_per_s=None)
    rows = _fact_rows({key: _phase_facts(result) for key, result in results.items()}, "")
    titles = {"prefill": "prefill (first token)", "decode": "decode (per token)"}
    columns = [Column("name", ""), *(Column(key, titles.get(key, key), numeric=True) for key in results)]
    return Table("phases", "", columns, [row for row in rows if any(row[key] for key in results)])


def phase_rates(comparison: Comparison) -> Iterator[str]:
    prefill, decode = _phases(comparison)
    limits = prefill.profile and prefill.profile.roofline
    if not limits:
        return
    if prefill.timing:
        rate = prefill.flops / (prefill.timing.undisturbed_s or 1)
        yield (
            f"Prefill reaches {format_count(rate)}FLOP/s, {rate / limits.flops_per_s:.0%} of the "
            f"{format_count(limits.flops_per_s)}FLOP/s measured here in float32."
        )
    if decode and decode.timing:
        rate = bytes_read(decode) / (decode.shown_s or 1)
        yield (
            f"Decode reads {format_bytes(bytes_read(decode))} a step, at {format_bytes(rate)}/s: "
            f"{rate / limits.bytes_per_s:.0%} of the {format_bytes(limits.bytes_per_s)}/s of bandwidth measured here."
        )


def _logits_advice(prefill: Result) -> Iterator[str]:
    shape = prefill.outputs[0].shape if prefill.outputs else None
    head = next((op for op in reversed(prefill.ops) if op.macs), None)
    if shape and len(shape) == 3 and shape[1] > 1 and head:
        wasted = (head.macs or 0) * (1 - 1 / shape[1]) / prefill.macs
        if wasted >= _NOTABLE_SHARE:
            yield (
                f"Prefill computes logits for every position, and only the last is used: {wasted:.0%} of its FLOPs, in "
                f"{head.label}. Slice before that op, as prune_lm_head=true or logits_to_keep=1 does."
            )


def _cache_advice(decode: Result) -> Iterator[str]:
    shapes = {each.shape for each in decode.outputs[1:]}

    def copies(op: Op) -> bool:
        is_run = op.calls and op.op_type != "If" and op.output_bytes and (op.kernel or not decode.profile)
        return bool(is_run and shapes.intersection(op.output_shapes)) and SHARED_CACHE not in op.attributes

    ops = list(filter(copies, decode.ops))
    copied = min(sum(op.output_bytes or 0 for op in ops), decode.kv_cache_bytes or 0)
    if ops and copied >= _NOTABLE_SHARE * bytes_read(decode):
        fix = "Attention that writes into a buffer avoids it, as onnxruntime-genai's does."
        if any(COPIED_CACHE in op.attributes for op in ops):
            fix = "Set past_present_share_buffer in genai_config.json."
        yield (
            f"{format_bytes(copied)} of cache is copied at each step, by "
            f"{plural(len(ops), 'op')} ({some_of(list(dict.fromkeys(op.op_type for op in ops)))}). {fix}"
        )


def _fp32_advice(step: Result) -> Iterator[str]:
    layers = [op for op in step.ops if op.macs and op.params and op.op_type not in _WITH_ROTARY_TABLES]
    quantised = sum(op.params for op in layers if 8 * op.weight_bytes <= _MAX_QUANTISED_BITS * op.params)
    wide = [op for op in layers if 8 * op.weight_bytes >= _FLOAT_BITS * op.params]
    least_bytes = _LARGE_OP_SHARE * bytes_read(step)
    large = sorted((op for op in wide if op.weight_bytes >= least_bytes), key=lambda op: -op.params)
    if large and quantised > sum(op.params for op in wide):
        share = sum(op.weight_bytes for op in large) / bytes_read(step)
        yield (
            f"In a quantised model, {some_of([op.label for op in large], 3)} stayed in fp32: {share:.0%} of what a "
            "step reads. Quantise there too, if accuracy allows."
        )


def generation_advice(comparison: Comparison) -> list[Block]:
    prefill, decode = _phases(comparison)
    lines = (*_logits_advice(prefill), *(_cache_advice(decode) if decode else ()), *_fp32_advice(decode or prefill))
    return [Text(f"Advice: {line}") for line in lines]


def _rows_of(result: Result, name: str) -> list[Op]:
    return [op for op in result.rows if (_TRAINING_NAMES[op.phase] if op.kind == "op" else _OUTSIDE) == name]


def training_totals(result: Result, old: Result | None = None) -> Iterator[Table]:
    """One table, if either side is a training step."""
    if not any(op.phase for side in (result, old) if side for op in side.ops):
        return
    is_timed = has_times(result, old)
    figures = [FIGURES[key] for key in ("flops", "elementwise_flops", "time")[: 2 + is_timed]]
    rows: list[Row] = []
    for name in (*_TRAINING_NAMES.values(), *[_OUTSIDE] * is_timed):
        now, before = _rows_of(result, name), _rows_of(old, name) if old else []
        row: dict[str, Any] = {"name": name}
        for figure in figures:
            value, was = figure.of(now), figure.of(before)
            row |= {figure.key: value, f"delta_{figure.key}": None if None in (value, was) else value - was}
        rows += [row] if now or before else []
    columns = [column for each in figures for column in (each.column(), each.delta_column())[: 1 + bool(old)]]
    columns = [each for each in columns if not (old and "elementwise" in each.key)]
    yield Table("training", "", [Column("name", "training step"), *columns], rows)


def _size_row(part: Part) -> Row:
    comparison = part.comparison
    new, old = comparison.result, comparison.reference
    row: dict[str, Any] = {"name": part.label, "flops": new.flops, "memory": new.memory_bytes}
    if old and old.flops and old.flops != new.flops:
        row["flops_change"] = format_change(new.flops / old.flops)
    if new.timing:
        row["latency"] = new.timing.undisturbed_s
    for check in comparison.checks:
        if check.is_latency and check.interval:
            row["latency_change"] = change_text(check)
    if comparison.checks:
        row["verdict"] = "FAIL" if comparison.failures else "ok"
    if others := [check for check in comparison.checks if check.verdict != PASS]:
        row["checks"] = moved_text(comparison, others, with_figures=False)
    return row


def sizes_table(comparison: Comparison) -> Table:
    rows = list(map(_size_row, comparison.parts))
    columns = [
        Column("name", "size"),
        Column("flops", FLOPS.title, FLOPS.format, True),
        Column("flops_change", "change", numeric=True),
        Column("memory", MEMORY.title, MEMORY.format, True, "drop"),
        Column("latency", "latency", TIME.format, True),
        Column("latency_change", "change", numeric=True),
        Column("verdict", ""),
        Column("checks", "", narrow="wrap"),
    ]
    columns, footnote = [column for column in columns if any(column.key in row for row in rows)], ""
    if rows[1:] and (checks := rows[0].get("checks")) and all(row.get("checks") == checks for row in rows):
        rows = [{**row, "checks": "", "raw": {"checks": checks}} for row in rows]
        footnote = f"At every size: {checks}."
    return Table("sizes", "", columns, rows, footnote=footnote)


def growth_line(comparison: Comparison) -> Text:
    known = {curve.axis: curve for curve in comparison.result.curves if curve.quantity == "flops"}

    def describe(axis: str) -> str:
        if axis not in known:
            return f"of unknown growth in {axis}"
        steepest = f" (most of all {known[axis].ops[0]})" if known[axis].power > 1 else ""
        return f"{power_name(known[axis].power)} in {axis}{steepest}"

    return Text(f"FLOPs are {', and '.join(map(describe, comparison.parts[0].sizes))}.")


def _service_facts(result: Result) -> Iterator[_Fact]:
    timing, cpu_s = result.timing, result.cpu_s_per_request
    assert timing and cpu_s and result.service
    yield "requests per second", result.requests_per_s, format_rate
    yield "latency, p50", timing.median_s, format_seconds
    yield "latency, p99", timing.p99_s, format_seconds
    yield "CPU time per request", cpu_s, format_seconds
    yield "requests per core", 1 / cpu_s, format_rate
    yield "resident memory of the process", result.service.resident_bytes, format_bytes


def _fact_rows(columns: Mapping[str, Iterable[_Fact]], unknown: str) -> list[Row]:
    """A row for each fact, from the facts of each column. `unknown` is the cell of a fact with no value."""
    rows: dict[str, dict[str, Any]] = {}
    for key, facts in columns.items():
        for name, value, formatter in facts:
            row = rows.setdefault(name, {"name": name, "raw": {}})
            row[key], row["raw"][key] = unknown if value is None else formatter(value), value
    return list(rows.values())


def service_cost(result: Result, old: Result | None = None) -> list[Block]:
    """A table and its notes, if the result is that of a service which was timed."""
    if not ((service := result.service) and result.timing and result.cpu_s_per_request):
        return []
    sides = {"old": old} if old and old.service and old.cpu_s_per_request else {}
    rows = _fact_rows({key: _service_facts(side) for key, side in (sides | {"value": result}).items()}, "?")
    columns = [Column("name", "cost"), *(Column(key, key, numeric=True) for key in sides)]
    columns.append(Column("value", "new" if sides else "value", numeric=True))
    arrivals = f", arriving at {format_rate(service.rate)}" if service.rate else ""
    title = f"Under load: {plural(service.clients, 'client')}{arrivals}, on {plural(service.cores or 1, 'core')}"
    footnote = f"From {plural(result.timing.count, 'request')}."
    footnote += " Counts are those of the mean request." if has_counts(result) else ""
    notes = [f"Too few cores were free: {service.shortage}."] if service.shortage else []
    return [Table("service", title, columns, rows, None, footnote), *map(Text, notes)]
