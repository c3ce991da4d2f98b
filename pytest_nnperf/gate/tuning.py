"""Finding the settings with the most items per second within a limit on p99 latency."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.metrics import TOLERANCES
from ..core.progress import Progress
from ..measure.load import LoadSamples, OpenService, Traffic
from ..measure.rounds import Status, run_rounds
from ..measure.worker import start_worker
from ..subjects.base import Side
from ..subjects.runners import RunnerError
from . import statistics
from .statistics import Estimate

_WINDOW_S = 0.25
_MIN_ROUNDS, _MAX_ROUNDS = 3, 20
_HOPELESS = 2.0
"""A candidate whose best round is this many times worse than the leader's worst is dropped at once."""
_CLEARLY_OVER = 1.25
_TIE = 1 + TOLERANCES["latency"]
"""The race ends once no candidate can be this many times as fast as the leader."""


@dataclass
class Candidate:
    label: Mapping[str, object]
    """The model, and each setting or size that was listed."""
    side: Side
    items: int
    """In one request."""
    left_out: str = ""
    """Why it was not measured, or could not be."""
    was_dropped: bool = False
    rounds: list[LoadSamples] = field(default_factory=list)

    @property
    def samples(self) -> LoadSamples:
        pooled = replace(self.rounds[0], runs=[], windows=[])
        for window in (window for each in self.rounds for window in each.windows):
            pooled.add(window)
        return pooled

    @property
    def rates(self) -> list[float]:
        return [self.items * each.requests_per_s for each in self.rounds]

    @property
    def items_per_s(self) -> Estimate:
        return statistics.estimate(list(map(math.log, self.rates)))

    def ratio_to(self, other: Candidate) -> Estimate:
        """Its rate over another's. Pairing their rounds cancels changes in the machine's speed."""
        return statistics.estimate([math.log(own / its) for own, its in zip(self.rates, other.rates, strict=True)])

    def meets(self, p99_s: float | None) -> bool:
        return bool(self.rounds) and not self.left_out and (p99_s is None or self.samples.tail_s <= p99_s)


def ranked(candidates: Sequence[Candidate], p99_s: float | None) -> list[Candidate]:
    """Those within the limit first. Among them, one that was measured to the end is above one that was dropped."""
    return sorted(
        candidates, key=lambda x: (not x.meets(p99_s), x.was_dropped, -x.items_per_s.ratio if x.rounds else 0.0)
    )


def _measure(candidate: Candidate) -> None:
    """One window, in a new process."""
    side = candidate.side
    traffic, samples = Traffic(side), LoadSamples.of(side)
    try:
        with side.subject.device.exclusive(), start_worker(side.subject.program) as worker:
            opened = OpenService(side, worker, traffic, samples, len(candidate.rounds))
            count = traffic.requests_for(opened.request_s, 1, _WINDOW_S, fewest=1)
            samples.add(opened.window(traffic.window(count, opened.request_s)))
    except RunnerError as error:
        candidate.left_out = str(error).splitlines()[0]
    else:
        candidate.rounds.append(samples)


def _is_clear_loser(candidate: Candidate, leader: Candidate | None, p99_s: float | None) -> bool:
    count = len(candidate.rounds)
    if p99_s is not None:
        is_far_over = min(each.median_s for each in candidate.rounds) > _HOPELESS * p99_s
        if is_far_over or (count >= _MIN_ROUNDS and min(x.tail_s for x in candidate.rounds) > _CLEARLY_OVER * p99_s):
            return True
    if leader is None or leader is candidate:
        return False
    if _HOPELESS * max(candidate.rates) < min(leader.rates):
        return True
    return count >= _MIN_ROUNDS and candidate.ratio_to(leader).high < 1


def race(candidates: Sequence[Candidate], p99_s: float | None, max_time: float, progress: Progress) -> None:
    """Measures the candidates in turn, round after round, and drops the clear losers after each."""
    running, order = [each for each in candidates if not each.left_out], random.Random(0)

    def sample(number: int) -> None:
        for at, candidate in enumerate(order.sample(running, len(running)), 1):
            progress(f"round {number + 1}, candidate {at} of {len(running)}")
            _measure(candidate)

    def rule(rounds: Sequence[None], rounds_left: int) -> Status:
        measured = [each for each in running if not each.left_out]
        # The leader must be well within the limit, or those behind it may yet be needed.
        safe = (each for each in measured if each.meets(p99_s and p99_s / _CLEARLY_OVER))
        leader = max(safe, key=lambda each: each.items_per_s.ratio, default=None)
        for candidate in measured:
            candidate.was_dropped = _is_clear_loser(candidate, leader, p99_s)
        running[:] = [each for each in measured if not each.was_dropped]
        is_tied = leader and all(candidate.ratio_to(leader).high < _TIE for candidate in running)
        is_decided = len(rounds) >= _MIN_ROUNDS and (len(running) < 2 or is_tied)
        if not running or is_decided or len(rounds) >= _MAX_ROUNDS:
            return Status.SETTLED
        return Status.OPEN if len(rounds) >= _MIN_ROUNDS else Status.UNCONFIRMED

    run_rounds(sample, rule, max_time)
