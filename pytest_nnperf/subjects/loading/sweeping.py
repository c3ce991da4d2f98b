"""A sweep: one side for each size, and how their counts grow."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...core.errors import NnperfError
from ...core.results import Result
from ..base import Side, SubjectGroup
from ..grouping import Grouping
from ..subject_arguments import SubjectArguments, label_of
from . import curve_fitting

CountAt = Callable[[Mapping[str, int]], Result]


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

    def along(axis: str) -> curve_fitting.Points:
        pairs = zip(given.sizes, sides, strict=True)
        own = {sizes[axis]: side.counts for sizes, side in pairs if sizes | {axis: top[axis]} == top}
        return curve_fitting.points(own, lambda size: tried(top | {axis: size}), is_free=is_free)

    curves = tuple(curve for axis in top for curve in curve_fitting.curves(axis, along(axis)))
    parts = list(sides)
    parts[main] = parts[main]._replace(counts=replace(parts[main].counts, curves=curves))
    return SubjectGroup(tuple(parts), Grouping(main, tried if is_free else None))
