"""Time as it would have passed on a machine with nothing else to do."""

from __future__ import annotations

import contextlib
import sys
import time

from ...core.clock_ticks import has_fine_cpu_clock
from ..base import Sample

_NOTABLE_GAP_S = 20e-6
"""A smaller difference between the wall clock and the thread's is not worth asking the system about."""


def _switches_and_blocked_s() -> tuple[int, float] | None:
    """How often this thread has given up its core, and a clock that runs only while it has. Only Linux tells.

    Asking for CPU time can make the kernel take the core away, so the other two figures are read side by side.
    """
    if sys.platform == "linux":
        import resource

        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            figures, now_s = file.read(), time.perf_counter()
            return switches, now_s - int(figures.split()[1]) / 1e9 - time.thread_time()
    return None


def _cpu_of_all_s() -> float:
    """Of every thread, and of the child processes that have ended."""
    if sys.platform == "win32":
        return time.process_time()
    import resource

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Stopwatch:
    """It belongs to the thread that made it."""

    def __init__(self) -> None:
        self._has_fine_cpu_clock, self._system = has_fine_cpu_clock(), _switches_and_blocked_s()
        self._cpu_s, self._wall_s = time.thread_time(), time.perf_counter()

    def _blocked_s(self, gap_s: float) -> float:
        """The part of a gap that the thread chose: sleep, I/O, and waiting for others."""
        if gap_s < _NOTABLE_GAP_S:
            return 0.0
        before, self._system = self._system, _switches_and_blocked_s()
        if before is None or self._system is None:
            return gap_s
        switches, blocked_s = (now - then for now, then in zip(self._system, before, strict=True))
        return max(min(blocked_s, gap_s), 0.0) if switches else 0.0

    def lap(self) -> Sample:
        """Since the lap before."""
        wall_s, cpu_s = time.perf_counter() - self._wall_s, time.thread_time() - self._cpu_s
        sample = Sample(wall_s, cpu_s, self._blocked_s(wall_s - cpu_s))
        self._cpu_s, self._wall_s = time.thread_time(), time.perf_counter()
        return sample

    def lap_s(self) -> float:
        """The time since the lap before, on the best clock that this system has."""
        sample = self.lap()
        return sample.own_s if self._has_fine_cpu_clock else sample.wall_s


class ProcessStopwatch(Stopwatch):
    """It also tells how much other threads and processes computed."""

    def __init__(self) -> None:
        self._others_s = _cpu_of_all_s() - time.thread_time()
        super().__init__()

    def lap(self) -> Sample:
        sample = super().lap()
        before, self._others_s = self._others_s, _cpu_of_all_s() - time.thread_time()
        return sample._replace(helpers_s=max(self._others_s - before, 0.0))
