"""A test as it was at some commit, as sides that can be timed today."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.checks import Comparison
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate.run import check_group
from ..references import at_commit, twin, twin_side
from ..references.at_commit import CapturedTest
from ..references.baseline import stored_baseline
from ..references.baseline.document import Baseline, Environment
from ..references.baseline.stored_baseline import StoredBaseline
from ..references.code.git import SHORT, GitError
from ..references.reference import OldSide, Reference
from ..references.reference_cache import lone_twins
from ..references.reproduction import Reproduction
from ..subjects.base import SubjectGroup
from ..subjects.runners import FIRST_CALL, NO_SUCH_TEST, RunnerError
from ..subjects.serving.mix import LOAD
from .workspace import Workspace


class PastSubject(NamedTuple):
    """A test's subject as it was in a commit."""

    group: SubjectGroup
    reproduction: Reproduction

    @classmethod
    def of(cls, group: SubjectGroup, reproduction: Reproduction) -> PastSubject:
        parts = tuple(side.with_interpreter(reproduction.interpreter) for side in group.parts)
        return cls(replace(group, parts=parts), reproduction)

    def against(self, new: PastSubject) -> Reproduction:
        return self.reproduction.until(new.reproduction)


class HistoricalSides:
    """Opens a test's subject as it was in a commit. Each method raises NnperfError if there is no such side."""

    def __init__(
        self,
        workspace: Workspace,
        progress: Progress,
        settings: Settings | None = None,
        *,
        has_todays_tests: bool = False,
    ) -> None:
        """With no `settings`, all are judged by those of the first test that is run."""
        self._has_todays_tests = has_todays_tests
        self._workspace, self._progress, self._settings = workspace, progress, settings
        self.ran_as: dict[str, str] = {}
        """The name that the test had in each commit where it ran."""

    def _environment(self, commit: str | None, baseline: Baseline | None) -> Environment | None:
        workspace = self._workspace
        found = baseline.environment if baseline else None
        return workspace.cache.packages.with_pins(workspace.revisions, commit, found) if found and commit else found

    def _settings_for(self, environment: Environment | None, *, is_old: bool) -> Settings:
        """`baseline_python` runs the old side, and any other whose packages are not today's."""
        settings = self._workspace.settings
        needs_it = is_old or self._workspace.cache.packages.changed_since(environment)
        return settings if needs_it else replace(settings, baseline_python=None)

    def _baseline_at(self, commit: str, test: str, name: str | None) -> Baseline | None:
        repository = self._workspace.revisions.repository("A revision")
        with contextlib.suppress(NnperfError, ValueError):
            for each in stored_baseline.listed_in(repository, commit, self._workspace.folder_at(commit)):
                if each.test == test and name in (each.name, FIRST_CALL):
                    found = stored_baseline.in_commit(
                        repository, commit, each.path.relative_to(repository.top).as_posix()
                    )
                    return found and found.baseline
        return None

    def _take(self, commit: str, test: str, name: str | None, baseline: Baseline | None, is_old: bool) -> CapturedTest:
        origin = self._workspace.origin(test, name)
        settings = self._settings_for(self._environment(commit, baseline), is_old=is_old)
        try:
            version = at_commit.OldCode(commit, self._has_todays_tests)
            return at_commit.take(version, origin, baseline, settings, self._workspace.cache, self._progress)
        except GitError as error:
            raise NnperfError(f"git cannot check out {commit[:SHORT]}: {error}.") from None

    def by_running(self, commit: str, tests: Sequence[str], name: str | None, *, is_old: bool) -> PastSubject:
        """Runs the test in a scratch copy of a commit. `tests` are the names that it has had."""
        for test in tests:
            baseline = self._baseline_at(commit, test, name)
            try:
                taken = self._take(commit, test, name, baseline, is_old)
            except RunnerError as error:
                if error.error_code != NO_SUCH_TEST or test == tests[-1]:
                    raise
            else:
                self.ran_as[commit] = test
                break
        self._settings = self._settings or taken.captured.settings
        return PastSubject.of(*taken.opened(self._settings, baseline, self._workspace.cache))

    def of_baseline(self, source: StoredBaseline, label: str, *, is_old: bool) -> PastSubject:
        """The subject of a baseline: a graph's twin, or else its test's in a scratch copy of the baseline's commit."""
        baseline, workspace = source.baseline, self._workspace
        if baseline.twin_sha256 and all(
            each.name != LOAD for each in baseline.counts.inputs
        ):  # Only a test has requests.
            try:
                content = source.read_twin(baseline.twin_sha256, twin.MAX_UNPACKED_BYTES[baseline.twin])
                group = lone_twins(content, baseline, self._settings or workspace.settings, label)
            except ValueError as error:
                raise NnperfError(f"its twin cannot be used: {error}") from None
            workspace.revisions.callback(group.main.subject.close)
            environment, packages = self._environment(source.commit, baseline), workspace.cache.packages
            settings = self._settings_for(environment, is_old=is_old)
            return PastSubject.of(
                group, packages.reproduce(workspace.revisions, source.commit, environment, settings, self._progress)
            )
        no_twin = f"it has no twin: {baseline.no_twin_reason}"
        if not source.commit or not (baseline.code or baseline.times):
            raise NnperfError("it is a call, whose code only a revision has" if baseline.code else no_twin)
        found = self.by_running(source.commit, [baseline.test], baseline.name, is_old=is_old)
        main = found.group.main
        if not (baseline.code or twin_side.has_recorded_model(baseline, main.subject.identify(main.case))):
            raise NnperfError(f"{no_twin}, and {source.commit[:SHORT]} has another model than was recorded")
        return found


def judge(
    old: PastSubject,
    new: PastSubject,
    progress: Progress,
    baselines: Mapping[str, tuple[Baseline, Baseline]] | None = None,
) -> Comparison:
    """Compares two revisions as the gate would, without budgets.

    `baselines` has the old and the new one of each part, if a side is a twin.
    """
    difference, has_own_packages = old.against(new), old.reproduction.interpreter != new.reproduction.interpreter

    def finish(side: OldSide) -> OldSide:
        return replace(
            difference.applied_to(side), has_own_packages=has_own_packages, changed_modules=difference.modules
        )

    plain = Reference.of_sides(old.group.parts, new.group, finish)
    references = [
        each.between_twins(*baselines[side.part]) if baselines and each.counts else each
        for side, each in zip(new.group.parts, plain, strict=True)
    ]
    if not any(each.counts for each in references):
        raise NnperfError("The two have no size or phase in common.")
    return check_group(new.group, references, progress).comparison
