"""The pytest session of one side, as its owner sees it: a worker that runs tests and pauses at their measured calls."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..core.errors import NnperfError
from ..core.settings import Settings
from ..subjects.runners import FIRST_CALL_FACTOR, SLOWEST_COMPILATION_S, Program, Recipe, SideSpec
from ..subjects.usage import Usage
from . import processes, system
from .protocol import (
    Arrival,
    CountSubject,
    PassEnd,
    PassStart,
    Proceed,
    ReadPeakMemory,
    ReadUsage,
    RunTests,
    StartSession,
    TestEnd,
)
from .worker import OtherProcess, StoppedError, Worker

_PROGRAM = "pytest_nnperf.plugin.side.session"
"""It needs pytest, so this layer knows it only by name."""
_TEARDOWN_S, _INTERRUPTED_TEARDOWN_S = 60.0, 5.0


class _Labelled(NamedTuple):
    name: str
    settings: Settings


class SideSession(Worker):
    def __init__(self, spec: SideSpec, name: str, generation: int, hash_seed: int) -> None:
        environment = spec.interpreter.environment(spec.launch.environment)
        variables = {"PYTHONHASHSEED": str(hash_seed), **environment, **dict(spec.variables)}
        program = Program(_PROGRAM, spec.interpreter)
        self._process = OtherProcess(
            program, partial(processes.spawn, program, variables=variables), spec.launch.folder
        )
        super().__init__(self._process)
        self.name, self.generation, self._pid = name, generation, self._process.pid
        self.can_run_again, self._is_idle, self._watches = True, True, False
        self._event: Arrival | TestEnd | None = None
        self._process.send(StartSession(spec, name))

    @property
    def is_broken(self) -> bool:
        return self._process.stopped is not None

    @property
    def arrival(self) -> Arrival:
        """The call at which it is paused."""
        assert isinstance(self._event, Arrival)
        return self._event

    def run(self, tests: Sequence[str], *, watches: bool) -> None:
        """Starts a pass over these tests."""
        self._is_idle, self._watches = False, watches
        self._process.send(RunTests(tests, watches))

    def event(self, limit_s: float) -> Arrival | TestEnd:
        """Waits until the current test pauses or ends. Raises StoppedError if the session crashes or hangs."""
        while self._event is None:
            if isinstance(message := self._process.receive(limit_s), PassStart):
                self._process.pid = message.pid
            else:
                self._event = message
        return self._event

    def proceed(self) -> None:
        """Goes past the current event, if there is one."""
        if isinstance(self._event, Arrival):
            self._process.while_waiting = bool
            self._process.send(Proceed())
        self._event = None

    def finish_pass(self) -> None:
        """Waits for the teardown of the last fixtures."""
        end: PassEnd = self._process.receive(_TEARDOWN_S)
        self._is_idle, self.can_run_again, self._process.pid = True, end.can_run_again, self._pid

    def count(self, request: CountSubject, label: str) -> Any:
        """The `CapturedGroup` of the paused test. Raises RunnerError."""
        arrival = self.arrival
        start_s = SLOWEST_COMPILATION_S if arrival.may_compile else FIRST_CALL_FACTOR * arrival.settings.max_time
        return self.ask(request, Recipe(_Labelled(label, arrival.settings), {}, lambda failure, text: text, start_s))

    def _read(self, request: object) -> Any:
        with contextlib.suppress(StoppedError):  # The next request of a runner will say so.
            return getattr(self._process.ask(request, _TEARDOWN_S), "value", None) if self._watches else None
        return None

    def watch_memory(self, *, needed_only: bool = False) -> Callable[[], int | None]:
        """It covers the test from its start, with the processes that it has started. The allocator stays as it is."""
        of_children = 0

        def note_children() -> int:
            nonlocal of_children
            return (of_children := max(of_children, system.descendants_bytes(self._process.pid)))

        self._process.while_waiting = note_children if self._watches else bool
        return lambda: None if (own := self._read(ReadPeakMemory())) is None else own + note_children()

    def usage(self) -> Usage | None:
        found: Usage | None = self._read(ReadUsage())
        return found

    def close(self) -> None:
        """A session that is in the middle of a test is interrupted, so that it can tear its fixtures down."""
        with contextlib.closing(self._process), contextlib.suppress(OSError, NnperfError):
            if self._is_idle:
                self._process.send(Proceed())
            elif sys.platform != "win32" and self._process.listener.is_alive():
                os.kill(self._process.pid, signal.SIGINT)
            self._process.listener.join(_TEARDOWN_S if self._is_idle else _INTERRUPTED_TEARDOWN_S)
