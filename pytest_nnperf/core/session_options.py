"""The `session_options` setting: a table of `SessionOptions` attributes and config entries, or the object itself."""

from __future__ import annotations

import mmap
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from .errors import NnperfError, suggest
from .parsers import BOOLEAN, Parser, one_of, option_text, pairs_from_flag, whole_number

THREADS, OPTIMIZATION = "intra_op_num_threads", "graph_optimization_level"
_LEVELS = {
    "ORT_DISABLE_ALL": "none",
    "ORT_ENABLE_BASIC": "basic",
    "ORT_ENABLE_EXTENDED": "extended",
    "ORT_ENABLE_LAYOUT": "all",
    "ORT_ENABLE_ALL": "all",
}
_ATTRIBUTES: dict[str, Parser] = {
    THREADS: whole_number(0, 1024),
    OPTIMIZATION: one_of(*_LEVELS, *dict.fromkeys(_LEVELS.values())),
    "inter_op_num_threads": whole_number(0, 1024),
    "execution_mode": one_of("ORT_SEQUENTIAL", "ORT_PARALLEL"),
    "execution_order": one_of("DEFAULT", "PRIORITY_BASED", "MEMORY_EFFICIENT"),
    "enable_cpu_mem_arena": BOOLEAN,
    "enable_mem_pattern": BOOLEAN,
    "enable_mem_reuse": BOOLEAN,
    "use_deterministic_compute": BOOLEAN,
}
"""The `SessionOptions` attributes that change how a model runs. The plugin sets logging and profiling itself."""
_ENTRY = re.compile(rb"(?:session|optimization|mlas|ep)\.[a-z0-9_.]+(?=\0)")


@cache
def entry_names(module: str) -> frozenset[str]:
    """The config entries that an onnxruntime build knows, given the module that defines its `SessionOptions`.

    No API lists them, nor those that an object holds, so they are found among the strings of the shared library.
    """
    path = sys.modules[module].__file__
    assert path
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        return frozenset(name.decode() for name in _ENTRY.findall(library))


def _from_object(options: Any) -> dict[str, Any]:
    """A `SessionOptions` as a table: its threads, its optimisation level, and whatever differs from the defaults."""
    defaults = type(options)()
    table = {
        name: getattr(options, name)
        for name in _ATTRIBUTES
        if name in (THREADS, OPTIMIZATION) or getattr(options, name) != getattr(defaults, name)
    }
    for name in sorted(entry_names(type(options).__module__)):
        try:
            table[name] = options.get_session_config_entry(name)
        except RuntimeError:  # It is not set.
            continue
    return table


def _flattened(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the entries of nested tables under dotted keys. TOML parses an unquoted dotted key as nested tables."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _attribute(name: str, value: Any, what: str) -> Any:
    if name not in _ATTRIBUTES:
        raise NnperfError(f"{what}: unknown option {name!r}. {suggest(name, _ATTRIBUTES)}")
    parser, what = _ATTRIBUTES[name], f"{what}.{name}"
    value = getattr(value, "name", value)  # One of onnxruntime's enums.
    return parser.parse(parser.from_flag([value], what) if isinstance(value, str) else value, what)


def _parse(value: Any, what: str) -> dict[str, Any]:
    table = _from_object(value) if hasattr(value, "get_session_config_entry") else value
    if not isinstance(table, Mapping):
        raise NnperfError(
            f"{what}: {value!r} is neither a SessionOptions nor a table like {{'enable_mem_reuse': False}}."
        )
    return {
        name: option_text(item, f"{what}.{name}") if "." in name else _attribute(name, item, what)
        for name, item in _flattened(table)
    }


PARSER = Parser(_parse, pairs_from_flag)


def as_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts session options to settings. Two of them become the settings `threads` and `optimization`."""
    rest = dict(options)
    settings: dict[str, Any] = {"session_options": rest}
    if THREADS in rest:
        settings["threads"] = rest.pop(THREADS) or "all"
    if OPTIMIZATION in rest:
        level = rest.pop(OPTIMIZATION)
        settings["optimization"] = _LEVELS.get(level, level)
    return settings
