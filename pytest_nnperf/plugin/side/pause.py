"""The fixture inside a side's session. It pauses the test, and lets the session's owner measure its subject."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from ...core.checks import Comparison
from ...core.files import short_digest
from ...core.results import Result
from ...measure.protocol import Arrival, CountSubject, ReadPeakMemory, ReadUsage
from ...measure.server import Server
from ...subjects.loading import loaders
from ...subjects.runners import Sample
from ...subjects.subject_arguments import SubjectArguments
from .. import markers
from ..fixture_interface import Fixture
from ..outcome import identify
from .trees import RevisionGuard
from .watcher import OURS, UsageWatcher

_COMPILERS = ("torch._dynamo", "jax", "triton", "numba", "tensorflow")


class Pause(NamedTuple):
    """What a paused test needs of its session."""

    server: Server
    trees: RevisionGuard
    watcher: UsageWatcher
    scopes: Sequence[Hashable]
    start_threads: Callable[[], None]
    opening: Callable[[], Sample]
    """How long the project's imports, and the tests so far, have taken."""
    scratch: str


def _result_file(scratch: str, test: str, name: str | None) -> Path:
    """Where the sessions of a run keep what one call of the fixture returns."""
    return Path(scratch, f"result-{short_digest(ascii((test, name)).encode())}")


class _Deferred:
    """Stands for a `Comparison` or its `Result`, which is made only if the test looks at it."""

    def __init__(self, kind: type, make: Callable[[], Any]) -> None:
        self._kind, self._make = kind, make

    @cached_property
    def _value(self) -> Any:
        return self._make()

    __class__ = property(lambda self: self._kind)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


class PausingFixture(Fixture):
    def __init__(self, request: pytest.FixtureRequest, pause: Pause) -> None:
        self._request, self._item, self._pause = request, request.node, pause

    def _measure(self, given: SubjectArguments, name: str | None, reference: Any, settings: dict[str, Any]) -> Any:
        server, watcher = self._pause.server, self._pause.watcher
        watcher.note_functions(goes_on=False)
        opening = self._pause.opening()
        chosen, root = markers.chosen_in_call(self._item, settings), self._item.config.rootpath
        has_call = any(
            loaders.is_call(SubjectArguments(x, lengths=given.lengths), chosen) for x in (given.source, reference)
        )
        scopes = [*self._pause.scopes, *self._request._fixture_defs.values()]

        is_opened = False

        def calls() -> Any:
            from .calls import PausedCall

            nonlocal is_opened
            is_opened = True
            return PausedCall(given, reference, chosen, root, self._pause.trees, watcher, opening)

        def usage() -> Any:
            found = watcher.usage(scopes)
            found.has_connection &= "nnperf_side" not in self._request.fixturenames
            return found

        self._pause.start_threads()
        server.open_runner = lambda **arguments: calls().open_runner(**arguments)
        server.handlers[CountSubject] = lambda *arguments: calls().count(*arguments)
        server.handlers |= {ReadPeakMemory: lambda: watcher.peak_bytes(scopes), ReadUsage: usage}
        may_compile = any(each in sys.modules for each in _COMPILERS)
        server.send(Arrival(name, chosen, has_call, reference is not None, may_compile))
        with contextlib.closing(server):
            if server.serve() is None:
                os._exit(1)

        if not is_opened and loaders.is_call(given, chosen):
            with watcher.scope(OURS):
                loaders.run_once(given, root, is_exact=False)

        def comparison() -> Any:
            file = _result_file(self._pause.scratch, identify(self._item), name)
            with watcher.scope(OURS):
                if not file.exists():
                    from ...api import Request

                    file.write_bytes(pickle.dumps(Request(given, chosen, True, is_reported=False, root=root).measure()))
                return pickle.loads(file.read_bytes())

        deferred: Any = _Deferred(Comparison, comparison)
        deferred.result = _Deferred(Result, lambda: deferred._value.result)
        return deferred
