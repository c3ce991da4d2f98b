"""Recurrent layers."""

from __future__ import annotations

from enum import IntEnum
from math import prod

from ...model.graph import MICROSOFT
from ..registry import formula, shape_rule
from ..values import Cost, OpCall, Value

# Gates, and elementwise work per hidden unit and step: gate sums, activations and the state update.
_KINDS = {"RNN": (1, 2), "GRU": (3, 11), "LSTM": (4, 13), "DynamicQuantizeLSTM": (4, 13)}


class _Recurrent(IntEnum):
    W = 1
    R = 2
    B = 3


def _columns(op: OpCall, weight: _Recurrent) -> int:
    """The size of the vector that a weight multiplies. DynamicQuantizeLSTM stores its weights transposed."""
    return op.shape(weight)[1 if op.node.domain == MICROSOFT else 2]


def _hidden(op: OpCall) -> int:
    return int(op.attr("hidden_size") or _columns(op, _Recurrent.R))


@formula("LSTM GRU RNN")
@formula("DynamicQuantizeLSTM", MICROSOFT)
def recurrent(op: OpCall) -> Cost:
    """Per step, item and direction: gates x H x (D + H) MACs; 13 H (LSTM), 11 H (GRU) or 2 H elementwise, and bias.

    The workspace holds the gates of one step: gates x B x H elements.
    """
    gates, per_unit = _KINDS[op.op_type]
    shape, hidden, directions = op.shape(), _hidden(op), op.shape(_Recurrent.W)[0]
    units = prod(shape[:2]) * directions * hidden
    batch = shape[0 if op.attr("layout") else 1]
    if op.has(_Recurrent.B):
        per_unit += gates
    return Cost(
        units * gates * (shape[2] + hidden),
        units * per_unit,
        op.bytes_for(gates * batch * hidden),
    )


@shape_rule("LSTM GRU RNN")
@shape_rule("DynamicQuantizeLSTM", MICROSOFT)
def _recurrent_shapes(op: OpCall) -> list[Value]:
    (first, second, features), hidden, directions = op.shape(), _hidden(op), op.shape(_Recurrent.W)[0]
    if features != _columns(op, _Recurrent.W):
        raise ValueError(f"its weights do not take {features} features")
    if op.attr("layout"):
        steps, state = (first, second, directions, hidden), (first, directions, hidden)
    else:
        steps, state = (first, directions, second, hidden), (directions, second, hidden)
    return [Value(op.dtype(), shape) for shape in (steps, state, state)]
