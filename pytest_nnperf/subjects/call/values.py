"""Describing and converting the tensors, numbers and texts inside a call's arguments and its result.

A walk through their containers never raises, whatever cycles they hold. A container is read as far as it can be, and
what is left of it is one opaque value.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np

from ...core.results import TensorInfo
from . import frameworks, keys

T = TypeVar("T")
_MAX_NAMED_VALUES, _MAX_CONTAINERS, _MAX_ITEMS, _MAX_LIST_DEPTH = 100_000, 2_000_000, 10_000_000, 100
_MAX_DEPTH = 8
"""A container that lies deeper is one value."""
_MAX_LISTED = 64
"""A longer list or dict is one value, which is described by its length."""

_Items = Iterable[tuple[str, Any]]


def or_else(default: T, read: Callable[..., T], *arguments: Any) -> T:
    """What `read` returns, or the default if it raises. Looking at a user's object runs code of its own."""
    try:
        return read(*arguments)
    except Exception:
        return default


class Opaque:
    """Stands for a value that raises when it is asked for its class, as a dead or unbound proxy does."""


def _bounded(items: Iterable[T], length: int | None = None) -> Iterable[T]:
    """Its items, up to a limit, since iterating over a container of another library need not end."""
    return items if type(items) in (list, tuple) else itertools.islice(items, length or _MAX_ITEMS)


def is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | bytes | np.bool_)


def holds_scalars(value: Any) -> bool:
    """Whether it is a list or tuple of numbers and texts, or of further such lists."""
    known: dict[int, bool] = {}

    def holds(item: Any, depth: int) -> bool:
        if not isinstance(item, list | tuple) or depth > _MAX_LIST_DEPTH:
            return False
        if id(item) not in known:
            known[id(item)] = False  # The answer for a list that holds itself.
            known[id(item)] = all(is_scalar(each) or holds(each, depth + 1) for each in _bounded(item))
        return known[id(item)]

    return or_else(False, holds, value, 1)


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass or a named tuple. A computed field is left out, since reading it may take minutes."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names, held = [each.name for each in dataclasses.fields(value)], getattr(value, "__dict__", ())
        stored = [x for x in names if x in held or isinstance(getattr(type(value), x, None), MemberDescriptorType)]
        return {name: getattr(value, name, None) for name in stored} if stored or not names else None
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _named_items(value: Any, *, names_keys: bool) -> _Items | None:
    fields = _fields(value)
    if isinstance(value, Mapping):
        # A table of another library may have the length of its rows, and iterate over those.
        listed = list(_bounded(value.keys(), _MAX_LISTED + 1))
        if len(listed) > _MAX_LISTED:
            return None
        keyed = Counter(listed) if isinstance(value, Counter) else dict.fromkeys(listed)
        names = keys.names_of(keyed, fields or ()) if names_keys else [""] * len(listed)
        return zip((f".{name}" for name in names), value.values(), strict=True)
    if fields is not None:
        return ((f".{name}", item) for name, item in fields.items()) if len(fields) <= _MAX_LISTED else None
    if isinstance(value, list | tuple) and len(value) <= _MAX_LISTED and not holds_scalars(value):
        return ((f"[{index}]", item) for index, item in enumerate(_bounded(value, _MAX_LISTED)))
    return None


def _all_items(value: Any) -> _Items | None:
    if isinstance(value, Mapping | list | tuple):
        return (("", item) for item in _bounded(value.values() if isinstance(value, Mapping) else value))
    return None if (fields := _fields(value)) is None else (("", item) for item in fields.values())


class ContainerWalk:
    """One walk. A container that is met again is skipped, unless it is small and leads back to no other.

    So `[example] * 4` gives four examples, and a chunk's reference to its document gives nothing.
    Naming the keys of dicts reads the project's source, so a walk that needs no paths leaves that out.
    """

    def __init__(self, *, names_keys: bool = True) -> None:
        self._named_items = partial(_named_items, names_keys=names_keys)
        self.containers: list[tuple[str, Any]] = []
        """Each that was entered, with its path."""
        self._closed: set[int] = set()
        self._skips = self._named = 0

    def _walk(self, value: Any, path: str, items_of: Callable[[Any], _Items | None], depth: int) -> Iterator[Any]:
        if id(value) in self._closed:
            self._skips += 1
            return
        if (is_leaf := or_else(None, is_scalar, value)) is None:
            value = Opaque()
        is_leaf = is_leaf or depth == _MAX_DEPTH or len(self.containers) == _MAX_CONTAINERS
        items = None if is_leaf else or_else(None, items_of, value)
        if items is None:
            yield path, value
            return
        self.containers.append((path, value))  # This also keeps its id from being used again.
        self._closed.add(id(value))
        entered, skips = len(self.containers), self._skips
        try:
            for suffix, item in items:
                yield from self._walk(item, path + suffix, items_of, depth + 1)
        except Exception:
            yield path, value
        if self._skips == skips and len(self.containers) - entered <= _MAX_LISTED:
            self._closed.remove(id(value))

    def leaves(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        """Each with its path. A list of numbers or texts is one leaf, and so is any object that is no container."""
        for path, leaf in self._walk(value, name, self._named_items, 0):
            if leaf is not None:
                self._named += 1
                if self._named > _MAX_NAMED_VALUES:
                    return
                yield path, leaf

    def flat(self, value: Any) -> Iterator[Any]:
        """Every value inside it, also those in long lists."""
        return (leaf for _, leaf in self._walk(value, "", _all_items, 0))


def result_leaves(result: Any) -> list[tuple[str, Any]]:
    return list(ContainerWalk().leaves(result, "output"))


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
