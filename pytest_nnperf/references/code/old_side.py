"""Finding the code that a call is timed against: that of the commit that last changed its baseline."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, replace

from ...core.progress import Progress
from ...core.results import Result
from ...core.units import some_of
from ...subjects.base import Side
from ...subjects.call.hosted import HostedCall
from .. import same_model
from ..reference import Gap, OldSide
from ..stored import StoredBaseline
from . import old_files, skipping
from .checkout import Checkout
from .git import FETCH, SHORT, GitError
from .revisions import Revisions

_log = logging.getLogger(__name__)
_UNCHANGED = "Nothing of the project that the test uses has changed, so there was no replay."
_OLDER_FORMAT = (
    "The baseline is too old to list packages and ignored files, so a change in them would not show. Update it."
)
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


def commit_of(revisions: Revisions, stored: StoredBaseline) -> tuple[str | None, Gap | None]:
    """The baseline's commit, and why it serves only if it turns out to hold what was recorded. Raises GitError."""
    repository, path = revisions.project.repository, revisions.project.relative(stored.path)
    if stored.commit:
        return stored.commit, None
    if isinstance(repository, GitError):
        raise repository
    last = repository.last_to_change(path) if path else None
    if not (path and last and repository.object_at(*last) == repository.object_of(path)):
        return repository.head(), _NOT_COMMITTED
    return last[0], _SHALLOW if repository.is_where_history_is_cut(last[0]) else None


@dataclass
class OldCall:
    """Finds the old side of a call, for a baseline in the working tree or in a commit."""

    revisions: Revisions
    stored: StoredBaseline
    counts: Result
    new: Side
    progress: Progress

    def __post_init__(self) -> None:
        assert self.stored.baseline.code
        self._baseline, self._code, self._project = (
            self.stored.baseline,
            self.stored.baseline.code,
            self.revisions.project,
        )
        self._files = old_files.changed_since(self._code, self._project.tree)

    def find(self) -> OldSide:
        is_unedited = bool(self._code.files) and not self._project.tree.differences(self._code, only_executed=False)
        try:
            found = self._from_git(is_unedited)
        except GitError as error:
            if self.stored.commit:
                raise
            fix = error.fix or "Run in a git clone, or pass the old function as reference=."
            message = f"The code has changed, and git cannot give the old code to time it against: {error}. {fix}"
            found = self._same() if is_unedited else OldSide(gap=Gap(_CANNOT_RUN, message, update_helps=False))
        is_older = self._baseline.environment is None and self._code.files
        return replace(found, notes=(*found.notes, _OLDER_FORMAT)) if is_older else found

    def _same(self) -> OldSide:
        found = same_model.old_side(self._baseline, self.counts, self.new, _UNCHANGED)
        return self._files.applied_to(replace(found, has_same_outputs=True))

    def _from_git(self, is_unedited: bool) -> OldSide:
        commit, gap = commit_of(self.revisions, self.stored)
        needs_old_files = self._files.changed and self.new.subject.settings.prepare
        if commit is None or (gap and is_unedited and not needs_old_files):
            return self._same() if is_unedited else OldSide(gap=gap)
        edits = self.revisions.edits_since(commit)
        if is_unedited and not needs_old_files and not skipping.suspects(edits, self._code):
            return self._skipped(commit) if edits else self._same()
        checkout = self.revisions.checkout(commit)
        differing = checkout.tree.differences(self._code, only_executed=True)
        if gap and (differing or not self._code.files):
            return OldSide(gap=gap)
        why = "an ignored file has changed" if needs_old_files else self._reason_to_replay(checkout, edits)
        _log.info("%s: against %s, %s.", self.new.subject.name, commit[:SHORT], why or "nothing that it uses differs")
        if why:
            role = "holds the code that was recorded" if gap else "is the last commit that changed the baseline"
            return self._at(commit, () if self.stored.commit else (f"The old side is {commit[:SHORT]}, which {role}.",))
        if self.stored.commit or not (edited := sorted(differing & checkout.files)):
            return self._skipped(commit)
        reason = f"{commit[:SHORT]} holds the baseline with another {some_of(edited)} than was recorded"
        skipped = self._skipped(commit)
        return replace(skipped, not_reproduced=skipped.not_reproduced or Gap(reason, "Record it again."))

    def _reason_to_replay(self, checkout: Checkout, edits: dict[str, bool]) -> str:
        return skipping.reason_to_replay(self._project, checkout, edits, self._code, self.new, self.progress)

    def _skipped(self, commit: str) -> OldSide:
        def for_a_replay() -> OldSide | None:
            note = (
                f"The old side is {commit[:SHORT]}. It was replayed since the call is far slower than its stored time."
            )
            with contextlib.suppress(GitError):
                return self._at(commit, (note,)) if self.revisions.edits_since(commit) else None
            return None

        return replace(self._same(), for_a_replay=for_a_replay)

    def _at(self, commit: str, notes: tuple[str, ...]) -> OldSide:
        """The call in a scratch copy of a commit."""
        baseline, subject = self._baseline, self.new.subject.in_subprocess()
        assert isinstance(subject, HostedCall)
        checkout, files = old_files.checkout_of(
            self.revisions, commit, self._code, subject.settings, self.progress, always=baseline.environment is None
        )
        old = replace(
            subject,
            name=f"{subject.name} at {commit[:SHORT]}",
            settings=same_model.recorded_settings(baseline, subject.settings),
            origin=self.revisions.in_checkout(subject.origin.of_test(baseline.test, baseline.name), checkout),
        )
        notes += (*checkout.notes, *old_files.shared_note(checkout, self._code.ignored))

        def after_failure(cause: str) -> OldSide:
            fix = (
                f"The old code cannot be timed. {cause} It runs in a copy of its commit, and may not read changed "
                "files in the working tree. If that cannot be mended, record it again."
            )
            return OldSide(gap=Gap(_CANNOT_RUN, fix), notes=notes)

        side = self.new._replace(subject=old, counts=self.counts)
        return files.applied_to(OldSide(side, notes=notes, after_failure=after_failure))
