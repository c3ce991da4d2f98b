"""Finding the code that a call is timed against: that of the commit that last changed its baseline."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from ...core import scratch
from ...subjects.base import Origin, Side
from ...subjects.call.subject import CallSubject
from ..baseline.document import Baseline, Code
from ..kinds import NoOldCode, SameCode
from . import footprint
from .checkout import Checkout
from .git import GitError, Repository
from .project import Project

_FETCH = "Fetch the history: `git fetch --unshallow`, or `fetch-depth: 0` on GitHub and `GIT_DEPTH: 0` on GitLab."


class Revisions(contextlib.ExitStack):
    """The project of a run, and the old revisions that its tests have needed."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.project = Project.around(root)
        self._checkouts: dict[str, Checkout] = {}

    def _checkout(self, repository: Repository, commit: str) -> Checkout:
        if commit not in self._checkouts:
            self._checkouts[commit] = Checkout(self.project, repository, commit, self.enter_context(scratch.folder()))
        return self._checkouts[commit]

    def in_working_tree(self, side: Side, origin: Origin) -> Side:
        """The side, with workers that take the project's code from its source even where it is installed."""
        assert isinstance(side.subject, CallSubject)
        top, copies = str(self.project.top), self.project.installed_copies()
        # An installed copy must not be imported before a worker knows which revision it is to run.
        own = {Path(place).stem for place in copies}
        submodules = tuple(name for name in origin.program.submodules if name.partition(".")[0] not in own)
        program = replace(origin.program, packages=origin.program.packages - own, submodules=submodules)
        subject = replace(side.subject, origin=origin._replace(program=program))
        return side._replace(subject=subject.with_arguments(trees={"working": top, "own": top, "copies": copies}))

    def old_side(self, baseline: Baseline, path: Path, new: Side) -> tuple[Side | SameCode | NoOldCode, list[str]]:
        """With notes on it. `path` is the baseline's."""
        code, project, repository = baseline.code, self.project, self.project.repository
        assert code
        is_as_recorded = footprint.is_held_by(code, project.top, project.files)
        try:
            if isinstance(repository, GitError):
                raise repository
            return self._from_history(repository, baseline, path, new, is_as_recorded)
        except GitError as error:
            message = (
                f"The code has changed, and git cannot give the old code to time it against: {error}. "
                "Run in a git clone, or pass the old function as reference=."
            )
            return SameCode() if is_as_recorded else NoOldCode(message, update_helps=False), []

    def _from_history(
        self, repository: Repository, baseline: Baseline, path: Path, new: Side, is_as_recorded: bool
    ) -> tuple[Side | SameCode | NoOldCode, list[str]]:
        code, shown = baseline.code, self.project.relative(path)
        assert code
        commit = repository.last_to_change(shown) if shown else None
        lack = None
        if not (commit and shown and repository.holds_as_it_is(commit, shown)):
            message = "The code has changed since the baseline was recorded, and no commit holds the code as it was."
            commit, lack = repository.head(), NoOldCode(f"{message} Record it again, and commit the two together.")
        elif repository.is_where_history_is_cut(commit):
            message = f"The code has changed, and this shallow clone lacks the old code to time it against. {_FETCH}"
            lack = NoOldCode(message, update_helps=False)
        if is_as_recorded and (lack or not self._uses_a_new_file(repository, commit, code)):
            return SameCode(), []
        checkout = self._checkout(repository, commit) if commit else None
        is_recorded_code = bool(checkout and footprint.is_held_by(code, checkout.top, checkout.files))
        if lack and not is_recorded_code:
            return lack, []
        assert checkout
        if not (is_recorded_code or is_as_recorded or self._may_differ(checkout, code)):
            return SameCode(), []
        why = "holds the code that was recorded" if lack else "is the last to have changed the baseline"
        return self._side(checkout, baseline, new), [
            f"The old side is {checkout.commit[:10]}, which {why}.",
            *checkout.notes,
        ]

    def _uses_a_new_file(self, repository: Repository, commit: str | None, code: Code) -> bool:
        assert commit
        entries = repository.entries(commit)
        submodules = tuple(f"{each.path}/" for each in entries if each.is_submodule)
        added = (
            path for path in self.project.files - {each.path for each in entries} if not path.startswith(submodules)
        )
        return footprint.uses_any_added(code, self.project, added)

    def _may_differ(self, checkout: Checkout, code: Code) -> bool:
        """The commit may hold later code than was recorded, as after a squash merge."""
        changed = {path for path in checkout.changed if not _is_of_a_baseline(self.project.top / path)}
        added = changed - checkout.files
        return footprint.uses_any_added(code, self.project, added) or footprint.may_use_any(
            code, self.project, changed - {path for path in added if not path.endswith(".py")}
        )

    def _side(self, checkout: Checkout, baseline: Baseline, new: Side) -> Side:
        subject = new.subject
        assert isinstance(subject, CallSubject) and subject.origin
        changed = Path(subject.borrowed.new_path())
        changed.write_text(json.dumps(sorted(checkout.changed)))
        trees = subject.origin.arguments["trees"] | {"own": str(checkout.top), "changed_file": str(changed)}
        settings = subject.settings.as_recorded(baseline.committed or {})
        old = replace(subject, name=f"{subject.name} at {checkout.commit[:10]}", settings=settings)
        return Side(old.apart().with_arguments(trees=trees), new.case, baseline.counts)


def _is_of_a_baseline(path: Path) -> bool:
    if path.suffix != ".json":
        return path.suffix == ".twin"
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b'"graph_sha256"' in file.read(1 << 16)
    return False
