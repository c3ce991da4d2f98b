"""The times of whole runs, and their statistics."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

_KEPT_SAMPLES = 200

_BUSY_FACTOR = 1.3


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    position = share * (len(ordered) - 1)
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


@dataclass(frozen=True)
class Timing:
    """The wall times of whole runs after warm-up, in seconds, with the profiler off.

    Example: `result.timing.median_s`
    """

    device: str
    runtime: str
    threads: int
    session_start_s: float
    first_run_s: float
    warmup_runs: int
    count: int
    min_s: float
    median_s: float
    mean_s: float
    p95_s: float
    max_s: float
    stdev_s: float
    samples_s: tuple[float, ...] = field(default=(), repr=False)
    """At most 200 evenly spaced quantiles of the runs."""
    transfer_s: float | None = None
    """What copying inputs and outputs adds to a run on an accelerator."""
    p99_s: float | None = None
    """The 99th percentile. None below 100 runs."""
    own_samples_s: tuple[float, ...] = field(default=(), repr=False)
    """As `samples_s`, in CPU time, which other programs do not add to. Empty where that clock would miss work."""
    device_s: float | None = None
    """For how long an accelerator was busy in one call. The rest of the call is the host's share."""

    @property
    def steady_samples_s(self) -> tuple[float, ...]:
        return self.own_samples_s or self.samples_s or (self.median_s,)

    @property
    def undisturbed_s(self) -> float:
        """The time that tables and charts show. As an op's, it is a lower quartile, since noise only ever adds time."""
        return quantile(self.steady_samples_s, 0.25)

    def scaled(self, factor: float) -> Timing:
        """The same timing, with its samples multiplied by `factor`."""
        samples, own = (tuple(factor * each for each in kind) for kind in (self.samples_s, self.own_samples_s))
        return replace(self, samples_s=samples, own_samples_s=own)

    @property
    def was_busy(self) -> bool:
        usual_s = statistics.median(self.own_samples_s) if self.own_samples_s else self.undisturbed_s
        return self.median_s > _BUSY_FACTOR * usual_s


def summarize(samples: Sequence[float]) -> dict[str, Any]:
    """The statistics fields of `Timing`."""
    ordered = sorted(samples)
    kept = min(len(ordered), _KEPT_SAMPLES)
    return {
        "count": len(ordered),
        "min_s": ordered[0],
        "median_s": statistics.median(ordered),
        "mean_s": statistics.fmean(ordered),
        "p95_s": quantile(ordered, 0.95),
        "p99_s": quantile(ordered, 0.99) if len(ordered) >= 100 else None,
        "max_s": ordered[-1],
        "stdev_s": statistics.stdev(ordered) if len(ordered) > 1 else 0.0,
        "samples_s": tuple(ordered[i * (len(ordered) - 1) // max(kept - 1, 1)] for i in range(kept)),
    }
