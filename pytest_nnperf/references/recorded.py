"""Finding a test's baseline and its twin, and bringing its counts up to today's rules."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.errors import NnperfError
from ..core.key_names import named_like
from ..core.results import Result
from ..core.serial import to_plain
from ..core.units import some_of
from ..measure.worker import start_worker
from ..subjects.base import Identity, Side, SubjectGroup
from . import moves, stored
from .baseline import naming, store
from .baseline.document import Baseline
from .baseline.store import BaselineHeader
from .cache import ReferenceCache, check_ops, check_size
from .code.revisions import Revisions
from .kinds import Damaged, NoTwin, Recorded, Unrecorded
from .stored import StoredBaseline
from .twin import MAX_UNPACKED_BYTES

_OF_KERNELS = ("elementwise_flops", "peak_activation_bytes", "graph_breaks")
"""The counts of a call that depend on how torch carries it out."""


class BaselineSlot(NamedTuple):
    """Where one model of one test keeps its baseline."""

    root: Path
    folder: Path
    test: str
    name: str | None
    is_gone: Callable[[str], bool] = lambda test: False
    """Whether the project is known to have no test of that name."""

    def listed(self, new: Side) -> BaselineHeader:
        """The baseline that it would record."""
        identity = new.subject.identify(new.case)
        digests = identity.graph_sha256, identity.weights_sha256
        inputs, has_ops = to_plain(new.counts.inputs), bool(new.counts.ops)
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


def find(slot: BaselineSlot, new: SubjectGroup, cache: ReferenceCache) -> Sequence[Unrecorded | Damaged | Recorded]:
    """One for each part."""
    path = slot.path
    if not os.path.lexists(path):
        earlier = before_a_move(slot, new.main, cache)
        if len(earlier) != 1:
            candidates = tuple(naming.shown(each, slot.root) for each in earlier)
            return [Unrecorded(f"There is no baseline at {slot.shown}.", candidates)] * len(new.parts)
        (path,) = earlier
    try:
        baseline = store.read(path, slot.folder)
    except ValueError as error:
        return [Damaged(f"The baseline {naming.shown(path, slot.root)} cannot be used: {error}.")] * len(new.parts)
    assert baseline
    _refuse_another_projects(baseline, slot)
    found = from_stored(stored.on_disk(baseline, path, slot.folder), slot, new, cache)
    if path == slot.path:
        return found
    note = f"The test was {baseline.test}, and is judged against that baseline. An update moves its files."
    moved_from = naming.shown(path, slot.root)
    return [
        replace(each, moved_from=moved_from, notes=(note, *each.notes)) if isinstance(each, Recorded) else each
        for each in found
    ]


def before_a_move(slot: BaselineSlot, new: Side, cache: ReferenceCache) -> list[Path]:
    """The baselines that the test may have had under another name."""
    orphans = [each for each in cache.baselines_in(slot.folder) if slot.is_gone(each.test)]
    if not orphans:
        return []
    sources = moves.WorkingTree(cache.revisions(slot.root).project, slot.root)
    return [each.path for each in moves.likeliest(slot.listed(new), orphans, sources)]


def from_stored(
    source: StoredBaseline, slot: BaselineSlot, new: SubjectGroup, cache: ReferenceCache
) -> list[Recorded | Unrecorded]:
    """One for each part."""
    parts = {each.part: each for each in source.baseline.every_part}
    dropped = tuple(label for label in parts if not new.part(label))

    def of(side: Side) -> Recorded | Unrecorded:
        if side.part not in parts:
            has = f"it has {some_of(list(parts))}" if any(parts) else "it is of one size"
            return Unrecorded(f"The baseline has no {side.part or 'model of one size'}: {has}.")
        return replace(_of_part(source._replace(baseline=parts[side.part]), slot, side, cache), dropped=dropped)

    return list(map(of, new.parts))


def _of_part(source: StoredBaseline, slot: BaselineSlot, new: Side, cache: ReferenceCache) -> Recorded:
    baseline, identity = source.baseline, new.subject.identify(new.case)
    reason = "This count did not repeat when it was recorded, so it is not gated."
    no_twin = NoTwin(baseline.no_twin_reason or f"it was recorded {'from a call' if baseline.code else 'without one'}")
    counts = baseline.counts
    inputs, outputs = named_like(counts.inputs, new.counts.inputs), named_like(counts.outputs, new.counts.outputs)
    counts = replace(counts, inputs=inputs, outputs=outputs)
    found = Recorded(baseline, counts, no_twin, ungated=dict.fromkeys(baseline.unrepeatable, reason))
    if baseline.twin_sha256:
        try:
            content = source.read_twin(baseline.twin_sha256, MAX_UNPACKED_BYTES[baseline.twin])
            found = replace(found, old=_twin_side(content, baseline, new, cache), twin_content=content)
        except (ValueError, NnperfError) as error:
            name, cause = store.twin_path(source.path, baseline.twin_sha256).name, str(error).rstrip(".")
            found = replace(found, old=Damaged(f"The baseline's twin {name} cannot be used: {cause}."))
    found = _by_todays_rules(found, new, same_graph=identity.graph_sha256 == baseline.graph_sha256)
    return (
        _with_old_code(found, source, cache.revisions(slot.root), new, identity)
        if baseline.code and identity.counted_on
        else found
    )


def _with_old_code(
    found: Recorded, source: StoredBaseline, revisions: Revisions, new: Side, identity: Identity
) -> Recorded:
    from .code import old_side

    if source.commit:
        old, notes = old_side.in_checkout(revisions, revisions.checkout(source.commit), found.baseline, new)
    else:
        old, notes = old_side.of_baseline(revisions, found.baseline, source.path, new)
    old = old._replace(counts=found.counts) if isinstance(old, Side) else old
    found = replace(found, old=old, notes=(*found.notes, *notes))
    assert found.baseline.code
    if (then := found.baseline.code.counted_on) == identity.counted_on:
        return found
    reason = f"It was counted on {then}, and now on {identity.counted_on}, where other kernels may run."
    return replace(found, ungated=dict.fromkeys(_OF_KERNELS, reason) | dict(found.ungated))


def _refuse_another_projects(baseline: Baseline, slot: BaselineSlot) -> None:
    """A project that was only renamed, or cloned under another name, is not there under the old one."""
    theirs = baseline.project
    if theirs and theirs != slot.project and (slot.folder / theirs / slot.test.partition("::")[0]).exists():
        raise NnperfError(
            f"{slot.shown} belongs to a test of the same name in the project {theirs}. "
            "Give each project a baseline_dir of its own, or rename one of the tests."
        )


def _twin_side(content: bytes, baseline: Baseline, new: Side, cache: ReferenceCache) -> Side:
    today = new.subject.settings
    settings = today if baseline.committed is None else today.as_recorded(baseline.committed)
    subject = cache.open(
        content, new, settings, baseline.twin, external_data=baseline.external_data, python=today.baseline_python
    )
    check_ops(subject, baseline)
    if has_same_inputs(baseline.counts, new.counts):
        check_size(subject, new)
    return new._replace(subject=subject, counts=baseline.counts)


def _by_todays_rules(found: Recorded, new: Side, *, same_graph: bool) -> Recorded:
    """When a formula has been corrected, the old side is counted again, so that the correction is no regression."""
    baseline, old = found.baseline, found.counts
    twin = found.old if isinstance(found.old, Side) else None
    today = new.subject.revisions()
    for kind, revision in twin.subject.revisions().items() if twin else ():
        today[kind] = max(today.get(kind, revision), revision)
    same_rules = all(today.get(kind, revision) == revision for kind, revision in baseline.revisions.items())
    if same_rules and baseline.settings.conv_transpose == new.subject.settings.conv_transpose:
        return found
    same_inputs = has_same_inputs(old, new.counts)
    if same_inputs and same_graph and len(old.ops) == len(new.counts.ops):
        fresh = new.counts
    elif same_inputs and twin:
        fresh = twin.subject.count(twin.case, start_worker)
    else:
        return replace(
            found, not_comparable="the counting rules have changed, and the baseline cannot be counted again"
        )
    ops = tuple(
        replace(op, name=was.name, scope=was.scope, source=was.source, stack=())
        for op, was in zip(fresh.ops, old.ops, strict=True)
    )
    counts = replace(fresh, model=old.model, ops=ops, notes=(), curves=old.curves)
    if old.exported_params is not None and fresh.exported_params is None:  # A twin does not know its module.
        ops = tuple(replace(op, params=was.params) for op, was in zip(ops, old.ops, strict=True))
        counts = replace(counts, ops=ops, params=old.params, exported_params=fresh.params)
    note = "The counting rules have changed, so the baseline was counted again by today's."
    return replace(found, counts=counts, old=twin._replace(counts=counts) if twin else found.old, notes=(note,))
