"""Timing two subjects in turn, so that whatever disturbs one disturbs the other as much.

Memory layout makes each process, and each session, a few percent faster or slower for its whole life. Rounds that
shared one would agree on the wrong value. So each round opens both sides anew, if need be in new processes.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ..core.cores import usable_cores
from ..core.progress import Progress
from ..subjects.base import Side
from ..subjects.runners import OUT_OF_MEMORY, Runner, RunnerError, Sample
from . import timing
from .pacing import Batch, Pacing
from .timing import SHORTEST_S, Clock, Samples
from .worker import Worker, start_workers, together

_log = logging.getLogger(__name__)
_WARM_PROCESS_WARMUP_S = 50e-3
"""The warm-up of a process that has held the model before. For a slow model, one call is then enough."""
# Shares of `max_time`.
_WARMUP_SHARE = 1 / 40
_ROUND_MARGIN = 1.1
_ROUNDS_WITH_UNCHARGED_OPENING = 8
"""For a subject that is slow to open, the time that so many rounds take to open is left out of `max_time`."""

_CROWDED_WAIT_SHARE = 0.25
"""A round is crowded if its threads wait for a core for this share of it. It then times the scheduler."""
_CROWDED_ROUNDS = 2
_CROWDING_FACTOR = 4
"""A crowded round's ratio is divided by this. Identical code has given 5 there, which must stay below 2."""
_ROUNDS_FOR_A_LARGE_SLOWDOWN = 3
_MAX_THROTTLED_ROUNDS = 8


class Round(NamedTuple):
    log_ratio: float
    """The logarithm of the new side's typical time over the old side's."""
    mean_log_ratio: float = 0.0
    is_crowded: bool = False
    noise_allowance: float = 0.0
    """How much of `log_ratio` may be due to other programs. Only the wall clock has any."""
    tail_log_ratio: float = 0.0
    cpu_log_ratio: float = 0.0
    """These two are for a service, whose `log_ratio` is that of its time per request at the load that it is under."""


@dataclass
class Replay:
    """What the rounds measured."""

    old: Samples
    new: Samples
    rounds: list[Round] = field(default_factory=list)
    clock: Clock = Clock.CPU
    measures_waiting: bool = False
    """Whether sleep and I/O count as latency."""
    shares_a_process: bool = False
    """Whether a side that needs a new process for each round had to run in this one."""
    varies: bool = False
    """Whether the calls of either side differ in their work."""
    on_one_thread: bool = False
    """Whether the machine was too busy for the threads asked for, so that the rounds used one."""
    stops_spinning: bool = False
    """See `MeasurementPolicy.stops_spinning`."""
    in_turn: bool = False
    """Whether the sides did not fit on the device together, so that each round ran one after the other."""
    throttled_rounds: int = 0
    """How many rounds were left out, since the device had lowered its clock."""
    disturbance: str = ""
    """A clause, if the device was in no state for a fair comparison."""

    @property
    def log_ratios(self) -> list[float]:
        return [each.log_ratio for each in self.rounds]

    @property
    def lowest_log_ratios(self) -> list[float]:
        """Each round's log-ratio without the part that other programs may have caused."""
        return [each.log_ratio - each.noise_allowance for each in self.rounds]

    @property
    def mean_log_ratios(self) -> list[float]:
        return [each.mean_log_ratio for each in self.rounds]


def _middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half. Unlike a median, it is steady when the side that leads a pair is always quicker."""
    cut = len(values) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _fastest_s(runs: Sequence[Sample]) -> float:
    return max(min(run.wall_s for run in runs), SHORTEST_S)


class _Batches(NamedTuple):
    """What one round ran."""

    pairs: list[tuple[list[Sample], list[Sample]]]
    """The old side's batches, each with the new side's."""
    spent_s: float
    is_crowded: bool
    is_throttled: bool


class _OpenSide(NamedTuple):
    runner: Runner
    samples: Samples
    call_s: float

    def batch(self, batch: Batch) -> list[Sample]:
        runs = self.runner.run(batch.calls, batch.dropped)
        self.samples.runs += runs
        return runs


class _Rounds(contextlib.ExitStack):
    """Runs rounds of an old and a new side. Closing it ends their workers."""

    def __init__(self, old: Side, new: Side) -> None:
        super().__init__()
        self._sides, self._max_time = (old, new), new.subject.settings.max_time
        self.policy = policy = old.policy.paired_with(new.policy)
        self._clock, self._steps = timing.clock_for(policy), max(old.steps, new.steps)
        self.replay = Replay(
            old=Samples.of(old),
            new=Samples.of(new),
            clock=self._clock,
            measures_waiting=policy.measures_waiting,
            shares_a_process=any(x.policy.varies_by_process and x.subject.program.in_this_process for x in (old, new)),
            varies=policy.calls_differ,
            stops_spinning=policy.stops_spinning,
        )
        self._random = random.Random()
        self._processes = self.enter_context(contextlib.ExitStack())
        self._workers: list[Worker] = []
        self._open: list[_OpenSide] = []
        self.opening_s = 0.0

    def _start_workers(self) -> None:
        self._processes.close()
        programs, policy = [side.subject.program for side in self._sides], self.policy
        self._workers = start_workers(
            programs, self._processes, separate=policy.new_process_per_round, huge_pages=policy.wants_huge_pages
        )
        if policy.wants_huge_pages and policy.has_heavy_weights:
            for worker in (each for each in self._workers if each.has_own_process):
                worker.return_freed_weights()

    def _open_side(self, side: Side, worker: Worker, samples: Samples, seed: int) -> _OpenSide:
        runner = side.subject.open(side.case, worker, seed=seed)
        budget_s = self._max_time * _WARMUP_SHARE
        if self.policy.on_cpu and not self.policy.new_process_per_round and self._open:
            budget_s = min(budget_s, _WARM_PROCESS_WARMUP_S)
        call_s = timing.warm_up(side.subject, runner, samples, budget_s)
        call_s = call_s or runner.run(1)[0].wall_s  # With no warm-up, one call sizes the batches.
        return _OpenSide(runner, samples, call_s)

    def _open_sides(self) -> None:
        started = time.perf_counter()
        if len(set(self._workers)) == 1:
            for each in self._open:
                each.runner.close()
        else:
            self._start_workers()
        sides = zip(self._sides, self._workers, (self.replay.old, self.replay.new), strict=True)
        jobs = [partial(self._open_side, *side, seed=len(self.replay.rounds)) for side in sides]
        self._open = together(jobs, self._workers, self.policy.on_cpu, last_leads=len(self.replay.rounds) % 2 == 1)
        has_helpers = self.replay.old.has_helpers or self.replay.new.has_helpers
        if self._clock is Clock.CPU and not has_helpers:  # Cores differ in their neighbours, so both sides get one.
            core = self._random.choice(usable_cores())
            for worker in self._workers:
                worker.confine(core)
        self.opening_s = time.perf_counter() - started

    def _pacing(self, call_s: tuple[float, ...]) -> Pacing:
        varies = tuple(side.policy.calls_differ for side in self._sides)
        return Pacing(self.policy, call_s, varies, self.opening_s, self._max_time, self._steps)

    def _side_by_side(self) -> _Batches:
        self._open_sides()
        (old, new), pace = self._open, self._pacing(tuple(each.call_s for each in self._open))
        started, waited_s, pairs = time.perf_counter(), self._waited_s(), list[tuple[list[Sample], list[Sample]]]()
        old_leads = len(self.replay.rounds) % 4 in (0, 3)  # Each order of batches meets each order of opening.
        while not pace.has_enough(len(pairs), time.perf_counter() - started):
            if old_leads:
                old_runs, new_runs = old.batch(pace.batch(0)), new.batch(pace.batch(1))
            else:
                new_runs, old_runs = new.batch(pace.batch(1)), old.batch(pace.batch(0))
            pairs.append((old_runs, new_runs))
            old_leads = not old_leads
        spent_s, is_throttled = time.perf_counter() - started, self._sides[1].subject.device.is_throttled()
        is_crowded = self._waited_s() - waited_s > _CROWDED_WAIT_SHARE * spent_s
        timing.time_transfers(self._sides[1].subject, new.runner, new.samples)
        return _Batches(pairs, spent_s, is_crowded, is_throttled)

    def _in_turn(self) -> _Batches:
        """Each side has the device to itself, in a process that ends before the other's starts."""
        self._processes.close()
        started, spent_s, is_throttled, found = time.perf_counter(), 0.0, False, dict[int, list[list[Sample]]]()
        for at in (1, 0) if len(self.replay.rounds) % 2 else (0, 1):
            side, samples = self._sides[at], (self.replay.old, self.replay.new)[at]
            with contextlib.ExitStack() as stack:
                (worker,) = start_workers([side.subject.program], stack)
                opened = self._open_side(side, worker, samples, len(self.replay.rounds))
                pace, began, found[at] = self._pacing((opened.call_s,) * 2), time.perf_counter(), []
                while not pace.has_enough(len(found[at]), 2 * (time.perf_counter() - began)):
                    found[at].append(opened.batch(pace.batch(at)))
                spent_s += time.perf_counter() - began
                is_throttled |= side.subject.device.is_throttled()
        self.opening_s = time.perf_counter() - started - spent_s
        return _Batches(list(zip(found[0], found[1], strict=False)), spent_s, False, is_throttled)

    def _batches(self) -> _Batches:
        try:
            return self._in_turn() if self.replay.in_turn else self._side_by_side()
        except RunnerError as error:
            if error.error_code != OUT_OF_MEMORY or self.policy.on_cpu or self.replay.in_turn:
                raise
        self.replay.in_turn = True
        return self._in_turn()

    def add_round(self) -> float:
        """Runs one round, and again if the device was throttled. Returns how long the next is likely to take."""
        while (batches := self._batches()).is_throttled and not self.replay.disturbance:
            self.replay.throttled_rounds += 1
            if self.replay.throttled_rounds >= _MAX_THROTTLED_ROUNDS:
                self.replay.disturbance = "the device kept lowering its clock, as it does when it is too hot"
        pairs, batches_s, is_crowded, _ = batches
        ratios = [math.log(self._typical_s(new_runs) / self._typical_s(old_runs)) for old_runs, new_runs in pairs]
        all_old, all_new = ([run for runs in side for run in runs] for side in zip(*pairs, strict=True))
        mean_ratio = self._mean_s(all_new) / self._mean_s(all_old)
        typical = math.log(mean_ratio) if self._steps > 1 else _middle_mean(ratios)  # Steps differ in cost.
        noise_allowance = math.log(_CROWDING_FACTOR) if is_crowded else 0.0
        if self._clock is Clock.WALL:  # Waiting only adds time, so each side's fastest call is its least disturbed.
            noise_allowance += max(typical - math.log(_fastest_s(all_new) / _fastest_s(all_old)), 0.0)
        self.replay.rounds.append(Round(typical, math.log(mean_ratio), is_crowded, noise_allowance))
        _log.debug(
            "%s, round %d: old %.4g s, new %.4g s, ratio %.4f, mean ratio %.4f; %d pairs on the %s clock%s",
            self._sides[1].subject.name, len(self.replay.rounds), self._typical_s(all_old), self._typical_s(all_new),
            math.exp(typical), mean_ratio, len(ratios), self._clock.name, ", crowded" * is_crowded,
        )  # fmt: skip
        return batches_s + self.opening_s

    def _typical_s(self, runs: Sequence[Sample]) -> float:
        return max(statistics.median(map(self._clock.read, runs)), SHORTEST_S)

    def _mean_s(self, runs: Sequence[Sample]) -> float:
        return max(statistics.fmean(map(self._clock.read, runs)), SHORTEST_S)

    def _waited_s(self) -> float:
        return sum(worker.waited_s() for worker in set(self._workers)) if self._clock is Clock.WALL else 0.0


def _on_one_thread(side: Side) -> Side:
    return side.with_settings(replace(side.subject.settings, threads=1))


def _can_use_one_thread(old: Side, new: Side) -> bool:
    """Whether both sides ask for the same several threads, and would be timed on the CPU clock with one."""
    threads = {side.subject.settings.thread_count for side in (old, new)}
    single = (_on_one_thread(side).policy for side in (old, new))
    return len(threads) == 1 and threads != {1} and timing.clock_for(*single) is Clock.CPU


def replay(
    old: Side, new: Side, is_settled: Callable[[Replay], bool], progress: Progress, large_ratio: float = math.inf
) -> Replay:
    """Adds rounds until they settle the question, or another would not fit in `max_time`. One always runs.

    If one round finds the new side over `large_ratio` times as slow, rounds go on past the deadline until a second
    confirms that, or three have run.
    """
    large = math.log(large_ratio)
    deadline = time.perf_counter() + new.subject.settings.max_time

    def is_too_crowded(found: Replay) -> bool:
        crowded = [each.log_ratio for each in found.rounds if each.is_crowded]
        is_in_time = len(crowded) >= _CROWDED_ROUNDS and time.perf_counter() < deadline
        return (is_in_time or any(each > large for each in crowded)) and _can_use_one_thread(old, new)

    def needs_another_round(found: Replay) -> bool:
        seen = sum(each > large for each in found.lowest_log_ratios)
        return seen == 1 and len(found.rounds) < _ROUNDS_FOR_A_LARGE_SLOWDOWN

    def run(sides: tuple[Side, Side], is_done: Callable[[Replay], bool]) -> Replay:
        nonlocal deadline
        with _Rounds(*sides) as source:
            while True:
                progress(f"comparing, round {len(source.replay.rounds) + 1}")
                next_s = source.add_round()
                if source.policy.is_slow_to_open and len(source.replay.rounds) <= _ROUNDS_WITH_UNCHARGED_OPENING:
                    deadline += source.opening_s
                is_out_of_time = time.perf_counter() + _ROUND_MARGIN * next_s > deadline
                if (is_done(source.replay) or is_out_of_time) and not needs_another_round(source.replay):
                    _log.info(
                        "Stopping after %d rounds%s.", len(source.replay.rounds), ", at max_time" * is_out_of_time
                    )
                    return source.replay

    was_shared = new.subject.device.is_used_by_others()
    found = run((old, new), lambda found: is_too_crowded(found) or is_settled(found))
    if was_shared or new.subject.device.is_used_by_others():
        found.disturbance = "another process was using the device"
    if is_too_crowded(found):
        _log.info("Threads waited for cores, so both sides are compared again on one thread.")
        single = run((_on_one_thread(old), _on_one_thread(new)), is_settled)
        return replace(found, rounds=single.rounds, clock=single.clock, on_one_thread=True)
    return found
