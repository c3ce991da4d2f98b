"""Describing and converting the tensors, numbers and texts inside a call's arguments and its result."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.results import TensorInfo
from . import frameworks
from .walk import ContainerWalk, holds_scalars, is_scalar, or_else


def _characters(value: Any) -> int:
    """The length of all its texts. A path is left out: a temporary folder's length differs from run to run."""
    texts = (leaf for leaf in ContainerWalk().flat(value) if isinstance(leaf, str | bytes))
    return sum(len(text) for text in texts if not os.path.isabs(text))


def describe(name: str, value: Any, *, is_input: bool) -> TensorInfo:
    """The type and shape of a value. For an input, also what sets the work: an integer's value, or a text's length."""
    return or_else(TensorInfo(name, type(value).__name__, ()), _describe, name, value, is_input)


def _describe(name: str, value: Any, is_input: bool) -> TensorInfo:
    for framework in frameworks.loaded():
        if described := framework.describe(value):
            return TensorInfo(name, *described)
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
    return TensorInfo(name, kind, tuple(map(int, tuple.__iter__(shape))) if isinstance(shape, tuple) else ())


def is_plain_data(value: Any) -> bool:
    """Whether it can go to another process without any of the project's code."""
    walk = ContainerWalk()
    is_plain = all(
        each is None or is_scalar(each) or isinstance(each, np.ndarray) or type(each).__name__ == "Tensor"
        for each in walk.flat(value)
    )
    return is_plain and all(type(container) in (list, tuple, dict) for _, container in walk.containers)


def as_array(value: Any) -> Any:
    """The value as a numpy array, which is flat if it is ragged. None unless it is made of numbers or of text."""
    return or_else(None, _as_array, value)


def _as_array(value: Any) -> Any:
    owner = None if is_scalar(value) else next((each for each in frameworks.loaded() if each.describe(value)), None)
    value = owner.to_numpy(value) if owner else value
    if isinstance(value, list | tuple | Mapping):
        parts = [as_array(each) for each in ContainerWalk().flat(value) if not isinstance(each, list | tuple | Mapping)]
        parts = [part.ravel() for part in parts if part is not None]
        row = np.concatenate(parts) if parts else np.zeros(0)
        is_table = type(value) in (list, tuple) and value and all(holds_scalars(each) for each in value)
        is_even = is_table and {len(items) * len(value) for items in value} == {row.size}
        return row.reshape(len(value), -1) if is_even else row
    array = np.asarray(value) if is_scalar(value) or hasattr(value, "__array__") else None
    if array is None or array.dtype.kind not in "biufcUS":
        return None
    if array.dtype.kind == "S":
        return np.char.decode(array, "latin-1")
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def is_finite(value: Any) -> bool:
    """Whether it holds no NaN or infinity. No array is copied, as that would add to the measured memory."""
    array = as_array(value)
    if array is None or array.dtype.kind != "f" or not array.size:
        return True
    return math.isfinite(array.min()) and math.isfinite(array.max())
