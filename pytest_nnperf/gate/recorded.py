"""Judging a model against its baseline."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from ..core.checks import FAIL, INCONCLUSIVE, MISSING, PASS, Check, Judgement
from ..core.errors import NnperfError
from ..core.metrics import COUNTS
from ..core.results import Measurement
from ..core.units import format_bytes
from ..measure.machine import machine_key
from ..references import twin
from ..references.baseline import store
from ..references.baseline.document import Baseline, StoredTime
from ..subjects.onnx.counting.count import count, revisions
from ..subjects.onnx.model.graph import Model
from ..subjects.onnx.runtime.observe import count_model
from ..subjects.onnx.runtime.stage import LoadError, RunError, Stage
from . import counts
from .counts import Budgets
from .judge import budget_checks, conclude, explain
from .trial import Subject, Trial

MIN_TWIN_LIMIT_BYTES = 4 << 30
TWIN_LIMIT_FACTOR = 8


@dataclass(frozen=True)
class Recorded:
    """What was found on disk. `problem` says why all of it, or its twin, cannot be used."""

    baseline: Baseline | None = None
    twin_content: bytes | None = None
    twin: Model | None = None
    problem: str = ""


def twin_limit(subject: Subject) -> int:
    """The most that a twin may make us allocate: far more than the model in hand needs."""
    stored = sum(each.nbytes for each in subject.model.stored.values())
    return max(MIN_TWIN_LIMIT_BYTES, TWIN_LIMIT_FACTOR * (stored + subject.counts.memory_bytes))


def _same_inputs(baseline: Baseline, subject: Subject) -> bool:
    return set(baseline.counts.inputs) == set(subject.counts.inputs)


def find(subject: Subject, path: Path, folder: Path, shown: str) -> Recorded:
    try:
        baseline = store.read(path, folder)
    except ValueError as error:
        return Recorded(problem=f"The baseline {shown} cannot be used: {error}.")
    if baseline is None:
        return Recorded(problem=f"There is no baseline at {shown}.")
    if baseline.twin_sha256 is None:
        return Recorded(baseline)
    try:
        content = store.read_twin(path, folder, baseline.twin_sha256)
        model = twin.load(content, twin_limit(subject))
        if [node.op_type for node in model.nodes] != [op.op_type for op in baseline.counts.ops]:
            raise ValueError("it does not match the baseline's ops")
        if _same_inputs(baseline, subject):
            _check_size(model, subject)
    except (ValueError, NnperfError) as error:
        name = store.twin_path(path, baseline.twin_sha256).name
        return Recorded(baseline, problem=f"The baseline's twin {name} cannot be used: {str(error).rstrip('.')}.")
    return Recorded(baseline, content, model)


def _check_size(model: Model, subject: Subject) -> None:
    """A few bytes of graph can ask for any amount of memory."""
    if {model.names[tensor] for tensor in model.required_inputs} - set(subject.feeds.types):
        raise ValueError("it does not match the baseline's inputs")
    found = count(model, subject.feeds, "input", subject.root)
    largest = max((prod(shape) for op in found.ops for shape in op.output_shapes if shape), default=0)
    if max(found.memory_bytes, largest) > twin_limit(subject):
        raise ValueError(f"it would need more memory than the limit of {format_bytes(twin_limit(subject))}")


def counting_settings(subject: Subject) -> dict[str, object]:
    return {"conv_transpose": subject.settings.conv_transpose, "outputs": list(subject.settings.outputs)}


def _old_counts(
    recorded: Recorded, subject: Subject, same_graph: bool
) -> tuple[Measurement, dict[str, str], list[str]]:
    """The baseline's counts by today's formulas, the metrics that cannot be gated, and notes."""
    baseline = recorded.baseline
    assert baseline
    old = baseline.counts
    ungated = dict.fromkeys(
        baseline.unrepeatable, "This count did not repeat when it was recorded, so it is not gated."
    )
    today = revisions(subject.model) | (revisions(recorded.twin) if recorded.twin else {})
    same_rules = all(today.get(kind, revision) == revision for kind, revision in baseline.revisions.items())
    if same_rules and baseline.settings["conv_transpose"] == subject.settings.conv_transpose:
        return old, ungated, []
    if same_graph and _same_inputs(baseline, subject) and len(old.ops) == len(subject.counts.ops):
        fresh = subject.counts
    elif recorded.twin and _same_inputs(baseline, subject):
        fresh = count_model(recorded.twin, subject.feeds, subject.settings, subject.root)
    else:
        reason = "The counting rules have changed, and the baseline cannot be counted again. Update it."
        return old, {metric.name: reason for metric in COUNTS}, []
    ops = tuple(
        replace(op, name=was.name, scope=was.scope, source=was.source, stack=())
        for op, was in zip(fresh.ops, old.ops, strict=True)
    )
    note = "The counting rules have changed, so the baseline was counted again by today's."
    return replace(fresh, model=old.model, ops=ops, notes=()), ungated, [note]


def judge_baseline(subject: Subject, recorded: Recorded, budgets: Budgets, trial: Trial) -> Judgement:
    settings, baseline = subject.settings, recorded.baseline
    if baseline is None:
        checks = budget_checks(subject, budgets, trial)
        result = trial.results()[0]
        current = {metric.name: getattr(result, metric.name) for metric in COUNTS}
        current["latency"] = result.timing and result.timing.median_s
        missing = [
            Check(name, "baseline", MISSING, None, value, note=recorded.problem) for name, value in current.items()
        ]
        return Judgement(result, checks=(*missing, *checks))
    same_graph = baseline.graph_sha256 == twin.graph_digest(subject.model)
    old, ungated, notes = _old_counts(recorded, subject, same_graph)
    checks = counts.against_baseline(old, subject.counts, settings, ungated)
    timer, stage = _TimeChecks(trial, recorded, baseline, same_graph), None
    if _same_inputs(baseline, subject):
        stage = timer.run()
    else:
        notes.append("Latency was not compared, because the inputs differ.")
    checks += timer.checks + budget_checks(subject, budgets, trial)
    drift = next((check for check in checks if check.metric == "drift" and check.verdict != PASS), None)
    if timer.stored and (stage is None or (drift and not settings.baseline_python)):
        old, new = _with_stored_times(old, timer.stored), trial.results()[0]
    else:
        old, new = explain(trial, stage, old, checks, always=not same_graph or bool(settings.baseline_python))
    if timer.stored and timer.stored.runtime != trial.samples().runtime and new.profile:
        notes += kernel_changes(timer.stored.kernels, new.profile.kernels)
    elif settings.baseline_python and old.profile and new.profile:
        notes += kernel_changes(old.profile.kernels, new.profile.kernels)
    return conclude(old, new, checks, settings, notes + timer.notes)


def _with_stored_times(old: Measurement, stored: StoredTime) -> Measurement:
    if len(stored.op_times_us) != len(old.ops):
        return old
    times = (None if time is None else time / 1e6 for time in stored.op_times_us)
    return replace(old, ops=tuple(replace(op, time_s=time) for op, time in zip(old.ops, times, strict=True)))


def kernel_changes(old: dict[str, int], new: dict[str, int]) -> list[str]:
    """A lost fusion shows here: its kernel goes, and its parts come."""
    change = {kind: new.get(kind, 0) - old.get(kind, 0) for kind in sorted(old | new)}
    groups = {
        "went": [f"{-count} {kind}" for kind, count in change.items() if count < 0],
        "came": [f"{count} {kind}" for kind, count in change.items() if count > 0],
    }
    notes = [f"Kernels that {verb}: {', '.join(kinds)}." for verb, kinds in groups.items() if kinds]
    return notes or ["Both runtimes ran the same kernels."]


class _TimeChecks:
    """The `latency` and `drift` checks, or what stands in for them."""

    def __init__(self, trial: Trial, recorded: Recorded, baseline: Baseline, same_graph: bool) -> None:
        self.trial, self.settings, self.recorded, self.baseline = trial, trial.settings, recorded, baseline
        self.same_graph = same_graph
        self.stored: StoredTime | None = None
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.no_twin = baseline.no_twin_reason or "it was recorded without one"

    def _is_the_recorded_model(self) -> bool:
        digest = self.baseline.weights_sha256
        return self.same_graph and digest is not None and digest == twin.weights_digest(self.trial.subject.model)

    def run(self) -> Stage | None:
        """Returns the old side, if it could be run."""
        self.stored = self.baseline.times.get(machine_key(self.trial.device, self.settings))
        if self.recorded.problem:
            self.checks.append(Check("latency", "baseline", MISSING, note=self.recorded.problem))
            return None
        stage = self._replay()
        paired = self.checks[0] if self.checks else None
        runtime, tolerance = self.trial.samples().runtime, self.settings.tolerance["latency"]
        was = self.stored.runtime if self.stored else self.baseline.runtime
        stands_in = paired is None and tolerance is not None
        if self.stored and (stands_in or was != runtime):
            self._drift(self.stored, runtime, paired, stands_in)
        elif (
            was != runtime
            and self.settings.tolerance["drift"] is not None
            and not (paired and self.settings.baseline_python)
        ):
            note = (
                f"Recorded on onnxruntime {was} and now on {runtime}, with no time stored for this machine, so the "
                "upgrade was not checked. Use --nnperf-baseline-python, or record on this machine before upgrading."
            )
            self.checks.append(Check("drift", "baseline", INCONCLUSIVE, note=note))
        if stands_in and not self.stored:
            self._without_any_time()
        return stage

    def _replay(self) -> Stage | None:
        trial, python, tolerance = self.trial, self.settings.baseline_python, self.settings.tolerance["latency"]
        model = self.recorded.twin or (trial.subject.model if python and self._is_the_recorded_model() else None)
        if model is None or tolerance is None:
            return None
        stage = trial.stage_other(model, trial.subject.feeds, python)
        try:
            self.checks.append(trial.latency_check(stage, tolerance))
        except (LoadError, RunError) as error:
            trial.samples()  # If the fault is the current model's, this raises it.
            if python:
                raise
            self.no_twin = f"it does not run here ({str(error).splitlines()[0].rstrip('.')})"
            return None
        return stage

    def _drift(self, stored: StoredTime, runtime: str, paired: Check | None, stands_in: bool) -> None:
        tolerance = self.settings.tolerance["drift"]
        if stands_in:
            instead = "nothing is checked in its place" if tolerance is None else "drift is checked in its place"
            self.notes.append(
                f"Latency was not replayed, as there is no proven twin: {self.no_twin}. From this machine's stored "
                f"time, {instead}. For a paired verdict, pass the old model as reference=."
            )
        if tolerance is None:
            return
        # The replay has measured the edit to the model. What is left over is the runtime's doing.
        edit = paired.ratio if paired and paired.ratio and not self.settings.baseline_python else 1.0
        current = self.trial.samples().undisturbed_s / edit
        for _ in range(2):
            if counts.within(current, stored.undisturbed_s, tolerance) == FAIL:
                current = min(current, self.trial.measure_again().undisturbed_s / edit)
        verdict = counts.within(current, stored.undisturbed_s, tolerance)
        note = f"Recorded on onnxruntime {stored.runtime}, now on {runtime}." * (stored.runtime != runtime)
        ratio = current / stored.undisturbed_s
        self.checks.append(
            Check("drift", "baseline", verdict, stored.undisturbed_s, current, ratio, tolerance, note=note)
        )

    def _without_any_time(self) -> None:
        lacking = f"There is no proven twin ({self.no_twin}), and no time is stored for this machine."
        if self._is_the_recorded_model():
            verdict, note = (
                PASS,
                f"{lacking} The model is byte for byte the recorded one. To time an edit, use reference=.",
            )
        else:
            advice = 'Record on this machine, pass the old model as reference=, or set tolerance={"latency": "off"}.'
            verdict, note = MISSING, f"{lacking} {advice}"
        self.checks.append(
            Check("latency", "baseline", verdict, None, self.trial.samples().timing().median_s, note=note)
        )
