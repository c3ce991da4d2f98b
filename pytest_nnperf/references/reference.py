"""What a subject is compared with. The gate reads these fields, and never asks where they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ..core.checks import ChangedFile
from ..core.results import Result
from ..core.settings import Settings
from ..subjects.base import Side, SubjectGroup
from ..subjects.call.interface import Call
from .baseline.document import Baseline

CAUSE = "\0"
"""Stands for the error of an old side that turns out not to run."""


class Gap(NamedTuple):
    """Something that the old side lacks."""

    reason: str
    """A clause, such as "its outputs are not finite"."""
    fix: str
    """One or more sentences."""
    allows_stored_time: bool = False
    """Whether this machine's stored time may stand in for a replay."""
    update_helps: bool = True


class OldOutputs(Enum):
    """What the values that an old side computes are worth."""

    SAME = auto()
    """They are known to be the new side's."""
    REAL = auto()
    DRAWN = auto()
    """The baseline does not hold the real weights."""


class Differences(NamedTuple):
    """How an old side's code and environment differ from today's."""

    files: tuple[ChangedFile, ...] = ()
    outdated: tuple[str, ...] = ()
    """A clause for each package or ignored file that is no longer the recorded one."""
    has_own_packages: bool = False
    """Whether another interpreter or old packages run it."""
    modules: tuple[str, ...] = ()
    """The top-level modules of the packages in which it differs from the new side."""


@dataclass(frozen=True)
class OldSide:
    """What runs beside the new side: a twin, the same model with old settings, a git revision or another subject."""

    side: Side | None = None
    """None if nothing can run. `gap` then says why, unless only counts were asked for."""
    gap: Gap | None = None
    not_reproduced: Gap | None = None
    """What was recorded and cannot be had again. A regression in that would go undetected."""
    fallback: OldSide | None = None
    """What is left if `side` does not run. Its gaps hold `CAUSE`. With None, that is an error of the test."""
    is_same_model: bool = False
    """Whether it is the very model that the new side is, perhaps with other settings or inputs."""
    unchanged: str = ""
    """If a replay would run the same thing twice, a sentence that says so."""
    outputs: OldOutputs = OldOutputs.REAL
    factors: Mapping[str, float] = field(default_factory=dict)
    """For start-up and for memory, the real model's value divided by the twin's."""
    differences: Differences = field(default_factory=Differences)
    notes: tuple[str, ...] = ()

    def after_failure(self, cause: str) -> OldSide | None:
        def filled(gap: Gap | None) -> Gap | None:
            return gap and gap._replace(
                reason=gap.reason.replace(CAUSE, cause.rstrip(".")), fix=gap.fix.replace(CAUSE, cause)
            )

        return (old := self.fallback) and replace(old, gap=filled(old.gap), not_reproduced=filled(old.not_reproduced))

    def with_changed_files(self, files: Iterable[ChangedFile]) -> OldSide:
        return replace(self, differences=self.differences._replace(files=tuple(files)))

    def with_counts(self, counts: Result) -> OldSide:
        side, fallback = self.side and self.side._replace(counts=counts), self.fallback
        return replace(self, side=side, fallback=fallback and fallback.with_counts(counts))

    def with_details(self, counts: Result) -> Result:
        """The old counts with what only a page needs, and a baseline does not store."""
        return counts


class BaselineFile(NamedTuple):
    """What was found where a test keeps its baseline. It is empty if the old side does not come from one."""

    baseline: Baseline | None = None
    missing: str = ""
    """Why a baseline that the test needs is absent or cannot be used."""
    is_damaged: bool = False
    """Whether the file or its twin is there and cannot be used."""
    ambiguity: str = ""
    """A clause, if the test may have had any of several baselines under an earlier name."""
    moved_from: str | None = None
    """Where the file is, if that is under an earlier name of the test."""
    dropped: tuple[str, ...] = ()
    """The sizes or phases that it has, and the test no longer measures."""


class InputMatch(Enum):
    """How the two sides' inputs must agree."""

    BY_NAME = auto()
    BY_TYPE = auto()
    """A model file is compared with a Python callable, so only types and shapes count."""
    NONE = auto()
    """Another comparison covers today's inputs, so this one only asks if the test has got slower."""


@dataclass(frozen=True)
class Reference:
    """The old counts and the old side. With no field set, only budgets are checked."""

    counts: Result | None = None
    """By today's counting rules, if they could be applied."""
    old: OldSide = field(default_factory=OldSide)
    settings: Settings | None = None
    """How the old side runs, if that may differ from how the new side does."""
    file: BaselineFile = field(default_factory=BaselineFile)
    inputs: InputMatch = InputMatch.BY_NAME
    has_same_graph: bool = False
    ungated: Mapping[str, str] = field(default_factory=dict)
    """The reason for each count that is only reported."""
    twins_finite: tuple[Mapping[str, bool], Mapping[str, bool]] | None = None
    """If both sides are twins, whose outputs are not the models': whether each old and each new one was finite."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of_sides(cls, olds: SubjectGroup, new: SubjectGroup, finish: Callable[[OldSide], OldSide]) -> list[Reference]:
        """For each part of `new`, the old side of the same label. A part that has none is compared with nothing.

        `finish` gives each its interpreter, and says what it lacks.
        """

        def of(side: Side) -> Reference:
            if not (old := olds.part(side.part)):
                return cls()
            is_alike = isinstance(old.subject, Call) == isinstance(side.subject, Call)
            inputs = InputMatch.BY_NAME if is_alike else InputMatch.BY_TYPE
            return cls(old.counts, finish(OldSide(old)), old.subject.settings, inputs=inputs)

        return list(map(of, new.parts))

    def between_twins(self, old: Baseline, new: Baseline) -> Reference:
        """A copy for comparing the twins of two baselines."""
        # The factors were measured at different times, so they may only loosen a check.
        names = old.twin_factors | new.twin_factors
        factors = {name: max(1, old.twin_factors.get(name, 1) / (new.twin_factors.get(name) or 1)) for name in names}
        return replace(self, old=replace(self.old, factors=factors), twins_finite=(old.finite or {}, new.finite or {}))
