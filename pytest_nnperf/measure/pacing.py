"""How the two sides of a round are visited: how many calls at a time, and how many times."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..core.results import Result
from .timing import calls_in

_FITS_CORE_CACHE_BYTES = 1 << 20
LARGE_BYTES = 16 << 20
# Operations per byte. From the second, reading memory is a small part of the time, wherever the pages lie.
_MEMORY_BOUND_BELOW, _COMPUTE_BOUND_FROM = 4, 24


class _Pace(NamedTuple):
    timed_s: float
    most_timed: int
    refill_s: float
    most_dropped: int
    slow_call_s: float
    """A call this long refills the caches by itself, or outgrows them, and needs no dropped call before it."""


_PACE = _Pace(timed_s=1e-3, most_timed=100, refill_s=2e-3, most_dropped=4, slow_call_s=10e-3)
_MEMORY_BOUND_PACE = _Pace(timed_s=3e-3, most_timed=8, refill_s=6e-3, most_dropped=12, slow_call_s=5e-3)
"""The shared cache keeps the other side's weights until ours have been read many times."""

_ALIKE = 4
_QUICK_PAIRS, _QUICK_PAIR_S = 4, 20e-3
_MAX_PAIRS = 8
_MEMORY_BOUND_PAIRS = 32
"""Other programs' use of the shared cache changes from moment to moment, and only many visits cancel it."""
_VARYING_CALLS, _VARYING_BATCH_CALLS = 64, 5
"""In a round and in a visit, of a side whose calls differ in their work: enough to meet one call in twenty."""
_CODE_CALLS, _CODE_BATCH_S = 40, 10e-3
"""Any code may vary, and most does not. Its noise is mostly the luck of its process, so it gets shorter rounds."""

_MIN_STEPPING_S = 0.25

# Shares of `max_time`.
_MEMORY_BOUND_ROUND_SHARE = 1 / 60
_ROUND_SHARE = 1 / 20
_VARYING_BATCH_SHARE = 1 / 40
_VARYING_ROUND_SHARE = 1 / 10
_CODE_ROUND_SHARE = 1 / 60


def _operations_per_byte(counts: Result) -> float:
    return (counts.macs + counts.elementwise_flops) / max(counts.memory_bytes, 1)


def is_memory_bound(counts: Result) -> bool:
    return counts.memory_bytes > _FITS_CORE_CACHE_BYTES and _operations_per_byte(counts) < _MEMORY_BOUND_BELOW


def is_sensitive_to_memory_layout(counts: Result) -> bool:
    is_large = counts.memory_bytes > LARGE_BYTES
    return is_memory_bound(counts) or (is_large and _operations_per_byte(counts) < _COMPUTE_BOUND_FROM)


class Batch(NamedTuple):
    calls: int
    dropped: int
    """Untimed calls before them, which bring back what the other side pushed out of the caches."""


@dataclass(frozen=True)
class Pacing:
    """For one round. Its pairs of figures are the old side's, then the new side's."""

    call_s: tuple[float, ...]
    varies: tuple[bool, ...]
    is_memory_bound: bool
    is_of_calls: bool
    opening_s: float
    max_time: float
    steps: int = 1
    """See `Side.steps`. A round has each step equally often, on each side."""

    def batch(self, side: int) -> Batch:
        if self.steps > 1:
            return Batch(1 if max(self.call_s) > _MEMORY_BOUND_PACE.slow_call_s else self.steps, 0)
        pace = _MEMORY_BOUND_PACE if self.is_memory_bound else _PACE
        quickest_s, slowest_s = sorted(self.call_s)
        # Each further call finds the caches warmer, so sides that are at all alike must get the same number.
        call_s = quickest_s if slowest_s < _ALIKE * quickest_s else self.call_s[side]
        dropped = 0 if slowest_s > pace.slow_call_s else min(calls_in(pace.refill_s, call_s), pace.most_dropped)
        calls = min(calls_in(pace.timed_s, call_s), pace.most_timed)
        if self.is_of_calls:
            calls = max(calls, min(calls_in(_CODE_BATCH_S, call_s), _VARYING_BATCH_CALLS))
        elif self.varies[side] and _VARYING_BATCH_CALLS * self.call_s[side] < self.max_time * _VARYING_BATCH_SHARE:
            calls = max(calls, _VARYING_BATCH_CALLS)
        return Batch(calls, dropped)

    def has_enough(self, pairs: int, spent_s: float) -> bool:
        """A round that was slow to open is worth more visits. They come in twos, so that each side leads once."""
        if self.steps > 1:
            is_whole = pairs * self.batch(0).calls % self.steps == 0
            return is_whole and pairs >= _QUICK_PAIRS and spent_s >= min(self.opening_s, _MIN_STEPPING_S)
        pair_s = sum(self.call_s)
        if pair_s > self.max_time * _ROUND_SHARE:
            return pairs >= 1
        varying_calls = [pairs * self.batch(side).calls for side, varies in enumerate(self.varies) if varies]
        varying_s = self.max_time * (_CODE_ROUND_SHARE if self.is_of_calls else _VARYING_ROUND_SHARE)
        wanted = _CODE_CALLS if self.is_of_calls else _VARYING_CALLS
        if varying_calls and min(varying_calls) < wanted and spent_s < varying_s:
            return False
        fewest = _QUICK_PAIRS if pair_s < _QUICK_PAIR_S else 2
        if pairs % 2 or pairs < fewest:
            return False
        if self.is_memory_bound:
            worth_s = min(2 * self.opening_s, self.max_time * _MEMORY_BOUND_ROUND_SHARE)
            return pairs >= _MEMORY_BOUND_PAIRS or spent_s >= worth_s
        return pairs >= _MAX_PAIRS or 2 * spent_s >= self.opening_s
