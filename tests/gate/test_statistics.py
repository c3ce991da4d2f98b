"""Verdicts from made-up rounds."""

import itertools
import math
import random

import pytest

from pytest_nnperf.gate import statistics
from pytest_nnperf.gate.statistics import MAX_ROUNDS, estimate


def decide(ratios, tolerance=0.05, rounds=MAX_ROUNDS):
    """Adds rounds as a replay does."""
    seen = []
    for ratio in itertools.islice(ratios, rounds):
        seen.append(math.log(ratio))
        if (decision := statistics.decide(seen, tolerance)).is_settled:
            break
    return decision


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
    verdicts = [decide(noisy(ratio, seed)).verdict for seed in range(300)]
    assert verdicts.count(verdict) >= 298
    assert ratio > 1.05 or "fail" not in verdicts


def test_rounds_as_noisy_as_those_of_a_model_bound_by_its_weights():
    unchanged = [decide(noisy(1.0, seed, spread=0.06, ruined=0.02)).verdict for seed in range(600)]
    slower = [decide(noisy(1.1, seed, spread=0.06, ruined=0.02)).verdict for seed in range(200)]
    assert unchanged.count("pass") >= 599 and slower.count("fail") >= 194


def test_a_slowdown_that_fresh_rounds_do_not_repeat_is_no_failure():
    assert decide(itertools.chain([1.3] * 5, itertools.repeat(1.0))).verdict == "pass"


@pytest.mark.parametrize(("spread", "rounds"), [(0.005, 3), (0.02, 4), (0.035, 6)])
def test_a_narrower_interval_passes_in_fewer_rounds(spread, rounds):
    decision = decide(itertools.chain([1.0, 1 + spread, 1 - spread, 1 + spread], itertools.repeat(1.0)))
    assert (decision.verdict, decision.estimate.rounds) == ("pass", rounds)


@pytest.mark.parametrize("spread", [0.01, 0.03, 0.06])
def test_an_early_pass_lets_hardly_any_slowdown_through(spread):
    decisions = [decide(noisy(1.1, seed, spread, ruined=0), rounds=4) for seed in range(1000)]
    assert sum(each.is_settled and each.verdict == "pass" for each in decisions) <= 3


def test_a_noisy_figure_needs_five_rounds_to_pass_on_its_estimate_alone():
    narrow, wide = [0.0, 0.01, -0.01], [0.0, 0.2, -0.2]
    settled = [statistics.passing(estimate(x), 0.25).is_settled for x in (narrow, wide, [*wide, 0.3, -0.3])]
    assert settled == [True, False, True]


def test_one_ruined_round_does_not_keep_a_clear_slowdown_undecided():
    assert decide([0.6, *[1.21, 1.22, 1.2] * 3]).verdict == "fail"


def test_a_change_at_the_tolerance_is_inconclusive():
    verdict, found, _ = decide(itertools.cycle([1.03, 1.07]))
    assert (verdict, found.rounds) == ("inconclusive", MAX_ROUNDS)


@pytest.mark.parametrize(("rounds", "verdict"), [(1, "inconclusive"), (3, "inconclusive"), (4, "fail")])
def test_however_little_time_there_is_a_failure_needs_three_fresh_rounds(rounds, verdict):
    assert decide(itertools.cycle([1.9, 1.91]), rounds=rounds).verdict == verdict


@pytest.mark.parametrize(
    ("ratios", "tolerance", "verdict"),
    [
        ([5], 0.05, "inconclusive"),
        ([1.9], 0.05, "inconclusive"),
        ([2.1, 80], 0.05, "fail"),
        ([5, 1.2], 0.05, "inconclusive"),
        ([5, 1.2, 5], 0.05, "fail"),
        ([5, 1.2, 1], 0.05, "inconclusive"),
        ([5, 1, 1, 5], 0.05, "inconclusive"),
        ([2.1, 2.9], 1.0, "inconclusive"),
        ([3.1, 9], 1.0, "fail"),
    ],
)
def test_a_large_slowdown_needs_two_rounds(ratios, tolerance, verdict):
    rounds = list(map(math.log, ratios))
    assert statistics.decide_latency(rounds, rounds, tolerance).verdict == verdict


def test_one_slow_call_in_twenty_shows_in_the_mean_of_eight_short_rounds():
    def rounds(rng, slow_calls_before):
        def mean(has_slow_calls):
            return 1 + 18 * has_slow_calls * sum(rng.random() < 0.05 for _ in range(50)) / 50

        return [math.log(mean(True) / mean(slow_calls_before)) for _ in range(8)]

    def failures(slow_calls_before):
        trials = (rounds(random.Random(seed), slow_calls_before) for seed in range(300))
        return sum(statistics.decide(each, 0.25, has_rare_calls=True).verdict == "fail" for each in trials)

    assert failures(False) >= 225 and failures(True) <= 1


def test_rounds_that_are_far_noisier_than_the_tolerance_raise_no_alarm():
    verdicts = [decide(noisy(1.0, seed, spread=0.2, ruined=0), rounds=50).verdict for seed in range(600)]
    assert verdicts.count("fail") + verdicts.count("improved") <= 2


@pytest.mark.parametrize("is_costly", [False, True])
def test_looking_after_every_round_keeps_the_rate_of_false_alarms_of_one_look(is_costly):
    """A change of exactly the tolerance is the worst case. One look at a 95% interval fails it 2.5% of the time."""

    def fails(seed):
        seen = []
        for ratio in itertools.islice(noisy(1.05, seed, spread=0.02, ruined=0), MAX_ROUNDS):
            seen.append(math.log(ratio))
            if (decision := statistics.decide(seen, 0.05, is_costly=is_costly)).is_settled:
                break
        return decision.verdict == "fail"

    assert sum(map(fails, range(200))) <= 9  # At 2.5%, more would come once in thirty such simulations.


def test_rounds_that_cannot_decide_in_the_time_left_are_given_up():
    decision = statistics.decide([0.5, -0.4] * 4, 0.05)
    assert statistics.is_hopeless(decision, 0.05, rounds_left=10)
    assert not statistics.is_hopeless(statistics.decide([0.1, -0.04] * 4, 0.05), 0.05, rounds_left=10)
