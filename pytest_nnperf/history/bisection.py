"""`nnperf bisect`: the first commit at which a test fails against a good revision."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from ..core.checks import FAIL, INCONCLUSIVE, Check, Comparison
from ..core.errors import NnperfError
from ..core.progress import Progress
from ..references import moves
from ..references.baseline.document import Baseline
from ..references.code.git import FETCH, Commit, GitError
from ..references.from_baseline import BaselineSlot
from ..references.reproduction import Reproduction, listed
from ..report.culprit import BisectStep, Culprit
from ..subjects.base import Side
from ..subjects.runners import FIRST_CALL, NO_SUCH_TEST, RunnerError
from .past_subjects import HistoricalSides, PastSubject, judge
from .versions import versions
from .workspace import Workspace

_MAX_RETRIES = 2
_MEASURE_IT_NOW = "Each commit ran with the packages of its pins or its baseline. `pytest --nnperf` measures this."


def _fails(comparison: Comparison) -> bool:
    """Whether a commit counts as bad. A search must go one way, so an inconclusive latency goes by its estimate."""
    return any(
        check.verdict == FAIL
        or (check.verdict == INCONCLUSIVE and check.is_latency and (check.ratio or 1) > 1 + (check.tolerance or 0))
        for check in comparison.checks
    )


@dataclass
class Search:
    """A binary search over commits, which it knows only through the functions that it is given."""

    good: Commit
    compare: Callable[[Commit, Commit], Comparison]
    """Compares an old commit with a new one. It raises NnperfError for a commit that does not run."""
    between: Callable[[str, str], list[Commit]]
    """Lists commits along first parents, oldest first, with the end and without the start."""
    parent_of: Callable[[Commit], Commit]
    steps: list[BisectStep] = field(default_factory=list)
    _latest: dict[Commit, BisectStep] = field(default_factory=dict)

    def test_commit(self, commit: Commit) -> BisectStep:
        try:
            comparison = self.compare(self.good, commit)
            fails = _fails(comparison)
            reasons = (check.unmeasured for check in comparison.checks if check.unmeasured and not fails)
            step = BisectStep(commit, comparison, fails, unmeasured=next(reasons, ""))
        except NnperfError as error:
            step = BisectStep(commit, None, why_skipped=str(error).splitlines()[0])
        self.steps.append(step)
        self._latest[commit] = step
        return step

    def _bounds(self, line: Sequence[Commit]) -> tuple[int, int]:
        """The last commit that passes, or -1, and the first that fails. Only skipped ones lie between."""
        while True:
            known = {index: self._latest[each] for index, each in enumerate(line) if each in self._latest}
            high = min(index for index, step in known.items() if step.fails)
            low = max((index for index, step in known.items() if step.is_good and index < high), default=-1)
            untried = [index for index in range(low + 1, high) if index not in known]
            if not untried:
                return low, high
            self.test_commit(line[min(untried, key=lambda index: abs(2 * index - low - high))])

    def run(self, line: Sequence[Commit], start: Commit) -> Culprit:
        """Finds the first bad commit in `line`. Its last is known to fail, and `start`, before it, to pass."""
        for looks_left in range(_MAX_RETRIES, -1, -1):
            low, high = self._bounds(line)
            before, first = line[low] if low >= 0 else start, line[high]
            total = self._latest[first].comparison
            assert total
            own = total if before == self.good else self.compare(before, first)
            # A commit that adds too little by itself either ends a gradual rise, or was reached by a wrong verdict.
            if _fails(own) or not looks_left or not self._was_misled(line, low, high):
                break
        for merged in first.parents[1:] if _fails(own) else ():
            branch = self.between(first.parents[0], merged)
            branch = branch[branch.index(self.good) + 1 :] if self.good in branch else branch
            if branch and self.test_commit(branch[-1]).fails and self._starts_well(branch[0]):
                return self.run(branch, self.parent_of(branch[0]))
        assert total
        return Culprit(self.good, self.steps, first, before, total, own, not _fails(own), tuple(line[low + 1 : high]))

    def _was_misled(self, line: Sequence[Commit], low: int, high: int) -> bool:
        if high < len(line) - 1 and not self.test_commit(line[high]).fails:
            return True
        return low >= 0 and self.test_commit(line[low]).fails

    def _starts_well(self, first: Commit) -> bool:
        """Whether a branch set out from a commit that passes, so that the rise lies on it."""
        if not first.parents:
            return False
        start = self.parent_of(first)
        step = None if start == self.good else self._latest.get(start) or self.test_commit(start)
        return step is None or step.is_good


def _names(workspace: Workspace, slot: BaselineSlot, new: Side, bad: str, good: str) -> list[str]:
    """The names that the test has had, newest first. Its baseline tells them, and so does its code."""
    revisions, names = workspace.revisions, [slot.test]
    repository, sources = revisions.repository(), moves.Sources(revisions, good, bad)
    with contextlib.suppress(NnperfError, GitError):
        headers = workspace.baselines_at(bad).values()
        own = next((x for x in headers if x.test == slot.test and slot.name in (None, x.name)), None)
        orphans = (header for header in headers if not moves.is_defined(header.test, sources.of(header.test)))
        # It may have been renamed without its baseline.
        if baseline := own or moves.predecessor(slot.listed(new), orphans, sources):
            names.append(baseline.test)
            for version in versions(revisions, repository.relative(baseline.path), bad, good):
                names += [side.test for side in (version.baseline, version.before) if isinstance(side, Baseline)]
        changes = repository.changes_to(revisions.file_of(slot.test), bad, good)
        for before in repository.read([change.before for change in changes if change.before]):
            names += moves.earlier_names(slot.test, before, sources.of(slot.test))
    return list(dict.fromkeys(names))


def _how_to_name(workspace: Workspace, test: str, commit: str) -> str:
    """Advice on naming a test, with the ids that its baselines have if it is parametrised."""
    recorded: list[str] = []
    with contextlib.suppress(NnperfError):
        recorded = [header.test for header in workspace.baselines_at(commit).values()]
    function = test.partition("[")[0]
    if ids := dict.fromkeys(each.removeprefix(function) for each in recorded if each.startswith(f"{function}[")):
        return f"End its name with one of its ids: {', '.join(ids)}."
    return "Name it as `pytest --collect-only -q` does, with its [id] if it has parameters."


def _with_later_changes(total: Comparison, bad: Reproduction, *, is_head: bool) -> Comparison:
    """Adds an unmeasured check for what has changed since the bad revision's baseline, as that may be the cause."""
    unseen = [each for each in bad.changed if each in bad.lacking or (is_head and not each.is_file)]
    if not unseen or any(check.unmeasured for check in total.checks):
        return total
    fix = bad.fix if bad.lacking else _MEASURE_IT_NOW
    check = Check.not_compared("latency", f"since its baseline was recorded, {listed(unseen)}", fix)
    return replace(total, checks=(*(each for each in total.checks if not each.is_latency), check))


def bisect(workspace: Workspace, name: str | None, good: str, bad: str, progress: Progress) -> Culprit:
    revisions, test = workspace.revisions, workspace.test
    if not test or "::" not in test:
        raise NnperfError("Name one test, as pytest does: tests/test_models.py::test_encoder.")
    repository = revisions.repository("nnperf bisect")
    start, end = map(repository.commit, (revisions.commit(good, "--good"), revisions.commit(bad, "--bad")))
    if start == end or repository.merge_base(start.id, end.id) != start.id:
        is_cut = repository.is_shallow and start != end
        fix = FETCH if is_cut else "Name an earlier commit of the same branch as --good."
        raise NnperfError(f"{good} does not come before {bad}. {fix}")
    sides, search = HistoricalSides(workspace, progress), partial(_search, test, name, start, end)
    return sides.by_either_test(test, (start.id, end.id), search, lambda culprit: culprit.commit)


def _search(test: str, name: str | None, start: Commit, end: Commit, sides: HistoricalSides) -> Culprit:
    workspace, progress, repository = sides.workspace, sides.progress, sides.workspace.revisions.repository()
    names, call = [test], FIRST_CALL if name is None else name

    @cache
    def side_at(commit: Commit) -> PastSubject:
        progress(f"running the test at {commit.short}")
        return sides.by_running(commit.id, names, call, is_old=commit == start)

    def compare(old: Commit, new: Commit) -> Comparison:
        comparison = judge(side_at(old), side_at(new), lambda message: progress(f"{new.short}: {message}"))
        was = sides.ran_as[old.id]
        return comparison if was == test else replace(comparison, notes=(moves.note(old.short, was), *comparison.notes))

    def between(first: str, last: str) -> list[Commit]:
        return repository.commits("--first-parent", last, f"^{first}")[::-1]

    try:
        side_at(end)  # Neither can be skipped. The bad one comes first, since its settings judge.
    except RunnerError as error:
        if error.error_code != NO_SUCH_TEST:
            raise
        raise NnperfError(f"{error} {_how_to_name(workspace, test, end.id)}") from None
    slot = BaselineSlot(workspace.root, workspace.root / workspace.settings.baseline_dir, test, name)
    names[:] = _names(workspace, slot, side_at(end).group.main, end.id, start.id)
    side_at(start)
    search = Search(start, compare, between, lambda commit: repository.commit(commit.parents[0]))
    step = search.test_commit(end)
    if step.comparison is None:
        raise NnperfError(step.why_skipped)
    if not step.fails:
        total = _with_later_changes(step.comparison, side_at(end).reproduction, is_head=end.id == repository.head())
        step = step._replace(unmeasured=next((check.unmeasured for check in total.checks if check.unmeasured), ""))
        return Culprit(start, [step], None, start, total, total)
    descendants = set(repository.commits("--ancestry-path", end.id, f"^{start.id}"))  # Good may be on a merged branch.
    return search.run([each for each in between(start.id, end.id) if each in descendants], start)
