"""Opening a subject by itself, as production does, and what that shows: start-up, memory, leaks and compile time."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..core import scratch
from ..core.clocks import has_fine_cpu_clock
from ..core.scratch import explaining_a_full_disk
from ..core.settings import Settings
from ..subjects.base import DeviceMemory, Leak, Side, Start, SubjectGroup
from ..subjects.call.interface import Call, HostedCall
from ..subjects.loading.loaders import load
from ..subjects.runners import Runner, Visit
from ..subjects.subject_arguments import Loader, SubjectArguments
from ..subjects.usage import Usage
from .protocol import CountSubject
from .session import SideSession
from .timing import Clock
from .worker import Worker, start_worker, start_workers, together

T = TypeVar("T")
_LEAK_SHARE = 1 / 2


@contextlib.contextmanager
def open_group(given: SubjectArguments, settings: Settings, root: Path) -> Iterator[SubjectGroup]:
    with explaining_a_full_disk(), Loader(settings, root, start_worker) as loader:
        yield load(given, loader)


class Starts(NamedTuple):
    old: Start
    new: Start
    clock: Clock = Clock.WALL

    def figures(self, metric: str) -> tuple[float | None, ...]:
        """The old and the new side's. None is unknown."""
        if metric == "startup":
            return tuple(
                self.clock.read(each.opening) + self.clock.read(each.first_run) for each in (self.old, self.new)
            )
        return getattr(self.old, metric), getattr(self.new, metric)


def _device_memory(side: Side, runner: Runner, used_before: int | None) -> DeviceMemory | None:
    """By the framework's allocator, or else by how much more of the device is in use than before."""
    if side.subject.device.is_cpu:
        return None
    used = side.subject.device.used_bytes()
    added = DeviceMemory(used - used_before) if used and used_before is not None and used > used_before else None
    return (side.subject.device_memory(runner) if isinstance(side.subject, Call) else None) or added


def _leak(side: Side, runner: Runner, limit_s: float, *, finds_line: bool = False) -> Leak | None:
    subject = side.subject
    return subject.leak(runner, side.steps, limit_s, finds_line=finds_line) if isinstance(subject, Call) else None


def start_in(side: Side, worker: Worker, *, needed_only: bool = False, calls: int | None = None) -> Start:
    """Opens and runs a side. `calls` fixes the length of a call's long run, on which its memory may depend."""
    subject, used_before = side.subject, side.subject.device.used_bytes()
    added_memory = worker.watch_memory(needed_only=needed_only)
    runner = subject.open(side.case, worker)
    (first_run,) = runner.run(1, with_copies=True)
    outputs = runner.outputs()  # The second run is the first to take the memory plan's one large block.
    long_run = subject.long_run(runner, side.steps, calls) if isinstance(subject, Call) else None
    memory = added_memory(), outputs, _device_memory(side, runner, used_before)
    leak = long_run and (_leak(side, runner, 0.0) if long_run.keeps_memory else Leak(0, long_run.calls))
    return Start(runner.runtime, runner.opening, first_run, *memory, long_run, leak, worker.usage())


def with_lone_run(side: Side) -> Side:
    """The side with its lone run, if it is a test's call. It is counted first, as the other side was in its own."""
    if side.lone_run or not (origin := side.subject.program.origin):
        return side
    with start_worker(side.subject.program, Visit(watches=True)) as session, scratch.folder() as folder:
        assert isinstance(session, SideSession)
        session.count(CountSubject(str(folder), origin.is_reference), origin.label)
        return side._replace(lone_run=start_in(side, session))


def start_alone(side: Side) -> Start:
    """Starts one side in a process that has run nothing else, with the allocator as production has it."""
    with start_worker(side.subject.program, Visit(watches=True, is_only_test=True)) as worker:
        return start_in(side, worker)


def interference(old: Side, new: Side) -> str:
    """A clause, if the lone runs show that the two sides must not run at the same time."""
    origins = [origin for side in (old, new) if (origin := side.subject.program.origin)]
    for side, origin in zip((old, new), origins, strict=True) if origins[1:] else ():
        usage, launch = (side.lone_run and side.lone_run.usage) or Usage(), origin.spec.launch
        if usage.has_connection:
            return "the test talks to another process, such as a database"
        own = [launch.scratch, "/dev/", *([] if origin.spec.tree else [tempfile.gettempdir()])]
        for path in sorted(usage.written):
            is_in_tree = not origin.spec.tree and path.startswith(launch.top + os.sep)
            if origins[0].spec.tree == origins[1].spec.tree if is_in_tree else not path.startswith(tuple(own)):
                return f"the test writes to {os.path.basename(path)}, which both sides would share"
    return ""


def _on_both(old: Side, new: Side, job: Callable[[Side, Worker], T], visit: Visit, *, new_leads: bool) -> list[T]:
    """Does a job for each side in a new process. They take turns if they may interfere, or not fit on the device."""
    sides = old, new

    def at_once(*chosen: Side) -> list[T]:
        with contextlib.ExitStack() as stack:
            workers = start_workers([side.subject.program for side in chosen], stack, visit, separate=True)
            jobs = [partial(job, *pair) for pair in zip(chosen, workers, strict=True)]
            return together(jobs, workers, True, last_leads=new_leads)

    if all(side.subject.device.is_cpu and not side.subject.program.origin for side in sides):
        return at_once(*sides)
    order = -1 if new_leads else 1
    return [result for side in sides[::order] for result in at_once(side)][::order]


def compile_both(old: Side, new: Side, number: int) -> list[float]:
    """Each side's compile time with empty caches. It is 0 for one that compiles nothing."""

    def compile_s(side: Side, worker: Worker) -> float:
        return side.subject.compile_s(side.case, worker) if side.policy.compiles else 0.0

    def emptied(side: Side) -> Side:
        return side._replace(subject=side.subject.with_empty_caches()) if isinstance(side.subject, HostedCall) else side

    return _on_both(emptied(old), emptied(new), compile_s, Visit(has_own_process=True), new_leads=number % 2 == 1)


def leaks_of_both(old: Side, new: Side) -> list[Leak | None]:
    """What each side keeps for each call, once it has had a share of `max_time` in which to fill its caches."""

    def leak(side: Side, worker: Worker) -> Leak | None:
        runner, limit_s = side.subject.open(side.case, worker), _LEAK_SHARE * new.subject.settings.max_time
        return _leak(side, runner, limit_s, finds_line=side.subject.name == new.subject.name)

    return _on_both(old, new, leak, Visit(is_only_test=True), new_leads=False)


def start_both(old: Side, new: Side, number: int) -> Starts:
    """Starts both sides so that they can be compared. A graph's allocator keeps no freed memory.

    Opening is mostly one thread's work however many the subject has, so that thread's clock serves on any CPU.
    """
    sides = old, new
    on_cpu = all(side.subject.device.is_cpu for side in sides)
    same_threads = len({side.subject.settings.thread_count for side in sides}) == 1
    clock = Clock.CPU if on_cpu and same_threads and has_fine_cpu_clock() else Clock.WALL
    calls = new.lone_run.long_run.calls if new.lone_run and new.lone_run.long_run else None
    job = partial(start_in, needed_only=True, calls=calls)
    # A fork repeats none of its session's imports, so it shows neither their time nor how their memory varies.
    origin, times_imports = new.subject.program.origin, new.subject.settings.tolerance["startup"] is not None
    visit = Visit(True, True, times_imports, origin.scheduler.generation if origin and number else -1)
    old_start, new_start = _on_both(old, new, job, visit, new_leads=number % 2 == 1)
    return Starts(old_start, new_start, clock)
