"""A test as it was at some commit, as sides that can be timed today."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.checks import Comparison
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate.run import check_group
from ..references import twin
from ..references.baseline.document import SCHEMA_VERSION, Baseline
from ..references.cache import lone_twins
from ..references.code import capture
from ..references.code.capture import CapturedGroup
from ..references.code.git import SHORT, GitError
from ..references.reference import Reference
from ..references.stored import StoredBaseline
from ..subjects.base import RunnerError, SubjectGroup
from ..subjects.call.hosted import NO_SUCH_TEST, Origin
from .workspace import Workspace


class HistoricalSides:
    """Opens a test's subject as it was in a commit. Each method raises NnperfError if there is no such side."""

    def __init__(self, workspace: Workspace, settings: Settings | None = None) -> None:
        """With no `settings`, all are judged by those of the first test that is run."""
        self._workspace, self._settings = workspace, settings
        self._modules: tuple[str, ...] = ()
        self.ran_as: dict[str, str] = {}
        """The name that the test had in each commit where it ran."""

    def _take(self, commit: str, test: str, name: str | None) -> tuple[CapturedGroup, Origin]:
        revisions, origin = self._workspace.revisions, self._workspace.origin(test, name)
        try:
            checkout = revisions.checkout(commit)
        except GitError as error:
            raise NnperfError(f"git cannot check out {commit[:SHORT]}: {error}.") from None

        def there() -> Origin:
            packages = frozenset(module.partition(".")[0] for module in self._modules)
            program = replace(origin.program, packages=packages, submodules=self._modules)
            return revisions.in_checkout(replace(origin, program=program), checkout)

        captured = capture.take(there(), commit[:SHORT], self._workspace.settings, revisions)
        self._modules = self._modules or captured.modules  # Later workers are forked with these imported.
        return captured, there()

    def by_running(self, commit: str, tests: Sequence[str], name: str | None) -> SubjectGroup:
        """Runs the test in a scratch copy of a commit. `tests` are the names that it has had."""
        for test in tests:
            try:
                captured, origin = self._take(commit, test, name)
            except RunnerError as error:
                if error.error_code != NO_SUCH_TEST or test == tests[-1]:
                    raise
            else:
                self.ran_as[commit] = test
                break
        self._settings = self._settings or captured.settings
        return captured.restored(origin, commit[:SHORT], self._settings, self._workspace.revisions)

    def of_baseline(self, stored: StoredBaseline, label: str) -> SubjectGroup:
        """The subject of a baseline: a graph's twin, or a call in a scratch copy of the baseline's commit."""
        baseline = stored.baseline
        if baseline.code:
            if not stored.commit:
                raise NnperfError("it is a call, whose code only a revision has")
            return self.by_running(stored.commit, [baseline.test], baseline.name)
        if not baseline.twin_sha256:
            raise NnperfError(f"it has no twin: {baseline.no_twin_reason}")
        try:
            content = stored.read_twin(baseline.twin_sha256, twin.MAX_UNPACKED_BYTES[baseline.twin])
            group = lone_twins(content, baseline, self._settings or self._workspace.settings, label)
        except ValueError as error:
            raise NnperfError(f"its twin cannot be used: {error}") from None
        self._workspace.revisions.callback(group.main.subject.close)
        return group


def judge(
    old: SubjectGroup,
    new: SubjectGroup,
    progress: Progress,
    baselines: Mapping[str, tuple[Baseline, Baseline]] | None = None,
) -> Comparison:
    """Compares two revisions as the gate would, without budgets.

    `baselines` has the old and the new one of each part, if a side is a twin.
    """
    references = [
        each.between_twins(*baselines[side.part]) if baselines and each.counts else each
        for side, each in zip(new.parts, Reference.of_sides(old.parts, new, schema_version=SCHEMA_VERSION), strict=True)
    ]
    if not any(each.counts for each in references):
        raise NnperfError("The two have no size or phase in common.")
    return check_group(new, references, progress).comparison
