"""Kernels that do a whole layer: attention, transformer layers and recurrences."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from .... import arithmetic
from ....arithmetic import CELLS, SCALE_AND_SHIFT, STANDARDISE, Cost
from ..costs import TorchCall, formula, with_gradients

_MODES = ("RNN", "RNN", "LSTM", "GRU")
"""The cell for each value of the `mode` that cuDNN and oneDNN take."""


def _sum(*costs: Cost) -> Cost:
    return Cost(sum(cost.macs for cost in costs), sum(cost.elementwise_flops for cost in costs))


def _in_its_pass(call: TorchCall, forward: Cost) -> Cost:
    """A backward op costs twice the forward, for the gradients of both operands. Recomputation is not counted."""
    return _sum(forward, forward) if call.is_backward else forward


def _members(*tensors: Any) -> list[Sequence[Any]]:
    """The tensors as one group or, if nested, as one group per member, since each member has its own length."""
    return list(zip(*(each.unbind() for each in tensors), strict=True)) if tensors[0].is_nested else [tensors]


def _attention(query: Any, key: Any, value: Any) -> Cost:
    costs = []
    for q, k, v in _members(query, key, value):
        costs.append(arithmetic.attention(prod(q.shape[:-1]) * k.shape[-2], q.shape[-1], v.shape[-1]))
    return _sum(*costs)


@formula(with_gradients("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"))
@formula(with_gradients("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"))
@formula(with_gradients("_scaled_dot_product_fused_attention_overrideable"))
@formula("_scaled_dot_product_attention_math_for_mps")
@formula("flex_attention", "higher_order")
def attention(call: TorchCall) -> Cost:
    operands = [call["query"], call["key"], call["value"]] if call.is_backward else call.inputs[:3]
    return _in_its_pass(call, _attention(*operands))


@formula(
    "_flash_attention_forward _efficient_attention_forward _flash_attention_backward _efficient_attention_backward"
)
def packed_attention(call: TorchCall) -> Cost:
    """Attention with the sequence axis before the heads, where several sequences may be concatenated."""
    query, key, value = call["query"], call["key"], call["value"]
    ends = [call[f"cu_seqlens_{side}" if "efficient" in call.name else f"cum_seq_{side}"] for side in "qk"]
    if ends[0] is None:
        pairs = prod(query.shape[:2]) * key.shape[1]
    else:
        queries, keys = ([end - start for start, end in pairwise(each.tolist())] for each in ends)
        pairs = sum(map(prod, zip(queries, keys, strict=True)))
    cost = arithmetic.attention(pairs * query.shape[-2], query.shape[-1], value.shape[-1])
    return _in_its_pass(call, cost)


@formula("_cudnn_attention_forward _cudnn_attention_backward")
def cudnn_attention(call: TorchCall) -> Cost:
    """Heads come before the sequence axis, unless several sequences are concatenated."""
    if call["query"].dim() == 3:
        return packed_attention(call)
    return _in_its_pass(call, _attention(call["query"], call["key"], call["value"]))


def _multi_head(query: Any, key: Any, width: int, heads: int) -> Cost:
    """The cost of four projections with their biases, and of attention."""
    costs = []
    for q, k in _members(query, key):
        projected, scores = 2 * (q.numel() + k.numel()), heads * prod(q.shape[:-1]) * k.shape[-2]
        costs += [Cost(projected * width, projected), arithmetic.attention(scores, width // heads, width // heads)]
    return _sum(*costs)


@formula("_native_multi_head_attention")
def multi_head_attention(call: TorchCall) -> Cost:
    return _multi_head(call["query"], call["key"], call["embed_dim"], call["num_head"])


@formula("_transformer_encoder_layer_fwd")
def encoder_layer(call: TorchCall) -> Cost:
    source, width, inner = call["src"], call["embed_dim"], call["ffn_weight_1"].shape[0]
    tokens = source.numel() // width
    feed_forward = Cost(2 * tokens * width * inner, tokens * (2 * inner + width))
    norms_and_residuals = Cost(elementwise_flops=2 * source.numel() * (STANDARDISE + SCALE_AND_SHIFT + 1))
    return _sum(_multi_head(source, source, width, call["num_heads"]), feed_forward, norms_and_residuals)


def _recurrence(call: TorchCall, cell: str, weights: Any) -> Cost:
    """The cost of all layers and directions. Each applies an input matrix and a state matrix at every step."""
    tensors, steps = list(call.weights(weights)), prod(call.inputs[0].shape[:-1])
    matrices = [each for each in tensors if each.dim() == 2]
    gates, _ = CELLS[cell]
    has_bias = len(tensors) > len(matrices) and call["has_biases"] is not False
    per_layer = 3 if call["proj_size"] else 2
    costs = []
    for first in range(0, len(matrices), per_layer):
        of_input, *others = matrices[first : first + per_layer]
        hidden = of_input.shape[0] // gates
        cost = arithmetic.recurrence(cell, steps, of_input.shape[1], hidden, has_bias=has_bias)
        # A projection makes the state smaller than `hidden`, so the other matrices are taken as they are.
        costs.append(Cost(steps * sum(each.numel() for each in (of_input, *others)), cost.elementwise_flops))
    return _sum(*costs)


@formula("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def recurrent_layer(call: TorchCall) -> Cost:
    steps, features = prod(call["input"].shape[:-1]), call["input"].shape[-1]
    cost = arithmetic.recurrence(
        _MODES[call["mode"]], steps, features, call["hidden_size"], has_bias=call["has_biases"]
    )
    return _in_its_pass(call, cost)


@formula("_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward")
def recurrent_layers(call: TorchCall) -> Cost:
    return _in_its_pass(call, _recurrence(call, _MODES[call["mode"]], call["weight"]))


def _cell_in(name: str) -> str:
    return next((cell for cell in ("LSTM", "GRU") if cell.lower() in name), "RNN")


@formula("quantized_lstm quantized_gru _lstm_mps")
def packed_layers(call: TorchCall) -> Cost:
    return _recurrence(call, _cell_in(call.name), call["params"])


@formula(" ".join(f"quantized_{cell}_cell_dynamic" for cell in ("lstm", "gru", "rnn_relu", "rnn_tanh")), "quantized")
def packed_cell(call: TorchCall) -> Cost:
    return _recurrence(call, _cell_in(call.name), [call["w_ih"], call["w_hh"]])


@formula("_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def gates_of_a_cell(call: TorchCall) -> Cost:
    """The elementwise work of a cell's gates. Its matrix products are separate ops."""
    gates, per_unit = CELLS[_cell_in(call.name)]
    return Cost(elementwise_flops=max(call.size, call.output_size) // gates * per_unit)
