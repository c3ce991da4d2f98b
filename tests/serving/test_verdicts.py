"""The verdicts of a service, from made-up windows."""

import math
from dataclasses import replace

import pytest

from pytest_nnperf.core.progress import quiet
from pytest_nnperf.gate import tuning
from pytest_nnperf.gate.checks import service
from pytest_nnperf.measure import load
from pytest_nnperf.measure.paired import Replay, Round
from pytest_nnperf.measure.timing import Clock
from pytest_nnperf.subjects.serving.clients import Answer, Window

PAIRED = {"latency": 0.05, "tail_latency": 0.25, "cpu_per_request": 0.25}
SIZES = [10, 20, 30] * 50


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(load, "usable_core_count", lambda: 2)


def side(latency=lambda number: 0.01, elapsed_s=1.0, cpu_s=2.0, waited_s=0.0, idle_s=0.0, requests=150, **fields):
    samples = replace(load.LoadSamples("cpu", 1, Clock.WALL, clients=4), **fields)
    answers = [Answer(number, 0.0, 0.0, latency(number)) for number in range(requests)]
    samples.add(Window(answers, elapsed_s, cpu_s, waited_s, None, idle_s))
    return samples


def replay(old, new):
    ratios = old.requests_per_s / new.requests_per_s, new.tail_s / old.tail_s
    time, tail, cpu = map(math.log, (*ratios, new.cpu_s_per_request / old.cpu_s_per_request))
    rounds = [Round(time + x, tail_log_ratio=tail + x, cpu_log_ratio=cpu + x) for x in (0.002, -0.002) * 4]
    return Replay(old, new, rounds)


def verdicts(old, new):
    return [check.verdict for check in service.replayed_checks(PAIRED, replay(old, new), "")]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["pass", "pass", "pass"]),
        ({"elapsed_s": 1.2}, ["fail", "pass", "pass"]),
        ({"latency": lambda number: 0.03 if number % 50 == 0 else 0.01}, ["pass", "fail", "pass"]),
        ({"cpu_s": 3.0}, ["pass", "pass", "fail"]),
        ({"elapsed_s": 0.5, "cpu_s": 1.0}, ["improved", "pass", "improved"]),
    ],
)
def test_each_check_fails_by_itself(change, expected):
    assert verdicts(side(), side(**change)) == expected


@pytest.mark.parametrize("lack", [{"cpu_s": 1.0, "waited_s": 3.0}, {"threads": 8}], ids=["busy", "many threads"])
def test_too_few_free_cores_give_no_pass_but_a_failure_stands(lack):
    assert verdicts(side(**lack), side(**lack)) == ["inconclusive", "inconclusive", "pass"]
    assert verdicts(side(**lack), side(**lack, elapsed_s=1.5))[0] == "fail"


def test_a_core_that_the_service_left_idle_is_no_shortage():
    idle = {"cpu_s": 1.0, "waited_s": 3.0, "idle_s": 1.0}
    assert verdicts(side(**idle), side(**idle)) == ["pass"] * 3


def test_one_core_cannot_show_concurrency(monkeypatch):
    monkeypatch.setattr(load, "usable_core_count", lambda: 1)
    (check, *_) = service.replayed_checks(PAIRED, replay(side(cpu_s=1.0), side(cpu_s=1.0)), "")
    assert check.verdict == "inconclusive" and "4 clients, and the machine has 1 core" in check.note
    assert verdicts(side(cpu_s=0.01), side(cpu_s=0.01)) == ["pass"] * 3  # It only waits.


def test_a_tail_is_inconclusive_if_the_machine_stalls_for_as_long_as_the_change_that_it_must_see(monkeypatch):
    for stall_s, verdict in ((0.001, "pass"), (0.005, "inconclusive")):
        monkeypatch.setattr(load.LoadSamples, "stall_s", stall_s)
        assert verdicts(side(), side()) == ["pass", verdict, "pass"]
    assert verdicts(side(), side(lambda number: 0.05 if number % 50 == 0 else 0.01))[1] == "fail"


def test_a_tail_needs_a_hundred_requests():
    assert verdicts(side(requests=40), side(requests=40)) == ["pass", "inconclusive", "pass"]


@pytest.mark.parametrize(
    ("latency", "words"),
    [
        (lambda number: 0.02, "All requests got slower"),
        (lambda number: 0.02 if SIZES[number] == 30 else 0.01, "The long requests"),
        (lambda number: 0.02 if SIZES[number] == 10 else 0.01, "The short requests"),
        (lambda number: 0.02 if SIZES[number] == 30 else 0.08, "All requests got slower, the short ones most"),
        (lambda number: 0.05 if number % 50 == 0 else 0.01, "A few requests"),
    ],
)
def test_a_failure_says_which_requests_got_slower(latency, words):
    assert service._which_requests(replay(side(), side(latency)), SIZES).startswith(words)


def test_a_settled_failure_ends_the_rounds_although_the_tail_is_undecided():
    noisy = replay(side(), side(elapsed_s=1.5))
    noisy.rounds = [each._replace(tail_log_ratio=0.3 + (-1) ** at) for at, each in enumerate(noisy.rounds)]
    found = service.decisions(PAIRED, noisy)
    assert (found["latency"].verdict, found["tail_latency"].verdict) == ("fail", "inconclusive")
    assert all(each.is_settled for each in found.values())


@pytest.mark.parametrize(
    ("other", "rounds", "is_dropped"),
    [([1.0, 1.01, 0.99], 3, False), ([1.3, 1.31, 1.29], 3, True), ([0.8, 1.25], 20, False)],
    ids=["tied", "slower", "unclear"],
)
def test_tuning_ends_once_no_candidate_can_beat_the_leader(monkeypatch, other, rounds, is_dropped):
    def measure(candidate):
        number, own = len(candidate.rounds), candidate.label["seconds"]
        candidate.rounds.append(side(elapsed_s=own[number % len(own)] * (1 + number % 3 / 4)))  # The machine drifts.

    monkeypatch.setattr(tuning, "_measure", measure)
    candidates = [tuning.Candidate({"seconds": seconds}, None, 1) for seconds in ([1.0], other)]
    tuning.race(candidates, None, 60, quiet)
    assert (len(candidates[0].rounds), candidates[1].was_dropped) == (rounds, is_dropped)
