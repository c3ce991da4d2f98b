"""Running a call once, and recording what it executes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.garbage import collector_paused
from ...core.settings import Settings
from . import sessions
from .clocks import Stopwatch
from .functions import FunctionTimes
from .invocation import Invocation, has_torch
from .recording import Recording, enter
from .rows import Rows

if TYPE_CHECKING:
    from .graphs import SessionGraphs

_WATCHED = ("torch", "torch._dynamo", "onnxruntime")


class Recorder:
    """It holds the graphs that the call has run, until it is closed."""

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings, self.root = settings, root

    @cached_property
    def graphs(self) -> SessionGraphs:
        """Made on first use, since importing onnx is slow."""
        from .graphs import SessionGraphs

        return SessionGraphs(self._settings, self.root)

    def record(self, call: Invocation, *, timed: bool = False, on_result: Callable[[Any], object] = id) -> Recording:
        """The collector is paused, so that the moment when a tensor is freed does not depend on its luck."""
        recording = Recording(self._settings.conv_transpose, FunctionTimes() if timed else None)
        call.prepare(is_recorded=True)
        loaded, watcher = [name in sys.modules for name in _WATCHED], None
        with collector_paused():
            with contextlib.ExitStack() as stack:
                stack.enter_context(sessions.watching(recording))
                if has_torch():
                    from ..torch import dispatch, state

                    subject = getattr(call.function, "__self__", call.function)
                    watcher = dispatch.Watcher(recording, subject, [value for _, value in call.inputs])
                    stack.enter_context(state.uncompiled())
                    stack.enter_context(watcher.watching())
                modules, watch = len(sys.modules), Stopwatch()
                with recording.timing_functions():
                    result = enter(call)
                recording.seconds, recording.has_imported = watch.lap_s(), len(sys.modules) > modules
            on_result(result)
            del result
            if watcher:
                watcher.finish()
        recording.made_lasting_state |= loaded != [name in sys.modules for name in _WATCHED]
        return recording

    def rows(self, recording: Recording) -> Rows:
        return Rows(recording, self.graphs if any(each.graph for each in recording.events) else None, self.root)

    def close(self) -> None:
        if "graphs" in vars(self):
            self.graphs.close()
