"""What every kind of generation shares: the settings of its phases, and its totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ...core.errors import NnperfError
from ...core.metrics import OF_PHASES
from ...core.results import DECODE, PREFILL, Op, Result, TensorInfo
from ...core.settings import Settings
from ..base import Side, SubjectGroup
from ..given import Lengths

PROMPT, NEW = "prompt", "new_tokens"
ONLY_THE_REST = (
    "A generation makes its own prompt: set its length with prompt_tokens. "
    "inputs and dims are dicts, of only what does not follow from the tokens."
)
_ONLY_OF_THE_LAST = ("kv_cache_bytes", "startup", "peak_rss_bytes")
"""Decoding starts with a prefill, so these would only be measured twice."""
_LOWEST_TOKEN, _MAX_TOKENS = 3, 100
"""The first few are usually special. Small ones are also valid for an old side with a smaller vocabulary."""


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
    """Raises ValueError if these are not a generation's."""
    shapes = {name: shape or () for name, _, shape in inputs}
    (batch, prompt_tokens), (_, new_tokens) = shapes.get(PROMPT, ()), shapes.get(NEW, ())
    try:
        return Lengths(prompt_tokens, new_tokens, batch)
    except NnperfError as error:
        raise ValueError(str(error)) from None


def prompt(lengths: Lengths, vocabulary: int | None, avoided: Sequence[object] = ()) -> list[list[int]]:
    """`avoided` has the ids that a library would take for padding."""
    top = min(vocabulary or _MAX_TOKENS, _MAX_TOKENS)
    ids = [each for each in range(_LOWEST_TOKEN, top) if each not in avoided] or [0]
    return [[ids[(7 * at + row) % len(ids)] for at in range(lengths.prompt_tokens)] for row in range(lengths.batch)]


def settings_for(phase: str, lengths: Lengths, settings: Settings) -> Settings:
    """The two sides soon choose other tokens, so only prefill's outputs can be compared."""
    tolerance, own = dict(settings.tolerance), OF_PHASES[phase]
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
        def total(field: str) -> int | None:
            values = [weight * (getattr(ops[op.name], field) or 0) for weight, ops in by_name if op.name in ops]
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
    """`count_at` counts a step of decoding, from 1. `has_copy` says that decoding has weights of its own."""
    parts = tuple(
        side._replace(part=label, steps=steps(label, lengths))
        for side, label in zip(sides, labels(lengths), strict=True)
    )
    totals = {PREFILL: parts[0].counts}
    if lengths.steps:
        every = _all_steps(parts[-1].counts, lengths.steps, count_at)
        ops = tuple(replace(op, params=0, weight_bytes=op.weight_bytes * has_copy) for op in every.ops)
        totals[DECODE] = replace(every, ops=ops, params=0, weight_bytes=every.weight_bytes * has_copy)
    return SubjectGroup(parts, total=in_turn(totals))
