"""The report of a generation: its phases side by side, their rates against the machine's limits, and advice."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..core.checks import Comparison
from ..core.results import COPIED_CACHE, SHARED_CACHE, Op, Result
from ..core.units import bits_of, format_bytes, format_count, format_seconds, plural, some_of
from .phrases import tokens_per_s
from .tables import Block, Column, Row, Table, Text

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


def phases_table(comparison: Comparison) -> Table:
    def facts(result: Result) -> Iterator[tuple[str, float | None, Callable[[Any], str]]]:
        yield "FLOPs", result.flops, format_count
        yield "parameters", result.params, format_count
        yield "weights", result.weight_bytes, format_bytes
        yield "peak activations", result.peak_activation_bytes, format_bytes
        yield "KV cache, afterwards", result.kv_cache_bytes, format_bytes
        yield "time", result.shown_s, format_seconds
        yield "tokens per second", tokens_per_s(result), "{:,.1f}".format
        yield "peak resident memory", result.peak_rss_bytes, format_bytes

    results = {part.label: part.comparison.result for part in comparison.parts}
    overall = comparison.result
    results["whole"] = replace(overall, first_token_s=None, per_token_s=None, tokens_per_s=None)
    rows: dict[str, dict[str, Any]] = {name: {"name": name, "raw": {}} for name, _, _ in facts(overall)}
    for key, result in results.items():
        for name, value, formatter in facts(result):
            if value is not None:
                rows[name][key], rows[name]["raw"][key] = formatter(value), value
    titles = {"prefill": "prefill (first token)", "decode": "decode (per token)"}
    columns = [Column("name", ""), *(Column(key, titles.get(key, key), numeric=True) for key in results)]
    shown: list[Row] = [row for row in rows.values() if row["raw"]]
    return Table("phases", "", columns, shown)


def rates(comparison: Comparison) -> Iterator[str]:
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
    large = sorted(
        (op for op in wide if op.weight_bytes >= _LARGE_OP_SHARE * bytes_read(step)), key=lambda op: -op.params
    )
    if large and quantised > sum(op.params for op in wide):
        share = sum(op.weight_bytes for op in large) / bytes_read(step)
        yield (
            f"In a quantised model, {some_of([op.label for op in large], 3)} stayed in fp32: {share:.0%} of what a "
            "step reads. Quantise there too, if accuracy allows."
        )


def advice(comparison: Comparison) -> list[Block]:
    prefill, decode = _phases(comparison)
    lines = (*_logits_advice(prefill), *(_cache_advice(decode) if decode else ()), *_fp32_advice(decode or prefill))
    return [Text(f"Advice: {line}") for line in lines]
