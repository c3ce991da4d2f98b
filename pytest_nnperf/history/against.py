"""What a test was at the merge base with a revision."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.checks import FAIL, MISSING, PASS, Base, Check, Comparison
from ..core.errors import NnperfError
from ..core.units import some_of
from ..references import at_commit, moves, recorded, stored
from ..references.baseline.store import BaselineHeader
from ..references.cache import ReferenceCache
from ..references.code.git import FETCH, GitError
from ..references.code.revisions import Revisions
from ..references.recorded import BaselineSlot
from ..references.reference import Reference
from ..references.stored import StoredBaseline
from ..subjects.base import Side, SubjectGroup
from ..subjects.runners import NO_SUCH_CALL, NO_SUCH_TEST, RunnerError
from .versions import path_before_renames

_PURPOSE = "against"


class MergeBaseLookup(NamedTuple):
    base: Base
    """It has no comparison yet."""
    references: Sequence[Reference] = ()
    """The reference of each part. Empty if there is nothing to compare with."""


def merge_base(revisions: Revisions, revision: str) -> str:
    repository = revisions.repository(_PURPOSE)
    if commit := repository.merge_base(revisions.commit("HEAD", _PURPOSE), revisions.commit(revision, _PURPOSE)):
        return commit
    fix = FETCH if repository.is_shallow else "Name a revision that this branch started from."
    raise NnperfError(f"{_PURPOSE}: HEAD and {revision} have no merge base here. {fix}")


def baselines_at(revisions: Revisions, commit: str, folder: Path) -> list[BaselineHeader]:
    inside = revisions.path_at(commit, folder)
    return [] if inside is None else list(stored.listed_in(revisions.repository(_PURPOSE), commit, inside))


def _other_models(slot: BaselineSlot, measured: Sequence[str | None], cache: ReferenceCache) -> list[BaselineHeader]:
    """The baselines of the test's other calls of the fixture. One whose name is no longer in its file is stale."""
    source = ""
    with contextlib.suppress(OSError):
        source = (slot.root / slot.test.partition("::")[0]).read_text("utf-8", "replace")

    def is_used(name: str | None) -> bool:
        return name in measured or (name is not None and any(f"{mark}{name}{mark}" in source for mark in "'\""))

    ours = (each for each in cache.baselines_in(slot.folder) if each.test == slot.test)
    return [each for each in ours if each.name != slot.name and is_used(each.name)]


def _paths_of(slot: BaselineSlot, new: Side, cache: ReferenceCache) -> Iterator[Path]:
    """Where the test's baseline is, and where it lies under an earlier name, in the working tree or in HEAD."""
    yield slot.path
    if not slot.path.exists() and len(unmoved := recorded.before_a_move(slot, new, cache)) == 1:
        yield from unmoved
    revisions = cache.revisions(slot.root)
    committed = baselines_at(revisions, revisions.commit("HEAD", _PURPOSE), slot.folder)
    if all(each.path != slot.path for each in committed):
        orphans = (each for each in committed if slot.is_gone(each.test))
        found = moves.likeliest_predecessors(slot.listed(new), orphans, moves.WorkingTree(revisions.project, slot.root))
        yield from [found[0].path] if len(found) == 1 else []


def _stored_at(
    commit: str, slot: BaselineSlot, new: Side, measured: Sequence[str | None], cache: ReferenceCache
) -> StoredBaseline | None:
    """The test's baseline in a commit, through any renames. Raises ValueError if it cannot be used."""
    revisions = cache.revisions(slot.root)
    project, repository = revisions.project, revisions.repository(_PURPOSE)
    if project.relative(slot.path) is None:
        return None
    for path in _paths_of(slot, new, cache):
        if found := stored.in_commit(repository, commit, revisions.path_at(commit, path) or ""):
            return found
        renamed = path_before_renames(repository, project.relative(path) or "", "HEAD", commit, revisions.root)
        if renamed and (found := stored.in_commit(repository, commit, renamed)):
            return found
    wanted, olds = slot.listed(new), baselines_at(revisions, commit, slot.folder)
    only = moves.only_model(wanted, olds, [wanted, *_other_models(slot, measured, cache)])
    if only and only.name not in measured:
        candidates = [only]
    else:
        orphans = (each for each in olds if slot.is_gone(each.test))
        candidates = moves.likeliest_predecessors(wanted, orphans, moves.WorkingTree(project, slot.root, commit))
    if len(candidates) > 1:
        raise ValueError(f"it may have been any of {some_of([each.test for each in candidates])}")
    return stored.in_commit(repository, commit, project.relative(candidates[0].path) or "") if candidates else None


def find(
    revision: str,
    slot: BaselineSlot,
    new: SubjectGroup,
    measured: Sequence[str | None],
    cache: ReferenceCache,
) -> MergeBaseLookup:
    """The test at the merge base: its baseline there or, with none or if `parity` needs it, the test run there.

    `measured` has the names of the test's earlier calls of the fixture.
    """
    revisions, settings = cache.revisions(slot.root), new.parts[0].subject.settings
    base = Base(revision, merge_base(revisions, revision))
    try:
        old = _stored_at(base.commit, slot, new.main, measured, cache)
    except ValueError as error:
        old, base = None, replace(base, note=f"Its baseline at {revision} cannot be used: {error}.")
    if old:
        is_renamed = (old.baseline.test, old.baseline.name) != (slot.test, slot.name)
        note = moves.note(revision, old.baseline.title) if is_renamed else ""
        base = replace(base, test=old.baseline.test, note=note)
        if not settings.parity or old.baseline.has_real_weights:
            found = recorded.from_stored(old, slot, new, cache)
            return MergeBaseLookup(base, [each if each.counts else Reference() for each in found])
    test, name = (old.baseline.test, old.baseline.name) if old else (slot.test, slot.name)
    file = revisions.path_at(base.commit, slot.root / test.partition("::")[0])
    lacking = MergeBaseLookup(replace(base, is_new=True, note="") if old or not base.note else base)
    if not (file and revisions.repository(_PURPOSE).object_at(base.commit, file)):
        return lacking
    if not old:
        (source,) = revisions.repository(_PURPOSE).read([f"{base.commit}:{file}"])
        if not moves.is_defined(test, source):
            earlier = moves.earlier_names(test, source, (slot.root / test.partition("::")[0]).read_bytes())
            test = earlier[0] if len(earlier) == 1 else test
    # Only a first call can go without a name. Where the test has baselines, they have told what became of that one.
    may_be_newly_named = not (old or measured or name is None) and all(
        each.test != test for each in baselines_at(revisions, base.commit, slot.folder)
    )
    for then in (name, None) if may_be_newly_named else (name,):
        try:
            assert slot.origin
            origin, baseline = slot.origin().of_test(test, then), old and old.baseline
            taken = at_commit.take(base.commit, origin, baseline, settings, cache, slot.progress)
            olds, reproduction = taken.opened(settings, baseline, cache)
        except (RunnerError, GitError) as error:
            if (code := getattr(error, "error_code", "")) == NO_SUCH_TEST:
                break
            if code == NO_SUCH_CALL:
                continue
            return MergeBaseLookup(replace(base, note=str(error)))
        renamed = moves.note(revision, test)
        base = replace(base, test=test, note=base.note if old or (test, then) == (slot.test, name) else renamed)
        references = Reference.of_sides(olds.parts, new, reproduction.applied_to)
        return MergeBaseLookup(base, references)
    return lacking


def accepted(own: Comparison | None, base: Base) -> tuple[Check, ...]:
    """The checks that fail against the base, and not against what the test is compared with today.

    An update accepts them all, and passes None.
    """
    failing = {(check.metric, check.part) for check in own.failures if check.kind == "baseline"} if own else set()
    checks = base.comparison.checks if base.comparison else ()
    return tuple(check for check in checks if check.verdict == FAIL and (check.metric, check.part) not in failing)


def with_gaps_of(own: Comparison, base: Base) -> Comparison:
    """Adds an unmeasured check if the merge base was not compared, since a regression may have been accepted since."""
    told = {check.note for check in own.checks}
    if base.comparison:
        gaps = [each.note for each in base.comparison.checks if each.unmeasured or each.verdict == MISSING]
    else:
        gaps = [] if base.is_new else [base.note]
    if not (gaps := [gap for gap in dict.fromkeys(gaps) if gap and gap not in told]):
        return own
    reason = f"the test cannot be measured at {base.revision}"
    return replace(own, checks=(*own.checks, Check.not_compared("against", reason, " ".join(gaps))))


def with_parity_of(own: Comparison, base: Base) -> Comparison:
    """Makes the base's `parity` check the test's own. A baseline holds no values, so it cannot accept a change."""

    def checks() -> Iterator[Check]:
        for check in own.checks:
            if (check.metric, check.verdict) != ("parity", MISSING):
                yield check
            elif base.is_new:
                yield replace(check, verdict=PASS, note=f"parity has no old model: {base.revision} lacks this test.")
            else:
                theirs = base.comparison.checks if base.comparison else ()
                yield next((each for each in theirs if (each.metric, each.part) == ("parity", check.part)), check)

    merged = replace(own, checks=tuple(checks()))
    merged = replace(merged, parts=tuple(merged.with_own_checks(part) for part in own.parts))
    if merged.checks == own.checks or not base.comparison:
        return merged
    errors = (change for change in base.comparison.op_diff if change.error_added is not None)
    return replace(merged, op_diff=(*errors, *own.op_diff))
