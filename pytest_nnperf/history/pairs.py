"""`nnperf diff` on two baselines, or on all those of two revisions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.checks import Base, Check, Comparison, Record
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..gate.parts import combined
from ..gate.plan import Situation
from ..gate.run import check
from ..references import moves
from ..references.baseline import storage, stored_baseline
from ..references.baseline.storage import BaselineHeader
from ..references.baseline.stored_baseline import StoredBaseline
from ..references.reference import Reference
from ..report.whole_run import Run
from ..subjects.generation import phases
from ..subjects.runners import FIRST_CALL
from .past_subjects import HistoricalSides, judge
from .versions import path_before_renames
from .workspace import Workspace

_PURPOSE = "nnperf diff"


def _compare(workspace: Workspace, sides: dict[str, StoredBaseline], timed: bool, progress: Progress) -> Comparison:
    """Compares two baselines. `sides` has the old one and the new one, by what to call them."""
    settings, gaps = replace(workspace.settings, parity={}), list[Check]()
    before, after = ({part.part: part for part in each.baseline.every_part} for each in sides.values())
    baselines = {part: (before[part], after[part]) for part in before.keys() & after.keys()} if timed else {}
    if timed:
        are_tests = not any(each.baseline.twin_sha256 for each in sides.values())
        try:
            opened = HistoricalSides(workspace, progress, None if are_tests else settings)
            (old_label, old), (new_label, new) = sides.items()
            new_side = opened.of_baseline(new, new_label, is_old=False)  # It comes first, so its settings judge.
            old_side = opened.of_baseline(old, old_label, is_old=True)
            return judge(old_side, new_side, progress, None if are_tests else baselines)
        except NnperfError as error:
            reason = str(error).splitlines()[0].rstrip(".")
            gaps.append(Check.not_compared("latency", reason, "Only counts were compared."))
    olds, news = (
        {part.part: replace(part.counts, model=label) for part in each.baseline.every_part}
        for label, each in sides.items()
    )
    if not olds.keys() & news.keys():
        raise NnperfError("The two baselines have no size or phase in common.")

    def compared(part: str) -> Comparison:
        reference = Reference(olds.get(part))
        reference = reference.between_twins(*baselines[part]) if part in baselines else reference
        return check(Situation(news[part], settings, reference, timed=False), None).comparison

    *_, head = after.values()
    try:
        grouping = phases.grouping_of(head.part, head.counts.inputs)
    except ValueError as error:
        raise NnperfError(f"The baseline of {head.title} cannot be used: {error}.") from None
    comparison = combined(grouping, {part: compared(part) for part in news}, settings)
    return replace(comparison, checks=(*comparison.checks, *gaps))


def _by_running(
    sides: HistoricalSides, test: str, name: str | None, commits: Sequence[str], progress: Progress
) -> Comparison:
    new = sides.by_running(commits[1], [test], name, is_old=False)  # It comes first, so its settings judge.
    return judge(sides.by_running(commits[0], [test], name, is_old=True), new, progress)


def _by_todays_test(
    workspace: Workspace, test: str, name: str | None, commits: Sequence[str], progress: Progress
) -> Comparison | None:
    """Runs the working tree's test on the code of two commits. None if that adds nothing, or it does not run there."""
    with contextlib.suppress(NnperfError):
        if workspace.has_other_tests(test, *commits):
            return _by_running(
                HistoricalSides(workspace, progress, has_todays_tests=True), test, name, commits, progress
            )
    return None


def _without_a_baseline(workspace: Workspace, test: str, commits: Sequence[str], progress: Progress) -> Comparison:
    by_todays_test = _by_todays_test(workspace, test, FIRST_CALL, commits, progress)
    if by_todays_test and not by_todays_test.passed:
        return by_todays_test
    try:
        return _by_running(HistoricalSides(workspace, progress), test, FIRST_CALL, commits, progress)
    except NnperfError:
        if by_todays_test is None:
            raise
    return by_todays_test


def of_files(workspace: Workspace, old: Path, new: Path, timed: bool, progress: Progress) -> Comparison:
    sides = {}
    for side, path in (("old", old), ("new", new)):
        try:
            baseline = storage.read(path, path.resolve().parent)
        except ValueError as error:
            raise NnperfError(f"The baseline {path} cannot be used: {error}.") from None
        if baseline is None:
            raise NnperfError(f"The baseline {path} was not found. Check the path.")
        sides[f"{path} ({side})" if old == new else str(path)] = stored_baseline.on_disk(
            baseline, path, path.resolve().parent
        )
    return _compare(workspace, sides, timed, progress)


def _baselines(workspace: Workspace, commit: str) -> dict[Path, BaselineHeader]:
    """A commit's baselines, by their paths within the baseline folder, which may have moved."""
    repository = workspace.revisions.repository(_PURPOSE)
    for folder in (workspace.folder_at(commit), workspace.folder):
        listed = stored_baseline.listed_in(repository, commit, folder)
        if found := {each.path.relative_to(repository.top / folder): each for each in listed}:
            break
    return found


def of_revisions(workspace: Workspace, old: str, new: str, timed: bool, progress: Progress) -> Run:
    revisions = workspace.revisions
    repository, root = revisions.repository(_PURPOSE), revisions.root
    old_commit, new_commit = commits = [revisions.commit(each, _PURPOSE) for each in (old, new)]
    olds, news = (_baselines(workspace, commit) for commit in (old_commit, new_commit))

    def record_of(comparison: Comparison, test: str, name: str | None) -> Record:
        return Record(comparison, test, name, "passed" if comparison.passed else "failed", old)

    test = workspace.test or ""
    if timed and "::" in test and not any(workspace.selects(each.test) for each in (*olds.values(), *news.values())):
        return Run([record_of(_without_a_baseline(workspace, test, commits, progress), test, None)])
    workspace.selected([*olds.values(), *news.values()])
    orphans, run = {each.path: each for path, each in olds.items() if path not in news}, Run()
    sources = moves.TwoCommits(repository, root, old_commit, new_commit)

    def earlier(path: Path, wanted: BaselineHeader) -> BaselineHeader | None:
        if same := olds.get(path) or moves.only_model(wanted, olds.values(), news.values()):
            return same
        inside = wanted.path.relative_to(repository.top).as_posix()
        renamed = path_before_renames(repository, inside, new_commit, old_commit, root)
        if renamed and (same := orphans.get(repository.top / renamed)):
            return same
        found = moves.likeliest_predecessors(wanted, orphans.values(), sources)
        return found[0] if len(found) == 1 else None

    def read(commit: str, listed: BaselineHeader) -> StoredBaseline:
        found = stored_baseline.in_commit(repository, commit, listed.path.relative_to(repository.top).as_posix())
        assert found
        return found

    for path, after in news.items():
        if not workspace.selects(after.test):
            continue
        by_todays_test = (
            _by_todays_test(workspace, after.test, after.name, commits, progress)
            if timed and not after.has_twin
            else None
        )
        if (before := earlier(path, after)) is None:
            run.new_tests.append(after.title)
            run.records += [record_of(by_todays_test, after.test, after.name)] if by_todays_test else []
            continue
        orphans.pop(before.path, None)
        try:
            sides = {old: read(old_commit, before), new if new != old else f"{new} (new)": read(new_commit, after)}
        except ValueError as error:
            run.errors[after.title] = f"a baseline cannot be used: {error}."
            continue
        was, now = (each.baseline for each in sides.values())
        comparison = _compare(
            workspace, sides, timed and (was != now or bool(now.code and old_commit != new_commit)), progress
        )
        record = record_of(
            by_todays_test if by_todays_test and not by_todays_test.passed else comparison, after.test, after.name
        )
        if before.title != after.title:
            record = replace(record, base=Base(old, old_commit, before.test, note=moves.note(old, before.title)))
        run.records.append(record)
    run.removed_tests = [each.title for each in orphans.values() if workspace.selects(each.test)]
    return run
