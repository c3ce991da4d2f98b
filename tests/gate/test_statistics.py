"""Verdicts from made-up rounds."""

import itertools
import math
import random

import pytest

from pytest_nnperf.gate.statistics import MAX_ROUNDS, decide, estimate, same_speed


class Scripted:
    def __init__(self, ratios, limit=10_000):
        self.ratios, self.left, self.refreshed = iter(ratios), limit, 0

    def round(self):
        self.left -= 1
        return math.log(next(self.ratios))

    def has_time(self):
        return self.left > 0

    def refresh(self):
        self.refreshed += 1


def noisy(ratio, seed, spread=0.015, ruined=0.1):
    """Small noise in every round, and now and then a round that a burst has ruined."""
    rng = random.Random(seed)
    while True:
        yield ratio * math.exp(rng.gauss(0, spread) + (rng.uniform(-0.7, 0.7) if rng.random() < ruined else 0))


def test_the_interval_is_yuens():
    found = estimate([-1.0, 0.01, 0.02, 0.03, 5.0])
    reach = 4.303 * math.sqrt(4 * 0.0001 / (3 * 2))
    assert found == pytest.approx((math.exp(0.02), math.exp(0.02 - reach), math.exp(0.02 + reach), 5))


@pytest.mark.parametrize(("ratio", "verdict"), [(1.0, "pass"), (1.02, "pass"), (1.10, "fail"), (0.85, "improved")])
def test_verdicts_hold_when_a_tenth_of_the_rounds_are_ruined(ratio, verdict):
    verdicts = [decide(Scripted(noisy(ratio, seed)), 0.05)[0] for seed in range(300)]
    assert verdicts.count(verdict) >= 298
    assert ratio > 1.05 or "fail" not in verdicts


def test_a_slowdown_that_fresh_rounds_do_not_repeat_is_no_failure():
    source = Scripted(itertools.chain([1.3] * 5, itertools.repeat(1.0)))
    assert decide(source, 0.05)[0] == "pass"
    assert source.refreshed


def test_a_change_at_the_tolerance_is_inconclusive():
    verdict, found = decide(Scripted(itertools.cycle([1.03, 1.07])), 0.05)
    assert (verdict, found.rounds) == ("inconclusive", MAX_ROUNDS)


@pytest.mark.parametrize(("rounds", "verdict"), [(1, "inconclusive"), (2, "inconclusive"), (3, "fail")])
def test_with_little_time_it_decides_only_what_the_rounds_allow(rounds, verdict):
    assert decide(Scripted(itertools.cycle([2.0, 2.01]), rounds), 0.05)[0] == verdict


@pytest.mark.parametrize(("ratio", "proven"), [(1.0, True), (1.01, True), (1.08, False), (0.42, False), (6.3, False)])
def test_a_twin_must_take_the_same_time(ratio, proven):
    assert all(same_speed(Scripted(noisy(ratio, seed)))[0] is proven for seed in range(50))
