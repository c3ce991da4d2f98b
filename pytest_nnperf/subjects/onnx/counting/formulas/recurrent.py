"""Recurrent layers."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ....arithmetic import CELLS, Cost, recurrence
from ...model.graph import MICROSOFT
from ..registry import formula, shape_rule
from ..values import OpCall, Value

_INPUT_WEIGHTS, _HIDDEN_WEIGHTS, _BIAS = 1, 2, 3


def _columns(op: OpCall, weight: int) -> int:
    """The size of the vector that a weight multiplies. DynamicQuantizeLSTM stores its weights transposed."""
    return op.shape(weight)[1 if op.node.domain == MICROSOFT else 2]


def _hidden(op: OpCall) -> int:
    return int(op.attr("hidden_size") or _columns(op, _HIDDEN_WEIGHTS))


@formula("LSTM GRU RNN")
@formula("DynamicQuantizeLSTM", MICROSOFT)
def recurrent(op: OpCall) -> Cost:
    """Per step, item and direction: gates x H x (D + H) MACs; 13 H (LSTM), 11 H (GRU) or 2 H elementwise, and bias.

    The workspace holds the gates of one step: gates x B x H elements. Every step counts, whatever `sequence_lens` says.
    """
    cell = op.op_type.removeprefix("DynamicQuantize")
    shape, hidden, directions = op.shape(), _hidden(op), op.shape(_INPUT_WEIGHTS)[0]
    batch, (gates, _) = shape[0 if op.attr("layout") else 1], CELLS[cell]
    cost = recurrence(cell, prod(shape[:2]) * directions, shape[2], hidden, has_bias=op.has(_BIAS))
    return replace(cost, workspace_bytes=op.bytes_for(gates * batch * hidden))


@shape_rule("LSTM GRU RNN")
@shape_rule("DynamicQuantizeLSTM", MICROSOFT)
def _recurrent_shapes(op: OpCall) -> list[Value]:
    (first, second, features), hidden, directions = op.shape(), _hidden(op), op.shape(_INPUT_WEIGHTS)[0]
    if features != _columns(op, _INPUT_WEIGHTS):
        raise ValueError(f"its weights do not take {features} features")
    if op.attr("layout"):
        steps, state = (first, second, directions, hidden), (first, directions, hidden)
    else:
        steps, state = (first, directions, second, hidden), (directions, second, hidden)
    return [Value(op.dtype(), shape) for shape in (steps, state, state)]
