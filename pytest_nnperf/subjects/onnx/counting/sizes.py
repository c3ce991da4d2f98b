"""Finding sizes of the open axes at which a model works. Nothing here runs it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ....core.errors import NnperfError
from ..model.graph import Model
from ..model.inputs import Feeds
from .indices import BEYOND_TABLE
from .walk import GraphWalk

_USUAL = (16000, 512, 224, 3000, 80, 128, 256, 1024, 48000, 8000, 160000, 1, 2, 3, 8, 32, 64)
"""A second of audio, a window of it, an image, Whisper's frames and bands, and so on."""
_MAX_NODES_WALKED = 300_000
Resolver = Callable[[Mapping[str, int]], Feeds]


class _Progress(NamedTuple):
    nodes: int
    """How many nodes work before the first that does not."""
    problem: str = ""


def _progress(model: Model, resolver: Resolver, sizes: Mapping[str, int], *, must_fill: bool = False) -> _Progress:
    """With `must_fill`, a product of an empty tensor is a problem too."""
    try:
        walk = GraphWalk(model, resolver(sizes), "input", None)
    except NnperfError as error:
        return _Progress(-1, str(error))
    first = next(iter(walk.problems or (walk.empty_products() if must_fill else ())), None)
    return _Progress(model.numbers[first.node], first.text) if first else _Progress(len(model.nodes))


def _changes(sizes: Mapping[str, int], problem: str) -> Iterator[dict[str, int]]:
    """Of one axis, the last first, and then of two that are equal, as an image's are. The batch is tried last."""
    named = [int(each) for each in re.findall(r"(?:takes|length of) ([0-9]+)", problem)]
    is_too_short = any(words in problem for words in ("length", "too short", "empty tensor"))
    wanted = [*_USUAL, *named] if is_too_short else [*named, *_USUAL]
    mentioned = [int(each) * factor for each in re.findall("[0-9]{2,6}", problem) for factor in (1, 2)]
    axes = sorted(sizes, key=lambda axis: sizes[axis] != 1)[::-1]
    must_shrink = BEYOND_TABLE in problem  # At a size too large to compute its indices, a model would seem to work.
    if must_shrink:
        wanted = [*named, *sorted(_USUAL, reverse=True)]
    for size in dict.fromkeys([*wanted, *mentioned]):
        for first, axis in enumerate(axes):
            if must_shrink and size > sizes[axis]:
                continue
            twins = [other for other in axes[first + 1 :] if sizes[other] == sizes[axis] != 1][:1]
            if size != sizes[axis] and (size < 3000 or sizes[axis] != 1 or len(axes) == 1 or is_too_short):
                yield {axis: size}
                yield from [dict.fromkeys((axis, *twins), size)] if twins and size <= 1024 else []


def that_work(model: Model, resolver: Resolver, start: Mapping[str, int]) -> dict[str, int] | None:
    """`start`, with as few changes as were found. Sizes at which no product is left empty are preferred."""
    accepted = _search(model, partial(_progress, model, resolver), start)
    return accepted and (_search(model, partial(_progress, model, resolver, must_fill=True), accepted) or accepted)


def _search(
    model: Model, progress: Callable[[Mapping[str, int]], _Progress], start: Mapping[str, int]
) -> dict[str, int] | None:
    """Each change must take the model further than the last."""
    sizes, walks = dict(start), _MAX_NODES_WALKED // max(len(model.nodes), 1)
    reached = progress(sizes)
    while reached.nodes in range(len(model.nodes)):
        best = reached, sizes
        for change in _changes(sizes, reached.problem):
            walks -= 1
            tried = progress(sizes | change)
            best = max(best, (tried, sizes | change), key=lambda each: each[0].nodes)
            if walks < 0 or tried.nodes == len(model.nodes):
                break
        if best[0].nodes == reached.nodes or (walks < 0 and best[0].problem):
            return None
        reached, sizes = best
    return None if reached.problem else sizes


def largest(model: Model, resolver: Resolver, working: Mapping[str, int], axis: str, too_large: int) -> int:
    """The size at which an axis stops working, as it does at the end of a table of positions."""
    low, high = working[axis], too_large
    while high - low > 1:
        middle = (low + high) // 2
        works = not _progress(model, resolver, {**working, axis: middle}).problem
        low, high = (middle, high) if works else (low, middle)
    return low


def behind_the_problem(model: Model, resolver: Resolver, sizes: Mapping[str, int]) -> list[str]:
    """The axes whose size has a say in the first problem. The batch has one in most, so axes of 1 are left out."""
    reached = _progress(model, resolver, sizes)
    doubled = {axis: {**sizes, axis: 2 * size} for axis, size in sizes.items() if size != 1}
    return [axis for axis, tried in doubled.items() if _progress(model, resolver, tried) != reached]
