"""Twins as subjects. One drawn twin serves every test of a run that uses the same graph."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.results import DECODE, PREFILL
from ..core.settings import Settings, TwinKind
from ..core.units import format_bytes
from ..measure import system
from ..subjects.base import Side, SubjectGroup
from ..subjects.generation import phases
from ..subjects.generation.pipeline import GenerationCase
from ..subjects.generation.subject import Phase
from ..subjects.onnx.model.inputs import Feeds
from ..subjects.onnx.runtime.files import Files
from ..subjects.onnx.subject import OnnxSubject
from ..subjects.runners import Origin, RunnerError
from . import twin
from .baseline import storage
from .baseline.document import Baseline, Environment
from .code import capture
from .code.revisions import Revisions
from .packages.old_environment import PackageCache
from .recorded_model import recorded_settings
from .reproduction import Reproduction
from .twin import GraphSubject

_MIN_LIMIT_BYTES = 4 << 30
_LIMIT_FACTOR = 8
_MAX_CACHED_BYTES, _MAX_CACHED_TWINS = 1 << 30, 16


def _stored_bytes(graphs: Sequence[Files]) -> int:
    return sum(stored.nbytes for files in graphs for stored in files.model.stored.values())


def _close(graphs: Sequence[Files]) -> None:
    for files in graphs:
        files.close()


class ReferenceCache:
    """What the tests of a run share until it is closed: drawn twins, baselines, old revisions and packages."""

    def __init__(self) -> None:
        self._files: dict[tuple[bytes, bool], list[Files]] = {}
        self._listed: dict[Path, list[storage.BaselineHeader]] = {}
        self._revisions: Revisions | None = None
        self._used: dict[tuple[str, str | None], Environment] = {}
        self.packages = PackageCache()

    def baselines_in(self, folder: Path) -> list[storage.BaselineHeader]:
        """The baselines under a folder. They are listed once, since nothing is written before the run ends."""
        if folder not in self._listed:
            self._listed[folder] = list(storage.scan(folder, set()))
        return self._listed[folder]

    def revisions(self, root: Path) -> Revisions:
        self._revisions = self._revisions or Revisions(root)
        return self._revisions

    def _used_today(self, origin: Origin, every: Environment) -> Environment:
        """The packages that a test uses in the working tree. If it does not run there, `every` stands for them."""
        if (key := (origin.test, origin.name)) not in self._used:
            root = Path(origin.spec.launch.root)
            try:
                captured, origin = capture.take(origin, self.revisions(root))
            except RunnerError:
                self._used[key] = every
            else:
                side = captured.restored(origin, self.revisions(root)).main
                survey, today = self.revisions(root).survey_of(side), self.packages.today
                self._used[key] = (
                    survey.environment(today) if survey else today.environment_of_graph(side.subject.runtime_packages())
                )
        return self._used[key]

    def packages_at(
        self, commit: str, origin: Origin, baseline: Baseline | None, settings: Settings, progress: Progress
    ) -> Reproduction:
        """A test's packages in a commit: those that it pins, and for the others those of its baseline there."""
        revisions, packages = self.revisions(Path(origin.spec.launch.root)), self.packages
        if not (used := baseline.environment if baseline else None):
            every = packages.today.environment_of_graph(packages.pins(revisions, commit).names)
            used = every if packages.with_pins(revisions, commit, every) == every else self._used_today(origin, every)
        return packages.reproduce(revisions, commit, packages.with_pins(revisions, commit, used), settings, progress)

    def open(
        self,
        content: bytes,
        beside: Side,
        settings: Settings,
        kind: TwinKind,
        *,
        external_data: bool | None = None,
    ) -> GraphSubject:
        """The twin as a subject that can run `beside` another, until the next is opened.

        If `external_data` is unknown, it is stored as that one is. Raises ValueError if the twin cannot be used.
        """
        subject = beside.subject
        if not isinstance(subject, GraphSubject):
            raise ValueError("it is a graph, and the test no longer measures one")
        if external_data is None:
            external_data = any(files.external_data for files in subject.graphs)
        key = hashlib.sha256(content).digest(), external_data
        graphs = self._files.pop(key, None) or [
            Files(model, external_data) for model in twin.load(content, _limit(beside), kind)
        ]
        self._make_room(_stored_bytes(graphs))
        self._files[key] = graphs
        return subject.with_graphs(graphs, settings)

    def _make_room(self, wanted_bytes: int) -> None:
        def is_full() -> bool:
            held_bytes = sum(map(_stored_bytes, self._files.values()))
            return len(self._files) >= _MAX_CACHED_TWINS or held_bytes + wanted_bytes > _MAX_CACHED_BYTES

        while self._files and is_full():
            _close(self._files.pop(next(iter(self._files))))

    def close(self) -> None:
        if self._revisions:
            self._revisions.close()
        while self._files:
            _close(self._files.popitem()[1])


def _limit(beside: Side) -> int:
    """The most that a twin may make us allocate: far more than the model in hand needs."""
    assert isinstance(beside.subject, GraphSubject)
    return max(_MIN_LIMIT_BYTES, _LIMIT_FACTOR * (_stored_bytes(beside.subject.graphs) + beside.counts.memory_bytes))


def check_ops(drawn: GraphSubject, baseline: Baseline) -> None:
    if drawn.op_types() != [op.op_type for op in baseline.counts.ops]:
        raise ValueError("it does not match the baseline's ops")


def check_size(drawn: GraphSubject, beside: Side) -> None:
    """Raises ValueError unless the twin can take the other side's inputs."""
    if isinstance(drawn, OnnxSubject):
        assert isinstance(beside.case, Feeds)
        if {drawn.model.names[tensor] for tensor in drawn.model.required_inputs} - set(beside.case.types):
            raise ValueError("it does not match the baseline's inputs")
    _check_memory(drawn, beside.case, _limit(beside))


def _check_memory(drawn: GraphSubject, case: Any, limit: int) -> None:
    """Raises ValueError if the twin needs more than `limit` bytes. A file of a few bytes can ask for any amount."""
    found = drawn.count_without_running(case)
    largest = max((prod(shape) for op in found.ops for shape in op.output_shapes if shape), default=0)
    if max(found.memory_bytes, largest) > limit:
        raise ValueError(f"it would need more memory than the limit of {format_bytes(limit)}")


def lone_twins(content: bytes, baseline: Baseline, today: Settings, name: str) -> SubjectGroup:
    """The twin with no model beside it, on generated inputs of the recorded shapes. Raises ValueError."""
    limit = max(_MIN_LIMIT_BYTES, system.total_bytes() // 2)
    models = twin.load(content, limit, baseline.twin)
    graphs = tuple(Files(replace(model, name=name), bool(baseline.external_data)) for model in models)
    settings = recorded_settings(baseline, today)

    def side(part: Baseline) -> Side:
        shapes, counts = {each.name: each.shape for each in part.counts.inputs}, replace(part.counts, model=name)
        subject: GraphSubject
        if part.part in (PREFILL, DECODE):
            lengths = phases.lengths_of(counts.inputs)
            subject = Phase(name, part.part, graphs, phases.settings_for(part.part, lengths, settings), Path())
            check_ops(subject, part)
            found = Side(subject, GenerationCase(lengths, shapes), counts, part.part, phases.steps(part.part, lengths))
        else:
            subject = OnnxSubject(graphs[0], settings, Path())
            check_ops(subject, part)
            found = Side(subject, subject.case(shapes), counts, part.part)
        _check_memory(subject, found.case, limit)
        return found

    try:
        return SubjectGroup(
            tuple(map(side, baseline.every_part)), phases.grouping_of(baseline.part, baseline.counts.inputs)
        )
    except NnperfError as error:
        raise ValueError(str(error)) from None
