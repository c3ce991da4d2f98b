"""The arithmetic that graphs and torch ops share, so that a module costs the same eager and exported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

PER_SOFTMAX_ELEMENT = 5
"""Maximum, subtract, exponent, sum, divide."""
PER_SCORE = 1 + PER_SOFTMAX_ELEMENT
"""Scaling, then a softmax."""
STANDARDISE = 5
"""Sum, subtract, square, sum, divide."""
ROOT_MEAN_SQUARE = 3
"""Square, sum, divide."""
SCALE_AND_SHIFT = 2
CELLS = {"RNN": (1, 2), "GRU": (3, 11), "LSTM": (4, 13)}
"""Gates, and elementwise work per hidden unit and step: gate sums, activations and the state update."""


@dataclass(frozen=True)
class Cost:
    """What one call of an op costs. One multiply-accumulate is two FLOPs."""

    macs: int = 0
    elementwise_flops: int = 0
    workspace_bytes: int = 0


def convolution_macs(values: int, weight: Sequence[int]) -> int:
    """Each of so many values meets one filter: the outputs of a convolution, or the inputs of a transposed one."""
    return values * prod(weight[1:])


def attention(scores: int, key_size: int, value_size: int) -> Cost:
    """Both products are dense, even when causal."""
    return Cost(scores * (key_size + value_size), PER_SCORE * scores)


def recurrence(cell: str, steps: int, features: int, hidden: int, *, has_bias: bool) -> Cost:
    """`steps` counts every item of the batch and every direction."""
    gates, per_unit = CELLS[cell]
    if has_bias:
        per_unit += gates
    return Cost(steps * hidden * gates * (features + hidden), steps * hidden * per_unit)


def fourier_flops(transforms: int, length: int) -> int:
    return 5 * transforms * length * max(length - 1, 0).bit_length()


def resampling_flops(outputs: int, taps: int, axes: int) -> int:
    """A multiply and an add for each tap. `taps` is for one axis."""
    return int(2 * taps**axes * outputs) if taps and axes else 0
