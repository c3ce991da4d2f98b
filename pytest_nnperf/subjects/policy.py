"""How a subject must be measured. Each subject gives its own policy, and `measure/` follows it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..core.results import Result
from ..core.settings import Settings

_FITS_CORE_CACHE_BYTES, _LARGE_BYTES, _HEAVY_BYTES = 1 << 20, 16 << 20, 256 << 20
# In operations per byte. From the second on, reading memory is a small part of the time, whatever its layout.
_MEMORY_BOUND_BELOW, _COMPUTE_BOUND_FROM = 4, 24


class MemoryUse(NamedTuple):
    """How a subject's time depends on the CPU's memory."""

    is_bound: bool = False
    wants_huge_pages: bool = False
    """They lessen the effect of memory layout, but the worker's memory is then unlike production's."""
    has_heavy_weights: bool = False


@dataclass(frozen=True)
class MeasurementPolicy:
    on_cpu: bool
    on_one_thread: bool
    """Whether one thread of the CPU does all its work, so that this thread's CPU time can be the clock."""
    memory: MemoryUse
    new_process_per_round: bool
    """Memory layout makes a process a few percent faster or slower for its whole life. Then rounds must share none."""
    is_slow_to_open: bool
    """Whether the time that its first rounds take to open is left out of `max_time`."""
    runs_python: bool = False
    """Its times then include sleep, I/O and other threads, and its noise lies mostly between processes."""
    calls_differ: bool = False
    """Whether one call may do other work than the next."""
    stops_spinning: bool = False
    """Whether its idle threads would spin in production, and are kept from that between single calls."""
    compiles: bool = False
    """Whether it has a compile time that can be measured."""

    @classmethod
    def of(cls, counts: Result, settings: Settings, *, on_cpu: bool) -> MeasurementPolicy:
        """The policy for a model that does the same work in each call, and has an allocator of its own."""
        if not on_cpu:
            return cls(False, False, MemoryUse(), new_process_per_round=False, is_slow_to_open=True)
        intensity = (counts.macs + counts.elementwise_flops) / max(counts.memory_bytes, 1)
        is_bound = counts.memory_bytes > _FITS_CORE_CACHE_BYTES and intensity < _MEMORY_BOUND_BELOW
        is_large, is_heavy = counts.memory_bytes > _LARGE_BYTES, counts.weight_bytes > _HEAVY_BYTES
        return cls(
            on_cpu=True,
            on_one_thread=settings.thread_count == 1 and not settings.runs_ops_in_parallel,
            memory=MemoryUse(is_bound, is_bound or is_large, is_heavy),
            new_process_per_round=is_bound or (is_large and intensity < _COMPUTE_BOUND_FROM),
            is_slow_to_open=is_heavy,
        )

    def paired_with(self, other: MeasurementPolicy) -> MeasurementPolicy:
        """The policy for comparing two subjects. It meets the needs of both."""
        strictest = {name: max(value, getattr(other, name)) for name, value in vars(self).items()}
        strictest |= {name: min(getattr(self, name), getattr(other, name)) for name in ("on_cpu", "on_one_thread")}
        strictest["memory"] = MemoryUse(*map(max, self.memory, other.memory))
        return MeasurementPolicy(**strictest)
