"""One module per family of ops. Importing this package registers them all."""

from . import (  # noqa: F401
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
