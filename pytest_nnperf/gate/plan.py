"""Which checks to make, and against what. Nothing here runs or reads anything.

A twin is the stand-in for an old model that a baseline stores: its graph, with weights drawn at random.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ..core.checks import FAIL, PASS, Check
from ..core.metrics import METRICS, PHASE_METRICS, SERVICE_METRICS, Budget, Rule
from ..core.results import Result
from ..core.settings import Settings
from ..references.baseline.document import Baseline, StoredTime
from ..references.reference import InputMatch, OldOutputs, OldSide, Reference
from ..subjects.base import Untimeable
from .checks import counts, finite

_SLOW_TO_OPEN_BYTES = 32 << 20
_LEADERS = {
    **dict.fromkeys(("mean_latency", "startup", "compile_time"), "latency"),
    **dict.fromkeys(("peak_device_bytes", "leak_bytes"), "peak_rss_bytes"),
}


@dataclass(frozen=True)
class Situation:
    """Everything that is known before anything is timed."""

    counts: Result
    settings: Settings
    reference: Reference
    budgets: tuple[Budget, ...] = ()
    timed: bool = True
    machine: str = ""
    """This machine's key among a baseline's stored times. Like the runtime's version, it is empty with no baseline."""
    runtime: str = ""
    on_accelerator: bool = False
    untimeable: Untimeable | None = None
    """Set if timing was asked for and is impossible. `timed` is then False."""
    draws: tuple[Result, ...] = ()
    """The counts under other seeds, for a random model whose counts differ from the reference's."""
    is_updating: bool = False
    is_reported: bool = False
    """Whether the result may become an HTML report."""
    needs_full_profile: bool = False
    """Whether its start-up, its memory and the limits of its device are shown, as in an HTML report."""

    def budget(self, metric: str) -> Budget | None:
        return next((each for each in self.budgets if each.metric.name == metric), None)

    @property
    def timed_budgets(self) -> list[Budget]:
        """The budgets that are checked by timing the subject by itself."""
        return [each for each in self.budgets if each.metric.name in ("latency", "throughput", "peak_rss_bytes")]

    def wants(self, metric: str) -> bool:
        """Whether the metric's check is on."""
        return self.settings.tolerance[metric] is not None

    @property
    def old(self) -> OldSide:
        return self.reference.old

    @property
    def baseline(self) -> Baseline | None:
        return self.reference.file.baseline

    @property
    def old_settings(self) -> Settings:
        return self.reference.settings or self.settings


class Latency(Enum):
    """How latency is compared, or why it is not."""

    NOT_WANTED = auto()
    NOT_COMPARABLE = auto()
    """The two sides compute different things."""
    UNCHANGED = auto()
    """Both sides would be the same in every way, so it passes with no replay."""
    REPLAYED = auto()
    BY_STORED_TIME = auto()
    """There is no twin, and `drift` stands in."""
    NO_OLD_TIME = auto()
    OLD_SIDE_MISSING = auto()
    """The twin is damaged, or a call's old code cannot be had."""


class Drift(Enum):
    """Whether today's time is compared with the one that this machine has stored in the baseline."""

    NOT_WANTED = auto()
    """The check is off, or a replay makes it needless."""
    COMPARED = auto()
    NO_STORED_TIME = auto()
    """The runtime has changed, and nothing shows how fast the old one was here."""


class Parity(Enum):
    """Whether the old and the new side's output values are compared."""

    NOT_WANTED = auto()
    COMPARED = auto()
    SAME_OUTPUTS = auto()
    NO_OLD_VALUES = auto()


@dataclass(frozen=True)
class Plan:
    exact_checks: tuple[Check, ...] = ()
    """The checks against the reference that need no measuring."""
    latency: Latency = Latency.NOT_WANTED
    is_under_load: bool = False
    runs_old_side: bool = False
    paired: Mapping[str, float] = field(default_factory=dict)
    """The tolerance of each metric that is measured on both sides."""
    drift: Drift = Drift.NOT_WANTED
    stored: StoredTime | None = None
    """This machine's time in the baseline."""
    checks_finite: bool = False
    parity: Parity = Parity.NOT_WANTED
    profiles_old_side: bool = False
    """Whether it is known already that there is a change to explain."""
    reuses_profiling_session: bool = False
    """Whether the profiler's session is timed too. It is for a large model whose times are only displayed."""
    may_go_untimed: bool = False
    """Whether the counts are enough if the subject cannot run here."""


def plan(situation: Situation) -> Plan:
    planned = _comparison(situation, old_counts) if (old_counts := situation.reference.counts) else Plan()
    planned = replace(planned, is_under_load=bool(situation.counts.service))
    if old_counts and not situation.baseline:  # Two subjects were given, and both must run.
        return planned
    reuses_session, may_go_untimed = _reuses_profiling_session(situation, planned), _may_go_untimed(situation)
    return replace(planned, reuses_profiling_session=reuses_session, may_go_untimed=may_go_untimed)


def _comparison(situation: Situation, old_counts: Result) -> Plan:
    settings, reference, baseline, old = situation.settings, situation.reference, situation.baseline, situation.old
    inputs = counts.inputs_check(old_counts, situation.counts, by_name=reference.inputs is InputMatch.BY_NAME)
    inputs = None if reference.inputs is InputMatch.NONE else inputs
    mismatches = [check for check in (inputs, baseline and _outputs_check(situation, baseline)) if check]
    checks = (*mismatches, *counts.against_reference(old_counts, situation.counts, settings, reference.ungated))
    if not (situation.on_accelerator or settings.target or settings.names_tolerance("host_syncs")):
        checks = tuple(check for check in checks if check.metric != "host_syncs")
    if draws := situation.draws:
        checks = tuple(counts.allowing_for_draws(x, situation.counts, draws) if x.moved else x for x in checks)
    if reference.twins_finite and all(reference.twins_finite) and situation.wants("finite") and not mismatches:
        checks += (finite.check(*reference.twins_finite),)
    if mismatches and baseline:
        return Plan(checks, Latency.NOT_COMPARABLE)
    stored = baseline.times.get(situation.machine) if baseline else None
    if reference.file.is_damaged:
        return Plan(checks, Latency.OLD_SIDE_MISSING, stored=stored)
    parity = _parity(old) if settings.parity and not mismatches else Parity.NOT_WANTED
    if not (situation.timed and (old.side or old.gap)):
        return Plan(checks, runs_old_side=bool(old.side), parity=parity)
    paired, latency = _paired(situation) if old.side and not old.unchanged else {}, _latency(situation, stored)
    is_edited = not reference.has_same_graph or any(check.verdict != PASS for check in checks)
    has_other_settings = situation.old_settings.execution_settings() != settings.execution_settings()
    has_recorded_packages = not old.differences.outdated and (baseline or situation).runtime == situation.runtime
    gives_recorded_outputs = old.unchanged and has_recorded_packages
    return Plan(
        exact_checks=checks,
        latency=latency,
        runs_old_side=bool(paired) or parity is Parity.COMPARED or not (baseline or old.unchanged),
        paired=paired,
        drift=_drift(situation, baseline, stored, latency) if baseline else Drift.NOT_WANTED,
        stored=stored,
        checks_finite=situation.wants("finite") and not gives_recorded_outputs and not reference.twins_finite,
        parity=parity,
        profiles_old_side=is_edited or has_other_settings or old.differences.has_own_packages,
    )


def _has_measured_budget(situation: Situation) -> bool:
    return any(budget.metric.rule is not Rule.EXACT for budget in situation.budgets)


def _reuses_profiling_session(situation: Situation, planned: Plan) -> bool:
    settings = situation.settings
    affects_verdict = (
        planned.latency is not Latency.UNCHANGED or planned.drift is Drift.COMPARED or planned.checks_finite
    )
    is_requested = settings.runs or settings.warmup is not None or settings.delay or _has_measured_budget(situation)
    is_saved = situation.is_updating or situation.needs_full_profile or planned.is_under_load
    return situation.counts.weight_bytes > _SLOW_TO_OPEN_BYTES and not (affects_verdict or is_requested or is_saved)


def _may_go_untimed(situation: Situation) -> bool:
    """Whether no time is needed. A model that ran when it was recorded must still run, until an update."""
    wants_time = situation.wants("latency") or situation.wants("drift") or _has_measured_budget(situation)
    return not wants_time and (situation.is_updating or not (situation.baseline and situation.baseline.times))


def _paired(situation: Situation) -> dict[str, float]:
    """The tolerance of each paired metric that is on. One with no explicit tolerance is off if its leader is."""
    paired, settings = {}, situation.settings
    for name, metric in METRICS.items():
        is_off = name in _LEADERS and not settings.names_tolerance(name) and settings.tolerance[_LEADERS[name]] is None
        is_off |= name in (*PHASE_METRICS.values(), "throughput")  # These are decided as `latency`.
        is_off |= name in SERVICE_METRICS and not situation.counts.service
        if metric.rule is Rule.PAIRED and not is_off and (tolerance := settings.tolerance[name]) is not None:
            paired[name] = tolerance
    return paired


def _outputs_check(situation: Situation, baseline: Baseline) -> Check | None:
    """A failure if other outputs are asked for, so that dropping one cannot hide the growth of another."""
    before, after = (
        ", ".join(sorted(each.name for each in side.outputs)) for side in (baseline.counts, situation.counts)
    )
    if set(baseline.settings.outputs) == set(situation.settings.outputs) or before == after:
        return None
    note = f"The outputs computed were {before}. Now they are {after}."
    return Check("outputs", "baseline", FAIL, before, after, note=note)


def _parity(old: OldSide) -> Parity:
    if old.outputs is OldOutputs.SAME:
        return Parity.SAME_OUTPUTS
    return Parity.COMPARED if old.side and old.outputs is OldOutputs.REAL else Parity.NO_OLD_VALUES


def _latency(situation: Situation, stored: StoredTime | None) -> Latency:
    old = situation.old
    if not situation.wants("latency"):
        return Latency.NOT_WANTED
    if old.unchanged:
        return Latency.UNCHANGED
    if not old.gap:
        return Latency.REPLAYED
    if not old.gap.allows_stored_time:
        return Latency.OLD_SIDE_MISSING
    return Latency.BY_STORED_TIME if stored else Latency.NO_OLD_TIME


def _drift(situation: Situation, baseline: Baseline, stored: StoredTime | None, latency: Latency) -> Drift:
    if not situation.wants("drift"):
        return Drift.NOT_WANTED
    replays_old_runtime = latency is Latency.REPLAYED and situation.old.differences.has_own_packages
    is_upgraded = (stored or baseline).runtime != situation.runtime and not replays_old_runtime
    is_incomplete = situation.old.not_reproduced and latency is not Latency.NOT_WANTED
    if not stored:
        return Drift.NO_STORED_TIME if is_upgraded and not is_incomplete else Drift.NOT_WANTED
    return Drift.COMPARED if is_upgraded or is_incomplete or latency is Latency.BY_STORED_TIME else Drift.NOT_WANTED
