"""Which checks to make, and against what. Nothing here runs or reads anything."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from ..core.checks import FAIL, PASS, Check
from ..core.metrics import Budget
from ..core.results import Result
from ..core.settings import Settings
from ..references.baseline.document import Baseline, StoredTime
from ..references.kinds import Damaged, NoTwin, Other, Recorded, Reference
from ..subjects.base import Identity
from . import counts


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

    def budget(self, metric: str) -> Budget | None:
        return next((each for each in self.budgets if each.metric.name == metric), None)

    @property
    def old_counts(self) -> Result | None:
        return self.reference.counts if isinstance(self.reference, Other | Recorded) else None

    @property
    def baseline(self) -> Baseline | None:
        return self.reference.baseline if isinstance(self.reference, Recorded) else None

    @property
    def old_settings(self) -> Settings:
        committed = self.baseline.committed if self.baseline else None
        return self.settings if committed is None else self.settings.as_recorded(committed)

    @property
    def has_recorded_graph(self) -> bool:
        return bool(self.baseline and self.identity and self.baseline.graph_sha256 == self.identity.graph_sha256)

    @property
    def has_recorded_weights(self) -> bool:
        """Whether the subject is the very model that was recorded."""
        baseline, identity = self.baseline, self.identity
        if not (baseline and identity and self.has_recorded_graph and baseline.weights_sha256):
            return False
        same_layout = baseline.external_data in (None, identity.external_data)
        return same_layout and baseline.weights_sha256 == identity.weights_sha256

    def without_twin(self, reason: str) -> Situation:
        assert isinstance(self.reference, Recorded)
        return replace(self, reference=replace(self.reference, twin=NoTwin(reason)))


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
    TWIN_DAMAGED = auto()


class Drift(Enum):
    NOT_WANTED = auto()
    COMPARED = auto()
    NO_STORED_TIME = auto()
    """The runtime has changed, and nothing shows how fast the old one was here."""


class OldSide(Enum):
    """What runs as the old side."""

    NOTHING = auto()
    REFERENCE = auto()
    """The other subject, or the twin."""
    ITSELF = auto()
    """The model is the recorded one, so it runs again as it was set up then."""


@dataclass(frozen=True)
class Plan:
    exact_checks: tuple[Check, ...] = ()
    """The checks against the reference that need no measuring."""
    latency: Latency = Latency.NOT_WANTED
    old_side: OldSide = OldSide.NOTHING
    drift: Drift = Drift.NOT_WANTED
    stored: StoredTime | None = None
    """This machine's time in the baseline."""
    profiles_old_side: bool = False
    """Whether it is known already that there is a change to explain."""


def plan(situation: Situation) -> Plan:
    reference = situation.reference
    if isinstance(reference, Other):
        return _against_other(situation, reference)
    if isinstance(reference, Recorded):
        return _against_baseline(situation, reference)
    return Plan()


def _against_other(situation: Situation, other: Other) -> Plan:
    inputs = counts.inputs_check(other.counts, situation.counts)
    checks = (
        *filter(None, [inputs]),
        *counts.against_reference(other.counts, situation.counts, situation.settings, {}),
    )
    if other.side is None or not situation.timed:
        return Plan(checks)
    latency = Latency.NOT_WANTED if situation.settings.tolerance["latency"] is None else Latency.REPLAYED
    return Plan(checks, latency, OldSide.REFERENCE, profiles_old_side=True)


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
    if mismatches:
        return Plan(checks, Latency.NOT_COMPARABLE)
    stored = baseline.times.get(situation.machine)
    if isinstance(recorded.twin, Damaged):
        return Plan(checks, Latency.TWIN_DAMAGED, stored=stored)
    latency, old_side = _latency(situation, recorded, stored)
    is_edited = not situation.has_recorded_graph or any(check.verdict != PASS for check in checks)
    runs_differently = bool(settings.baseline_python) or situation.old_settings.running() != settings.running()
    return Plan(
        checks, latency, old_side, _drift(situation, baseline, stored, latency), stored, is_edited or runs_differently
    )


def _is_unchanged(situation: Situation, baseline: Baseline) -> bool:
    assert situation.identity
    return (
        situation.has_recorded_weights
        and baseline.inputs_sha256 == situation.identity.inputs_sha256
        and situation.old_settings.running() == situation.settings.running()
        and baseline.runtime == situation.runtime
        and not situation.settings.baseline_python
    )


def _latency(situation: Situation, recorded: Recorded, stored: StoredTime | None) -> tuple[Latency, OldSide]:
    if situation.settings.tolerance["latency"] is None:
        return Latency.NOT_WANTED, OldSide.NOTHING
    if _is_unchanged(situation, recorded.baseline):
        return Latency.UNCHANGED, OldSide.NOTHING
    knows_how_it_ran = recorded.baseline.committed is not None or situation.settings.baseline_python
    if situation.has_recorded_weights and knows_how_it_ran:
        return Latency.REPLAYED, OldSide.ITSELF
    if not isinstance(recorded.twin, NoTwin):
        return Latency.REPLAYED, OldSide.REFERENCE
    if stored:
        return Latency.BY_STORED_TIME, OldSide.NOTHING
    return Latency.SAME_MODEL if situation.has_recorded_weights else Latency.NO_OLD_TIME, OldSide.NOTHING


def _drift(situation: Situation, baseline: Baseline, stored: StoredTime | None, latency: Latency) -> Drift:
    if situation.settings.tolerance["drift"] is None:
        return Drift.NOT_WANTED
    if stored:
        is_needed = latency is Latency.BY_STORED_TIME or stored.runtime != situation.runtime
        return Drift.COMPARED if is_needed else Drift.NOT_WANTED
    replay_sees_it = latency is Latency.REPLAYED and situation.settings.baseline_python
    return Drift.NO_STORED_TIME if baseline.runtime != situation.runtime and not replay_sees_it else Drift.NOT_WANTED
