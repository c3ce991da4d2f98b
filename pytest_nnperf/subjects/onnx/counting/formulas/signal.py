"""Fourier transforms and windows."""

from __future__ import annotations

from enum import IntEnum
from math import prod

from ....arithmetic import Cost, fourier_flops
from ..registry import formula, shape_rule
from ..values import OpCall, Value


class _DFT(IntEnum):
    DFT_LENGTH = 1
    AXIS = 2


class _STFT(IntEnum):
    FRAME_STEP = 1
    WINDOW = 2
    FRAME_LENGTH = 3


def _transforms(count: int, length: int) -> Cost:
    return Cost(elementwise_flops=fourier_flops(count, length))


@formula("DFT")
def dft(op: OpCall) -> Cost:
    """Elementwise: 5 N ceil(log2 N) for each transform of length N."""
    shape = op.shape()
    default_axis = 1 if op.node.opset < 20 else -2
    axis = op.ints(_DFT.AXIS)[0] if op.has(_DFT.AXIS) else op.attr("axis", default_axis)
    axis %= len(shape)
    if op.has(_DFT.DFT_LENGTH):
        length = op.ints(_DFT.DFT_LENGTH)[0]
    elif op.attr("inverse"):
        length = op.output_shape()[axis]
    else:
        length = shape[axis]
    return _transforms(prod(shape[:axis] + shape[axis + 1 : -1]), length)


def _frame_length(op: OpCall) -> int:
    return op.shape(_STFT.WINDOW)[0] if op.has(_STFT.WINDOW) else op.ints(_STFT.FRAME_LENGTH)[0]


@formula("STFT")
def stft(op: OpCall) -> Cost:
    """Elementwise: a DFT for each frame, and 1 per sample for the window."""
    frames, length = prod(op.output_shape()[:2]), _frame_length(op)
    windowing = frames * length if op.has(_STFT.WINDOW) else 0
    return Cost(elementwise_flops=_transforms(frames, length).elementwise_flops + windowing)


@shape_rule("STFT")
def _stft_shape(op: OpCall) -> list[Value]:
    (batch, samples, *_), length = op.shape(), _frame_length(op)
    bins = length // 2 + 1 if op.attr("onesided", 1) else length
    return [Value(op.dtype(), (batch, (samples - length) // op.ints(_STFT.FRAME_STEP)[0] + 1, bins, 2))]


@formula("HannWindow HammingWindow BlackmanWindow MelWeightMatrix")
def window(op: OpCall) -> Cost:
    """Elementwise: 1 per output."""
    return Cost(elementwise_flops=op.output_size())
