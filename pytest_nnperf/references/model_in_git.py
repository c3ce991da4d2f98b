"""The old side of a graph that has no twin: the recorded model itself, from git, LFS or `prepare`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..core.progress import Progress
from ..core.results import Result
from ..subjects.base import Side
from ..subjects.runners import Origin, RunnerError
from . import at_commit, twin_side
from .baseline.stored_baseline import StoredBaseline
from .code.git import SHORT, GitError
from .code.old_call import commit_of
from .reference import CAUSE, OldSide
from .reference_cache import ReferenceCache
from .reproduction import Reproduction


def old_side(
    without: OldSide,
    stored: StoredBaseline,
    counts: Result,
    new: Side,
    origin: Callable[[], Origin],
    cache: ReferenceCache,
    progress: Progress,
) -> OldSide:
    """Runs the test in the baseline's commit, and takes its model if that is the recorded one, or else `without`."""
    baseline, test = stored.baseline, origin().of_test(stored.baseline.test, stored.baseline.name)
    try:
        commit, _ = commit_of(cache.revisions(Path(test.spec.launch.root)), stored)
        if not commit:
            return without
        progress(f"loading the model of {commit[:SHORT]}")
        version = at_commit.OldCode(commit, packages=Reproduction())  # Only its model is wanted.
        taken = at_commit.take(version, test, None, new.subject.settings, cache, progress)
    except GitError:
        return without
    except RunnerError as error:
        return replace(without, notes=(f"The old model cannot be had from git. {str(error).splitlines()[0]}",))
    group, _ = taken.opened(new.subject.settings, None, cache)
    side = group.part(new.part)
    identity = side and side.subject.identify(side.case)
    if not (side and identity and twin_side.has_recorded_model(baseline, identity)):
        cache.revisions(Path(test.spec.launch.root)).discard_prepared(commit)
        fix = f" {gap.fix}" if (gap := taken.files.gap) else " If git ignores the model, set prepare to fetch it."
        return replace(without, notes=(f"{commit[:SHORT]} has another model than was recorded.{fix}",))

    fallback = twin_side.no_twin(f"the model of {commit[:SHORT]} does not run here: {CAUSE}")
    note = f"There is no twin, so the old side is the model of {commit[:SHORT]}."
    return OldSide(side._replace(counts=counts), notes=(note,), fallback=fallback)
