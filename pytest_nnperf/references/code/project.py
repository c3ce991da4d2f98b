"""The files of the project under test, and the places outside it that hold copies of them."""

from __future__ import annotations

import contextlib
import filecmp
import importlib.metadata
import importlib.util
import json
import os
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from ...core.files import CACHES, walk
from ...subjects.call.sources import Owner, owner_of, place_of
from .git import GitError, Repository
from .tree import Tree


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
            url = urllib.parse.urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
            if url.scheme == "file" and self.relative(urllib.request.url2pathname(url.path)) is not None:
                names |= {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
        return names


def _is_copy(installed: Path, own: Path) -> bool:
    """Whether an installed module is a copy of ours. For an empty `__init__.py`, a module beside it must be too."""
    if not is_same_file(installed, own):
        return False
    beside = (each for each in installed.parent.glob("*.py") if each.stat().st_size)
    return bool(own.stat().st_size) or any(is_same_file(each, own.with_name(each.name)) for each in beside)
