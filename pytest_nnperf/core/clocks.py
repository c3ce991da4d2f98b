"""The clocks that everything is timed with, and whether the CPU clock is fine enough to time a call.

Tests freeze time by replacing the functions of `time`, wherever a module holds one. So they are bound when this
package is imported, inside objects that such a library does not recognise.
"""

from __future__ import annotations

import time
from functools import cache, partial

wall_s, wall_ns = partial(time.perf_counter), partial(time.perf_counter_ns)
thread_cpu_s, process_cpu_s = partial(time.thread_time), partial(time.process_time)
_system_ns = partial(time.time_ns)
_HAS_FINE_SYSTEM_CLOCK = time.get_clock_info("time").resolution <= 1e-6

_MAX_TICK_S = 10e-6
_MAX_READINGS = 200_000
"""They take longer than three ticks of any known clock."""


@cache
def _epoch_offset_ns() -> int:
    """What turns `wall_ns` into the system's time. It is exact only at the moment when that clock ticks."""
    before_ns = _system_ns()
    while (now_ns := _system_ns()) == before_ns:
        pass
    return now_ns - wall_ns()


def epoch_ns() -> int:
    """The system's time, which profilers use. Before Python 3.13, `time.time_ns` ticks every 15.6 ms on Windows."""
    return _system_ns() if _HAS_FINE_SYSTEM_CLOCK else _epoch_offset_ns() + wall_ns()


def cpu_tick_s() -> float:
    """The smallest of up to three steps in which a thread's CPU time advances. Infinite if it does not advance."""
    steps, last = [float("inf")], thread_cpu_s()
    for _ in range(_MAX_READINGS):
        if (now := thread_cpu_s()) != last:
            steps.append(now - last)
            last = now
        if len(steps) > 3 or steps[-1] <= _MAX_TICK_S:
            break
    return min(steps)


@cache
def has_fine_cpu_clock() -> bool:
    """False where CPU time advances in steps: of 10 ms under gVisor, and of 15.6 ms on Windows."""
    return cpu_tick_s() <= _MAX_TICK_S
