"""What it costs to open a subject in a new process, as production does, and to run it for the first time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from ..core.clocks import has_fine_cpu_clock
from ..subjects.base import DeviceMemory, Leak, Side
from ..subjects.runners import Output, Program, Runner
from .timing import Clock
from .worker import Worker, start_worker, together

T = TypeVar("T")
_LEAK_SHARE = 1 / 2


class Start(NamedTuple):
    """Its figures are named after their metrics. None is unknown."""

    startup: float
    """The seconds that opening and the first run took."""
    peak_rss_bytes: int | None
    outputs: list[Output]
    device_memory: DeviceMemory | None = None
    leak: Leak | None = None
    """From a short look. One that is above the metric's floor has yet to be confirmed."""

    @property
    def peak_device_bytes(self) -> int | None:
        return self.device_memory.peak_bytes if self.device_memory else None


class Starts(NamedTuple):
    old: Start
    new: Start


def _device_memory(side: Side, runner: Runner, used_before: int | None) -> DeviceMemory | None:
    """By the framework's allocator, or else by how much more of the device is in use than before."""
    if side.subject.device.is_cpu:
        return None
    used = side.subject.device.used_bytes()
    added = DeviceMemory(used - used_before) if used and used_before is not None and used > used_before else None
    return side.subject.device_memory(runner) or added


def _start(side: Side, worker: Worker, clock: Clock, *, needed_only: bool, looks_for_leak: bool = False) -> Start:
    used_before = side.subject.device.used_bytes()
    added_memory = worker.watch_memory(needed_only=needed_only)
    runner = side.subject.open(side.case, worker)
    (first_run,) = runner.run(1, with_copies=True)
    outputs = runner.outputs()  # The second run is the first to take the memory plan's one large block.
    start = Start(clock.read(runner.opening) + clock.read(first_run), added_memory(), outputs)
    start = start._replace(device_memory=_device_memory(side, runner, used_before))
    return start._replace(leak=side.subject.leak(runner, side.steps, 0.0)) if looks_for_leak else start


def _program(side: Side, *, times_imports: bool) -> Program:
    """Packages that a fork server has imported cost a worker nothing, which would hide a new import."""
    program = side.subject.program
    return replace(program, packages=frozenset(), submodules=()) if times_imports else program


def start_alone(side: Side) -> Start:
    """Starts one side in a new process, with the allocator as production has it."""
    with start_worker(side.subject.program) as worker:
        return _start(side, worker, Clock.WALL, needed_only=False)


def _on_both(
    old: Side, new: Side, job: Callable[[Side, Worker], T], new_leads: bool, times_imports: bool = False
) -> list[T]:
    """Does a job for each side in a new process. On an accelerator they take turns, since both may not fit."""

    def alone(side: Side) -> T:
        with start_worker(_program(side, times_imports=times_imports)) as worker:
            return job(side, worker)

    if not (old.subject.device.is_cpu and new.subject.device.is_cpu):
        return [alone(new), alone(old)][::-1] if new_leads else [alone(old), alone(new)]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(_program(side, times_imports=times_imports))) for side in (old, new)
        ]
        jobs = [partial(job, *pair) for pair in zip((old, new), workers, strict=True)]
        return together(jobs, workers, True, last_leads=new_leads)


def compile_both(old: Side, new: Side, *, new_leads: bool) -> list[float]:
    """Each side's compile time with empty caches. It is 0 for one that compiles nothing."""

    def compile_s(side: Side, worker: Worker) -> float:
        return side.subject.compile_s(side.case, worker) if side.policy.compiles else 0.0

    return _on_both(old, new, compile_s, new_leads, times_imports=True)  # A library reads its variables at import.


def leaks_of_both(old: Side, new: Side) -> list[Leak | None]:
    """What each side keeps for each call, once it has had a share of `max_time` in which to fill its caches."""

    def leak(side: Side, worker: Worker) -> Leak | None:
        runner, limit_s = side.subject.open(side.case, worker), _LEAK_SHARE * new.subject.settings.max_time
        return side.subject.leak(runner, side.steps, limit_s, finds_line=side is new)

    return _on_both(old, new, leak, new_leads=False)


def start_both(old: Side, new: Side, *, new_leads: bool, looks_for_leak: bool = False) -> Starts:
    """Starts both sides in new processes whose allocators keep no freed memory, so that they can be compared.

    Opening is mostly one thread's work however many the subject has, so that thread's clock serves on any CPU.
    """
    sides = old, new
    on_cpu = all(side.subject.device.is_cpu for side in sides)
    same_threads = len({side.subject.settings.thread_count for side in sides}) == 1
    clock = Clock.CPU if on_cpu and same_threads and has_fine_cpu_clock() else Clock.WALL
    times_imports = new.subject.settings.tolerance["startup"] is not None

    def start(side: Side, worker: Worker) -> Start:
        return _start(side, worker, clock, needed_only=True, looks_for_leak=looks_for_leak and side is new)

    return Starts(*_on_both(old, new, start, new_leads, times_imports))
