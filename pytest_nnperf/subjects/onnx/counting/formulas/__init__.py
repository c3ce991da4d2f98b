"""One module per family of ops. Importing this package registers them all."""

# ruff: noqa: F401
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
