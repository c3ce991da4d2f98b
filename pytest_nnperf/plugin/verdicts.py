"""One call of the fixture: what it is compared with, and what an update would write."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from ..core.checks import Comparison, Part, Record
from ..core.files import relative_to
from ..core.progress import Progress
from ..core.serial import to_plain
from ..core.settings import Settings
from ..gate import update
from ..gate.run import Finding, GroupFindings, baseline_of, check_group
from ..gate.sides import open_group
from ..gate.validation import TwinValidation, validate
from ..references import recorded
from ..references.baseline.store import Update
from ..references.recorded import BaselineSlot
from ..references.reference import Reference
from ..references.reproduction import Reproduction
from ..subjects.base import Side, SubjectGroup
from ..subjects.given import SubjectArguments
from ..subjects.runners import Interpreter
from . import markers
from .collected import Collected
from .flags import COLLECTED, MODE
from .outcome import STATE, Measurement, identify, relative_file

if TYPE_CHECKING:
    from ..history.against import MergeBaseLookup
    from ..subjects.call.hosted import Origin


class FixtureCall:
    """One call of the fixture. Whatever it opens is closed with `stack`."""

    def __init__(
        self, item: pytest.Item, name: str | None, settings: Settings, stack: contextlib.ExitStack, progress: Progress
    ) -> None:
        self._item, self._settings, self._stack, self._progress = item, settings, stack, progress
        self._mode, self._root = item.config.stash[MODE], item.config.rootpath
        collected = item.config.pluginmanager.get_plugin(COLLECTED)
        assert isinstance(collected, Collected)
        folder = self._root / settings.baseline_dir
        self._slot = BaselineSlot(self._root, folder, identify(item), name, collected.is_gone, self._origin, progress)

    def entry(self, given: SubjectArguments, reference: Any) -> Measurement:
        new = self._open(given)
        if not self._mode.timed:
            return self._entry(self._check(new, None).comparison)
        if reference is not None:
            old = self._open(replace(given, source=reference, is_old=True))
            in_old_python = Reproduction(Interpreter(self._settings.baseline_python)).applied_to
            found = self._check(new, Reference.of_sides(old.parts, new, in_old_python))
            return self._with_base(self._entry(found.comparison, old.main.subject.name), found, new)
        if not self._settings.baseline:
            return self._without_a_baseline(new)
        found = self._check(new, baseline_of(new, self._slot, self._mode.cache))
        return self._with_base(self._baseline_entry(found, new), found, new)

    def _origin(self, *, is_reference: bool = False) -> Origin:
        from .rerun.origin import origin_of

        def timings(comparison: Comparison) -> dict[str, Any]:
            parts = comparison.parts or [Part("", comparison)]
            return {part.label: to_plain(part.comparison.result.timing) for part in parts}

        earlier = {each.record.name or "": timings(each.record.comparison) for each in self._item.stash[STATE].entries}
        origin = origin_of(self._item, self._slot.name, earlier, is_reference=is_reference)
        return self._mode.cache.revisions(self._root).in_working_tree(origin)

    def _open(self, given: SubjectArguments) -> SubjectGroup:
        """Loads and counts the subject. One that is to be timed learns how a worker can make it again."""
        group = self._stack.enter_context(open_group(given, self._settings, self._root))
        origin = cache(partial(self._origin, is_reference=given.is_old))

        def in_test(side: Side) -> Side:
            return side._replace(subject=side.subject.in_test(lambda: origin().of_part(side.part)))

        return replace(group, parts=tuple(map(in_test, group.parts))) if self._mode.timed else group

    def _check(self, new: SubjectGroup, references: Sequence[Reference] | None) -> GroupFindings:
        mode, budgets = self._mode, markers.budgets_for(self._item)
        may_become_a_page = any(path.suffix.lower() != ".md" for path in mode.reports)
        flags = {"timed": mode.timed, "is_updating": mode.update, "is_reported": may_become_a_page}
        return check_group(new, references, self._progress, budgets, **flags)

    def _entry(self, comparison: Comparison, against: str = "") -> Measurement:
        item = self._item
        location = f"{relative_file(item.config, item.path)}:{(item.location[1] or 0) + 1}"
        return Measurement(
            Record(comparison, item.nodeid, self._slot.name, against=against, location=location),
            self._fails(comparison),
        )

    def _fails(self, comparison: Comparison) -> bool:
        return any(each.kind == "budget" or not self._mode.update for each in comparison.failures)

    def _baseline_entry(self, found: GroupFindings, new: SubjectGroup) -> Measurement:
        slot, references = self._slot, [each.situation.reference for each in found.parts]
        moved_from = next(filter(None, (each.moved_from for each in references)), None)
        entry = self._entry(found.comparison, moved_from or slot.shown)
        entry.folder = self._settings.baseline_dir
        if self._mode.update:
            entry.update = None if entry.fails else self._update(found.parts, new)
        elif all(each.old.gap.update_helps for each in references if each.old.gap):  # Else it would accept it unseen.
            file = relative_to(self._item.path, self._item.config.invocation_params.dir)
            command = self._mode.update_command(f"{file}::{slot.test.partition('::')[2]}")
            entry.record = replace(entry.record, accept=command)
        return entry

    def _update(self, findings: Sequence[Finding], new: SubjectGroup) -> Update | None:
        """The files to write. The parts share one twin, so all are validated if any must be."""
        drafts = [update.draft(finding, self._slot, side) for finding, side in zip(findings, new.parts, strict=True)]
        reference = findings[0].situation.reference
        repairs = self._against_parents(new) if reference.is_damaged and reference.missing else []
        validations = (
            list(map(self._validate, findings, new.parts))
            if any(map(update.needs_validation, findings, drafts))
            else None
        )
        planned = update.plan_update(findings, drafts, validations, new.grouping.main_index)
        return planned and replace(planned, summary="; ".join([planned.summary, *repairs]))

    def _validate(self, finding: Finding, new: Side) -> TwinValidation:
        return validate(new, finding.evidence, self._root, self._mode.cache, self._progress)

    def _against_parents(self, new: SubjectGroup) -> list[str]:
        """What repairing a conflict accepts."""
        from ..history import conflicts

        cache, told = self._mode.cache, []
        for label, parent in conflicts.parents(self._slot, cache.revisions(self._root).project).items():
            found = check_group(new, recorded.from_stored(parent, self._slot, new, cache), self._progress).parts
            moved = {side.part: update.what_moved(each.comparison) for side, each in zip(new.parts, found, strict=True)}
            told.append(f"against {label} it accepts {update.summary(moved) or 'no change'}")
        return told or ["nothing was compared, as the old baseline cannot be read"]

    def _at_base(self, revision: str, new: SubjectGroup) -> MergeBaseLookup:
        from ..history import against

        measured = [each.record.name for each in self._item.stash[STATE].entries]
        return against.find(revision, self._slot, new, measured, self._mode.cache)

    def _with_base(self, entry: Measurement, found: GroupFindings, new: SubjectGroup) -> Measurement:
        if not self._settings.against:
            return entry
        from ..history import against

        base, references = self._at_base(self._settings.against, new)
        own = found.comparison
        if references and all(map(Reference.is_same_as, references, (x.situation.reference for x in found.parts))):
            base = replace(base, comparison=own)
        elif references:
            base = replace(base, comparison=check_group(new, references, self._progress).comparison)
        own = against.with_gaps_of(against.with_parity_of(own, base), base)
        accepted = against.accepted(None if self._mode.update else own, base)
        entry.record = replace(entry.record, comparison=own, base=base, accepted=accepted)
        entry.fails = self._fails(own) or (bool(accepted) and "accepted" in own.fail_on and not self._mode.update)
        return entry

    def _without_a_baseline(self, new: SubjectGroup) -> Measurement:
        """Checks a test that has `baseline` off. It can accept nothing, so it must pass against any merge base."""
        if not self._settings.against:
            return self._entry(self._check(new, None).comparison)
        from ..history import against

        base, references = self._at_base(self._settings.against, new)
        comparison = self._check(new, references).comparison
        if not references:
            comparison = against.with_gaps_of(comparison, base)
        elif base.note:
            comparison, base = replace(comparison, notes=(base.note, *comparison.notes)), replace(base, note="")
        entry = self._entry(comparison, base.revision if references else "")
        entry.record = replace(entry.record, base=base)
        return entry
