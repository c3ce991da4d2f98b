"""Finding the code that a call is timed against: that of the commit that last changed its baseline."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...core.units import some_of
from ...subjects.base import Side
from ...subjects.call.hosted import HostedCall
from ..baseline.document import Baseline, Code
from ..kinds import NoOldCode, SameCode
from . import used_files
from .checkout import Checkout
from .git import FETCH, SHORT, GitError, Repository
from .project import Project
from .revisions import Revisions

_NOT_COMMITTED = NoOldCode(
    "The code has changed since the baseline was recorded, and no commit holds the code as it was. "
    "Record it again, and commit the two together."
)
_SHALLOW = NoOldCode(
    f"The code has changed, and this shallow clone lacks the old code to time it against. {FETCH}", update_helps=False
)


class OldCode(NamedTuple):
    side: Side | SameCode | NoOldCode
    notes: tuple[str, ...] = ()


def of_baseline(revisions: Revisions, baseline: Baseline, path: Path, new: Side) -> OldCode:
    """For a baseline in the working tree."""
    code, project = baseline.code, revisions.project
    assert code
    is_as_recorded = used_files.matches_recorded_files(code, project.top, project.files)
    try:
        if isinstance(project.repository, GitError):
            raise project.repository
        commit, lack = _commit_of(project.repository, project.relative(path))
        if is_as_recorded and (lack or not commit or not _uses_a_new_file(project, project.repository, commit, code)):
            return OldCode(SameCode())
        checkout = revisions.checkout(commit) if commit else None
    except GitError as error:
        fix = error.fix or "Run in a git clone, or pass the old function as reference=."
        message = f"The code has changed, and git cannot give the old code to time it against: {error}. {fix}"
        return OldCode(SameCode() if is_as_recorded else NoOldCode(message, update_helps=False))
    if lack and not (checkout and used_files.matches_recorded_files(code, checkout.top, checkout.files)):
        return OldCode(lack)
    assert checkout
    why = "holds the code that was recorded" if lack else "is the last to have changed the baseline"
    found = in_checkout(revisions, checkout, baseline, new)
    if isinstance(found.side, SameCode) and (edited := used_files.edited(code, checkout.top, checkout.files)):
        untimed = f"{checkout.commit[:SHORT]} holds the baseline with another {some_of(edited)} than was recorded"
        return OldCode(SameCode(untimed))
    note = f"The old side is {checkout.commit[:SHORT]}, which {why}."
    return found._replace(notes=(note, *found.notes)) if isinstance(found.side, Side) else found


def _commit_of(repository: Repository, path: str | None) -> tuple[str | None, NoOldCode | None]:
    """The commit to try, and why it serves only if it turns out to hold the recorded code."""
    last = repository.last_to_change(path) if path else None
    if not (path and last and repository.object_at(*last) == repository.object_of(path)):
        return repository.head(), _NOT_COMMITTED
    return last[0], _SHALLOW if repository.is_where_history_is_cut(last[0]) else None


def in_checkout(revisions: Revisions, checkout: Checkout, baseline: Baseline, new: Side) -> OldCode:
    code, subject = baseline.code, new.subject.in_subprocess()
    assert code and isinstance(subject, HostedCall)
    if not _may_differ(revisions.project, checkout, code):
        return OldCode(SameCode())
    old = replace(
        subject,
        name=f"{subject.name} at {checkout.commit[:SHORT]}",
        settings=subject.settings.as_recorded(baseline.committed or {}),
        origin=revisions.in_checkout(subject.origin.of_test(baseline.test, baseline.name), checkout),
    )
    return OldCode(new._replace(subject=old, counts=baseline.counts), tuple(checkout.notes))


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
