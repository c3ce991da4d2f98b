"""The checks of time: latency, its mean, drift and the latency budgets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from ..core import remarks
from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check
from ..core.metrics import Budget
from ..core.results import describe_runtime
from ..core.units import format_seconds, plural
from ..measure.paired import Replay
from ..measure.timing import NOTABLE_SHARE, Clock, Samples
from . import counts, service, statistics
from .evidence import Evidence
from .plan import Drift, Latency, Plan, Situation
from .statistics import Decision

_CALLS_FOR_A_VERDICT = 60
_FAR_ABOVE, _LEAST_EXCESS_S = 1.5, 100e-6
_RUNS_BEYOND_A_PERCENTILE = 5
"""How many runs should lie beyond a budget's percentile, on average. One is the least that says anything."""


def _decide_mean(replay: Replay, tolerance: float) -> Decision:
    """Decides `mean_latency`. It is noisier than the median, so it gets more rounds only if it looks too slow."""
    decision = statistics.decide(replay.mean_log_ratios, tolerance, has_rare_calls=replay.varies)
    if decision.verdict == IMPROVED or decision.estimate.ratio > 1 + tolerance:
        return decision
    return Decision(PASS, decision.estimate, decision.estimate.rounds >= statistics.MIN_ROUNDS)


def decisions(plan: Plan, replay: Replay) -> dict[str, Decision]:
    if plan.is_under_load:
        return service.decisions(plan.paired, replay)
    found = {}
    if "latency" in plan.paired:
        found["latency"] = statistics.decide_latency(
            replay.log_ratios, replay.lowest_log_ratios, plan.paired["latency"]
        )
    if "mean_latency" in plan.paired:
        found["mean_latency"] = _decide_mean(replay, plan.paired["mean_latency"])
    return found


def is_settled(plan: Plan, replay: Replay) -> bool:
    return all(
        each.is_settled or each.estimate.rounds >= statistics.MAX_ROUNDS for each in decisions(plan, replay).values()
    )


def replayed_checks(situation: Situation, plan: Plan, replay: Replay) -> list[Check]:
    if plan.is_under_load:
        advice = _advice(len(replay.rounds), situation.settings.max_time, 0.0)
        return list(service.replayed_checks(plan.paired, replay, advice))
    checks: list[Check] = []
    for metric, (verdict, found, _) in decisions(plan, replay).items():
        current = replay.new.median_s if metric == "latency" else fmean(run.wall_s for run in replay.new.runs)
        advice = _advice(found.rounds, situation.settings.max_time, replay.new.median_s)
        notes = [advice] if verdict == INCONCLUSIVE else []
        tolerance = plan.paired[metric]
        if replay.disturbance:
            verdict, notes = INCONCLUSIVE, [f"The times cannot be trusted: {replay.disturbance}. Run it again."]
        if metric == "latency" and verdict == FAIL and found.low <= 1 + tolerance:
            notes.append(
                f"The new side took over {statistics.large_ratio(tolerance):g} times as long in "
                f"{statistics.large_rounds(replay.lowest_log_ratios, tolerance)} of {found.rounds} rounds, which fails "
                "however wide the interval is."
            )
        if not checks:
            notes += _remarks(replay)
        interval = (found.low, found.high) if math.isfinite(found.high) else None
        old = current / found.ratio  # Derived, so that the row agrees with itself.
        note = " ".join(notes)
        checks.append(Check(metric, "baseline", verdict, old, current, found.ratio, tolerance, interval, note))
    return checks


def _advice(rounds: int, max_time: float, call_s: float) -> str:
    if rounds >= statistics.MAX_ROUNDS:
        return "The change is too near the tolerance for this noise. Try a quieter machine or a wider tolerance."
    wanted = format_seconds(max(2 * max_time, _CALLS_FOR_A_VERDICT * call_s))
    return f"max_time allowed only {plural(rounds, 'round')}. Raise it to {wanted}."


def _which_clock(replay: Replay) -> str:
    if replay.clock is Clock.WALL:
        return remarks.WALL_CLOCK
    runs = (replay.old.runs, replay.new.runs)
    old_s, new_s = (fmean(run.own_s - run.cpu_s for run in side) for side in runs)
    notable_s = NOTABLE_SHARE * fmean(run.cpu_s for run in replay.new.runs)
    cpu_change_s = fmean(run.cpu_s for run in replay.new.runs) - fmean(run.cpu_s for run in replay.old.runs)
    if abs(new_s - old_s) <= max(notable_s, abs(cpu_change_s)):  # Otherwise the figures would point to a wrong cause.
        return remarks.CPU_CLOCK if max(old_s, new_s) <= notable_s else remarks.WALL_CLOCK
    return (
        f"Wall time decided, less any wait for a core. The time that the call spends asleep, in I/O or on other "
        f"threads went from {format_seconds(max(old_s, 0))} to {format_seconds(max(new_s, 0))}."
    )


def _remarks(replay: Replay) -> Iterator[str]:
    if replay.on_one_thread:
        yield (
            f"The machine was too busy to time {replay.new.threads} threads, so both sides were compared on one. "
            "A change in how well the model uses its threads would not show."
        )
    elif any(each.is_crowded for each in replay.rounds) and replay.new.threads > 1:
        yield f"Its {replay.new.threads} threads often waited for a core, so production may differ."
    if replay.stops_spinning:
        yield "Idle threads did not spin, as they do in production. nnperf.serve includes that cost."
    if replay.in_turn:
        yield "The two sides do not fit on the device together, so each round ran one after the other."
    if replay.throttled_rounds and not replay.disturbance:
        yield f"The device lowered its clock in {plural(replay.throttled_rounds, 'round')}, which do not count."
    if replay.measures_waiting:
        yield _which_clock(replay)
    if replay.old.runtime != replay.new.runtime:
        yield f"{describe_runtime(replay.old.runtime)} ran the old side, and {replay.new.runtime} the new."


def _upgrade(situation: Situation) -> str:
    """The change of runtime since the baseline, such as "onnxruntime 1.20.1 -> 1.21.0"."""
    assert situation.baseline
    then, now = describe_runtime(situation.baseline.runtime), describe_runtime(situation.runtime)
    return f"{then} -> {now.removeprefix(then.rpartition(' ')[0]).strip()}"


def _fix_for_an_upgrade(situation: Situation) -> str:
    assert situation.baseline
    can_install = situation.baseline.environment or not situation.baseline.code
    fix = f"{'Set install_old_packages = true, use' if can_install else 'Use'} --nnperf-baseline-python"
    return f"No time is stored for this machine. {fix}, or record on this machine before upgrading."


def _unchanged_check(situation: Situation, plan: Plan, current: float | None) -> Check:
    """The latency check of a subject that is the recorded one. It has no ratio, since nothing was compared."""
    if plan.drift is Drift.NO_STORED_TIME:
        return Check.not_compared("latency", _upgrade(situation), _fix_for_an_upgrade(situation), current)
    tolerance = situation.settings.tolerance["latency"]
    return Check("latency", "baseline", PASS, None, current, None, tolerance, note=situation.old.unchanged)


def unreplayed_check(situation: Situation, plan: Plan, evidence: Evidence) -> Check | None:
    """The latency check where there was no replay."""
    gap, current = situation.old.gap, evidence.new.timing.median_s if evidence.new.timing else None
    if plan.latency is Latency.UNCHANGED:
        return _unchanged_check(situation, plan, current)
    if gap is None:
        return None
    if plan.latency is Latency.BY_STORED_TIME and plan.drift is Drift.NOT_WANTED:
        return Check.not_compared("latency", f"{gap.reason}, and drift is off", gap.fix, current)
    if plan.latency is Latency.OLD_SIDE_MISSING:
        return Check("latency", "baseline", MISSING, note=gap.fix)
    lack = f"No time is stored for this machine, and {gap.reason}."
    if plan.latency is Latency.SAME_MODEL:
        note = f"{lack} The model is byte for byte the recorded one. {gap.fix}"
        return Check("latency", "baseline", PASS, None, current, note=note)
    note = f'{lack} Record on this machine, or set tolerance={{"latency": "off"}}. {gap.fix}'
    return (
        Check("latency", "baseline", MISSING, None, current, note=note) if plan.latency is Latency.NO_OLD_TIME else None
    )


def drift_check(situation: Situation, plan: Plan, replay: Replay | None, undisturbed_s: float | None) -> Check | None:
    tolerance, stored = situation.settings.tolerance["drift"], plan.stored
    if plan.drift is Drift.NO_STORED_TIME:
        return Check.not_compared("drift", _upgrade(situation), _fix_for_an_upgrade(situation))
    if plan.drift is Drift.NOT_WANTED:
        return None
    assert stored and undisturbed_s is not None and tolerance is not None
    old, current = stored.undisturbed_s, undisturbed_s
    if replay:  # Without what the replay has shown, the rest is due to what both sides share.
        current /= statistics.estimate(replay.log_ratios).ratio
    is_upgraded = stored.runtime != situation.runtime
    note = f"Recorded on {describe_runtime(stored.runtime)}, now on {situation.runtime}." if is_upgraded else ""
    if not note and (gap := situation.old.not_reproduced):
        note = f"This machine's stored time stands in for a replay: {gap.reason}."
    verdict = counts.within(current, old, tolerance)
    return Check("drift", "baseline", verdict, old, current, current / old, tolerance, note=note)


def is_far_above_stored(plan: Plan, undisturbed_s: float | None) -> bool:
    """Whether a subject that was taken as unchanged is so slow that this should be doubted."""
    if not (plan.latency is Latency.UNCHANGED and plan.stored and undisturbed_s):
        return False
    return undisturbed_s > max(_FAR_ABOVE * plan.stored.undisturbed_s, plan.stored.undisturbed_s + _LEAST_EXCESS_S)


def _fewest_runs(percentile: float) -> int:
    return math.ceil(round(100 / (100 - percentile), 6))


def runs_wanted(budget: Budget) -> int:
    return _RUNS_BEYOND_A_PERCENTILE * _fewest_runs(budget.percentile or 50)


def latency_budget_check(budget: Budget, attempts: Sequence[Samples], fixed_runs: int | None) -> Check:
    """Checks a latency budget on the best attempt, since noise only ever adds time."""
    needed = _fewest_runs(budget.percentile) if budget.percentile else 1
    long_enough = [each for each in attempts if len(each.runs) >= needed]
    best = min(long_enough or attempts, key=lambda each: each.percentile_s(budget.percentile))
    check, runs = counts.budget_check(budget, best.percentile_s(budget.percentile)), len(best.runs)
    if budget.percentile is None:
        return check
    what = f"The latency budget is on percentile {budget.percentile:g}"
    over = sum(run.wall_s > budget.limit for run in best.runs)
    if long_enough or over > 1:  # Two slow runs are too many, however the rest would have gone.
        return replace(check, note=f"{what}, of {plural(runs, 'run')}.")
    fix = f"Set runs to {needed}" if fixed_runs else f"Raise max_time to {format_seconds(2 * needed * best.median_s)}"
    return replace(check, verdict=INCONCLUSIVE, note=f"{what}, which needs {needed:,} runs, and had {runs:,}. {fix}.")
