"""Recording a baseline: deciding whether it needs writing, and proving its twin."""

from __future__ import annotations

import hashlib
from dataclasses import replace

from ..core.checks import FAIL, IMPROVED, MISSING, Judgement
from ..core.errors import NnperfError
from ..core.metrics import COUNTS
from ..core.results import Measurement
from ..core.units import format_change, format_shape, plural
from ..measure.machine import machine_key
from ..measure.paired import Replay
from ..references import twin
from ..references.baseline import document
from ..references.baseline.document import Baseline, StoredTime
from ..references.baseline.store import Update
from ..subjects.onnx.counting.count import revisions
from ..subjects.onnx.runtime.observe import count_model
from . import statistics
from .recorded import Recorded, counting_settings, twin_limit
from .trial import Trial


def _proven_twin(trial: Trial) -> bytes:
    """A twin must do the same work as its model, give finite outputs of the same shapes, and take the same time."""
    subject = trial.subject
    content = twin.make(subject.model)
    try:
        model = twin.load(content, twin_limit(subject))
        stage = trial.stage_other(model, subject.feeds)
        with trial.stage.open() as real, stage.open() as drawn:
            outputs = list(zip(real.outputs(), drawn.outputs(), strict=True))
        for (shape, finite), (twin_shape, twin_finite) in outputs:
            if shape != twin_shape:
                sizes = f"{format_shape(twin_shape)}, not {format_shape(shape)}"
                raise twin.NoTwinError(f"the model's output shape depends on its weights (the twin gave {sizes})")
            if finite and not twin_finite:
                raise twin.NoTwinError("with drawn weights, its outputs are not finite")
        if subject.counts.depends_on_values:
            counts = count_model(model, subject.feeds, subject.settings, subject.root)
            if [(op.calls, op.macs) for op in counts.ops] != [(op.calls, op.macs) for op in subject.counts.ops]:
                raise twin.NoTwinError("the work that the model does depends on its weights")
        with Replay(trial.stage, stage, trial.settings.max_time) as replay:
            same, found = statistics.same_speed(replay, trial.progress)
    except twin.NoTwinError:
        raise
    except (NnperfError, ValueError):
        raise twin.NoTwinError("the model does not run with drawn weights") from None
    if not same:
        raise twin.NoTwinError(f"with drawn weights, the model's time changes by {format_change(found.ratio)}")
    return content


def _stored_time(trial: Trial, result: Measurement) -> StoredTime:
    assert result.timing

    def rounded(value: float) -> float:
        return float(f"{max(value, 1e-9):.3g}")

    return StoredTime(
        runtime=result.timing.runtime,
        median_s=rounded(result.timing.median_s),
        undisturbed_s=rounded(trial.samples().undisturbed_s),
        kernels=result.profile.kernels if result.profile else {},
        op_times_us=tuple(None if op.time_s is None else round(op.time_s * 1e6) for op in result.ops),
    )


def _unrepeatable(trial: Trial) -> tuple[str, ...]:
    subject = trial.subject
    if not subject.counts.depends_on_values:
        return ()
    again = count_model(subject.model, subject.feeds, subject.settings, subject.root)
    return tuple(each.name for each in COUNTS if getattr(again, each.name) != getattr(subject.counts, each.name))


def _same_model(old: Baseline, new: Baseline) -> bool:
    """Whether the old twin and times still describe the model. A source line that moved changes nothing."""

    def described(baseline: Baseline) -> object:
        entries = [document.op_entry(replace(op, source=None)) for op in baseline.counts.ops]
        totals = [getattr(baseline.counts, metric.name) for metric in COUNTS]
        counted = None if old.unrepeatable else (entries, totals)
        owner = baseline.project, baseline.test, baseline.name
        return owner, baseline.graph_sha256, set(baseline.counts.inputs), baseline.settings, baseline.revisions, counted

    return described(old) == described(new)


def _what_moved(judgement: Judgement) -> list[str]:
    return [
        f"{check.metric} {format_change(check.ratio) if check.ratio else 'changed'}"
        for check in judgement.checks
        if check.kind == "baseline"
        and check.verdict != MISSING
        and (check.verdict in (FAIL, IMPROVED) or (isinstance(check.current, int) and check.ratio != 1))
    ]


def plan_update(
    trial: Trial, recorded: Recorded, judgement: Judgement, test: str, name: str | None, project: str | None
) -> Update | None:
    """The files to write, or None if those on disk still hold."""
    subject, old = trial.subject, recorded.baseline
    key, time = machine_key(trial.device, trial.settings), _stored_time(trial, judgement.result)
    digest = twin.graph_digest(subject.model)
    new = Baseline(
        test, name, subject.counts, counting_settings(subject), revisions(subject.model), digest, time.runtime
    )
    new = replace(new, project=project)
    moved = {
        check.metric
        for check in judgement.checks
        if check.kind == "baseline" and check.verdict in (FAIL, IMPROVED, MISSING)
    }
    reasons, same_model = _what_moved(judgement), old is not None and _same_model(old, new)
    if old and same_model and not recorded.problem and "latency" not in moved:
        weights = old.weights_sha256 and twin.weights_digest(subject.model)
        was = old.times[key].runtime if key in old.times else None
        if weights != old.weights_sha256:  # With no twin, other machines pass only the very model that was recorded.
            reasons.append("new weights")
        elif was == time.runtime and not moved:
            return None
        upgraded = was not in (None, time.runtime)
        reasons.append(f"onnxruntime {was} to {time.runtime}" if upgraded else "time stored for this machine")
        kept = replace(old, runtime=time.runtime, weights_sha256=weights, times=old.times | {key: time})
        return Update(document.dump(kept), recorded.twin_content, ", ".join(reasons))
    # Other machines' times still describe the model, unless it was seen to change speed.
    unjudged = any(check.verdict == MISSING for check in judgement.checks)
    times = old.times if old and same_model and unjudged else {}
    new = replace(new, unrepeatable=_unrepeatable(trial), times=times | {key: time})
    if judgement.op_diff:
        reasons.append(f"{plural(len(judgement.op_diff), 'op')} changed")
    if recorded.problem:
        reasons.append("new" if recorded.problem.startswith("There is no") else "repaired")
    reasons = reasons or ["the graph, the settings or the test's name changed"]
    try:
        content = _proven_twin(trial)
        new = replace(new, twin_sha256=hashlib.sha256(content).hexdigest())
    except twin.NoTwinError as error:
        content = None
        new = replace(new, no_twin_reason=str(error), weights_sha256=twin.weights_digest(subject.model))
        reasons.append(
            f"no proven twin: {error}. In its place, drift from stored times will be checked; "
            "reference= gives a paired verdict"
        )
    if new.unrepeatable:
        reasons.append(f"not gated, as the count does not repeat: {', '.join(new.unrepeatable)}")
    return Update(document.dump(new), content, ", ".join(reasons))
