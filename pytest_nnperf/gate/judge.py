"""From a plan and what was measured to checks, notes and the ops to blame. Nothing here runs or reads anything."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.checks import INCONCLUSIVE, MISSING, PASS, Check, Comparison, OpChange
from ..core.metrics import COUNTS
from ..core.results import Result
from ..core.units import format_seconds, plural, some_of
from ..measure.paired import Replay
from ..references.baseline.document import StoredTime
from ..references.kinds import Damaged, NoTwin, Recorded, Unrecorded
from . import counts, statistics
from .diff.changes import op_diff
from .plan import Drift, Latency, Plan, Situation

_FIXES_FOR_NO_TWIN = 'record it with twin="exact", or pass the old model as reference='
_CALLS_FOR_A_VERDICT = 60


@dataclass(frozen=True)
class Evidence:
    """What was measured."""

    new: Result
    """With its times, if it was timed."""
    old: Result | None = None
    replay: Replay | None = None
    undisturbed_s: float | None = None
    """The new side's time as a baseline stores it."""


def judge(situation: Situation, plan: Plan, evidence: Evidence) -> Comparison:
    new, old = evidence.new, evidence.old
    budgets = [*counts.against_budgets(new, situation.budgets, situation.settings), *_time_budget(situation, new)]
    notes = list(_notes(situation, plan, evidence))
    if old is None:
        return Comparison(new, checks=(*_missing_checks(situation, new), *budgets), notes=tuple(notes))
    latency = _latency_check(situation, plan, evidence)
    drift = drift_check(situation, plan, evidence.replay, evidence.undisturbed_s)
    checks = (*plan.exact_checks, *filter(None, (latency, drift)), *budgets)
    if plan.stored and not old.profile:
        old = _with_stored_times(old, plan.stored)
    changes = op_diff(old, new, checks)
    return Comparison(new, old, checks, changes, (*notes, *_idle_notes(changes)), situation.settings.fail_on)


def _missing_checks(situation: Situation, new: Result) -> list[Check]:
    reference = situation.reference
    if not isinstance(reference, Unrecorded | Damaged):
        return []
    current: dict[str, float | None] = {metric.name: metric.of(new) for metric in COUNTS}
    current["latency"] = new.timing.median_s if new.timing else None
    return [Check(name, "baseline", MISSING, None, value, note=reference.message) for name, value in current.items()]


def _time_budget(situation: Situation, new: Result) -> list[Check]:
    budget = situation.budget("latency")
    return [counts.budget_check(budget, new.timing.median_s)] if budget and new.timing else []


def _latency_check(situation: Situation, plan: Plan, evidence: Evidence) -> Check | None:
    tolerance = situation.settings.tolerance["latency"]
    twin = situation.reference.twin if isinstance(situation.reference, Recorded) else None
    current = evidence.new.timing.median_s if evidence.new.timing else None
    if plan.latency is Latency.REPLAYED:
        assert evidence.replay and tolerance is not None
        return _replayed_latency(evidence.replay, tolerance, situation.settings.max_time)
    if plan.latency is Latency.UNCHANGED:
        note = "The model, its inputs, its settings and the runtime are unchanged, so there was no replay."
        return Check("latency", "baseline", PASS, current, current, 1.0, tolerance, note=note)
    if isinstance(twin, Damaged) and plan.latency is Latency.TWIN_DAMAGED:
        return Check("latency", "baseline", MISSING, note=twin.message)
    if isinstance(twin, NoTwin) and plan.latency in (Latency.SAME_MODEL, Latency.NO_OLD_TIME):
        lack = f"There is no proven twin ({twin.reason}), and no time is stored for this machine."
        if plan.latency is Latency.SAME_MODEL:
            note = f"{lack} The model is byte for byte the recorded one. To time an edit, {_FIXES_FOR_NO_TWIN}."
            return Check("latency", "baseline", PASS, None, current, note=note)
        note = f'{lack} Record on this machine, {_FIXES_FOR_NO_TWIN}. Or set tolerance={{"latency": "off"}}.'
        return Check("latency", "baseline", MISSING, None, current, note=note)
    return None


def _replayed_latency(replay: Replay, tolerance: float, max_time: float) -> Check:
    verdict, found, _ = statistics.decide(replay.log_ratios, tolerance)
    current, notes = replay.new.median_s, []
    if verdict == INCONCLUSIVE and found.rounds < statistics.MAX_ROUNDS:
        wanted = format_seconds(max(2 * max_time, _CALLS_FOR_A_VERDICT * current))
        notes.append(f"max_time allowed only {plural(found.rounds, 'round')}. Raise it to {wanted}.")
    elif verdict == INCONCLUSIVE:
        notes.append("The change is too near the tolerance for this noise. Try a quieter machine or a wider tolerance.")
    if replay.on_one_thread:
        notes.append(
            f"The machine was too busy to time {replay.new.threads} threads, so both sides were compared on one. "
            "A change in how well the model uses its threads would not show."
        )
    if replay.old.runtime != replay.new.runtime:
        notes.append(f"onnxruntime {replay.old.runtime} ran the old side, and {replay.new.runtime} the new.")
    interval = (found.low, found.high) if math.isfinite(found.high) else None
    old = current / found.ratio  # Derived, so that the row agrees with itself.
    return Check("latency", "baseline", verdict, old, current, found.ratio, tolerance, interval, " ".join(notes))


def drift_check(situation: Situation, plan: Plan, replay: Replay | None, undisturbed_s: float | None) -> Check | None:
    tolerance, stored = situation.settings.tolerance["drift"], plan.stored
    if plan.drift is Drift.NO_STORED_TIME:
        assert situation.baseline
        note = (
            f"Recorded on onnxruntime {situation.baseline.runtime} and now on {situation.runtime}, with no time stored "
            "for this machine, so the upgrade was not checked. Use --nnperf-baseline-python, or record on this machine "
            "before upgrading."
        )
        return Check("drift", "baseline", INCONCLUSIVE, note=note)
    if plan.drift is Drift.NOT_WANTED:
        return None
    assert stored and undisturbed_s is not None and tolerance is not None
    current = undisturbed_s
    if replay and not situation.settings.baseline_python:
        current /= statistics.estimate(
            replay.log_ratios
        ).ratio  # Without the edit, what is left is the runtime's doing.
    is_upgraded = stored.runtime != situation.runtime
    note = f"Recorded on onnxruntime {stored.runtime}, now on {situation.runtime}." if is_upgraded else ""
    old = stored.undisturbed_s
    return Check(
        "drift", "baseline", counts.within(current, old, tolerance), old, current, current / old, tolerance, note=note
    )


def _with_stored_times(old: Result, stored: StoredTime) -> Result:
    if len(stored.op_times_us) != len(old.ops):
        return old
    times = (None if time is None else time / 1e6 for time in stored.op_times_us)
    return replace(old, ops=tuple(replace(op, time_s=time) for op, time in zip(old.ops, times, strict=True)))


def _notes(situation: Situation, plan: Plan, evidence: Evidence) -> Iterator[str]:
    reference, new, old = situation.reference, evidence.new, evidence.old
    if not situation.timed and situation.budget("latency"):
        yield "The latency budget was not checked: it needs --nnperf."
    if not isinstance(reference, Recorded):
        return
    yield from reference.notes
    if plan.latency is Latency.NOT_COMPARABLE:
        yield f"Latency was not compared, because the {plan.exact_checks[0].metric} differ."
    yield from _changed_settings(situation)
    if plan.stored and plan.stored.runtime != situation.runtime and new.profile:
        yield from _kernel_changes(plan.stored.kernels, new.profile.kernels)
    elif situation.settings.baseline_python and old and old.profile and new.profile:
        yield from _kernel_changes(old.profile.kernels, new.profile.kernels)
    if plan.latency is Latency.BY_STORED_TIME and isinstance(reference.twin, NoTwin):
        instead = "drift" if plan.drift is Drift.COMPARED else "nothing"
        yield (
            f"Latency was not replayed, as there is no proven twin: {reference.twin.reason}. From this machine's "
            f"stored time, {instead} is checked in its place. For a paired verdict, {_FIXES_FOR_NO_TWIN}."
        )


def _changed_settings(situation: Situation) -> Iterator[str]:
    before, after = situation.old_settings.running(), situation.settings.running()
    for name in (name for name in after if before[name] != after[name]):
        yield f"A setting changed: {name} was {before[name]!r}, and is now {after[name]!r}. Each side has its own."


def _kernel_changes(old: dict[str, int], new: dict[str, int]) -> list[str]:
    """A lost fusion shows here: its kernel goes, and its parts come."""
    change = {kind: new.get(kind, 0) - old.get(kind, 0) for kind in sorted(old | new)}
    groups = {
        "went": [f"{-count} {kind}" for kind, count in change.items() if count < 0],
        "came": [f"{count} {kind}" for kind, count in change.items() if count > 0],
    }
    notes = [f"Kernels that {verb}: {', '.join(kinds)}." for verb, kinds in groups.items() if kinds]
    return notes or ["Both runtimes ran the same kernels."]


def _idle_notes(changes: Sequence[OpChange]) -> list[str]:
    idle = [change.name for change in changes if not change.op.calls and change.op.parent is not None]
    note = f"{plural(len(idle), 'op')} changed in a branch that did not run on these inputs: {some_of(idle)}"
    return [note] if idle else []
