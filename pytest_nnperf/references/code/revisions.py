"""The project of a run, and its old revisions as places where a test can run."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...core import scratch
from ...core.errors import NnperfError
from ...core.scratch import ScratchFiles
from .checkout import Checkout
from .git import FETCH, FETCH_IN_CI, GitError, Repository
from .moved_root import RootMove, move_since
from .project import Project

if TYPE_CHECKING:
    from ...subjects.call.hosted import Origin


class Revisions(ScratchFiles):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.project = Project.around(root)
        self.root = self.project.relative(root) or "."
        """From the top of the repository."""
        self._checkouts: dict[str, Checkout] = {}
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

    def checkout(self, commit: str) -> Checkout:
        """The scratch copy of a commit, which is made once. Raises GitError if the commit cannot be read."""
        if commit not in self._checkouts:
            folder = self.enter_context(scratch.folder())
            repository = self.repository("A checkout")
            self._checkouts[commit] = Checkout(self.project, repository, commit, folder, self._move_since(commit))
        return self._checkouts[commit]

    def in_working_tree(self, origin: Origin) -> Origin:
        """The origin for workers that take the project's code from its source, even where a copy is installed."""
        top, copies = str(self.project.top), self.project.installed_copies
        # Such a copy must not be imported before a worker knows which revision it is to run.
        own = {Path(place).stem for place in copies}
        submodules = tuple(name for name in origin.program.submodules if name.partition(".")[0] not in own)
        program = replace(origin.program, packages=origin.program.packages - own, submodules=submodules)
        return replace(origin, program=program, trees={"working": top, "own": top, "copies": copies})

    def in_checkout(self, origin: Origin, checkout: Checkout) -> Origin:
        origin, changed = self.in_working_tree(origin), Path(self.new_path())
        changed.write_text(json.dumps(sorted(checkout.changed)))
        trees = {"own": str(checkout.top), "changed_file": str(changed), "read_only": [*map(str, checkout.read_only)]}
        return replace(origin, trees={**origin.trees, **trees, "scratch": scratch.root()})
