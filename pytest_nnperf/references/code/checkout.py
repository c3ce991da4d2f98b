"""An old revision's files in a scratch folder, with what git does not hold taken from the working tree."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...core import private_copies
from ...core.files import CACHES, is_environment, link_or_copy, walk
from ...core.units import some_of
from . import landlock
from .git import LFS_POINTER, SHORT, GitError, Repository
from .project import Project, RootMove, is_same_file
from .tree import Tree

_LARGEST_POINTER_BYTES, _LARGEST_COPIED_BYTES = 200, 64 << 20
_MAX_ENTRIES = 50_000
"""Beyond so many files and folders, a whole folder becomes one link."""
_FREE_SPACE_SHARE = 0.5
"""Where writes cannot be forbidden, nothing is linked, and copies may take this share of the free space."""


class Mirror:
    """Gives a scratch copy the files that git does not hold, so that nothing done to them there changes the originals.

    Folders are made anew, so that removing or replacing a file in one harms nothing.
    """

    def __init__(self, working: Path, own: Path) -> None:
        """`working` is the top of the user's tree, and `own` that of the scratch copy."""
        self._working, self._own = working, own
        self._can_link = landlock.is_available()
        self.left_out: list[Path] = []
        """The places of what could be neither linked nor copied."""

    def guard_link(self, place: Path) -> None:
        """Where writes cannot be forbidden, a link that leads out of the copy is replaced by what it leads to."""
        real = Path(os.path.realpath(place)) if not self._can_link and place.is_symlink() else self._own
        if not real.is_relative_to(self._own) and (os.path.isfile(real) or os.path.isdir(real)):
            place.unlink()
            self.add({place: real})

    def add(self, sources: Mapping[Path, Path]) -> None:
        """Puts each source, which is a file or a folder, in the place that is its key."""
        spare_bytes = 0 if self._can_link else _FREE_SPACE_SHARE * shutil.disk_usage(self._own).free
        for size, source, place in sorted(self._make_folders(sources)):
            spare_bytes -= size
            if self._can_link or spare_bytes < 0:
                self._link(place, source)
            elif os.access(source, os.R_OK):
                shutil.copy2(source, place)

    def _make_folders(self, sources: Mapping[Path, Path]) -> list[tuple[int, Path, Path]]:
        """Returns the size, the source and the place of each file. The shallowest folders are made first."""
        pending = deque((source, place) for place, source in sources.items())
        files, spare_entries, entered = [], _MAX_ENTRIES, dict[Path, Path]()
        while pending:
            source, place = pending.popleft()
            real = Path(os.path.realpath(source))
            place.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() and real.is_relative_to(self._working):
                link_or_copy(place, self._own / real.relative_to(self._working))
            elif real in entered:  # Links may lead in a circle.
                link_or_copy(place, entered[real])
            elif real.is_char_device():
                link_or_copy(place, real)
            elif os.path.isfile(real):
                files.append((real.stat().st_size, real, place))
            elif os.path.isdir(real) and os.access(real, os.R_OK | os.X_OK):
                names = [name for name in os.listdir(real) if name not in CACHES]
                if is_environment(real):
                    self._link(place, real, is_needed=False)
                elif len(names) > spare_entries or self._own.is_relative_to(real):
                    self._link(place, real)
                else:
                    place.mkdir(exist_ok=True)
                    entered[real], spare_entries = place, spare_entries - len(names)
                    pending += ((real / name, place / name) for name in names)
        return files

    def _link(self, place: Path, target: Path, *, is_needed: bool = True) -> None:
        if self._can_link:
            place.symlink_to(target)
        elif is_needed:
            self.left_out.append(place)


def _sha256(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            found.update(chunk)
    return found.hexdigest()


class Untracked(NamedTuple):
    """Where a scratch copy gets the files that git does not hold. By default, all come from the working tree."""

    prepared: Path | None = None
    """A folder with what `prepare` has made for the commit, which comes first."""
    left_out: frozenset[str] = frozenset()
    """Paths under which nothing is taken from the working tree."""
    only_environments: bool = False
    """Whether nothing but virtual environments is, as `prepare` itself must start with no model in place."""
    todays_tests: frozenset[str] = frozenset()
    """Files that are the working tree's too, or are absent as they are there, whatever the commit holds."""


class Checkout:
    """A scratch copy of a commit. Making it raises GitError if the commit cannot be read."""

    def __init__(
        self,
        project: Project,
        repository: Repository,
        commit: str,
        folder: Path,
        move: RootMove | None,
        untracked: Untracked,
    ) -> None:
        """With `move`, the rootdir is put where it is today, so that each path means the same in both trees."""
        self._project, self.commit, self._folder, self.untracked = project, commit, folder, untracked
        self.top = Path(os.path.realpath(folder)) / "old" / project.top.name
        self.files: set[str] = set()
        self.prepared = walk(untracked.prepared) if untracked.prepared else set()
        self._sources: dict[Path, Path] = {}
        """For each place that git cannot fill, the file or folder that does."""
        self._ignored: list[str] = []
        self._gaps: list[str] = []
        self._export(repository, commit, "", move)
        for path in untracked.todays_tests:
            self._take_from_today(path)
        self.tree = Tree(self.top, self.files)
        self._mirror = Mirror(project.top, self.top)
        self.read_only = {project.top, Path(os.path.realpath(repository.own_file("")))}
        for path in self.files:
            self._mirror.guard_link(self.top / path)
        if untracked.prepared:
            self._add_prepared(untracked.prepared)
        for path in self._ignored:
            self._add_ignored(path)
        self._mirror.add(self._sources)
        repository.share_history(self.top, commit)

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
        self._ignored += (prefix + path for path in repository.ignored())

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
        if not (pointer := LFS_POINTER.fullmatch(file.read_bytes())) or is_same_file(file, own):
            return
        name, size = pointer[1].decode(), int(pointer[2])
        is_own = own.is_file() and own.stat().st_size == size and _sha256(own) == name
        stored = own if is_own else repository.lfs_file(name)
        if stored.is_file():
            file.unlink()
            self._sources[file] = stored
        elif (content := repository.without_lfs(pointer[0])) != pointer[0]:
            file.write_bytes(content)
        else:
            self._gaps.append(f"the LFS file {path} (run `git lfs fetch origin {self.commit[:SHORT]}`)")

    def _take_from_today(self, path: str) -> None:
        source, place = self._project.top / path, self.top / path
        with contextlib.suppress(OSError):  # It may be a folder on one side.
            if Path(os.path.realpath(place.parent)).is_relative_to(self.top):
                self._sources.pop(place, None)
                self.files.discard(path)
                place.unlink(missing_ok=True)
                if os.path.lexists(source):
                    place.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(source, place, follow_symlinks=False)
                    self.files.add(path)

    def _add_prepared(self, folder: Path) -> None:
        for path in self.prepared:
            place = self.top / path
            if Path(os.path.realpath(place.parent)).is_relative_to(self.top):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.unlink(missing_ok=True)
                self._sources[place] = folder / path

    def _add_ignored(self, path: str) -> None:
        source, place, left_out = self._project.top / path, self.top / path, self.untracked.left_out
        if not CACHES.isdisjoint(path.split("/")) or path.endswith(".pyc") or self.top.is_relative_to(source):
            return
        if path in left_out or (self.untracked.only_environments and not is_environment(source)):
            return
        is_partly_left_out = any(PurePosixPath(each).is_relative_to(path) for each in left_out)
        if source.is_dir() and (place.is_dir() or is_partly_left_out) and not place.is_symlink():
            for child in source.iterdir():
                self._add_ignored(f"{path}/{child.name}")
            return
        is_free = not os.path.lexists(place) and self._sources.keys().isdisjoint((place, *place.parents))
        if is_free and Path(os.path.realpath(place.parent)).is_relative_to(self.top):
            self._sources[place] = source

    def prepare_for_writes(self, paths: Iterable[str]) -> None:
        """Copies those of the ignored files that are small. Native code cannot be made to copy one before it writes."""
        for path in paths:
            place = self.top / path
            is_small = os.path.isfile(place) and place.stat().st_size <= _LARGEST_COPIED_BYTES
            if path not in self.files:
                private_copies.make_private(str(place if is_small else place.parent), str(self.top))

    def is_shared(self, path: str) -> bool:
        """Whether a file here is the working tree's, since neither git nor `prepare` has given one."""
        return path not in self.files and path not in self.prepared and os.path.isfile(self._project.top / path)

    @cached_property
    def changed(self) -> frozenset[str]:
        """The files that are not the same in the working tree, or that only one side has."""
        project = self._project
        paths = self.files | project.files | self.prepared
        return frozenset(path for path in paths if not is_same_file(self.top / path, project.top / path))

    @property
    def notes(self) -> list[str]:
        notes = [f"The old side lacks {gap}." for gap in self._gaps]
        if left_out := [each.relative_to(self.top).as_posix() for each in self._mirror.left_out]:
            notes.append(
                f"The old side lacks {some_of(left_out)}: there is no room for a copy under TMPDIR, and this system "
                "cannot keep old code from writing through a link. Give TMPDIR more room, or use Linux 6.2 or later."
            )
        return notes
