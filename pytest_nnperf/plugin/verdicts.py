"""One call of the fixture: what it is compared with, and what an update would write."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.checks import Comparison, Record
from ..core.progress import Progress
from ..core.serial import to_plain
from ..core.settings import Settings
from ..gate import update
from ..gate.plan import Situation
from ..gate.proof import NOT_RUN, Proof, prove, prove_call
from ..gate.run import Finding, beside_baseline, check, compared_with
from ..gate.sides import open_side
from ..references import recorded
from ..references.baseline.store import Update
from ..references.kinds import Damaged, NoOldCode, Other, Recorded, Unwanted
from ..references.recorded import Slot
from ..subjects.base import Side
from ..subjects.loading import Given
from . import markers
from .collected import Collected
from .flags import COLLECTED, MODE
from .outcome import STATE, Entry, identify, relative_file

if TYPE_CHECKING:
    from ..subjects.call.hosted import Origin


class Verdicts:
    """Whatever it opens is closed with `stack`."""

    def __init__(
        self, item: pytest.Item, name: str | None, settings: Settings, stack: contextlib.ExitStack, progress: Progress
    ) -> None:
        self._item, self._settings, self._stack, self._progress = item, settings, stack, progress
        self._mode, self._root = item.config.stash[MODE], item.config.rootpath
        collected = item.config.pluginmanager.get_plugin(COLLECTED)
        assert isinstance(collected, Collected)
        self._slot = Slot(self._root, self._root / settings.baseline_dir, identify(item), name, collected.is_gone)

    def entry(self, given: Given, reference: Any) -> Entry:
        new, budgets, timed = self._open(given), markers.budgets_for(self._item), self._mode.timed
        situation = Situation(new.counts, new.subject.settings, Unwanted(), budgets, timed)
        if not timed:
            return self._entry(self._check(situation, new).comparison)
        if reference is not None:
            old = self._open(replace(given, source=reference, is_old=True))
            finding = self._check(replace(situation, reference=Other.of(old, new)), new)
            return self._with_base(self._entry(finding.comparison, old.subject.name), finding, new)
        if not self._settings.baseline:
            return self._without_a_baseline(situation, new)
        finding = self._check(beside_baseline(new, self._slot, self._mode.shelf, budgets), new)
        return self._with_base(self._baseline_entry(finding, new), finding, new)

    def _origin(self, *, is_reference: bool = False) -> Origin:
        from .rerun.origin import origin_of

        earlier = (entry.record for entry in self._item.stash[STATE].entries)
        timings = {each.name or "": to_plain(each.comparison.result.timing) for each in earlier}
        origin = origin_of(self._item, self._slot.name, timings, is_reference=is_reference)
        return self._mode.shelf.revisions(self._root).in_working_tree(origin)

    def _open(self, given: Given) -> Side:
        """A call that is to be timed learns how a worker can make it again."""
        side = self._stack.enter_context(open_side(given, self._settings, self._root))
        if not (self._mode.timed and side.subject.is_call):
            return side
        subject: Any = side.subject
        return side._replace(subject=replace(subject, origin=self._origin(is_reference=given.is_old)))

    def _check(self, situation: Situation, new: Side) -> Finding:
        may_become_a_page = any(path.suffix.lower() != ".md" for path in self._mode.reports)
        situation = replace(situation, is_updating=self._mode.update, is_reported=may_become_a_page)
        return check(situation, new, self._progress)

    def _also_check(self, reference: Recorded | Other, new: Side) -> Comparison:
        """Against a further reference, with no budgets."""
        return check(compared_with(new, reference), new, self._progress).comparison

    def _entry(self, comparison: Comparison, against: str = "") -> Entry:
        item = self._item
        location = f"{relative_file(item.config, item.path)}:{(item.location[1] or 0) + 1}"
        return Entry(
            Record(comparison, item.nodeid, self._slot.name, against=against, location=location),
            self._fails(comparison),
        )

    def _fails(self, comparison: Comparison) -> bool:
        return any(each.kind == "budget" or not self._mode.update for each in comparison.failures)

    def _baseline_entry(self, finding: Finding, new: Side) -> Entry:
        reference, slot = finding.situation.reference, self._slot
        moved_from = reference.moved_from if isinstance(reference, Recorded) else None
        entry = self._entry(finding.comparison, moved_from or slot.shown)
        entry.folder = self._settings.baseline_dir
        old = finding.situation.recorded_side
        if self._mode.update:
            entry.update = None if entry.fails else self._update(finding, new)
        elif not isinstance(old, NoOldCode) or old.update_helps:  # It would accept a change that nobody has measured.
            file = Path(os.path.relpath(self._item.path, self._item.config.invocation_params.dir)).as_posix()
            command = self._mode.update_command(f"{file}::{slot.test.partition('::')[2]}")
            entry.record = replace(entry.record, accept=command)
        return entry

    def _update(self, finding: Finding, new: Side) -> Update | None:
        draft = update.draft(finding, self._slot, new.subject.revisions())
        repairs = self._against_parents(new) if isinstance(finding.situation.reference, Damaged) else []
        planned = update.plan_update(
            finding, draft, self._prove(finding, new) if update.needs_proof(finding, draft) else None
        )
        return planned and replace(planned, summary="; ".join([planned.summary, *repairs]))

    def _prove(self, finding: Finding, new: Side) -> Proof:
        if new.subject.is_call:
            return prove_call(new, self._root, self._mode.shelf, self._progress)
        evidence = finding.evidence
        return NOT_RUN if evidence.cannot_run else prove(new, evidence.new.profile, self._mode.shelf, self._progress)

    def _against_parents(self, new: Side) -> list[str]:
        """What repairing a conflict accepts."""
        from ..history import conflicts

        shelf, told = self._mode.shelf, []
        for label, parent in conflicts.parents(self._slot, shelf.revisions(self._root).project).items():
            reference = recorded.from_stored(parent, self._slot, new, new.subject.identify(new.case), shelf)
            moved = update.what_moved(self._also_check(reference, new))
            told.append(f"against {label} it accepts {', '.join(moved) or 'no change'}")
        return told or ["nothing was compared, as the old baseline cannot be read"]

    def _with_base(self, entry: Entry, finding: Finding, new: Side) -> Entry:
        if not self._settings.against:
            return entry
        from ..history import against

        base, reference = against.find(self._settings.against, self._slot, new, self._origin, self._mode.shelf)
        own = finding.comparison
        if (
            isinstance(reference, Recorded)
            and reference.baseline == finding.situation.baseline
            and not new.subject.is_call
        ):
            base = replace(base, comparison=own)
        elif reference:
            base = replace(base, comparison=self._also_check(reference, new))
        own = against.with_parity_of(own, base)
        accepted = against.accepted(None if self._mode.update else own, base)
        entry.record = replace(entry.record, comparison=own, base=base, accepted=accepted)
        entry.fails = self._fails(own) or (bool(accepted) and "accepted" in own.fail_on and not self._mode.update)
        return entry

    def _without_a_baseline(self, situation: Situation, new: Side) -> Entry:
        """Nothing can accept a change then, so the merge base, if one is named, is what the test must pass against."""
        if not self._settings.against:
            return self._entry(self._check(situation, new).comparison)
        from ..history import against

        base, reference = against.find(self._settings.against, self._slot, new, self._origin, self._mode.shelf)
        situation = compared_with(new, reference, situation.budgets) if reference else situation
        entry = self._entry(self._check(situation, new).comparison, base.revision if reference else "")
        entry.record = replace(entry.record, base=base)
        return entry
