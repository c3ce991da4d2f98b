"""An old revision's files in a scratch folder, with what git does not hold taken from the working tree."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from functools import cached_property
from pathlib import Path

from ...core.units import some_of
from .git import SHORT, GitError, Repository, git
from .mirror import Mirror
from .moved_root import RootMove
from .project import CACHES, Project, is_same_file

_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid sha256:([0-9a-f]{64})\r?\nsize (\d+)\s*")
_LARGEST_POINTER_BYTES = 200


def _sha256(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            found.update(chunk)
    return found.hexdigest()


def _in_lfs_store(repository: Repository, name: str) -> Path:
    return repository.own_file(f"lfs/objects/{name[:2]}/{name[2:4]}/{name}")


def without_lfs(repository: Repository, content: bytes) -> bytes:
    """What a pointer stands for, if that can be had. Anything else is returned as it is."""
    if pointer := _LFS_POINTER.fullmatch(content):
        with contextlib.suppress(OSError):
            return _in_lfs_store(repository, pointer[1].decode()).read_bytes()
        with contextlib.suppress(GitError):
            return git(repository.top, "lfs", "smudge", given=content)
    return content


class Checkout:
    """A scratch copy of a commit. Making it raises GitError if the commit cannot be read."""

    def __init__(
        self, project: Project, repository: Repository, commit: str, folder: Path, move: RootMove | None = None
    ) -> None:
        """With `move`, the rootdir is put where it is today, so that each path means the same in both trees."""
        self._project, self.commit, self._folder = project, commit, folder
        self.top = Path(os.path.realpath(folder)) / "old" / project.top.name
        self.files: set[str] = set()
        self._sources: dict[Path, Path] = {}
        """For each place that git cannot fill, the user's file or folder that does."""
        self._ignored: list[str] = []
        self._gaps: list[str] = []
        self._export(repository, commit, "", move)
        self._mirror = Mirror(project.top, self.top)
        self._mirror.protect(repository.own_file(""))
        for path in self.files:
            self._mirror.guard_link(self.top / path)
        self._mirror.add(self._sources)
        self.read_only = self._mirror.read_only
        git(self.top, "init", "--quiet")  # For code that looks for the top of its repository.

    def _export(self, repository: Repository, commit: str, prefix: str, move: RootMove | None = None) -> None:
        (self.top / prefix).mkdir(parents=True, exist_ok=True)
        index = self._folder / "index"
        index.unlink(missing_ok=True)
        repository.export(commit, self.top / prefix, index)
        if move:
            aside = (self.top / move.then).rename(self._folder / "moved")
            (self.top / move.now).parent.mkdir(parents=True, exist_ok=True)
            aside.rename(self.top / move.now)
        for then, object_name, is_submodule in repository.entries(commit):
            path = move.forwards(then) if move else then
            if is_submodule:
                self._export_submodule(repository.top / path, object_name, f"{prefix}{path}")
            else:
                self.files.add(prefix + path)
                self._fill_in_lfs(repository, prefix + path)
        for path in repository.ignored():
            self._add_ignored(prefix + path)

    def _export_submodule(self, folder: Path, commit: str, path: str) -> None:
        with contextlib.suppress(GitError):
            if (folder / ".git").exists():
                self._export(Repository(folder), commit, f"{path}/")
                return
        self._gaps.append(f"the submodule {path} (fetch its history: `git submodule update --init`, with no --depth)")

    def _fill_in_lfs(self, repository: Repository, path: str) -> None:
        file, own = self.top / path, self._project.top / path
        if file.is_symlink() or file.stat().st_size > _LARGEST_POINTER_BYTES:
            return
        if not (pointer := _LFS_POINTER.fullmatch(file.read_bytes())) or is_same_file(file, own):
            return
        name, size = pointer[1].decode(), int(pointer[2])
        is_own = own.is_file() and own.stat().st_size == size and _sha256(own) == name
        stored = own if is_own else _in_lfs_store(repository, name)
        if stored.is_file():
            file.unlink()
            self._sources[file] = stored
        elif (content := without_lfs(repository, pointer[0])) != pointer[0]:
            file.write_bytes(content)
        else:
            self._gaps.append(f"the LFS file {path} (run `git lfs fetch origin {self.commit[:SHORT]}`)")

    def _add_ignored(self, path: str) -> None:
        source, place = self._project.top / path, self.top / path
        if not CACHES.isdisjoint(path.split("/")) or path.endswith(".pyc") or self.top.is_relative_to(source):
            return
        if place.is_dir() and source.is_dir() and not place.is_symlink():  # A part of it was tracked then.
            for child in source.iterdir():
                self._add_ignored(f"{path}/{child.name}")
            return
        is_free = not os.path.lexists(place) and self._sources.keys().isdisjoint((place, *place.parents))
        if is_free and Path(os.path.realpath(place.parent)).is_relative_to(self.top):
            self._sources[place] = source
            self._ignored += [] if path.endswith(".egg-info") else [path]

    @cached_property
    def changed(self) -> frozenset[str]:
        """The files that are not the same in the working tree, or that only one side has."""
        project = self._project
        return frozenset(
            path for path in self.files | project.files if not is_same_file(self.top / path, project.top / path)
        )

    @property
    def notes(self) -> list[str]:
        notes = [f"The old side lacks {gap}." for gap in self._gaps]
        if left_out := [each.relative_to(self.top).as_posix() for each in self._mirror.left_out]:
            notes.append(
                f"The old side lacks {some_of(left_out)}: there is no room for a copy under TMPDIR, and this system "
                "cannot keep old code from writing through a link. Give TMPDIR more room, or use Linux 6.2 or later."
            )
        if shared := [path for path in self._ignored if self.top / path in self._mirror.filled]:
            names = some_of(shared)
            notes.append(
                f"Both sides shared what git ignores, so a change in it does not show in their times: {names}."
            )
        return notes
