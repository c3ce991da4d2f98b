"""Checks that would fail, and should not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Check
from ...core.metrics import COUNTS, METRICS
from ...core.results import Result
from ...core.units import format_bytes
from ..plan import Situation
from . import counts

_NEGLIGIBLE = {
    **dict.fromkeys(("flops", "elementwise_flops"), (10**6, "1 MFLOP")),
    **{metric.name: (1 << 20, "1 MiB") for metric in COUNTS if metric.name.endswith("_bytes")},
}
"""For each count, the growth below which a measured gain outweighs it."""


def _why_a_proxy_yields(check: Check, checks: Sequence[Check], old: Result, new: Result) -> str | None:
    if check.metric == "elementwise_flops":
        latency = next((each for each in checks if each.metric == "latency" and each.interval), None)
        if latency and latency.verdict in (PASS, IMPROVED):
            return "There are more elementwise FLOPs, but the model is no slower: the runtime fuses or hides them."
    if check.metric == "peak_activation_bytes" and old.profile and new.profile and check.tolerance is not None:
        before, after = old.profile.arena_peak_bytes, new.profile.arena_peak_bytes
        if before is not None and after is not None and counts.within(after, before, check.tolerance) != FAIL:
            peaks = f"{format_bytes(before)} before, and {format_bytes(after)} now"
            return f"The counted activations grew, but the runtime's own peak did not: {peaks}."
    return None


def _is_proxy_of_an_undecided_latency(check: Check, checks: Sequence[Check]) -> bool:
    is_undecided = (each.metric == "latency" and each.verdict == INCONCLUSIVE and each.ratio for each in checks)
    return check.metric == "elementwise_flops" and check.verdict == FAIL and any(is_undecided)


def _why_it_follows_latency(check: Check, checks: Sequence[Check]) -> str | None:
    """Why a rise in the mean or in start-up passes: a slower typical call raises both, within latency's tolerance."""
    latency = next((each for each in checks if each.metric == "latency" and each.interval), None)
    if check.metric not in ("mean_latency", "startup") or not (check.ratio and latency and latency.ratio):
        return None
    if check.ratio <= min(1 + (latency.tolerance or 0), latency.ratio * (1 + (check.tolerance or 0))):
        return f"{check.metric} rose with latency, and is within the tolerance of that."
    return None


def _why_it_is_negligible(check: Check, checks: Sequence[Check], old: Result, new: Result) -> str | None:
    """Why a count that grew by very little passes. Parameters are judged by the bytes that they take."""
    metric = METRICS["weight_bytes" if check.metric == "params" else check.metric]
    if metric.name not in _NEGLIGIBLE or not any(x.metric == "latency" and x.verdict == IMPROVED for x in checks):
        return None
    limit, text = _NEGLIGIBLE[metric.name]
    is_negligible = (metric.of(new) or 0) - (metric.of(old) or 0) < limit
    return f"{check.metric} grew by under {text}, and latency has improved." if is_negligible else None


def allow(situation: Situation, checks: Sequence[Check], old: Result, new: Result) -> list[Check]:
    """Passes a failed check that a measurement outweighs, unless the user has given that metric's tolerance."""

    def allowed(check: Check) -> Check:
        if situation.settings.names_tolerance(check.metric) or check.unmeasured:
            return check
        if check.verdict not in (FAIL, INCONCLUSIVE):
            return check
        if _is_proxy_of_an_undecided_latency(check, checks):
            note = "There are more elementwise FLOPs. That fails only if the model is slower, which is undecided."
            return replace(check, verdict=INCONCLUSIVE, note=note)
        reason = _why_a_proxy_yields(check, checks, old, new) or _why_it_follows_latency(check, checks)
        reason = reason or _why_it_is_negligible(check, checks, old, new)
        return replace(check, verdict=PASS, note=reason) if reason else check

    return list(map(allowed, checks))
