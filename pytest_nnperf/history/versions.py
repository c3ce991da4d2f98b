"""The versions of a test's baseline, back through its renames. Nothing here runs a model."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..core.checks import INCONCLUSIVE, PASS, Check, Comparison
from ..core.metrics import PHASE_METRICS, TOLERANCES
from ..core.results import Op, Result
from ..core.settings import Settings
from ..gate.checks import counts
from ..gate.diff.changes import op_diff
from ..gate.statistics import Estimate, verdict_if_exact
from ..references import moves
from ..references.baseline import document, storage
from ..references.baseline.document import Baseline, RelativeLatency
from ..references.code.git import Commit, FileChange
from ..references.code.revisions import Revisions


@dataclass(frozen=True)
class Version:
    commit: Commit
    path: str
    baseline: Baseline | str
    """The parsed baseline, or the reason why it cannot be read."""
    before: Baseline | None
    """The baseline before this commit."""


def _moved_from(revisions: Revisions, added: FileChange) -> tuple[str, str] | None:
    """The path and the git object id of the baseline that the commit removed in favour of this one."""
    repository, commits = revisions.repository(), (added.commit.parents[0], added.commit.id)
    removed = {path: name for path, name in repository.removed_by(added.commit).items() if path.endswith(".json")}
    if same := [path for path, name in removed.items() if name == added.after]:
        return same[0], removed[same[0]]
    paths = (repository.top / path for path in (added.path, *removed))
    contents = (content or b"" for content in repository.read([added.after or "", *removed.values()]))
    wanted, *orphans = map(storage.listed, paths, contents)
    if wanted is None:
        return None
    source = moves.predecessor(wanted, filter(None, orphans), moves.Sources(revisions, *commits))
    if any(orphan and orphan.test == wanted.test for orphan in orphans):
        olds, news = (storage.listed_in(repository, commit, posixpath.dirname(added.path)) for commit in commits)
        source = moves.only_model(wanted, olds, news) or source
    return (path := repository.relative(source.path), removed[path]) if source else None


def _changes(revisions: Revisions, path: str, start: str, since: str | None) -> Iterator[FileChange]:
    for change in revisions.repository().changes_to(path, start, since):
        is_addition = change.after and not change.before and change.commit.parents
        if is_addition and (source := _moved_from(revisions, change)):
            yield change._replace(renamed_from=source[0], before=source[1])
            yield from _changes(revisions, source[0], change.commit.parents[0], since)
            return
        if change.after:
            yield change


def path_before_renames(revisions: Revisions, path: str, start: str, since: str) -> str | None:
    """The baseline's path at `since`, or None if no later commit renamed it."""
    sources = [change.renamed_from for change in _changes(revisions, path, start, since) if change.renamed_from]
    return sources[-1] if sources else None


def versions(revisions: Revisions, path: str, start: str, since: str | None) -> list[Version]:
    """The baseline's versions, newest first."""
    repository, changes = revisions.repository(), list(_changes(revisions, path, start, since))
    names = list(dict.fromkeys(name for each in changes for name in (each.before, each.after) if name))
    known_ops: dict[str, Op] = {}
    parsed: dict[str | None, Baseline | str] = {}
    for name, content in zip(names, repository.read(names), strict=True):
        try:
            parsed[name] = document.parse(repository.without_lfs(content or b""), known_ops)
        except ValueError as error:
            parsed[name] = str(error)
    history: list[Version] = []
    readable = None
    for change in reversed(changes):
        baseline, before = parsed[change.after], parsed.get(change.before)
        # A version that follows an unreadable one is compared with the last readable one.
        history.append(Version(change.commit, change.path, baseline, readable if isinstance(before, str) else before))
        readable = baseline if isinstance(baseline, Baseline) else readable
    return history[::-1]


def accepted_latency(version: Version) -> Estimate | None:
    """The latency ratio to the version before, as the updates between them measured it. None if they did not."""
    if isinstance(version.baseline, str) or version.before is None:
        return None
    old, new = (each.relative_latency or RelativeLatency() for each in (version.before, version.baseline))
    ratio = new.ratio / old.ratio
    return Estimate(ratio, ratio, ratio, 0) if old.series == new.series and old != new else None


def change_in(version: Version, settings: Settings, latency: Estimate | None = None) -> Comparison | None:
    """Compares a version with the one before it. `latency` is their ratio, if that is known."""
    before, after = version.before, version.baseline
    if isinstance(after, str) or before is None:
        return None
    old, new = before.counts, after.counts
    checks = (*filter(None, [counts.inputs_check(old, new)]), *counts.against_reference(old, new, settings, {}))
    if latency:
        checks = (_latency_check(after, latency, settings), *checks)
        if checks[0].moved and (machine := next((each for each in after.times if each in before.times), None)):
            old, new = before.times[machine].applied_to(old), after.times[machine].applied_to(new)
    return Comparison(new, old, checks, op_diff(*_without_common_ends(old, new), checks))


def _latency_check(baseline: Baseline, latency: Estimate, settings: Settings) -> Check:
    name, ratio = PHASE_METRICS.get(baseline.part, "latency"), latency.ratio
    tolerance = settings.tolerance[name] or TOLERANCES[name]
    verdict = verdict_if_exact(ratio, tolerance)
    verdict = INCONCLUSIVE if verdict != PASS and latency.low <= 1 <= latency.high else verdict
    now = next((each.undisturbed_s for each in baseline.times.values()), None)
    interval = (latency.low, latency.high) if latency.rounds and math.isfinite(latency.high) else None
    return Check(name, "baseline", verdict, now and now / ratio, now, ratio, tolerance, interval)


def _without_common_ends(old: Result, new: Result) -> tuple[Result, Result]:
    """Drops the common leading and trailing ops. Equal ops are one object, so this is far faster than aligning them."""
    shortest = min(len(old.ops), len(new.ops))
    first = next((at for at in range(shortest) if old.ops[at] is not new.ops[at]), shortest)
    last = next((at for at in range(shortest - first) if old.ops[~at] is not new.ops[~at]), shortest - first)

    def middle(counts: Result) -> Result:
        ends = counts.ops[:first] + counts.ops[len(counts.ops) - last :]
        return replace(
            counts,
            ops=counts.ops[first : len(counts.ops) - last],
            params=counts.params - sum(op.params for op in ends),
            weight_bytes=counts.weight_bytes - sum(op.weight_bytes for op in ends),
        )

    return middle(old), middle(new)
