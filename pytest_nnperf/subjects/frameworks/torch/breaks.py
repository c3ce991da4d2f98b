"""Where `torch.compile` breaks its graph, and what it compiles again after warm-up."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ....core.errors import brief

_BREAKS_LOG = "torch._dynamo.symbolic_convert.__graph_breaks"
_RECOMPILES_LOG = "torch._dynamo.guards.__recompiles"
"""The loggers to capture. Only they report every break: one in a loop leaves no graph, and so is in no other list."""
_BREAK = re.compile(r"in user code at (.+):(\d+)\nGraph Break Reason: (.*)", re.S)
_PREAMBLE = re.compile(r"^(Encountered graph break|Failed to handle graph break|\*\*\*|Skipping).*", re.M)
_RECOMPILE = re.compile(r"Recompiling function \S+ in (.+):(\d+)\n.*\n\s*(?:- [\d/]+: )?(.*)")
_LIMIT_LOG = "torch._dynamo.convert_frame"
_LIMIT = re.compile(r"function: '.*' \((.+):(\d+)\)\n\s*last reason: (?:[\d/]+: )?(.*)")
_WARMUP_CALLS, _WATCHED_CALLS = 3, 4
"""Calls before and while recompiles count. Call 2 may recompile for state set by call 1, call 3 for a dynamic size."""


class Break(NamedTuple):
    file: str
    line: int
    reason: str
    is_recompile: bool


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


@contextlib.contextmanager
def _capture_log(name: str, least: int = logging.DEBUG) -> Iterator[list[str]]:
    log, messages = logging.getLogger(name), _Messages()
    level, handlers, propagates = log.level, log.handlers, log.propagate
    log.setLevel(least)
    log.handlers, log.propagate = [messages], False
    try:
        yield messages.texts
    finally:
        log.setLevel(level)
        log.handlers, log.propagate = handlers, propagates


def _uncompiled(graph: Any, inputs: Any) -> Any:
    return graph.forward


def find(call: Callable[[], object]) -> list[Break]:
    """Graph breaks, late recompiles and reached recompile limits, one per line. It clears the compiler's cache."""
    state = torch._logging._internal.log_state
    was_on = state.is_artifact_enabled("recompiles")
    torch.compiler.reset()
    try:
        with (
            torch.compiler.set_stance("default", force_backend=_uncompiled),
            _capture_log(_BREAKS_LOG) as breaks,
            _capture_log(_LIMIT_LOG, logging.WARNING) as limits,
        ):
            for _ in range(_WARMUP_CALLS):
                call()
            state.enable_artifact("recompiles")
            with _capture_log(_RECOMPILES_LOG) as recompiles:
                for _ in range(_WATCHED_CALLS):
                    call()
    finally:
        if not was_on:
            state.artifact_names.discard("recompiles")
        torch.compiler.reset()
    found: dict[tuple[str, str, bool], Break] = {}
    for pattern, texts in ((_BREAK, breaks), (_LIMIT, limits), (_RECOMPILE, recompiles)):
        for file, line, text in (match.groups() for match in map(pattern.search, texts) if match):
            is_recompile, reason = pattern is not _BREAK, brief(_PREAMBLE.sub("", text), lines=1, width=80)
            reason = f"it reached the limit, and now runs uncompiled ({reason})" if pattern is _LIMIT else reason
            found.setdefault((file, line, is_recompile), Break(file, int(line), reason, is_recompile))
    return list(found.values())


def finds_known_breaks() -> bool:
    """Whether `find` sees one of each kind. It sees none, and raises nothing, if torch renames a logger."""

    def broken(x: Any) -> Any:
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    compiled, sizes = torch.compile(broken, backend="eager"), itertools.count(2)
    at_limit = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    calls, x = _WARMUP_CALLS + _WATCHED_CALLS, torch.ones(1)
    recompiled = torch.compile(lambda x: x - 1, backend="eager", dynamic=False)

    def call() -> None:
        size = next(sizes)
        compiled(x)
        recompiled(torch.ones(1 + (size > calls)))
        at_limit(torch.ones(size))

    with contextlib.suppress(Exception), torch._dynamo.config.patch(recompile_limit=2):
        return sorted(each.is_recompile for each in find(call)) == [False, True, True]
    return False
