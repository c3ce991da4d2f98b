"""How a subject must be measured. Each subject gives its own policy, and `measure/` follows it."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.results import Result
from ..core.settings import Settings

_FITS_CORE_CACHE_BYTES, _LARGE_BYTES, _HEAVY_BYTES = 1 << 20, 16 << 20, 256 << 20
# In operations per byte. From the second on, reading memory is a small part of the time, whatever its layout.
_MEMORY_BOUND_BELOW, _COMPUTE_BOUND_FROM = 4, 24


@dataclass(frozen=True)
class MeasurementPolicy:
    on_cpu: bool
    on_one_thread: bool
    """Whether one thread of the CPU does all its work, so that this thread's CPU time can be the clock."""
    new_process_per_round: bool = False
    """Memory layout makes a process a few percent faster or slower for its whole life. Then rounds must share none."""
    wants_huge_pages: bool = False
    """Huge pages lessen that effect, but the worker's memory is then unlike production's."""
    has_heavy_weights: bool = False
    is_slow_to_open: bool = False
    """Whether the time that its first rounds take to open is left out of `max_time`."""
    is_memory_bound: bool = False
    calls_differ: bool = False
    """Whether one call may do other work than the next."""
    counts_may_differ: bool = False
    """Whether counting it twice may give two results."""
    varies_by_process: bool = False
    """Whether its noise lies mostly between processes, so that more rounds help more than longer ones."""
    measures_waiting: bool = False
    """Whether its samples and op times include sleep, I/O and other threads, and leave out waiting for a core."""
    stops_spinning: bool = False
    """Whether its idle threads would spin in production, and are kept from that between single calls."""
    compiles: bool = False
    """Whether it has a compile time that can be measured."""
    min_starts: int = 1
    """How many fresh starts it gets even after `max_time`, if they differ from the other side's."""
    max_profiles: int = 4

    @classmethod
    def of(cls, counts: Result, settings: Settings, *, on_cpu: bool) -> MeasurementPolicy:
        """The policy for a model that does the same work in each call, and has an allocator of its own."""
        intensity = (counts.macs + counts.elementwise_flops) / max(counts.memory_bytes, 1)
        is_memory_bound = on_cpu and counts.memory_bytes > _FITS_CORE_CACHE_BYTES and intensity < _MEMORY_BOUND_BELOW
        is_large, is_heavy = (
            on_cpu and counts.memory_bytes > _LARGE_BYTES,
            on_cpu and counts.weight_bytes > _HEAVY_BYTES,
        )
        return cls(
            on_cpu=on_cpu,
            on_one_thread=on_cpu and settings.thread_count == 1 and not settings.runs_ops_in_parallel,
            new_process_per_round=is_memory_bound or (is_large and intensity < _COMPUTE_BOUND_FROM),
            wants_huge_pages=is_memory_bound or is_large,
            has_heavy_weights=is_heavy,
            is_slow_to_open=is_heavy or not on_cpu,
            is_memory_bound=is_memory_bound,
            counts_may_differ=counts.depends_on_values,
        )

    def paired_with(self, other: MeasurementPolicy) -> MeasurementPolicy:
        """The policy for comparing two subjects. It meets the needs of both."""
        strictest = {name: max(value, getattr(other, name)) for name, value in vars(self).items()}
        for name in ("on_cpu", "on_one_thread", "max_profiles"):
            strictest[name] = min(getattr(self, name), getattr(other, name))
        return MeasurementPolicy(**strictest)
