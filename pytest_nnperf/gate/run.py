"""The path of one subject through the gate: plan, measure, judge."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..core.checks import Comparison
from ..core.metrics import COUNTS, Budget
from ..core.progress import Progress, quiet
from ..measure.machine import machine_key
from ..measure.worker import start_worker
from ..references.reference import Reference
from ..subjects.base import Side, SubjectGroup
from ..subjects.runners import Failure, RunnerError
from . import parts
from .evidence import Evidence
from .judge import judge
from .measuring import gather, with_limits
from .plan import Parity, Plan, Situation, plan

_log = logging.getLogger(__name__)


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
    if situation.timed and subject.untimeable:
        return replace(situation, timed=False, untimeable=subject.untimeable, runtime=subject.runtime)
    old = reference.counts
    if old and new.counts.depends_on_values and any(metric.of(old) != metric.of(new.counts) for metric in COUNTS):
        situation = replace(situation, draws=tuple(subject.other_draws(new.case, start_worker)))
    if situation.timed and reference.counts and new.counts.host_syncs is not None:
        situation = replace(situation, on_accelerator=not subject.device.is_cpu)
    if not (reference.file.baseline or reference.file.missing):
        return situation
    return replace(situation, machine=machine_key(subject.device, subject.settings), runtime=subject.runtime)


def check_group(
    new: SubjectGroup,
    references: Sequence[Reference] | None,
    progress: Progress = quiet,
    budgets: tuple[Budget, ...] = (),
    **flags: bool,
) -> GroupFindings:
    """Checks each part against its reference, if there are any. `flags` are fields of `Situation`."""
    grouping = new.grouping
    flags["needs_full_profile"] = grouping.needs_full_profile or flags.get("is_reported", False)

    def check_part(side: Side, reference: Reference) -> Finding:
        situation = _situation(side, reference, grouping.budgets_for(side.part, budgets), **flags)
        return check(situation, side, partial(_of_part, progress, side.part))

    pairs = zip(new.parts, references or [Reference()] * len(new.parts), strict=True)
    jobs, origin = [partial(check_part, *pair) for pair in pairs], new.main.lone_run and new.main.subject.program.origin
    findings = origin.scheduler.concurrently(jobs) if origin and jobs[1:] else [job() for job in jobs]
    dropped = list(dict.fromkeys(label for reference in references or () for label in reference.file.dropped))
    comparisons = {side.part: finding.comparison for side, finding in zip(new.parts, findings, strict=True)}
    combined = parts.combined(grouping, comparisons, new.main.subject.settings, budgets, dropped)
    return GroupFindings(findings, combined)


def _of_part(progress: Progress, part: str, message: str) -> None:
    progress(f"{part}: {message}" if part else message)


def _measure(situation: Situation, planned: Plan, new: Side | None, progress: Progress) -> Evidence:
    if new is None or situation.untimeable or not (situation.timed or planned.parity is Parity.COMPARED):
        reason = situation.untimeable.reason if situation.untimeable else None
        return Evidence(situation.counts, situation.reference.counts, cannot_run=reason)
    with new.subject.device.exclusive():
        evidence = gather(situation, planned, new, situation.old.side if planned.runs_old_side else None, progress)
        if situation.is_reported and evidence.old and not situation.reference.has_same_graph:
            evidence = replace(evidence, old=situation.old.with_details(evidence.old))
        return replace(evidence, new=with_limits(evidence.new, new)) if situation.needs_full_profile else evidence


def check(situation: Situation, new: Side | None, progress: Progress = quiet) -> Finding:
    """Plans, measures and judges one subject. With no `new`, only the counts in the situation are checked."""
    planned, old, name = plan(situation), situation.old, situation.counts.model
    _log.info(
        "%s: latency is %s, drift is %s, parity is %s; paired checks: %s. %s",
        name, planned.latency.name, planned.drift.name, planned.parity.name, ", ".join(planned.paired) or "none",
        " ".join(old.notes) or old.unchanged,
    )  # fmt: skip
    try:
        evidence = _measure(situation, planned, new, progress)
    except RunnerError as error:
        cause = str(error).splitlines()[0]
        if old.side and error.subject_name == old.side.subject.name and (remaining := old.after_failure(cause)):
            _log.info("%s: the old side does not run: %s", name, cause)
            return check(replace(situation, reference=replace(situation.reference, old=remaining)), new, progress)
        if not planned.may_go_untimed or error.failure is Failure.RUN:
            raise
        evidence = Evidence(situation.counts, situation.reference.counts, cannot_run=cause)
    comparison = judge(situation, planned, evidence)
    for each in comparison.checks:
        _log.info(
            "%s: %s (%s) is %s: ratio %s, interval %s, tolerance %s. %s",
            name, each.metric, each.kind, each.verdict, each.ratio, each.interval, each.tolerance, each.note,
        )  # fmt: skip
    if new and evidence.new.timing and (caveat := new.subject.device.caveat):
        comparison = replace(comparison, notes=(*comparison.notes, caveat), warnings=(caveat,))
    return Finding(situation, evidence, comparison)
