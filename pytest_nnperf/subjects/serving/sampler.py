"""Where requests spend their time under load: the lines that run, the lines that wait, and native threads.

The line timer follows one thread, and cannot tell a wait for another client from work. So under load, a thread samples
all others, with the line timer's choice and names of lines, and like it takes the current line from a trace function.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ...core import clocks
from ...core.results import Frame
from ..call.line_timer import Line, LineChooser, file_of, line_in, sampling_thread, stack_of
from ..call.sources import Owner, owner_of
from ..frameworks.torch.hooks import keep_uncompiled
from .clients import CLIENT, Clients, scheduled_by_thread, scheduled_s

_PERIOD_S = 2e-3
_rank = cache(LineChooser().rank)


class LineTime(NamedTuple):
    """The seconds per request at one line of the project. Neither includes waiting for a core."""

    frame: Frame
    running_s: float
    blocked_s: float


class LoadProfile(NamedTuple):
    lines: list[LineTime]
    pool_cpu_s: float
    """The CPU time per request of the threads that Python did not start, such as a runtime's pool."""


def _suspended_stack(coroutine: Any) -> list[FrameType]:
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames[::-1]


class _LastLines:
    """The line that each frame of the project has last started.

    Python lets another thread run only at a call or a loop, which may come lines after a slow operator. The trace
    function is such a call, and it notes the next line only once the sampler has had its turn.
    """

    def __init__(self) -> None:
        self._numbers, self._is_on, self._earlier = dict[int, int](), True, threading.gettrace()

    def of(self, frame: FrameType) -> Line:
        return line_in(frame.f_code, self._numbers.get(id(frame), frame.f_lineno))

    def on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self._numbers[id(frame)] = frame.f_lineno
        elif event == "return":
            self._numbers.pop(id(frame), None)
        elif not self._is_on:  # A thread can only end its own tracing.
            sys.settrace(self._earlier)
            return None
        return self.on_event if event != "call" or _rank(file_of(frame)) == 2 else None

    @contextlib.contextmanager
    def tracing(self, clients: Clients) -> Iterator[None]:
        """Traces the clients and every new thread. Before Python 3.12, it cannot reach a server's older threads."""
        keep_uncompiled(self.on_event)
        own, set_for_threads = sys.gettrace(), getattr(threading, "settrace_all_threads", threading.settrace)
        set_for_threads(self.on_event)
        clients.before_sending = partial(sys.settrace, self.on_event)
        try:
            yield
        finally:
            self._is_on, clients.before_sending = False, bool
            set_for_threads(self._earlier)
            sys.settrace(own)


class _Sampler:
    def __init__(self, clients: Clients) -> None:
        self.last_lines = _LastLines()
        self.times = defaultdict[Line, list[float]](lambda: [0.0, 0.0])
        self.waits_in_libraries = defaultdict[Line, float](float)
        self.has_server_threads = False
        self.python_threads: set[int | None] = set()
        self._clients, self._before, self._last_s = clients, scheduled_by_thread(), clocks.wall_s()

    def _spent(self, thread: int, period_s: float) -> tuple[float, float]:
        """For how long the thread ran and was blocked since the last sample."""
        if not (now := scheduled_s(thread)):
            return period_s, 0.0
        before, self._before[thread] = self._before.get(thread, (0.0, 0.0)), now
        running_s, queued_s = now[0] - before[0], now[1] - before[1]
        return running_s, period_s - running_s - queued_s

    def _add(self, frames: Iterable[FrameType], running_s: float, blocked_s: float) -> bool:
        """Charges the innermost line of the project, and returns whether there is one."""
        owners: list[Owner] = []
        for frame in (each for each in frames if each.f_code is not _LastLines.on_event.__code__):
            if _rank(file := file_of(frame)) == 2:
                break
            owners.append(owner_of(file))
            if owners[-1] is Owner.PLUGIN:
                return False
        else:
            return False
        line = self.last_lines.of(frame)
        self.times[line][0] += 0.0 if Owner.FRAMEWORK in owners else running_s  # The ops have that time.
        if owners[:1] == [Owner.PYTHON] and Owner.LIBRARY in owners:
            self.waits_in_libraries[line] += blocked_s
        else:
            self.times[line][1] += blocked_s
        return True

    def sample(self) -> None:
        now_s, threads = clocks.wall_s(), threading.enumerate()
        period_s, self._last_s = now_s - self._last_s, now_s
        self.python_threads |= {threading.get_native_id(), *(thread.native_id for thread in threads)}
        spent = {thread: self._spent(thread.native_id, period_s) for thread in threads if thread.native_id}
        frames = sys._current_frames()  # Reading those times has let the other threads go on.
        for thread, (running_s, blocked_s) in spent.items():
            is_in_project = self._add(stack_of(frames.get(thread.ident or 0)), running_s, blocked_s)
            self.has_server_threads |= is_in_project and running_s > 0 and not thread.name.startswith(CLIENT)
        for task in self._clients.tasks:
            self._add(_suspended_stack(task.get_coro()), 0.0, period_s)

    def finish(self) -> None:
        """A client that waits for a server's thread in this process only repeats what that thread's lines show."""
        for line, blocked_s in () if self.has_server_threads else self.waits_in_libraries.items():
            self.times[line][1] += blocked_s


def profile(clients: Clients, *window: Any, root: Path = Path()) -> LoadProfile:
    """Samples every thread during one window. Paths are given from `root`."""
    sampler, before = _Sampler(clients), scheduled_by_thread()
    with sampling_thread(sampler.sample, _PERIOD_S), sampler.last_lines.tracing(clients):
        answers = clients.window(*window).answers
    sampler.finish()
    count, own = len(answers), {*sampler.python_threads, os.getpid()}
    native = [now[0] - before.get(each, (0, 0))[0] for each, now in scheduled_by_thread().items() if each not in own]
    lines = [LineTime(line.frame(root), *(max(x, 0) / count for x in spent)) for line, spent in sampler.times.items()]
    return LoadProfile(lines, sum(native) / count)
