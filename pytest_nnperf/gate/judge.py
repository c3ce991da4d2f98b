"""From a plan and what was measured to checks, notes and the ops to blame. Nothing here runs or reads anything."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..core.checks import FAIL, MISSING, PASS, Check, Comparison
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.results import Result
from .checks import budgets, counts, drift, finite, latency, memory, parity, service
from .checks.allowances import allow
from .diff.changes import op_diff
from .evidence import Evidence
from .notes import changed_settings, notes
from .plan import Latency, Parity, Plan, Situation


def judge(situation: Situation, plan: Plan, evidence: Evidence) -> Comparison:
    new, old, settings = evidence.new, evidence.old, situation.settings
    limits = [*counts.against_budgets(new, situation.budgets, settings), *budgets.checks(situation, evidence)]
    limits += (*_not_timed(situation), *service.rate_check(new))
    if old is None:
        checks = (*_missing_checks(situation, new), *limits)
        return Comparison(new, None, checks, (), notes(situation, plan, evidence, checks, ()), settings.failing)
    checks = (*allow(situation, [*plan.exact_checks, *_measured_checks(situation, plan, evidence)], old, new), *limits)
    checks = _without_unfounded_passes(situation, plan, checks)
    if plan.stored and not old.profile:
        old = plan.stored.applied_to(old)
    for check in checks:
        if (check.metric, check.kind) == ("peak_rss_bytes", "baseline") and isinstance(check.baseline, int):
            old = replace(old, peak_rss_bytes=check.baseline)
    old = service.agreeing_with(checks, old)
    changes = op_diff(old, new, checks)
    if evidence.errors and any(check.metric == "parity" and check.verdict == FAIL for check in checks):
        changes = parity.leading(parity.sources(old, new, evidence.errors), changes)
    remarks = notes(situation, plan, evidence, checks, changes)
    return Comparison(
        new,
        old,
        checks,
        changes,
        remarks,
        settings.failing,
        changed_settings=(*changed_settings(situation),),
        changed_files=situation.old.differences.files,
        changed_packages=situation.old.differences.outdated,
    )


def _not_timed(situation: Situation) -> Iterator[Check]:
    """The measurements that were expected of a subject which can only be counted."""
    if not (why := situation.untimeable):
        return
    was_timed = situation.baseline and situation.baseline.times
    if situation.wants("latency") and situation.reference.counts and (was_timed or not why.is_intended):
        yield Check.not_compared("latency", why.reason, 'To gate its counts alone, set tolerance={"latency": "off"}.')


def _measured_checks(situation: Situation, plan: Plan, evidence: Evidence) -> Iterator[Check]:
    if unreplayed := latency.unreplayed_check(situation, plan, evidence):
        yield unreplayed
    gap = situation.old.gap if situation.old.gap and not situation.old.gap.allows_stored_time else None
    if gap and plan.latency is Latency.NOT_WANTED and situation.wants("peak_rss_bytes"):
        yield Check.not_compared("peak_rss_bytes", gap.reason, gap.fix)
    if evidence.replay:
        yield from latency.replayed_checks(situation, plan, evidence.replay)
    if drifted := drift.check(situation, plan, evidence.replay, evidence.undisturbed_s):
        yield drifted
    yield from memory.checks(plan.paired, situation.old.factors, evidence)
    if plan.checks_finite and evidence.outputs is not None:
        yield finite.check(_recorded_finite(situation, evidence), {each.name: each.finite for each in evidence.outputs})
    if plan.parity is Parity.SAME_OUTPUTS:
        yield Check("parity", "baseline", PASS)
    elif plan.parity is Parity.NO_OLD_VALUES and gap:
        yield Check("parity", "baseline", MISSING, note=gap.fix)
    elif plan.parity is Parity.NO_OLD_VALUES:
        note = (
            "parity needs the real old model, and a baseline does not hold its weights. Pass the old model as "
            'reference=, name a revision with --nnperf-against, or record the baseline with twin="exact".'
        )
        yield Check("parity", "baseline", MISSING, note=note)
    elif evidence.errors:
        yield parity.check(situation.settings.parity, evidence.errors.outputs)


def _without_unfounded_passes(situation: Situation, plan: Plan, checks: tuple[Check, ...]) -> tuple[Check, ...]:
    """If the old side lacks something, only a paired failure stands. The other paired checks saw part of the change."""
    if not (gap := situation.old.not_reproduced) or not situation.timed:
        return checks
    paired = [name for name in ("latency", "peak_rss_bytes") if situation.wants(name)][:1]
    kept = []
    for check in checks:
        is_paired = check.metric == "parity" or (check.metric in METRICS and METRICS[check.metric].rule is Rule.PAIRED)
        if not is_paired or check.kind == "budget" or check.verdict in (FAIL, MISSING):
            kept.append(check)
        elif check.metric in (*paired, "parity"):
            current = check.current if isinstance(check.current, float | int) else None
            kept.append(Check.not_compared(check.metric, gap.reason, gap.fix, current))
    if plan.latency is Latency.NOT_WANTED and paired and all(check.metric not in paired for check in kept):
        kept.append(Check.not_compared(paired[0], gap.reason, gap.fix))
    return tuple(kept)


def _recorded_finite(situation: Situation, evidence: Evidence) -> Mapping[str, bool] | None:
    if situation.baseline and situation.baseline.finite is not None:
        return situation.baseline.finite
    return {each.name: each.finite for each in evidence.starts[0].old.outputs} if evidence.starts else None


def _missing_checks(situation: Situation, new: Result) -> list[Check]:
    if not (note := situation.reference.file.missing):
        return []
    current: dict[str, float | None] = {each.name: each.of(new) for each in COUNTS if each.of(new) is not None}
    current |= {} if situation.untimeable else {"latency": new.timing.median_s if new.timing else None}
    return [Check(name, "baseline", MISSING, None, value, note=note) for name, value in current.items()]
