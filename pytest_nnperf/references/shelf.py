"""Twins as subjects. One drawn twin serves every test of a run that uses the same graph."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from math import prod
from pathlib import Path

from ..core.settings import Settings, TwinKind
from ..core.units import format_bytes
from ..measure import system
from ..subjects.base import Side
from ..subjects.onnx.counting.count import count
from ..subjects.onnx.model.inputs import Feeds, resolve
from ..subjects.onnx.runtime.files import Files
from ..subjects.onnx.subject import OnnxSubject
from . import twin
from .baseline import store
from .baseline.document import Baseline
from .code.revisions import Revisions

_LEAST_LIMIT_BYTES = 4 << 30
_LIMIT_FACTOR = 8
_MOST_SHELVED_BYTES, _MOST_SHELVED = 1 << 30, 16


def _stored_bytes(files: Files) -> int:
    return sum(stored.nbytes for stored in files.model.stored.values())


class Shelf:
    """It holds the files of the twins used last, and the old revisions of calls, until it is closed."""

    def __init__(self) -> None:
        self._files: dict[tuple[bytes, bool], Files] = {}
        self._listed: dict[Path, list[store.Listed]] = {}
        self._revisions: Revisions | None = None

    def baselines_in(self, folder: Path) -> list[store.Listed]:
        """As they were when first asked for. Nothing is written before the run ends."""
        if folder not in self._listed:
            self._listed[folder] = list(store.scan(folder, set()))
        return self._listed[folder]

    def revisions(self, root: Path) -> Revisions:
        self._revisions = self._revisions or Revisions(root)
        return self._revisions

    def open(
        self,
        content: bytes,
        beside: Side,
        settings: Settings,
        kind: TwinKind,
        *,
        external_data: bool | None = None,
        python: str | None = None,
    ) -> OnnxSubject:
        """The twin as a subject that can run `beside` another, until the next is opened.

        If `external_data` is unknown, it is stored as that one is. Raises ValueError if the twin cannot be used.
        """
        subject = beside.subject
        if not isinstance(subject, OnnxSubject):
            raise ValueError("it is a graph, and the test no longer measures one")
        external_data = subject.files.external_data if external_data is None else external_data
        key = hashlib.sha256(content).digest(), external_data
        files = self._files.pop(key, None) or Files(twin.load(content, _limit(beside), kind), external_data)
        self._make_room(_stored_bytes(files))
        self._files[key] = files
        return replace(subject, files=files, settings=settings, python=python)

    def _make_room(self, wanted_bytes: int) -> None:
        def is_full() -> bool:
            held_bytes = sum(map(_stored_bytes, self._files.values()))
            return len(self._files) >= _MOST_SHELVED or held_bytes + wanted_bytes > _MOST_SHELVED_BYTES

        while self._files and is_full():
            self._files.pop(next(iter(self._files))).close()

    def close(self) -> None:
        if self._revisions:
            self._revisions.close()
        while self._files:
            self._files.popitem()[1].close()


def _limit(beside: Side) -> int:
    """The most that a twin may make us allocate: far more than the model in hand needs."""
    assert isinstance(beside.subject, OnnxSubject)
    return max(_LEAST_LIMIT_BYTES, _LIMIT_FACTOR * (_stored_bytes(beside.subject.files) + beside.counts.memory_bytes))


def check_size(drawn: OnnxSubject, beside: Side) -> None:
    """Raises ValueError unless the twin can take the other side's inputs."""
    assert isinstance(beside.case, Feeds)
    if {drawn.model.names[tensor] for tensor in drawn.model.required_inputs} - set(beside.case.types):
        raise ValueError("it does not match the baseline's inputs")
    _check_memory(drawn, beside.case, _limit(beside))


def _check_memory(drawn: OnnxSubject, case: Feeds, limit: int) -> None:
    """A few bytes can ask for any memory."""
    found = count(drawn.model, case, "input", drawn.root)
    largest = max((prod(shape) for op in found.ops for shape in op.output_shapes if shape), default=0)
    if max(found.memory_bytes, largest) > limit:
        raise ValueError(f"it would need more memory than the limit of {format_bytes(limit)}")


def lone_twin(content: bytes, baseline: Baseline, today: Settings, name: str) -> Side:
    """A twin with no model beside it, on generated inputs of the recorded shapes. Raises ValueError."""
    limit = max(_LEAST_LIMIT_BYTES, system.total_bytes() // 2)
    model = replace(twin.load(content, limit, baseline.twin), name=name)
    if [node.op_type for node in model.nodes] != [op.op_type for op in baseline.counts.ops]:
        raise ValueError("it does not match the baseline's ops")
    settings = today if baseline.committed is None else today.as_recorded(baseline.committed)
    subject = OnnxSubject(Files(model, bool(baseline.external_data)), settings, Path())
    case = resolve(model, {each.name: each.shape for each in baseline.counts.inputs})
    _check_memory(subject, case, limit)
    return Side(subject, case, replace(baseline.counts, model=name))
