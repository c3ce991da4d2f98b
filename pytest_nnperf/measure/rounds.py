"""The one loop of rounds. A sampler takes each round, and a stopping rule says whether another is needed."""

from __future__ import annotations

import contextlib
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
