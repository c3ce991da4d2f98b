"""The recorded model as an old side: the subject itself, as it was set up then, if it is unchanged, or else a twin."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass, replace

from ..core.errors import NnperfError
from ..core.files import slow_digest
from ..core.results import Result
from ..core.settings import Settings
from ..measure.worker import start_worker
from ..subjects.base import Identity, Side
from .baseline.document import Baseline
from .reference import CAUSE, Gap, OldOutputs, OldSide, Reference

UNCHANGED = "The model, its inputs and its settings are unchanged, so there was no replay of the old model."
_OF_NO_ARRAYS = "8e1a4"
"""The `inputs_digest` of most baselines, whose inputs are all generated. Computing it takes 50 ms."""


def recorded_settings(baseline: Baseline, today: Settings) -> Settings:
    """The settings that the old side runs with."""
    return today.as_recorded(today.committed() | baseline.committed)


def same_model(baseline: Baseline, counts: Result, new: Side, unchanged: str) -> OldSide:
    """`unchanged` is what to say if the settings are the recorded ones too. Leave it empty if the inputs differ."""
    today = new.subject.settings
    then = recorded_settings(baseline, today)
    # A setting may show in the ops, as that of a shared cache does.
    counts = counts if len(counts.ops) == len(new.counts.ops) else new.counts
    itself = new.with_settings(then)._replace(counts=counts)
    is_unchanged = then.execution_settings() == today.execution_settings()
    return OldSide(itself, is_same_model=True, unchanged=unchanged if is_unchanged else "")


def recognised(reference: Reference, new: Side) -> Reference:
    """Notes what an old side that was run has in common with the new one. Equal graphs of two calls prove nothing."""
    old = reference.old.side
    assert old
    before, after = (side.subject.identify(side.case) for side in (old, new))
    runs_alike = old.subject.settings.execution_settings() == new.subject.settings.execution_settings()
    if before == after and after.weights_sha256 and runs_alike:
        same = replace(reference.old, is_same_model=True, unchanged=UNCHANGED, outputs=OldOutputs.SAME)
        reference = replace(reference, old=same)
    return replace(reference, has_same_graph=before.graph_sha256 == after.graph_sha256)


def no_twin(reason: str) -> OldSide:
    fix = 'For a paired verdict, record it with twin="exact", or pass the old model as reference=.'
    return OldSide(gap=Gap(f"there is no validated twin ({reason})", fix, allows_stored_time=True))


@dataclass(frozen=True)
class TwinSide(OldSide):
    def with_details(self, counts: Result) -> Result:
        """Adds the bytes that are alive at each op, by counting the twin."""
        if not self.side or counts.depends_on_values or any(op.live_bytes for op in counts.ops):
            return counts
        with contextlib.suppress(NnperfError):
            counted = self.side.subject.count(self.side.case, start_worker)
            if (counted.inputs, len(counted.ops)) == (counts.inputs, len(counts.ops)):
                pairs = zip(counts.ops, counted.ops, strict=True)
                return replace(counts, ops=tuple(replace(op, live_bytes=fresh.live_bytes) for op, fresh in pairs))
        return counts


def inputs_digest(identity: Identity) -> str | None:
    """The digest of the input arrays as a baseline holds it. They may be as short as a few token ids."""
    if identity.inputs_sha256 == hashlib.sha256().hexdigest():
        return _OF_NO_ARRAYS
    return identity.inputs_sha256 and slow_digest(identity.inputs_sha256, "inputs")


def has_recorded_model(baseline: Baseline, identity: Identity) -> bool:
    return bool(
        baseline.weights_sha256
        and (baseline.graph_sha256, baseline.weights_sha256) == (identity.graph_sha256, identity.weights_sha256)
        and baseline.external_data in (None, identity.external_data)
    )


def twin_or_same_model(baseline: Baseline, counts: Result, twin: Side | None, new: Side, identity: Identity) -> OldSide:
    """Chooses what runs beside `new`. Nothing here runs or reads anything."""
    outputs = OldOutputs.REAL if baseline.twin == "exact" else OldOutputs.DRAWN
    if has_recorded_model(baseline, identity):
        unchanged = UNCHANGED if baseline.inputs_digest == inputs_digest(identity) else ""
        return replace(same_model(baseline, counts, new, unchanged), outputs=outputs)
    if twin is None:
        reason = baseline.no_twin_reason or f"it was recorded {'from a call' if baseline.code else 'without one'}"
        return no_twin(reason)
    # With baseline_python, that is the likelier cause of a twin that does not run.
    fallback = None if new.subject.settings.baseline_python else no_twin(f"it does not run here: {CAUSE}")
    return TwinSide(twin._replace(counts=counts), fallback=fallback, outputs=outputs, factors=baseline.twin_factors)
