"""Taking a test's subject, of any kind, out of the session that runs the test at some revision."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import NnperfError
from ...core.results import Result
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ...measure.profiling import brief_trace
from ...measure.protocol import CountSubject
from ...measure.session import SideSession
from ...measure.starts import start_in
from ...measure.worker import start_worker
from ...subjects.base import Restore, Restoring, Side, Start, SubjectGroup
from ...subjects.call.interface import Call
from ...subjects.grouping import Grouping
from ...subjects.runners import Origin, Visit
from ...subjects.usage import Usage


class _SavedPart(NamedTuple):
    restore: Restore
    settings: Settings
    counts: Result
    label: str
    steps: int
    recounted: Result | None = None
    lone_run: Start | None = None
    trace: Path | None = None


@dataclass(frozen=True)
class CapturedGroup:
    parts: tuple[_SavedPart, ...]
    grouping: Grouping
    source_files: tuple[Path, ...]
    is_call: bool
    unrepeatable: str = ""
    """The error for a call that does its work only once."""
    usage: Usage | None = None

    @property
    def settings(self) -> Settings:
        """The settings as the test gave them, and not as one phase has them."""
        return self.parts[0].settings.under({})

    def restored(
        self, origin: Origin, files: ScratchFiles, label: str = "", today: Settings | None = None
    ) -> SubjectGroup:
        """The group in this process, until `files` is closed. With `today`, it keeps only its committed settings."""
        opened: dict[Path, Any] = {}

        def side(part: _SavedPart) -> Side:
            recorded = today and today.as_recorded(part.settings.committed())
            settings = self.grouping.settings_for(part.label, recorded) if recorded else part.settings
            counts = replace(part.counts, model=f"{part.counts.model} at {label}") if label else part.counts
            context = Restoring(
                counts.model, settings, counts, replace(origin, part=part.label), files, opened, part.recounted
            )
            is_valid = settings.thread_count == origin.spec.threads
            measured = (part.lone_run, part.trace) if is_valid else ()
            return Side(*part.restore(context), counts, part.label, part.steps, *measured)

        return SubjectGroup(tuple(map(side, self.parts)), self.grouping)


def save(group: SubjectGroup, folder: Path, tree: Path, *, counts_twice: bool) -> CapturedGroup:
    """It is called in the session."""
    folder.mkdir(exist_ok=True)
    parts, unrepeatable, is_call = list[_SavedPart](), "", isinstance(group.main.subject, Call)
    for subject, case, counts, label, steps, *_ in group.parts:
        part = _SavedPart(subject.save(case, folder, tree), subject.settings, counts, label, steps)
        try:
            if isinstance(subject, Call) and not subject.untimeable:
                subject.check_repeatable()
        except NnperfError as error:
            unrepeatable = str(error)
        parts.append(part._replace(recounted=subject.count(case, start_worker)) if counts_twice and is_call else part)
    files = tuple(group.main.subject.source_files())
    return CapturedGroup(tuple(parts), replace(group.grouping, count_at=None), files, is_call, unrepeatable)


def take_from(
    session: SideSession, origin: Origin, files: ScratchFiles, *, counts_twice: bool = False, profiles: bool = False
) -> CapturedGroup:
    """Counts the subject of a paused test, and gives each of its calls a lone run. Raises RunnerError."""
    captured: CapturedGroup = session.count(
        CountSubject(files.new_path(), origin.is_reference, counts_twice), origin.label
    )
    parts = list(captured.parts)
    for at, side in enumerate(
        captured.restored(origin, files).parts if captured.is_call and not captured.unrepeatable else ()
    ):
        if side.subject.untimeable:
            continue
        start = start_in(side, session)
        # Its memory includes that of counting: of the other parts, or of a compiled call that ran uncompiled.
        ran_uncompiled = side.policy.compiles and not (start.long_run and start.long_run.compile_s is not None)
        start = start._replace(peak_rss_bytes=None) if parts[1:] or ran_uncompiled else start
        parts[at] = parts[at]._replace(lone_run=start, trace=brief_trace(side, session) if profiles else None)
    last = parts[-1].lone_run
    if usage := last.usage if last else session.usage():
        usage.opened |= set(map(os.path.abspath, captured.source_files))
    return replace(captured, parts=tuple(parts), usage=usage)


def take(origin: Origin, files: ScratchFiles, **options: bool) -> tuple[CapturedGroup, Origin]:
    """Runs a test in a session, and returns its subject. Raises RunnerError if it does not get as far as its call.

    Only running it shows its `threads`. If the session had others, it is run again, and the origin has those.
    """
    while True:
        with origin.scheduler.visit([origin], Visit(watches=True)) as (session,):
            threads = session.arrival.settings.thread_count if session.arrival.has_call else origin.spec.threads
            if threads == origin.spec.threads:
                return take_from(session, origin, files, **options), origin
        origin = origin.with_spec(threads=threads)
