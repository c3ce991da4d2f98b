"""How a round runs its two sides: how many calls in a batch, and how many pairs of batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..subjects.policy import MeasurementPolicy
from .timing import calls_in


class _BatchSize(NamedTuple):
    """How long the timed and the untimed calls of a batch should take, and how many there may be."""

    timed_s: float
    max_timed: int
    refill_s: float
    max_dropped: int
    slow_call_s: float
    """A call this long refills the caches by itself, or outgrows them, and needs no dropped call before it."""


_USUAL = _BatchSize(timed_s=1e-3, max_timed=100, refill_s=2e-3, max_dropped=4, slow_call_s=10e-3)
_MEMORY_BOUND = _BatchSize(timed_s=3e-3, max_timed=8, refill_s=6e-3, max_dropped=12, slow_call_s=5e-3)
"""The shared cache keeps the other side's weights until ours have been read many times."""

_OUTLASTS_REFILLING_S = 0.1
"""Refilling another core's caches has taken 2 ms, which is a negligible part of a call this long."""
_SIMILAR_RATIO = 4
_QUICK_PAIRS, _QUICK_PAIR_S = 4, 20e-3
_MAX_PAIRS = 8
_MEMORY_BOUND_PAIRS = 32
"""Other programs' use of the shared cache changes from moment to moment, and only many pairs cancel it."""
_VARYING_CALLS, _VARYING_BATCH_CALLS = 64, 5
"""The calls in a round and in a batch, for a side whose calls differ: enough to meet one call in twenty."""
_SHORTEST_ROUND_S, _LONGEST_ROUND_S, _ROUNDS_PER_DOUBLING = 6e-3, 0.15, 2
"""A round of a test's call is short while it may still be one of the few that a quiet machine needs."""
_MIN_STEPPING_S = 0.25

# Shares of `max_time`.
_LONG_ROUND_SHARE = 1 / 60
_ROUND_SHARE = 1 / 20
_VARYING_BATCH_SHARE = 1 / 40
_VARYING_ROUND_SHARE = 1 / 10


class Batch(NamedTuple):
    calls: int
    dropped: int
    """The untimed calls before them, which bring back what the other side pushed out of the caches."""


@dataclass(frozen=True)
class Pacing:
    """The pacing of one round of serial calls. Each pair of values has the old side's, then the new side's."""

    policy: MeasurementPolicy
    call_s: tuple[float, ...]
    varies: tuple[bool, ...]
    opening_s: float
    max_time: float
    steps: int = 1
    """See `Side.steps`. A round has each step equally often, on each side."""
    number: int = 0
    has_long_runs: bool = False
    """Whether long runs of both sides have looked for rare calls already."""

    def batch(self, side: int) -> Batch:
        if self.steps > 1:
            return Batch(1 if max(self.call_s) > _MEMORY_BOUND.slow_call_s else self.steps, 0)
        size = _MEMORY_BOUND if self.policy.memory.is_bound and not self.has_long_runs else _USUAL
        quickest_s, slowest_s = sorted(self.call_s)
        # Each further call finds the caches warmer, so sides of similar speed must get the same number.
        call_s = quickest_s if slowest_s < _SIMILAR_RATIO * quickest_s else self.call_s[side]
        dropped = 0 if slowest_s > size.slow_call_s else min(calls_in(size.refill_s, call_s), size.max_dropped)
        calls = min(calls_in(size.timed_s, call_s), size.max_timed)
        is_affordable = _VARYING_BATCH_CALLS * self.call_s[side] < self.max_time * _VARYING_BATCH_SHARE
        if self.varies[side] and is_affordable and not self.has_long_runs:
            calls = max(calls, _VARYING_BATCH_CALLS)
        return Batch(calls, dropped)

    @property
    def drops_a_pair(self) -> bool:
        """Whether a round starts with an untimed pair. One side has just moved to a core whose caches lack its data."""
        return not self.batch(0).dropped and max(self.call_s) < _OUTLASTS_REFILLING_S

    def has_enough(self, pairs: int, spent_s: float) -> bool:
        """Whether the round may end. One that was slow to open gets more pairs, and each side leads equally often."""
        if self.steps > 1:
            has_every_step = pairs * self.batch(0).calls % self.steps == 0
            return has_every_step and pairs >= _QUICK_PAIRS and spent_s >= min(self.opening_s, _MIN_STEPPING_S)
        if (pair_s := sum(self.call_s)) > self.max_time * _ROUND_SHARE:
            return pairs >= 1
        varying_calls = [pairs * self.batch(side).calls for side, varies in enumerate(self.varies) if varies]
        lacks_calls = varying_calls and min(varying_calls) < _VARYING_CALLS and not self.has_long_runs
        if lacks_calls and spent_s < self.max_time * _VARYING_ROUND_SHARE:
            return False
        if pairs % 2 or pairs < (_QUICK_PAIRS if pair_s < _QUICK_PAIR_S else 2):
            return False
        if self.has_long_runs:
            return spent_s >= min(_SHORTEST_ROUND_S * 2 ** (self.number / _ROUNDS_PER_DOUBLING), _LONGEST_ROUND_S)
        if self.policy.memory.is_bound:
            worth_s = min(2 * self.opening_s, self.max_time * _LONG_ROUND_SHARE)
            return pairs >= _MEMORY_BOUND_PAIRS or spent_s >= worth_s
        return pairs >= _MAX_PAIRS or 2 * spent_s >= self.opening_s
