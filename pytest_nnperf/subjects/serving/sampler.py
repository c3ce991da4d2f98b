"""Where requests spend their time under load: the lines that run, the lines that wait, and native threads.

The line timer follows one thread, and tracing would lengthen the Python that holds a lock, and with it every other
client's wait. So under load, lines are sampled. They are chosen and named as the line timer does it.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ...core import clocks
from ...core.results import Frame
from ..call.line_timer import Line, LineChooser, line_in, sampling_thread, stack_of
from ..call.sources import Owner, owner_of
from .clients import CLIENT, Clients, scheduled_by_thread, scheduled_s

_PERIOD_S = 2e-3
_CHOOSER = LineChooser()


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


class _Sampler:
    def __init__(self, clients: Clients) -> None:
        self.times = defaultdict[Line, list[float]](lambda: [0.0, 0.0])
        self.waits_in_libraries = defaultdict[Line, float](float)
        self.has_server_threads = False
        self.python_threads: set[int | None] = set()
        self._clients, self._before, self._last_s = clients, scheduled_by_thread(), clocks.wall_s()

    def _spent(self, thread: int, period_s: float) -> tuple[float, float]:
        """For how long the thread ran and was blocked since the last sample."""
        if not (now := scheduled_s(thread)):
            return period_s, 0.0
        before, self._before[thread] = self._before.get(thread, now), now
        running_s, queued_s = now[0] - before[0], now[1] - before[1]
        return running_s, period_s - running_s - queued_s

    def _add(self, frames: Iterable[FrameType], running_s: float, blocked_s: float) -> bool:
        """Charges the innermost line of the project, and returns whether there is one."""
        owners: list[Owner] = []
        for frame in frames:
            if _CHOOSER.rank(file := frame.f_code.co_filename) == 2:
                break
            owners.append(owner_of(file))
            if owners[-1] is Owner.PLUGIN:
                return False
        else:
            return False
        line = line_in(frame.f_code, frame.f_lineno)
        self.times[line][0] += 0.0 if Owner.FRAMEWORK in owners else running_s  # The ops have that time.
        if owners[:1] == [Owner.PYTHON] and Owner.LIBRARY in owners:
            self.waits_in_libraries[line] += blocked_s
        else:
            self.times[line][1] += blocked_s
        return True

    def sample(self) -> None:
        frames, now_s = sys._current_frames(), clocks.wall_s()
        period_s, self._last_s = now_s - self._last_s, now_s
        self.python_threads.add(threading.get_native_id())
        for thread in threading.enumerate():
            self.python_threads.add(thread.native_id)
            if thread.native_id:
                running_s, blocked_s = self._spent(thread.native_id, period_s)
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
    with sampling_thread(sampler.sample, _PERIOD_S):
        answers = clients.window(*window).answers
    sampler.finish()
    count, own = len(answers), {*sampler.python_threads, os.getpid()}
    native = [now[0] - before.get(each, (0, 0))[0] for each, now in scheduled_by_thread().items() if each not in own]
    lines = [LineTime(line.frame(root), *(max(x, 0) / count for x in spent)) for line, spent in sampler.times.items()]
    return LoadProfile(lines, sum(native) / count)
