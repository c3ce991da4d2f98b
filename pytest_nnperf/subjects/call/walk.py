"""Walking through the containers in a call's arguments or result, whatever cycles they hold."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...core.errors import NnperfError
from . import keys

MAX_NAMED_VALUES, MAX_CONTAINERS, MAX_LIST_DEPTH = 100_000, 2_000_000, 100
_MAX_DEPTH = 8
"""A container that lies deeper is one value."""
_MAX_LISTED = 64
"""A longer list or dict is one value, which is described by its length."""

_Items = Iterable[tuple[str, Any]]


def _too_large(what: str) -> NnperfError:
    return NnperfError(
        f"The call's arguments or its result {what}. Pass such a structure by a closure, as in "
        "nnperf(lambda: run(structure)), and return less of it."
    )


def is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | bytes | np.bool_)


def holds_scalars(value: Any) -> bool:
    """Whether it is a list or tuple of numbers and texts, or of further such lists."""
    known: dict[int, bool] = {}

    def holds(item: Any, depth: int) -> bool:
        if not isinstance(item, list | tuple):
            return False
        if id(item) not in known:
            if depth > MAX_LIST_DEPTH:
                raise _too_large(f"have lists that are nested deeper than the limit of {MAX_LIST_DEPTH}")
            known[id(item)] = False  # The answer for a list that holds itself.
            known[id(item)] = all(is_scalar(each) or holds(each, depth + 1) for each in item)
        return known[id(item)]

    return holds(value, 1)


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _named_items(value: Any) -> _Items | None:
    fields = _fields(value)
    if isinstance(value, Mapping):
        if len(value) > _MAX_LISTED:
            return None
        return zip((f".{name}" for name in keys.names_of(value, fields or ())), value.values(), strict=True)
    if fields is not None:
        return ((f".{name}", item) for name, item in fields.items()) if len(fields) <= _MAX_LISTED else None
    if isinstance(value, list | tuple) and len(value) <= _MAX_LISTED and not holds_scalars(value):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    return None


def _all_items(value: Any) -> _Items | None:
    if isinstance(value, Mapping | list | tuple):
        return (("", item) for item in (value.values() if isinstance(value, Mapping) else value))
    return None if (fields := _fields(value)) is None else (("", item) for item in fields.values())


class ContainerWalk:
    """One walk. A container that is met again is skipped, unless it is small and leads back to no other.

    So `[example] * 4` gives four examples, and a chunk's reference to its document gives nothing.
    """

    def __init__(self) -> None:
        self.containers: list[tuple[str, Any]] = []
        """Each that was entered, with its path."""
        self._closed: set[int] = set()
        self._skips = self._named = 0

    def _walk(self, value: Any, path: str, items_of: Callable[[Any], _Items | None], depth: int) -> Iterator[Any]:
        if id(value) in self._closed:
            self._skips += 1
            return
        items = None if depth == _MAX_DEPTH or is_scalar(value) else items_of(value)
        if items is None:
            yield path, value
            return
        if len(self.containers) == MAX_CONTAINERS:
            raise _too_large(f"hold more containers than the limit of {MAX_CONTAINERS:,}")
        self.containers.append((path, value))  # This also keeps its id from being used again.
        self._closed.add(id(value))
        entered, skips = len(self.containers), self._skips
        for suffix, item in items:
            yield from self._walk(item, path + suffix, items_of, depth + 1)
        if self._skips == skips and len(self.containers) - entered <= _MAX_LISTED:
            self._closed.remove(id(value))

    def leaves(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        """Each with its path. A list of numbers or texts is one leaf, and so is any object that is no container."""
        for path, leaf in self._walk(value, name, _named_items, 0):
            if leaf is not None:
                self._named += 1
                if self._named > MAX_NAMED_VALUES:
                    raise _too_large(f"have more named values than the limit of {MAX_NAMED_VALUES:,}")
                yield path, leaf

    def flat(self, value: Any) -> Iterator[Any]:
        """Every value inside it, also those in long lists."""
        return (leaf for _, leaf in self._walk(value, "", _all_items, 0))


def result_leaves(result: Any) -> list[tuple[str, Any]]:
    return list(ContainerWalk().leaves(result, "output"))
