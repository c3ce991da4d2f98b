"""Finding the code that a call is timed against: that of the commit that last changed its baseline."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...core.results import Result
from ...core.units import some_of
from ...subjects.base import Side
from ...subjects.call.hosted import HostedCall
from .. import same_model
from ..baseline.document import Baseline, Code
from ..reference import Gap, OldSide
from ..stored import StoredBaseline
from . import used_files
from .checkout import Checkout
from .git import FETCH, SHORT, GitError, Repository
from .project import Project
from .revisions import Revisions

_UNCHANGED = "None of the project's files that the test imports or reads has changed, so there was no replay."
_CANNOT_RUN = "the old code cannot be run"
_NOT_COMMITTED = Gap(
    _CANNOT_RUN,
    "The code has changed since the baseline was recorded, and no commit holds the code as it was. "
    "Record it again, and commit the two together.",
)
_SHALLOW = Gap(
    _CANNOT_RUN,
    f"The code has changed, and this shallow clone lacks the old code to time it against. {FETCH}",
    update_helps=False,
)


@dataclass(frozen=True)
class RevisionSide(OldSide):
    """A call as it was in a commit."""

    def after_failure(self, cause: str) -> OldSide:
        fix = f"The old code cannot be timed. {cause} If that cannot be mended, record it again."
        return OldSide(gap=Gap(_CANNOT_RUN, fix), notes=self.notes)


def find(revisions: Revisions, stored: StoredBaseline, counts: Result, new: Side) -> OldSide:
    """The old side of a call, for a baseline in the working tree or in a commit."""
    baseline, project = stored.baseline, revisions.project
    same = replace(same_model.old_side(baseline, counts, new, _UNCHANGED), has_same_outputs=True)
    if stored.commit:
        return _in_checkout(revisions, revisions.checkout(stored.commit), baseline, counts, new) or same
    code = baseline.code
    assert code
    is_as_recorded = used_files.matches_recorded_files(code, project.top, project.files)
    try:
        if isinstance(project.repository, GitError):
            raise project.repository
        commit, gap = _commit_of(project.repository, project.relative(stored.path))
        if is_as_recorded and (gap or not commit or not _uses_a_new_file(project, project.repository, commit, code)):
            return same
        checkout = revisions.checkout(commit) if commit else None
    except GitError as error:
        fix = error.fix or "Run in a git clone, or pass the old function as reference=."
        message = f"The code has changed, and git cannot give the old code to time it against: {error}. {fix}"
        return same if is_as_recorded else OldSide(gap=Gap(_CANNOT_RUN, message, update_helps=False))
    if gap and not (checkout and used_files.matches_recorded_files(code, checkout.top, checkout.files)):
        return OldSide(gap=gap)
    assert checkout
    if found := _in_checkout(revisions, checkout, baseline, counts, new):
        why = "holds the code that was recorded" if gap else "is the last to have changed the baseline"
        return replace(found, notes=(f"The old side is {checkout.commit[:SHORT]}, which {why}.", *found.notes))
    if edited := used_files.edited(code, checkout.top, checkout.files):
        reason = f"{checkout.commit[:SHORT]} holds the baseline with another {some_of(edited)} than was recorded"
        return replace(same, not_reproduced=Gap(reason, "Record it again."))
    return same


def _commit_of(repository: Repository, path: str | None) -> tuple[str | None, Gap | None]:
    """The commit to try, and why it serves only if it turns out to hold the recorded code."""
    last = repository.last_to_change(path) if path else None
    if not (path and last and repository.object_at(*last) == repository.object_of(path)):
        return repository.head(), _NOT_COMMITTED
    return last[0], _SHALLOW if repository.is_where_history_is_cut(last[0]) else None


def _in_checkout(
    revisions: Revisions, checkout: Checkout, baseline: Baseline, counts: Result, new: Side
) -> OldSide | None:
    """The call in a scratch copy. None if nothing that it uses differs there."""
    code, subject = baseline.code, new.subject.in_subprocess()
    assert code and isinstance(subject, HostedCall)
    if not _may_differ(revisions.project, checkout, code):
        return None
    old = replace(
        subject,
        name=f"{subject.name} at {checkout.commit[:SHORT]}",
        settings=same_model.recorded_settings(baseline, subject.settings),
        origin=revisions.in_checkout(subject.origin.of_test(baseline.test, baseline.name), checkout),
    )
    return RevisionSide(new._replace(subject=old, counts=counts), notes=tuple(checkout.notes))


def _uses_a_new_file(project: Project, repository: Repository, commit: str, code: Code) -> bool:
    entries = repository.entries(commit)
    submodules = tuple(f"{each.path}/" for each in entries if each.is_submodule)
    added = project.files - {each.path for each in entries}
    return used_files.uses_any_added(code, project, (path for path in added if not path.startswith(submodules)))


def _may_differ(project: Project, checkout: Checkout, code: Code) -> bool:
    """The commit may hold later code than was recorded, as after a squash merge, and then uses other files."""
    changed = {
        path for path in checkout.changed if not used_files.is_of_a_baseline(project.top / path, checkout.top / path)
    }
    added = changed - checkout.files
    if used_files.uses_any_added(code, project, added):
        return True
    if used_files.matches_recorded_files(code, checkout.top, checkout.files):
        return not used_files.matches_recorded_files(code, project.top, project.files)
    return used_files.may_use_any(code, project, changed - {path for path in added if not path.endswith(".py")})
