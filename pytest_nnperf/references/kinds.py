"""What a subject is compared with, or why there is nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.results import Result
from ..core.settings import Settings
from ..core.units import some_of
from ..subjects.base import Side, SubjectGroup
from .baseline.document import Baseline


@dataclass(frozen=True)
class Unwanted:
    """Only budgets are checked."""


@dataclass(frozen=True)
class Unrecorded:
    """There is no baseline yet."""

    lack: str
    candidates: tuple[str, ...] = ()
    """The baselines that the test may have had under another name, if there are several."""

    @property
    def doubt(self) -> str:
        return f"it is ambiguous which of these it was renamed from: {some_of(self.candidates)}"

    @property
    def message(self) -> str:
        if not self.candidates:
            return self.lack
        return f"{self.lack} It may be a moved test, but {self.doubt}. Move the right one there, with its twin."


@dataclass(frozen=True)
class Damaged:
    """A baseline, or its twin, is there and cannot be used."""

    message: str


@dataclass(frozen=True)
class NoTwin:
    reason: str
    """A clause, such as "its outputs are not finite"."""


@dataclass(frozen=True)
class SameCode:
    """No file that a call's test imports or reads has changed."""

    untimed: str = ""
    """Set if the baseline was committed with later code than was recorded, so that no commit has the recorded code."""


@dataclass(frozen=True)
class NoOldCode:
    """A call has changed, and its old code cannot be had or does not run."""

    message: str
    update_helps: bool = True


@dataclass(frozen=True)
class Other:
    """Another subject, or only its counts."""

    counts: Result
    side: Side | None = None
    settings: Settings | None = None
    """How it runs, if it can be run. An `InferenceSession` has its own."""
    is_of_the_same_kind: bool = True
    """False for a graph beside a call, which name their inputs differently."""
    is_revision: bool = False
    """Whether it is the same test at another commit. Every check then counts, as against a baseline."""
    notes: tuple[str, ...] = ()
    baselines: tuple[Baseline, Baseline] | None = None
    """The old and the new side's, if they stand in for the real models."""

    @classmethod
    def of(cls, side: Side, beside: Side) -> Other:
        return cls(side.counts, side, side.subject.settings, side.subject.is_call == beside.subject.is_call)

    @classmethod
    def for_parts(cls, olds: Sequence[Side], new: SubjectGroup, **fields: Any) -> list[Other | Unwanted]:
        """A part that the old side lacks is compared with nothing."""
        found = {side.part: side for side in olds}
        return [
            replace(cls.of(found[each.part], each), **fields) if each.part in found else Unwanted()
            for each in new.parts
        ]


@dataclass(frozen=True)
class Recorded:
    baseline: Baseline
    counts: Result
    """By today's rules, if they could be applied."""
    old: Side | NoTwin | Damaged | SameCode | NoOldCode
    """A graph's twin, or a call's old code."""
    twin_content: bytes | None = None
    ungated: Mapping[str, str] = field(default_factory=dict)
    """The reason for each count that is only reported."""
    not_comparable: str = ""
    """Why its counts cannot be compared with today's at all. Usually empty."""
    notes: tuple[str, ...] = ()
    moved_from: str | None = None
    """Where the baseline is, if that is under an earlier name of the test."""
    dropped: tuple[str, ...] = ()
    """The sizes or phases that its file has, and the test no longer measures."""


Reference = Unwanted | Unrecorded | Damaged | Other | Recorded
