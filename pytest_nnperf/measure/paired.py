"""Timing two subjects in turn, so that whatever disturbs one disturbs the other as much.

A process keeps the luck of where its pages lie for as long as it lives, and a session that of its buffers. Rounds that
shared either would agree on the wrong value. So each round opens both sides anew and, where pages matter, in new
processes.
"""

from __future__ import annotations

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from ..core.cores import usable_cores
from ..core.progress import Progress
from ..core.results import Result
from ..subjects.base import Runner, Sample, Side
from . import timing
from .timing import SHORTEST_S, Clock, Samples, calls_in
from .worker import Worker, start_workers

T = TypeVar("T")

_FITS_CORE_CACHE_BYTES = 1 << 20
_LARGE_BYTES = 16 << 20
# Operations per byte. From the second, reading memory is a small part of the time, wherever the pages lie.
_MEMORY_BOUND_BELOW, _COMPUTE_BOUND_FROM = 4, 24


class _Pace(NamedTuple):
    """How one side is visited."""

    timed_s: float
    most_timed: int
    refill_s: float
    most_dropped: int
    slow_call_s: float
    """A call this long refills the caches by itself, or outgrows them, and needs no dropped call before it."""


_PACE = _Pace(timed_s=1e-3, most_timed=100, refill_s=2e-3, most_dropped=4, slow_call_s=10e-3)
_MEMORY_BOUND_PACE = _Pace(timed_s=3e-3, most_timed=8, refill_s=6e-3, most_dropped=12, slow_call_s=5e-3)
"""The shared cache keeps the other side's weights until ours have been read many times."""

_ALIKE = 4
_WARM_PROCESS_WARMUP_S = 50e-3
"""A process that has held the model before has its memory already, so one slow call is warm-up enough."""
_QUICK_PAIRS, _QUICK_PAIR_S = 4, 20e-3
_MAX_PAIRS = 8
_MEMORY_BOUND_PAIRS = 32
"""Other programs' use of the shared cache changes from moment to moment, and only many visits cancel it."""
_VARYING_CALLS, _VARYING_VISIT_CALLS = 64, 5
"""In a round and in a visit, of a side whose calls differ in their work: enough to meet one call in twenty."""

# Shares of `max_time`.
_WARMUP_SHARE = 1 / 40
_MEMORY_BOUND_ROUND_SHARE = 1 / 60
_ROUND_SHARE = 1 / 20
_VARYING_ROUND_SHARE = 1 / 10
_SINGLE_USE_ROUND_SHARE = 1 / 40
_SLOW_OPENING_SHARE = 1 / 10
_ROUND_MARGIN = 1.1
_ROUNDS_OPENED_FREE = 8
"""A test may take long to build its call. That must not cost it the rounds that a failure needs."""

_CROWDED_WAIT_SHARE = 0.25
"""Threads that wait for a core for this share of a round are timing the scheduler."""
_CROWDED_ROUNDS = 2


class Round(NamedTuple):
    log_ratio: float
    """Of the new side's typical time to the old side's."""
    mean_log_ratio: float = 0.0
    is_crowded: bool = False


@dataclass
class Replay:
    """What the rounds measured."""

    old: Samples
    new: Samples
    clock: Clock = Clock.CPU
    is_of_calls: bool = False
    shares_a_process: bool = False
    """Whether a call ran in this process, as it must if no test can make it again elsewhere."""
    rounds: list[Round] = field(default_factory=list)
    varies: bool = False
    """Whether the calls of either side differ in their work."""
    on_one_thread: bool = False
    """Whether the machine was too busy for the threads asked for, so that the rounds used one."""

    @property
    def log_ratios(self) -> list[float]:
        return [each.log_ratio for each in self.rounds]

    @property
    def mean_log_ratios(self) -> list[float]:
        return [each.mean_log_ratio for each in self.rounds]


def together(
    jobs: Sequence[Callable[[], T]], workers: Sequence[Worker], on_cpu: bool, *, last_leads: bool = False
) -> list[T]:
    """Does one job for each worker, at the same time if each has a process and a core.

    That is quicker, and the processes then draw on the same free pages. Whichever leads can still get better ones.
    """
    order = sorted(range(len(jobs)), reverse=last_leads)
    if on_cpu and len(set(workers)) == len(jobs) <= len(usable_cores()) and all(each.is_apart for each in workers):
        threads = ThreadPoolExecutor(len(jobs), "nnperf-opening")
        try:
            futures = {index: threads.submit(jobs[index]) for index in order}
            results = {index: future.result() for index, future in futures.items()}
        finally:
            threads.shutdown(wait=False)  # A job that is still running ends with its worker.
    else:
        results = {index: jobs[index]() for index in order}
    return [results[index] for index in range(len(jobs))]


def _operations_per_byte(counts: Result) -> float:
    return (counts.macs + counts.elementwise_flops) / max(counts.memory_bytes, 1)


def _is_memory_bound(counts: Result) -> bool:
    return counts.memory_bytes > _FITS_CORE_CACHE_BYTES and _operations_per_byte(counts) < _MEMORY_BOUND_BELOW


def _feels_its_pages(counts: Result) -> bool:
    is_large = counts.memory_bytes > _LARGE_BYTES
    return _is_memory_bound(counts) or (is_large and _operations_per_byte(counts) < _COMPUTE_BOUND_FROM)


def _varies(side: Side) -> bool:
    return side.subject.calls_differ(side.counts)


def _middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half. Unlike a median, it is steady when the side that leads a pair is always quicker."""
    cut = len(values) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


class _Open(NamedTuple):
    runner: Runner
    samples: Samples
    call_s: float
    fewest_calls: int
    """In a visit."""


class _Rounds(contextlib.ExitStack):
    """A source of rounds for an old and a new side."""

    def __init__(self, old: Side, new: Side) -> None:
        super().__init__()
        self._sides, self._max_time = (old, new), new.subject.settings.max_time
        self._clock = timing.clock_for(old.subject, new.subject)
        is_of_calls = any(side.subject.is_call for side in self._sides)
        self.replay = Replay(Samples.of(old.subject), Samples.of(new.subject), self._clock, is_of_calls)
        self.replay.shares_a_process = any(
            each.is_call and each.program.in_this_process for each in (old.subject, new.subject)
        )
        self._on_cpu = old.subject.device.is_cpu and new.subject.device.is_cpu
        self._apart = self._on_cpu and any(_feels_its_pages(side.counts) for side in self._sides)
        self._huge_pages = self._apart or (self._on_cpu and new.counts.memory_bytes > _LARGE_BYTES)
        self.is_single_use = any(side.subject.program.is_single_use for side in self._sides)
        if self.is_single_use:
            self._apart, self._huge_pages = True, False
        self._memory_bound = self._on_cpu and any(_is_memory_bound(side.counts) for side in self._sides)
        self.replay.varies = _varies(old) or _varies(new)
        self._random = random.Random()
        self._processes = self.enter_context(contextlib.ExitStack())
        self._workers: list[Worker] = []
        self._open: list[_Open] = []
        self.opening_s = 0.0

    def _start_workers(self) -> None:
        self._processes.close()
        programs = [side.subject.program for side in self._sides]
        self._workers = start_workers(programs, self._processes, apart=self._apart, huge_pages=self._huge_pages)

    def _open_side(self, side: Side, worker: Worker, samples: Samples, seed: int) -> _Open:
        runner = side.subject.open(side.case, worker, seed=seed)
        budget_s = self._max_time * _WARMUP_SHARE
        if self._on_cpu and not self._apart and self._open:
            budget_s = min(budget_s, _WARM_PROCESS_WARMUP_S)
        call_s = timing.warm_up(side.subject, runner, samples, budget_s)
        call_s = call_s or runner.run(1)[0].wall_s  # With no warm-up, one call sizes the visits.
        is_quick = _VARYING_VISIT_CALLS * call_s < self._max_time * _WARMUP_SHARE
        return _Open(runner, samples, call_s, _VARYING_VISIT_CALLS if _varies(side) and is_quick else 1)

    def _open_sides(self) -> None:
        started = time.perf_counter()
        if len(set(self._workers)) == 1:
            for each in self._open:
                each.runner.close()
        else:
            self._start_workers()
        sides = zip(self._sides, self._workers, (self.replay.old, self.replay.new), strict=True)
        jobs = [partial(self._open_side, *side, seed=len(self.replay.rounds)) for side in sides]
        self._open = together(jobs, self._workers, self._on_cpu, last_leads=len(self.replay.rounds) % 2 == 1)
        has_helpers = self.replay.old.has_helpers or self.replay.new.has_helpers
        if self._clock is Clock.CPU and not has_helpers:  # Cores differ in their neighbours, so both sides get one.
            core = self._random.choice(usable_cores())
            for worker in self._workers:
                worker.confine(core)
        self.opening_s = time.perf_counter() - started

    def _visit(self, side: _Open) -> list[Sample]:
        """A few timed calls, after some that bring back what the other side pushed out of the caches."""
        pace = _MEMORY_BOUND_PACE if self._memory_bound else _PACE
        quickest_s, slowest_s = sorted(each.call_s for each in self._open)
        # Each further call finds the caches warmer, so sides that are at all alike must get the same number.
        call_s = quickest_s if slowest_s < _ALIKE * quickest_s else side.call_s
        dropped = 0 if slowest_s > pace.slow_call_s else min(calls_in(pace.refill_s, call_s), pace.most_dropped)
        calls = max(min(calls_in(pace.timed_s, call_s), pace.most_timed), side.fewest_calls)
        runs = side.runner.run(calls, dropped)
        side.samples.runs += runs
        return runs

    def _has_enough_pairs(self, pairs: int, calls: int, spent_s: float) -> bool:
        """A round that was slow to open is worth more visits. They come in twos, so that each side leads once."""
        pair_s = sum(each.call_s for each in self._open)
        if pair_s > self._max_time * _ROUND_SHARE:
            return pairs >= 1
        varying_share = _SINGLE_USE_ROUND_SHARE if self.is_single_use else _VARYING_ROUND_SHARE
        if self.replay.varies and calls < _VARYING_CALLS and spent_s < self._max_time * varying_share:
            return False
        fewest = _QUICK_PAIRS if pair_s < _QUICK_PAIR_S else 2
        if pairs % 2 or pairs < fewest:
            return False
        if self._memory_bound:
            worth_s = min(2 * self.opening_s, self._max_time * _MEMORY_BOUND_ROUND_SHARE)
            return pairs >= _MEMORY_BOUND_PAIRS or spent_s >= worth_s
        return pairs >= _MAX_PAIRS or 2 * spent_s >= self.opening_s

    def _keeps_runners(self) -> bool:
        """On an accelerator, a session that is slow to open serves every round."""
        return not self._on_cpu and self.opening_s > self._max_time * _SLOW_OPENING_SHARE

    def add_round(self) -> float:
        """Returns how long the next is likely to take."""
        if not self._keeps_runners():
            self._open_sides()
        old, new = self._open
        started, waited_s = time.perf_counter(), self._waited_s()
        ratios: list[float] = []
        old_leads = len(self.replay.rounds) % 4 in (0, 3)  # Each order of visits meets each order of opening.
        all_old: list[Sample] = []
        all_new: list[Sample] = []
        while not self._has_enough_pairs(
            len(ratios), self._varying_calls(all_old, all_new), time.perf_counter() - started
        ):
            if old_leads:
                old_runs, new_runs = self._visit(old), self._visit(new)
            else:
                new_runs, old_runs = self._visit(new), self._visit(old)
            ratios.append(math.log(self._typical_s(new_runs) / self._typical_s(old_runs)))
            all_old += old_runs
            all_new += new_runs
            old_leads = not old_leads
        mean_ratio = self._mean_s(all_new) / self._mean_s(all_old)
        visits_s = time.perf_counter() - started
        is_crowded = self._waited_s() - waited_s > _CROWDED_WAIT_SHARE * visits_s
        self.replay.rounds.append(Round(_middle_mean(ratios), math.log(mean_ratio), is_crowded))
        timing.time_transfers(self._sides[1].subject, new.runner, new.samples)
        return visits_s if self._keeps_runners() else visits_s + self.opening_s

    def _varying_calls(self, *runs: Sequence[Sample]) -> int:
        return min((len(each) for each, side in zip(runs, self._sides, strict=True) if _varies(side)), default=0)

    def _typical_s(self, runs: Sequence[Sample]) -> float:
        return max(statistics.median(map(self._clock.read, runs)), SHORTEST_S)

    def _mean_s(self, runs: Sequence[Sample]) -> float:
        return max(statistics.fmean(map(self._clock.read, runs)), SHORTEST_S)

    def _waited_s(self) -> float:
        return sum(worker.waited_s() for worker in set(self._workers)) if self._clock is Clock.WALL else 0.0


def _on_one_thread(side: Side) -> Side:
    return side.with_settings(replace(side.subject.settings, threads=1))


def _can_use_one_thread(old: Side, new: Side) -> bool:
    """Only if it takes nothing out of the comparison but the number of cores, and gives a clock that ignores others."""
    threads = {side.subject.settings.thread_count for side in (old, new)}
    single = (_on_one_thread(side).subject for side in (old, new))
    return len(threads) == 1 and threads != {1} and timing.clock_for(*single) is Clock.CPU


def replay(old: Side, new: Side, is_settled: Callable[[Replay], bool], progress: Progress) -> Replay:
    """Adds rounds until they settle the question, or another would not fit in `max_time`. One always runs."""
    deadline = time.perf_counter() + new.subject.settings.max_time

    def is_too_crowded(found: Replay) -> bool:
        return sum(each.is_crowded for each in found.rounds) >= _CROWDED_ROUNDS and _can_use_one_thread(old, new)

    def run(sides: tuple[Side, Side], is_done: Callable[[Replay], bool]) -> Replay:
        nonlocal deadline
        with _Rounds(*sides) as source:
            while True:
                progress(f"comparing, round {len(source.replay.rounds) + 1}")
                next_s = source.add_round()
                if source.is_single_use and len(source.replay.rounds) <= _ROUNDS_OPENED_FREE:
                    deadline += source.opening_s
                if is_done(source.replay) or time.perf_counter() + _ROUND_MARGIN * next_s > deadline:
                    return source.replay

    found = run((old, new), lambda found: is_too_crowded(found) or is_settled(found))
    if is_too_crowded(found) and time.perf_counter() < deadline:
        single = run((_on_one_thread(old), _on_one_thread(new)), is_settled)
        return replace(found, rounds=single.rounds, clock=single.clock, on_one_thread=True)
    return found
