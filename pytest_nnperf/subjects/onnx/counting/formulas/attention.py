"""Fused attention. Both products are dense, even when causal, and count once per query head. A window limits keys."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from .... import arithmetic
from ....arithmetic import Cost
from ...model.graph import MICROSOFT, STANDARD
from ..registry import formula, shape_rule
from ..values import OpCall, UnknownError, Value

_PROJECTING = "Attention QAttention DecoderMaskedSelfAttention"
_MULTI_HEAD = "MultiHeadAttention DecoderMaskedMultiHeadAttention"
_GROUPED = "GroupQueryAttention SparseAttention"


_QUERY, _KEY, _VALUE = 0, 1, 2
_WEIGHTS, _BIAS = 1, 2
"""These take the place of the key and the value in an op that projects its own input."""
_PAST_SLOT = {
    "Attention": 4, "FlexAttention": 4, "QAttention": 8, "DecoderMaskedSelfAttention": 4, "MultiHeadAttention": 6,
    "DecoderMaskedMultiHeadAttention": 5, "GroupQueryAttention": 3, "SparseAttention": 3,
}  # fmt: skip
"""The input that holds the cached keys. If the values are separate, they come next."""
_LENGTH_SLOT = {
    "Attention": 6, "DecoderMaskedSelfAttention": 6, "MultiHeadAttention": 8, "DecoderMaskedMultiHeadAttention": 7,
    "GroupQueryAttention": 6, "SparseAttention": 7,
}  # fmt: skip
"""The input that says how much of a cache's buffer is in use: after the call for grouped queries, and else before."""
_PRESENT_KEY, _PRESENT_VALUE = 1, 2
_PAGED_CACHES, _PAGED_STARTS, _PAGED_PAST_LENGTHS = (3, 4), 5, 6
_INITIAL_STATE = 6


class _Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    cache: int = 0
    """The length of the cache that comes out, which may be a buffer longer than `keys`."""

    def cost(self, op: OpCall) -> Cost:
        scores = self.batch * self.heads * self.queries * self.keys
        cost = arithmetic.attention(scores, self.key_size, self.value_size)
        return replace(cost, workspace_bytes=op.bytes_for(scores))

    def outputs(self, dtype: int, cache_heads: int) -> list[Value]:
        """The result, the key and value caches, and the scores."""
        shapes = (
            (self.batch, self.queries, self.heads * self.value_size),
            (self.batch, cache_heads, self.cache, self.key_size),
            (self.batch, cache_heads, self.cache, self.value_size),
            (self.batch, self.heads, self.queries, self.keys),
        )
        return [Value(dtype, shape) for shape in shapes]


def _cache_length(op: OpCall, axis: int = 2) -> int:
    slot = _PAST_SLOT[op.op_type]
    return op.shape(slot)[axis] if op.has(slot) else 0


def _within_local_window(op: OpCall, keys: int) -> int:
    window: int = op.attr("local_window_size", -1)
    return min(keys, window) if window > 0 else keys


@formula("Attention", revision=2)
@formula("FlexAttention", "ai.onnx.preview")
def attention(op: OpCall) -> Cost:
    """MACs: query heads x queries x keys, cached or new, x (key size + value size). Elementwise: 6 per score."""
    query, key, value = map(op.shape, (_QUERY, _KEY, _VALUE))
    keys = key[-2] + _cache_length(op)
    left, right = op.attr("left_window_size", -1), 0 if op.attr("is_causal") else op.attr("right_window_size", -1)
    if min(left, right) >= 0:
        keys = min(keys, left + 1 + right)
    if len(query) == 4:
        return _Sizes(query[0], query[1], query[2], keys, query[3], value[3]).cost(op)
    heads = op.attr("q_num_heads")
    return _Sizes(query[0], heads, query[1], keys, query[2] // heads, value[2] // op.attr("kv_num_heads")).cost(op)


def _projected(op: OpCall) -> _Sizes:
    (batch, queries, _), heads = op.shape(), op.attr("num_heads")
    width, _, value_width = op.attr("qkv_hidden_sizes") or [op.shape(_WEIGHTS)[1] // 3] * 3
    past, length_slot = _cache_length(op, axis=3), _LENGTH_SLOT.get(op.op_type)
    shared = length_slot and op.attr("past_present_share_buffer") and op.has(length_slot)
    keys = (op.ints(_LENGTH_SLOT[op.op_type])[0] if shared else past) + queries
    return _Sizes(batch, heads, queries, keys, width // heads, value_width // heads, past if shared else keys)


@formula(_PROJECTING, MICROSOFT)
def projecting_attention(op: OpCall) -> Cost:
    """As Attention, plus the input projection: tokens x weights MACs, and its bias."""
    cost, tokens = _projected(op).cost(op), prod(op.shape()[:2])
    bias = tokens * op.shape(_WEIGHTS)[1] if op.has(_BIAS) else 0
    return Cost(cost.macs + tokens * op.size(_WEIGHTS), cost.elementwise_flops + bias, cost.workspace_bytes)


@shape_rule(_PROJECTING, MICROSOFT)
def _projecting_shapes(op: OpCall) -> list[Value]:
    sizes, dtype = _projected(op), op.dtype(_BIAS if op.op_type == "QAttention" else 0)
    present = (2, sizes.batch, sizes.heads, sizes.cache, sizes.key_size)
    return [sizes.outputs(dtype, sizes.heads)[0], Value(dtype, present)]


def _multi_head(op: OpCall) -> _Sizes:
    query, heads = op.shape(), op.attr("num_heads")
    if len(query) == 5:  # Packed: batch, queries, heads, 3, size.
        keys, key_size, value_size = query[1], query[4], query[4]
    elif not op.has(_KEY):
        keys, key_size, value_size = query[1], query[2] // (3 * heads), query[2] // (3 * heads)
    else:
        key, key_size = op.shape(_KEY), query[2] // heads
        keys = key[2 if len(key) == 4 else 1]
        value_size = key_size if len(key) == 5 else op.shape(_VALUE)[-1] // (heads if len(key) == 3 else 1)
    past, length_slot = _cache_length(op), _LENGTH_SLOT[op.op_type]
    shared = op.has(_PAST_SLOT[op.op_type]) and op.has(length_slot)
    keys += op.ints(length_slot)[0] if shared else past
    return _Sizes(query[0], heads, query[1], keys, key_size, value_size, past if shared else keys)


@formula(_MULTI_HEAD, MICROSOFT)
def multi_head_attention(op: OpCall) -> Cost:
    """As Attention."""
    return _multi_head(op).cost(op)


@shape_rule(_MULTI_HEAD, MICROSOFT)
def _multi_head_shapes(op: OpCall) -> list[Value]:
    return _multi_head(op).outputs(op.dtype(), op.attr("num_heads"))


def _grouped(op: OpCall) -> _Sizes:
    (batch, queries, width), heads = op.shape(), op.attr("num_heads")
    size = width // (heads if op.has(_KEY) else heads + 2 * op.attr("kv_num_heads"))
    slot, past = _LENGTH_SLOT[op.op_type], _cache_length(op)
    observed = len(op.outputs) > 1 and op.input(slot).data is None
    keys = op.output_shape(_PRESENT_KEY)[2] if observed else op.ints(slot)[0]
    return _Sizes(batch, heads, queries, keys, size, size, past if op.attr("sliding_window_cache") else max(keys, past))


@formula(_GROUPED, MICROSOFT, revision=2)
def group_query_attention(op: OpCall) -> Cost:
    """As Attention, with `total_sequence_length` keys, however long the cache's buffer is."""
    sizes = _grouped(op)
    return sizes._replace(keys=_within_local_window(op, sizes.keys)).cost(op)


@shape_rule(_GROUPED, MICROSOFT)
def _grouped_shapes(op: OpCall) -> list[Value]:
    outputs = _grouped(op).outputs(op.dtype(), op.attr("kv_num_heads"))
    for past, present in enumerate((_PRESENT_KEY, _PRESENT_VALUE), _PAST_SLOT[op.op_type]):
        if op.has(past):  # The cache may be quantised and packed.
            outputs[present] = Value(op.dtype(past), (*(outputs[present].shape or ())[:3], op.shape(past)[3]))
    return outputs


def _paged_sizes(op: OpCall) -> tuple[int, int, int]:
    """Query heads, and the sizes of a key and of a value."""
    heads = op.attr("num_heads")
    size = op.shape()[1] // (heads if op.has(_KEY) else heads + 2 * op.attr("kv_num_heads"))
    return heads, size, op.attr("v_head_size") or size


@formula("PagedAttention", MICROSOFT, revision=2)
def paged_attention(op: OpCall) -> Cost:
    """As Attention, summed over the packed sequences."""
    (heads, key_size, value_size), starts = _paged_sizes(op), op.ints(_PAGED_STARTS)
    if starts[0] or starts[-1] != op.shape()[0]:  # These lengths do not describe the tokens.
        raise UnknownError
    lengths = zip(pairwise(starts), op.ints(_PAGED_PAST_LENGTHS), strict=True)
    scores = heads * sum((end - start) * _within_local_window(op, past + end - start) for (start, end), past in lengths)
    return arithmetic.attention(scores, key_size, value_size)


@shape_rule("PagedAttention", MICROSOFT)
def _paged_shapes(op: OpCall) -> list[Value]:
    heads, _, value_size = _paged_sizes(op)
    caches = (Value(op.dtype(slot), op.shape(slot)) for slot in _PAGED_CACHES if op.has(slot))
    return [Value(op.dtype(), (op.shape()[0], heads * value_size)), *caches]


def _recurrence(op: OpCall, cells: int, state_heads: int, output_heads: int) -> Cost:
    """The cost of a linear attention's state updates and reads. `cells` is tokens x the size of one head's state."""
    rule = op.attr("update_rule", "gated_delta")
    delta_reads = state_heads if "delta" in rule else 0
    decay = cells * state_heads if "gated" in rule else 0
    return Cost(cells * (state_heads + delta_reads + output_heads), decay)


def _linear_heads(op: OpCall) -> tuple[int, int, int, int]:
    """The heads of the state and of the output, then the sizes of a key and of a value."""
    heads, state_heads = op.attr("q_num_heads"), op.attr("kv_num_heads")
    return state_heads, max(heads, state_heads), op.shape()[2] // heads, op.shape(_VALUE)[2] // state_heads


@formula("LinearAttention", (STANDARD, MICROSOFT))
def linear_attention(op: OpCall) -> Cost:
    """MACs per token: one state for each update, delta-rule read and query head. Elementwise: the decay."""
    state_heads, output_heads, key_size, value_size = _linear_heads(op)
    return _recurrence(op, prod(op.shape()[:2]) * key_size * value_size, state_heads, output_heads)


@shape_rule("LinearAttention", MICROSOFT)
def _linear_shapes(op: OpCall) -> list[Value]:
    (batch, tokens, _), (state_heads, output_heads, key_size, value_size) = op.shape(), _linear_heads(op)
    window = [op.attr("state_window")] if op.attr("state_window") else []
    shapes = (batch, tokens, output_heads * value_size), (*window, batch, state_heads, key_size, value_size)
    return [Value(op.dtype(), shape) for shape in shapes]


@formula("GatedDeltaNet", MICROSOFT)
def gated_delta_net(op: OpCall) -> Cost:
    """As LinearAttention."""
    *tokens, output_heads, value_size = op.output_shape()
    if op.has(_KEY):
        state_heads, key_size = op.shape(_VALUE)[-2], op.shape(_KEY)[-1]
    else:
        state = op.shape(_INITIAL_STATE)
        state_heads, key_size = state[-3], state[-1]
    return _recurrence(op, prod(tokens) * key_size * value_size, state_heads, output_heads)
