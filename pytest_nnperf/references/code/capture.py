"""Taking a test's subject, of any kind, out of the worker that ran the test at some revision."""

from __future__ import annotations

import contextlib
import pickle
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...core.results import TensorInfo
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ...measure.worker import start_worker
from ...subjects.base import Failure, Recipe, Side, SubjectGroup
from ...subjects.call.common import SLOWEST_START_S, CallDevice
from ...subjects.call.counting import CallFacts
from ...subjects.call.hosted import HostedCall, Origin
from ...subjects.call.sources import Owner, module_files, owner_of
from ...subjects.call.subject import CallSubject
from ...subjects.generation import phases

_FILE = "subject.pickle"


class _Graph(NamedTuple):
    files: tuple[Path, ...]
    inputs: dict[str, Any]
    """The arrays that were given, and the shapes of the others."""


class _Generation(NamedTuple):
    files: tuple[Path, ...]
    request: Any


class _Call(NamedTuple):
    findings: CallFacts
    device: CallDevice


class _Inputs(NamedTuple):
    """All that this process knows of the case of a call that it never makes."""

    infos: tuple[TensorInfo, ...]


class _Part(NamedTuple):
    side: Side
    """Without its subject and its case."""
    settings: Settings
    kind: _Graph | _Generation | _Call


@dataclass(frozen=True)
class CapturedGroup:
    group: SubjectGroup
    """Without its parts."""
    parts: tuple[_Part, ...]
    modules: tuple[str, ...]
    """Those of installed packages that the test imported."""

    @property
    def settings(self) -> Settings:
        """As the test gave them, and not as one phase has them."""
        return self.parts[0].settings.under({})


def _graphs(group: SubjectGroup) -> Any:
    return getattr(group.main.subject, "graphs", ())


def files_of(group: SubjectGroup) -> list[str]:
    """What its graphs are read from, if those are files."""
    return [str(files.model.file) for files in _graphs(group) if files.model.file]


def _lasting_file(files: Any, path: Path, tree: Path) -> Path:
    """A file outside the revision's tree may be a fixture's, and go with it, so it is copied."""
    from ...subjects.onnx.model.write import write_copy

    if files.model.file and files.model.file.is_relative_to(tree):
        return Path(files.model.file)
    write_copy(files.model, path, external_data=files.external_data)
    return path


def save(group: SubjectGroup, folder: Path, tree: Path) -> None:
    """In the worker."""
    folder.mkdir()
    files = tuple(_lasting_file(each, folder / f"{index}.onnx", tree) for index, each in enumerate(_graphs(group)))

    def kind(subject: Any, case: Any) -> _Graph | _Generation | _Call:
        if isinstance(subject, CallSubject):
            return _Call(subject.findings, subject.device)
        if group.is_generation:
            return _Generation(files, case)
        return _Graph(files, {name: shape for name, (_, shape) in case.types.items()} | case.given)

    nothing: Any = None
    parts = tuple(
        _Part(side._replace(subject=nothing, case=nothing), side.subject.settings, kind(side.subject, side.case))
        for side in group.parts
    )
    installed = (name for name, file in module_files().items() if owner_of(file) in (Owner.LIBRARY, Owner.FRAMEWORK))
    captured = CapturedGroup(replace(group, parts=(), count_at=None), parts, tuple(installed))
    (folder / _FILE).write_bytes(pickle.dumps(captured))


class _Wanted(NamedTuple):
    name: str
    settings: Settings


def take(origin: Origin, label: str, settings: Settings, files: ScratchFiles) -> CapturedGroup:
    """Raises RunnerError if the test does not get as far as its call."""

    def explain(failure: Failure, message: str) -> str:
        return f"A worker ran the test at {label}, and {message}"

    folder = files.new_path()
    arguments = origin.arguments(files.new_path()) | {"capture_folder": folder}
    with start_worker(origin.program) as worker:
        worker.open(Recipe(_Wanted(f"The test at {label}", settings), arguments, explain, SLOWEST_START_S))
    captured: CapturedGroup = pickle.loads(Path(folder, _FILE).read_bytes())
    return captured


def as_group(captured: CapturedGroup, origin: Origin, label: str, today: Settings, files: ScratchFiles) -> SubjectGroup:
    """It runs with the settings that were committed with it, and is judged by today's. `files` closes it."""

    @cache
    def graph(path: Path, name: str) -> Any:
        from ...subjects.onnx.model.load import read_file
        from ...subjects.onnx.runtime.files import Files

        return files.enter_context(contextlib.closing(Files(replace(read_file(path), name=name))))

    def side(part: _Part) -> Side:
        settings, kind = today.as_recorded(part.settings.committed()), part.kind
        counts = replace(part.side.counts, model=f"{part.side.counts.model} at {label}")
        if captured.group.total:
            settings = phases.settings_for(part.side.part, phases.lengths_of(counts.inputs), settings)
        if isinstance(kind, _Call):
            call = HostedCall(counts.model, settings, files, *kind, origin.of_part(part.side.part))
            return part.side._replace(subject=call, case=_Inputs(counts.inputs), counts=counts)
        from ...subjects.generation.subject import Phase
        from ...subjects.onnx.subject import OnnxSubject

        settings = replace(settings, custom_op_libraries=part.settings.custom_op_libraries)
        graphs, root = tuple(graph(path, counts.model) for path in kind.files), Path(origin.test.root)
        if isinstance(kind, _Generation):
            phase = Phase(counts.model, part.side.part, graphs, settings, root, settings.genai_config)
            return part.side._replace(subject=phase, case=kind.request, counts=counts)
        subject = OnnxSubject(graphs[0], settings, root)
        return part.side._replace(subject=subject, case=subject.case(kind.inputs), counts=counts)

    return replace(captured.group, parts=tuple(map(side, captured.parts)))
