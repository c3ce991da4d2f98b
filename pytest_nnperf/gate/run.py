"""The path of one subject through the gate: plan, measure, judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..core.checks import Comparison
from ..core.metrics import Budget
from ..core.progress import Progress, quiet
from ..measure import processes
from ..measure.machine import machine_key
from ..references import recorded, twin
from ..references.cache import ReferenceCache
from ..references.kinds import NoOldCode, NoTwin, Other, Recorded, Reference, Unwanted
from ..references.recorded import BaselineSlot
from ..subjects.base import Failure, RunnerError, Side, SubjectGroup
from . import parts
from .evidence import Evidence
from .judge import judge
from .measuring import gather, with_limits, with_live_bytes
from .plan import OldSide, Parity, Plan, Situation, plan


class Finding(NamedTuple):
    """A comparison, with what an update needs to know of how it came about."""

    situation: Situation
    evidence: Evidence
    comparison: Comparison


class GroupFindings(NamedTuple):
    parts: list[Finding]
    comparison: Comparison


def _situation(new: Side, reference: Reference, budgets: tuple[Budget, ...], **flags: bool) -> Situation:
    subject = new.subject
    situation = Situation(new.counts, subject.settings, reference, budgets, **flags)  # type: ignore[arg-type]
    if isinstance(reference, Unwanted | Other):
        return situation
    machine = machine_key(subject.device, subject.settings)
    return replace(situation, identity=subject.identify(new.case), machine=machine, runtime=subject.runtime)


def check_group(
    new: SubjectGroup,
    references: Sequence[Reference] | None,
    progress: Progress = quiet,
    budgets: tuple[Budget, ...] = (),
    **flags: bool,
) -> GroupFindings:
    """`references` has one for each part, if there are any. `flags` are those of `Situation`."""
    found, dropped = [], dict[str, None]()
    for side, reference in zip(new.parts, references or [Unwanted()] * len(new.parts), strict=True):
        situation = _situation(side, reference, parts.budgets_of(new, side, budgets), **flags)
        found.append(check(situation, side, partial(_of_part, progress, side.part)))
        dropped |= dict.fromkeys(reference.dropped if isinstance(reference, Recorded) else ())
    return GroupFindings(found, parts.combined(new, [each.comparison for each in found], budgets, list(dropped)))


def _of_part(progress: Progress, part: str, message: str) -> None:
    progress(f"{part}: {message}" if part else message)


def baseline_of(new: SubjectGroup, slot: BaselineSlot, cache: ReferenceCache) -> Sequence[Reference]:
    processes.get_ready(new.main.subject.program)
    return recorded.find(slot, new, cache)


def _old_side(situation: Situation, planned: Plan, new: Side) -> Side | None:
    reference = situation.reference
    if planned.old_side is OldSide.ITSELF:
        # A setting may show in the ops, as that of a shared cache does.
        recorded_counts = situation.old_counts
        counts = recorded_counts if recorded_counts and len(recorded_counts.ops) == len(new.counts.ops) else new.counts
        return new._replace(subject=new.subject.as_old_side(situation.old_settings), counts=counts)
    if planned.old_side is OldSide.NOTHING:
        return None
    assert isinstance(reference, Other | Recorded)
    side = reference.side if isinstance(reference, Other) else reference.old
    assert isinstance(side, Side)
    return side


def _measure(situation: Situation, planned: Plan, new: Side | None, progress: Progress) -> Evidence:
    if new is None or not (situation.timed or planned.parity is Parity.COMPARED):
        return Evidence(situation.counts, situation.old_counts)
    with new.subject.device.exclusive():
        evidence = gather(situation, planned, new, _old_side(situation, planned, new), progress)
        if situation.is_reported and evidence.old and not situation.has_recorded_graph:
            evidence = replace(evidence, old=with_live_bytes(evidence.old, situation.recorded_side))
        shows_rates = situation.is_reported or new.counts.kv_cache_bytes is not None
        return replace(evidence, new=with_limits(evidence.new, new)) if shows_rates else evidence


def check(situation: Situation, new: Side | None, progress: Progress = quiet) -> Finding:
    """With no `new`, only the counts in the situation are checked."""
    planned = plan(situation)
    try:
        evidence = _measure(situation, planned, new, progress)
    except RunnerError as error:
        cause = str(error).splitlines()[0]
        if error.subject_name == twin.NAME and not situation.settings.baseline_python:
            no_twin = NoTwin(f"it does not run here ({cause.rstrip('.')})")
            return check(situation.without_old_side(no_twin), new, progress)
        old = situation.recorded_side
        if isinstance(old, Side) and old.subject.is_call and error.subject_name == old.subject.name:
            no_old_code = NoOldCode(f"The old code cannot be timed. {cause} If that cannot be mended, record it again.")
            return check(situation.without_old_side(no_old_code), new, progress)
        if not planned.may_go_untimed or error.failure is Failure.RUN:
            raise
        evidence = Evidence(situation.counts, situation.old_counts, cannot_run=cause)
    comparison = judge(situation, planned, evidence)
    if new and evidence.new.timing and (caveat := new.subject.device.caveat):
        comparison = replace(comparison, notes=(*comparison.notes, caveat))
    return Finding(situation, evidence, comparison)
