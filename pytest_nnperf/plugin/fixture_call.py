"""One call of the fixture: what it is compared with, and what an update would write."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pytest

from ..core.checks import FAIL, MISSING, Check, Comparison, Record
from ..core.files import relative_to
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate import update
from ..gate.run import Finding, GroupFindings, check_group
from ..gate.validation import TwinValidation, validate
from ..history import acceptance
from ..measure import processes
from ..references import from_baseline
from ..references.baseline import storage
from ..references.baseline.document import Baseline
from ..references.baseline.storage import StoredBaseline, Update
from ..references.from_baseline import BaselineSlot
from ..references.reference import Reference
from ..references.reproduction import Reproduction
from ..subjects.base import Side, SubjectGroup
from ..subjects.runners import Interpreter, Origin, SideSpec
from ..subjects.usage import Usage
from . import markers
from .collected import Collected
from .flags import COLLECTED, MODE, command_line
from .outcome import Measurement, identify, relative_file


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

    def entry(self, new: SubjectGroup, old: SubjectGroup | None = None, *, usage: Usage | None = None) -> Measurement:
        """`old` is its `reference=`, and `usage` what the test used in its session."""
        if not self._mode.timed:
            return self._entry(self._check(new, None).comparison)
        processes.get_ready(new.main.subject.program)
        own = self._by_reference(new, old) if old else None
        if self._settings.against and not self._mode.update:
            return self._by_merge_base(self._settings.against, new, usage, own)
        if own or not self._settings.baseline:
            return own or self._entry(self._check(new, None).comparison)
        return self._by_baseline(new, self._slot)

    def _by_reference(self, new: SubjectGroup, old: SubjectGroup) -> Measurement:
        in_old_python = Reproduction(Interpreter(self._settings.baseline_python)).applied_to
        findings = self._check(new, Reference.of_sides(old, new, in_old_python))
        return self._entry(findings.comparison, old.main.subject.name)

    def _check(self, new: SubjectGroup, references: Sequence[Reference] | None) -> GroupFindings:
        mode, budgets = self._mode, markers.budgets_for(self._item)
        may_become_a_page = any(path.suffix.lower() != ".md" for path in mode.reports)
        flags = {"timed": mode.timed, "is_updating": mode.update, "is_reported": may_become_a_page}
        return check_group(new, references, self._progress, budgets, **flags)

    def _entry(self, comparison: Comparison, against: str = "") -> Measurement:
        item = self._item
        location = f"{relative_file(item.config, item.path)}:{(item.location[1] or 0) + 1}"
        record = Record(comparison, item.nodeid, self._slot.name, against=against, location=location)
        return Measurement(record, self._fails(comparison))

    def _fails(self, comparison: Comparison) -> bool:
        return any(check.kind == "budget" or not self._mode.update for check in comparison.failures)

    def _update_command(self) -> str:
        file = relative_to(self._item.path, self._item.config.invocation_params.dir)
        return self._mode.update_command(f"{file}::{self._slot.test.partition('::')[2]}")

    def _by_baseline(self, new: SubjectGroup, slot: BaselineSlot) -> Measurement:
        findings = self._check(new, from_baseline.find(slot, new, self._mode.cache))
        references = [each.situation.reference for each in findings.parts]
        moved_from = next(filter(None, (reference.file.moved_from for reference in references)), None)
        entry = self._entry(findings.comparison, moved_from or slot.shown)
        entry.folder = self._settings.baseline_dir
        if self._mode.update:
            entry.update = None if entry.fails else self._update(findings.parts, new)
        elif all(each.old.gap.update_helps for each in references if each.old.gap):  # Else it would accept it unseen.
            entry.record = replace(entry.record, accept=self._update_command())
        return entry

    def _update(self, findings: Sequence[Finding], new: SubjectGroup) -> Update | None:
        """The files to write. The parts share one twin, so all are validated if any must be."""
        drafts = [update.draft(finding, self._slot, side) for finding, side in zip(findings, new.parts, strict=True)]
        file = findings[0].situation.reference.file
        repairs = self._against_parents(new) if file.is_damaged and file.missing else []
        needs_validation = any(map(update.needs_validation, findings, drafts))
        validations = list(map(self._validate, findings, new.parts)) if needs_validation else []
        planned = update.plan_update(findings, drafts, validations, new.grouping.main_index)
        return planned and replace(planned, summary="; ".join([planned.summary, *repairs]))

    def _validate(self, finding: Finding, new: Side) -> TwinValidation:
        return validate(new, finding.evidence, self._root, self._mode.cache, self._progress)

    def _against_parents(self, new: SubjectGroup) -> list[str]:
        """What repairing a conflict accepts."""
        from ..history import conflicts

        cache, summaries = self._mode.cache, []
        for label, parent in conflicts.parents(self._slot, cache.revisions(self._root).project).items():
            found = check_group(new, from_baseline.from_stored(parent, self._slot, new, cache), self._progress).parts
            moved = {side.part: update.what_moved(each.comparison) for side, each in zip(new.parts, found, strict=True)}
            summaries.append(f"against {label} it accepts {update.summary(moved) or 'no change'}")
        return summaries or ["nothing was compared, as the old baseline cannot be read"]

    def _by_changed_baseline(self, new: SubjectGroup, then: StoredBaseline | None) -> Measurement | None:
        """The verdict of the test's baseline, if the pull request has added or changed that.

        What the baseline cannot compare is left out, since the merge base stands in for it.
        """
        slot = self._slot._replace(uses_pins=True)
        paths = [slot.path] if slot.path.exists() else from_baseline.before_a_move(slot, new.main, self._mode.cache)
        with contextlib.suppress(ValueError):  # Checking against it says what is wrong with it.
            now = storage.read(paths[0], slot.folder) if self._settings.baseline and len(paths) == 1 else None
            if not now or (then and _what_it_holds(now) == _what_it_holds(then.baseline)):
                return None
        own = self._by_baseline(new, slot)
        checks = own.record.comparison.checks
        return self._without(own, [x for x in checks if x.unmeasured or (x.metric, x.verdict) == ("parity", MISSING)])

    def _has_outgrown(self, then: StoredBaseline | None, new: SubjectGroup) -> bool:
        """Whether the test fails the merge base's baseline, as it does after a slowdown that a trailer accepted."""
        if not (then and then.commit):
            return False
        repository = self._mode.cache.revisions(self._root).repository()
        last, *_ = repository.changes_to(repository.relative(then.path), then.commit)
        then, slot = then._replace(commit=last.commit.id), self._slot._replace(uses_pins=True)
        references = from_baseline.from_stored(then, slot, new, self._mode.cache)
        return any(x.verdict == FAIL for x in self._check(new, references).comparison.checks)

    def _by_merge_base(
        self, revision: str, new: SubjectGroup, usage: Usage | None, by_reference: Measurement | None
    ) -> Measurement:
        from ..history.against import MergeBase

        fixtures, comparisons = getattr(self._item, "fixturenames", ()), list[Comparison]()
        old = MergeBase(revision, self._slot, new, usage, fixtures, self._earlier_names, self._mode.cache)
        for references in old.versions():
            comparisons.append(self._check(new, references).comparison)
            if _regressions(comparisons[-1]):
                comparisons.reverse()  # The first is shown.
                break
        comparison = comparisons[0] if comparisons else self._check(new, None).comparison
        regressions, own = _regressions(comparison), by_reference or self._by_changed_baseline(new, old.stored)
        if own and not by_reference and not regressions and _regressed(own) and self._has_outgrown(old.stored, new):
            own = None  # The branch recorded it before another pull request's slowdown was merged.
        can_update = self._settings.baseline and not by_reference and _can_accept(old.stored, regressions)
        is_accepted = can_update and own and not own.fails
        is_accepted = is_accepted or acceptance.matches(self._mode.accepting_patterns(revision), self._item.nodeid)
        accepted = regressions if is_accepted else ()
        entry = self._without(self._entry(comparison, revision if comparisons else ""), accepted)
        entry.record = replace(entry.record, accept=self._update_command() if can_update else self._trailer_command())
        if own and (own.fails or (not entry.fails and (accepted or by_reference))):
            entry = own
        base = replace(old.base, comparison=comparison if comparisons else None)
        entry.record = replace(entry.record, base=base, accepted=accepted)
        entry.fails |= bool(accepted) and "accepted" in comparison.fail_on
        return entry

    def _without(self, entry: Measurement, checks: Sequence[Check]) -> Measurement:
        comparison = entry.record.comparison
        comparison = replace(comparison, checks=tuple(check for check in comparison.checks if check not in checks))
        comparison = replace(comparison, parts=tuple(map(comparison.with_own_checks, comparison.parts)))
        return replace(entry, record=replace(entry.record, comparison=comparison), fails=self._fails(comparison))

    def _trailer_command(self) -> str:
        trailer = f"{acceptance.TRAILER}: {self._slot.test}"
        return command_line("git", "commit", "--allow-empty", "-m", "Accept a regression", "-m", trailer)


def _regressions(comparison: Comparison) -> tuple[Check, ...]:
    """The failures that can be accepted. Nothing lifts a budget."""
    return tuple(check for check in comparison.failures if check.kind == "baseline")


def _regressed(entry: Measurement) -> bool:
    return any(check.verdict == FAIL for check in _regressions(entry.record.comparison))


def _can_accept(then: StoredBaseline | None, regressions: Sequence[Check]) -> bool:
    """Whether an update can. A first baseline is recorded with nothing compared, and a twin holds no real values."""
    return bool(then and (then.baseline.has_real_weights or all(check.metric != "parity" for check in regressions)))


def _what_it_holds(baseline: Baseline) -> object:
    """What an update changes when it accepts something, and not when it only moves the file or adds a time."""
    parts = [(x.part, x.counts, x.graph_sha256, x.weights_sha256, x.committed) for x in baseline.every_part]
    return parts, baseline.code and baseline.code.files, baseline.environment, baseline.relative_latency
