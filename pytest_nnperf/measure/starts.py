"""What it costs to open a subject in a new process, as production does, and to run it for the first time."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..core.clock_ticks import has_fine_cpu_clock
from ..subjects.base import Output, Program, Side
from .timing import Clock
from .worker import Worker, start_worker, together


class Start(NamedTuple):
    """The first two are named after their metrics."""

    startup: float
    """The seconds that opening and the first run took."""
    peak_rss_bytes: int | None
    outputs: list[Output]


class Starts(NamedTuple):
    old: Start
    new: Start


def _start(side: Side, worker: Worker, clock: Clock, *, needed_only: bool) -> Start:
    added_memory = worker.watch_memory(needed_only=needed_only)
    runner = side.subject.open(side.case, worker)
    (first_run,) = runner.run(1, with_copies=True)
    outputs = runner.outputs()  # The second run is the first to take the memory plan's one large block.
    return Start(clock.read(runner.opening) + clock.read(first_run), added_memory(), outputs)


def _program(side: Side, *, times_imports: bool) -> Program:
    """Packages that a fork server has imported cost a worker nothing, which would hide a new import."""
    program = side.subject.program
    return replace(program, packages=frozenset(), submodules=()) if times_imports else program


def start_alone(side: Side) -> Start:
    """Starts one side in a new process, with the allocator as production has it."""
    with start_worker(side.subject.program) as worker:
        return _start(side, worker, Clock.WALL, needed_only=False)


def start_both(old: Side, new: Side, *, new_leads: bool) -> Starts:
    """Starts both sides in new processes whose allocators keep no freed memory, so that they can be compared.

    Opening is mostly one thread's work however many the subject has, so that thread's clock serves on any CPU.
    """
    sides = old, new
    on_cpu = all(side.subject.device.is_cpu for side in sides)
    same_threads = len({side.subject.settings.thread_count for side in sides}) == 1
    clock = Clock.CPU if on_cpu and same_threads and has_fine_cpu_clock() else Clock.WALL
    times_imports = new.subject.settings.tolerance["startup"] is not None
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker(_program(side, times_imports=times_imports))) for side in sides]
        jobs = [partial(_start, *pair, clock, needed_only=True) for pair in zip(sides, workers, strict=True)]
        return Starts(*together(jobs, workers, on_cpu, last_leads=new_leads))
