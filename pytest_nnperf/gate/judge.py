"""Judging a model by its budgets alone, or beside a reference model."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.checks import PASS, Check, Judgement
from ..core.results import Measurement
from ..core.settings import Settings
from ..core.units import plural, some_of
from ..subjects.onnx.runtime.stage import Stage
from . import counts
from .counts import Budgets
from .diff.changes import op_diff
from .trial import Subject, Trial


def budget_checks(subject: Subject, budgets: Budgets, trial: Trial | None) -> list[Check]:
    checks = counts.against_budgets(subject.counts, budgets, subject.settings)
    if trial and "latency_budget" in budgets:
        checks.append(trial.latency_budget(budgets["latency_budget"]))
    return checks


def judge_alone(subject: Subject, budgets: Budgets, trial: Trial | None) -> Judgement:
    """With no trial, nothing is timed."""
    checks = budget_checks(subject, budgets, trial)
    unchecked = trial is None and "latency_budget" in budgets
    notes = ("The latency budget was not checked: it needs --nnperf.",) * unchecked
    return Judgement(trial.results()[0] if trial else subject.counts, checks=tuple(checks), notes=notes)


def conclude(
    old: Measurement, new: Measurement, checks: Sequence[Check], settings: Settings, notes: Sequence[str] = ()
) -> Judgement:
    changes = op_diff(old, new, checks)
    idle = [change for change in changes if not change.op.calls and change.op.parent is not None]
    if idle:
        names = some_of([change.name for change in idle])
        notes = [*notes, f"{plural(len(idle), 'op')} changed in a branch that did not run on these inputs: {names}"]
    return Judgement(new, old, tuple(checks), changes, tuple(notes), settings.fail_on)


def explain(
    trial: Trial, old_stage: Stage | None, old: Measurement, checks: Sequence[Check], *, always: bool = False
) -> tuple[Measurement, Measurement]:
    """The old and the new model with their times. The old one is profiled only if there is something to explain."""
    old = trial.with_replayed_timing(old)
    moved = always or any(check.verdict != PASS and check.kind == "baseline" for check in checks)
    if old_stage and moved:
        new, old = trial.results((old_stage, old))
        return old, new
    return old, trial.results()[0]


def judge_reference(subject: Subject, reference: Subject, budgets: Budgets, trial: Trial | None) -> Judgement:
    settings, old, new = subject.settings, reference.counts, subject.counts
    checks = counts.against_baseline(old, new, settings)
    if trial is None:
        return conclude(old, new, checks + budget_checks(subject, budgets, None), settings)
    stage = trial.stage_other(reference.model, reference.feeds, settings.baseline_python)
    if (tolerance := settings.tolerance["latency"]) is not None:
        checks.append(trial.latency_check(stage, tolerance))
    checks += budget_checks(subject, budgets, trial)
    return conclude(*explain(trial, stage, old, checks, always=True), checks, settings)
