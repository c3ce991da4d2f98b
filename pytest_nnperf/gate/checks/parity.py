"""The `parity` check: whether the outputs are close enough to the old side's, and where the error enters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core.checks import FAIL, PASS, Check, OpChange
from ...core.progress import Progress
from ...core.results import Op, Result
from ...core.units import format_shape, plural
from ...measure import closeness
from ...measure.closeness import OutputPair
from ...subjects.base import ObservableSubject, Side
from ..diff.align import align
from ..diff.likeness import signature
from ..evidence import Errors

_LOWER_LIMITS = ("cosine", "top1", "snr_db")
_ROUNDING_ERROR = 1e-5
"""The relative error that reordering float32 arithmetic can cause."""
_LARGEST = 1e30
"""The value stored in place of infinity, which JSON lacks."""


class _LimitResult(NamedTuple):
    holds: bool
    limit: float | None
    value: float | None
    text: str


def _finite(value: float) -> float:
    return max(min(value, _LARGEST), -_LARGEST)


def _limit_results(limits: Mapping[str, float], pair: OutputPair) -> Iterator[_LimitResult]:
    found = pair.closeness
    if found is None:
        now = "gone" if pair.new_shape is None else format_shape(pair.new_shape)
        yield _LimitResult(False, None, None, f"{pair.name} was {format_shape(pair.old_shape)}, and is now {now}")
        return
    for name in (name for name in _LOWER_LIMITS if name in limits):
        value, limit = getattr(found, name), limits[name]
        yield _LimitResult(
            value >= limit, limit, _finite(value), f"{pair.name} has {name} {value:.6g} (at least {limit:g})"
        )
    if "rtol" in limits or "atol" in limits:
        text = f"{pair.name} has {found.outside:,} of {plural(found.size, 'value')} outside rtol and atol"
        yield _LimitResult(
            not found.outside, 0, found.outside, f"{text} (largest difference {found.largest_difference:.3g})"
        )


def check(limits: Mapping[str, float], outputs: Sequence[OutputPair]) -> Check:
    """The `parity` check. It shows the values of the first broken limit, or of the first limit if all hold."""
    readings = [reading for pair in outputs if pair.old_shape is not None for reading in _limit_results(limits, pair)]
    broken = [reading for reading in readings if not reading.holds]
    if not broken and (unread := [pair.name for pair in outputs if pair.old_shape is None]):
        reason = f"the type of {', '.join(unread)} cannot be read"
        return Check.not_compared("parity", reason, "Leave it out with outputs=, or cast it.")
    if not readings:
        return Check.not_compared("parity", "the call returns no values", "Return them from it.")
    shown = broken or readings
    note = f"Against the old model, {'; '.join(reading.text for reading in shown[:4])}."
    return Check("parity", "baseline", FAIL if broken else PASS, shown[0].limit, shown[0].value, note=note)


def aligned(old: Result, new: Result) -> list[tuple[int, int]]:
    """The old and the new position of each op that both models have."""
    old_at, new_at = ({id(op): position for position, op in enumerate(side.ops)} for side in (old, new))
    return [(old_at[id(before)], new_at[id(after)]) for before, after in align(old.ops, new.ops) if before and after]


def can_be_compared(old: Op, new: Op) -> bool:
    """Whether both ops output floats of the same shape, depend on the inputs, and lie outside any subgraph."""
    both = all(op.parent is None and op.output_bytes and "float" in op.dtype for op in (old, new))
    return both and old.output_shapes[:1] == new.output_shapes[:1]


def _regions(ops: Sequence[Op], ends: Sequence[int]) -> dict[int, list[int]]:
    """Maps each of `ends` to itself and its ancestors back to earlier ends. A shared ancestor goes to the first."""
    taken, regions = set(ends), {}
    for end in sorted(ends):
        regions[end] = region = [end]
        for position in region:
            found = [each for each in ops[position].producers if each not in taken]
            taken.update(found)
            region += found
    return regions


def _time_s(ops: Sequence[Op]) -> float | None:
    times = [op.time_s for op in ops if op.time_s is not None]
    return sum(times) if times else None


def sources(old: Result, new: Result, errors: Errors) -> list[OpChange]:
    """The edited ops at which error enters, worst first. An unchanged op only passes on the error of its inputs."""
    partner = {after: before for before, after in aligned(old, new)}
    old_regions = _regions(old.ops, [partner[end] for end in errors.by_op])
    new_regions = _regions(new.ops, list(errors.by_op))
    arriving: list[float] = []
    for op in new.ops:
        earlier = (each for each in op.producers if each < len(arriving))
        arriving.append(max((_finite(errors.by_op.get(each, arriving[each])) for each in earlier), default=0.0))

    def is_edited(position: int) -> bool:
        if position not in partner or position in errors.reweighted:
            return True
        return signature(old.ops[partner[position]]) != signature(new.ops[position])

    found = []
    for end, error in errors.by_op.items():
        before = [old.ops[each] for each in old_regions[partner[end]]]
        after = [new.ops[each] for each in new_regions[end]]
        # Independent errors add in quadrature.
        added = math.sqrt(max(_finite(error) ** 2 - arriving[end] ** 2, 0))
        if added > _ROUNDING_ERROR and (len(before) != len(after) or any(map(is_edited, new_regions[end]))):
            was, now = (max(side, key=lambda op: op.macs or 0) for side in (before, after))
            old_s, new_s = _time_s(before), _time_s(after)
            saved_s = None if old_s is None or new_s is None else old_s - new_s
            found.append(OpChange(now.name, now.op_type, "changed", was, now, added, saved_s))
    return sorted(found, key=lambda change: -(change.error_added or 0))


def leading(sources: Sequence[OpChange], changes: Sequence[OpChange]) -> tuple[OpChange, ...]:
    """The sources of error, then the other changes."""
    reported = {id(op) for change in sources for op in (change.old, change.new)}
    return (*sources, *(change for change in changes if id(change.op) not in reported))


def measure(limits: Mapping[str, float], old: Side, new: Side, progress: Progress) -> Errors:
    progress("comparing the outputs")
    outputs = closeness.compare_outputs(old, new, limits.get("rtol", 0.0), limits.get("atol", 0.0))
    if check(limits, outputs).verdict != FAIL:
        return Errors(outputs)
    if not (isinstance(old.subject, ObservableSubject) and isinstance(new.subject, ObservableSubject)):
        return Errors(outputs)
    old_weights, new_weights = old.subject.weights_by_op(), new.subject.weights_by_op()
    pairs = aligned(old.counts, new.counts)
    points = [(x, y) for x, y in pairs if can_be_compared(old.counts.ops[x], new.counts.ops[y])]
    reweighted = frozenset(y for x, y in pairs if old_weights[x] != new_weights[y])
    return Errors(outputs, closeness.errors_by_op(old, new, points, progress), reweighted)
