"""The path of one subject through the gate: plan, measure, judge."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..core.checks import Comparison
from ..core.metrics import Budget
from ..core.progress import Progress, quiet
from ..measure import processes
from ..measure.machine import machine_key
from ..references import recorded, twin
from ..references.kinds import NoOldCode, NoTwin, Other, Recorded, Reference
from ..references.recorded import Slot
from ..references.shelf import Shelf
from ..subjects.base import Failure, Identity, RunnerError, Side
from .evidence import Evidence
from .judge import judge
from .measuring import gather, with_limits
from .plan import OldSide, Parity, Plan, Situation, plan


class Finding(NamedTuple):
    """A comparison, with what an update needs to know of how it came about."""

    situation: Situation
    evidence: Evidence
    comparison: Comparison


def compared_with(
    new: Side, reference: Reference, budgets: tuple[Budget, ...] = (), identity: Identity | None = None
) -> Situation:
    subject = new.subject
    return Situation(
        counts=new.counts,
        settings=subject.settings,
        reference=reference,
        budgets=budgets,
        identity=identity or subject.identify(new.case),
        machine=machine_key(subject.device, subject.settings),
        runtime=subject.runtime,
    )


def beside_baseline(new: Side, slot: Slot, shelf: Shelf, budgets: tuple[Budget, ...] = ()) -> Situation:
    processes.get_ready(new.subject.program)
    identity = new.subject.identify(new.case)
    return compared_with(new, recorded.find(slot, new, identity, shelf), budgets, identity)


def _old_side(situation: Situation, planned: Plan, new: Side) -> Side | None:
    reference = situation.reference
    if planned.old_side is OldSide.ITSELF:
        return new._replace(subject=new.subject.as_old_side(situation.old_settings))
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
        return replace(evidence, new=with_limits(evidence.new, new)) if situation.is_reported else evidence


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
    return Finding(situation, evidence, judge(situation, planned, evidence))
