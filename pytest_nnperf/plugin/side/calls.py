"""What a session does with the subject of a paused test: it counts it, and opens runners of its call."""

from __future__ import annotations

import contextlib
import logging
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.settings import Settings
from ...measure.starts import open_group
from ...references.code import capture
from ...subjects.call import subject  # noqa: F401  Loading it here spares each pass that import.
from ...subjects.call.interface import CallSpec
from ...subjects.call.recorder import Recorder
from ...subjects.call.runner import CallRunner
from ...subjects.loading import loaders
from ...subjects.runners import Sample
from ...subjects.subject_arguments import SubjectArguments
from .trees import RevisionGuard
from .watcher import OURS, UsageWatcher


class _SideRunner(CallRunner):
    """It checks again what came from the wrong tree, since a call may import or read more when it runs."""

    paused: PausedCall

    def _first(self) -> Sample:
        try:
            return super()._first()
        finally:
            self.paused.trees.check()

    def _profiled(self) -> Sample:
        with self.paused.watcher.scope(OURS):
            return super()._profiled()

    def outputs(self) -> Any:
        try:
            return super().outputs()
        finally:
            self.paused.trees.check()

    def save_outputs(self, path: str) -> None:
        try:
            super().save_outputs(path)
        finally:
            self.paused.trees.check()


@dataclass
class PausedCall:
    given: SubjectArguments
    reference: Any
    settings: Settings
    root: Path
    trees: RevisionGuard
    watcher: UsageWatcher
    opening: Sample

    def _subject(self, is_reference: bool) -> SubjectArguments:
        given = replace(self.given, is_in_a_side=True)
        return replace(given, source=self.reference, is_old=True) if is_reference else given

    def count(self, folder: str, is_reference: bool, counts_twice: bool) -> capture.CapturedGroup:
        with contextlib.ExitStack() as stack:
            stack.callback(self.trees.check)
            stack.callback(self.watcher.note_functions, goes_on=False)
            self.watcher.note_functions(goes_on=True)
            group = stack.enter_context(open_group(self._subject(is_reference), self.settings, self.root))
            self.trees.check(also=[str(file) for file in group.main.subject.source_files()])
            return capture.save(group, Path(folder), Path(self.trees.own), counts_twice=counts_twice)

    def open_runner(self, spec: CallSpec, part: str, is_reference: bool) -> CallRunner:
        if not loaders.is_call(given := self._subject(is_reference), self.settings):
            raise NnperfError("The test measures no call there.")
        call, recorder = loaders.invocation_of(given, part, self.root), Recorder(self.settings, self.root)
        self.trees.check()
        runner = _SideRunner(call, recorder, spec, self.opening, self._tidy)
        runner.paused = self
        runner.held.callback(recorder.close)
        runner.held.enter_context(runner.call.restoring_state(is_exact=spec.trains))
        return runner

    def _tidy(self) -> None:
        """pytest keeps every log record and warning of a test, and with them whatever those refer to."""
        self.watcher.drain()
        for handler in logging.root.handlers:
            if type(handler).__name__ == "LogCaptureHandler" and handler.records:  # type: ignore[attr-defined]
                handler.clear()  # type: ignore[attr-defined]
        getattr(getattr(warnings._showwarnmsg_impl, "__self__", None), "clear", bool)()  # type: ignore[attr-defined]
