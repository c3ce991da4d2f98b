"""ONNX element types: names, sizes and numpy equivalents."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from ....core.units import bits_of

Array = NDArray[Any]

_CODES: dict[str, int] = dict(TensorProto.DataType.items())
NAMES = {code: {"FLOAT": "float32", "DOUBLE": "float64"}.get(name, name.lower()) for name, code in _CODES.items()}
FLOAT, INT32, INT64, BOOL, STRING = (_CODES[name] for name in ("FLOAT", "INT32", "INT64", "BOOL", "STRING"))
FLOATS = frozenset(code for code, name in NAMES.items() if "float" in name or "complex" in name)


BITS = {code: bits_of(name) for code, name in NAMES.items()}
MAX_QUANTISED_BITS = 16
"""The widest integer type that counts as quantised. Wider ones hold indices, sizes and sums."""
QUANTISED = frozenset(code for code, name in NAMES.items() if "int" in name and BITS[code] <= MAX_QUANTISED_BITS)
NATIVE = frozenset(range(1, _CODES["BFLOAT16"]))
"""The types that numpy has without extensions."""


def byte_size(dtype: int, shape: Sequence[int]) -> int:
    return (prod(shape) * BITS.get(dtype, 0) + 7) // 8


@cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))


def from_numpy(dtype: np.dtype[Any]) -> int:
    """The ONNX type, or 0 if there is none."""
    if dtype.kind in "USO":
        return STRING
    try:
        return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("=")))
    except (KeyError, ValueError):
        return 0
