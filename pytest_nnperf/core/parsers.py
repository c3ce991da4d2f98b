"""Parsers for the values of settings. Each reads a Python or TOML value, or the strings given to a flag."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import units
from .errors import NnperfError, suggest

Parse = Callable[[Any, str], Any]
"""A function that validates and converts a value. Its second argument names the value in error messages."""
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class WrongFormError(NnperfError):
    """A value of the wrong type or range. Whoever catches it adds what the setting expects."""


@dataclass(frozen=True)
class Parser:
    parse: Parse
    from_flag: Callable[[Sequence[str], str], Any] = lambda texts, what: texts[-1]
    """Turns the flag's strings, one for each time it was given, into a value for `parse`."""


def _text(value: Any, what: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise WrongFormError(f"{what}: {value!r} is not of type 'string'.")
    if not text:
        raise WrongFormError(f"{what}: it is empty.")
    return text


def _boolean(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise WrongFormError(f"{what}: {value!r} is not of type 'boolean'.")
    return value


def _duration(value: Any, what: str) -> float:
    seconds = units.parse_seconds(value, what)
    if not seconds:
        raise NnperfError(f"{what}: {value!r} leaves no time to measure. Write it like '30 s'.")
    return seconds


def option_text(value: Any, what: str) -> str:
    """Converts a value to the string that onnxruntime's options take. A boolean becomes "1" or "0"."""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, str | float | os.PathLike):
        return str(value)
    raise WrongFormError(f"{what}: {value!r} is not a string, a number or a boolean.")


def json_value(value: Any, what: str) -> Any:
    """Validates a JSON value. A string is decoded if it is valid JSON, since a flag can only give strings."""
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        if isinstance(value, str):
            return value
        raise WrongFormError(f"{what}: {value!r} is not a value that JSON can hold.") from None


TEXT = Parser(_text)
BOOLEAN = Parser(_boolean, lambda texts, what: _BOOLEANS.get(texts[-1].lower(), texts[-1]))
SECONDS = Parser(units.parse_seconds)
DURATION = Parser(_duration)


def whole_number(minimum: int, maximum: int | None = None) -> Parser:
    def parse(value: Any, what: str) -> int:
        is_integer = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not is_integer:
            raise WrongFormError(f"{what}: {value!r} is not of type 'integer'.")
        if value < minimum:
            raise WrongFormError(f"{what}: {value} is less than the minimum of {minimum}.")
        if maximum is not None and value > maximum:
            raise WrongFormError(f"{what}: {value} is greater than the maximum of {maximum}.")
        return int(value)

    def from_flag(texts: Sequence[str], what: str) -> int | str:
        return int(texts[-1]) if re.fullmatch(r"-?[0-9]{1,9}", texts[-1].strip()) else texts[-1]

    return Parser(parse, from_flag)


def one_of(*choices: str) -> Parser:
    def parse(value: Any, what: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise NnperfError(f"{what}: {value!r} is not a choice. {suggest(value, choices)}")
        return value

    return Parser(parse)


def list_of(item: Parser) -> Parser:
    """A parser of lists. A single item counts as a list of one, and a flag takes comma-separated items."""

    def parse(value: Any, what: str) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return tuple(item.parse(each, what) for each in items)

    def from_flag(texts: Sequence[str], what: str) -> list[str]:
        return [part.strip() for text in texts for part in text.split(",") if part.strip()]

    return Parser(parse, from_flag)


def pairs_from_flag(texts: Sequence[str], what: str) -> dict[str, str]:
    pairs = [item.partition("=") for text in texts for item in re.split(r",(?=\s*[\w.]+\s*=)", text)]
    if not all(sign for _, sign, _ in pairs):
        raise WrongFormError(f"{what}: {texts[-1]!r} is not KEY=VALUE.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def table_of(entry: Parse | Mapping[str, Parse], noun: str, example: str) -> Parser:
    """A parser of tables. `entry` parses the value of any key, or of each allowed key. `noun` is what a key names."""

    def parse(value: Any, what: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise NnperfError(f"{what}: {value!r} does not say which {noun}. Write a table: {example}.")
        parsers = entry if isinstance(entry, Mapping) else dict.fromkeys(value, entry)
        for key in value:
            if key not in parsers:
                raise NnperfError(f"{what}: unknown {noun} {key!r}. {suggest(key, parsers)}")
        return {str(key): parsers[key](item, f"{what}.{key}") for key, item in value.items()}

    return Parser(parse, pairs_from_flag)


def or_word(parser: Parser, word: str) -> Parser:
    def parse(value: Any, what: str) -> Any:
        return word if isinstance(value, str) and value == word else parser.parse(value, what)

    return Parser(parse, parser.from_flag)


def number(minimum: float, maximum: float = math.inf) -> Parse:
    """A function that parses a finite number, or a percentage, within a range."""

    def parse(value: Any, what: str) -> float:
        text = str(value).strip()
        with contextlib.suppress(ValueError):
            amount = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            if math.isfinite(amount) and minimum <= amount <= maximum:
                return amount
        raise NnperfError(f"{what}: {value!r} is not a number from {minimum} to {maximum}.")

    return parse
