"""From the log-ratios of independent rounds to a verdict."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Verdict

MIN_ROUNDS, MAX_ROUNDS, CONFIRMING_ROUNDS = 5, 100, 3
PASSING_ROUNDS = 3
"""The fewest rounds of any pass."""
_ROUNDS_FOR_A_GAIN, _ROUNDS_FOR_A_COSTLY_GAIN = 20, 6
"""The rounds that a pass gets to show an improvement, if its ratio is below `1 - tolerance`."""
_ROUNDS_IN_NOISE, _CLEAR_DEVIATIONS = 16, 4
"""If the rounds' standard deviation exceeds the tolerance, a change of under 4 deviations needs 16 rounds."""
_LARGE_RATIO, _LARGEST_PROCESS_EFFECT = 2.0, 1.5
"""Identical code has differed between two processes by a factor of 1.5, and never by 2."""
_AGREEING_ROUNDS = math.log(1.15)
_TRIM = 0.2
_TRIMMED_MARGIN = 1.5
"""One ruined round defeats a plain t-test. A trimmed one is tried too, with this margin for being a second test."""
_SIGN_TEST_P = 1e-4
_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_T_999 = (318.3, 22.33, 10.21, 7.173, 5.893, 5.208, 4.785, 4.501)
"""Quantiles of Student's t by degrees of freedom, from 1. Later rounds keep the last, to offset repeated testing."""
_T_9975 = (127.3, 14.09, 7.453, 5.598, 4.773, 4.317, 4.029, 3.833, 3.690, 3.581)
"""A change must clear the tolerance at this level, so that a hundred looks together err no more than one at 97.5%."""
_ROUNDS_BEFORE_GIVING_UP, _HOPELESS_WIDTH = 8, 1.5
_MAX_HALF_WIDTH = 50
"""The cap on an interval's half-width in log space, which keeps its bounds finite."""


class Estimate(NamedTuple):
    """The ratio of new time to old time, with a 95% confidence interval."""

    ratio: float
    low: float
    high: float
    rounds: int


class Decision(NamedTuple):
    verdict: Verdict
    """What the rounds so far support."""
    estimate: Estimate
    is_settled: bool
    """Whether measuring can stop, because more rounds are not worth their time."""


def _t_975(degrees: int) -> float:
    return _T_975[degrees - 1] if degrees <= len(_T_975) else 1.96 + 2.7 / degrees


def _degrees(rounds: int, trim: float) -> int:
    return rounds - 2 * int(trim * rounds) - 1


def estimate(log_ratios: Sequence[float], trim: float = _TRIM) -> Estimate:
    """The trimmed mean of the log-ratios with Yuen's interval, as a ratio. A few outlying rounds move neither."""
    ordered, count = sorted(log_ratios), len(log_ratios)
    cut = int(trim * count)
    kept = ordered[cut : count - cut]
    centre, degrees = statistics.fmean(kept), len(kept) - 1
    if not degrees:
        return Estimate(math.exp(centre), 0.0, math.inf, count)
    winsorised = [min(max(value, kept[0]), kept[-1]) for value in ordered]
    error = math.sqrt((count - 1) * statistics.variance(winsorised) / (len(kept) * degrees))
    half_width = min(error * _t_975(degrees), _MAX_HALF_WIDTH)
    return Estimate(math.exp(centre), math.exp(centre - half_width), math.exp(centre + half_width), count)


def _interval_verdict(low: float, high: float, tolerance: float) -> Verdict:
    if low > 1 + tolerance:
        return FAIL
    if high < 1 - tolerance:
        return IMPROVED
    return PASS if high <= 1 + tolerance else INCONCLUSIVE


def verdict_if_exact(ratio: float, tolerance: float) -> Verdict:
    """The verdict that a ratio would get if it were exact."""
    return _interval_verdict(ratio, ratio, tolerance)


def _is_significant(log_ratios: Sequence[float]) -> bool:
    """Whether the sides differ by a one-sided t-test (p < 0.001) or by a one-sided sign test (p < 0.0001).

    In heavy noise the tolerance gives no margin, and a 95% interval checked after every round gives false positives.
    """
    count = len(log_ratios)
    for trim, margin in ((0.0, 1.0), (_TRIM, _TRIMMED_MARGIN)):
        interval, degrees = estimate(log_ratios, trim), _degrees(count, trim)
        error = math.log(interval.high / interval.ratio) / _t_975(degrees)
        if abs(math.log(interval.ratio)) > margin * _T_999[min(degrees, len(_T_999)) - 1] * error:
            return True
    minority = min(sum(each <= 0 for each in log_ratios), sum(each >= 0 for each in log_ratios))
    return bool(sum(math.comb(count, fewer) for fewer in range(minority + 1)) < _SIGN_TEST_P * 2**count)


def is_steady(differences: Sequence[float]) -> bool:
    """Whether five or more differ from zero by a t-test (p < 0.001). None is trimmed, since each is evidence."""
    count = len(differences)
    if count < MIN_ROUNDS:
        return False
    error = statistics.stdev(differences) / math.sqrt(count)
    return abs(statistics.fmean(differences)) > _T_999[min(count - 1, len(_T_999)) - 1] * error


def _clears_the_tolerance(found: Estimate, degrees: int, tolerance: float) -> bool:
    """Whether an interval that is widened for looking after every round still lies beyond the tolerance."""
    t = _T_9975[degrees - 1] if degrees <= len(_T_9975) else 2.807 + 7.7 / degrees
    widening = (found.high / found.ratio) ** (t / _t_975(degrees)) if found.high < 1e3 * found.ratio else math.inf
    return found.ratio / widening > 1 + tolerance or found.ratio * widening < 1 - tolerance


def is_hopeless(decision: Decision, tolerance: float, rounds_left: int) -> bool:
    """Whether the rounds that there is time for would leave the interval wider than the tolerance, and across it."""
    found = decision.estimate
    if decision.verdict != INCONCLUSIVE or found.rounds < _ROUNDS_BEFORE_GIVING_UP or rounds_left < 1:
        return False
    total = min(found.rounds + rounds_left, MAX_ROUNDS)
    half_width, limit = math.log(found.high / found.ratio) * math.sqrt(found.rounds / total), math.log1p(tolerance)
    return half_width > _HOPELESS_WIDTH * max(limit, abs(math.log(found.ratio) - limit))


def _is_confirmed(log_ratios: Sequence[float], change: Verdict, tolerance: float, has_rare_calls: bool) -> bool:
    """Whether the earlier rounds show the change, and the last three, which are independent of them, repeat it."""
    earlier, fresh = log_ratios[:-CONFIRMING_ROUNDS], log_ratios[-CONFIRMING_ROUNDS:]
    if not earlier or not (has_rare_calls or _is_significant(log_ratios)):
        return False
    typical = statistics.fmean if has_rare_calls else statistics.median
    ratios = (math.exp(typical(part)) for part in (earlier, fresh))
    return all(verdict_if_exact(ratio, tolerance) == change for ratio in ratios)


def large_ratio(tolerance: float) -> float:
    """The ratio that noise cannot explain: 2, or more if the tolerance is wide."""
    return max(_LARGE_RATIO, _LARGEST_PROCESS_EFFECT * (1 + tolerance))


def large_rounds(log_ratios: Sequence[float], tolerance: float) -> int:
    """How many rounds found the new side slower by more than `large_ratio`."""
    return sum(each > math.log(large_ratio(tolerance)) for each in log_ratios)


def is_large_slowdown(log_ratios: Sequence[float], tolerance: float) -> bool:
    """Whether at least two rounds, and at least two thirds of all rounds, are beyond `large_ratio`."""
    large = large_rounds(log_ratios, tolerance)
    return large >= 2 and 3 * large >= 2 * len(log_ratios)


def passing(found: Estimate, tolerance: float) -> Decision:
    """A pass. It takes three rounds if the interval is within half the tolerance, four within all of it, or five."""
    exceeded = sum(found.high > 1 + limit for limit in (tolerance / 2, tolerance))
    return Decision(PASS, found, found.rounds >= PASSING_ROUNDS + exceeded)


def decide_latency(
    log_ratios: Sequence[float], lowest_log_ratios: Sequence[float], tolerance: float, *, is_costly: bool = False
) -> Decision:
    """As `decide`, except that two rounds are enough for a large slowdown. That must show in `lowest_log_ratios`."""
    decision = decide(log_ratios, tolerance, is_costly=is_costly)
    if decision.verdict == INCONCLUSIVE and is_large_slowdown(lowest_log_ratios, tolerance):
        is_precise = max(log_ratios) - min(log_ratios) < _AGREEING_ROUNDS or len(log_ratios) >= MIN_ROUNDS
        return Decision(FAIL, decision.estimate, is_precise if is_costly else len(log_ratios) >= _ROUNDS_IN_NOISE)
    return decision


def decide(
    log_ratios: Sequence[float], tolerance: float, *, has_rare_calls: bool = False, is_costly: bool = False
) -> Decision:
    """The verdict so far. The entire interval must be on one side of the tolerance, and a change must be confirmed.

    With `has_rare_calls`, rounds differ in how many rare calls they include. Outliers are then evidence, not trimmed.
    With `is_costly`, no round is taken only to make the ratio more precise.
    """
    trim = 0 if has_rare_calls else _TRIM
    found, degrees = estimate(log_ratios, trim), _degrees(len(log_ratios), trim)
    verdict = _interval_verdict(found.low, found.high, tolerance)
    if verdict in (FAIL, IMPROVED):
        is_clear = has_rare_calls or _clears_the_tolerance(found, degrees, tolerance)
        if not (is_clear and _is_confirmed(log_ratios, verdict, tolerance, has_rare_calls)):
            is_settled = found.rounds >= (
                _ROUNDS_FOR_A_COSTLY_GAIN if is_costly and verdict == IMPROVED else MAX_ROUNDS
            )
            return Decision(PASS if verdict == IMPROVED else INCONCLUSIVE, found, is_settled)
        deviation = statistics.stdev(log_ratios)
        is_noisy = deviation > tolerance and abs(math.log(found.ratio)) < _CLEAR_DEVIATIONS * deviation
        wanted = _ROUNDS_IN_NOISE if is_noisy else 0 if is_costly else MIN_ROUNDS + CONFIRMING_ROUNDS
    elif verdict == PASS and found.ratio < 1 - tolerance:
        wanted = _ROUNDS_FOR_A_COSTLY_GAIN if is_costly else _ROUNDS_FOR_A_GAIN
    elif verdict == PASS:
        return passing(found, tolerance)
    else:
        wanted = MAX_ROUNDS
    return Decision(verdict, found, found.rounds >= wanted)
