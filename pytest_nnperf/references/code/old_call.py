"""Finding the code that a call is timed against: that of the commit that last changed its baseline."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from ...core.progress import Progress
from ...core.results import Result
from ...core.units import some_of
from ...subjects.base import Side
from ...subjects.call.interface import HostedCall
from ..baseline.storage import StoredBaseline
from ..recorded_model import recorded_settings, same_model
from ..reference import CAUSE, Gap, OldOutputs, OldSide
from . import ignored_files
from .git import FETCH, SHORT, GitError
from .private_paths import HIDDEN
from .revisions import Revisions

_log = logging.getLogger(__name__)
_UNCHANGED = "No file that the test uses has changed, so there was no replay of the old code."
_CANNOT_RUN = "the old code cannot be run"
_NOT_COMMITTED = Gap(
    _CANNOT_RUN,
    "The code has changed since the baseline was recorded, and no commit holds the code as it was. "
    "Record it again, and commit the two together.",
)
_NO_SESSION = Gap(
    _CANNOT_RUN, "The code has changed, and no session of its own could run the test.", update_helps=False
)
CONFINEMENT = (
    "It is confined to a copy of its commit: it may not read changed files in the working tree, and may write only to "
    "that copy, to temporary folders and to its own copy of the home folder."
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
        self._baseline, self._code = self.stored.baseline, self.stored.baseline.code
        self._project = self.revisions.project
        self._survey, self._today = self.revisions.survey_of(self.new), None
        if self._survey and any(HIDDEN in path for path in (*self._code.ignored, *self._code.absent)):
            self._today = self._survey.code()  # Only today's run can tell which files a hidden name stands for.
        self._read = self._today.ignored if self._today else None
        self._files = ignored_files.changed_since(self._code, self._project.tree, self._read)

    def find(self) -> OldSide:
        tree, code = self._project.tree, self._code
        edited = tree.differences(code)
        is_unedited = bool(code.files) and not (edited or (self._today and tree.differences(code, self._today.files)))
        try:
            return self._from_git(is_unedited, edited)
        except GitError as error:
            if self.stored.commit:
                raise
            fix = error.fix or "Run in a git clone, or pass the old function as reference=."
            message = f"The code has changed, and git cannot give the old code to time it against: {error}. {fix}"
            return self._same() if is_unedited else OldSide(gap=Gap(_CANNOT_RUN, message, update_helps=False))

    def _same(self) -> OldSide:
        old = same_model(self._baseline, self.counts, self.new, _UNCHANGED)
        return self._files.applied_to(replace(old, outputs=OldOutputs.SAME))

    def _from_git(self, is_unedited: bool, edited: set[str]) -> OldSide:
        commit, gap = commit_of(self.revisions, self.stored)
        needs_old_files = self._files.changed and self.new.subject.settings.prepare
        if commit is None or (gap and is_unedited and not needs_old_files):
            return self._same() if is_unedited else OldSide(gap=gap)
        if not (survey := self._survey):
            return self._same() if is_unedited else OldSide(gap=_NO_SESSION)
        if gap and (not self._code.files or self.revisions.checkout(commit).tree.differences(self._code)):
            return OldSide(gap=gap)
        name = self.new.subject.name
        used = survey.edits_that_matter(self.revisions.edits_since(commit), self._code.files)
        _log.info("%s: against %s, it uses these edited files: %s.", name, commit[:SHORT], used or "none")
        if used or needs_old_files:
            role = "holds the code that was recorded" if gap else "is the last commit that changed the baseline"
            old = self._at(commit, () if self.stored.commit else (f"The old side is {commit[:SHORT]}, which {role}.",))
            return old.with_changed_files(self.revisions.changed_file(commit, path) for path in used)
        same = self._same()
        if self.stored.commit or not (unseen := sorted(edited & self._project.files)):
            return same
        reason = f"{commit[:SHORT]} holds the baseline with another {some_of(unseen)} than was recorded"
        return replace(same, not_reproduced=same.not_reproduced or Gap(reason, "Record it again."))

    def _at(self, commit: str, notes: tuple[str, ...]) -> OldSide:
        """The call in a scratch copy of a commit."""
        baseline, subject = self._baseline, self.new.subject
        assert isinstance(subject, HostedCall)
        checkout, files = ignored_files.checkout_of(
            self.revisions, commit, self._code, subject.settings, self.progress, read=self._read
        )
        origin, read = subject.origin.of_test(baseline.test, baseline.name), {*self._code.ignored, *(self._read or ())}
        old = replace(
            subject,
            name=f"{subject.name} at {commit[:SHORT]}",
            settings=recorded_settings(baseline, subject.settings),
            origin=self.revisions.in_checkout(origin, checkout, read),
        )
        notes += (*checkout.notes, *ignored_files.shared_note(sorted(filter(checkout.is_shared, read))))
        fix = f"The old code cannot be timed. {CAUSE} {CONFINEMENT} If that cannot be mended, record it again."
        side = self.new.with_subject(old)._replace(counts=self.counts)
        return files.applied_to(OldSide(side, notes=notes, fallback=OldSide(gap=Gap(_CANNOT_RUN, fix), notes=notes)))
