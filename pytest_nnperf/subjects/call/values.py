"""The tensors, numbers and texts inside a call's arguments and its result."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core.results import TensorInfo

_DEEPEST = 8
_LONGEST_LISTED = 64
"""A longer list is described as one value, by its length."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | bytes | np.bool_)


def _holds_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(_is_scalar(item) or _holds_scalars(item) for item in value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each with its path. A list of numbers or texts is one leaf, and so is an object that cannot be looked into."""
    fields = _fields(value)
    if value is None:
        return
    if depth < _DEEPEST and fields is not None and len(fields) <= _LONGEST_LISTED:
        for key, item in fields.items():
            yield from leaves(item, f"{name}.{key}", depth + 1)
    elif (
        depth < _DEEPEST
        and isinstance(value, list | tuple)
        and len(value) <= _LONGEST_LISTED
        and not _holds_scalars(value)
    ):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]", depth + 1)
    else:
        yield name, value


def _flat(value: Any, depth: int = 0) -> Iterator[Any]:
    fields = _fields(value)
    if depth < _DEEPEST and (fields is not None or isinstance(value, list | tuple)):
        for item in value if fields is None else fields.values():
            yield from _flat(item, depth + 1)
    else:
        yield value


def _characters(value: Any) -> int:
    """A path is left out: a temporary folder's length differs from run to run."""
    return sum(len(each) for each in _flat(value) if isinstance(each, str | bytes) and not os.path.isabs(each))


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
    return TensorInfo(name, kind, shape if isinstance(shape, tuple) and _holds_scalars(shape) else ())


def is_plain_data(value: Any) -> bool:
    """Whether it can go to another process without any of the project's code."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain_data, value.values() if isinstance(value, dict) else value))
    return value is None or _is_scalar(value) or isinstance(value, np.ndarray) or type(value).__name__ == "Tensor"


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
        parts = [as_array(each) for each in _flat(value) if not isinstance(each, list | tuple | Mapping)]
        parts = [part.ravel() for part in parts if part is not None]
        row = np.concatenate(parts) if parts else np.zeros(0)
        is_table = _holds_scalars(value) and value and all(_holds_scalars(each) for each in value)
        return (
            row.reshape(len(value), -1)
            if is_table and {len(each) * len(value) for each in value} == {row.size}
            else row
        )
    array = np.asarray(value) if _is_scalar(value) or hasattr(value, "__array__") else None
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
