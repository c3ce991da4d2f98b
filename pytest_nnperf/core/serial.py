"""Frozen dataclasses to plain JSON data and back, guided by their annotations."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
MAX_JSON_DEPTH = 16


@cache
def _stored_fields(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind) if each.metadata.get("stored", True))
    return tuple(getattr(kind, "_fields", ()))


def recast(value: Any, kind: type[T], **others: Any) -> T:
    """A dataclass as another that has all its fields. `others` adds fields or replaces them."""
    return kind(**{each.name: getattr(value, each.name) for each in dataclasses.fields(value)} | others)


def to_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    kind: Any = type(value)
    if names := _stored_fields(kind):
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return [to_plain(item) for item in value]


def from_plain(kind: type[T], data: Any) -> T:
    """Unknown keys are ignored. Data of the wrong form raises TypeError."""
    hint: Any = kind
    return typing.cast(T, _reader(hint)(data))


def _checked(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {str(data)[:40]!r}")
    if type(data) in (int, float) and not abs(data) < 1e40:
        raise TypeError("a number is out of range")
    return data


def _chosen(data: Any, choices: tuple[str, ...]) -> Any:
    if data not in choices:
        raise TypeError(f"expected one of {', '.join(choices)}, found {str(data)[:40]!r}")
    return data


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        options = [option for option in arguments if option is not type(None)]
        if len(options) > 1:
            return lambda data: _checked(data, *arguments, int)
        present = _reader(options[0])
        return lambda data: None if data is None else present(data)
    if origin is typing.Literal:
        return lambda data: _chosen(data, arguments)
    if origin is tuple:
        item = _reader(arguments[0])
        return lambda data: tuple(map(item, _checked(data, list)))
    if origin is dict:
        entry = _reader(arguments[1])
        return lambda data: {key: entry(value) for key, value in _checked(data, dict).items()}
    if names := _stored_fields(hint):
        hints = typing.get_type_hints(hint)
        readers = {name: _reader(hints[name]) for name in names}
        return lambda data: hint(**{k: readers[k](v) for k, v in _checked(data, dict).items() if k in readers})
    return lambda data: _checked(data, *((float, int) if hint is float else (hint,)))


def parse_json(content: bytes) -> Any:
    """JSON in any UTF encoding, with or without a byte order mark. Raises ValueError with the cause."""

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
        if content.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`") from None
        raise ValueError(f"it is truncated or is not valid JSON ({error})") from None
    level = [data]
    for _ in range(MAX_JSON_DEPTH):
        groups = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    if level:
        raise too_deep
    return data
