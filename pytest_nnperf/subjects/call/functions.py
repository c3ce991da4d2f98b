"""The time that a call spends outside ops, by Python function."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .clocks import Stopwatch
from .sources import Owner, owner_of

_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_PROBE = "def step(): pass\ndef calls(): [step() for _ in range(100)]\ndef resumptions(): sum(0 for _ in range(200))"
_PROBE_EVENTS, _PROBE_TRIES = 200, 3
_MIN_KEPT_SHARE = 0.1
"""Of a function's time, however much of it seems to be the cost of watching."""


class FunctionTimes:
    """Time goes to the innermost function of the project, since that is where a library is asked to do too much.

    A library's functions count for themselves only when none of the project's is running. None is the call itself.
    """

    def __init__(self) -> None:
        self._watched_s: defaultdict[CodeType | None, float] = defaultdict(float)
        self.calls: Counter[CodeType | None] = Counter()
        self._switches: Counter[CodeType | None] = Counter()
        self._passed_over: defaultdict[CodeType | None, int] = defaultdict(int)
        self._running: list[CodeType | None] = [None]
        self._in_project = 0
        self._watch = Stopwatch()

    def spent_s(self) -> dict[CodeType | None, float]:
        """Without what it cost to be told of each call, which is many times the cost of a small one."""
        switch_s, passing_s = _costs_of_watching_s()
        return {
            code: max(
                watched_s - self._switches[code] * switch_s - self._passed_over[code] * passing_s,
                _MIN_KEPT_SHARE * watched_s,
            )
            for code, watched_s in self._watched_s.items()
        }

    def _charge(self) -> None:
        self._watched_s[self._running[-1]] += self._watch.lap_s()
        self._switches[self._running[-1]] += 1

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        is_wanted = owner is Owner.PROJECT or (owner is Owner.LIBRARY and not self._in_project)
        if not is_wanted or code.co_name in _INLINE:
            self._passed_over[self._running[-1]] += 1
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
            self._in_project -= owner_of(frame.f_code.co_filename) is Owner.PROJECT
        return self._on_event

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        earlier = sys.gettrace()
        self._watch.lap()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)
            self._charge()

    def pause(self) -> None:
        """For an op, and the bookkeeping around it."""
        sys.settrace(None)
        self._charge()

    def resume(self) -> None:
        self._watch.lap()
        sys.settrace(self._on_call)


def _costs_of_watching_s() -> tuple[float, ...]:
    """For a switch between two functions that have rows, and for a frame that is passed over.

    They are measured beside each run, since a machine's speed changes.
    """
    probes: dict[str, Any] = {}
    exec(compile(_PROBE, "<probe>", "exec"), probes)

    def cost_s(probe: Callable[[], None]) -> float:
        times, watch = FunctionTimes(), Stopwatch()
        probe()
        plain_s = watch.lap_s()
        with times.tracing():
            probe()
        return max(sum(times._watched_s.values()) - plain_s, 0.0) / _PROBE_EVENTS

    return tuple(min(cost_s(probes[name]) for _ in range(_PROBE_TRIES)) for name in ("calls", "resumptions"))
