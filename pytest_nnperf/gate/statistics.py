"""From paired rounds to a latency verdict."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS
from ..measure.timing import Progress, quiet

MIN_ROUNDS, MAX_ROUNDS, CONFIRMING_ROUNDS = 5, 100, 3
TWIN_MARGIN = 0.03
_TRIM = 0.2
_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class Rounds(Protocol):
    def round(self) -> float:
        """One log-ratio of the new time to the old."""

    def has_time(self) -> bool: ...

    def refresh(self) -> None:
        """Makes the next round independent of those before it."""


class Estimate(NamedTuple):
    """New time over old time, with a 95% interval."""

    ratio: float
    low: float
    high: float
    rounds: int


def estimate(log_ratios: Sequence[float]) -> Estimate:
    """A 20% trimmed mean with Yuen's interval: a few ruined rounds move neither."""
    ordered, count = sorted(log_ratios), len(log_ratios)
    cut = int(_TRIM * count)
    kept = ordered[cut : count - cut]
    centre, freedom = statistics.fmean(kept), len(kept) - 1
    if not freedom:
        return Estimate(math.exp(centre), 0.0, math.inf, count)
    winsorised = [min(max(value, kept[0]), kept[-1]) for value in ordered]
    error = math.sqrt((count - 1) * statistics.variance(winsorised) / (len(kept) * freedom))
    reach = min(error * (_T_975[freedom - 1] if freedom <= len(_T_975) else 1.96 + 2.7 / freedom), 50)
    return Estimate(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach), count)


def _side(found: Estimate, tolerance: float) -> str:
    if found.low > 1 + tolerance:
        return FAIL
    if found.high < 1 - tolerance:
        return IMPROVED
    return PASS if found.high <= 1 + tolerance else INCONCLUSIVE


def decide(source: Rounds, tolerance: float, progress: Progress = quiet) -> tuple[str, Estimate]:
    """Adds rounds until the whole interval is on one side of the tolerance. A change must repeat in fresh rounds."""
    ratios: list[float] = []

    def add_rounds(count: int) -> list[float]:
        before = len(ratios)
        while len(ratios) < before + count and source.has_time():
            progress(f"comparing, round {len(ratios) + 1}")
            ratios.append(source.round())
        return ratios[before:]

    add_rounds(MIN_ROUNDS)
    while True:
        found = estimate(ratios)
        verdict = _side(found, tolerance)
        if verdict in (FAIL, IMPROVED):
            source.refresh()
            fresh = add_rounds(CONFIRMING_ROUNDS)
            found = estimate(ratios)
            again = math.exp(statistics.median(fresh)) if fresh else found.ratio
            repeated = again > 1 + tolerance if verdict == FAIL else again < 1 - tolerance
            if repeated and _side(found, tolerance) == verdict and len(ratios) >= CONFIRMING_ROUNDS:
                return verdict, found
            verdict = PASS if found.high <= 1 + tolerance else INCONCLUSIVE
        may_be_faster = found.ratio < 1 - tolerance and len(ratios) < 4 * MIN_ROUNDS
        if (verdict == PASS and not may_be_faster) or len(ratios) >= MAX_ROUNDS or not add_rounds(1):
            return verdict, found


def same_speed(source: Rounds, progress: Progress = quiet) -> tuple[bool, Estimate]:
    """Whether a twin runs as fast as its model. Noise alone does not refute it; a clear difference does."""
    ratios: list[float] = []
    low, high = 1 / (1 + TWIN_MARGIN), 1 + TWIN_MARGIN
    while source.has_time() and len(ratios) < 8 * MIN_ROUNDS:
        progress(f"proving the twin, round {len(ratios) + 1}")
        ratios.append(source.round())
        found = estimate(ratios)
        if len(ratios) >= MIN_ROUNDS and low <= found.low and found.high <= high:
            break
        is_plain = low**0.5 <= found.ratio <= high**0.5 or found.low > high**2 or found.high < low**2
        if len(ratios) >= 2 * MIN_ROUNDS and is_plain:
            break
    close = low <= found.ratio <= high
    return close or (found.low <= 1 <= found.high and low**3 <= found.ratio <= high**3), found
