"""Stopwatches that separate a thread's own time from the time that other programs took from it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from ...core import clocks
from ..runners import Sample

if sys.platform != "win32":
    import resource

_NOTABLE_GAP_S = 20e-6
"""The smallest gap between wall time and thread CPU time that is worth a query of the scheduler's statistics."""
_NOTABLE_HELP_S = 2e-6
"""Two CPU clocks cannot be read at one moment, so a smaller difference between them is no other thread's work."""
_IDLE_READINGS = 8


def _switches_and_blocked_s() -> tuple[int, float] | None:
    """The thread's voluntary context switches, and a clock that runs only while it is blocked. None on Windows.

    Reading CPU time can make the kernel preempt the thread, so the run-queue time and the wall clock are read together.
    """
    if sys.platform == "linux":
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            figures, now_s = file.read(), clocks.wall_s()
            return switches, now_s - int(figures.split()[1]) / 1e9 - clocks.thread_cpu_s()
    elif sys.platform == "darwin":  # It has no run-queue time, so only a call that never blocks has its waits left out.
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, clocks.wall_s() - clocks.thread_cpu_s()
    return None


def _others_s_and_faults() -> tuple[float, int]:
    """The CPU time of the other threads and of the child processes that have ended, and this process's page faults."""
    others_s = clocks.process_cpu_s() - clocks.thread_cpu_s()
    if sys.platform == "win32":
        return others_s, 0
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return others_s + children.ru_utime + children.ru_stime, resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Stopwatch:
    """Measures wall, CPU and blocked time. Only the thread that created it may use it."""

    def __init__(self) -> None:
        self._has_fine_cpu_clock, self._system = clocks.has_fine_cpu_clock(), _switches_and_blocked_s()
        self._cpu_s, self._wall_s = clocks.thread_cpu_s(), clocks.wall_s()

    def _blocked_s(self, gap_s: float) -> float:
        """The part of the gap between wall and CPU time that was spent blocked on sleep, I/O or other threads."""
        if gap_s < _NOTABLE_GAP_S:
            return 0.0
        before, self._system = self._system, _switches_and_blocked_s()
        if before is None or self._system is None:
            return gap_s
        switches, blocked_s = (now - then for now, then in zip(self._system, before, strict=True))
        return max(min(blocked_s, gap_s), 0.0) if switches else 0.0

    def lap(self) -> Sample:
        """The times since the previous lap."""
        wall_s, cpu_s = clocks.wall_s() - self._wall_s, clocks.thread_cpu_s() - self._cpu_s
        sample = Sample(wall_s, cpu_s, self._blocked_s(wall_s - cpu_s))
        self._cpu_s, self._wall_s = clocks.thread_cpu_s(), clocks.wall_s()
        return sample

    def lap_s(self) -> float:
        """The time since the previous lap, on the best clock that this system has."""
        sample = self.lap()
        return sample.own_s if self._has_fine_cpu_clock else sample.wall_s


class ProcessStopwatch(Stopwatch):
    """A stopwatch that also measures page faults, and the CPU time of other threads and of child processes."""

    def __init__(self) -> None:
        super().__init__()
        self._idle = Sample(0.0, 0.0)
        self._idle = min(self.time(lambda: None, 1) for _ in range(_IDLE_READINGS))

    def time(self, work: Callable[[], object], calls: int) -> Sample:
        """The figures for each of the `calls` that `work` makes, without what reading the clocks takes."""
        others_s, faults = _others_s_and_faults()
        self.lap()
        work()
        wall_s, cpu_s, blocked_s, *_ = self.lap()
        later_s, later_faults = _others_s_and_faults()
        wall_s, cpu_s = max(wall_s - self._idle.wall_s, wall_s / 50), max(cpu_s - self._idle.cpu_s, cpu_s / 50)
        helpers_s = later_s - others_s if later_s - others_s > _NOTABLE_HELP_S else 0.0
        return Sample(
            wall_s / calls, cpu_s / calls, blocked_s / calls, helpers_s / calls, (later_faults - faults) / calls, calls
        )
