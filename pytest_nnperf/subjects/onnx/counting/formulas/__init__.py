"""One module per family of ops. Importing this package registers them all."""

from . import (
    attention,
    classical,
    convolution,
    elementwise,
    matmul,
    movement,
    normalization,
    pooling,
    recurrent,
    sequence,
    signal,
)

__all__ = [
    "attention",
    "classical",
    "convolution",
    "elementwise",
    "matmul",
    "movement",
    "normalization",
    "pooling",
    "recurrent",
    "sequence",
    "signal",
]
