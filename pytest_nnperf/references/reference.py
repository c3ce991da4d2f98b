"""What a subject is compared with. The gate reads these fields, and never asks where they came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.checks import ChangedFile
from ..core.results import Result
from ..core.settings import Settings
from ..subjects.base import Side, SubjectGroup
from ..subjects.call.subject import Call
from .baseline.document import Baseline

CAUSE = "\0"
"""Stands for the error of an old side that turns out not to run."""


class Gap(NamedTuple):
    """Something that the old side lacks."""

    reason: str
    """A clause, such as "its outputs are not finite"."""
    fix: str
    """One or more sentences."""
    stored_time_serves: bool = False
    """Whether this machine's stored time may stand in for a replay."""
    update_helps: bool = True


@dataclass(frozen=True)
class OldSide:
    """What runs beside the new side: a twin, the same model with old settings, a git revision or another subject."""

    side: Side | None = None
    """None if nothing can run. `gap` then says why, unless only counts were asked for."""
    gap: Gap | None = None
    not_reproduced: Gap | None = None
    """What was recorded and cannot be had again. A regression in that would go undetected."""
    is_same_model: bool = False
    """Whether it is the very model that the new side is, perhaps with other settings or inputs."""
    unchanged: str = ""
    """If a replay would run the same thing twice, a sentence that says so."""
    has_real_weights: bool = True
    has_same_outputs: bool = False
    """Whether its outputs are known to be the new side's."""
    factors: Mapping[str, float] = field(default_factory=dict)
    """For start-up and for memory, the real model's value divided by the twin's."""
    notes: tuple[str, ...] = ()
    has_own_packages: bool = False
    """Whether another interpreter or old packages run it."""
    changed_modules: tuple[str, ...] = ()
    """The top-level modules of the packages in which it differs from the new side."""
    outdated: tuple[str, ...] = ()
    """A clause for each package or ignored file that is no longer the recorded one."""
    changed_files: tuple[ChangedFile, ...] = ()
    fallback: OldSide | None = None
    """What is left if `side` does not run. Its gaps hold `CAUSE`. With None, that is an error of the test."""

    def after_failure(self, cause: str) -> OldSide | None:
        def told(gap: Gap | None) -> Gap | None:
            return gap and gap._replace(
                reason=gap.reason.replace(CAUSE, cause.rstrip(".")), fix=gap.fix.replace(CAUSE, cause)
            )

        return (old := self.fallback) and replace(old, gap=told(old.gap), not_reproduced=told(old.not_reproduced))

    def with_counts(self, counts: Result) -> OldSide:
        side, fallback = self.side and self.side._replace(counts=counts), self.fallback
        return replace(self, side=side, fallback=fallback and fallback.with_counts(counts))

    def with_details(self, counts: Result) -> Result:
        """The old counts with what only a page needs, and a baseline does not store."""
        return counts


@dataclass(frozen=True)
class Reference:
    """The old counts and the old side. With no field set, only budgets are checked."""

    counts: Result | None = None
    """By today's counting rules, if they could be applied."""
    old: OldSide = field(default_factory=OldSide)
    settings: Settings | None = None
    """How the old side runs, if that may differ from how the new side does."""
    missing: str = ""
    """Why a baseline that the test needs is absent or cannot be used."""
    is_damaged: bool = False
    """Whether its baseline or its twin is there and cannot be used."""
    ambiguity: str = ""
    """A clause, if the test may have had any of several baselines under an earlier name."""
    names_inputs_alike: bool = True
    """False if a model file is compared with a Python callable. Their inputs are matched by type and shape alone."""
    may_have_other_inputs: bool = False
    """Whether another comparison covers today's inputs, so that this one only asks if the test has got slower."""
    finite: Mapping[str, bool] | None = None
    """Whether each old output was finite, if that was recorded."""
    new_finite: Mapping[str, bool] | None = None
    """The same for the new side, if that is a twin too. A twin's outputs are not the real model's."""

    baseline: Baseline | None = None
    """The file that it was read from. The fields below describe that."""
    has_same_graph: bool = False
    ungated: Mapping[str, str] = field(default_factory=dict)
    """The reason for each count that is only reported."""
    notes: tuple[str, ...] = ()
    moved_from: str | None = None
    """Where the baseline is, if that is under an earlier name of the test."""
    dropped: tuple[str, ...] = ()
    """The sizes or phases that its file has, and the test no longer measures."""

    @classmethod
    def of_sides(
        cls, olds: Sequence[Side], new: SubjectGroup, finish: Callable[[OldSide], OldSide], **fields: Any
    ) -> list[Reference]:
        """For each part of `new`, the old side of the same label. A part that has none is compared with nothing.

        `finish` gives each its interpreter, and says what it lacks.
        """

        def of(old: Side, beside: Side) -> Reference:
            alike = isinstance(old.subject, Call) == isinstance(beside.subject, Call)
            return cls(old.counts, finish(OldSide(old)), old.subject.settings, names_inputs_alike=alike, **fields)

        found = {side.part: side for side in olds}
        return [of(found[each.part], each) if each.part in found else cls() for each in new.parts]

    def between_twins(self, old: Baseline, new: Baseline) -> Reference:
        """A copy for comparing the twins of two baselines."""
        # The factors were measured at different times, so they may only loosen a check.
        names = old.twin_factors | new.twin_factors
        factors = {name: max(1, old.twin_factors.get(name, 1) / (new.twin_factors.get(name) or 1)) for name in names}
        return replace(self, old=replace(self.old, factors=factors), finite=old.finite, new_finite=new.finite or {})
