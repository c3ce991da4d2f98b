"""Fourier transforms and windows."""

from __future__ import annotations

from math import prod

from ..registry import formula, shape_rule
from ..values import Cost, OpCall, Value


def _transforms(count: int, length: int) -> Cost:
    return Cost(elementwise_flops=5 * count * length * max(length - 1, 0).bit_length())


@formula("DFT")
def dft(op: OpCall) -> Cost:
    """Elementwise: 5 N ceil(log2 N) for each transform of length N."""
    shape = op.shape()
    axis = (op.ints(2)[0] if op.has(2) else op.attr("axis", 1 if op.node.opset < 20 else -2)) % len(shape)
    length = op.ints(1)[0] if op.has(1) else op.output_shape()[axis] if op.attr("inverse") else shape[axis]
    return _transforms(prod(shape[:axis] + shape[axis + 1 : -1]), length)


def _frame_length(op: OpCall) -> int:
    return op.shape(2)[0] if op.has(2) else op.ints(3)[0]


@formula("STFT")
def stft(op: OpCall) -> Cost:
    """Elementwise: a DFT for each frame, and 1 per sample for the window."""
    frames, length = prod(op.output_shape()[:2]), _frame_length(op)
    return Cost(elementwise_flops=_transforms(frames, length).elementwise_flops + frames * length * op.has(2))


@shape_rule("STFT")
def _stft_shape(op: OpCall) -> list[Value]:
    (batch, samples, *_), length = op.shape(), _frame_length(op)
    bins = length // 2 + 1 if op.attr("onesided", 1) else length
    return [Value(op.dtype(), (batch, (samples - length) // op.ints(1)[0] + 1, bins, 2))]


@formula("HannWindow HammingWindow BlackmanWindow MelWeightMatrix")
def window(op: OpCall) -> Cost:
    """Elementwise: 1 per output."""
    return Cost(elementwise_flops=op.output_size())
