"""Running a call once, and recording what it executes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.garbage import collector_paused
from ...core.results import Result
from ...core.settings import Settings
from . import frameworks
from .invocation import Invocation
from .recording import Recording, enter
from .rows import Rows
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from .graphs import SessionGraphs

_KEPT_BY_FIRST_CALLS: list[tuple[Callable[[], object], int]] = []
"""See `Recording.kept`."""


class Recorder:
    """Records calls, and keeps the ONNX graphs that they ran until it is closed."""

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings, self.root = settings, root
        self._has_recorded = False
        self.sees_ops = True
        """False once a benchmark has raised while its ops were watched. Its test has made that call with no error."""

    @cached_property
    def graphs(self) -> SessionGraphs:
        """The graphs of the call's sessions. This is made on first use, since importing onnx is slow."""
        from .graphs import SessionGraphs

        return SessionGraphs(self._settings, self.root)

    def record(self, call: Invocation, *, on_result: Callable[[Any], object] = id) -> Recording:
        """Runs the call once. A benchmark that raises while its ops are watched is run again, unwatched."""
        imported = frameworks.imported_modules()
        try:
            return self._record(call, on_result)
        except Exception:
            if not (call.is_as_written and self.sees_ops and imported == frameworks.imported_modules()):
                raise
        self.sees_ops = False
        return self._record(call, on_result)

    def _record(self, call: Invocation, on_result: Callable[[Any], object]) -> Recording:
        """The garbage collector is paused, so that tensors are always freed at one point."""
        recording = Recording(self._settings.conv_transpose)
        call.prepare(is_recorded=True)
        imported, watched = frameworks.imported_modules(), call.watched()
        with collector_paused():
            with contextlib.ExitStack() as stack:
                for framework in frameworks.loaded() if self.sees_ops else ():
                    stack.enter_context(framework.watching(recording, watched))
                modules, watch = len(sys.modules), Stopwatch()
                result = enter(call)
                recording.seconds, recording.has_imported = watch.lap_s(), len(sys.modules) > modules
            on_result(result)
            del result
            while recording.finalizers:
                recording.finalizers.pop()()
        recording.made_lasting_state |= imported != frameworks.imported_modules()
        recording.state_bytes += self._state_bytes(recording)
        return recording

    def _state_bytes(self, recording: Recording) -> int:
        """What a first call has made and kept, and this one reads. What every call adds is a leak, and not state.

        The first call may have been another test's, so that the figure does not depend on which tests ran before.
        """
        if not self._has_recorded:
            self._has_recorded = True
            kept = (*_KEPT_BY_FIRST_CALLS, *recording.kept)
            _KEPT_BY_FIRST_CALLS[:] = [(alive, size) for alive, size in kept if alive() is not None]
        reads = {key for event in recording.events for key in event.reads} - recording.weights.keys()
        storages = ((getattr(alive(), "_cdata", None), size) for alive, size in _KEPT_BY_FIRST_CALLS)
        return sum(size for key, size in storages if key in reads)

    def rows(self, recording: Recording) -> Rows:
        return Rows(recording, self.graphs if any(each.graph for each in recording.events) else None, self.root)

    def count(self, call: Invocation) -> Result:
        """Runs the call once, and counts it."""
        with call.running(self.root):
            return self.rows(self.record(call)).result(call.name)

    def close(self) -> None:
        if "graphs" in vars(self):
            self.graphs.close()
