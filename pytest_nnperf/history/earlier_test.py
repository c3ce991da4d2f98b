"""What a test was called in an earlier commit, and the baseline that it had there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.files import relative_to
from ..core.units import some_of
from ..references import from_baseline, moves
from ..references.baseline import storage
from ..references.baseline.storage import BaselineHeader, StoredBaseline
from ..references.code.revisions import Revisions
from ..references.from_baseline import BaselineSlot
from ..references.reference_cache import ReferenceCache
from ..subjects.base import Side
from .versions import path_before_renames


def baselines_at(revisions: Revisions, commit: str, folder: Path) -> list[BaselineHeader]:
    inside = revisions.path_at(commit, folder)
    return [] if inside is None else storage.listed_in(revisions.repository(), commit, inside)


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
    if not slot.path.exists() and len(unmoved := from_baseline.before_a_move(slot, new, cache)) == 1:
        yield from unmoved
    revisions = cache.revisions(slot.root)
    committed = baselines_at(revisions, revisions.commit("HEAD", "against"), slot.folder)
    if all(each.path != slot.path for each in committed):
        orphans = (each for each in committed if slot.is_gone(each.test))
        if predecessor := moves.predecessor(slot.listed(new), orphans, moves.Sources(revisions)):
            yield predecessor.path


def baseline_at(
    commit: str, slot: BaselineSlot, new: Side, measured: Sequence[str | None], cache: ReferenceCache
) -> StoredBaseline | None:
    """The test's baseline in a commit, through any renames. Raises ValueError if it cannot be used."""
    revisions = cache.revisions(slot.root)
    repository = revisions.repository()
    if not (olds := baselines_at(revisions, commit, slot.folder)):
        return None
    for path in _paths_of(slot, new, cache):
        if stored := storage.in_commit(repository, commit, revisions.path_at(commit, path) or ""):
            return stored
        renamed = path_before_renames(revisions, revisions.project.relative(path) or "", "HEAD", commit)
        if renamed and (stored := storage.in_commit(repository, commit, renamed)):
            return stored
    wanted = slot.listed(new)
    only = moves.only_model(wanted, olds, [wanted, *_other_models(slot, measured, cache)])
    if only and only.name not in measured:
        candidates = [only]
    else:
        orphans = (each for each in olds if slot.is_gone(each.test))
        candidates = moves.likeliest_predecessors(wanted, orphans, moves.Sources(revisions, commit))
    if len(candidates) > 1:
        raise ValueError(f"it may have been any of {some_of([each.test for each in candidates])}")
    return storage.in_commit(repository, commit, candidates[0].path) if candidates else None


def name_at(commit: str, test: str, revisions: Revisions) -> str | None:
    """The name of a test in a commit, by its code. None if it is new."""
    top, path, edits = revisions.project.top, revisions.file_of(test), revisions.edits_since(commit)
    if path not in edits:
        return test
    if source := revisions.source_at(commit, revisions.path_at(commit, top / path) or path):
        if moves.is_defined(test, source):
            return test
        earlier = moves.earlier_names(test, source, revisions.source_at(None, path))
    else:
        gone = [file for file in edits if file.endswith(".py") and not (top / file).exists()]
        files = [file for file in gone if moves.is_defined(test, revisions.source_at(commit, file))]
        earlier = [f"{relative_to(top / file, revisions.rootdir)}::{test.partition('::')[2]}" for file in files]
    return earlier[0] if len(earlier) == 1 else None
