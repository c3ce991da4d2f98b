"""`nnperf diff` on two baselines, or on all those of two revisions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..core.checks import Base, Check, Comparison, Record
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..gate.parts import combined
from ..gate.plan import Situation
from ..gate.run import check
from ..references import moves
from ..references.baseline import storage
from ..references.baseline.storage import BaselineHeader, StoredBaseline
from ..references.reference import Reference
from ..report.whole_run import Run
from ..subjects.generation import phases
from ..subjects.runners import FIRST_CALL
from .past_subjects import HistoricalSides, judge
from .versions import path_before_renames
from .workspace import Workspace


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


def _by_running(test: str, name: str | None, commits: Sequence[str], sides: HistoricalSides) -> Comparison:
    new = sides.by_running(commits[1], [test], name, is_old=False)  # It comes first, so its settings judge.
    return judge(sides.by_running(commits[0], [test], name, is_old=True), new, sides.progress)


def of_files(workspace: Workspace, old: Path, new: Path, timed: bool, progress: Progress) -> Comparison:
    sides = {}
    for side, path in (("old", old), ("new", new)):
        try:
            baseline = storage.read(path, path.resolve().parent)
        except ValueError as error:
            raise NnperfError(f"The baseline {path} cannot be used: {error}.") from None
        if baseline is None:
            raise NnperfError(f"The baseline {path} was not found. Check the path.")
        label = f"{path} ({side})" if old == new else str(path)
        sides[label] = storage.on_disk(baseline, path, path.resolve().parent)
    return _compare(workspace, sides, timed, progress)


def of_revisions(workspace: Workspace, old: str, new: str, timed: bool, progress: Progress) -> Run:
    revisions, past = workspace.revisions, HistoricalSides(workspace, progress)
    old_commit, new_commit = commits = [revisions.commit(revision, "nnperf diff") for revision in (old, new)]
    repository, (olds, news) = revisions.repository(), map(workspace.baselines_at, commits)

    def record_of(comparison: Comparison, test: str, name: str | None) -> Record:
        return Record(comparison, test, name, "passed" if comparison.passed else "failed", old)

    test, headers = workspace.test or "", [*olds.values(), *news.values()]
    if timed and "::" in test and not any(workspace.selects(header.test) for header in headers):
        run_it = partial(_by_running, test, FIRST_CALL, commits)
        return Run([record_of(past.by_either_test(test, commits, run_it, lambda x: not x.passed), test, None)])
    workspace.selected(headers)
    orphans, run = {header.path: header for path, header in olds.items() if path not in news}, Run()

    def earlier(path: Path, wanted: BaselineHeader) -> BaselineHeader | None:
        if same := olds.get(path) or moves.only_model(wanted, olds.values(), news.values()):
            return same
        renamed = path_before_renames(revisions, repository.relative(wanted.path), new_commit, old_commit)
        same = orphans.get(repository.top / renamed) if renamed else None
        return same or moves.predecessor(wanted, orphans.values(), moves.Sources(revisions, *commits))

    for path, after in news.items():
        if not workspace.selects(after.test):
            continue
        run_it = partial(_by_running, after.test, after.name, commits)
        todays = past.by_todays_test(after.test, commits, run_it) if timed and not after.has_twin else None
        if (before := earlier(path, after)) is None:
            run.new_tests.append(after.title)
            run.records += [record_of(todays, after.test, after.name)] if todays else []
            continue
        orphans.pop(before.path, None)
        try:
            was, now = map(partial(storage.in_commit, repository), commits, (before.path, after.path))
        except ValueError as error:
            run.errors[after.title] = f"a baseline cannot be used: {error}."
            continue
        assert was and now
        may_differ = was.baseline != now.baseline or bool(now.baseline.code and old_commit != new_commit)
        sides = {old: was, new if new != old else f"{new} (new)": now}
        comparison = _compare(workspace, sides, timed and may_differ, progress)
        record = record_of(todays if todays and not todays.passed else comparison, after.test, after.name)
        if before.title != after.title:
            record = replace(record, base=Base(old, old_commit, before.test, note=moves.note(old, before.title)))
        run.records.append(record)
    run.removed_tests = [header.title for header in orphans.values() if workspace.selects(header.test)]
    return run
