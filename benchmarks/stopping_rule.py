"""How often the stopping rule fails a change, in made-up rounds, beside a 95% interval that is read after every round.

    python -m benchmarks.stopping_rule

The tolerance is 5%, and a verdict may take 100 rounds.
One look at that interval fails a change of exactly 5% in 2.5% of trials.
"""

import math
import random

from pytest_nnperf.gate import statistics

TRIALS, TOLERANCE = 1000, 0.05


def ours(log_ratios):
    decision = statistics.decide(log_ratios, TOLERANCE, is_costly=True)
    return decision.verdict if decision.is_settled else None


def every_look(log_ratios):
    found = statistics.estimate(log_ratios)
    return "fail" if found.low > 1 + TOLERANCE else "pass" if found.high <= 1 + TOLERANCE else None


def fails(rule, change, deviation, seed):
    draw, log_ratios = random.Random(seed), []
    while len(log_ratios) < statistics.MAX_ROUNDS:
        log_ratios.append(draw.gauss(math.log1p(change), deviation))
        if verdict := rule(log_ratios):
            return verdict == "fail"
    return False


if __name__ == "__main__":
    print("| True change | Deviation of a round | The rule fails it | The interval at every look |\n|---|---|---|---|")
    for change, deviation in ((0, 0.1), (0.05, 0.02), (0.1, 0.05)):
        rates = (sum(fails(x, change, deviation, seed) for seed in range(TRIALS)) / TRIALS for x in (ours, every_look))
        print(f"| {change:+.0%} | {deviation:.0%} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")
