"""Telling which baseline a moved or renamed test had."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from .baseline.store import Listed
from .code.git import GitError, Repository
from .code.project import Project

_SIMILAR = 0.5
"""The share of its lines that a file keeps if git is to call it renamed."""


def _file(each: Listed) -> str:
    return each.test.partition("::")[0]


def _within_file(each: Listed) -> tuple[str, str | None]:
    return each.test.partition("::")[2], each.name


def likeliest(wanted: Listed, orphans: Iterable[Listed], was_renamed: Callable[[Listed], bool]) -> list[Listed]:
    """Several if it cannot be told. `orphans` are the baselines whose tests are gone."""

    def is_same_graph(each: Listed) -> bool:
        # All calls that run no op have one graph, so they need a name in common too.
        is_telling = wanted.has_ops or _file(each) == _file(wanted) or _within_file(each) == _within_file(wanted)
        return is_telling and (each.graph_sha256, each.inputs) == (wanted.graph_sha256, wanted.inputs)

    candidates = [each for each in orphans if each.project == wanted.project]
    found = [each for each in candidates if _within_file(each) == _within_file(wanted) and was_renamed(each)]
    found = found or list(filter(is_same_graph, candidates))
    clues: list[Callable[[Listed], object]] = [
        _within_file,
        lambda each: each.weights_sha256,
        _file,
        lambda each: each.name,
    ]
    for clue in clues:
        found = [each for each in found if clue(each) == clue(wanted)] or found
    return found


def are_similar(old: bytes | None, new: bytes | None) -> bool:
    if old is None or new is None:
        return False
    return difflib.SequenceMatcher(None, old.splitlines(), new.splitlines(), autojunk=False).ratio() >= _SIMILAR


def renamed_to(file: str, project: Project, root: Path, commit: str | None = None) -> Callable[[Listed], bool]:
    """Whether a baseline's test file became this one in the working tree.

    The old file is read from `commit`, or else from the last that had it. With no git, the two must have one name.
    """

    def was_renamed(orphan: Listed) -> bool:
        repository, old_path = project.repository, project.relative(root / _file(orphan))
        if (root / _file(orphan)).exists():
            return False
        if isinstance(repository, Repository) and old_path:
            with contextlib.suppress(GitError, OSError):
                last = repository.last_to_change(old_path)
                places = [commit] if commit else ["HEAD", *([f"{last[0]}^"] if last else [])]
                if old := next(filter(None, repository.read([f"{each}:{old_path}" for each in places])), None):
                    return are_similar(old, (root / file).read_bytes())
        return PurePosixPath(_file(orphan)).name == PurePosixPath(file).name

    return was_renamed
