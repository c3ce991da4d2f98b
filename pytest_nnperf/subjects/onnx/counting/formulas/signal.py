"""Fourier transforms and windows."""

from __future__ import annotations

from math import prod

from ....arithmetic import Cost, fourier_flops
from ..registry import formula, shape_rule
from ..values import OpCall, Value

_DFT_LENGTH, _DFT_AXIS = 1, 2
_FRAME_STEP, _WINDOW, _FRAME_LENGTH = 1, 2, 3


@formula("DFT")
def dft(op: OpCall) -> Cost:
    """Elementwise: 5 N ceil(log2 N) for each transform of length N."""
    shape = op.shape()
    default_axis = 1 if op.node.opset < 20 else -2
    axis = op.ints(_DFT_AXIS)[0] if op.has(_DFT_AXIS) else op.attr("axis", default_axis)
    axis %= len(shape)
    if op.has(_DFT_LENGTH):
        length = op.ints(_DFT_LENGTH)[0]
    elif op.attr("inverse"):
        length = op.output_shape()[axis]
    else:
        length = shape[axis]
    return Cost(elementwise_flops=fourier_flops(prod(shape[:axis] + shape[axis + 1 : -1]), length))


def _frame_length(op: OpCall) -> int:
    return op.shape(_WINDOW)[0] if op.has(_WINDOW) else op.ints(_FRAME_LENGTH)[0]


@formula("STFT")
def stft(op: OpCall) -> Cost:
    """Elementwise: a DFT for each frame, and 1 per sample for the window."""
    frames, length = prod(op.output_shape()[:2]), _frame_length(op)
    windowing = frames * length if op.has(_WINDOW) else 0
    return Cost(elementwise_flops=fourier_flops(frames, length) + windowing)


@shape_rule("STFT")
def _stft_shape(op: OpCall) -> list[Value]:
    (batch, samples, *_), length = op.shape(), _frame_length(op)
    bins = length // 2 + 1 if op.attr("onesided", 1) else length
    return [Value(op.dtype(), (batch, (samples - length) // op.ints(_FRAME_STEP)[0] + 1, bins, 2))]


@formula("HannWindow HammingWindow BlackmanWindow MelWeightMatrix")
def window(op: OpCall) -> Cost:
    """Elementwise: 1 per output."""
    return Cost(elementwise_flops=op.output_size())
