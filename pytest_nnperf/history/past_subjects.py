"""A test as it was at some commit, as sides that can be timed today."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from ..core.checks import Comparison
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate.run import check_group
from ..references import at_commit, recorded_model, twin
from ..references.baseline import storage
from ..references.baseline.document import Baseline, Environment
from ..references.baseline.storage import StoredBaseline
from ..references.code.git import SHORT, GitError
from ..references.packages.installed import changes_since
from ..references.reference import OldSide, Reference
from ..references.reference_cache import lone_twins
from ..references.reproduction import Reproduction
from ..subjects.base import SubjectGroup
from ..subjects.runners import FIRST_CALL, NO_SUCH_TEST, RunnerError
from ..subjects.serving.mix import LOAD
from .workspace import Workspace

_T = TypeVar("_T")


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


@dataclass
class HistoricalSides:
    """Opens a test's subject as it was in a commit. Each method raises NnperfError if there is no such side."""

    workspace: Workspace
    progress: Progress
    settings: Settings | None = None
    """With None, all are judged by those of the first test that is run."""
    has_todays_tests: bool = False
    ran_as: dict[str, str] = field(default_factory=dict)
    """The name that the test had in each commit where it ran."""

    def by_todays_test(self, test: str, commits: Sequence[str], run: Callable[[HistoricalSides], _T]) -> _T | None:
        """`run` with the working tree's test on the commits' code. None if that adds nothing, or does not run."""
        with contextlib.suppress(NnperfError):
            if self.workspace.has_other_tests(test, *commits):
                return run(HistoricalSides(self.workspace, self.progress, has_todays_tests=True))
        return None

    def by_either_test(
        self, test: str, commits: Sequence[str], run: Callable[[HistoricalSides], _T], fails: Callable[[_T], object]
    ) -> _T:
        """`run` with today's test and, unless that fails, with each commit's own, whose files may build its model."""
        todays = self.by_todays_test(test, commits, run)
        if todays and fails(todays):
            return todays
        try:
            return run(self)
        except NnperfError:
            if todays is None:
                raise
        return todays

    def _environment(self, commit: str | None, baseline: Baseline) -> Environment:
        packages, recorded = self.workspace.cache.packages, baseline.environment
        return packages.with_pins(self.workspace.revisions, commit, recorded) if commit else recorded

    def _settings_for(self, environment: Environment | None, *, is_old: bool) -> Settings:
        """`baseline_python` runs the old side, and any other whose packages are not today's."""
        needs_it = is_old or (environment and changes_since(environment, self.workspace.cache.packages.today))
        return self.workspace.settings if needs_it else replace(self.workspace.settings, baseline_python=None)

    def _baseline_at(self, commit: str, test: str, name: str | None) -> Baseline | None:
        with contextlib.suppress(NnperfError, ValueError):
            for header in self.workspace.baselines_at(commit).values():
                if header.test == test and name in (header.name, FIRST_CALL):
                    stored = storage.in_commit(self.workspace.revisions.repository(), commit, header.path)
                    return stored and stored.baseline
        return None

    def by_running(self, commit: str, tests: Sequence[str], name: str | None, *, is_old: bool) -> PastSubject:
        """Runs the test in a scratch copy of a commit. `tests` are the names that it has had."""
        test, *earlier = tests
        baseline, origin = self._baseline_at(commit, test, name), self.workspace.origin(test, name)
        settings = self._settings_for(self._environment(commit, baseline) if baseline else None, is_old=is_old)
        take = partial(at_commit.take, commit, origin, settings, self.workspace.cache, self.progress)
        try:
            taken = take(baseline=baseline, has_todays_tests=self.has_todays_tests)
        except GitError as error:
            raise NnperfError(f"git cannot check out {commit[:SHORT]}: {error}.") from None
        except RunnerError as error:
            if error.error_code != NO_SUCH_TEST or not earlier:
                raise
            return self.by_running(commit, earlier, name, is_old=is_old)
        self.ran_as[commit], self.settings = test, self.settings or taken.captured.settings
        return PastSubject.of(*taken.opened(self.settings, baseline))

    def of_baseline(self, source: StoredBaseline, label: str, *, is_old: bool) -> PastSubject:
        """The subject of a baseline: a graph's twin, or else its test's in a scratch copy of the baseline's commit."""
        baseline, workspace = source.baseline, self.workspace
        is_served = any(tensor.name == LOAD for tensor in baseline.counts.inputs)  # Only a test has requests.
        if baseline.twin_sha256 and not is_served:
            try:
                content = source.read_twin(baseline.twin_sha256, twin.MAX_UNPACKED_BYTES[baseline.twin])
                group = lone_twins(content, baseline, self.settings or workspace.settings, label)
            except ValueError as error:
                raise NnperfError(f"its twin cannot be used: {error}") from None
            workspace.revisions.callback(group.main.subject.close)
            environment, packages = self._environment(source.commit, baseline), workspace.cache.packages
            settings = self._settings_for(environment, is_old=is_old)
            reproduction = packages.reproduce(workspace.revisions, source.commit, environment, settings, self.progress)
            return PastSubject.of(group, reproduction)
        no_twin = f"it has no twin: {baseline.no_twin_reason}"
        if not source.commit or not (baseline.code or baseline.times):
            raise NnperfError("it is a call, whose code only a revision has" if baseline.code else no_twin)
        past = self.by_running(source.commit, [baseline.test], baseline.name, is_old=is_old)
        main = past.group.main
        if not (baseline.code or recorded_model.has_recorded_model(baseline, main.subject.identify(main.case))):
            raise NnperfError(f"{no_twin}, and {source.commit[:SHORT]} has another model than was recorded")
        return past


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
        side = difference.applied_to(side)
        differences = side.differences._replace(has_own_packages=has_own_packages, modules=difference.modules)
        return replace(side, differences=differences)

    plain = Reference.of_sides(old.group, new.group, finish)
    references = [
        reference.between_twins(*baselines[side.part]) if baselines and reference.counts else reference
        for side, reference in zip(new.group.parts, plain, strict=True)
    ]
    if not any(reference.counts for reference in references):
        raise NnperfError("The two have no size or phase in common.")
    return check_group(new.group, references, progress).comparison
