"""The checks of `latency` and `mean_latency`, and the paired rounds that they and a service's checks are made from."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean, median, stdev

from ...core import remarks
from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check
from ...core.progress import Progress
from ...core.results import describe_runtime
from ...core.units import format_seconds, plural
from ...measure.load import LoadSampler
from ...measure.paired import Method, Replay, Round, SerialSampler, ratios_of_long_runs
from ...measure.rounds import Status, off_the_clock
from ...measure.starts import interference
from ...measure.timing import NOTABLE_SHARE, Clock, clock_for
from ...subjects.base import Side
from ...subjects.runners import OUT_OF_MEMORY, RunnerError
from .. import statistics
from ..evidence import Evidence
from ..plan import Drift, Latency, Plan, Situation
from ..statistics import PASSING_ROUNDS, Decision
from . import drift, service

_log = logging.getLogger(__name__)
_CALLS_FOR_A_VERDICT = 60
_CROWDED_ROUNDS, _ROUNDS_FOR_A_LARGE_SLOWDOWN = 2, 3
_MAX_FORKED_ROUNDS = 10
_FORKS_FOR_A_MEAN, _QUICK_OPENING_S = 3, 0.5
"""Where forks are quick to open, a pair of sessions gets so many rounds of a small change, whose mean scatters less."""
_PLAIN_CHANGE = math.log(1.35)
"""Two pairs of steady sessions that agree on this much beyond the tolerance are enough for a failure."""
_PAGE_FAULT_S, _SLOW_PAGE_FAULT_S = 0.5e-6, 2.5e-6
"""About the least that a page fault takes, with clearing its page, and what it can take in a virtual machine."""
_ROUNDS_BEFORE_KEEPING_MEMORY, _SMALL_CHANGE = 4, math.log(1.3)
_HIDDEN, _INVENTED, _ROUNDS_TO_OVERRULE = math.log(1.2), math.log(1.5), 3
"""Lone runs overrule the pairs if they are this much higher or lower, in so many further rounds."""


def _fault_shares(replay: Replay) -> list[float]:
    """For each round, the share of a call's time that the new side's further page faults take, at the least."""
    return [
        (new - old) * _PAGE_FAULT_S / replay.new.median_s for old, new in (each.page_faults for each in replay.rounds)
    ]


def _has_steady_processes(replay: Replay, change: float) -> bool:
    """Whether the sides are sessions whose page faults differ by too little to make, or to hide, half of a change."""
    return replay.rounds[0].generation is not None and max(map(abs, _fault_shares(replay))) < change / 2


def _may_pass_on_forks(replay: Replay, tolerance: float, slack: float = 0.0) -> bool:
    """Whether the change is so small that the bias which forked rounds share cannot hide a regression.

    That bias is taken to be at most half the tolerance, and it averages out over several pairs of sessions.
    """
    change, bias = statistics.estimate([each.log_ratio for each in replay.rounds]).ratio - 1, tolerance / 2
    highest = tolerance - bias / math.sqrt(len(replay.log_ratios))
    return -tolerance - slack < change < highest + slack and _has_steady_processes(replay, tolerance)


def _is_at_the_tolerance(replay: Replay, tolerance: float) -> bool:
    """Whether several pairs of sessions put the change so near the tolerance that more would hardly decide it."""
    found = statistics.estimate(replay.log_ratios)
    is_near = 1 + tolerance / 2 < found.ratio < 1 + 1.25 * tolerance and found.high < 1 + 2 * tolerance
    return is_near and found.rounds >= statistics.MIN_ROUNDS and replay.rounds[0].generation is not None


def _decide_typical(replay: Replay, tolerance: float) -> Decision:
    pooled = statistics.estimate([each.log_ratio for each in replay.rounds])
    if pooled.rounds >= PASSING_ROUNDS and pooled.high <= 1 + tolerance and _may_pass_on_forks(replay, tolerance):
        return Decision(PASS, pooled, True)
    is_costly, lowest = replay.rounds[0].generation is not None, replay.lowest_log_ratios
    decision = statistics.decide_latency(replay.log_ratios, lowest, tolerance, is_costly=is_costly)
    is_plain = (
        lowest[1:] and min(lowest) > math.log1p(tolerance) + _PLAIN_CHANGE and max(lowest) - min(lowest) < _HIDDEN
    )
    if is_plain and _has_steady_processes(replay, _PLAIN_CHANGE / 2):
        return Decision(FAIL, decision.estimate, True)
    return decision


def _decide_mean(replay: Replay, tolerance: float) -> Decision:
    """Decides `mean_latency`. It is noisier than the median, so it gets more rounds only if it looks too slow."""
    is_costly, ratios = replay.rounds[0].generation is not None, replay.mean_log_ratios
    decision = statistics.decide(ratios, tolerance, has_rare_calls=replay.varies, is_costly=is_costly)
    if decision.verdict == IMPROVED or decision.estimate.ratio > 1 + tolerance:
        return decision
    if not replay.varies:
        return statistics.passing(decision.estimate, tolerance)
    wanted = PASSING_ROUNDS if is_costly else statistics.MIN_ROUNDS  # Sessions have had long runs for rare calls.
    return Decision(PASS, decision.estimate, len(replay.rounds) >= wanted)


def _unless_by_chance_faults(decision: Decision, replay: Replay) -> Decision:
    """Withholds a change that page faults could mostly explain, until they have differed steadily between the sides.

    The layout of a process's heap decides whether glibc returns freed memory after each call. Identical code has taken
    three times as long in the processes where it does, so two pairs of them can agree by chance.
    """
    if decision.verdict not in (FAIL, IMPROVED):
        return decision
    further = replay.independent(lambda each: each.page_faults[1] - each.page_faults[0])
    change_s = median(map(replay.clock.read, replay.new.runs)) * (1 - 1 / decision.estimate.ratio)
    could_explain = change_s and fmean(further) * _SLOW_PAGE_FAULT_S / change_s > 1 / 2
    if not could_explain or statistics.is_steady(further):
        return decision
    if decision.verdict == IMPROVED:
        return Decision(PASS, decision.estimate, len(further) >= statistics.MIN_ROUNDS)
    return Decision(INCONCLUSIVE, decision.estimate, False)


def decisions(plan: Plan, replay: Replay) -> dict[str, Decision]:
    if plan.is_under_load:
        return service.decisions(plan.paired, replay)
    found = {
        name: _unless_by_chance_faults(decide(replay, plan.paired[name]), replay)
        for name, decide in (("latency", _decide_typical), ("mean_latency", _decide_mean))
        if name in plan.paired
    }
    if replay.settling:  # Those rounds lack page faults, so they lift no failure.
        return decisions(plan, replay.settling) | {name: each for name, each in found.items() if each.verdict == FAIL}
    typical, mean = found.get("latency"), found.get("mean_latency")
    if typical and mean and typical.verdict == FAIL and typical.is_settled:  # The test fails whatever the mean does.
        verdict = statistics.verdict_if_exact(mean.estimate.ratio, plan.paired["mean_latency"])
        found["mean_latency"] = Decision(verdict if mean.verdict == INCONCLUSIVE else mean.verdict, mean.estimate, True)
    return found


def _is_scattered_by_faults(plan: Plan, replay: Replay) -> bool:
    """Whether ordinary rounds cannot decide a small change, since page faults vary from process to process."""
    if len(replay.log_ratios) < _ROUNDS_BEFORE_KEEPING_MEMORY or replay.rounds[0].generation is None:
        return False
    shares, decision = _fault_shares(replay), decisions(plan, replay).get("latency")
    if not decision or decision.verdict != INCONCLUSIVE or replay.method.keeps_freed_memory or plan.is_under_load:
        return False
    is_one_sided = min(shares) > 0 and fmean(shares) > 1.5 * stdev(shares)  # The faults are then the regression.
    return (
        stdev(shares) > plan.paired["latency"] / 4
        and not is_one_sided
        and abs(math.log(decision.estimate.ratio)) < _SMALL_CHANGE
    )


class _Rounds:
    """The rounds of one pair of sides, by whichever method they turn out to need."""

    def __init__(self, plan: Plan, old: Side, new: Side, progress: Progress) -> None:
        self._plan, self._sides, self._progress = plan, (old, new), progress
        self._single = [side.with_settings(replace(side.subject.settings, threads=1)) for side in self._sides]
        self._tolerance = plan.paired.get("latency", math.inf)
        self._is_too_crowded = self._is_checking = False
        self._overruling: Replay | None = None

    def _can_use_one_thread(self) -> bool:
        threads = {side.subject.settings.thread_count for side in self._sides}
        return len(threads) == 1 and threads != {1} and clock_for(*(side.policy for side in self._single)) is Clock.CPU

    def _status(self, replay: Replay, rounds_left: int) -> Status:
        """The stopping rule. A large slowdown gets the rounds that confirm it, even after the deadline."""
        plan, found, last = self._plan, decisions(self._plan, replay), replay.rounds[-1]
        large = math.log(statistics.large_ratio(self._tolerance))
        forked = sum(each.generation == last.generation for each in replay.rounds)
        slack = 2 * self._tolerance / len(replay.rounds) if forked < _MAX_FORKED_ROUNDS / 2 else 0.0
        may_pass = all(each.estimate.ratio <= 1 + plan.paired[name] + slack for name, each in found.items())
        may_pass &= not plan.is_under_load and _may_pass_on_forks(replay, self._tolerance, slack)
        is_small = abs(fmean(replay.log_ratios)) < _SMALL_CHANGE and not replay.method.in_turn
        is_worth_a_fork = is_small and forked < _FORKS_FOR_A_MEAN and replay.opening_s < _QUICK_OPENING_S
        is_second_opinion = self._is_checking and len(replay.rounds) < _ROUNDS_TO_OVERRULE - 1
        replay.wants_new_processes = forked >= _MAX_FORKED_ROUNDS or not (
            may_pass or is_second_opinion or is_worth_a_fork
        )
        crowded = [each.log_ratio for each in replay.rounds if each.is_crowded and not replay.method.on_one_thread]
        is_crowded = (len(crowded) >= _CROWDED_ROUNDS and rounds_left > 0) or any(each > large for each in crowded)
        self._is_too_crowded = is_crowded and self._can_use_one_thread()
        is_overloaded, lowest = service.is_overloaded(replay), replay.lowest_log_ratios
        is_unconfirmed = sum(each > large for each in lowest) == 1 and len(lowest) < _ROUNDS_FOR_A_LARGE_SLOWDOWN
        if min(lowest) > large and len(lowest) < statistics.MIN_ROUNDS:
            is_unconfirmed |= "latency" in found and found["latency"].verdict == INCONCLUSIVE
        if is_unconfirmed or (is_overloaded and len(replay.rounds) < 2):
            return Status.UNCONFIRMED
        open_ones = [
            name for name, each in found.items() if not each.is_settled and len(replay.rounds) < statistics.MAX_ROUNDS
        ]
        replay.is_hopeless = bool(open_ones) and all(
            statistics.is_hopeless(found[x], plan.paired[x], rounds_left) for x in open_ones
        )
        is_done = (
            not open_ones
            or (open_ones == ["latency"] and _is_at_the_tolerance(replay, self._tolerance))
            or replay.is_hopeless
            or is_overloaded
            or self._is_too_crowded
        )
        return Status.SETTLED if is_done or _is_scattered_by_faults(plan, replay) else Status.OPEN

    def _take(self, method: Method, is_needless: Callable[[Replay], bool] = lambda replay: False) -> Replay:
        _log.info("%s: taking rounds with %s.", self._sides[1].subject.name, method)
        old, new = self._single if method.on_one_thread else self._sides
        sampler = (LoadSampler if self._plan.is_under_load else SerialSampler)(old, new, method)
        return sampler.run(lambda x, left: Status.SETTLED if is_needless(x) else self._status(x, left), self._progress)

    def _second_opinion(self, method: Method, differs: Callable[[Round], bool]) -> Replay | None:
        """Rounds by another method, if they keep contradicting the first. They then take the place of those."""

        def agrees(other: Replay) -> bool:
            return not all(map(differs, other.rounds[:_ROUNDS_TO_OVERRULE]))

        self._is_checking = True
        with off_the_clock():
            other = self._take(method, agrees)
        self._is_checking = False
        return None if agrees(other) else other

    def _by_lone_runs(self, replay: Replay) -> Replay | None:
        """Pairs are short and run at the same time. They miss periodic and late work, and the sides may interfere."""
        runs = [side.lone_run.long_run.samples for side in self._sides if side.lone_run and side.lone_run.long_run]
        if len(runs) < 2 or replay.method.in_turn or self._plan.is_under_load:
            return None
        typical, mean = replay.rounds[0].log_ratio, replay.rounds[0].mean_log_ratio
        limit, mean_limit = (math.log1p(self._plan.paired.get(name, math.inf)) for name in ("latency", "mean_latency"))

        def differs(lone: Round) -> bool:
            is_hidden = lone.log_ratio > max(typical + _HIDDEN, limit)
            is_hidden |= lone.mean_log_ratio > max(mean + _HIDDEN, mean_limit)
            return is_hidden or (typical > limit and lone.log_ratio < min(typical - _INVENTED, limit))

        why = "alternating short batches gave a different ratio from long runs of each side alone"
        is_contradicted = differs(Round(*ratios_of_long_runs(runs[0], runs[1], replay.clock)))
        return self._second_opinion(replay.method._replace(in_turn=why), differs) if is_contradicted else None

    def _is_overruled(self, replay: Replay) -> bool:
        if len(replay.rounds) == 1:
            self._overruling = self._by_lone_runs(replay)
        return self._overruling is not None

    def _confirmed_by_itself(self, replay: Replay) -> Replay:
        """An earlier test of the session may have caused a failure, as by leaving a thread or a setting behind."""
        origin, typical = self._sides[1].subject.program.origin, decisions(self._plan, replay).get("latency")
        if not (origin and origin.scheduler.order.get(origin.test) and typical and typical.verdict == FAIL):
            return replay
        least = min(math.log1p(self._tolerance), math.log(typical.estimate.ratio) / 2)
        by_itself = replay.method._replace(is_only_test=True)
        return self._second_opinion(by_itself, lambda each: each.log_ratio < least) or replay

    def run(self) -> Replay:
        old, new = self._sides
        method = Method(in_turn=interference(old, new))
        try:
            replay = self._take(method, self._is_overruled)
            replay = self._overruling or replay
        except RunnerError as error:
            is_full = error.error_code == OUT_OF_MEMORY and not new.subject.device.is_cpu
            if method.in_turn or not (is_full or (old.lone_run and new.lone_run)):
                raise
            why = (
                "the two sides do not fit on the device together" if is_full else "the test fails beside the other side"
            )
            replay = self._take(method._replace(in_turn=why))
        if self._is_too_crowded:
            single = self._take(replay.method._replace(on_one_thread=True))
            replay = replace(replay, rounds=single.rounds, clock=single.clock, method=single.method)
        if _is_scattered_by_faults(self._plan, replay):
            replay.settling = self._take(replay.method._replace(keeps_freed_memory=True))
        return self._confirmed_by_itself(replay)


def measure(plan: Plan, old: Side, new: Side, progress: Progress) -> Replay:
    return _Rounds(plan, old, new, progress).run()


def replayed_checks(situation: Situation, plan: Plan, replay: Replay) -> list[Check]:
    max_time, checks = situation.settings.max_time, list[Check]()
    advice = _advice(replay, max_time, plan.paired.get("latency", 0), is_under_load=plan.is_under_load)
    if plan.is_under_load:
        return list(service.replayed_checks(plan.paired, replay, advice))
    for metric, (verdict, found, _) in decisions(plan, replay).items():
        current = replay.new.median_s if metric == "latency" else fmean(run.wall_s for run in replay.new.runs)
        notes, tolerance = [advice] if verdict == INCONCLUSIVE else [], plan.paired[metric]
        is_large = statistics.is_large_slowdown(replay.lowest_log_ratios, tolerance)
        if replay.disturbance and not is_large:
            verdict, notes = INCONCLUSIVE, [f"The times cannot be trusted: {replay.disturbance}. Run it again."]
        if metric == "latency" and verdict == FAIL and found.low <= 1 + tolerance and is_large:
            notes.append(
                f"The new side took over {statistics.large_ratio(tolerance):g} times as long in "
                f"{statistics.large_rounds(replay.lowest_log_ratios, tolerance)} of {found.rounds} rounds, which fails "
                "however wide the interval is."
            )
        if not checks:
            notes += _remarks(replay, has_moved=verdict != PASS)
        interval = (found.low, found.high) if math.isfinite(found.high) else None
        old = current / found.ratio  # Derived, so that the row agrees with itself.
        checks.append(
            Check(metric, "baseline", verdict, old, current, found.ratio, tolerance, interval, " ".join(notes))
        )
    return checks


def _advice(replay: Replay, max_time: float, tolerance: float, *, is_under_load: bool) -> str:
    replay = replay.settling or replay
    if replay.is_out_of_budget:
        return "time_budget ran out before a verdict. Raise it, or select fewer tests."
    if replay.is_hopeless:
        return "The rounds scatter too much for this machine to decide. Try a quieter machine or a wider tolerance."
    if len(replay.rounds) >= statistics.MAX_ROUNDS or _is_at_the_tolerance(replay, tolerance):
        return "The change is too near the tolerance for this noise. Try a quieter machine or a wider tolerance."
    wanted = max(2 * max_time, 0 if is_under_load else _CALLS_FOR_A_VERDICT * replay.new.median_s)
    return (
        f"max_time allowed only {plural(len(replay.rounds), 'round')}. Raise it with --nnperf-max-time={wanted:.3g}s."
    )


def _which_clock(replay: Replay, *, has_moved: bool) -> str:
    if replay.clock is Clock.WALL:
        return remarks.WALL_CLOCK
    runs = (replay.old.runs, replay.new.runs)
    old_s, new_s = (fmean(run.own_s - run.cpu_s for run in side) for side in runs)
    notable_s = NOTABLE_SHARE * fmean(run.cpu_s for run in replay.new.runs)
    cpu_change_s = fmean(run.cpu_s for run in replay.new.runs) - fmean(run.cpu_s for run in replay.old.runs)
    if not has_moved or abs(new_s - old_s) <= max(notable_s, abs(cpu_change_s)):  # The figures would explain nothing.
        return remarks.CPU_CLOCK if max(old_s, new_s) <= notable_s else remarks.WALL_CLOCK
    return (
        f"Wall time was compared, less any wait for a core. The time that the call spends asleep, in I/O or on other "
        f"threads went from {format_seconds(max(old_s, 0))} to {format_seconds(max(new_s, 0))}."
    )


def _remarks(replay: Replay, *, has_moved: bool) -> Iterator[str]:
    if replay.method.on_one_thread:
        yield (
            f"The machine was too busy to time {replay.new.threads} threads, so both sides were compared on one. "
            "A change in how well the model uses its threads would not show."
        )
    elif any(each.is_crowded for each in replay.rounds) and replay.new.threads > 1:
        yield f"Its {replay.new.threads} threads often waited for a core, so production may differ."
    if replay.stops_spinning:
        yield "Idle threads did not spin, as they do in production. nnperf.serve includes that cost."
    if replay.method.in_turn:
        yield f"Each round ran one side after the other, since {replay.method.in_turn}."
    if replay.method.is_only_test:
        yield "It was slower after the tests before it, and so was judged by itself."
    if replay.settling:
        yield "Page faults scattered the rounds, so the ratio is from further rounds that kept freed memory."
    if replay.throttled_rounds and not replay.disturbance:
        yield f"The device lowered its clock in {plural(replay.throttled_rounds, 'round')}, which do not count."
    if replay.measures_waiting:
        yield _which_clock(replay, has_moved=has_moved)
    if replay.old.runtime != replay.new.runtime:
        yield f"{describe_runtime(replay.old.runtime)} ran the old side, and {replay.new.runtime} the new."


def _unchanged_check(situation: Situation, plan: Plan, current: float | None) -> Check:
    """The latency check of a subject that is the recorded one. It has no ratio, since nothing was compared."""
    if plan.drift is Drift.NO_STORED_TIME:
        return Check.not_compared("latency", *drift.no_stored_time(situation), current)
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
    note = f'{lack} Record on this machine, or set tolerance={{"latency": "off"}}. {gap.fix}'
    return (
        Check("latency", "baseline", MISSING, None, current, note=note) if plan.latency is Latency.NO_OLD_TIME else None
    )
