"""What a test is compared with at the merge base: today's test on the old code, and the test as it was."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ..core.checks import Base
from ..core.units import some_of
from ..references import at_commit, from_baseline, moves, recorded_model
from ..references.code import ignored_files
from ..references.code.git import GitError
from ..references.code.old_call import CONFINEMENT
from ..references.code.survey import Survey
from ..references.code.todays_tests import differs_for, differs_in_settings
from ..references.from_baseline import BaselineSlot
from ..references.reference import CAUSE, Gap, InputMatch, OldOutputs, OldSide, Reference
from ..references.reference_cache import ReferenceCache
from ..references.reproduction import Reproduction
from ..subjects.base import Side, SubjectGroup
from ..subjects.runners import NO_SUCH_CALL, NO_SUCH_TEST, OURS, RunnerError
from ..subjects.usage import Usage
from . import earlier_test


@dataclass
class MergeBase:
    """One call of the fixture at the merge base. `measured` has the names of the test's earlier calls."""

    revision: str
    slot: BaselineSlot
    new: SubjectGroup
    usage: Usage | None
    """What today's test used. None if no session has run it."""
    fixtures: Collection[str]
    measured: Sequence[str | None]
    cache: ReferenceCache

    def __post_init__(self) -> None:
        slot, self._revisions = self.slot, self.cache.revisions(self.slot.root)
        assert slot.origin
        self._origin, self._settings = slot.origin(), self.new.parts[0].subject.settings
        self._is_call = bool(self.new.main.subject.identify(self.new.main.case).counted_on)
        self._commit = commit = self._revisions.merge_base(self.revision)
        self._edits = self._revisions.edits_since(commit)
        self._of_tests = self._revisions.todays_tests(commit, self._origin.spec)
        self._survey = Survey(self._revisions.project, self._origin, self.usage or Usage(), self._revisions.started_ns)
        self.base = Base(self.revision, commit)
        try:
            self.stored = earlier_test.baseline_at(commit, slot, self.new.main, self.measured, self.cache)
        except ValueError as error:
            self.stored = None
            self.base = replace(self.base, note=f"Its baseline at {self.revision} cannot be used: {error}.")
        old = self.stored and self.stored.baseline
        test = old.test if old else earlier_test.name_at(commit, slot.test, self._revisions)
        self._name = old.name if old else slot.name
        self.base = replace(self.base, test=test or "", is_new=test is None)
        if test and (test, self._name) != (slot.test, slot.name):
            self.base = replace(self.base, note=moves.note(self.revision, old.title if old else test))

    @cached_property
    def _used_edits(self) -> list[str]:
        return self._survey.edits_that_matter(self._edits, ()) if self.usage else sorted(self._edits)

    @cached_property
    def _test_edits(self) -> list[str]:
        """The edited files of the tests, of which this test uses an edited part."""
        project, config_file = self._revisions.project, self._origin.spec.launch.config_file
        names = {*self.slot.test.partition("::")[2].partition("[")[0].split("::"), *self.fixtures}

        def is_seen(path: str) -> bool:
            is_module = Path(path).name == "conftest.py" or path == self._revisions.file_of(self.slot.test)
            is_config = config_file and path == project.relative(config_file)
            if not (is_module or is_config) or str(project.top / path) in self._survey.usage.opened:
                return True
            old, new = self._revisions.source_at(self._commit, path), project.tree.source(path)
            return differs_for(names, old, new) if is_module else differs_in_settings(old, new)

        return [path for path in self._used_edits if path in self._of_tests and is_seen(path)]

    @cached_property
    def _packages(self) -> Reproduction:
        installed = self.cache.packages.today
        used = self._survey.environment(installed)
        if not self._is_call:
            graph = installed.environment_of_graph(self.new.main.subject.runtime_packages())
            used = replace(used, packages=used.packages | graph.packages)
        packages, since = self.cache.packages, (self._revisions, self._commit, used, self._settings)
        pinned = packages.of_commit(*since, self.slot.progress)
        return pinned.combined(packages.of_toolchain(*since, is_call=self._is_call))

    @cached_property
    def _ignored(self) -> ignored_files.IgnoredData:
        recorded, models = self.stored and self.stored.baseline.code, self.new.main.subject.source_files()
        today = self._survey, recorded, list(models), self._used_edits
        return ignored_files.data_at(self._revisions, self._commit, *today, self._settings, self.slot.progress)

    @cached_property
    def _gap(self) -> Gap | None:
        """A graph would be compared with itself. A call's other code is still compared."""
        reason = f"git does not hold {some_of(self._ignored.suspect)}, which this change may have replaced"
        record = "" if self._is_call else f" A baseline on {self.revision} would serve too, since it holds a twin."
        return Gap(reason, ignored_files.SET_PREPARE + record) if self._ignored.suspect else None

    def _finished(self, reference: Reference, reproduction: Reproduction, edits: Sequence[str] = ()) -> Reference:
        old = reproduction.applied_to(replace(reference.old, not_reproduced=self._gap))
        files = (self._revisions.changed_file(self._commit, path) for path in edits)
        return replace(reference, old=old.with_changed_files(files))

    def _itself(self, side: Side) -> Reference:
        unchanged = (
            f"Nothing that the test uses has changed since {self.revision}, so there was no replay of that commit."
        )
        shared = ignored_files.shared_note(self._ignored.shared)
        old = OldSide(side, is_same_model=True, unchanged=unchanged, outputs=OldOutputs.SAME, notes=shared)
        return self._finished(Reference(side.counts, old, side.subject.settings, has_same_graph=True), self._packages)

    def _run(self, test: str, name: str | None, *, with_todays_tests: bool) -> list[Reference]:
        """Runs a test in a scratch copy of the merge base. Raises RunnerError or GitError."""
        origin = self._origin.of_test(test, name)
        take = partial(at_commit.take, self._commit, origin, self._settings, self.cache, self.slot.progress)
        taken = take(packages=self._packages, has_todays_tests=with_todays_tests, is_call=self._is_call)
        if taken.captured.unrepeatable:
            raise RunnerError(f"At {self.revision}, {taken.captured.unrepeatable}")
        olds, reproduction = taken.opened(self._settings)
        edits = [each for each in self._used_edits if each not in self._of_tests]
        edits += [] if with_todays_tests else self._test_edits
        failed = OldSide(gap=Gap("the old code cannot be timed", f"{CAUSE} {CONFINEMENT}"))
        references = Reference.of_sides(olds, self.new, lambda old: replace(old, fallback=failed))
        return [
            self._finished(recorded_model.recognised(each, side), reproduction, edits) if each.counts else each
            for each, side in zip(references, self.new.parts, strict=True)
        ]

    def _as_it_was(self) -> list[Reference]:
        """Empty if the merge base has no such test or call. Only a first call can have gone without a name."""
        recorded_then = earlier_test.baselines_at(self._revisions, self._commit, self.slot.folder)
        may_be_newly_named = not (self.measured or any(header.test == self.base.test for header in recorded_then))
        for name in dict.fromkeys([self._name, *[None] * may_be_newly_named]):
            try:
                return self._run(self.base.test, name, with_todays_tests=False)
            except RunnerError as error:
                if error.error_code not in (NO_SUCH_CALL, NO_SUCH_TEST):
                    raise
        self.base = replace(self.base, test="", is_new=True, note="")
        return []

    def _by_twin(self) -> list[Reference]:
        if self._is_call or not self.stored:
            return []
        references = from_baseline.from_stored(self.stored, self.slot._replace(uses_pins=True), self.new, self.cache)
        return [replace(x, old=self._packages.applied_to(x.old)) if x.counts else Reference() for x in references]

    def _lacks_a_package(self, error: RunnerError) -> bool:
        """Whether the old code failed on an import that today's test does not need, and so not for lack of new code."""
        missing = re.search(r"No module named '(\w+)'", str(error))
        usage = self._survey.usage
        return bool(
            missing and all(missing[1] not in Path(x).with_suffix("").parts for x in usage.modules | usage.packages)
        )

    def _versions(self) -> Iterator[list[Reference]]:
        if not self._is_call and self._gap and (twins := self._by_twin()):
            yield twins
            return
        has_code_edits = any(path not in self._of_tests for path in self._used_edits) or self._ignored.rebuilt
        needs_old_test = bool(self._test_edits) or self.base.test != self.slot.test
        runs_on_old_code = True
        if has_code_edits or self._packages.interpreter != OURS:
            try:
                yield self._run(self.slot.test, self.slot.name, with_todays_tests=True)
            except RunnerError as error:
                if not (self._of_tests or self.base.is_new) or self._lacks_a_package(error):
                    raise
                needs_old_test, runs_on_old_code = True, False
                note = f"Today's test does not run on the code of {self.revision}. {str(error).splitlines()[0]}"
                self.base = replace(self.base, note=note)
        elif self.base.is_new or not needs_old_test:
            yield list(map(self._itself, self.new.parts))
        if needs_old_test and not self.base.is_new and (references := self._as_it_was()):
            note = f"The test's own code has changed, so it was compared with the test as it was at {self.revision}."
            if runs_on_old_code:
                references = [replace(reference, inputs=InputMatch.NONE) for reference in references]
            yield [replace(reference, notes=(note,)) for reference in references]

    def versions(self) -> Iterator[list[Reference]]:
        """The reference of each part, for each old version of the test. There is none for a new test of new code."""
        try:
            yield from self._versions()
        except (RunnerError, GitError) as error:
            gap = Gap(f"the test does not run at {self.revision}", f"{error} {CONFINEMENT}")
            itself = map(self._itself, self.new.parts)
            yield self._by_twin() or [replace(each, old=replace(each.old, not_reproduced=gap)) for each in itself]
