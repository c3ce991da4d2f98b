"""Which line of Python runs at each moment of a call.

A trace function notes when each line starts. A timer signal could not do that: Python handles it only at the next call
or loop, so the time of an operator would go to a later line. A thread samples what the trace function cannot see.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import inspect
import itertools
import linecache
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...core.clocks import wall_ns
from ...core.results import Frame
from ..frameworks.torch.hooks import keep_uncompiled
from ..paths import portable_path
from .sources import Owner, owner_of
from .stopwatch import Stopwatch

_MAX_TRACED_STEPS = 200_000
"""A step takes about 0.5 us to trace, so the rest of a longer call is sampled."""
_PERIOD_S = 1e-3
_LONG_STEP_NS = 50_000
"""Only a longer step can hold a wait for a core that is worth asking the system about."""
_WAITING_MODULES = ("threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "thread.py")
"""A thread whose innermost frame is in one of these, in Python's own library, is waiting for another."""
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Line(NamedTuple):
    file: str
    number: int
    function: str = ""

    def frame(self, root: Path) -> Frame:
        """The line as reports show it, with its text."""
        text = linecache.getline(self.file, self.number).strip()
        return Frame(portable_path(self.file, root), self.number, self.function, text)


WAITING = Line("", 0, "waiting")
"""Stands for the wait for queued work, after the call has returned."""


def line_in(code: CodeType, number: int | None) -> Line:
    name = getattr(code, "co_qualname", code.co_name).removesuffix(".<locals>." + code.co_name)
    name = name if code.co_name.startswith("<") or name.endswith(code.co_name) else code.co_name
    return Line(code.co_filename, number or code.co_firstlineno, name.rpartition("<locals>.")[2])


def stack_of(frame: FrameType | None, until: FrameType | None = None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame and frame is not until:
        yield frame
        frame = frame.f_back


def file_of(frame: FrameType) -> str:
    file = frame.f_globals.get("__file__")  # Reading `f_code` is slow, since it raises an audit event.
    return file if type(file) is str else frame.f_code.co_filename


def _is_for_waiting(file: str) -> bool:
    return file.endswith(_WAITING_MODULES) and owner_of(file) is Owner.PYTHON


def _page_faults() -> int | None:
    """The number of this process's minor page faults so far. None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class LineChooser:
    """Chooses the innermost frame of the project, since that code decides what a library does, or else a library's."""

    def __init__(self, modules: Sequence[str] = ()) -> None:
        """`modules` are top-level modules of libraries that count as the project's."""
        self._parts = tuple(f"-packages{os.sep}{name}{ending}" for name in modules for ending in (os.sep, ".py"))

    def rank(self, file: str) -> int:
        """2 for the project, 1 for a library, and 0 for all else."""
        owner = owner_of(file)
        if owner is Owner.LIBRARY:
            return 2 if any(part in file for part in self._parts) else 1
        return 2 if owner is Owner.PROJECT and not file.startswith("<") else 0

    def choose(self, lines: Iterable[Line]) -> Line | None:
        """The line to blame among those of a stack, innermost first. None if none is the project's or a library's."""
        return max((line for line in lines if self.rank(line.file)), key=lambda x: self.rank(x.file), default=None)

    def in_stack(self, innermost: FrameType) -> Line | None:
        """The line to blame among the frames that this package has called."""
        frames = itertools.takewhile(lambda x: owner_of(file_of(x)) is not Owner.PLUGIN, stack_of(innermost))
        return self.choose(line_in(frame.f_code, frame.f_lineno) for frame in frames)


class Site:
    """A node of the call tree: one line, reached through one chain of callers."""

    __slots__ = ("_callees", "caller", "code", "line", "rank")

    def __init__(self, line: Line | None = None, caller: Any = None, code: Any = None, rank: int = 0) -> None:
        self.line, self.caller, self.code, self.rank = line, caller, code, rank
        self._callees: dict[tuple[int, int], Site] = {}

    def callee(self, code: CodeType, number: int, rank: int) -> Site:
        """Number 0 stands for entering the function, whose time belongs to the calling line."""
        key = id(code), number
        return self._callees.get(key) or self._callees.setdefault(
            key, Site(line_in(code, number) if number else self.line, self, code, rank)
        )

    def stack(self) -> tuple[Line, ...]:
        """Its lines, outermost first. A line that recursion repeats is listed once."""
        lines, site = dict[tuple[object, ...], Line](), self
        while site and site.line:
            lines.setdefault(site.line[:2], site.line)
            site = site.caller
        return tuple(reversed(lines.values()))


@contextlib.contextmanager
def sampling_thread(sample: Callable[[], None], period_s: float) -> Iterator[None]:
    """Has another thread call `sample` periodically. It takes no lock of `threading`, which traced code may hold."""
    stop, stopped, switch_s = _thread.allocate_lock(), _thread.allocate_lock(), sys.getswitchinterval()

    def run() -> None:
        try:
            sample()  # It may have waited long for its first turn.
            while not stop.acquire(timeout=period_s):
                sample()
        finally:
            stopped.release()

    stop.acquire()
    stopped.acquire()
    sys.setswitchinterval(min(switch_s, period_s / 2))  # It must get its turn while another thread runs Python.
    _thread.start_new_thread(run, ())
    try:
        yield
    finally:
        stop.release()
        stopped.acquire()
        sys.setswitchinterval(switch_s)


@dataclass
class TracedCall:
    start_ns: int = 0
    steps: list[Any] = field(default_factory=list)
    """The start, the end and the site of each step, in a flat list so that no step leaves an object to collect."""
    entries: Counter[int] = field(default_factory=Counter)
    """How often it entered each function, by the id of its code. Empty if it was not traced to its end."""
    page_faults: Counter[Site] = field(default_factory=Counter)
    collector_ns: Counter[Site] = field(default_factory=Counter)


class LineTimer:
    """Divides calls into steps, each of which is spent at one `Site`. The time of the trace function is in no step."""

    def __init__(self, chooser: LineChooser) -> None:
        self.call = TracedCall()
        """The latest call."""
        self._faults, self._collection_ns = _page_faults(), 0
        self._chooser, self._root, self._waiting = chooser, Site(), Site(WAITING)
        self._site: Site | None = None
        self._rank, self._stopwatch = cache(self._rank_on_first_sight), Stopwatch()
        self._started_ns = self._ended_ns = self._lap_ns = wall_ns()
        self.lost_ns = [(self._lap_ns, 0)]
        """At some moments, how much time other programs had taken from this thread so far."""
        self._thread, self._base = _thread.get_ident(), sys._getframe(1)
        self._exits, self._has_sampler, self._is_tracing, self._turn = contextlib.ExitStack(), False, False, 0

    def __enter__(self) -> LineTimer:
        """Another trace function, such as a debugger's, is set again afterwards."""
        keep_uncompiled(self._on_event, self._on_collection)
        self._exits.callback(sys.settrace, sys.gettrace())
        gc.callbacks.append(self._on_collection)
        self._exits.callback(gc.callbacks.remove, self._on_collection)
        return self

    def __exit__(self, *error: object) -> None:
        self._site = None
        self._exits.close()

    def start(self) -> None:
        """Starts a call. Tracing stays on between calls, as Python 3.12 is slow to start it."""
        if not self._is_tracing:
            self._is_tracing = True
            sys.settrace(self._on_event)
        self.call = TracedCall()
        self._lap(wall_ns(), self._root)
        self.call.page_faults.clear()  # They came before the call.
        self._site = self._root
        self.call.start_ns = self._started_ns = self._ended_ns

    def switch(self, *, to_waiting: bool) -> None:
        """Notes that the wait for queued work begins or ends."""
        self._on_event(self._base, "switch", None)
        self._site = self._waiting if to_waiting else self._root

    def stop(self) -> TracedCall:
        self.switch(to_waiting=False)
        self._site = None
        return self.call

    def _on_collection(self, phase: str, details: object) -> None:
        if phase == "start":
            self._collection_ns = wall_ns()
        elif self._site and _thread.get_ident() == self._thread:
            self.call.collector_ns[self._site] += wall_ns() - self._collection_ns

    def _lap(self, now_ns: int, site: Site) -> None:
        """Charges the lost time and the page faults since the last lap to the last step, as all others were short."""
        if (faults := _page_faults()) is not None:
            self.call.page_faults[site] += faults - (self._faults or 0)
            self._faults = faults
        lost_ns, before_ns = now_ns - self._lap_ns - int(self._stopwatch.lap_s() * 1e9), self.lost_ns[-1][1]
        self.lost_ns += (self._ended_ns, before_ns), (now_ns, before_ns + min(max(lost_ns, 0), now_ns - self._ended_ns))
        self._lap_ns = self._ended_ns = wall_ns()

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        now_ns, site, steps = wall_ns(), self._site, self.call.steps
        if site is None:
            return None
        steps += self._started_ns, now_ns, site
        if now_ns - self._ended_ns > _LONG_STEP_NS:
            if event == "call" and _is_for_waiting(file_of(frame)):  # It woke before the sampler did.
                steps[-1] = self._on_other_threads(site)
            self._lap(now_ns, steps[-1])
        else:
            self._ended_ns = now_ns
        traced: Any = None
        if event == "call":
            rank = self._rank(file_of(frame))
            if rank and rank >= site.rank and self._is_traced(code := frame.f_code):
                resumes = code.co_flags & _RESUMABLE
                self.call.entries[id(code)] += not resumes
                self._site, traced = site.callee(code, frame.f_lineno if resumes else 0, rank), self._on_event
        elif event == "line" and site.caller:
            self._site = site.caller.callee(site.code, frame.f_lineno, site.rank)
        elif event == "return":
            self._site, frame.f_trace = site.caller or site, None
        if len(steps) > 3 * _MAX_TRACED_STEPS and self._is_tracing:
            traced = self._stop_tracing(frame)
        self._started_ns = wall_ns()
        return traced

    def _is_traced(self, code: CodeType) -> bool:
        """A comprehension is part of its line, and generated code has no source."""
        return code.co_name not in _COMPREHENSIONS and not code.co_filename.startswith("<")

    def _rank_on_first_sight(self, file: str) -> int:
        if _is_for_waiting(file):
            self._start_sampler()
        return self._chooser.rank(file)

    def _stop_tracing(self, innermost: FrameType) -> Any:
        sys.settrace(None)
        for frame in stack_of(innermost, self._base):
            frame.f_trace = None
        self._is_tracing, self.call.entries = False, Counter()
        self._start_sampler()

    def _start_sampler(self) -> None:
        if not self._has_sampler:
            self._has_sampler = True
            self._exits.enter_context(sampling_thread(self._sample, _PERIOD_S))

    def _below(self, site: Site, innermost: FrameType) -> Site:
        """The site of a stack that `site` has called, as tracing would have found it."""
        for frame in reversed(list(stack_of(innermost, self._base))):
            rank = self._chooser.rank(file_of(frame))
            if rank and rank >= site.rank and self._is_traced(frame.f_code):
                site = site.callee(frame.f_code, frame.f_lineno or 0, rank)
        return site

    def _on_other_threads(self, waiting: Site) -> Site:
        """The site of a thread that runs while the call waits, or else `waiting`. Several take turns."""
        frames = (frame for thread, frame in sys._current_frames().items() if thread != self._thread)
        sites = [self._below(waiting, frame) for frame in frames if not _is_for_waiting(file_of(frame))]
        sites = [site for site in sites if site is not waiting]
        sites = [site for site in sites if site.rank == 2] or sites or [waiting]
        self._turn += 1
        return sites[self._turn % len(sites)]

    def _sample(self) -> None:
        """Ends a step if tracing has stopped, or if the call waits for other threads."""
        current, steps, frame = self._site, self.call.steps, sys._current_frames()[self._thread]
        is_waiting = _is_for_waiting(file_of(frame))
        if current is None or current is self._waiting or (self._is_tracing and not is_waiting):
            return
        site = self._below(self._root, frame)
        site = self._on_other_threads(site) if is_waiting else site
        if self._site is current:
            now_ns = wall_ns()
            steps += self._started_ns, now_ns, site
            self._started_ns, self._site = now_ns, current if self._is_tracing else site
