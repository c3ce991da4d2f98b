"""What every kind of generation shares: the settings of its phases, and its totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any

from ...core.checks import Check, Comparison
from ...core.errors import NnperfError
from ...core.metrics import PHASE_METRICS, PROCESS_METRICS, Budget
from ...core.results import DECODE, PREFILL, Op, Result, TensorInfo
from ...core.settings import Settings
from ...core.timings import Timing
from ..base import Side, SubjectGroup
from ..grouping import Grouping
from ..subject_arguments import Lengths

_RUN_TIMES = ("first_run_s", "min_s", "median_s", "mean_s", "p95_s", "max_s")
PROMPT, NEW = "prompt", "new_tokens"
ONLY_THE_REST = (
    "A generation makes its own prompt: set its length with prompt_tokens. "
    "inputs and dims are dicts, of only what does not follow from the tokens."
)
_ONLY_OF_THE_LAST = ("kv_cache_bytes", *PROCESS_METRICS)
"""Metrics that only the last phase checks. Decoding starts with a prefill, so they would be measured twice."""
_LOWEST_TOKEN, _MAX_TOKENS = 3, 100
"""The range of a prompt's token ids. The first few are usually special, and small ones suit any vocabulary."""


def labels(lengths: Lengths) -> tuple[str, ...]:
    return (PREFILL, DECODE) if lengths.steps else (PREFILL,)


def steps(phase: str, lengths: Lengths) -> int:
    """See `Side.steps`."""
    return lengths.steps if phase == DECODE else 1


def infos(lengths: Lengths) -> tuple[TensorInfo, ...]:
    """A phase's inputs as a baseline has them. They do not depend on how the model takes its tokens and its cache."""
    return (
        TensorInfo(PROMPT, "int64", (lengths.batch, lengths.prompt_tokens)),
        TensorInfo(NEW, "int64", (lengths.batch, lengths.new_tokens)),
    )


def lengths_of(inputs: Sequence[TensorInfo]) -> Lengths:
    """The lengths that a phase's inputs stand for. Raises ValueError if they are not a generation's."""
    shapes = {name: shape or () for name, _, shape in inputs}
    (batch, prompt_tokens), (_, new_tokens) = shapes.get(PROMPT, ()), shapes.get(NEW, ())
    try:
        return Lengths(prompt_tokens, new_tokens, batch)
    except NnperfError as error:
        raise ValueError(str(error)) from None


def prompt(lengths: Lengths, vocabulary: int | None, avoided: Sequence[object] = ()) -> list[list[int]]:
    """The token ids of the prompt. `avoided` has the ids that a library would take for padding."""
    top = min(vocabulary or _MAX_TOKENS, _MAX_TOKENS)
    ids = [each for each in range(_LOWEST_TOKEN, top) if each not in avoided] or [0]
    return [[ids[(7 * at + row) % len(ids)] for at in range(lengths.prompt_tokens)] for row in range(lengths.batch)]


def settings_for(phase: str, lengths: Lengths, settings: Settings) -> Settings:
    """The settings of one phase. The two sides soon choose other tokens, so only prefill checks `parity`."""
    tolerance, own = dict(settings.tolerance), PHASE_METRICS[phase]
    if settings.names_tolerance(own):
        tolerance["latency"] = tolerance[own]
    if phase != labels(lengths)[-1]:
        tolerance |= dict.fromkeys(_ONLY_OF_THE_LAST)
    if phase == PREFILL:
        return replace(settings, tolerance=tolerance)
    return replace(settings, tolerance=tolerance | {"mean_latency": None}, parity={})  # `per_token` is a mean.


def _under(prefix: str, op: Op, offset: int) -> Op:
    return replace(
        op,
        name=f"{prefix}/{op.name.lstrip('/')}",
        scope=f"{prefix}/{op.scope.lstrip('/')}".rstrip("/"),
        parent=None if op.parent is None else op.parent + offset,
        producers=tuple(each + offset for each in op.producers),
    )


def in_turn(results: Mapping[str, Result]) -> Result:
    """The counts of running one after another. Each one's ops go under its key."""
    *earlier, last = results.values()
    if not earlier:
        return last
    ops: list[Op] = []
    for prefix, result in results.items():
        ops += [_under(prefix, op, len(ops)) for op in result.ops]
    names = ("macs", "elementwise_flops", "params", "weight_bytes")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in results.values()) for name in names}
    highest = max(results.values(), key=lambda each: each.peak_activation_bytes)
    return replace(
        last,
        **sums,
        ops=tuple(ops),
        peak_activation_bytes=highest.peak_activation_bytes,
        peak_tensors=highest.peak_tensors,
        notes=tuple(dict.fromkeys(note for each in results.values() for note in each.notes)),
    )


def _weights(steps: int, count_at: Callable[[int], Result]) -> dict[int, float]:
    """How many steps each counted step stands for.

    Work grows evenly with the cache, except where a window fills, so most steps need no counting.
    """
    weights = dict.fromkeys((1, steps), 0.5) if steps > 1 else {1: 1.0}
    spans = [(1, steps)] if steps > 1 else []
    for first, last in spans:
        middle = (first + last) // 2
        low, mid, high = map(count_at, (first, middle, last))
        is_even = all(
            (getattr(mid, name) - getattr(low, name)) * (last - first)
            == (getattr(high, name) - getattr(low, name)) * (middle - first)
            for name in ("macs", "elementwise_flops")
        )
        if is_even:
            for end in (first, last):
                weights[end] = weights.get(end, 0) + (last - first) / 2
        else:
            spans += [(first, middle), (middle, last)]
    return weights


def _all_steps(last: Result, steps: int, count_at: Callable[[int], Result]) -> Result:
    """The last step, with the work of all."""
    counted = cache(lambda step: last if step == steps else count_at(step))
    doubled = [(round(2 * weight), counted(step)) for step, weight in _weights(steps, counted).items()]
    by_name = [(weight, {op.name: op for op in result.ops}) for weight, result in doubled]

    def summed(op: Op) -> Op:
        def total(name: str) -> int | None:
            values = [weight * (getattr(ops[op.name], name) or 0) for weight, ops in by_name if op.name in ops]
            return None if op.uncounted else sum(values) // 2

        return replace(op, macs=total("macs"), elementwise_flops=total("elementwise_flops"), calls=steps * op.calls)

    return replace(
        last,
        ops=tuple(map(summed, last.ops)),
        macs=sum(weight * result.macs for weight, result in doubled) // 2,
        elementwise_flops=sum(weight * result.elementwise_flops for weight, result in doubled) // 2,
    )


def group(
    sides: Sequence[Side], lengths: Lengths, count_at: Callable[[int], Result], *, has_copy: bool
) -> SubjectGroup:
    """The phases as a group. `count_at` counts a decoding step, from 1. With `has_copy`, decoding has own weights."""
    parts = tuple(
        side._replace(part=label, steps=steps(label, lengths))
        for side, label in zip(sides, labels(lengths), strict=True)
    )
    totals = {PREFILL: parts[0].counts}
    if lengths.steps:
        every = _all_steps(parts[-1].counts, lengths.steps, count_at)
        ops = tuple(replace(op, params=0, weight_bytes=op.weight_bytes * has_copy) for op in every.ops)
        totals[DECODE] = replace(every, ops=ops, params=0, weight_bytes=every.weight_bytes * has_copy)
    return SubjectGroup(parts, Phases(lengths=lengths, counts=in_turn(totals)))


def _total_timing(prefill: Timing, step: Timing, steps: int) -> Timing:
    """The timing of each prefill, followed by the steps at their mean."""
    rest_s, own_rest_s = steps * step.mean_s, steps * fmean(step.steady_samples_s)
    later = {name: getattr(prefill, name) + rest_s for name in _RUN_TIMES}
    later["samples_s"] = tuple(each + rest_s for each in prefill.samples_s)
    later["own_samples_s"] = tuple(each + own_rest_s for each in prefill.own_samples_s)
    return replace(prefill, **later, p99_s=None)


@dataclass(frozen=True)
class Phases(Grouping):
    """The grouping of a generation: prefill, and then decoding."""

    needs_full_profile: bool = True
    lengths: Lengths = field(default_factory=Lengths)
    counts: Result | None = None
    """The counts of the entire generation. A baseline does not have them."""

    def settings_for(self, part: str, settings: Settings) -> Settings:
        return settings_for(part, self.lengths, settings)

    def budgets_for(self, part: str, budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
        """Budgets limit the total, except that measured memory peaks in the last phase."""
        if any(budget.percentile for budget in budgets):
            raise NnperfError(
                "A generation's latency_budget limits its whole time, and takes no percentile. "
                "For the slowest steps, assert on result.decode.timing."
            )
        return tuple(
            each for each in budgets if each.metric.name in PROCESS_METRICS and part == labels(self.lengths)[-1]
        )

    def finish_part(self, part: str, comparison: Comparison) -> Comparison:
        """Renames `latency` after the phase. That of decoding is the mean of its steps."""

        def with_time(result: Result) -> Result:
            if (timing := result.timing) and part == DECODE:
                batch = (result.inputs[0].shape or (1,))[0]
                return replace(result, per_token_s=timing.mean_s, tokens_per_s=batch / timing.mean_s)
            return replace(result, first_token_s=timing.median_s) if timing else result

        def renamed(check: Check) -> Check:
            if not check.is_latency:
                return check
            now = new.per_token_s or check.current
            old = now / check.ratio if isinstance(now, float) and check.ratio else check.baseline
            return replace(check, metric=PHASE_METRICS[part], baseline=old, current=now)

        new, old = with_time(comparison.result), comparison.reference and with_time(comparison.reference)
        return replace(comparison, result=new, reference=old, checks=tuple(map(renamed, comparison.checks)))

    def total(self, results: Sequence[Result]) -> Result:
        prefill, last = results[0], results[-1]
        timed = (
            _total_timing(prefill.timing, last.timing, self.lengths.steps) if prefill.timing and last.timing else None
        )
        return replace(
            self.counts or last,
            prefill=prefill,
            decode=last if len(results) > 1 else None,
            first_token_s=prefill.first_token_s,
            per_token_s=last.per_token_s,
            tokens_per_s=last.tokens_per_s,
            timing=timed,
            peak_rss_bytes=last.peak_rss_bytes and max(last.peak_rss_bytes, prefill.peak_rss_bytes or 0),
        )


def grouping_of(part: str, inputs: Sequence[TensorInfo]) -> Grouping:
    """The grouping of a stored baseline, from the label and the inputs of one part. Raises ValueError."""
    return Phases(lengths=lengths_of(inputs)) if part in (PREFILL, DECODE) else Grouping()
