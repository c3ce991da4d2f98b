"""The cores that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache

from . import cgroups


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _quotas() -> Iterator[float]:
    """The CPU quota, in cores, of each control group that has one. With none, the file reads "max" or -1."""
    for folder in cgroups.folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                yield from [quota / period] if quota > 0 else []


@cache
def _quota() -> float:
    return min(_quotas(), default=math.inf)


def usable_core_count() -> int:
    """How many threads can run at once without being throttled: the usable cores, cut down to any CPU quota."""
    return max(int(min(len(usable_cores()), _quota())), 1)
