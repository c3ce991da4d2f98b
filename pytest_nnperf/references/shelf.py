"""Twins as subjects. One drawn twin serves every test of a run that uses the same graph."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.settings import Settings, TwinKind
from ..core.units import format_bytes
from ..subjects.base import Side
from ..subjects.onnx.counting.count import count
from ..subjects.onnx.model.inputs import Feeds
from ..subjects.onnx.runtime.files import Files
from ..subjects.onnx.subject import OnnxSubject
from . import twin

if TYPE_CHECKING:
    from .code.old_side import Revisions

_LEAST_LIMIT_BYTES = 4 << 30
_LIMIT_FACTOR = 8
_MOST_SHELVED_BYTES, _MOST_SHELVED = 1 << 30, 16


def _stored_bytes(files: Files) -> int:
    return sum(stored.nbytes for stored in files.model.stored.values())


class Shelf:
    """It holds the files of the twins used last, and the old revisions of calls, until it is closed."""

    def __init__(self) -> None:
        self._files: dict[tuple[bytes, bool], Files] = {}
        self._revisions: Revisions | None = None

    def revisions(self, root: Path) -> Revisions:
        from .code.old_side import Revisions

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
    """Raises ValueError unless the twin can take the other side's inputs. A few bytes can ask for any memory."""
    model, case = drawn.model, beside.case
    assert isinstance(case, Feeds)
    if {model.names[tensor] for tensor in model.required_inputs} - set(case.types):
        raise ValueError("it does not match the baseline's inputs")
    found = count(model, case, "input", drawn.root)
    largest = max((prod(shape) for op in found.ops for shape in op.output_shapes if shape), default=0)
    if max(found.memory_bytes, largest) > _limit(beside):
        raise ValueError(f"it would need more memory than the limit of {format_bytes(_limit(beside))}")
