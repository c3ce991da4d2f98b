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
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..core import clocks
from ..core.cores import usable_cores
from ..core.progress import Progress
from ..subjects.base import Side
from ..subjects.call.interface import Call
from ..subjects.runners import Runner, Sample, Visit
from . import timing
from .pacing import Batch, Pacing
from .protocol import TuneAllocator
from .rounds import Status, TimeBudget, now_s, off_the_clock, run_rounds, time_budget
from .timing import SHORTEST_S, Clock, Samples
from .worker import Worker, share_a_core, start_workers, together

_log = logging.getLogger(__name__)

_WARM_PROCESS_WARMUP_S = 50e-3
"""The warm-up of a process that has held the model before. For a slow model, one call is then enough."""
_WARMUP_SHARE = 1 / 40
"""Of `max_time`."""
_ROUNDS_WITH_UNCHARGED_OPENING = 8
"""For a subject that is slow to open, the time that so many rounds take to open is left out of `max_time`."""
_CROWDED_WAIT_SHARE = 0.25
"""A round is crowded if its threads wait for a core for this share of it. It then times the scheduler."""
_CROWDING_FACTOR = 4
"""A crowded round's ratio is divided by this. Identical code has given 5 there, which must stay below 2."""
_HAND_OVER_S, _HAND_OVER_FACTOR = 1e-3, 2
"""A call under 1 ms that hands work to another thread has its ratio halved, as identical code has given 3 there."""
_MAX_THROTTLED_ROUNDS = 8
_RETURN_FREED_WEIGHTS = TuneAllocator(mapped_from_bytes=8 << 20)
"""Weights that were freed after packing can add half a model's size."""
_KEEP_FREED_MEMORY = TuneAllocator(kept_bytes=(2 << 30) - 1, max_mapped_blocks=0)


class Method(NamedTuple):
    """How the rounds depart from the usual ones, in which both sides are open and alternate."""

    in_turn: str = ""
    """If each side runs by itself, one after the other, a clause that says why."""
    on_one_thread: bool = False
    keeps_freed_memory: bool = False
    is_only_test: bool = False


class Round(NamedTuple):
    log_ratio: float
    """The logarithm of the new side's typical time over the old side's."""
    mean_log_ratio: float = 0.0
    is_crowded: bool = False
    noise_allowance: float = 0.0
    """How much of `log_ratio` may be due to other programs. One thread's CPU time has none."""
    tail_log_ratio: float = 0.0
    cpu_log_ratio: float = 0.0
    """These two are for a service, whose `log_ratio` is that of its time per request at the load that it is under."""
    generation: int | None = None
    """Rounds of one generation were forked from the same two processes."""
    page_faults: tuple[float, ...] = (0.0, 0.0)
    """For each call, on the old and on the new side."""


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
    method: Method = Method()  # noqa: RUF009
    opening_s: float = math.inf
    """The least time that a round has taken to open both sides."""
    wants_new_processes: bool = False
    """Set by the stopping rule, if the next round must not be forked from the processes of the last."""
    is_hopeless: bool = False
    """Set by the stopping rule, if no number of rounds that there is time for could give a verdict."""
    is_out_of_budget: bool = False
    """Whether `time_budget` ended the rounds before they gave a verdict."""
    settling: Replay | None = None
    """Further rounds that kept freed memory, if page faults scattered these too much for a verdict."""
    stops_spinning: bool = False
    """See `MeasurementPolicy.stops_spinning`."""
    throttled_rounds: int = 0
    """How many rounds were left out, since the device had lowered its clock."""
    disturbance: str = ""
    """A clause, if the device was in no state for a fair comparison."""

    def independent(self, figure: Callable[[Round], float]) -> list[float]:
        """The figure of each round. The rounds of one generation give only their mean."""
        groups = defaultdict[object, list[float]](list)
        for number, each in enumerate(self.rounds):
            groups[number if each.generation is None else f"generation {each.generation}"].append(figure(each))
        return list(map(statistics.fmean, groups.values()))

    @property
    def log_ratios(self) -> list[float]:
        return self.independent(lambda each: each.log_ratio)

    @property
    def lowest_log_ratios(self) -> list[float]:
        """Each log-ratio without the part that other programs may have caused."""
        return self.independent(lambda each: each.log_ratio - each.noise_allowance)

    @property
    def mean_log_ratios(self) -> list[float]:
        return self.independent(lambda each: each.mean_log_ratio)


Rule = Callable[[Replay, int], Status]
"""A stopping rule that is given all that the rounds have measured."""


class PairSampler(contextlib.ExitStack):
    """Takes rounds of an old and a new side. Closing it ends their workers."""

    def __init__(self, old: Side, new: Side, replay: Replay) -> None:
        super().__init__()
        self.sides, self.replay, self.max_time = (old, new), replay, new.subject.settings.max_time
        self._generation: int | None = None

    def sample(self, number: int) -> Round:
        raise NotImplementedError

    def workers(self, sides: Sequence[Side], stack: contextlib.ExitStack, **options: bool) -> list[Worker]:
        """Their workers. The sessions of a test's call are of a new generation, if the stopping rule asks for one."""
        replay = self.replay
        last = replay.rounds[-1].generation if replay.rounds and replay.wants_new_processes else None
        visit = Visit(
            is_only_test=replay.method.is_only_test,
            after_generation=-1 if last is None else last,
            tunes_allocator=replay.method.keeps_freed_memory,
        )
        workers = start_workers([side.subject.program for side in sides], stack, visit, **options)
        self._generation = max((each.generation for each in workers if each.generation is not None), default=None)
        return workers

    def opening(self, *, is_slow: bool = True) -> contextlib.AbstractContextManager[None]:
        return (
            off_the_clock()
            if is_slow and len(self.replay.log_ratios) < _ROUNDS_WITH_UNCHARGED_OPENING
            else contextlib.nullcontext()
        )

    def run(self, rule: Rule, progress: Progress) -> Replay:
        replay, device = self.replay, self.sides[1].subject.device
        budget, tolerance = time_budget.get() or TimeBudget(None), self.sides[1].subject.settings.tolerance["latency"]

        def add_round(number: int) -> float:
            started = clocks.wall_s()
            progress(f"comparing, round {number + 1}")
            replay.rounds.append(self.sample(number)._replace(generation=self._generation))
            return clocks.wall_s() - started

        def status(rounds_s: Sequence[float], rounds_left: int) -> Status:
            found = rule(replay, rounds_left)
            is_near = statistics.fmean(replay.log_ratios) > math.log1p(tolerance or 0) / 2
            has_room = budget.has_room_for(self, min(rounds_s), is_near_failing=is_near)
            replay.is_out_of_budget = found is Status.OPEN and not has_room
            return Status.SETTLED if replay.is_out_of_budget else found

        was_shared = device.is_used_by_others()
        with self, budget.spending(self):
            run_rounds(add_round, status, self.max_time)
        _log.info("%s: stopping after %d rounds.", self.sides[1].subject.name, len(replay.rounds))
        if was_shared or device.is_used_by_others():
            replay.disturbance = "another process was using the device"
        return replay


def _middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half. Unlike a median, it is steady when the side that leads a pair is always quicker."""
    cut = len(values) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _fastest_s(runs: Sequence[Sample]) -> float:
    return max(min(run.wall_s for run in runs), SHORTEST_S)


def _mean(runs: Sequence[Sample], figure: Callable[[Sample], float]) -> float:
    return sum(figure(run) * run.calls for run in runs) / sum(run.calls for run in runs)


def _hands_over(runs: Sequence[Sample]) -> bool:
    """Whether a short call has at most one other thread at a time work for it, as a call of JAX does."""
    typical = sorted(runs)[len(runs) // 2]
    return timing.has_helpers(typical) and typical.helpers_s < typical.wall_s < _HAND_OVER_S


def ratios_of_long_runs(old: Sequence[Sample], new: Sequence[Sample], clock: Clock) -> tuple[float, float]:
    """The log-ratios of the typical time in their last quarters, where late work shows, and of their means."""
    late = (statistics.median(map(clock.read, runs[3 * len(runs) // 4 :])) for runs in (old, new))
    old_s, new_s, old_mean_s, new_mean_s = (
        max(x, SHORTEST_S) for x in (*late, _mean(old, clock.read), _mean(new, clock.read))
    )
    return math.log(new_s / old_s), math.log(new_mean_s / old_mean_s)


class _OpenSide(NamedTuple):
    runner: Runner
    samples: Samples
    call_s: float

    def batch(self, batch: Batch) -> list[Sample]:
        runs = self.runner.run(batch.calls, batch.dropped)
        self.samples.runs += runs
        return runs


_Pairs = list[tuple[list[Sample], list[Sample]]]
"""The old side's batches, each with the new side's."""


class SerialSampler(PairSampler):
    """Its rounds make one call at a time."""

    def __init__(self, old: Side, new: Side, method: Method = Method()) -> None:  # noqa: B008
        self._policy = policy = old.policy.paired_with(new.policy)
        self._clock, self._steps = timing.clock_for(policy), max(old.steps, new.steps)
        self._long_runs = [run for side in (old, new) if (run := side.lone_run and side.lone_run.long_run)]
        replay = Replay(
            old=Samples.of(old),
            new=Samples.of(new),
            clock=self._clock,
            measures_waiting=policy.runs_python,
            shares_a_process=any(x.policy.runs_python and x.subject.program.in_this_process for x in (old, new)),
            varies=policy.calls_differ,
            method=method,
            stops_spinning=policy.stops_spinning,
        )
        super().__init__(old, new, replay)
        self._shared: list[Worker] = []
        self._core, self._is_throttled = 0, False

    def _start(self, sides: Sequence[Side], stack: contextlib.ExitStack) -> list[Worker]:
        """Huge pages come with other thresholds for malloc, which could hide what a setting or a runtime allocates."""
        old, new = (side.subject for side in self.sides)
        runs_alike = old.settings.execution_settings() == new.settings.execution_settings()
        huge_pages = self._policy.memory.wants_huge_pages and runs_alike and old.program == new.program
        workers = self.workers(sides, stack, separate=self._policy.new_process_per_round, huge_pages=huge_pages)
        for worker in workers:
            if huge_pages and self._policy.memory.has_heavy_weights:
                worker.tune_allocator(_RETURN_FREED_WEIGHTS)
            if self.replay.method.keeps_freed_memory:
                worker.tune_allocator(_KEEP_FREED_MEMORY)
        return workers

    def _open(self, at: int, worker: Worker) -> _OpenSide:
        side, samples, budget_s = self.sides[at], (self.replay.old, self.replay.new)[at], self.max_time * _WARMUP_SHARE
        runner = side.subject.open(side.case, worker, seed=len(self.replay.rounds))
        if self._policy.on_cpu and not self._policy.new_process_per_round and self.replay.rounds:
            budget_s = min(budget_s, _WARM_PROCESS_WARMUP_S)
        call_s = timing.warm_up(side.subject, runner, samples, budget_s)
        return _OpenSide(runner, samples, call_s or runner.run(1)[0].span_s)  # With no warm-up, one call sizes batches.

    def _has_helpers(self) -> bool:
        """Whether other threads or processes do a notable part of the work."""
        in_long_runs = any(timing.has_helpers(run) for long_run in self._long_runs for run in long_run.samples)
        return in_long_runs or self.replay.old.has_helpers or self.replay.new.has_helpers

    def _share_a_core(self, workers: Sequence[Worker], stack: contextlib.ExitStack) -> None:
        """A hand-over takes half the time if both threads happen to share a core. On an idle machine they do not."""
        hands_over = len(self._long_runs) == 2 and all(_hands_over(run.samples) for run in self._long_runs)
        if self._clock is Clock.CPU and (hands_over or not self._has_helpers()):
            share_a_core(workers, self._core, stack, is_reserved=hands_over)

    def _pacing(self, call_s: tuple[float, ...], opening_s: float, number: int) -> Pacing:
        varies = tuple(side.policy.calls_differ for side in self.sides)
        return Pacing(
            self._policy, call_s, varies, opening_s, self.max_time, self._steps, number, bool(self._long_runs)
        )

    def _side_by_side(self, number: int) -> tuple[_Pairs, bool]:
        """Also returns whether the round was crowded."""
        with contextlib.ExitStack() as stack:
            with self.opening(is_slow=self._policy.is_slow_to_open):
                started, is_kept = now_s(), not self._policy.new_process_per_round
                workers = self._shared or self._start(self.sides, self if is_kept else stack)
                self._shared = workers if is_kept else []
                jobs = [partial(self._open, at, worker) for at, worker in enumerate(workers)]
                old, new = together(jobs, workers, self._policy.on_cpu, last_leads=number % 2 == 1)
                self._share_a_core(workers, stack)
                self.replay.opening_s = min(self.replay.opening_s, now_s() - started)
                pace = self._pacing((old.call_s, new.call_s), now_s() - started, number)
            old_leads = number % 4 in (0, 3)  # Each order of batches meets each order of opening.
            for side in (old, new)[:: -1 if old_leads else 1] if pace.drops_a_pair else ():
                side.runner.run(1)  # In every pair, the leader has just run.
            started, waited_s, pairs = now_s(), self._waited_s(workers), _Pairs()
            while not pace.has_enough(len(pairs), now_s() - started):
                if old_leads:
                    old_runs, new_runs = old.batch(pace.batch(0)), new.batch(pace.batch(1))
                else:
                    new_runs, old_runs = new.batch(pace.batch(1)), old.batch(pace.batch(0))
                pairs.append((old_runs, new_runs))
                old_leads = not old_leads
            is_crowded = self._waited_s(workers) - waited_s > _CROWDED_WAIT_SHARE * (now_s() - started)
            self._is_throttled = self.sides[1].subject.device.is_throttled()
            timing.time_transfers(self.sides[1].subject, new.runner, new.samples)
            for each in (old, new) if is_kept else ():
                each.runner.close()
        return pairs, is_crowded

    def _by_itself(self, at: int) -> list[Sample]:
        """One side's part of a round in turn. A call's is as long as the longer of the two lone runs."""
        side, calls = self.sides[at], max((sum(x.calls for x in run.samples) for run in self._long_runs), default=None)
        with contextlib.ExitStack() as stack:
            with self.opening():
                (worker,) = self._start([side], stack)
                opened = self._open(at, worker)
            self._share_a_core([worker], stack)
            if isinstance(side.subject, Call):
                opened.samples.runs += (runs := list(side.subject.long_run(opened.runner, side.steps, calls).samples))
            else:
                runs = opened.batch(Batch(side.steps * timing.calls_in(_WARM_PROCESS_WARMUP_S, opened.call_s), 0))
            self._is_throttled |= side.subject.device.is_throttled()
        return runs

    def _batches(self, number: int) -> tuple[_Pairs, bool]:
        self._core, self._is_throttled = random.SystemRandom().choice(usable_cores()), False
        if not self.replay.method.in_turn:
            return self._side_by_side(number)
        runs = {at: self._by_itself(at) for at in ((1, 0) if number % 2 else (0, 1))}
        return [(runs[0], runs[1])], False

    def sample(self, number: int) -> Round:
        """A round in which the device was throttled is taken again."""
        replay, (pairs, is_crowded) = self.replay, self._batches(number)
        while self._is_throttled and not replay.disturbance:
            replay.throttled_rounds += 1
            if replay.throttled_rounds >= _MAX_THROTTLED_ROUNDS:
                replay.disturbance = "the device kept lowering its clock, as it does when it is too hot"
            pairs, is_crowded = self._batches(number)
        all_old, all_new = ([run for runs in side for run in runs] for side in zip(*pairs, strict=True))
        typical, mean = ratios_of_long_runs(all_old, all_new, self._clock)
        if self._steps > 1:  # Steps differ in cost.
            typical = mean
        elif not replay.method.in_turn:
            typical = _middle_mean([math.log(self._typical_s(new) / self._typical_s(old)) for old, new in pairs])
        noise_allowance = math.log(_CROWDING_FACTOR) if is_crowded else 0.0
        if self._clock is Clock.WALL:  # Waiting only adds time, so each side's fastest call is its least disturbed.
            noise_allowance += max(typical - math.log(_fastest_s(all_new) / _fastest_s(all_old)), 0.0)
        elif self._has_helpers() and min(map(self._typical_s, (all_old, all_new))) < _HAND_OVER_S:
            noise_allowance += math.log(_HAND_OVER_FACTOR)
        faults = tuple(_mean(runs, lambda run: run.page_faults) for runs in (all_old, all_new))
        _log.debug(
            "%s, round %d: old %.4g s, new %.4g s, ratio %.4f, mean ratio %.4f; %d pairs on the %s clock%s; "
            "%.0f and %.0f page faults a call",
            self.sides[1].subject.name, number + 1, self._typical_s(all_old), self._typical_s(all_new),
            math.exp(typical), math.exp(mean), len(pairs), self._clock.name, ", crowded" * is_crowded, *faults,
        )  # fmt: skip
        return Round(typical, mean, is_crowded, noise_allowance, page_faults=faults)

    def _typical_s(self, runs: Sequence[Sample]) -> float:
        return max(statistics.median(map(self._clock.read, runs)), SHORTEST_S)

    def _waited_s(self, workers: Sequence[Worker]) -> float:
        return sum(worker.waited_s() for worker in set(workers)) if self._clock is Clock.WALL else 0.0
