"""The two baselines that a file with conflict markers was merged from."""

from __future__ import annotations

import contextlib
import re

from ..references.baseline import document, storage
from ..references.baseline.storage import StoredBaseline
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
    return repository.commit(last[0]).parents if last else ()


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
            stored = (storage.in_commit(repository, commit, path) for commit in _commits(repository, path))
            if len(from_git := {str(parent.commit)[:SHORT]: parent for parent in stored if parent}) > 1:
                return from_git
    baselines = {}
    for label, group in (("ours", rb"\1"), ("theirs", rb"\2")):
        with contextlib.suppress(ValueError):
            baselines[label] = storage.on_disk(document.parse(_CONFLICT.sub(group, content)), slot.path, slot.folder)
    return baselines
