"""Searching for sizes of the dynamic axes at which a model works, by shape inference alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ....core.errors import NnperfError
from ..model.graph import Model
from ..model.inputs import Feeds
from .validity import BEYOND_TABLE
from .walk import GraphWalk

_COMMON_SIZES = (16000, 512, 224, 3000, 80, 128, 256, 1024, 48000, 8000, 160000, 1, 2, 3, 8, 32, 64)
"""Common axis sizes: a second of audio, an audio window, an image's side, Whisper's frames and mel bands, and so on."""
_MAX_NODES_WALKED = 300_000
Resolver = Callable[[Mapping[str, int]], Feeds]


class _Progress(NamedTuple):
    nodes: int
    """How many nodes work before the first that does not."""
    problem: str = ""


def _progress(model: Model, resolver: Resolver, sizes: Mapping[str, int], *, reject_empty: bool = False) -> _Progress:
    """How far shape inference gets at these sizes. With `reject_empty`, a product of an empty tensor is a problem."""
    try:
        walk = GraphWalk(model, resolver(sizes), "input", None)
    except NnperfError as error:
        return _Progress(-1, str(error))
    first = next(iter(walk.problems or (walk.empty_products() if reject_empty else ())), None)
    return _Progress(model.numbers[first.node], first.text) if first else _Progress(len(model.nodes))


def _candidate_changes(sizes: Mapping[str, int], problem: str) -> Iterator[dict[str, int]]:
    """Changes to try: of one axis (the last first, the batch last), or of two equal ones such as height and width."""
    named = [int(each) for each in re.findall(r"(?:takes|length of) ([0-9]+)", problem)]
    is_too_short = any(words in problem for words in ("length", "too short", "empty tensor"))
    wanted = [*_COMMON_SIZES, *named] if is_too_short else [*named, *_COMMON_SIZES]
    mentioned = [int(each) * factor for each in re.findall("[0-9]{2,6}", problem) for factor in (1, 2)]
    axes = sorted(sizes, key=lambda axis: sizes[axis] != 1)[::-1]
    must_shrink = BEYOND_TABLE in problem  # At a size too large to compute its indices, a model would seem to work.
    if must_shrink:
        wanted = [*named, *sorted(_COMMON_SIZES, reverse=True)]
    for size in dict.fromkeys([*wanted, *mentioned]):
        for first, axis in enumerate(axes):
            if must_shrink and size > sizes[axis]:
                continue
            equal = [other for other in axes[first + 1 :] if sizes[other] == sizes[axis] != 1][:1]
            if size != sizes[axis] and (size < 3000 or sizes[axis] != 1 or len(axes) == 1 or is_too_short):
                yield {axis: size}
                yield from [dict.fromkeys((axis, *equal), size)] if equal and size <= 1024 else []


def find_working_sizes(model: Model, resolver: Resolver, start: Mapping[str, int]) -> dict[str, int] | None:
    """Working sizes with few changes from `start`, or None. Sizes that leave no product empty are preferred."""
    accepted = _search(model, partial(_progress, model, resolver), start)
    return accepted and (_search(model, partial(_progress, model, resolver, reject_empty=True), accepted) or accepted)


def _search(
    model: Model, progress: Callable[[Mapping[str, int]], _Progress], start: Mapping[str, int]
) -> dict[str, int] | None:
    """A greedy search for working sizes, in which each change must get inference past more nodes. None on failure."""
    sizes, walks = dict(start), _MAX_NODES_WALKED // max(len(model.nodes), 1)
    reached = progress(sizes)
    while reached.nodes in range(len(model.nodes)):
        best = reached, sizes
        for change in _candidate_changes(sizes, reached.problem):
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
    """The largest working size of an axis, by bisection. A table of positions sets such a limit, for example."""
    low, high = working[axis], too_large
    while high - low > 1:
        middle = (low + high) // 2
        works = not _progress(model, resolver, {**working, axis: middle}).problem
        low, high = (middle, high) if works else (low, middle)
    return low


def axes_affecting_problem(model: Model, resolver: Resolver, sizes: Mapping[str, int]) -> list[str]:
    """The axes whose size affects the first problem. Axes of size 1 are left out, as the batch affects most."""
    reached = _progress(model, resolver, sizes)
    doubled = {axis: {**sizes, axis: 2 * size} for axis, size in sizes.items() if size != 1}
    return [axis for axis, tried in doubled.items() if _progress(model, resolver, tried) != reached]
