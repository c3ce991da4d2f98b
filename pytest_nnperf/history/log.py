"""`nnperf log`: each test's baseline over time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.errors import NnperfError
from ..core.progress import Progress
from ..core.settings import Settings
from ..gate import statistics
from ..references.baseline import naming, storage
from ..references.baseline.document import Baseline
from ..references.code.git import FETCH, Repository
from ..report.trend import Point, Trend
from .versions import Version, accepted_latency, change_in, versions
from .workspace import Workspace

if TYPE_CHECKING:
    from .past_subjects import PastSubject

_MIN_ROUNDS, _MAX_ROUNDS, _NARROW = 6, 30, 1.04
"""A replay goes on until the ends of its interval are within this ratio."""


def _paths(workspace: Workspace, repository: Repository, head: str) -> list[str]:
    """The paths of the chosen tests' baselines. A test that is gone can still be chosen by its full name."""
    listed = storage.listed_in(repository, head, workspace.folder)
    if workspace.test and "::" in workspace.test and not any(workspace.selects(each.test) for each in listed):
        path = f"{workspace.folder}/{naming.relative_path(workspace.test, None)}".removeprefix("./")
        if repository.last_to_change(path):
            return [path]
    return [repository.relative(header.path) for header in workspace.selected(listed)]


def _point(version: Version, workspace: Workspace) -> Point:
    commit, baseline, before = version.commit, version.baseline, version.before
    point = Point(commit.id, commit.date, commit.subject)
    if isinstance(baseline, str):
        return replace(point, note=f"cannot be read: {baseline}")
    note = "" if before else "first recorded"
    if before and (before.test, before.name) != (baseline.test, baseline.name):
        note = f"was {before.title}"
    change = change_in(version, workspace.settings, accepted_latency(version))
    return replace(point, counts=baseline.counts, change=change, note=note)


def _with_replayed_changes(history: Sequence[Version], points: Sequence[Point], settings: Settings) -> Iterator[Point]:
    """Judges each replayed version against the one before it. Each has its ratio to the newest."""
    for version, point, earlier in itertools.zip_longest(history, points, points[1:]):
        now, before = point.latency, earlier and earlier.latency
        if not (now and before) or now is before:
            yield point
            continue
        ratio, rounds = now.ratio / before.ratio, max(now.rounds, before.rounds)
        width = math.exp(math.hypot(*(math.log(each.high / each.ratio) for each in (now, before))))
        change = change_in(version, settings, statistics.Estimate(ratio, ratio / width, ratio * width, rounds))
        yield replace(point, change=change)


def trends(workspace: Workspace, since: str | None, *, replay: bool, progress: Progress) -> Iterator[Trend]:
    revisions = workspace.revisions
    head, repository = revisions.commit("HEAD", "nnperf log"), revisions.repository()
    floor = None if since is None else revisions.commit(since, "--since")
    for path in _paths(workspace, repository, head):
        history = versions(revisions, path, head, floor)
        points = [_point(version, workspace) for version in history]
        if replay:
            points = list(_replayed(history, points, workspace, progress))
            points = list(_with_replayed_changes(history, points, workspace.settings))
        newest = next((each.baseline for each in history if isinstance(each.baseline, Baseline)), None)
        title = path if newest is None else newest.title
        is_cut = bool(history) and repository.is_where_history_is_cut(history[-1].commit.id)
        if points:
            yield Trend(title, points, f"This shallow clone lacks the earlier history. {FETCH}" if is_cut else "")


def _replayed(
    history: Sequence[Version], points: Sequence[Point], workspace: Workspace, progress: Progress
) -> Iterator[Point]:
    """The points with their latency against the newest version. Versions with one twin are timed once."""
    from ..measure import paired
    from ..measure.rounds import Status
    from ..measure.starts import interference
    from .past_subjects import HistoricalSides

    sides, repository = HistoricalSides(workspace, progress, workspace.settings), workspace.revisions.repository()

    def subject_of(version: Version) -> PastSubject:
        if isinstance(version.baseline, str):
            raise NnperfError("it cannot be read")
        there = storage.in_commit(repository, version.commit.id, version.path, version.baseline)
        assert there
        return sides.of_baseline(there, version.commit.short, is_old=False)

    def rule(replay: paired.Replay, rounds_left: int) -> Status:
        estimate, replay.wants_new_processes = statistics.estimate(replay.log_ratios), True
        is_enough = estimate.rounds >= (_MIN_ROUNDS if estimate.high <= _NARROW * estimate.low else _MAX_ROUNDS)
        return Status.SETTLED if is_enough else Status.OPEN

    def key(version: Version) -> object:
        each = version.baseline
        if isinstance(each, str) or not each.twin_sha256:
            return version.commit.id
        return each.twin_sha256, each.counts.inputs, repr(each.committed), each.runtime

    try:
        today = subject_of(history[0]) if history else None
    except NnperfError as error:
        yield from (point.with_note(f"not replayed, as the newest cannot be: {error}") for point in points)
        return
    estimates = {key(version): statistics.Estimate(1.0, 1.0, 1.0, 0) for version in history[:1]}
    for version, point in zip(history, points, strict=True):
        try:
            if today and key(version) not in estimates:
                progress(f"replaying {version.commit.short}")
                then = subject_of(version)
                with contextlib.closing(then.group.main.subject):
                    if gap := then.against(today).gap:
                        yield point.with_note(f"not compared: {gap.reason}")
                        continue
                    method = paired.Method(in_turn=interference(today.group.main, then.group.main))
                    replay = paired.SerialSampler(today.group.main, then.group.main, method).run(rule, progress)
                estimates[key(version)] = statistics.estimate(replay.log_ratios)
        except NnperfError as error:
            yield point.with_note(f"not replayed: {str(error).splitlines()[0]}")
            continue
        has_other_inputs = today and point.counts and point.counts.inputs != today.group.main.counts.inputs
        point = replace(point, latency=estimates[key(version)])
        yield point.with_note("timed on its own inputs") if has_other_inputs else point
