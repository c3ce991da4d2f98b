"""The path of one subject through the gate: load and count, plan, measure, judge."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..core.checks import Comparison
from ..core.metrics import Budget
from ..core.progress import Progress, quiet
from ..core.settings import Settings
from ..measure.machine import machine_key
from ..measure.worker import start_worker
from ..references import recorded
from ..references.kinds import Other, Recorded
from ..references.recorded import Slot
from ..references.shelf import Shelf
from ..subjects import loading
from ..subjects.base import RunnerError, Side
from .evidence import gather, with_limits
from .judge import Evidence, judge
from .plan import OldSide, Plan, Situation, plan


class Finding(NamedTuple):
    """A comparison, with what an update needs to know of how it came about."""

    situation: Situation
    evidence: Evidence
    comparison: Comparison


@contextlib.contextmanager
def open_side(
    source: Any, inputs: Any, dims: Any, settings: Settings, root: Path, *, is_old: bool = False
) -> Iterator[Side]:
    subject, case = loading.load(source, inputs, dims, settings, root, is_old=is_old)
    with contextlib.closing(subject):
        yield Side(subject, case, subject.count(case, start_worker))


def beside_baseline(new: Side, slot: Slot, shelf: Shelf, budgets: tuple[Budget, ...] = ()) -> Situation:
    subject = new.subject
    identity, machine = subject.identify(new.case), machine_key(subject.device, subject.settings)
    reference = recorded.find(slot, new, identity, shelf)
    return Situation(new.counts, subject.settings, reference, budgets, True, identity, machine, subject.runtime)


def _old_side(situation: Situation, planned: Plan, new: Side) -> Side | None:
    reference = situation.reference
    if planned.old_side is OldSide.ITSELF:
        return new._replace(subject=new.subject.as_old_side(situation.old_settings))
    if planned.old_side is OldSide.NOTHING:
        return None
    assert isinstance(reference, Other | Recorded)
    side = reference.side if isinstance(reference, Other) else reference.twin
    assert isinstance(side, Side)
    return side


def check(situation: Situation, new: Side | None, progress: Progress = quiet, *, limits: bool = False) -> Finding:
    """`new` is needed only if the situation is timed. `limits` also measures those of the device."""
    planned = plan(situation)
    if not situation.timed:
        evidence = Evidence(situation.counts, situation.old_counts)
        return Finding(situation, evidence, judge(situation, planned, evidence))
    assert new
    old = _old_side(situation, planned, new)
    try:
        with new.subject.device.exclusive():
            evidence = gather(situation, planned, new, old, progress)
            if limits:
                evidence = replace(evidence, new=with_limits(evidence.new, new))
    except RunnerError as error:
        ran_a_twin = isinstance(situation.reference, Recorded) and planned.old_side is OldSide.REFERENCE
        if not (ran_a_twin and old and error.subject_name == old.subject.name) or situation.settings.baseline_python:
            raise
        reason = f"it does not run here ({str(error).splitlines()[0].rstrip('.')})"
        return check(situation.without_twin(reason), new, progress, limits=limits)
    return Finding(situation, evidence, judge(situation, planned, evidence))
