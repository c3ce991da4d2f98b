"""The time that a call spends outside ops, by Python function."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .clocks import Stopwatch
from .sources import Owner, owner_of

_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class FunctionTimes:
    """Time goes to the innermost function of the project, since that is where a library is asked to do too much.

    A library's functions count for themselves only when none of the project's is running. None is the call itself.
    """

    def __init__(self) -> None:
        self.spent_s: defaultdict[CodeType | None, float] = defaultdict(float)
        self.calls: Counter[CodeType | None] = Counter()
        self._running: list[CodeType | None] = [None]
        self._in_project = 0
        self._watch = Stopwatch()

    def _charge(self) -> None:
        self.spent_s[self._running[-1]] += self._watch.lap_s()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        is_wanted = owner is Owner.PROJECT or (owner is Owner.LIBRARY and not self._in_project)
        if not is_wanted or code.co_name in _INLINE:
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
