"""One call of the fixture: what it is compared with, and what an update would write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from ..core.checks import Comparison, Record
from ..core.files import relative_to
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate import update
from ..gate.run import Finding, GroupFindings, baseline_of, check_group
from ..gate.validation import TwinValidation, validate
from ..references import recorded
from ..references.baseline.store import Update
from ..references.recorded import BaselineSlot
from ..references.reference import Reference
from ..references.reproduction import Reproduction
from ..subjects.base import Side, SubjectGroup
from ..subjects.runners import Interpreter, Origin, SideSpec
from . import markers
from .collected import Collected
from .flags import COLLECTED, MODE
from .outcome import Measurement, identify, relative_file

if TYPE_CHECKING:
    from ..history.against import MergeBaseLookup


def origin_of(item: pytest.Item, name: str | None, files: tuple[str, ...]) -> Origin:
    """How a session reaches a call of the fixture. `files` are the test files that it collects beside this one's."""
    mode, threads = item.config.stash[MODE], item.config.stash[MODE].settings.thread_count
    scheduler = mode.cache.revisions(item.config.rootpath).scheduler
    return Origin(scheduler, SideSpec(mode.launch, files, threads), "", None).of_test(identify(item), name)


class FixtureCall:
    """One call of the fixture. `earlier_names` are those of the test's calls before it."""

    def __init__(
        self,
        item: pytest.Item,
        name: str | None,
        settings: Settings,
        earlier_names: Sequence[str | None],
        progress: Progress,
        files: tuple[str, ...] = (),
    ) -> None:
        self._item, self._settings, self._earlier_names, self._progress = item, settings, earlier_names, progress
        self._mode, self._root = item.config.stash[MODE], item.config.rootpath
        collected = item.config.pluginmanager.get_plugin(COLLECTED)
        assert isinstance(collected, Collected)
        folder, origin = self._root / settings.baseline_dir, partial(origin_of, item, name, files)
        self._slot = BaselineSlot(self._root, folder, identify(item), name, collected.is_gone, origin, progress)

    def entry(self, new: SubjectGroup, old: SubjectGroup | None = None) -> Measurement:
        """`old` is its `reference=`."""
        if not self._mode.timed:
            return self._entry(self._check(new, None).comparison)
        if old:
            in_old_python = Reproduction(Interpreter(self._settings.baseline_python)).applied_to
            found = self._check(new, Reference.of_sides(old.parts, new, in_old_python))
            return self._with_base(self._entry(found.comparison, old.main.subject.name), found, new)
        if not self._settings.baseline:
            return self._without_a_baseline(new)
        found = self._check(new, baseline_of(new, self._slot, self._mode.cache))
        return self._with_base(self._baseline_entry(found, new), found, new)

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

        return against.find(revision, self._slot, new, self._earlier_names, self._mode.cache)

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
