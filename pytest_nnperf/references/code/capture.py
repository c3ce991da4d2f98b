"""Taking a test's subject, of any kind, out of the worker that ran the test at some revision."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...core.results import Result
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ...measure.worker import start_worker
from ...subjects.base import Restore, Restoring, Side, SubjectGroup
from ...subjects.call.common import SLOWEST_START_S
from ...subjects.call.hosted import Origin
from ...subjects.call.sources import Owner, module_files, owner_of
from ...subjects.grouping import Grouping
from ...subjects.runners import Failure, Recipe

_FILE = "subject.pickle"


class _SavedPart(NamedTuple):
    restore: Restore
    settings: Settings
    counts: Result
    label: str
    steps: int


@dataclass(frozen=True)
class CapturedGroup:
    parts: tuple[_SavedPart, ...]
    grouping: Grouping
    modules: tuple[str, ...]
    """The modules of installed packages that the test imported."""
    read: tuple[str, ...]
    """The paths that it read in its scratch copy, from the top of that."""

    @property
    def settings(self) -> Settings:
        """The settings as the test gave them, and not as one phase has them."""
        return self.parts[0].settings.under({})

    def restored(self, origin: Origin, label: str, today: Settings, files: ScratchFiles) -> SubjectGroup:
        """The group in this process, until `files` is closed. It runs with its own committed settings."""
        opened: dict[Path, Any] = {}

        def side(part: _SavedPart) -> Side:
            settings = self.grouping.settings_for(part.label, today.as_recorded(part.settings.committed()))
            counts = replace(part.counts, model=f"{part.counts.model} at {label}")
            context = Restoring(counts.model, settings, counts, origin.of_part(part.label), files, opened)
            return Side(*part.restore(context), counts, part.label, part.steps)

        return SubjectGroup(tuple(map(side, self.parts)), self.grouping)


def save(group: SubjectGroup, folder: Path, tree: Path, files_used: Iterable[str]) -> None:
    """Writes a group for `take`. It is called in the worker."""
    folder.mkdir()
    parts = tuple(
        _SavedPart(subject.save(case, folder, tree), subject.settings, counts, label, steps)
        for subject, case, counts, label, steps in group.parts
    )
    installed = (name for name, file in module_files().items() if owner_of(file) in (Owner.LIBRARY, Owner.FRAMEWORK))
    used = [*map(Path, files_used), *group.main.subject.source_files()]
    read = {path.relative_to(tree).as_posix() for path in used if path.is_relative_to(tree)}
    captured = CapturedGroup(parts, replace(group.grouping, count_at=None), tuple(installed), tuple(read))
    (folder / _FILE).write_bytes(pickle.dumps(captured))


class _Named(NamedTuple):
    name: str
    settings: Settings


def take(origin: Origin, label: str, settings: Settings, files: ScratchFiles) -> CapturedGroup:
    """Runs a test in a worker, and returns its subject. Raises RunnerError if it does not get as far as its call."""

    def explain(failure: Failure, message: str) -> str:
        return f"A worker ran the test at {label}, and {message}"

    folder = files.new_path()
    arguments = origin.arguments(files.new_path()) | {"capture_folder": folder}
    with start_worker(origin.program) as worker:
        worker.open(Recipe(_Named(f"The test at {label}", settings), arguments, explain, SLOWEST_START_S))
    captured: CapturedGroup = pickle.loads(Path(folder, _FILE).read_bytes())
    return captured
