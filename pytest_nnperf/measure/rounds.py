"""The one loop of rounds. A sampler takes each round, and a stopping rule says whether another is needed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeVar

from ..core import clocks

T = TypeVar("T")
_ROUND_MARGIN = 1.1
_uncharged_s = ContextVar("uncharged_s", default=0.0)
"""Tests take turns in one process, each in a context of its own, and so each has its own clock."""


class Status(Enum):
    SETTLED = auto()
    OPEN = auto()
    """Another round is taken if there is time."""
    UNCONFIRMED = auto()
    """Another round is taken even after the deadline."""


Sampler = Callable[[int], T]
"""Takes the round of that number, from 0."""
StoppingRule = Callable[[Sequence[T], int], Status]
"""It is given the rounds so far, and the number of further rounds that there is time for."""


class TimeBudget:
    """The time that all tests of a run may spend on paired rounds. Tests that share a round count once."""

    def __init__(self, limit_s: float | None) -> None:
        self._limit_s, self._spent_s, self._since_s = limit_s or math.inf, 0.0, 0.0
        self._is_near_failing: dict[object, bool] = {}
        """For each test that is taking rounds."""

    def _update(self) -> None:
        now = clocks.wall_s()
        self._spent_s += (now - self._since_s) * bool(self._is_near_failing)
        self._since_s = now

    @contextlib.contextmanager
    def spending(self, test: object) -> Iterator[None]:
        self._update()
        self._is_near_failing[test] = False
        try:
            yield
        finally:
            self._update()
            del self._is_near_failing[test]

    def has_room_for(self, test: object, round_s: float, *, is_near_failing: bool) -> bool:
        """While any undecided test is near failing, the second half of the budget is kept for such tests."""
        self._update()
        self._is_near_failing[test] = is_near_failing
        must_yield = not is_near_failing and any(self._is_near_failing.values())
        return self._spent_s + round_s <= self._limit_s / (2 if must_yield else 1)


time_budget = ContextVar[TimeBudget | None]("time_budget", default=None)
"""That of the run which the current test belongs to."""


def now_s() -> float:
    """The clock that `max_time` is measured on."""
    return clocks.wall_s() - _uncharged_s.get()


def leave_uncharged(seconds: float) -> None:
    _uncharged_s.set(_uncharged_s.get() + seconds)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    started = now_s()
    yield
    leave_uncharged(now_s() - started)


def run_rounds(sample: Sampler[T], rule: StoppingRule[T], max_time: float) -> list[T]:
    """Adds rounds until they settle the question, or another would not fit in `max_time`. One always runs."""
    deadline, rounds = now_s() + max_time, list[T]()
    while True:
        started = now_s()
        rounds.append(sample(len(rounds)))
        rounds_left = int((deadline - now_s()) / max(_ROUND_MARGIN * (now_s() - started), 1e-6))
        status = rule(rounds, rounds_left)
        if status is Status.SETTLED or (status is Status.OPEN and rounds_left < 1):
            return rounds


def until(is_clear: Callable[[Sequence[T]], bool], most: int, fewest: int = 1) -> StoppingRule[T]:
    """The rule for a figure that noise only ever raises: a bad one is measured again, `fewest` times if need be."""

    def rule(rounds: Sequence[T], rounds_left: int) -> Status:
        if len(rounds) >= most or is_clear(rounds):
            return Status.SETTLED
        return Status.OPEN if len(rounds) >= fewest else Status.UNCONFIRMED

    return rule
