"""Finding a test's baseline and its twin, and bringing its counts up to today's rules."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.errors import NnperfError
from ..core.key_names import named_like
from ..core.metrics import COUNTS
from ..core.progress import Progress, quiet
from ..core.results import Result
from ..core.units import some_of
from ..measure.worker import start_worker
from ..subjects.base import Side, SubjectGroup
from ..subjects.call.interface import HostedCall
from ..subjects.runners import Origin, RunnerError
from . import at_commit, moves, recorded_model
from .baseline import naming, storage
from .baseline.document import Baseline, Environment
from .baseline.storage import BaselineHeader, StoredBaseline
from .code import capture
from .code.git import SHORT, GitError
from .code.old_call import OldCall, commit_of
from .recorded_model import recorded_settings
from .reference import CAUSE, BaselineFile, Gap, OldSide, Reference
from .reference_cache import ReferenceCache, check_ops, check_size
from .reproduction import Reproduction
from .twin import MAX_UNPACKED_BYTES

_MOVED = "The test was {}, and is judged against that baseline. An update moves its files."
_UNREPEATABLE = "This count did not repeat when it was recorded, so it is not gated."
_OTHER_RULES = "The counting rules have changed, and the old side cannot be counted again, so this count is left out."
_KERNEL_DEPENDENT_COUNTS = ("elementwise_flops", "peak_activation_bytes", "graph_breaks", "host_syncs")
"""The counts of a call that depend on how torch carries it out."""


class BaselineSlot(NamedTuple):
    """Where one model of one test keeps its baseline."""

    root: Path
    folder: Path
    test: str
    name: str | None
    is_gone: Callable[[str], bool] = lambda test: False
    """Whether the project is known to have no test of that name."""
    origin: Callable[[], Origin] | None = None
    """Gives the means to run the test in a worker."""
    progress: Progress = quiet
    uses_pins: bool = False
    """Whether the old packages are the project's pins, and not those of whoever recorded the baseline."""

    def listed(self, new: Side) -> BaselineHeader:
        """The baseline that it would record."""
        identity = new.subject.identify(new.case)
        digests = identity.graph_sha256, identity.weights_sha256
        inputs, has_ops = new.counts.inputs, bool(new.counts.ops)
        return BaselineHeader(self.path, self.test, self.name, self.project, *digests, inputs, has_ops)

    @property
    def path(self) -> Path:
        return self.folder / naming.relative_path(self.test, self.name)

    @property
    def project(self) -> str | None:
        return naming.project_of(self.root, self.folder)

    @property
    def shown(self) -> str:
        return naming.shown(self.path, self.root)


def has_same_inputs(old: Result, new: Result) -> bool:
    return set(old.inputs) == set(new.inputs)


def find(slot: BaselineSlot, new: SubjectGroup, cache: ReferenceCache) -> list[Reference]:
    """The reference of each part, from the test's baseline in the working tree."""
    path = slot.path
    if not os.path.lexists(path):
        earlier = before_a_move(slot, new.main, cache)
        if len(earlier) != 1:
            missing, ambiguity = f"There is no baseline at {slot.shown}.", ""
            if candidates := [naming.shown(each, slot.root) for each in earlier]:
                ambiguity = f"it is ambiguous which of these it was renamed from: {some_of(candidates)}"
                missing += f" It may be a moved test, but {ambiguity}. Move the right one there, with its twin."
            return [Reference(file=BaselineFile(missing=missing, ambiguity=ambiguity))] * len(new.parts)
        (path,) = earlier
    try:
        baseline = storage.read(path, slot.folder)
    except ValueError as error:
        missing = f"The baseline {naming.shown(path, slot.root)} cannot be used: {error}."
        return [Reference(file=BaselineFile(missing=missing, is_damaged=True))] * len(new.parts)
    assert baseline
    _refuse_another_projects(baseline, slot)
    moved_from = None if path == slot.path else naming.shown(path, slot.root)
    return from_stored(storage.on_disk(baseline, path, slot.folder), slot, new, cache, moved_from)


def before_a_move(slot: BaselineSlot, new: Side, cache: ReferenceCache) -> list[Path]:
    """The baselines that the test may have had under another name."""
    orphans = [header for header in cache.baselines_in(slot.folder) if slot.is_gone(header.test)]
    if not orphans:
        return []
    sources = moves.Sources(cache.revisions(slot.root))
    return [header.path for header in moves.likeliest_predecessors(slot.listed(new), orphans, sources)]


def from_stored(
    source: StoredBaseline, slot: BaselineSlot, new: SubjectGroup, cache: ReferenceCache, moved_from: str | None = None
) -> list[Reference]:
    """The reference of each part, from a baseline on disk or in a commit."""
    parts = {baseline.part: baseline for baseline in source.baseline.every_part}
    file = BaselineFile(moved_from=moved_from, dropped=tuple(label for label in parts if not new.part(label)))

    def of(side: Side) -> Reference:
        if side.part not in parts:
            has = f"it has {some_of(list(parts))}" if any(parts) else "it is of one size"
            missing = f"The baseline has no {side.part or 'model of one size'}: {has}."
            return Reference(file=BaselineFile(missing=missing))
        return _of_part(source._replace(baseline=parts[side.part]), file, slot, side, cache)

    return list(map(of, new.parts))


def _of_part(
    source: StoredBaseline, file: BaselineFile, slot: BaselineSlot, new: Side, cache: ReferenceCache
) -> Reference:
    baseline, settings, identity = source.baseline, new.subject.settings, new.subject.identify(new.case)
    if slot.uses_pins:
        times = {machine: time for machine, time in baseline.times.items() if time.runtime == new.subject.runtime}
        baseline = replace(baseline, environment=Environment(), runtime=new.subject.runtime, times=times)
        source = source._replace(baseline=baseline)
    counts, twin, old = baseline.counts, None, OldSide()
    inputs, outputs = named_like(counts.inputs, new.counts.inputs), named_like(counts.outputs, new.counts.outputs)
    counts = replace(counts, inputs=inputs, outputs=outputs)
    if baseline.twin_sha256:
        try:
            content = source.read_twin(baseline.twin_sha256, MAX_UNPACKED_BYTES[baseline.twin])
            twin = _twin(content, baseline, new, cache)
        except (ValueError, NnperfError) as error:
            name, cause = storage.twin_path(source.path, baseline.twin_sha256).name, str(error).rstrip(".")
            old = OldSide(gap=Gap("its twin cannot be used", f"The baseline's twin {name} cannot be used: {cause}."))
            file = file._replace(is_damaged=True)
    if not (file.is_damaged or new.subject.untimeable):
        old, revisions = _old_side(source, slot, counts, twin, new, cache), cache.revisions(slot.root)
        old = cache.packages.reproduce(revisions, None, baseline.environment, settings, slot.progress).applied_to(old)
    reference = Reference(
        counts,
        old,
        recorded_settings(baseline, settings),
        file._replace(baseline=baseline),
        has_same_graph=identity.graph_sha256 == baseline.graph_sha256,
        ungated=dict.fromkeys(baseline.unrepeatable, _UNREPEATABLE),
        notes=(_MOVED.format(baseline.test),) if file.moved_from else (),
    )
    if not _has_todays_rules(baseline, twin, new):
        reference = _by_todays_rules(reference, twin, new)
    if not (baseline.code and identity.counted_on) or (then := baseline.code.counted_on) == identity.counted_on:
        return reference
    reason = f"It was counted on {then}, and now on {identity.counted_on}, where other kernels may run."
    return replace(reference, ungated=dict.fromkeys(_KERNEL_DEPENDENT_COUNTS, reason) | dict(reference.ungated))


def _old_side(
    source: StoredBaseline, slot: BaselineSlot, counts: Result, twin: Side | None, new: Side, cache: ReferenceCache
) -> OldSide:
    baseline, identity = source.baseline, new.subject.identify(new.case)
    if baseline.code and identity.counted_on:
        return OldCall(cache.revisions(slot.root), source, counts, new, slot.progress).find()
    old = recorded_model.twin_or_same_model(baseline, counts, twin, new, identity)
    may_be_in_git = baseline.weights_sha256 and baseline.times and has_same_inputs(counts, new.counts)
    if old.side or not (may_be_in_git and slot.origin):
        return old
    return _model_in_git(old, source, slot, counts, new, cache)


def _model_in_git(
    without: OldSide, source: StoredBaseline, slot: BaselineSlot, counts: Result, new: Side, cache: ReferenceCache
) -> OldSide:
    """Runs the test in the baseline's commit, and takes its model if that is the recorded one, or else `without`."""
    assert slot.origin
    baseline, revisions, settings = source.baseline, cache.revisions(slot.root), new.subject.settings
    try:
        if not (commit := commit_of(revisions, source)[0]):
            return without
        slot.progress(f"loading the model of {commit[:SHORT]}")
        test, todays = slot.origin().of_test(baseline.test, baseline.name), Reproduction()  # Only its model is wanted.
        taken = at_commit.take(commit, test, settings, cache, slot.progress, packages=todays)
    except GitError:
        return without
    except RunnerError as error:
        return replace(without, notes=(f"The old model cannot be had from git. {str(error).splitlines()[0]}",))
    side = taken.opened(settings)[0].part(new.part)
    if not (side and recorded_model.has_recorded_model(baseline, side.subject.identify(side.case))):
        revisions.discard_prepared(commit)
        fix = f" {gap.fix}" if (gap := taken.files.gap) else " If git ignores the model, set prepare to fetch it."
        return replace(without, notes=(f"{commit[:SHORT]} has another model than was recorded.{fix}",))
    fallback = recorded_model.no_twin(f"the model of {commit[:SHORT]} does not run here: {CAUSE}")
    note = f"There is no twin, so the old side is the model of {commit[:SHORT]}."
    return OldSide(side._replace(counts=counts), notes=(note,), fallback=fallback)


def _refuse_another_projects(baseline: Baseline, slot: BaselineSlot) -> None:
    """Raises NnperfError if the baseline is that of another project which exists. A renamed project does not."""
    theirs = baseline.project
    if theirs and theirs != slot.project and (slot.folder / theirs / slot.test.partition("::")[0]).exists():
        raise NnperfError(
            f"{slot.shown} belongs to a test of the same name in the project {theirs}. "
            "Give each project a baseline_dir of its own, or rename one of the tests."
        )


def _twin(content: bytes, baseline: Baseline, new: Side, cache: ReferenceCache) -> Side:
    settings = recorded_settings(baseline, new.subject.settings)
    subject = cache.open(content, new, settings, baseline.twin, external_data=baseline.external_data)
    check_ops(subject, baseline)
    if has_same_inputs(baseline.counts, new.counts):
        check_size(subject, new)
    return new._replace(subject=subject, counts=baseline.counts)


def _has_todays_rules(baseline: Baseline, twin: Side | None, new: Side) -> bool:
    today = new.subject.revisions()
    for kind, revision in twin.subject.revisions().items() if twin else ():
        today[kind] = max(today.get(kind, revision), revision)
    same_rules = all(today.get(kind, revision) == revision for kind, revision in baseline.revisions.items())
    return same_rules and baseline.settings.conv_transpose == new.subject.settings.conv_transpose


def _recounted(reference: Reference, twin: Side | None, new: Side) -> Result | None:
    """The old side's counts by today's rules. None if they cannot be had."""
    old, side = reference.counts, reference.old.side
    if not (old and has_same_inputs(old, new.counts)):
        return None
    if side and isinstance(side.subject, HostedCall):
        if reference.old.unchanged:
            return new.counts
        with contextlib.suppress(RunnerError):  # Old code can only be counted in a session of its own.
            captured, _ = capture.take(side.subject.origin, side.subject.files)
            fresh = next((part.counts for part in captured.parts if part.label == new.part), None)
            return fresh and replace(fresh, model=old.model, inputs=old.inputs, notes=())
        return None
    if reference.has_same_graph and len(old.ops) == len(new.counts.ops):
        fresh = new.counts
    elif twin:
        fresh = twin.subject.count(twin.case, start_worker)
    else:
        return None
    ops = tuple(
        replace(op, name=was.name, scope=was.scope, source=was.source, stack=())
        for op, was in zip(fresh.ops, old.ops, strict=True)
    )
    counts = replace(fresh, model=old.model, ops=ops, notes=(), curves=old.curves)
    if old.exported_params is not None and fresh.exported_params is None:  # A twin does not know its module.
        ops = tuple(replace(op, params=was.params) for op, was in zip(ops, old.ops, strict=True))
        counts = replace(counts, ops=ops, params=old.params, exported_params=fresh.params)
    return counts


def _by_todays_rules(reference: Reference, twin: Side | None, new: Side) -> Reference:
    """Counts the old side again after a formula was corrected, so that the correction is no regression."""
    if not (counts := _recounted(reference, twin, new)):
        return replace(reference, ungated={metric.name: _OTHER_RULES for metric in COUNTS})
    note = "The counting rules have changed, so the baseline was counted again by today's."
    return replace(reference, counts=counts, old=reference.old.with_counts(counts), notes=(*reference.notes, note))
