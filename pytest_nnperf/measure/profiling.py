"""Time per op. It explains a verdict and never makes one, because a profiler slows each op."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..core.cores import usable_cores
from ..core.progress import Progress, quiet
from ..core.results import Op, Result
from ..core.timings import quantile
from ..subjects.base import Side
from ..subjects.runners import PROFILER_WARMUP_RUNS, Runner, Sample
from .rounds import StoppingRule, now_s, run_rounds, until
from .timing import NOTABLE_SHARE, Clock, Samples, calls_in, clock_for, has_helpers, time_transfers
from .worker import Worker, share_a_core, start_worker, start_workers, together


class _Effort(NamedTuple):
    fewest_runs: int
    most_runs: int
    target_s: float
    most_events: int
    """Writing and parsing an event costs about 20 microseconds."""


_ALONE = _Effort(fewest_runs=3, most_runs=20, target_s=0.05, most_events=6000)
_BRIEF = _Effort(fewest_runs=1, most_runs=1, target_s=0.0, most_events=6000)
_COMPARED = _Effort(fewest_runs=4, most_runs=40, target_s=0.3, most_events=24_000)
_COMPARED_IN_TWO_WORKERS = _Effort(fewest_runs=8, most_runs=40, target_s=0.2, most_events=24_000)
_OF_A_LARGE_CHANGE = _Effort(fewest_runs=3, most_runs=40, target_s=0.02, most_events=24_000)
_SINGLE_SESSION = _Effort(fewest_runs=1, most_runs=10, target_s=0.05, most_events=6000)
_MAX_ASKED_RUNS = 100
_MAX_EVENTS = 300_000
_TIME_SHARE = 1 / 5
"""The share of `max_time` that profiling may take."""
_TIME_SLICE_S = 4e-3
"""A scheduler's time slice. On a busy machine, a longer op waits for a core in nearly every run."""
_TRIES, _LONGEST_SHARE = 3, 1.15
_TOO_LONG = "The machine was busy, and the ops' times add up to more than a run takes. Their order may be wrong."


class _Trace(NamedTuple):
    path: Path
    runs: list[Sample]


def _most_runs(sides: Sequence[Side], effort: _Effort) -> int:
    events = max(1, *(sum(op.calls for op in side.counts.ops if op.op_type != "Constant") for side in sides))
    asked = sides[0].subject.settings.runs
    affordable = max(min(effort.most_runs, effort.most_events // events), 2 * effort.fewest_runs)
    wanted = min(asked, _MAX_ASKED_RUNS) if asked else affordable
    return max(min(wanted, _MAX_EVENTS // events - PROFILER_WARMUP_RUNS), 1)


def profile(
    sides: Sequence[Side], progress: Progress, *, in_turn: bool = False, is_large_change: bool = False
) -> list[Result]:
    """Each side's counts, with times on its ops. Sides that are open together alternate, so noise hits them alike.

    A large change stands out from the noise of a few runs.
    """
    if len(sides) == 1 and sides[0].trace:
        return [_with_op_times(sides[0], _Trace(sides[0].trace, []))]
    groups = [[side] for side in sides] if in_turn else [sides]
    return [result for group in groups for result in _profile_together(group, progress, is_large_change)]


def brief_trace(side: Side, worker: Worker) -> Path:
    """A profile that costs little, for a side that may need no explanation."""
    runner = side.subject.open(side.case, worker, profiling=True)
    return _traces([side], [runner], _BRIEF, quiet, done=PROFILER_WARMUP_RUNS * side.subject.device.is_cpu)[0].path


def _profile_together(sides: Sequence[Side], progress: Progress, is_large_change: bool) -> list[Result]:
    """On a busy machine the ops can add up to more than their run. They are then profiled again."""
    rule: StoppingRule[list[Result]] = until(lambda tries: not any(_TOO_LONG in x.notes for x in tries[-1]), _TRIES)
    limit_s = sides[0].subject.settings.max_time * _TIME_SHARE
    return run_rounds(lambda _: _profile_once(sides, progress, is_large_change), rule, limit_s)[-1]


def _profile_once(sides: Sequence[Side], progress: Progress, is_large_change: bool) -> list[Result]:
    with contextlib.ExitStack() as stack:
        workers = start_workers([side.subject.program for side in sides], stack)
        jobs = [
            partial(side.subject.open, side.case, worker, profiling=True)
            for side, worker in zip(sides, workers, strict=True)
        ]
        runners = together(jobs, workers, sides[0].subject.device.is_cpu)
        policies = [side.policy for side in sides]
        if sides[1:] and all(policy.runs_python for policy in policies) and clock_for(*policies) is Clock.CPU:
            firsts = [runner.run(1)[0] for runner in runners]
            if not any(map(has_helpers, firsts)):
                share_a_core(workers, random.choice(usable_cores()), stack)
        effort = _ALONE if len(sides) == 1 else _COMPARED if len(set(workers)) == 1 else _COMPARED_IN_TWO_WORKERS
        traces = _traces(sides, runners, _OF_A_LARGE_CHANGE if is_large_change else effort, progress)
    return list(map(_with_op_times, sides, traces))


def _with_op_times(side: Side, trace: _Trace) -> Result:
    """The counts with op times. A profiler that has only wall time has its waits for a core taken off."""
    result, policy = side.subject.with_op_times(side.counts, trace.path), side.policy
    is_on_cpu_time = trace.runs and not policy.runs_python and clock_for(policy) is Clock.CPU
    if not is_on_cpu_time:
        return result
    result, run_s = _without_waiting(result, trace.runs), quantile((run.cpu_s for run in trace.runs), 0.25)
    is_too_long = sum(op.time_s or 0.0 for op in result.rows) > _LONGEST_SHARE * run_s + _TIME_SLICE_S
    return replace(result, notes=(*result.notes, _TOO_LONG)) if is_too_long else result


def _without_waiting(result: Result, runs: Sequence[Sample]) -> Result:
    """Takes what the ops took beyond a run's CPU time off the long ones, in proportion."""
    times = [op.time_s or 0.0 for op in result.rows]
    long_s = sum(each for each in times if each > _TIME_SLICE_S)
    waited_s = min(
        sum(times) - quantile((run.cpu_s for run in runs), 0.25), max(run.wall_s - run.cpu_s for run in runs)
    )
    if not (result.profile and NOTABLE_SHARE * long_s < waited_s < long_s):
        return result

    def shortened(op: Op) -> Op:
        if (op.time_s or 0.0) <= _TIME_SLICE_S:
            return op
        own_s = (op.time_s or 0.0) * (1 - waited_s / long_s)
        return replace(op, time_s=own_s, cpu_time_s=own_s)

    profiled = replace(result.profile, glue=tuple(map(shortened, result.profile.glue)))
    return replace(result, ops=tuple(map(shortened, result.ops)), profile=profiled)


def profile_and_time(side: Side, progress: Progress) -> Result:
    """The counts with op times and `timing`, from one runner that is timed once its profiler has stopped.

    It saves opening a large model twice, but its start-up is a profiled runner's, and its memory says nothing.
    """
    subject, samples = side.subject, Samples.of(side)
    with start_worker(subject.program) as worker:
        runner = subject.open(side.case, worker, profiling=True)
        samples.runtime, samples.openings = runner.runtime, [runner.opening]
        samples.first_runs = runner.run(1, with_copies=True)
        (trace,) = _traces([side], [runner], _SINGLE_SESSION, progress, done=1)
        samples.warmup_runs = PROFILER_WARMUP_RUNS
        samples.runs = runner.run(1)
        wanted = min(calls_in(_SINGLE_SESSION.target_s, samples.runs[0].wall_s), _SINGLE_SESSION.most_runs)
        samples.runs += runner.run(max(wanted - 1, 1))
        time_transfers(subject, runner, samples)
    return _with_op_times(side._replace(counts=replace(side.counts, timing=samples.timing())), trace)


def _traces(
    sides: Sequence[Side], runners: Sequence[Runner], effort: _Effort, progress: Progress, done: int = 0
) -> list[_Trace]:
    """Runs the profiling runners in turn, and ends their profiles. `done` is how many runs they have had."""
    settings, started = sides[0].subject.settings, now_s()
    warm: dict[int, list[Sample]] = {id(runner): [] for runner in runners}
    for runs in range(done + 1, _most_runs(sides, effort) + PROFILER_WARMUP_RUNS + 1):
        progress(f"profiling, run {runs}")
        for runner in runners if runs % 2 else reversed(runners):
            samples = runner.run(1, with_copies=True)
            warm[id(runner)] += samples if runs > PROFILER_WARMUP_RUNS else []
        if runs == 1:  # It may have compiled kernels, so it says nothing of the others, and never stands for them.
            started = now_s()
            continue
        spent_s = now_s() - started
        enough = runs >= effort.fewest_runs + PROFILER_WARMUP_RUNS and spent_s > effort.target_s
        out_of_time = spent_s + spent_s / (runs - 1) > settings.max_time * _TIME_SHARE
        if not settings.runs and (enough or out_of_time):
            break
    return [_Trace(runner.profile(), warm[id(runner)]) for runner in runners]


def best_of(profiles: Sequence[Result]) -> Result:
    """Merges one side's profiles: each row as it was at its quickest, with how much slower it was at its slowest."""
    first = profiles[0]
    glues = [{op.name: op for op in each.profile.glue} for each in profiles if each.profile]
    if not first.profile or len(glues) < len(profiles):
        return first

    def best(tries: Sequence[Op]) -> Op:
        times = [op.time_s or 0.0 for op in tries]
        return replace(tries[times.index(min(times))], time_spread_s=max(times) - min(times))

    ops = tuple(map(best, zip(*(each.ops for each in profiles), strict=True)))
    glue = tuple(best([each[op.name] for each in glues if op.name in each]) for op in first.profile.glue)
    return replace(first, ops=ops, profile=replace(first.profile, glue=glue))
