"""Baselines on disk and in commits.

A twin's file name holds the start of its digest, and the JSON names it only by that digest. So an update can write the
new twin, replace the JSON and then remove the old twin, and be killed at any point without harm.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...core.errors import NnperfError
from ...core.files import LFS_POINTER_START, write_atomically
from ...core.results import TensorInfo
from ...core.serial import from_plain, parse_json
from ...core.units import format_bytes, title_of
from ..code.git import Repository
from . import document
from .document import Baseline

MAX_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Update:
    """The files of one baseline, ready to be written."""

    content: bytes
    twin: bytes | None
    summary: str
    moved_from: str | None = None
    """The baseline that it takes the place of, from the rootdir."""


def twin_path(path: Path, sha256: str) -> Path:
    return path.with_name(f"{path.stem}.{sha256[:8]}.twin")


def _read(path: Path, folder: Path, limit: int) -> bytes:
    try:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise ValueError("it is a link that leaves the baselines folder")
        if not path.is_file():
            raise ValueError("it is not a file" if path.exists() else "it is missing; commit it with the .json file")
        if path.stat().st_size > limit:
            raise ValueError(f"it is larger than the limit of {format_bytes(limit)}")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None


def read(path: Path, folder: Path) -> Baseline | None:
    """Reads a baseline. None if there is no such file. Raises ValueError with the cause if it cannot be used."""
    return document.parse(_read(path, folder, MAX_JSON_BYTES)) if os.path.lexists(path) else None


def _checked(content: bytes | None, sha256: str) -> bytes:
    if content is None:
        raise ValueError("it was not committed")
    if content.startswith(LFS_POINTER_START):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError("it does not match the baseline's checksum")
    return content


def _twins(path: Path) -> list[Path]:
    pattern = re.compile(re.escape(path.stem) + r"\.[0-9a-f]{8}\.twin")
    return [path.parent / name for name in os.listdir(path.parent) if pattern.fullmatch(name)]


def write(path: Path, folder: Path, update: Update) -> None:
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise NnperfError(f"{path.parent} is a link that leaves the baselines folder. Remove the link.")
    kept = twin_path(path, hashlib.sha256(update.twin).hexdigest()) if update.twin else None
    is_new = kept is not None and not os.path.lexists(kept)
    try:
        if kept and update.twin:
            write_atomically(kept, update.twin)
        write_atomically(path, update.content)
    except NnperfError:
        if kept and is_new:
            with contextlib.suppress(OSError):
                kept.unlink()
        raise
    for other in _twins(path):
        if other != kept:
            other.unlink()


def remove(path: Path, folder: Path) -> None:
    """Removes a baseline, its twin, and the folders that this leaves empty."""
    for file in (path, *_twins(path)):
        file.unlink()
    for parent in path.parents:
        if parent == folder or any(parent.iterdir()):
            break
        parent.rmdir()


class BaselineHeader(NamedTuple):
    """What tells whose a baseline is, even if it cannot be used."""

    path: Path
    test: str
    name: str | None
    project: str | None
    graph_sha256: str
    weights_sha256: str | None
    inputs: tuple[TensorInfo, ...]
    has_ops: bool
    has_twin: bool = False

    @property
    def title(self) -> str:
        return title_of(self.test, self.name)


def listed(path: Path, content: bytes) -> BaselineHeader | None:
    """The header of a baseline. None for a file that is not one."""
    with contextlib.suppress(ValueError):
        data = parse_json(content)
        if isinstance(data, dict) and "graph_sha256" in data and isinstance(data.get("test"), str):
            name = data["name"] if isinstance(data.get("name"), str) else None
            digests, inputs = (str(data["graph_sha256"]), data.get("weights_sha256")), tuple[TensorInfo, ...]()
            with contextlib.suppress(TypeError):
                inputs = from_plain(tuple[TensorInfo, ...], data.get("inputs"))
            flags = bool(data.get("ops")), bool(data.get("twin_sha256"))
            return BaselineHeader(path, data["test"], name, data.get("project"), *digests, inputs, *flags)
    return None


def scan(folder: Path, skip: set[Path]) -> Iterator[BaselineHeader]:
    """Each baseline under the folder."""
    for path in sorted(folder.rglob("*.json")):
        with contextlib.suppress(ValueError):
            if path not in skip and (found := listed(path, _read(path, folder, MAX_JSON_BYTES))):
                yield found


class StoredBaseline(NamedTuple):
    """A baseline with the means to read its twin."""

    baseline: Baseline
    path: Path
    """Where it is, or would be, in the working tree."""
    read_twin: Callable[[str, int], bytes]
    """Takes its digest and the most bytes. Raises ValueError with the cause."""
    commit: str | None = None
    """The commit that it was read from. None for the working tree."""


def on_disk(baseline: Baseline, path: Path, folder: Path) -> StoredBaseline:
    def read_twin(sha256: str, limit: int) -> bytes:
        return _checked(_read(twin_path(path, sha256), folder, limit), sha256)

    return StoredBaseline(baseline, path, read_twin)


def in_commit(
    repository: Repository, commit: str, path: str | Path, baseline: Baseline | None = None
) -> StoredBaseline | None:
    """A baseline in a commit. None if there is no such file. Raises ValueError if it cannot be used."""

    def read(file: Path) -> bytes | None:
        (content,) = repository.read([f"{commit}:{repository.relative(file)}"])
        return content and repository.without_lfs(content)

    file = repository.top / path
    if baseline is None:
        if (content := read(file)) is None:
            return None
        baseline = document.parse(content)
    return StoredBaseline(baseline, file, lambda sha256, _: _checked(read(twin_path(file, sha256)), sha256), commit)


@cache
def listed_in(repository: Repository, commit: str, folder: str) -> list[BaselineHeader]:
    """Each baseline under a folder of a commit."""
    names = (PurePosixPath(entry.path) for entry in repository.entries(commit) if entry.path.endswith(".json"))
    paths = [path for path in names if path.is_relative_to(folder) and "\n" not in str(path)]
    contents = (repository.without_lfs(content or b"") for content in repository.read([f"{commit}:{x}" for x in paths]))
    return list(filter(None, map(listed, (repository.top / path for path in paths), contents)))
