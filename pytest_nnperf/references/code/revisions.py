"""The project of a run, and its old revisions as places where a test can run."""

from __future__ import annotations

import json
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...core import scratch
from ...core.errors import NnperfError
from ...core.files import CACHES, building, cache_folder, short_digest
from ...core.progress import Progress
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from . import prepare, syntax
from .checkout import Checkout, Untracked
from .git import FETCH, FETCH_IN_CI, SHORT, GitError, Repository
from .moved_root import RootMove, move_since
from .prepare import PrepareError
from .project import Project, is_of_a_baseline

if TYPE_CHECKING:
    from ...subjects.call.hosted import Origin

_PROSE = (".md", ".rst")
_FROM_THE_WORKING_TREE = Untracked()


class Revisions(ScratchFiles):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.project = Project.around(root)
        self.root = self.project.relative(root) or "."
        """From the top of the repository."""
        self._checkouts: dict[tuple[str, Untracked], Checkout] = {}
        self._edits: dict[str, dict[str, bool]] = {}
        self._failures: dict[Path, PrepareError] = {}
        self._moves: dict[str, RootMove | None] = {}

    def repository(self, purpose: str) -> Repository:
        if isinstance(self.project.repository, GitError):
            error = self.project.repository
            raise NnperfError(f"{purpose} needs git's history: {error}. {error.fix or 'Run it in a git clone.'}")
        return self.project.repository

    def commit(self, revision: str, purpose: str) -> str:
        repository = self.repository(purpose)
        if commit := repository.resolve(revision):
            return commit
        remote, _, branch = revision.partition("/")
        if branch and remote in repository.remotes():  # A single-branch clone has no other, however deep it is.
            command = f"git fetch {'--unshallow ' * repository.is_shallow}{remote} {branch}:refs/remotes/{revision}"
            fix = f"Check its name, or fetch it with `{command}`. {FETCH_IN_CI}"
        else:
            fix = FETCH if repository.is_shallow else "Check its name, or fetch it."
        raise NnperfError(f"{purpose}: git knows no revision {revision!r}. {fix}")

    def _move_since(self, commit: str) -> RootMove | None:
        if commit not in self._moves:
            self._moves[commit] = move_since(self.project, self.repository("A revision"), self.root, commit)
        return self._moves[commit]

    def path_at(self, commit: str, path: Path) -> str | None:
        """Where a path of the working tree was in a commit, from the top. None for one outside the repository."""
        inside, move = self.project.relative(path), self._move_since(commit)
        return move.backwards(inside) if inside and move else inside

    def _new_checkout(self, commit: str, folder: Path, untracked: Untracked) -> Checkout:
        return Checkout(
            self.project, self.repository("A checkout"), commit, folder, self._move_since(commit), untracked
        )

    def checkout(self, commit: str, untracked: Untracked = _FROM_THE_WORKING_TREE) -> Checkout:
        """The scratch copy of a commit, which is made once. Raises GitError if the commit cannot be read."""
        if (key := (commit, untracked)) not in self._checkouts:
            self._checkouts[key] = self._new_checkout(commit, self.enter_context(scratch.folder()), untracked)
        return self._checkouts[key]

    def prepared(self, commit: str, settings: Settings, progress: Progress) -> Path:
        """The cached folder of the files that `prepare` makes for a commit. Raises PrepareError or GitError."""
        assert settings.prepare
        cache = cache_folder(settings.cache_dir, "prepared")
        made_by = settings.prepare, self.root, sys.implementation.cache_tag, sysconfig.get_platform()
        folder = cache / f"{commit}-{short_digest(repr(made_by).encode())}"
        if folder in self._failures:
            raise self._failures[folder]
        try:
            with building(folder, cache) as partial, scratch.folder() as place:
                if partial:
                    progress(f"running prepare at {commit[:SHORT]}")
                    checkout = self._new_checkout(commit, place, Untracked(only_environments=True))
                    prepare.run(settings.prepare, checkout, self.root, partial)
        except (PrepareError, OSError) as error:
            self._failures[folder] = PrepareError(str(error))
            raise self._failures[folder] from None
        return folder

    def edits_since(self, commit: str) -> dict[str, bool]:
        """The paths that differ from a commit, but for baselines, each with whether only prose or comments differ."""
        if commit not in self._edits:
            repository, project = self.repository("A revision"), self.project
            paths = [x for x in repository.changed_since(commit) if CACHES.isdisjoint(x.split("/"))]
            paths = [path for path in paths if not is_of_a_baseline(project.top / path)]
            modules = [path for path in paths if path.endswith(".py") and path in project.files and "\n" not in path]
            edits = {path: path.endswith(_PROSE) for path in paths}
            for path, old in zip(modules, repository.read([f"{commit}:{path}" for path in modules]), strict=True):
                edits[path] = old is not None and syntax.digest(old) == syntax.digest(project.tree.source(path))
            self._edits[commit] = edits
        return self._edits[commit]

    def without_own_packages(self, origin: Origin) -> Origin:
        """An installed copy of the project must not be imported before a worker knows which revision it is to run."""
        own = {Path(place).stem for place in self.project.installed_copies}
        submodules = tuple(name for name in origin.program.submodules if name.partition(".")[0] not in own)
        return replace(
            origin, program=replace(origin.program, packages=origin.program.packages - own, submodules=submodules)
        )

    def in_working_tree(self, origin: Origin) -> Origin:
        """The origin for workers that take the project's code from its source, even where a copy is installed."""
        top, copies = str(self.project.top), self.project.installed_copies
        return replace(self.without_own_packages(origin), trees={"working": top, "own": top, "copies": copies})

    def in_checkout(self, origin: Origin, checkout: Checkout) -> Origin:
        origin, changed = self.in_working_tree(origin), Path(self.new_path())
        changed.write_text(json.dumps(sorted(checkout.changed)))
        trees = {"own": str(checkout.top), "changed_file": str(changed), "read_only": [*map(str, checkout.read_only)]}
        return replace(origin, trees={**origin.trees, **trees, "scratch": scratch.root()})
