"""What an update writes. Nothing here runs or reads anything."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.checks import FAIL, MISSING, Comparison
from ..core.key_names import named_like, without_private_numbers
from ..core.metrics import COUNTS
from ..core.units import format_change, plural, some_of
from ..references.baseline import document
from ..references.baseline.document import Baseline, CountingSettings, RelativeLatency, StoredTime
from ..references.baseline.migration import SCHEMA_VERSION
from ..references.baseline.storage import Update
from ..references.from_baseline import BaselineSlot
from ..references.recorded_model import inputs_digest
from ..subjects.base import Side
from .checks import service
from .run import Finding
from .validation import NOT_RUN, TwinValidation

_HOW_IT_RUNS = ("committed", "twin", "external_data", "project")


def draft(finding: Finding, slot: BaselineSlot, new: Side) -> Baseline:
    """The baseline of the subject as it is now, without a twin."""
    situation, settings, identity = finding.situation, finding.situation.settings, new.subject.identify(new.case)
    outputs = finding.evidence.outputs
    return Baseline(
        test=slot.test,
        name=slot.name,
        counts=situation.counts,
        settings=CountingSettings(settings.conv_transpose, settings.outputs),
        revisions=new.subject.revisions(),
        part=new.part,
        graph_sha256=identity.graph_sha256,
        runtime=situation.runtime,
        weights_sha256=identity.weights_sha256,
        times={} if finding.evidence.cannot_run else {situation.machine: _stored_time(finding)},
        project=slot.project,
        committed=settings.committed(),
        inputs_digest=inputs_digest(identity),
        external_data=identity.external_data,
        twin=settings.twin,
        finite=None if outputs is None else {each.name: each.finite for each in outputs},
    )


def _stored_time(finding: Finding) -> StoredTime:
    result, undisturbed_s = finding.evidence.new, finding.evidence.undisturbed_s
    assert result.timing and undisturbed_s is not None

    def rounded(seconds: float) -> float:
        return float(f"{max(seconds, document.SHORTEST_STORED_S):.3g}")

    return StoredTime(
        runtime=result.timing.runtime,
        median_s=rounded(result.timing.median_s),
        undisturbed_s=rounded(undisturbed_s),
        kernels=result.profile.kernels if result.profile else {},
        op_times_us=tuple(None if op.time_s is None else round(op.time_s * 1e6) for op in result.ops),
    )


def _is_same_model(old: Baseline, new: Baseline) -> bool:
    """Whether the old times still describe the model. A source line that moved changes nothing."""

    def described(baseline: Baseline) -> object:
        entries = [document.op_entry(replace(op, source=None)) for op in baseline.counts.ops]
        counted = None if old.unrepeatable else (entries, [metric.of(baseline.counts) for metric in COUNTS])
        inputs = set(named_like(baseline.counts.inputs, new.counts.inputs))
        return baseline.graph_sha256, inputs, baseline.settings, baseline.revisions, counted

    return described(old) == described(new)


def _needs_a_new_old_side(finding: Finding) -> bool:
    """Whether a call failed against its old code, or was not timed against it. Otherwise small slowdowns add up."""
    old, comparison = finding.situation.old, finding.comparison
    is_timed = old.is_same_model or any(check.is_latency and check.ratio for check in comparison.checks)
    has_failed = any(check.kind == "baseline" and check.metric != "drift" for check in comparison.failures)
    return bool(old.not_reproduced) or has_failed or not is_timed


def _reasons_to_replace(finding: Finding, new: Baseline) -> list[str]:
    """Why the baseline on disk no longer describes the model. Empty if it does."""
    file, old_side, comparison = finding.situation.reference.file, finding.situation.old, finding.comparison
    if not file.baseline:
        return ["repaired" if file.is_damaged else f"new, as {file.ambiguity}" if file.ambiguity else "new"]
    old, outdated, reasons = file.baseline, old_side.differences.outdated, []
    if file.moved_from or (old.test, old.name) != (new.test, new.name):
        reasons.append(f"moved from {file.moved_from or old.test}")
    if file.dropped:
        reasons.append(f"no longer {some_of(file.dropped)}")
    if old.is_migrated:
        reasons.append(f"now in format {SCHEMA_VERSION}")
    if not _is_same_model(old, new):
        changes = len(comparison.op_diff)
        what = "the graph" if old.revisions == new.revisions else "the graph or the counting rules"
        reasons.append(f"{plural(changes, 'op') if changes else what} changed")
    elif any(check.metric != "drift" and check.moved for check in comparison.checks):
        is_edited = old.code and not old_side.is_same_model
        same = "code" if old.code else "graph"
        reasons.append("the code changed" if is_edited else f"the same {same} runs differently")
    elif (old.twin == "exact" or not old.twin_sha256) and old.weights_sha256 != new.weights_sha256:
        reasons.append("new weights")  # With no twin, other machines pass only the very model that was recorded.
    elif old.code and not outdated and _needs_a_new_old_side(finding):
        reasons.append("the code changed")
    if outdated:
        reasons.append(some_of(outdated))
    if bool(old.times) != bool(new.times):
        reasons.append("it now runs" if new.times else "it no longer runs here")
    if not reasons and any(x.metric == "drift" and (x.verdict == FAIL or x.unmeasured) for x in comparison.checks):
        reasons.append(f"time stored for {new.runtime} on this machine")
    if file.is_damaged:
        reasons.append("repaired")
    if not old.is_migrated and any(getattr(old, name) != getattr(new, name) for name in _HOW_IT_RUNS):
        reasons.append("the settings or the model's storage changed")
    return reasons


def needs_validation(finding: Finding, new: Baseline) -> bool:
    """Whether the baseline may have to be written. An old side that could not be had is tried again each time."""
    old = finding.situation.baseline
    has_old_side = old and (old.code.files if old.code else old.twin_sha256 and old.twin_proven)
    return not has_old_side or bool(_reasons_to_replace(finding, new))


def what_moved(comparison: Comparison) -> list[str]:
    """What an update accepts: any change in a count or in paired latency, and others beyond their tolerance."""
    count_names, remarks = {metric.name for metric in COUNTS}, []
    for check in (each for each in comparison.checks if each.kind == "baseline"):
        is_recounted = check.metric in count_names and check.verdict != MISSING and check.ratio != 1
        is_recounted &= not check.unmeasured
        if check.moved or is_recounted or (check.is_speed and check.interval):
            remarks.append(f"{check.metric} {format_change(check.ratio, check.interval) if check.ratio else 'changed'}")
    speeds = (each for each in comparison.checks if each.is_speed and each.metric in ("latency", "throughput"))
    latency = next(speeds, None)
    if comparison.reference and not (latency and (latency.is_unchanged or latency.interval or latency.moved)):
        ratio = latency and latency.ratio and f"{latency.metric} {format_change(latency.ratio)}, from one round"
        remarks.append(ratio or "latency not compared")
    return remarks


def _changes_of_the_old_side(old: Baseline, validation: TwinValidation) -> list[str]:
    if validation.code and validation.code.files and not (old.code and old.code.files):
        return ["a worker can now run it"]
    if bool(validation.content) == bool(old.twin_sha256):
        return []
    return ["there is now a twin" if validation.content else "the twin is now refused"]


def _caveats(validation: TwinValidation) -> list[str]:
    caveats = []
    if validation is NOT_RUN:
        caveats.append("counts alone")
    elif validation.refusal and validation.code:
        caveats.append(f"once its code changes, it cannot be timed: {validation.refusal}")
    elif validation.refusal:
        caveats.append(
            f"no validated twin: {validation.refusal}. In its place, drift from stored times will be checked; "
            'twin="exact" or reference= gives a paired verdict'
        )
    elif not validation.is_complete:
        caveats.append(
            "the twin is kept, but the rounds were too few or noisy to show its speed, so the next update tries again"
        )
    if validation.unrepeatable:
        caveats.append(f"not gated, as the count does not repeat: {', '.join(validation.unrepeatable)}")
    return caveats


def _relative_latency(finding: Finding, old: Baseline) -> RelativeLatency | None:
    """The old baseline's figure, with the change that this update accepts."""
    before = old.relative_latency or RelativeLatency()
    check = next((each for each in finding.comparison.checks if each.is_latency), None)
    if check and check.is_unchanged:
        return old.relative_latency
    if check and check.ratio and (check.interval or check.moved):
        return replace(before, ratio=float(f"{before.ratio * check.ratio:.5g}"))
    return RelativeLatency(series=before.series + 1)


class _Revised(NamedTuple):
    baseline: Baseline
    twin: bytes | None
    remarks: list[str]
    """The remarks for the update's summary. Empty if the baseline on disk still holds."""


def _revised(finding: Finding, new: Baseline, validation: TwinValidation) -> _Revised:
    situation, old, comparison = finding.situation, finding.situation.baseline, finding.comparison
    reasons = _reasons_to_replace(finding, new)
    if old:
        new = replace(new, relative_latency=_relative_latency(finding, old) if reasons else old.relative_latency)
        reasons = reasons or _changes_of_the_old_side(old, validation)
    changed_speed = any(check.metric == "latency" and check.moved for check in comparison.checks)
    changed_speed |= bool(old and old.code and situation.old.differences.outdated)
    if old and new.times and _is_same_model(old, new) and not changed_speed:  # Other machines' times still hold.
        new = replace(new, times=old.times | new.times if reasons else old.times)
    new = replace(
        new,
        counts=replace(new.counts, inputs=without_private_numbers(new.counts.inputs, validation.public_words)),
        twin_sha256=hashlib.sha256(validation.content).hexdigest() if validation.content else None,
        no_twin_reason=validation.refusal,
        twin_proven=validation.is_complete,
        twin_factors=dict(validation.factors),
        unrepeatable=validation.unrepeatable,
        code=validation.code,
        environment=validation.environment,
    )
    moved = what_moved(service.as_reported(comparison, situation.settings.tolerance))
    return _Revised(new, validation.content, [*moved, *reasons, *_caveats(validation)] if reasons else [])


def summary(remarks: Mapping[str, Sequence[str]]) -> str:
    """One line from the remarks on each part. What holds for all parts is said once."""
    common = [remark for remark in next(iter(remarks.values())) if all(remark in own for own in remarks.values())]
    rest = {part: ", ".join(remark for remark in own if remark not in common) for part, own in remarks.items()}
    return "; ".join(filter(None, [", ".join(common), *(f"{part}: {rest[part]}" for part in rest if rest[part])]))


def plan_update(
    findings: Sequence[Finding], drafts: Sequence[Baseline], validations: Sequence[TwinValidation], main: int
) -> Update | None:
    """The files to write, or None if those on disk still hold. `validations` is empty unless they were needed.

    Each argument has an item for each part, and the part at `main` heads the file.
    """
    parts = list(map(_revised, findings, drafts, validations))
    if not any(part.remarks for part in parts):
        return None
    others = [part.baseline for part in parts]
    head = others.pop(main)
    moved_from = next(filter(None, (finding.situation.reference.file.moved_from for finding in findings)), None)
    twin = next((part.twin for part in parts if part.twin), None)
    line = summary({part.baseline.part: part.remarks for part in parts})
    return Update(document.dump(replace(head, parts=tuple(others))), twin, line, moved_from)
