"""Describing and converting the tensors, numbers and texts inside a call's arguments and its result."""

from __future__ import annotations

import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.results import TensorInfo
from .walk import ContainerWalk, holds_scalars, is_scalar


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _characters(value: Any) -> int:
    """The length of all its texts. A path is left out: a temporary folder's length differs from run to run."""
    return sum(
        len(each) for each in ContainerWalk().flat(value) if isinstance(each, str | bytes) and not os.path.isabs(each)
    )


def describe(name: str, value: Any, *, is_input: bool) -> TensorInfo:
    """An input's description has whatever says how much work it asks for: a whole number's value, a text's length."""
    if _is_tensor(value):
        from ..torch.tensors import dtype_name, shape_of

        return TensorInfo(name, dtype_name(value), shape_of(value))
    if isinstance(value, np.ndarray):
        return TensorInfo(name, "str" if value.dtype.kind in "US" else value.dtype.name, value.shape)
    kind = type(value).__name__
    if is_input and isinstance(value, numbers.Integral):
        kind = f"{kind}={value}"
    elif is_input and (characters := _characters(value)):
        kind = f"{kind}({characters} characters)"
    if isinstance(value, list | tuple | Mapping | set | frozenset | range):
        return TensorInfo(name, kind, (len(value),))
    shape = getattr(value, "shape", None) or getattr(value, "size", None)  # A data frame, or an image.
    return TensorInfo(name, kind, shape if isinstance(shape, tuple) and holds_scalars(shape) else ())


def is_plain_data(value: Any) -> bool:
    """Whether it can go to another process without any of the project's code."""
    walk = ContainerWalk()
    is_plain = all(
        each is None or is_scalar(each) or isinstance(each, np.ndarray) or type(each).__name__ == "Tensor"
        for each in walk.flat(value)
    )
    return is_plain and all(type(container) in (list, tuple, dict) for _, container in walk.containers)


def as_array(value: Any) -> Any:
    """None unless it is made of numbers or of text. What is ragged has its values in a row."""
    if _is_tensor(value):
        if value.is_meta:
            return None
        value = value.detach()
        value = value.dequantize() if value.is_quantized else value.to_padded_tensor(0) if value.is_nested else value
        value = value.to_dense().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy(force=True)
    if isinstance(value, list | tuple | Mapping):
        parts = [as_array(each) for each in ContainerWalk().flat(value) if not isinstance(each, list | tuple | Mapping)]
        parts = [part.ravel() for part in parts if part is not None]
        row = np.concatenate(parts) if parts else np.zeros(0)
        is_table = holds_scalars(value) and value and all(holds_scalars(each) for each in value)
        return (
            row.reshape(len(value), -1)
            if is_table and {len(each) * len(value) for each in value} == {row.size}
            else row
        )
    array = np.asarray(value) if is_scalar(value) or hasattr(value, "__array__") else None
    if array is None or array.dtype.kind not in "biufcUS":
        return None
    if array.dtype.kind == "S":
        return np.char.decode(array, "latin-1")
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def is_finite(value: Any) -> bool:
    """It makes no copy of an array, which would add to the memory that is being measured."""
    array = as_array(value)
    if array is None or array.dtype.kind != "f" or not array.size:
        return True
    return math.isfinite(array.min()) and math.isfinite(array.max())
