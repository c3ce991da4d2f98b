"""Measuring what a plan asks for. It returns plain data, and asks the judge only when it may stop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..core.checks import FAIL, PASS
from ..core.metrics import METRICS, PROCESS_METRICS
from ..core.progress import Progress
from ..core.results import Result
from ..measure import closeness, load, paired, profiling, timing
from ..measure.paired import Replay
from ..measure.starts import Start, Starts, compile_both, leaks_of_both, start_alone, start_both
from ..measure.timing import Samples
from ..measure.worker import start_worker
from ..subjects.base import Side
from ..subjects.runners import RunnerError
from . import parity, starts, statistics, times
from .diff.changes import blames_unedited
from .evidence import Errors, Evidence
from .judge import measured_budgets
from .plan import Drift, Latency, Parity, Plan, Situation

_MIN_RUNS = 10
_ATTEMPTS = 3
"""How often a time that would fail is measured, since noise only ever adds time."""
_COMPILE_ATTEMPTS = 2
_PAUSE_S = 0.1


def gather(situation: Situation, plan: Plan, new: Side, old: Side | None, progress: Progress) -> Evidence:
    evidence = Evidence(new.counts, situation.reference.counts)
    for side in filter(None, (new, old)) if situation.timed else ():
        side.subject.check_repeatable()
    if old and plan.parity is Parity.COMPARED:
        # Old code draws its weights in a seeded worker, so the new code must too.
        partner = new.in_subprocess() if old.subject.program.is_single_use else new
        evidence = replace(evidence, errors=_errors(situation.settings.parity, old, partner, progress))
    old = old and old.in_subprocess()
    if not situation.timed:
        return evidence
    if plan.reuses_profiling_session:
        return replace(evidence, new=profiling.profile_and_time(new, progress))
    if old and (plan.checks_finite or set(plan.paired) & set(PROCESS_METRICS)):
        evidence = _with_new_processes(situation, plan, evidence, old, new.in_subprocess(), progress)
    if old and set(plan.paired) - set(PROCESS_METRICS):
        large = statistics.large_ratio(plan.paired.get("latency", math.inf))
        run = load.replay if plan.is_under_load else paired.replay
        replay = run(old, new.in_subprocess(), partial(times.is_settled, plan), progress, large)
        evidence = replace(
            evidence, replay=replay, old=replay.old.applied_to(replace(old.counts, service=new.counts.service))
        )
    if evidence.old and evidence.starts:
        evidence = replace(evidence, old=_with_device_memory(evidence.old, evidence.starts[0].old))
    new = new._replace(subject=new.subject.by_itself())
    evidence = _with_own_times(situation, plan, evidence, new, progress)
    new = new._replace(counts=evidence.new)
    if old and evidence.old and _has_a_change_to_explain(situation, plan, evidence):
        sides, modules = (new.in_subprocess(), old._replace(counts=evidence.old)), situation.old.changed_modules
        traced = [side._replace(subject=side.subject.timing_functions_of(modules)) for side in sides]
        return _with_both_profiles(situation, plan, evidence, traced, progress)
    return replace(evidence, new=_profile([new], progress)[0])


def _time_alone(side: Side, fewest_runs: int, progress: Progress, **flags: bool) -> Samples:
    return (load.time_alone if side.counts.service else timing.time_alone)(side, fewest_runs, progress, **flags)


def _profile(sides: list[Side], progress: Progress) -> list[Result]:
    """A service's ops are timed on its median request, one call at a time. Both sides' lines are sampled under load."""
    if not sides[0].counts.service:
        return profiling.profile(sides, progress)
    results = profiling.profile([x._replace(counts=replace(x.counts, timing=None)) for x in sides], progress)
    results = [replace(result, timing=side.counts.timing) for result, side in zip(results, sides, strict=True)]
    return load.with_profiles(sides, results, progress) if len(sides) > 1 else results


def _with_new_processes(
    situation: Situation, plan: Plan, evidence: Evidence, old: Side, new: Side, progress: Progress
) -> Evidence:
    """Adds what only a new process shows: start-up, memory, leaks and compile time."""

    def is_clear(found: list[Starts]) -> bool:
        return all(each.verdict == PASS for each in starts.paired_checks(plan.paired, found, situation.old.factors))

    found = start_until(old, new, is_clear, progress, looks_for_leak="leak_bytes" in plan.paired)
    evidence = replace(evidence, starts=found)
    if (leak := found[0].new.leak) and leak.bytes_per_call >= METRICS["leak_bytes"].floor:
        progress("looking for a leak")
        evidence = replace(evidence, leaks=leaks_of_both(old, new))
    tries = list[list[float]]()
    while "compile_time" in plan.paired and new.policy.compiles and len(tries) < _COMPILE_ATTEMPTS:
        progress("compiling with empty caches")
        tries.append(compile_both(old, new, new_leads=len(tries) % 2 == 1))
        if starts.compile_check(plan.paired["compile_time"], tries).verdict == PASS:
            break
    return replace(evidence, compile_times=tries)


def _with_device_memory(counts: Result, start: Start) -> Result:
    tensors = start.device_memory.tensors if start.device_memory else ()
    return replace(counts, peak_device_bytes=start.peak_device_bytes, device_tensors=tensors)


def _with_both_profiles(
    situation: Situation, plan: Plan, evidence: Evidence, sides: list[Side], progress: Progress
) -> Evidence:
    """Profiles both sides, and again in new sessions while an op that no edit touched would be blamed."""
    checks = times.replayed_checks(situation, plan, evidence.replay) if evidence.replay else []
    deadline, profiles = time.perf_counter() + situation.settings.max_time, []
    for attempt in range(1 if plan.is_under_load else sides[0].policy.max_profiles):
        profiles.append(_profile(sides, progress))
        new, old = map(profiling.best_of, zip(*profiles, strict=True))
        is_timely = not attempt or time.perf_counter() < deadline
        if all(check.verdict == PASS for check in checks) or not is_timely or not blames_unedited(old, new, checks):
            break
    return replace(evidence, new=new, old=old)


def start_until(
    old: Side, new: Side, is_clear: Callable[[list[Starts]], bool], progress: Progress, *, looks_for_leak: bool = False
) -> list[Starts]:
    """Starts both sides once, and again while a difference remains and there is time."""
    deadline, found = time.perf_counter() + new.subject.settings.max_time, list[Starts]()
    while not found or (len(found) < starts.ATTEMPTS and not is_clear(found)):
        if len(found) >= new.policy.min_starts and time.perf_counter() > deadline:
            break
        progress(f"starting afresh, try {len(found) + 1}")
        found.append(start_both(old, new, new_leads=len(found) % 2 == 1, looks_for_leak=looks_for_leak and not found))
    return found


def _errors(limits: Mapping[str, float], old: Side, new: Side, progress: Progress) -> Errors:
    progress("comparing the outputs")
    outputs = closeness.compare_outputs(old, new, limits.get("rtol", 0.0), limits.get("atol", 0.0))
    if parity.check(limits, outputs).verdict != FAIL:
        return Errors(outputs)
    old_weights, new_weights = old.subject.weights_by_op(), new.subject.weights_by_op()
    if old_weights is None or new_weights is None:
        return Errors(outputs)
    pairs = parity.aligned(old.counts, new.counts)
    points = [(x, y) for x, y in pairs if parity.can_be_compared(old.counts.ops[x], new.counts.ops[y])]
    reweighted = frozenset(y for x, y in pairs if old_weights[x] != new_weights[y])
    return Errors(outputs, closeness.errors_by_op(old, new, points, progress), reweighted)


def _with_own_times(situation: Situation, plan: Plan, evidence: Evidence, new: Side, progress: Progress) -> Evidence:
    """Adds what is known of the new side by itself. A replay has timed it already, unless the user has said how to."""
    settings, replay = situation.settings, evidence.replay
    reads_outputs = not evidence.starts and (plan.checks_finite or situation.is_updating)
    attempts = _against_budgets(situation, new, reads_outputs, progress)
    if attempts:
        samples = min(attempts, key=lambda each: each.median_s)
    elif replay and (plan.is_under_load or (settings.runs is None and not settings.delay)) and not reads_outputs:
        samples = replay.new
    else:
        is_brief = plan.latency is Latency.UNCHANGED and plan.drift is not Drift.COMPARED and not situation.is_updating
        samples = _time_alone(new, _MIN_RUNS, progress, reads_outputs=reads_outputs, is_brief=is_brief)
    outputs = evidence.starts[0].new.outputs if evidence.starts else samples.outputs
    rss = samples.peak_rss_bytes
    if rss is None and "peak_rss_bytes" in plan.paired and (needed := starts.best("peak_rss_bytes", evidence.starts)):
        is_small = needed[1] < METRICS["peak_rss_bytes"].floor  # What an allocator adds is then not worth a start.
        rss = int(needed[1]) if is_small else start_alone(new.in_subprocess()).peak_rss_bytes
    elif rss is None and _wants_a_worker_for_memory(situation, new):
        try:
            rss = start_alone(new.in_subprocess()).peak_rss_bytes
        except RunnerError as error:
            evidence = replace(evidence, no_worker=str(error))
    counts = replace(samples.applied_to(new.counts), peak_rss_bytes=rss)
    if evidence.starts:
        counts = _with_device_memory(counts, evidence.starts[0].new)
    elif not new.subject.device.is_cpu and (situation.budget("peak_device_bytes") or not situation.old.is_same_model):
        counts = _with_device_memory(counts, start_alone(new.in_subprocess()))
    if rss is not None and not new.subject.device.is_cpu and counts.peak_device_bytes is None:
        note = f"Resident memory is the host's. The device memory of {samples.device} is not in it."
        counts = replace(counts, notes=(*counts.notes, note))
    return replace(
        evidence,
        new=counts,
        undisturbed_s=_undisturbed_s(situation, plan, new, replay, samples, progress),
        attempts=attempts,
        outputs=outputs,
    )


def _wants_a_worker_for_memory(situation: Situation, new: Side) -> bool:
    """Whether a subject that was timed in this process should get a worker, where its memory can be measured."""
    is_elsewhere = new.subject.program.in_this_process and not new.in_subprocess().subject.program.in_this_process
    return situation.wants("peak_rss_bytes") and is_elsewhere and not situation.old.is_same_model


def _against_budgets(situation: Situation, new: Side, reads_outputs: bool, progress: Progress) -> list[Samples]:
    budgets = situation.timed_budgets
    deadline, attempts = time.perf_counter() + situation.settings.max_time, list[Samples]()
    for attempt in range(_ATTEMPTS if budgets else 0):
        time.sleep(_PAUSE_S * attempt)
        fewest = max(map(times.runs_wanted, budgets))
        attempts.append(
            _time_alone(
                new.in_subprocess() if situation.budget("peak_rss_bytes") else new,
                fewest,
                progress,
                reads_outputs=reads_outputs,
            )
        )
        if (
            all(check.verdict != FAIL for check in measured_budgets(situation, attempts))
            or time.perf_counter() > deadline
        ):
            break
    return attempts


def _undisturbed_s(
    situation: Situation, plan: Plan, new: Side, replay: Replay | None, samples: Samples, progress: Progress
) -> float:
    best_s = samples.undisturbed_s
    for _ in range(_ATTEMPTS - 1):
        drift = times.drift_check(situation, plan, replay, best_s)
        if drift and drift.verdict == FAIL:
            best_s = min(best_s, _time_alone(new, _MIN_RUNS, progress).undisturbed_s)
    return best_s


def _has_a_change_to_explain(situation: Situation, plan: Plan, evidence: Evidence) -> bool:
    """Whether to profile the old side. Only stored times show what an op cost on an earlier runtime."""
    drift = times.drift_check(situation, plan, evidence.replay, evidence.undisturbed_s)
    if plan.stored and drift and drift.verdict != PASS and not situation.old.has_own_packages:
        return False
    decisions = times.decisions(plan, evidence.replay).values() if evidence.replay else ()
    has_errors = bool(evidence.errors and evidence.errors.by_op)
    return plan.profiles_old_side or has_errors or any(decision.verdict != PASS for decision in decisions)


def with_limits(result: Result, side: Side) -> Result:
    """The result with the best rates of the device that timed it, which the page draws as a roofline."""
    if not result.profile:
        return result
    return replace(result, profile=replace(result.profile, roofline=side.subject.limits(start_worker)))
