"""Frozen dataclasses to plain JSON data and back, guided by their annotations.

No library fits: cattrs adds about 60 ms to the start of every run, and msgspec encodes NamedTuples only as arrays,
so storing them as objects would need this same traversal around it.
"""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from .files import LFS_POINTER_START

T = TypeVar("T")
Reader = Callable[[Any], Any]
"""A function that validates plain data against one annotation and returns the typed value."""
MAX_JSON_DEPTH = 16
_NUMBER_LIMIT = 1e40  # Far above any real count or time, and low enough that their products still fit a float.
_QUOTED_CHARACTERS = 40
_SCALARS = (str, int, float, types.NoneType)


@cache
def _stored_fields(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind) if each.metadata.get("stored", True))
    return tuple(getattr(kind, "_fields", ()))


def to_plain(value: Any) -> Any:
    """Converts records to dicts and other tuples to lists. Fields whose `stored` metadata is False are left out."""
    if isinstance(value, _SCALARS):
        return value
    kind: Any = type(value)
    if names := _stored_fields(kind):
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return [to_plain(item) for item in value]


def from_plain(kind: type[T], data: Any) -> T:
    """Builds a `kind` from plain data, ignoring unknown keys. Raises TypeError for data of the wrong form."""
    hint: Any = kind
    return typing.cast(T, _reader(hint)(data))


def _mismatch(expected: str, data: Any) -> TypeError:
    return TypeError(f"expected {expected}, found {str(data)[:_QUOTED_CHARACTERS]!r}")


def _checked(data: Any, *kinds: type) -> Any:
    """Returns the data if its type is exactly one of `kinds`, so that True does not pass as an int."""
    kind = type(data)
    if kind not in kinds:
        raise _mismatch(kinds[0].__name__, data)
    if (kind is int or kind is float) and not abs(data) < _NUMBER_LIMIT:
        raise TypeError("a number is out of range")
    return data


@cache
def _reader(hint: Any) -> Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        return _union_reader(arguments)
    if origin is typing.Literal:
        return _literal_reader(arguments)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda data: tuple(map(read_item, _checked(data, list)))
    if origin is dict:
        read_value = _reader(arguments[1])
        return lambda data: {key: read_value(value) for key, value in _checked(data, dict).items()}
    if _stored_fields(hint):
        return _record_reader(hint)
    return _scalar_reader(hint)


def _scalar_reader(*kinds: type) -> Reader:
    accepted = (*kinds, int) if float in kinds else kinds  # JSON may write 1.0 as 1.
    return lambda data: _checked(data, *accepted)


def _union_reader(options: tuple[Any, ...]) -> Reader:
    """Reads `X | None` for any X, or a union of scalars."""
    present = [option for option in options if option is not types.NoneType]
    if len(present) > 1:
        return _scalar_reader(*options)
    read_present = _reader(present[0])
    return lambda data: None if data is None else read_present(data)


def _literal_reader(choices: tuple[Any, ...]) -> Reader:
    def read(data: Any) -> Any:
        if not any(type(data) is type(choice) and data == choice for choice in choices):
            raise _mismatch(f"one of {', '.join(map(str, choices))}", data)
        return data

    return read


@cache
def _field_readers(kind: Any) -> dict[str, Reader]:
    hints = typing.get_type_hints(kind)
    return {name: _reader(hints[name]) for name in _stored_fields(kind)}


def _record_reader(kind: Any) -> Reader:
    """Reads a dataclass or a NamedTuple, whose constructor raises the TypeError for a missing field."""

    def read(data: Any) -> Any:
        readers = _field_readers(kind)  # Resolved lazily, since a record type may be recursive.
        values = {}
        for name, value in _checked(data, dict).items():
            try:
                if name in readers:
                    values[name] = readers[name](value)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
        return kind(**values)

    return read


def parse_json(content: bytes) -> Any:
    """Parses JSON in any UTF encoding, with or without a byte order mark. Raises ValueError with the cause."""

    def refuse(name: str) -> None:
        raise ValueError(f"it holds the number {name}")

    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        data = json.loads(content, parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        if not content.strip():
            raise ValueError("it is empty") from None
        if any(line.startswith((b"<<<<<<<", b">>>>>>>", b"=======")) for line in content.splitlines()):
            raise ValueError("it has merge-conflict markers") from None
        if content.startswith(LFS_POINTER_START):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`") from None
        raise ValueError(f"it is truncated or is not valid JSON ({error})") from None
    level = [data]
    for _ in range(MAX_JSON_DEPTH):
        groups = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    if level:
        raise too_deep
    return data
