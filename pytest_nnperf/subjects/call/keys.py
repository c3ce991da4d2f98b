"""Telling the keys of a dict that are code, such as "input_ids", from those that are data, which are never stored."""

from __future__ import annotations

import enum
import gc
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

from ...core.key_names import placeholder
from .sources import Owner, module_files, owner_of

_NAME = r"[A-Za-z_][\w./-]{0,63}"
_NAME_IN_SOURCE = re.compile(rf"""["']({_NAME})["']|\b(\w+) *[=:]""")
"""A string literal that looks like a name, a keyword argument, or a field."""


@cache
def _names_in_file(file: str) -> frozenset[str]:
    try:
        source = Path(file).read_text("utf-8", "replace")
    except OSError:
        return frozenset()
    return frozenset(literal or keyword for literal, keyword in _NAME_IN_SOURCE.findall(source))


@lru_cache(maxsize=1)
def _names_in_project(module_count: int) -> frozenset[str]:
    """Those in the project's imported modules. The argument only renews the cache after an import."""
    files = (file for file in module_files().values() if file.endswith(".py") and owner_of(file) is Owner.PROJECT)
    return frozenset[str]().union(*map(_names_in_file, files))


@lru_cache(maxsize=1)
def _names_in_functions(module_count: int) -> frozenset[str]:
    """The string constants and attribute names of every loaded function, a library's too."""
    names: set[Any] = set()
    for code in {each.__code__ for each in gc.get_objects() if type(each) is FunctionType}:
        names.update(code.co_names, code.co_varnames)
        for constant in code.co_consts:
            names.update(each for each in (constant if type(constant) is tuple else [constant]) if type(each) is str)
    return frozenset(names)


def _is_in_project(key: Any) -> bool:
    return type(key) is str and key in _names_in_project(len(sys.modules))


def _is_literal(key: Any) -> bool:
    """Whether this very object is a constant of some code. Python interns those, and not text that is read or split."""
    if isinstance(key, enum.Enum):
        return True
    if type(key) is not str or len(key) < 2 or not re.fullmatch(_NAME, key) or sys.intern(key[0] + key[1:]) is not key:
        return False
    return _is_in_project(key) or key in _names_in_functions(len(sys.modules))  # pathlib interns file names too.


def _sort_key(key: Any) -> tuple[int, str]:
    """Keys of other types keep their order, since their own `repr` may raise or never end."""
    text = repr(key) if type(key).__module__ in ("builtins", "numpy", "pathlib") else ""
    return len(text), text


def names_of(mapping: Mapping[Any, Any], known: Collection[str] = ()) -> Iterable[str]:
    """A name for each key: the key itself if it is code or is among `known`, and otherwise a placeholder.

    Keys that were read from a file count as code if the project's source has them all.
    """
    keys = list(mapping)
    if isinstance(mapping, Counter):
        hidden = keys
    elif all(key in known or _is_in_project(key) for key in keys):
        hidden = []
    else:
        hidden = [key for key in keys if key not in known and not _is_literal(key)]
    # A set's order differs between processes, so placeholders are numbered in sorted order.
    ranks = {id(key): rank for rank, key in enumerate(sorted(hidden, key=_sort_key))}
    return [placeholder(ranks[id(key)]) if id(key) in ranks else f"{key}" for key in keys]
