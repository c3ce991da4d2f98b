"""The time that a call spends outside ops, by Python function."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from .clocks import Stopwatch
from .sources import Owner, owner_of

_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_PROBE = "def step(): pass\ndef calls(): [step() for _ in range(100)]\ndef resumptions(): sum(0 for _ in range(200))"
_PROBE_EVENTS, _PROBE_TRIES = 200, 3
_MIN_KEPT_SHARE = 0.1
"""The fraction of a function's traced time that is kept, however large the estimated tracing overhead is."""


class FunctionTimes:
    """Charges time to the innermost running function of the project, since that code decides what a library does.

    A library's functions get their own time only while none of the project's is running. The key None is the call.
    """

    def __init__(self, modules: Sequence[str] = ()) -> None:
        """The functions of `modules`, which are top-level modules of libraries, count as the project's."""
        self._modules = frozenset(modules)
        self._traced_s: defaultdict[CodeType | None, float] = defaultdict(float)
        self.calls: Counter[CodeType | None] = Counter()
        self._switches: Counter[CodeType | None] = Counter()
        self._skipped_frames: defaultdict[CodeType | None, int] = defaultdict(int)
        self._running: list[CodeType | None] = [None]
        self._in_project = 0
        self._stopwatch = Stopwatch()

    def spent_s(self) -> dict[CodeType | None, float]:
        """Each function's time minus the tracing overhead, which can be many times the cost of a small function."""
        switch_s, skip_s = _tracing_overheads_s()
        return {
            code: max(
                traced_s - self._switches[code] * switch_s - self._skipped_frames[code] * skip_s,
                _MIN_KEPT_SHARE * traced_s,
            )
            for code, traced_s in self._traced_s.items()
        }

    def _charge(self) -> None:
        self._traced_s[self._running[-1]] += self._stopwatch.lap_s()
        self._switches[self._running[-1]] += 1

    def _owner(self, frame: FrameType) -> Owner:
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.LIBRARY and self._modules:
            module = str(frame.f_globals.get("__name__"))
            return Owner.PROJECT if module.partition(".")[0] in self._modules else owner
        return owner

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code, owner = frame.f_code, self._owner(frame)
        is_wanted = owner is Owner.PROJECT or (owner is Owner.LIBRARY and not self._in_project)
        if not is_wanted or code.co_name in _INLINE:
            self._skipped_frames[self._running[-1]] += 1
            return None
        self._charge()
        self._running.append(code)
        self.calls[code] += 1
        self._in_project += owner is Owner.PROJECT
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return" and self._running[-1] is frame.f_code:
            self._charge()
            self._running.pop()
            self._in_project -= self._owner(frame) is Owner.PROJECT
        return self._on_event

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        earlier = sys.gettrace()
        self._stopwatch.lap()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)
            self._charge()

    def pause(self) -> None:
        """Stops tracing while an op runs and is recorded."""
        sys.settrace(None)
        self._charge()

    def resume(self) -> None:
        self._stopwatch.lap()
        sys.settrace(self._on_call)


def _tracing_overheads_s() -> tuple[float, ...]:
    """The tracing overhead of one switch between two timed functions, and that of one skipped frame.

    They are measured again for each run, since a machine's speed changes.
    """
    probes: dict[str, Any] = {}
    exec(compile(_PROBE, "<probe>", "exec"), probes)

    def cost_s(probe: Callable[[], None]) -> float:
        times, watch = FunctionTimes(), Stopwatch()
        probe()
        plain_s = watch.lap_s()
        with times.tracing():
            probe()
        return max(sum(times._traced_s.values()) - plain_s, 0.0) / _PROBE_EVENTS

    return tuple(min(cost_s(probes[name]) for _ in range(_PROBE_TRIES)) for name in ("calls", "resumptions"))
