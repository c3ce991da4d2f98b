"""Timing two models in turn, so that whatever disturbs one disturbs the other as much."""

from __future__ import annotations

import contextlib
import math
import random
import statistics
import time

from ..subjects.onnx.runtime.stage import Running, Stage
from .timing import Samples

_VISIT_S = 1e-3
_SLOW_S = 10e-3  # A call this long refills the caches by itself, and needs no dropped call before it.
_ROUND_S = 60e-3  # One call of each side that takes this long is a round by itself.
_MAX_CALLS = 100


class Replay:
    """A source of rounds. Each yields one log-ratio of the new model's time to the old one's."""

    def __init__(self, old: Stage, new: Stage, budget_s: float) -> None:
        self.old, self.new = Samples(old), Samples(new)
        self._budget_s = budget_s
        self._deadline = time.perf_counter() + budget_s
        self._random = random.Random()
        self._open = contextlib.ExitStack()
        self._sessions: list[tuple[Samples, Running]] = []
        self._latencies = [0.0, 0.0]
        self._setup_s = self._measured_s = self._round_s = 0.0
        self._rounds = 0
        self._stale = True

    def __enter__(self) -> Replay:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def _left_s(self) -> float:
        return self._deadline - time.perf_counter()

    def has_time(self) -> bool:
        """Whether another round fits before the deadline. The first one always does."""
        return not self._rounds or self._left_s() > 1.1 * self._round_s

    def refresh(self) -> None:
        """Makes the next round use new sessions, if there is time for that."""
        self._stale = True

    def _start_sessions(self) -> None:
        """Where its buffers happen to lie makes a session a little faster or slower for as long as it lives."""
        started = time.perf_counter()
        self._open.close()
        sides, sessions = (self.old, self.new), {}
        for index in self._random.sample(range(2), 2):
            sessions[index] = self._open.enter_context(sides[index].stage.open())
        for index in self._random.sample(range(2), 2):
            latency = sides[index].warm_up(sessions[index], self._budget_s / 40)
            latency = latency or sessions[index].measure(1)[0][0]  # With no warm-up, one call must size the visits.
            self._latencies[index] = min(sides[index].wall_s, default=latency)
        self._sessions = [(sides[index], sessions[index]) for index in range(2)]
        self._setup_s, self._measured_s, self._stale = time.perf_counter() - started, 0.0, False

    def _visit(self, index: int) -> float:
        samples, session = self._sessions[index]
        latency = max(self._latencies[index], 1e-6)
        calls = min(math.ceil(_VISIT_S / latency), _MAX_CALLS)
        # Weights that the other side pushed out of the cache come back over a few calls.
        dropped = 0 if max(self._latencies) > _SLOW_S else 1 + min(int(2e-3 / latency), 3)
        return max(samples.take(session, calls, dropped), 1e-9)

    def round(self) -> float:
        """Sessions are made afresh for each round if that is quick, and otherwise in a third of the time at most."""
        due = self._stale or self._measured_s >= 2 * self._setup_s or self._setup_s < 0.1
        if not self._sessions or (due and self._left_s() > 2 * self._setup_s + 6 * self._round_s):
            self._start_sessions()
        started = time.perf_counter()
        pair_s = sum(self._latencies)
        pairs = 4 if pair_s < 2 * _SLOW_S else 2 if pair_s < min(_ROUND_S, self._budget_s / 20) else 1
        ratios, first = [], self._rounds % 2
        for pair in range(pairs):
            first = 1 - first if pair % 2 or pairs == 1 else self._random.randrange(2)  # ABBA or BAAB.
            times = {index: self._visit(index) for index in (first, 1 - first)}
            ratios.append(math.log(times[1] / times[0]))
        self._round_s = time.perf_counter() - started
        self._measured_s += self._round_s
        self._rounds += 1
        return statistics.median(ratios)

    def time_transfers(self) -> None:
        self.new.time_transfers(self._sessions[1][1])
