"""The files of the project under test, and the places outside it that hold copies of them."""

from __future__ import annotations

import contextlib
import filecmp
import importlib.metadata
import importlib.util
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlparse

from ...core.files import CACHES, is_environment, walk
from ...subjects.call.sources import Owner, owner_of, place_of
from .git import GitError, Repository
from .tree import Tree, is_data

_MAX_WATCHED_FOLDERS = 2000


def _rebased(path: str, source: str, target: str) -> str:
    pure = PurePosixPath(path)
    return str(target / pure.relative_to(source)) if pure.is_relative_to(source) else path


class RootMove(NamedTuple):
    """The earlier and the current path of a rootdir that was moved, from the top of the repository."""

    then: str
    now: str

    def forwards(self, path: str) -> str:
        return _rebased(path, self.then, self.now)

    def backwards(self, path: str) -> str:
        return _rebased(path, self.now, self.then)


def is_same_file(one: Path, other: Path) -> bool:
    if one.is_symlink() and other.is_symlink():
        return os.readlink(one) == os.readlink(other)
    with contextlib.suppress(OSError):
        return one.samefile(other) or filecmp.cmp(one, other, shallow=False)
    return False


def is_of_a_baseline(*versions: Path) -> bool:
    """Whether a file is a baseline or a twin, judged by the first of its versions that exists."""
    for path in filter(os.path.isfile, versions):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return path.suffix == ".twin" or (path.suffix == ".json" and b'"graph_sha256"' in file.read(1 << 20))
    return False


def installed_from(distribution: importlib.metadata.Distribution, *, only_editable: bool = False) -> Path | None:
    """The local folder or file that a distribution was installed from, if it was."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = urlparse(origin.get("url", ""))
    if url.scheme != "file" or (only_editable and not origin.get("dir_info", {}).get("editable")):
        return None
    from urllib.request import url2pathname

    return Path(os.path.realpath(url2pathname(url.path)))


@dataclass(frozen=True)
class Project:
    top: Path
    """The top of its repository, or with none its rootdir."""
    repository: Repository | GitError
    _relative: dict[str | Path, str | None] = field(default_factory=dict, compare=False)

    @classmethod
    def around(cls, root: Path) -> Project:
        try:
            repository = Repository.around(root)
        except GitError as error:
            return cls(Path(os.path.realpath(root)), error)
        project = cls(repository.top, repository)
        inside = f"{project.relative(root)}/".removeprefix("./")
        if any(path.startswith(inside) for path in project.files):
            return project
        return cls(Path(os.path.realpath(root)), GitError("the repository around the rootdir ignores it"))

    @cached_property
    def files(self) -> frozenset[str]:
        """The files that git does not ignore, relative to `top`, without caches and installed packages."""
        found = self.repository.files() if isinstance(self.repository, Repository) else walk(self.top)
        own = (path for path in found if CACHES.isdisjoint(path.split("/")) and "site-packages/" not in path)
        return frozenset(path for path in own if os.path.lexists(self.top / path) and not path.endswith("/"))

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.top, self.files)

    def relative(self, path: str | Path) -> str | None:
        """The path from `top`. None for a path outside it."""
        if path not in self._relative:  # Every test of a run asks about the same modules.
            real = Path(os.path.realpath(path))
            self._relative[path] = real.relative_to(self.top).as_posix() if real.is_relative_to(self.top) else None
        return self._relative[path]

    def ignored_folders(self) -> Iterator[Path]:
        """The folders that hold ignored data, the shallowest first. Beyond the limit, only Python's reads are seen."""
        ignored = self.repository.ignored() if isinstance(self.repository, Repository) else []
        pending = [self.top / path for path in ignored if is_data(self.top, path)]
        yield from {path.parent for path in pending}
        pending = list(filter(os.path.isdir, pending))
        for number, folder in enumerate(pending):
            if number == _MAX_WATCHED_FOLDERS:
                return
            yield folder
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                inner = (Path(entry.path) for entry in entries if entry.is_dir() and entry.name not in CACHES)
                pending += (path for path in inner if len(pending) < _MAX_WATCHED_FOLDERS and not is_environment(path))

    def move_since(self, repository: Repository, root: str, commit: str) -> RootMove | None:
        """How `root` moved, if the commit lacks it. The source is the folder that lost the most of `root`'s files."""
        if root == "." or repository.object_at(commit, root):
            return None
        today = {path.removeprefix(f"{root}/") for path in self.files if path.startswith(f"{root}/")}
        lost = (PurePosixPath(entry.path) for entry in repository.entries(commit) if entry.path not in self.files)
        losses = Counter(str(up) for path in lost for up in path.parents if str(path.relative_to(up)) in today)
        return next((RootMove(then, root) for then, files in losses.most_common(1) if 2 * files >= len(today)), None)

    @cached_property
    def installed_copies(self) -> dict[str, str]:
        """For each package that `pip install .` copied from here: its place, and that of its source.

        Both sides would otherwise import that one copy.
        """
        packages = [path.removesuffix(".py").removesuffix("/__init__") for path in self.files if path.endswith(".py")]
        copies = {}
        for source in sorted(packages, key=lambda path: -path.count("/")):  # The shallowest comes last, and wins.
            name = PurePosixPath(source).name
            file = place_of(name) if name.isidentifier() else None
            if file and owner_of(file) is Owner.LIBRARY and file.endswith(".py"):
                is_package = file.endswith("__init__.py")
                own = f"{source}/__init__.py" if is_package else f"{source}.py"
                if own in self.files and (name in self._installed_from_here or _is_copy(Path(file), self.top / own)):
                    copies[os.path.dirname(file) if is_package else file] = source if is_package else own
        return copies

    @cached_property
    def _installed_from_here(self) -> set[str]:
        names = set()
        for distribution in importlib.metadata.distributions():
            if (source := installed_from(distribution)) and self.relative(source) is not None:
                names |= {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
        return names


def _is_copy(installed: Path, own: Path) -> bool:
    """Whether an installed module is a copy of ours. For an empty `__init__.py`, a module beside it must be too."""
    if not is_same_file(installed, own):
        return False
    beside = (each for each in installed.parent.glob("*.py") if each.stat().st_size)
    return bool(own.stat().st_size) or any(is_same_file(each, own.with_name(each.name)) for each in beside)
