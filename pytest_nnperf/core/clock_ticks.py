"""Whether this system's CPU clock is fine enough to time a call."""

from __future__ import annotations

import time
from functools import cache

_MAX_TICK_S = 10e-6
_MAX_READINGS = 200_000
"""They take longer than three ticks of any known clock."""


def cpu_tick_s() -> float:
    """The smallest of up to three steps in which a thread's CPU time advances. Infinite if it does not advance."""
    steps, last = [float("inf")], time.thread_time()
    for _ in range(_MAX_READINGS):
        if (now := time.thread_time()) != last:
            steps.append(now - last)
            last = now
        if len(steps) > 3 or steps[-1] <= _MAX_TICK_S:
            break
    return min(steps)


@cache
def has_fine_cpu_clock() -> bool:
    """False where CPU time advances in steps: of 10 ms under gVisor, and of 15.6 ms on Windows."""
    return cpu_tick_s() <= _MAX_TICK_S
