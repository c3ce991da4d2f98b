"""Which checks to make, and against what. Nothing here runs or reads anything."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ..core.checks import FAIL, PASS, Check
from ..core.metrics import METRICS, OF_PHASES, Budget, Rule
from ..core.results import Result
from ..core.settings import Settings
from ..references.baseline.document import Baseline, StoredTime
from ..references.kinds import Damaged, NoOldCode, NoTwin, Other, Recorded, Reference, SameCode
from ..subjects.base import Identity, Side
from . import counts, starts

_SLOW_TO_OPEN_BYTES = 32 << 20


@dataclass(frozen=True)
class Situation:
    """Everything that is known before anything is timed."""

    counts: Result
    settings: Settings
    reference: Reference
    budgets: tuple[Budget, ...] = ()
    timed: bool = True
    identity: Identity | None = None
    """This and the two below are needed only beside a baseline."""
    machine: str = ""
    runtime: str = ""
    is_updating: bool = False
    is_reported: bool = False
    """Whether the result may become a page, which shows its start-up and memory, and the limits of its device."""

    def budget(self, metric: str) -> Budget | None:
        return next((each for each in self.budgets if each.metric.name == metric), None)

    def wants(self, metric: str) -> bool:
        """Whether the metric's check is on."""
        return self.settings.tolerance[metric] is not None

    @property
    def old_counts(self) -> Result | None:
        return self.reference.counts if isinstance(self.reference, Other | Recorded) else None

    @property
    def baseline(self) -> Baseline | None:
        return self.reference.baseline if isinstance(self.reference, Recorded) else None

    @property
    def recorded_side(self) -> Side | NoTwin | Damaged | SameCode | NoOldCode | None:
        return self.reference.old if isinstance(self.reference, Recorded) else None

    @property
    def old_settings(self) -> Settings:
        if isinstance(self.reference, Other):
            return self.reference.settings or self.settings
        committed = self.baseline.committed if self.baseline else None
        return self.settings if committed is None else self.settings.as_recorded(committed)

    @property
    def has_recorded_graph(self) -> bool:
        return bool(self.baseline and self.identity and self.baseline.graph_sha256 == self.identity.graph_sha256)

    @property
    def has_recorded_weights(self) -> bool:
        """Whether the subject is the very model that was recorded."""
        baseline, identity = self.baseline, self.identity
        if isinstance(self.recorded_side, SameCode):
            return True
        if not (baseline and identity and self.has_recorded_graph and baseline.weights_sha256):
            return False
        same_layout = baseline.external_data in (None, identity.external_data)
        return same_layout and baseline.weights_sha256 == identity.weights_sha256

    @property
    def has_untimed_code(self) -> bool:
        return isinstance(self.recorded_side, SameCode) and bool(self.recorded_side.untimed)

    def without_old_side(self, why: NoTwin | NoOldCode) -> Situation:
        assert isinstance(self.reference, Recorded)
        return replace(self, reference=replace(self.reference, old=why))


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
    SAME_MODEL = auto()
    """There is neither a twin nor a stored time, but the model is the recorded one."""
    NO_OLD_TIME = auto()
    OLD_SIDE_MISSING = auto()
    """The twin is damaged, or a call's old code cannot be had."""


class Drift(Enum):
    NOT_WANTED = auto()
    COMPARED = auto()
    NO_STORED_TIME = auto()
    """The runtime has changed, and nothing shows how fast the old one was here."""


class OldSide(Enum):
    """What runs as the old side."""

    NOTHING = auto()
    REFERENCE = auto()
    """The other subject, the twin, or the old code."""
    ITSELF = auto()
    """The model is the recorded one, so it runs again as it was set up then."""


class Parity(Enum):
    NOT_WANTED = auto()
    COMPARED = auto()
    SAME_CODE = auto()
    NO_OLD_VALUES = auto()


@dataclass(frozen=True)
class Plan:
    exact_checks: tuple[Check, ...] = ()
    """The checks against the reference that need no measuring."""
    latency: Latency = Latency.NOT_WANTED
    old_side: OldSide = OldSide.NOTHING
    paired: Mapping[str, float] = field(default_factory=dict)
    """The tolerance of each metric that is measured on both sides."""
    twin_factors: Mapping[str, float] = field(default_factory=dict)
    drift: Drift = Drift.NOT_WANTED
    stored: StoredTime | None = None
    """This machine's time in the baseline."""
    checks_finite: bool = False
    parity: Parity = Parity.NOT_WANTED
    profiles_old_side: bool = False
    """Whether it is known already that there is a change to explain."""
    reuses_profiling_session: bool = False
    """Whether its times are only to be shown, and opening it a second time for them would be slow."""
    may_go_untimed: bool = False
    """Whether the counts are enough if the subject cannot run here."""


def plan(situation: Situation) -> Plan:
    reference = situation.reference
    if isinstance(reference, Other):
        return _against_other(situation, reference)
    planned = _against_baseline(situation, reference) if isinstance(reference, Recorded) else Plan()
    return replace(
        planned,
        reuses_profiling_session=_reuses_profiling_session(situation, planned),
        may_go_untimed=_may_go_untimed(situation),
    )


def _has_measured_budget(situation: Situation) -> bool:
    return any(budget.metric.rule is not Rule.EXACT for budget in situation.budgets)


def _reuses_profiling_session(situation: Situation, planned: Plan) -> bool:
    settings = situation.settings
    is_judged = (
        planned.latency is not Latency.UNCHANGED
        or planned.drift is Drift.COMPARED
        or planned.checks_finite
        or _has_measured_budget(situation)
    )
    is_asked_for = settings.runs or settings.warmup is not None or settings.delay
    is_kept = situation.is_updating or situation.is_reported
    is_kept |= situation.counts.kv_cache_bytes is not None  # A generation's profile is not of its loop.
    return situation.counts.weight_bytes > _SLOW_TO_OPEN_BYTES and not (is_judged or is_asked_for or is_kept)


def _may_go_untimed(situation: Situation) -> bool:
    """A model that ran when it was recorded must still run, until an update says otherwise."""
    tolerance, baseline = situation.settings.tolerance, situation.baseline
    wants_time = tolerance["latency"] is not None or tolerance["drift"] is not None
    wants_time |= _has_measured_budget(situation)
    return not wants_time and (situation.is_updating or not (baseline and baseline.times))


def _paired(settings: Settings) -> dict[str, float]:
    """With latency off, the other times are off too, unless the user has named them."""
    found = {}
    for name, metric in METRICS.items():
        follows_latency = name in ("mean_latency", "startup") and not settings.names_tolerance(name)
        is_off = follows_latency and settings.tolerance["latency"] is None
        is_off |= name in OF_PHASES.values()
        if metric.rule is Rule.PAIRED and not is_off and (tolerance := settings.tolerance[name]) is not None:
            found[name] = tolerance
    return found


def _against_other(situation: Situation, other: Other) -> Plan:
    settings, inputs = (
        situation.settings,
        counts.inputs_check(other.counts, situation.counts, by_name=other.is_of_the_same_kind),
    )
    checks = (*filter(None, [inputs]), *counts.against_reference(other.counts, situation.counts, settings, {}))
    checks_finite = settings.tolerance["finite"] is not None
    if other.baselines and checks_finite:  # Drawn weights do not show what the real ones give.
        before, after = (each.finite for each in other.baselines)
        checks += (starts.finite_check(before, after),) if before and after and not inputs else ()
    parity = Parity.COMPARED if other.side else Parity.NO_OLD_VALUES
    planned = Plan(checks, parity=parity if settings.parity and not inputs else Parity.NOT_WANTED)
    if other.side is None:
        return planned
    planned = replace(planned, old_side=OldSide.REFERENCE)
    if not situation.timed:
        return planned
    paired = _paired(settings)
    return replace(
        planned,
        latency=Latency.REPLAYED if "latency" in paired else Latency.NOT_WANTED,
        paired=paired,
        twin_factors=_between_twins(*other.baselines) if other.baselines else {},
        checks_finite=checks_finite and not other.baselines,
        profiles_old_side=True,
    )


def _between_twins(old: Baseline, new: Baseline) -> dict[str, float]:
    """The factors were measured at different times, so they may excuse a rise, and never make one."""
    names = old.twin_factors | new.twin_factors
    return {name: max(1, old.twin_factors.get(name, 1) / (new.twin_factors.get(name) or 1)) for name in names}


def _outputs_check(situation: Situation, baseline: Baseline) -> Check | None:
    """A failure if other outputs are asked for, so that dropping one cannot hide the growth of another."""
    before, after = (
        ", ".join(sorted(each.name for each in side.outputs)) for side in (baseline.counts, situation.counts)
    )
    if set(baseline.settings.outputs) == set(situation.settings.outputs) or before == after:
        return None
    note = f"The outputs computed were {before}. Now they are {after}."
    return Check("outputs", "baseline", FAIL, before, after, note=note)


def _against_baseline(situation: Situation, recorded: Recorded) -> Plan:
    settings, baseline = situation.settings, recorded.baseline
    found = counts.inputs_check(recorded.counts, situation.counts), _outputs_check(situation, baseline)
    mismatches = [check for check in found if check]
    checks = (*mismatches, *counts.against_reference(recorded.counts, situation.counts, settings, recorded.ungated))
    if recorded.not_comparable:
        checks = tuple(counts.not_compared(check, recorded.not_comparable) for check in checks)
    if mismatches:
        return Plan(checks, Latency.NOT_COMPARABLE)
    stored = baseline.times.get(situation.machine)
    if isinstance(recorded.old, Damaged):
        return Plan(checks, Latency.OLD_SIDE_MISSING, stored=stored)
    is_unchanged, parity = _is_unchanged(situation, baseline), _parity(settings, recorded)
    wants_old_side = (_paired(settings) and not is_unchanged) or parity is Parity.COMPARED
    old_side = _old_side(situation, recorded) if wants_old_side else OldSide.NOTHING
    latency = _latency(situation, old_side, stored, is_unchanged)
    is_edited = not situation.has_recorded_graph or any(check.verdict != PASS for check in checks)
    runs_differently = bool(settings.baseline_python) or situation.old_settings.running() != settings.running()
    return Plan(
        exact_checks=checks,
        latency=latency,
        old_side=old_side,
        paired={} if is_unchanged or old_side is OldSide.NOTHING else _paired(settings),
        twin_factors=baseline.twin_factors if old_side is OldSide.REFERENCE else {},
        drift=_drift(situation, baseline, stored, latency),
        stored=stored,
        checks_finite=settings.tolerance["finite"] is not None
        and not (is_unchanged and baseline.runtime == situation.runtime),
        parity=Parity.NO_OLD_VALUES if parity is Parity.COMPARED and old_side is OldSide.NOTHING else parity,
        profiles_old_side=is_edited or runs_differently,
    )


def _parity(settings: Settings, recorded: Recorded) -> Parity:
    if not settings.parity:
        return Parity.NOT_WANTED
    if isinstance(recorded.old, SameCode):
        return Parity.SAME_CODE
    return Parity.COMPARED if recorded.baseline.twin == "exact" or recorded.baseline.code else Parity.NO_OLD_VALUES


def _is_unchanged(situation: Situation, baseline: Baseline) -> bool:
    """Whether a replay would run the same thing twice. Without `baseline_python`, both get today's runtime."""
    assert situation.identity
    if isinstance(situation.recorded_side, SameCode):
        return situation.old_settings.running() == situation.settings.running()
    return (
        situation.has_recorded_weights
        and baseline.inputs_sha256 == situation.identity.inputs_sha256
        and situation.old_settings.running() == situation.settings.running()
        and not situation.settings.baseline_python
    )


def _old_side(situation: Situation, recorded: Recorded) -> OldSide:
    knows_how_it_ran = recorded.baseline.committed is not None or situation.settings.baseline_python
    if situation.has_recorded_weights and knows_how_it_ran:
        return OldSide.ITSELF
    return OldSide.REFERENCE if isinstance(recorded.old, Side) else OldSide.NOTHING


def _latency(situation: Situation, old_side: OldSide, stored: StoredTime | None, is_unchanged: bool) -> Latency:
    if situation.settings.tolerance["latency"] is None:
        return Latency.NOT_WANTED
    if is_unchanged:
        return Latency.UNCHANGED
    if old_side is not OldSide.NOTHING:
        return Latency.REPLAYED
    if isinstance(situation.recorded_side, NoOldCode):
        return Latency.OLD_SIDE_MISSING
    if stored:
        return Latency.BY_STORED_TIME
    return Latency.SAME_MODEL if situation.has_recorded_weights else Latency.NO_OLD_TIME


def _drift(situation: Situation, baseline: Baseline, stored: StoredTime | None, latency: Latency) -> Drift:
    if situation.settings.tolerance["drift"] is None:
        return Drift.NOT_WANTED
    if stored:
        is_needed = latency is Latency.BY_STORED_TIME or stored.runtime != situation.runtime
        is_needed |= situation.has_untimed_code and latency is not Latency.NOT_WANTED
        return Drift.COMPARED if is_needed else Drift.NOT_WANTED
    replay_sees_it = latency is Latency.REPLAYED and situation.settings.baseline_python
    return Drift.NO_STORED_TIME if baseline.runtime != situation.runtime and not replay_sees_it else Drift.NOT_WANTED
