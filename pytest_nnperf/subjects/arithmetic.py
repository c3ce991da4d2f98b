"""The arithmetic that graphs and torch ops share, so that a module costs the same eager and exported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

PER_SOFTMAX_ELEMENT = 5
"""FLOPs per element of a softmax: maximum, subtract, exponent, sum, divide."""
PER_SCORE = 1 + PER_SOFTMAX_ELEMENT
"""FLOPs per attention score: scaling, then a softmax."""
STANDARDISE = 5
"""FLOPs per element to normalise by mean and variance: sum, subtract, square, sum, divide."""
ROOT_MEAN_SQUARE = 3
"""FLOPs per element to normalise by the root mean square: square, sum, divide."""
SCALE_AND_SHIFT = 2
_DECOMPOSITION_THIRDS = {"lu": 2, "qr": 4, "eigh": 27, "svd": 63, "eig": 75}
"""In thirds of n^3 for a square matrix, from Golub and Van Loan's Matrix Computations. The last three iterate."""
CELLS = {"RNN": (1, 2), "GRU": (3, 11), "LSTM": (4, 13)}
"""Each cell's number of gates, and its FLOPs per hidden unit and step: gate sums, activations and state update."""


@dataclass(frozen=True)
class Cost:
    """What one call of an op costs. One multiply-accumulate is two FLOPs.

    Example: `Cost(macs=64 * 128, elementwise_flops=128)`
    """

    macs: int = 0
    elementwise_flops: int = 0
    workspace_bytes: int = 0


def in_complex_numbers(cost: Cost) -> Cost:
    """A complex MAC is four real ones, and any other complex op two."""
    return replace(cost, macs=4 * cost.macs, elementwise_flops=2 * cost.elementwise_flops)


def convolution_macs(values: int, weight: Sequence[int]) -> int:
    """MACs: `values` x one filter's size. `values` counts a convolution's outputs, or a transposed one's inputs."""
    return values * prod(weight[1:])


def attention(scores: int, key_size: int, value_size: int) -> Cost:
    """The cost of attention with this many scores. Both products count as dense, even when causal."""
    return Cost(scores * (key_size + value_size), PER_SCORE * scores)


def recurrence(cell: str, steps: int, features: int, hidden: int, *, has_bias: bool) -> Cost:
    """The cost of a recurrent layer. `steps` is time steps x batch size x directions."""
    gates, per_unit = CELLS[cell]
    if has_bias:
        per_unit += gates
    return Cost(steps * hidden * gates * (features + hidden), steps * hidden * per_unit)


def decomposition_flops(kind: str, shape: Sequence[int]) -> int:
    """The leading term for a batch of matrices, as a multiple of their elements x their shorter side."""
    return _DECOMPOSITION_THIRDS[kind] * prod(shape) * min(shape[-2:]) // 3


def fourier_flops(transforms: int, length: int) -> int:
    return 5 * transforms * length * max(length - 1, 0).bit_length()


def resampling_flops(outputs: int, taps: int, axes: int) -> int:
    """FLOPs: 2 x taps^axes per output, for a multiply and an add per tap. `taps` is for one axis."""
    return int(2 * taps**axes * outputs) if taps and axes else 0
