"""Where the rootdir was in a commit from before it was moved, as a project in a monorepo may be."""

from __future__ import annotations

from collections import Counter
from pathlib import PurePosixPath
from typing import NamedTuple

from .git import Repository
from .project import Project


def _rebased(path: str, source: str, target: str) -> str:
    pure = PurePosixPath(path)
    return str(target / pure.relative_to(source)) if pure.is_relative_to(source) else path


class RootMove(NamedTuple):
    """The rootdir's earlier and current paths. All paths are relative to the top of the repository."""

    then: str
    now: str

    def forwards(self, path: str) -> str:
        return _rebased(path, self.then, self.now)

    def backwards(self, path: str) -> str:
        return _rebased(path, self.now, self.then)


def move_since(project: Project, repository: Repository, root: str, commit: str) -> RootMove | None:
    """How `root` moved, if the commit lacks it. The source is the folder that lost the most of `root`'s files."""
    if root == "." or repository.object_at(commit, root):
        return None
    today = {path.removeprefix(f"{root}/") for path in project.files if path.startswith(f"{root}/")}
    lost = (PurePosixPath(each.path) for each in repository.entries(commit) if each.path not in project.files)
    found = Counter(str(folder) for path in lost for folder in path.parents if str(path.relative_to(folder)) in today)
    return next((RootMove(then, root) for then, files in found.most_common(1) if 2 * files >= len(today)), None)
