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
from . import frameworks
from .invocation import Invocation
from .recording import Recording, enter
from .rows import Rows
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from .graphs import SessionGraphs


class Recorder:
    """Records calls, and keeps the ONNX graphs that they ran until it is closed."""

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings, self.root = settings, root
        self._first_kept: list[tuple[Callable[[], object], int]] | None = None

    @cached_property
    def graphs(self) -> SessionGraphs:
        """The graphs of the call's sessions. This is made on first use, since importing onnx is slow."""
        from .graphs import SessionGraphs

        return SessionGraphs(self._settings, self.root)

    def record(self, call: Invocation, *, on_result: Callable[[Any], object] = id) -> Recording:
        """Runs the call once. The garbage collector is paused, so that tensors are always freed at one point."""
        recording = Recording(self._settings.conv_transpose)
        call.prepare(is_recorded=True)
        imported, watched = frameworks.imported_modules(), call.watched()
        with collector_paused():
            with contextlib.ExitStack() as stack:
                for framework in frameworks.loaded():
                    stack.enter_context(framework.watching(recording, watched))
                modules, watch = len(sys.modules), Stopwatch()
                result = enter(call)
                recording.seconds, recording.has_imported = watch.lap_s(), len(sys.modules) > modules
            on_result(result)
            del result
            while recording.finalizers:
                recording.finalizers.pop()()
        recording.made_lasting_state |= imported != frameworks.imported_modules()
        self._first_kept = recording.kept if self._first_kept is None else self._first_kept
        if recording.kept is not self._first_kept:  # What every call adds is a leak, and not state.
            first, later = (sum(size for alive, size in kept if alive()) for kept in (self._first_kept, recording.kept))
            recording.state_bytes += max(first - later, 0)
        return recording

    def rows(self, recording: Recording) -> Rows:
        return Rows(recording, self.graphs if any(each.graph for each in recording.events) else None, self.root)

    def close(self) -> None:
        if "graphs" in vars(self):
            self.graphs.close()
