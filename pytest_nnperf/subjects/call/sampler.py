"""Sampling the line of Python that a call is at. A timer's signal does that, and slows the call only a little."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from .sources import Owner, owner_of
from .stopwatch import Stopwatch

_PERIOD_S = 500e-6
_PROLOGUE_BYTES = 4
_WAITING_MODULES = ("threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "thread.py")
"""A thread whose innermost frame is in one of these, in Python's own library, is waiting for another."""


class Line(NamedTuple):
    file: str
    number: int
    function: str


WAITING = Line("", 0, "waiting")
"""Stands for the wait for queued work, after the call has returned."""


class Reading(NamedTuple):
    at_ns: int
    own_s: float
    """The time since the previous reading, without any wait for a core."""
    line: Line | None
    """None at a call's start and end, and if no code of the project or of a library was running."""
    is_sample: bool = True


class LineChooser:
    """Chooses the innermost frame of the project, since that code decides what a library does, or else a library's."""

    def __init__(self, modules: Sequence[str]) -> None:
        """`modules` are top-level modules of libraries that count as the project's."""
        self._parts = tuple(f"-packages{os.sep}{name}{ending}" for name in modules for ending in (os.sep, ".py"))

    def rank(self, file: str) -> int:
        """2 for the project, 1 for a library, and 0 for all else."""
        owner = owner_of(file)
        if owner is Owner.LIBRARY:
            return 2 if any(part in file for part in self._parts) else 1
        return 2 if owner is Owner.PROJECT and not file.startswith("<") else 0

    def in_stack(
        self, frame: FrameType | None, base: FrameType | None = None, *, stops_at_ours: bool = False
    ) -> Line | None:
        """Frames from `base` up are left out, and with `stops_at_ours`, those from the first of this package."""
        best, best_rank = None, 0
        while frame and frame is not base and best_rank < 2:
            file = frame.f_globals.get("__file__")  # Reading `f_code` is slow, since it raises an audit event.
            file = file if type(file) is str else frame.f_code.co_filename
            if stops_at_ours and owner_of(file) is Owner.PLUGIN:
                break
            if (rank := self.rank(file)) > best_rank:
                best, best_rank = frame, rank
            frame = frame.f_back
        if best is None:
            return None
        code = best.f_code
        name = getattr(code, "co_qualname", code.co_name).removesuffix(".<locals>." + code.co_name)
        name = name if code.co_name.startswith("<") or name.endswith(code.co_name) else code.co_name
        return Line(code.co_filename, best.f_lineno or code.co_firstlineno, name.rpartition("<locals>.")[2])


def _is_waiting(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.endswith(_WAITING_MODULES) and owner_of(file) is Owner.PYTHON


def _install_signal_stack() -> None:
    """Gives this thread a separate stack for signals, which faulthandler does when it first registers one.

    oneDNN's AVX matrix product, which JAX and torch use, moves the stack pointer into a buffer on the heap. A signal
    that is delivered on that stack overwrites the memory in front of the buffer.
    """
    faulthandler.register(signal.SIGALRM, file=2)
    faulthandler.unregister(signal.SIGALRM)


class Sampler:
    """Readings on one timeline. Without a signal, as on Windows or outside the main thread, it has only its marks."""

    def __init__(self, chooser: LineChooser) -> None:
        self.readings: list[Reading] = []
        self.period_ns = int(_PERIOD_S * random.SystemRandom().uniform(0.9, 1.1) * 1e9)  # No call keeps step with it.
        self.started_ns = 0
        self.is_waiting = False
        self._chooser, self._stopwatch, self._is_reading = chooser, Stopwatch(), False
        self._base: FrameType | None = None
        self._turn = 0

    def mark(self) -> int:
        """Notes the start or the end of a call, and returns its time. Frames from the caller's up are left out."""
        self._is_reading, self._base = True, sys._getframe(1)
        self.readings.append(Reading(time.time_ns(), self._stopwatch.lap_s(), None, is_sample=False))
        self._is_reading = False
        return self.readings[-1].at_ns

    def _on_another_thread(self) -> Line | None:
        """The line of a thread that is not waiting. Several take turns."""
        frames = (each for thread, each in sys._current_frames().items() if thread != threading.get_ident())
        lines = list(filter(None, (self._chooser.in_stack(each) for each in frames if not _is_waiting(each))))
        lines = [each for each in lines if self._chooser.rank(each.file) == 2] or lines
        self._turn += 1
        return lines[self._turn % len(lines)] if lines else None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_reading or frame is None:
            return
        self._is_reading = True
        at_ns, own_s = time.time_ns(), self._stopwatch.lap_s()
        if frame.f_back and frame.f_lineno == frame.f_code.co_firstlineno and frame.f_lasti <= _PROLOGUE_BYTES:
            frame = frame.f_back  # A function that is only starting has taken no time yet.
        line = WAITING if self.is_waiting else self._on_another_thread() if _is_waiting(frame) else None
        self.readings.append(Reading(at_ns, own_s, line or self._chooser.in_stack(frame, self._base)))
        self._is_reading = False

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Another timer, such as pytest-timeout's, is set again afterwards."""
        if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
            yield
            return
        period_s, switch_s = self.period_ns / 1e9, sys.getswitchinterval()
        _install_signal_stack()
        handler = signal.signal(signal.SIGALRM, self._on_signal)
        sys.setswitchinterval(min(switch_s, period_s / 5))  # The handler must get its turn while another thread runs.
        self.started_ns, timer = time.time_ns(), signal.setitimer(signal.ITIMER_REAL, period_s, period_s)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            sys.setswitchinterval(switch_s)
            self._base = None
