"""Measuring what a plan asks for. Each check says what it needs, and this puts that in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..core.checks import INCONCLUSIVE, PASS
from ..core.metrics import METRICS, PROCESS_METRICS
from ..core.progress import Progress
from ..core.results import Result
from ..measure import load, profiling
from ..measure.rounds import run_rounds, until
from ..measure.starts import interference, start_alone, with_lone_run
from ..measure.timing import FEWEST_RUNS, Samples
from ..measure.worker import start_worker
from ..subjects.base import Side, Start
from ..subjects.call.interface import Call, HostedCall
from .checks import budgets, drift, latency, parity, process
from .diff.changes import blames_unedited
from .evidence import Evidence
from .plan import Drift, Latency, Parity, Plan, Situation

_MAX_PROFILES = 4
_LARGE_CHANGE = math.log(1.25)
"""A call's time must change by this much for one short profile to show the cause."""


def gather(situation: Situation, plan: Plan, new: Side, old: Side | None, progress: Progress) -> Evidence:
    evidence = Evidence(new.counts, situation.reference.counts)
    for side in filter(None, (new, old)) if situation.timed else ():
        if isinstance(side.subject, Call):
            side.subject.check_repeatable()
    if old and situation.timed and (plan.paired or plan.checks_finite):
        new, old = with_lone_run(new), with_lone_run(old)
    if old and plan.parity is Parity.COMPARED:
        evidence = replace(evidence, errors=parity.measure(situation.settings.parity, old, new, progress))
    if not situation.timed:
        return evidence
    if plan.reuses_profiling_session and not new.subject.program.origin:
        return replace(evidence, new=profiling.profile_and_time(new, progress))
    if old and (plan.checks_finite or set(plan.paired) & set(PROCESS_METRICS)):
        evidence = process.measure(plan.paired, situation.old.factors, evidence, old, new, progress)
    if old and set(plan.paired) - set(PROCESS_METRICS):
        replay = latency.measure(plan, old, new, progress)
        evidence = replace(
            evidence, replay=replay, old=replay.old.applied_to(replace(old.counts, service=new.counts.service))
        )
    if evidence.old and evidence.starts:
        evidence = replace(evidence, old=_with_device_memory(evidence.old, evidence.starts[0].old))
    evidence = _with_own_times(situation, plan, evidence, new, progress)
    new = new._replace(counts=evidence.new)
    if old and evidence.old and _has_a_change_to_explain(situation, plan, evidence):
        sides = [_for_profiling(side, situation) for side in (new, old._replace(counts=evidence.old))]
        return _with_both_profiles(situation, plan, evidence, sides, progress)
    return replace(evidence, new=_profile([new], progress)[0])


def _for_profiling(side: Side, situation: Situation) -> Side:
    """A test's call also gets a row for each Python function of the packages that differ between the sides."""
    if isinstance(side.subject, HostedCall):
        side = side._replace(subject=replace(side.subject, timed_modules=situation.old.differences.modules))
    return side._replace(trace=None)


def _profile(
    sides: list[Side], progress: Progress, *, in_turn: bool = False, is_large_change: bool = False
) -> list[Result]:
    """A service's ops are timed on its median request, one call at a time. Both sides' lines are sampled under load."""
    if not sides[0].counts.service:
        return profiling.profile(sides, progress, in_turn=in_turn, is_large_change=is_large_change)
    results = profiling.profile(
        [x._replace(counts=replace(x.counts, timing=None)) for x in sides], progress, in_turn=in_turn
    )
    results = [replace(result, timing=side.counts.timing) for result, side in zip(results, sides, strict=True)]
    return load.with_profiles(sides, results, progress, in_turn=in_turn) if len(sides) > 1 else results


def _with_device_memory(counts: Result, start: Start) -> Result:
    tensors = start.device_memory.tensors if start.device_memory else ()
    return replace(counts, peak_device_bytes=start.peak_device_bytes, device_tensors=tensors)


def _with_both_profiles(
    situation: Situation, plan: Plan, evidence: Evidence, sides: list[Side], progress: Progress
) -> Evidence:
    """Profiles both sides, and again in new sessions while an op that no edit touched would be blamed."""
    replay, (new, old) = evidence.replay, sides
    checks = latency.replayed_checks(situation, plan, replay) if replay else []
    in_turn = bool(replay.method.in_turn if replay else interference(old, new) or not new.subject.device.is_cpu)

    def best(profiles: Sequence[list[Result]]) -> list[Result]:
        return list(map(profiling.best_of, zip(*profiles, strict=True)))

    def is_clear(profiles: Sequence[list[Result]]) -> bool:
        of_new, of_old = best(profiles)
        return all(check.verdict == PASS for check in checks) or not blames_unedited(of_old, of_new, checks)

    ratio = next((check.ratio for check in checks if check.metric == "latency"), None) or 1.0
    is_large = new.policy.runs_python and abs(math.log(ratio)) > _LARGE_CHANGE
    most = _MAX_PROFILES if not new.policy.runs_python else 2 if new.counts.macs and not is_large else 1
    rule = until(is_clear, 1 if plan.is_under_load else most, 2)
    profiled = best(
        run_rounds(
            lambda _: _profile(sides, progress, in_turn=in_turn, is_large_change=is_large),
            rule,
            situation.settings.max_time,
        )
    )
    return replace(evidence, new=profiled[0], old=profiled[1])


def _with_own_times(situation: Situation, plan: Plan, evidence: Evidence, new: Side, progress: Progress) -> Evidence:
    """Adds what is known of the new side by itself. A replay has timed it already, unless the user has said how to."""
    settings, replay = situation.settings, evidence.replay
    start = evidence.starts[0].new if evidence.starts else new.lone_run
    reads_outputs = not start and (plan.checks_finite or situation.is_updating)
    if attempts := budgets.measure(situation, new, progress, reads_outputs=reads_outputs):
        samples = min(attempts, key=lambda each: each.median_s)
    elif replay and (plan.is_under_load or (settings.runs is None and not settings.delay)) and not reads_outputs:
        samples = replay.new
    else:
        is_brief = plan.latency is Latency.UNCHANGED and plan.drift is not Drift.COMPARED and not situation.is_updating
        flags = {"reads_outputs": reads_outputs, "is_brief": is_brief}
        samples = Samples.of_lone_run(new) or load.time_by_itself(new, FEWEST_RUNS, progress, **flags)
    rss = _resident_bytes(situation, plan, evidence, new) if samples.peak_rss_bytes is None else samples.peak_rss_bytes
    counts = replace(samples.applied_to(new.counts), peak_rss_bytes=rss)
    if not new.subject.device.is_cpu:
        is_wanted = situation.budget("peak_device_bytes") or not (start or situation.old.is_same_model)
        counts = _with_device_memory(counts, found) if (found := start_alone(new) if is_wanted else start) else counts
        if rss is not None and counts.peak_device_bytes is None:
            note = f"Resident memory is the host's. The device memory of {samples.device} is not in it."
            counts = replace(counts, notes=(*counts.notes, note))
    undisturbed_s = drift.measure(situation, plan, new, replay, samples, progress)
    outputs = start.outputs if start else samples.outputs
    return replace(evidence, new=counts, undisturbed_s=undisturbed_s, attempts=attempts, outputs=outputs)


def _resident_bytes(situation: Situation, plan: Plan, evidence: Evidence, new: Side) -> int | None:
    """As production has it. A graph's starts keep no freed memory, so a large model is started once more."""
    compared = (
        process.best("peak_rss_bytes", evidence.starts) if "peak_rss_bytes" in plan.paired and evidence.starts else None
    )
    if compared and (new.lone_run or compared[1] < METRICS["peak_rss_bytes"].floor):
        return int(compared[1])
    if new.lone_run and (new.lone_run.peak_rss_bytes is not None or situation.old.is_same_model):
        return new.lone_run.peak_rss_bytes
    return start_alone(new).peak_rss_bytes if compared or (new.lone_run and situation.wants("peak_rss_bytes")) else None


def _has_a_change_to_explain(situation: Situation, plan: Plan, evidence: Evidence) -> bool:
    """Whether to profile the old side. Only stored times show what an op cost on an earlier runtime."""
    drifted = drift.check(situation, plan, evidence.replay, evidence.undisturbed_s)
    if plan.stored and drifted and drifted.verdict != PASS and not situation.old.differences.has_own_packages:
        return False
    decisions = latency.decisions(plan, evidence.replay).values() if evidence.replay else ()
    has_errors = bool(evidence.errors and evidence.errors.by_op)
    needless = (PASS, INCONCLUSIVE) if evidence.replay and evidence.replay.is_out_of_budget else (PASS,)
    return plan.profiles_old_side or has_errors or any(decision.verdict not in needless for decision in decisions)


def with_limits(result: Result, side: Side) -> Result:
    """The result with the best rates of the device that timed it, which the page draws as a roofline."""
    if not result.profile:
        return result
    return replace(result, profile=replace(result.profile, roofline=side.subject.limits(start_worker)))
