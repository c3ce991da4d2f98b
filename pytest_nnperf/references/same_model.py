"""The old side of a subject that is still the recorded model: the subject itself, as it was set up then."""

from __future__ import annotations

from dataclasses import replace

from ..core.results import Result
from ..core.settings import Settings
from ..subjects.base import Side
from .baseline.document import Baseline
from .reference import OldSide, Reference

UNCHANGED = "The model, its inputs and its settings are unchanged, so there was no replay."


def recorded_settings(baseline: Baseline, today: Settings) -> Settings:
    """The settings that the old side runs with."""
    return today.as_recorded(today.committed() | baseline.committed)


def old_side(baseline: Baseline, counts: Result, new: Side, unchanged: str) -> OldSide:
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
        same = replace(reference.old, is_same_model=True, unchanged=UNCHANGED, has_same_outputs=True)
        reference = replace(reference, old=same)
    return replace(reference, has_same_graph=before.graph_sha256 == after.graph_sha256)
