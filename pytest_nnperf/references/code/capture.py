"""Taking a test's subject, of any kind, out of the worker that ran the test at some revision."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...core.results import Result, TensorInfo
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ...measure.worker import start_worker
from ...subjects.base import Failure, Recipe, Side
from ...subjects.call.common import SLOWEST_START_S, CallDevice
from ...subjects.call.counting import Findings
from ...subjects.call.hosted import HostedCall, Origin
from ...subjects.call.sources import Owner, module_files, owner_of
from ...subjects.call.subject import CallSubject

_FILE = "subject.pickle"


class _Graph(NamedTuple):
    file: Path
    inputs: dict[str, Any]
    """The arrays that were given, and the shapes of the others."""


class _Call(NamedTuple):
    findings: Findings
    device: CallDevice


class _Inputs(NamedTuple):
    """All that this process knows of the case of a call that it never makes."""

    infos: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class Captured:
    counts: Result
    settings: Settings
    kind: _Graph | _Call
    modules: tuple[str, ...]
    """Those of installed packages that the test imported."""


def files_of(side: Side) -> list[str]:
    """What a graph is read from, if that is a file."""
    subject: Any = side.subject
    return [str(subject.model.file)] if not subject.is_call and subject.model.file else []


def save(side: Side, folder: Path, tree: Path) -> None:
    """In the worker. A file outside the revision's tree may be a fixture's, and go with it, so it is copied."""
    subject: Any = side.subject
    folder.mkdir()
    if isinstance(subject, CallSubject):
        kind: _Graph | _Call = _Call(subject.findings, subject.device)
    else:
        from ...subjects.onnx.model.write import write_copy

        case: Any = side.case
        file = subject.model.file
        if not (file and file.is_relative_to(tree)):
            file = folder / "model.onnx"
            write_copy(subject.model, file, external_data=subject.files.external_data)
        kind = _Graph(file, {name: shape for name, (_, shape) in case.types.items()} | case.given)
    installed = (name for name, file in module_files().items() if owner_of(file) in (Owner.LIBRARY, Owner.FRAMEWORK))
    (folder / _FILE).write_bytes(pickle.dumps(Captured(side.counts, subject.settings, kind, tuple(installed))))


class _Wanted(NamedTuple):
    name: str
    settings: Settings


def take(origin: Origin, label: str, settings: Settings, files: ScratchFiles) -> Captured:
    """Raises RunnerError if the test does not get as far as its call."""

    def explain(failure: Failure, message: str) -> str:
        return f"A worker ran the test at {label}, and {message}"

    folder = files.new_path()
    arguments = origin.arguments(files.new_path()) | {"capture_folder": folder}
    with start_worker(origin.program) as worker:
        worker.open(Recipe(_Wanted(f"The test at {label}", settings), arguments, explain, SLOWEST_START_S))
    captured: Captured = pickle.loads(Path(folder, _FILE).read_bytes())
    return captured


def as_side(captured: Captured, origin: Origin, label: str, today: Settings, files: ScratchFiles) -> Side:
    """It runs with the settings that were committed with it, and is judged by today's. `files` closes it."""
    settings = today.as_recorded(captured.settings.committed())
    counts = replace(captured.counts, model=f"{captured.counts.model} at {label}")
    if isinstance(captured.kind, _Call):
        return Side(HostedCall(counts.model, settings, files, *captured.kind, origin), _Inputs(counts.inputs), counts)
    from ...subjects.onnx.model.inputs import resolve
    from ...subjects.onnx.model.load import read_file
    from ...subjects.onnx.runtime.files import Files
    from ...subjects.onnx.subject import OnnxSubject

    model = replace(read_file(captured.kind.file), name=counts.model)
    settings = replace(settings, custom_op_libraries=captured.settings.custom_op_libraries)
    subject = OnnxSubject(Files(model), settings, Path(origin.test.root))
    files.callback(subject.close)
    return Side(subject, resolve(model, captured.kind.inputs), counts)
