"""A sweep: one side for each size, and how their counts grow, as a polynomial through exact counts."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from ...core.errors import NnperfError
from ...core.results import Curve, Op, Result
from ..base import Side, SubjectGroup
from ..grouping import Grouping
from ..subject_arguments import SubjectArguments, label_of

CountAt = Callable[[Mapping[str, int]], Result]
_QUANTITIES = ("flops", "elementwise_flops", "activation_bytes")
_POINTS = 5
"""The number of evenly spaced sizes to count at: four fit a cubic, and the fifth checks it."""
_FAR_FACTOR, _SIZE_MULTIPLE = 16, 64
"""Large sizes start at 16 x the largest swept size, rounded up to a multiple of 64 so that usual strides divide it."""
_BEYOND_WINDOWS = 1 << 17
"""The first size to try, beyond usual attention windows, since windowed attention is quadratic up to its window."""
_MAX_BYTES_TO_DOUBLE = 256 << 20
"""The most peak bytes at which to run at up to twice the size unasked, since that may take four times the memory."""
_OPS_NAMED = 3
Points = Mapping[int, Result]


def largest(sizes: Sequence[Mapping[str, int]]) -> int:
    return max(range(len(sizes)), key=lambda index: math.prod(size + 1 for size in sizes[index].values()))


def at_each_size(given: SubjectArguments, make: Callable[[int], Side]) -> list[Side]:
    """A side for each size. `make` takes the position of a size, and an error names the size."""
    sides = []
    for index, label in enumerate(map(label_of, given.sizes)):
        try:
            sides.append(make(index)._replace(part=label))
        except NnperfError as error:
            raise NnperfError(f"At {label}: {error}") from error.__cause__
    return sides


def idle_axis(sizes: Sequence[Mapping[str, int]], sides: Sequence[Side]) -> str | None:
    """An axis that is swept and changes no input, if there is one."""
    top = sizes[largest(sizes)]
    for axis in top:
        along = [side for each, side in zip(sizes, sides, strict=True) if {**each, axis: top[axis]} == top]
        if len(along) > 1 and len({side.counts.inputs for side in along}) == 1:
            return axis
    return None


def swept(given: SubjectArguments, sides: Sequence[Side], count_at: CountAt, *, is_free: bool) -> SubjectGroup:
    """The sweep, with each axis's growth while the others are largest. With `is_free`, `count_at` runs nothing."""
    main = largest(given.sizes)
    top = given.sizes[main]

    def tried(sizes: Mapping[str, int]) -> Result | None:
        with contextlib.suppress(Exception):  # The user has not asked for this size, and their code may refuse it.
            return count_at(sizes)
        return None

    def along(axis: str) -> Points:
        pairs = zip(given.sizes, sides, strict=True)
        own = {sizes[axis]: side.counts for sizes, side in pairs if sizes | {axis: top[axis]} == top}
        return _points(own, lambda size: tried(top | {axis: size}), is_free=is_free)

    usable = {axis: points for axis in top if len(points := along(axis)) > 1 and points[max(points)].ops}
    curves = tuple(_curve(axis, quantity, points) for axis, points in usable.items() for quantity in _QUANTITIES)
    parts = list(sides)
    parts[main] = parts[main]._replace(counts=replace(parts[main].counts, curves=curves))
    return SubjectGroup(tuple(parts), Grouping(main, tried if is_free else None))


def _points(swept: Points, count_at: Callable[[int], Result | None], *, is_free: bool) -> Points:
    """Counts at evenly spaced sizes and, if those are near the largest swept size, at the powers of two around it."""
    largest = max(swept)

    def usable(size: int) -> Result | None:
        counts = swept.get(size) or count_at(size)
        return counts if counts and set(counts.uncounted) <= set(swept[largest].uncounted) else None

    points = dict(_evenly_spaced(swept, usable, is_free=is_free))
    double = 1 << largest.bit_length()
    if max(points) > 2 * double:
        return points
    sizes = [double // 2, double // 4]
    if is_free or swept[largest].peak_activation_bytes <= _MAX_BYTES_TO_DOUBLE:
        sizes.insert(0, double)
    for size in sizes:
        if size and (counts := points.get(size) or usable(size)):
            points[size] = counts
    return points


def _evenly_spaced(swept: Points, count_at: Callable[[int], Result | None], *, is_free: bool) -> Points:
    """Counts at the largest evenly spaced sizes that work. If counting needs a run, they end near those swept."""
    largest = max(swept)
    units = [math.ceil(largest / (_POINTS - 1)), largest // _POINTS]
    if is_free and all(op.calls <= 1 for op in swept[largest].ops):  # Loops may be counted per iteration.
        far = _SIZE_MULTIPLE * math.ceil(_FAR_FACTOR * largest / _SIZE_MULTIPLE)
        units[:0] = [max(far, _BEYOND_WINDOWS), far, largest]
    for unit in filter(None, dict.fromkeys(units)):
        points = {}
        for size in range(_POINTS * unit, 0, -unit):
            if (counts := count_at(size)) is None:
                break
            points[size] = counts
        else:
            return points
    return swept


def _exact_fit(sizes: Sequence[int], values: Sequence[int]) -> list[Fraction] | None:
    """The polynomial through the points, by Newton's divided differences, if a point is left over to confirm it."""
    level, leading = list(map(Fraction, values)), list[Fraction]()
    while level and (any(level) or not leading):
        leading.append(level[0])
        spans = (end - start for start, end in zip(sizes, sizes[len(leading) :], strict=False))
        level = [
            (after - before) / span for (before, after), span in zip(itertools.pairwise(level), spans, strict=True)
        ]
    if not level or leading[-1] < 0:
        return None
    coefficients = [leading.pop()]
    for size, constant in reversed(list(zip(sizes, leading, strict=False))):
        shifted = zip([constant, *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [lower - size * same for lower, same in shifted]
    return coefficients


def _power_fit(sizes: Sequence[int], values: Sequence[int]) -> list[Fraction]:
    """A fit of c x size^k where no polynomial is exact, as with rounding, windows and logarithms."""
    # k is the log-log slope over a doubling, if possible from a power of two, which usual strides divide.
    at = {size: value for size, value in zip(sizes, values, strict=True) if size and value}
    if sizes[-1] not in at or len(at) < 2:
        return [Fraction(values[-1])]
    doubled = [size for size in at if 2 * size in at]
    small = max(doubled, key=lambda size: (size.bit_count() == 1 and 4 * size > sizes[-1], size), default=min(at))
    large = 2 * small if doubled else sizes[-1]
    power = max(round(math.log(at[large] / at[small], large / small)), 0)
    return [Fraction(0)] * power + [Fraction(at[large], large**power)]


def _op_key(op: Op) -> object:
    """A key that identifies an op across sizes. Its name may not, as a larger size can add ops and renumber them."""
    return (op.scope, op.source, op.op_type) if op.source else op.name


def _curve(axis: str, quantity: str, counted: Points) -> Curve:
    """How a quantity grows with an axis: the sum of one fit for each op."""
    sizes = sorted(counted)
    series: defaultdict[object, list[int]] = defaultdict(lambda: [0] * len(sizes))
    for index, size in enumerate(sizes):
        for op in counted[size].ops:
            series[_op_key(op)][index] += getattr(op, quantity) or 0
    fits = {values: _exact_fit(sizes, values) or _power_fit(sizes, values) for values in map(tuple, series.values())}
    fitted = {site: fits[tuple(values)] for site, values in series.items()}
    total = [sum(terms) for terms in itertools.zip_longest(*fitted.values(), fillvalue=Fraction(0))]
    steepest = [op for op in counted[sizes[-1]].ops if len(total) > 1 and len(fitted[_op_key(op)]) == len(total)]
    steepest.sort(key=lambda op: -(getattr(op, quantity) or 0))
    coefficients = tuple(float(f"{float(each):.12g}") for each in total)
    return Curve(axis, quantity, coefficients, tuple(op.label for op in steepest[:_OPS_NAMED]))
