"""Checks and results in a few words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from ..core import remarks
from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check, Comparison, Part
from ..core.metrics import BUDGETS, LATENCIES, METRICS, PHASE_METRICS, PROCESS_METRICS, Rule
from ..core.results import Result
from ..core.units import format_bytes, format_change, format_count, format_rate, format_rough_seconds, format_seconds

_WORDS = {PASS: "ok", FAIL: "FAIL", IMPROVED: "improved", INCONCLUSIVE: "inconclusive", MISSING: "MISSING"}
_BUDGET_NAMES = {marker.metric.name: name.replace("_", " ") for name, marker in BUDGETS.items()}
_MAX_OWNERS = 3
NOT_COMPARED = "not compared"
FEW_SAMPLES = ("startup", "compile_time")
"""The times that come from one start of each side, or a few. They are shown with fewer digits."""


def parts_of(comparison: Comparison) -> Sequence[Part]:
    """Its sizes or phases, or else itself as one part with no label."""
    return comparison.parts or [Part("", comparison)]


def is_count(check: Check) -> bool:
    return check.metric in METRICS and METRICS[check.metric].rule is Rule.EXACT


def verdict_word(check: Check) -> str:
    return NOT_COMPARED if check.unmeasured else _WORDS[check.verdict]


def change_text(check: Check) -> str:
    if check.ratio is None:
        return "from 0" if check.baseline == 0 and check.current else ""
    return ratio_text(check) if not check.interval else format_change(check.ratio, check.interval)


def ratio_text(check: Check) -> str:
    if check.ratio is None:
        return ""
    if check.metric in FEW_SAMPLES:
        return f"{check.ratio - 1:+.0%}".replace("-0%", "+0%")
    return format_change(check.ratio)


def has_counts(result: Result) -> bool:
    """False for a call that runs no op of a framework. Its counts of zero say nothing of what it does."""
    return bool(result.ops or result.macs or result.elementwise_flops or result.memory_bytes)


def time_text(result: Result) -> str:
    """The time that tables and charts show."""
    assert result.timing and result.shown_s is not None
    return (format_rough_seconds if result.timing.count == 1 else format_seconds)(result.shown_s)


def tokens_per_s(decode: Result) -> float | None:
    """The rate of decoding, on the clock of the time that is shown for it."""
    if not (decode.tokens_per_s and decode.per_token_s and decode.shown_s):
        return None
    return decode.tokens_per_s * decode.per_token_s / decode.shown_s


def metric_name(check: Check) -> str:
    return _BUDGET_NAMES.get(check.metric, check.metric) if check.kind == "budget" else check.metric


def check_name(check: Check) -> str:
    """The check's name with its size, phase or axis, unless its metric says that."""
    name = metric_name(check)
    is_implied = name in (*PHASE_METRICS.values(), "kv_cache_bytes", *PROCESS_METRICS) and "=" not in check.part
    if is_implied or not check.part:
        return name
    return f"{name} {'at' if '=' in check.part else 'in'} {check.part}"


def notes_of(checks: Iterable[Check], *, with_standing: bool) -> Iterator[str]:
    """Each distinct note once, after the name of its check unless it has that already."""
    owners: dict[str, dict[str, None]] = {}
    for check in checks:
        if check.note and (with_standing or not (check.note in remarks.STANDING or check.is_unchanged)):
            owners.setdefault(check.note, {})[metric_name(check)] = None
    for note, names in owners.items():
        is_of_all = len(names) > _MAX_OWNERS  # As when there is no baseline.
        yield note if is_of_all or all(name in note for name in names) else f"{', '.join(names)}: {note}"


def needless_remarks(comparison: Comparison) -> frozenset[str]:
    """The standing remarks that do not bear on this verdict."""
    has_count_budget = any(check.kind == "budget" and is_count(check) for check in comparison.checks)
    failed = {check.op_field for check in comparison.failures}
    needed = {remarks.ONLY_OPS} if has_count_budget else set()
    needed |= {remarks.unknown_op_times("jax")} if "time_s" in failed else set()
    return remarks.STANDING - needed


def shown_figures(check: Check, result: Result) -> tuple[float | str | None, float | str | None]:
    """Its old and new value. A paired time is given on the undisturbed clock, as the ops' times are."""
    is_paired = check.kind == "baseline" and check.metric in (*LATENCIES, "mean_latency")
    if not (is_paired and result.timing and (check.ratio or (check.is_unchanged and not result.service))):
        return check.baseline, check.current
    is_mean = check.metric in ("mean_latency", "per_token")
    now = fmean(result.timing.steady_samples_s) if is_mean else result.timing.undisturbed_s
    return now / check.ratio if check.ratio else None, now


def clock_note(result: Result) -> str:
    timing = result.timing
    if timing is None:
        return ""
    if result.service:
        return "Latency is wall time under load, from when a request was due."
    measure = "lower quartile" if result.shown_s == timing.undisturbed_s else "mean"
    clock = "less any wait for a core" if timing.own_samples_s else "in wall time"
    note = f"Times are the {measure} of the runs, {clock}."
    busy = f" The machine was busy: the median wall time was {format_seconds(timing.median_s)}."
    return note + busy if timing.was_busy else note


def work(result: Result) -> int | str:
    """Its FLOPs or, for a tree ensemble that has none, its trees."""
    if result.flops or not any(op.op_type.startswith("TreeEnsemble") for op in result.ops):
        return result.flops
    return str(result.trees or "trees")  # An older baseline does not hold their number.


def work_text(amount: int | str) -> str:
    return amount if isinstance(amount, str) else format_count(amount)


def figures_line(comparison: Comparison, *, in_full: bool = True) -> str:
    """Its counts and its time. Unless `in_full`, a timed subject has only its work and its time."""
    result, phases = comparison.result, [part.comparison.result for part in comparison.parts]
    parts = [f"{format_count(result.flops)}FLOPs" if result.flops >= 1000 else f"{result.flops} FLOPs"]
    if result.trees:
        parts[0 : not result.flops] = [str(result.trees)]
    elif not has_counts(result):
        parts = ["no counted op"]
    if has_counts(result) and (in_full or not result.timing):
        parts += [f"{format_count(result.params)} params", format_bytes(result.memory_bytes)]
        parts += [] if result.kv_cache_bytes is None else [f"{format_bytes(result.kv_cache_bytes)} of cache"]
    if result.timing and result.requests_per_s:
        tail = "" if result.timing.p99_s is None else f", p99 {format_seconds(result.timing.p99_s)}"
        parts.append(f"{format_rate(result.requests_per_s)}{tail} on {result.timing.device}")
    elif result.timing and result.first_token_s and phases:
        rate = f", {tokens:,.1f} tokens/s" if (tokens := tokens_per_s(phases[-1])) else ""
        parts.append(f"first token {time_text(phases[0])}{rate} on {result.timing.device}")
    elif result.timing:
        busy = f" ({format_seconds(result.timing.median_s)} of wall time, as it was busy)"
        time = f"{time_text(result)} on {result.timing.device}"
        parts.append(time + busy if in_full and result.timing.was_busy else time)
    if result.uncounted:
        parts.append(f"uncounted: {' '.join(result.uncounted)}")
    return ", ".join(parts)


def moved_text(comparison: Comparison, checks: Sequence[Check] | None = None, *, with_figures: bool = True) -> str:
    """The checks that did not simply pass, and the paired latency change in any case."""
    parts: dict[str, None] = {}
    if checks is None:  # A sweep has a table for its sizes, so each metric is named once, at its worst.
        by_severity = sorted(comparison.checks, key=lambda x: (x.verdict == FAIL, x.verdict != PASS, x.ratio or 1))
        worst = {(check.metric, check.kind): check for check in by_severity}.values()
        checks = [check for check in comparison.checks if check in worst or not comparison.is_sweep]
    for check in checks:
        change = ratio_text(check) if with_figures else ""
        name = check_name(check) if with_figures else metric_name(check)
        if check.verdict == MISSING and not comparison.has_reference:
            parts["no baseline"] = None
        elif check.verdict != PASS:
            word = "" if check.verdict == FAIL and (change or not with_figures) else verdict_word(check).lower()
            parts[" ".join(filter(None, (name, change, word)))] = None
        elif check.interval and check.is_speed:
            parts[f"{name} {change}"] = None
    return ", ".join(parts)
