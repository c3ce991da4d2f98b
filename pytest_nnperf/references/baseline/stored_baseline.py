"""A baseline with the means to read its twin, be it on disk or in a commit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..code.checkout import without_lfs
from ..code.git import Repository
from . import document, storage
from .document import Baseline
from .storage import BaselineHeader


class StoredBaseline(NamedTuple):
    baseline: Baseline
    path: Path
    """Where it is, or would be, in the working tree."""
    read_twin: Callable[[str, int], bytes]
    """Takes its digest and the most bytes. Raises ValueError with the cause."""
    commit: str | None = None
    """The commit that it was read from. None for the working tree."""


def on_disk(baseline: Baseline, path: Path, folder: Path) -> StoredBaseline:
    return StoredBaseline(baseline, path, partial(storage.read_twin, path, folder))


def in_commit(
    repository: Repository, commit: str, path: str, baseline: Baseline | None = None
) -> StoredBaseline | None:
    """A baseline in a commit. None if there is no such file. Raises ValueError if it cannot be used."""

    def read(name: str) -> bytes | None:
        (content,) = repository.read([f"{commit}:{name}"])
        return content and without_lfs(repository, content)

    def read_twin(sha256: str, limit: int) -> bytes:
        return storage.checked_twin(read(storage.twin_path(Path(path), sha256).as_posix()), sha256)

    if baseline is None:
        if (content := read(path)) is None:
            return None
        baseline = document.parse(content)
    return StoredBaseline(baseline, repository.top / path, read_twin, commit)


def listed_in(repository: Repository, commit: str, folder: str) -> Iterator[BaselineHeader]:
    """Each baseline under a folder of a commit."""
    entries = repository.entries(commit)
    files = [
        each for each in entries if each.path.endswith(".json") and PurePosixPath(each.path).is_relative_to(folder)
    ]
    for entry, content in zip(files, repository.read([each.object for each in files]), strict=True):
        if listed := storage.listed(repository.top / entry.path, without_lfs(repository, content or b"")):
            yield listed
