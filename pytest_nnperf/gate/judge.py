"""From a plan and what was measured to checks, notes and the ops to blame. Nothing here runs or reads anything."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.checks import FAIL, MISSING, PASS, Check, Comparison, OpChange
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.results import Result
from ..core.units import format_bytes, format_seconds, plural, some_of
from .checks import budgets, counts, drift, finite, latency, parity, process, service
from .checks.allowances import allow
from .diff.changes import op_diff
from .evidence import Evidence
from .plan import Drift, Latency, Parity, Plan, Situation

_FAR_ABOVE, _RUNTIMES_OWN_BYTES = 1.5, 32 << 20
"""Measured memory is far above the counted figure if it is this many times that, beyond what any session takes."""
_NO_SMALLER = 0.9
_NARROWER = 0.8
"""Weights have a narrower type if their bytes per parameter have fallen below this share."""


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
        changed_settings=(*_changed_settings(situation),),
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
    yield from process.checks(plan.paired, situation.old.factors, evidence)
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


def notes(
    situation: Situation, plan: Plan, evidence: Evidence, checks: Sequence[Check], changes: Sequence[OpChange]
) -> tuple[str, ...]:
    """What a reader should know beside the checks."""
    return (
        *service.notes(evidence.new, evidence.old, evidence.replay, checks),
        *_unchecked(situation, plan, evidence),
        *(
            f"A setting changed: {name} was {was!r}, and is now {now!r}. Each side has its own."
            for name, (was, now) in _changed_settings(situation).items()
        ),
        *_of_the_baseline(situation, plan, evidence),
        *_of_the_device(evidence, checks),
        *_not_reproduced(situation, checks),
        *_of_memory(situation, evidence.new, checks),
        *_idle_notes(changes),
    )


def _unchecked(situation: Situation, plan: Plan, evidence: Evidence) -> Iterator[str]:
    for budget in () if situation.timed or situation.untimeable else situation.budgets:
        if budget.metric.rule is not Rule.EXACT:
            yield f"The {budget.marker.replace('_', ' ')} was not checked: it needs --nnperf."
    if situation.settings.parity and plan.parity is Parity.NOT_WANTED:
        needs = "an old side with the same inputs" if situation.timed else "--nnperf"
        yield f"parity was not checked: it needs {needs}."
    if evidence.replay and evidence.replay.shares_a_process:
        yield "Both sides ran in this process, so the rounds are not independent. In a test, each has new processes."
    if situation.untimeable:
        yield f"Only counts were taken, as {situation.untimeable.reason}."
    elif evidence.cannot_run:
        yield f"Only counts were taken, as the model does not run here: {evidence.cannot_run}"


def _not_reproduced(situation: Situation, checks: Sequence[Check]) -> Iterator[str]:
    """What the old side lacks, if a check has failed in spite of that, or perhaps because of it."""
    gap = situation.old.not_reproduced
    if gap and any(check.verdict in (FAIL, MISSING) for check in checks) and not any(x.unmeasured for x in checks):
        yield f"The old side could not be reproduced in full: {gap.reason}. {gap.fix}"


def _of_the_device(evidence: Evidence, checks: Sequence[Check]) -> Iterator[str]:
    """Whether a slowdown on an accelerator lies in its kernels, or in the host that feeds it."""
    old, new = evidence.old and evidence.old.timing, evidence.new.timing
    if old and new and old.device_s and new.device_s and any(x.is_latency and x.verdict == FAIL for x in checks):
        was, now = (max(1 - (each.device_s or 0) / each.undisturbed_s, 0) for each in (old, new))
        yield (
            f"The device is busy for {format_seconds(new.device_s)} of a call, and was for "
            f"{format_seconds(old.device_s)}. It is idle {now:.0%} of the time, and was {was:.0%}."
        )


def _of_memory(situation: Situation, new: Result, checks: Sequence[Check]) -> Iterator[str]:
    if new.state_bytes and any(check.metric == "memory" and check.verdict == FAIL for check in checks):
        parts = {"weights": new.weight_bytes, "state": new.state_bytes, "kept gradients": new.kept_gradient_bytes}
        sizes = ", ".join(f"{format_bytes(size)} of {name}" for name, size in parts.items() if size)
        yield f"The memory is {sizes} and {format_bytes(new.peak_activation_bytes)} of peak activations."
    measured = new.peak_rss_bytes
    if measured is None:
        return
    rss = [check for check in checks if check.metric == "peak_rss_bytes"]
    if situation.budget("memory") and measured > _FAR_ABOVE * new.memory_bytes + _RUNTIMES_OWN_BYTES:
        yield (
            f"memory_budget limits the counted memory, {format_bytes(new.memory_bytes)}, but the process took "
            f"{format_bytes(measured)}. To size a container, use rss_budget."
        )
    old = situation.reference.counts or new
    is_narrower = new.weight_bytes * old.params < _NARROWER * old.weight_bytes * new.params
    should_show = old.weight_bytes - new.weight_bytes > max(METRICS["peak_rss_bytes"].floor, measured / 4)
    is_no_smaller = any(check.kind == "baseline" and (check.ratio or 0) > _NO_SMALLER for check in rss)
    if is_narrower and should_show and is_no_smaller:
        yield "The weights are smaller, but the process takes no less memory: the runtime may be widening them."


def _of_the_baseline(situation: Situation, plan: Plan, evidence: Evidence) -> Iterator[str]:
    reference, new, old = situation.reference, evidence.new, evidence.old
    yield from (*reference.notes, *reference.old.notes)
    if not situation.baseline:
        return
    if plan.latency is Latency.NOT_COMPARABLE:
        yield f"Latency was not compared, because the {plan.exact_checks[0].metric} differ."
    if reference.old.differences.has_own_packages and old and old.profile and new.profile:
        yield from _kernel_changes(old.profile.kernels, new.profile.kernels)
    elif plan.stored and plan.stored.runtime != situation.runtime and new.profile:
        yield from _kernel_changes(plan.stored.kernels, new.profile.kernels)
    if plan.latency is Latency.BY_STORED_TIME and plan.drift is Drift.COMPARED and (gap := reference.old.gap):
        instead = "From this machine's stored time, drift is checked in its place."
        yield f"Nothing was replayed, as {gap.reason}. {instead} {gap.fix}"


def _changed_settings(situation: Situation) -> dict[str, tuple[object, object]]:
    """The old and the new value of each setting in which the two sides differ."""
    before, after = situation.old_settings.execution_settings(), situation.settings.execution_settings()
    for side in (before, after):  # A config has dozens of entries.
        side |= {f"{key} in genai_config.json": value for key, value in side.pop("genai_config").items()}
    return {name: (before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)}


def _kernel_changes(old: dict[str, int], new: dict[str, int]) -> list[str]:
    """Notes on the kernels that went and came. A lost fusion shows here."""
    change = {kind: new.get(kind, 0) - old.get(kind, 0) for kind in sorted(old | new)}
    groups = {
        "went": [f"{-count} {kind}" for kind, count in change.items() if count < 0],
        "came": [f"{count} {kind}" for kind, count in change.items() if count > 0],
    }
    notes = [f"Kernels that {verb}: {', '.join(kinds)}." for verb, kinds in groups.items() if kinds]
    return notes or ["Both sides ran the same kernels."] * bool(old)


def _idle_notes(changes: Sequence[OpChange]) -> list[str]:
    idle = [each.name for each in changes if each.op.parent is not None and not (each.op.calls or each.delta("calls"))]
    note = f"{plural(len(idle), 'op')} changed in a branch that did not run on these inputs: {some_of(idle)}"
    return [note] if idle else []
