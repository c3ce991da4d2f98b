"""The two baselines that a file with conflict markers was merged from."""

from __future__ import annotations

import contextlib
import re

from ..references.baseline import document, stored_baseline
from ..references.baseline.stored_baseline import StoredBaseline
from ..references.code.git import SHORT, GitError, Repository
from ..references.code.project import Project
from ..references.from_baseline import BaselineSlot

_CONFLICT = re.compile(rb"^<{7}[^\n]*\n(.*?)(?:^\|{7}[^\n]*\n.*?)?^={7}\r?\n(.*?)^>{7}[^\n]*(?:\n|\Z)", re.M | re.S)
_BEING_APPLIED = ("MERGE_HEAD", "REBASE_HEAD", "CHERRY_PICK_HEAD")


def _commits(repository: Repository, path: str) -> tuple[str, ...]:
    """The two commits of the merge in progress, or else the parents of the commit that added the markers."""
    head, other = repository.head(), next(filter(None, map(repository.resolve, _BEING_APPLIED)), None)
    if head and other:
        return head, other
    last = repository.last_to_change(path)
    return repository.commits("-1", last[0])[0].parents if last else ()


def parents(slot: BaselineSlot, project: Project) -> dict[str, StoredBaseline]:
    """The conflicting baselines by label, or {} without markers. They come from git, or else from the markers."""
    try:
        content = slot.path.read_bytes()
    except OSError:
        return {}
    if not _CONFLICT.search(content):
        return {}
    repository, path = project.repository, project.relative(slot.path)
    if isinstance(repository, Repository) and path:
        with contextlib.suppress(GitError, ValueError):
            commits = _commits(repository, path)
            found = {
                each[:SHORT]: one for each in commits if (one := stored_baseline.in_commit(repository, each, path))
            }
            if len(found) > 1:
                return found
    found = {}
    for label, group in (("ours", rb"\1"), ("theirs", rb"\2")):
        with contextlib.suppress(ValueError):
            found[label] = stored_baseline.on_disk(
                document.parse(_CONFLICT.sub(group, content)), slot.path, slot.folder
            )
    return found
