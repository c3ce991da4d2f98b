"""How far the packages, the variables and the ignored files of an old side could be had again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..core.units import some_of
from ..subjects.runners import OURS, Interpreter
from .reference import CAUSE, Gap, OldOutputs, OldSide

OR_UPDATE = "To accept the change without measuring it, record the baseline again."
NAME_A_PYTHON = "Name an interpreter that has the old versions with --nnperf-baseline-python."
NOT_INSTALLED = "not installed"
_MAX_NAMED = 8


class Change(NamedTuple):
    """A package with its two versions, a variable with its two values, or a file that git ignores with its two digests.

    With no name, it stands for whatever files a failed `prepare` would have made.
    """

    name: str
    then: str
    now: str
    is_file: bool = False
    is_variable: bool = False

    def __str__(self) -> str:
        if not self.name:
            return "prepare failed"
        return f"the ignored file {self.name} has changed" if self.is_file else f"{self.name} {self.then} -> {self.now}"


def listed(changes: Sequence[Change]) -> str:
    return some_of([*map(str, changes)], _MAX_NAMED)


@dataclass(frozen=True)
class Reproduction:
    interpreter: Interpreter = OURS
    changed: tuple[Change, ...] = ()
    """How today's packages, variables or files differ from the old ones."""
    lacking: tuple[Change, ...] = ()
    """Those of the changes that the old side has too, so that a replay cannot show them."""
    fix: str = ""
    modules: tuple[str, ...] = ()
    """The top-level modules of the packages in which the two sides differ."""
    notes: tuple[str, ...] = ()
    way_to_accept: str = OR_UPDATE

    @property
    def gap(self) -> Gap | None:
        return Gap(listed(self.lacking), f"{self.fix} {self.way_to_accept}".strip()) if self.lacking else None

    def combined(self, other: Reproduction) -> Reproduction:
        """Adds another's files or variables."""
        return replace(
            self,
            interpreter=self.interpreter._replace(variables=self.interpreter.variables + other.interpreter.variables),
            changed=self.changed + other.changed,
            lacking=self.lacking + other.lacking,
            fix=" ".join(each.fix for each in (self, other) if each.lacking),
            notes=self.notes + other.notes,
        )

    def until(self, later: Reproduction) -> Reproduction:
        """The changes from this revision to a later one. Whatever both lack alike is no difference between them."""
        thens, nows = ({each.name: each.then for each in side.changed} for side in (self, later))
        every = {each.name: each for each in (*later.changed, *later.lacking, *self.changed, *self.lacking)}
        spans = (x._replace(then=thens.get(name, x.now), now=nows.get(name, x.now)) for name, x in every.items())
        changed = tuple(each for each in spans if each.then != each.now)
        names = {each.name for each in (*self.lacking, *later.lacking)}
        return Reproduction(
            changed=changed,
            lacking=tuple(each for each in changed if each.name in names),
            fix=self.fix if self.lacking else later.fix,
            modules=tuple({*self.modules, *later.modules}),
            notes=self.notes,
        )

    def _comparison_notes(self) -> Iterator[str]:
        compared = [each for each in self.changed if each not in self.lacking]
        if packages := [each for each in compared if not (each.is_file or each.is_variable)]:
            yield f"Packages changed, and each side ran with its own: {listed(packages)}."
        if variables := [each for each in compared if each.is_variable]:
            yield f"Environment variables changed, and each side ran with its own: {listed(variables)}."
        if files := [each.name for each in compared if each.is_file]:
            yield f"Ignored files changed, and prepare gave the old side its own: {some_of(files)}."

    def without_old_packages(self, cause: str) -> Reproduction | None:
        """What to try if the old side does not run. None if it has today's packages and variables.

        If it needs a package that was hidden from it, as today's tests may, both sides have that package.
        """
        if (plain := Interpreter(self.interpreter.python)) == self.interpreter:
            return None
        if self.interpreter.hidden:
            changed = tuple(each for each in self.changed if each.then != NOT_INSTALLED)
            return replace(self, interpreter=self.interpreter._replace(hidden=()), changed=changed)
        lacking = tuple(each for each in self.changed if not each.is_file or each in self.lacking)
        fix = f"The old side does not run with its own packages and variables. {cause} {NAME_A_PYTHON}"
        return Reproduction(plain, self.changed, lacking, fix, way_to_accept=self.way_to_accept)

    def applied_to(self, old: OldSide) -> OldSide:
        """The old side with this interpreter, and with what it lacks."""
        plainer = self.without_old_packages(CAUSE)
        remaining = old.fallback and replace(self, notes=()).applied_to(old.fallback)
        gaps = [gap for gap in (old.not_reproduced, self.gap) if gap]
        differences = old.differences._replace(outdated=(*old.differences.outdated, *map(str, self.changed)))
        applied = replace(
            old,
            not_reproduced=Gap(", ".join(x.reason for x in gaps), " ".join(x.fix for x in gaps)) if gaps else None,
            differences=differences,
            notes=(*old.notes, *(self._comparison_notes() if old.side else ()), *self.notes),
            fallback=plainer.applied_to(old) if plainer else remaining,
        )
        if old.side is None or self.interpreter == OURS:
            return applied
        side = old.side.with_interpreter(self.interpreter)
        outputs = OldOutputs.REAL if old.outputs is OldOutputs.SAME else old.outputs
        differences = differences._replace(has_own_packages=True, modules=self.modules)
        return replace(applied, side=side, unchanged="", outputs=outputs, differences=differences)
