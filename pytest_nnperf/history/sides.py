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
from ..references.baseline.document import Baseline
from ..references.cache import lone_twins
from ..references.code import capture
from ..references.code.capture import CapturedGroup
from ..references.code.git import SHORT, GitError
from ..references.kinds import Other
from ..references.stored import StoredBaseline
from ..subjects.base import RunnerError, SubjectGroup
from ..subjects.call.hosted import NO_SUCH_TEST, Origin
from .workspace import Workspace


class HistoricalSides:
    """Each method raises NnperfError with the reason why there is no such side."""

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
        """`tests` are the names that the test has had."""
        for test in tests:
            try:
                captured, origin = self._take(commit, test, name)
            except RunnerError as error:
                if NO_SUCH_TEST not in str(error) or test == tests[-1]:
                    raise
            else:
                self.ran_as[commit] = test
                break
        self._settings = self._settings or captured.settings
        return capture.as_group(captured, origin, commit[:SHORT], self._settings, self._workspace.revisions)

    def of_baseline(self, stored: StoredBaseline, label: str) -> SubjectGroup:
        """A graph's twin needs no checkout. A call does."""
        baseline = stored.baseline
        if baseline.code:
            if not stored.commit:
                raise NnperfError("it is a call, whose code only a revision has")
            return self.by_running(stored.commit, [baseline.test], baseline.name)
        if not baseline.twin_sha256:
            raise NnperfError(f"it has no twin: {baseline.no_twin_reason}")
        try:
            content = stored.read_twin(baseline.twin_sha256, twin.MAX_UNPACKED_BYTES[baseline.twin])
            sides = lone_twins(content, baseline, self._settings or self._workspace.settings, label)
        except ValueError as error:
            raise NnperfError(f"its twin cannot be used: {error}") from None
        self._workspace.revisions.callback(sides[0].subject.close)
        return SubjectGroup(tuple(sides))


def judge(
    old: SubjectGroup,
    new: SubjectGroup,
    progress: Progress,
    baselines: Mapping[str, tuple[Baseline, Baseline]] | None = None,
) -> Comparison:
    """As the gate would. Budgets are left out, since they are no comparison.

    `baselines` has the old and the new one of each part, if a side is a twin.
    """
    references = [
        replace(each, baselines=baselines[side.part]) if baselines and isinstance(each, Other) else each
        for side, each in zip(new.parts, Other.for_parts(old.parts, new, is_revision=True), strict=True)
    ]
    if not any(isinstance(each, Other) for each in references):
        raise NnperfError("The two have no size or phase in common.")
    return check_group(new, references, progress).comparison
