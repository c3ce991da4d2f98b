"""The common subsequence of two lists of keys, by Myers' diff.

Throughout, `x` is a position in the old list and `y` one in the new. A diagonal is the points with the same `x - y`.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

Match = tuple[int, int]
"""A position in the old list, and one in the new."""

_EXACT_EDITS = 700  # The search is quadratic in the number of edits, so beyond this many it turns approximate.
_WINDOW_EDITS = 64  # The approximate search looks this many edits ahead at a time.
_LONG_RUN = 3  # A run of this many matches is probably long. Repeated blocks cause such runs on many diagonals.
_STRIDES = (128, 16)  # Slices of these lengths compare a long run faster than single keys do.
_REPEATED = -1


@dataclass(slots=True)
class _Path:
    """A path through both lists whose last run of matches covers the old positions from `begin` up to `end`."""

    begin: int
    end: int
    diagonal: int
    before: _Path | None


@dataclass(slots=True)
class _Chain:
    """Matches in order on both sides, linked from the last one back."""

    last: Match
    before: _Chain | None


def common_subsequence(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Pairs of positions with equal keys, in order. The subsequence is a longest one unless the lists differ widely."""
    shared = set(old) & set(new)
    old_at = [x for x, key in enumerate(old) if key in shared]
    new_at = [y for y, key in enumerate(new) if key in shared]
    old_shared, new_shared = [old[x] for x in old_at], [new[y] for y in new_at]
    matches, end = _search(old_shared, new_shared, (0, 0), _EXACT_EDITS)
    if end != (len(old_shared), len(new_shared)):
        matches = _search_between_anchors(old_shared, new_shared)
    return [(old_at[x], new_at[y]) for x, y in matches]


def _search(old: Sequence[int], new: Sequence[int], start: Match, max_edits: int) -> tuple[list[Match], Match]:
    """Myers' search for a longest common subsequence, stopped after `max_edits` so that time stays linear.

    Returns the matches on the path that got furthest, and where it ended.
    """
    rows, columns = len(old), len(new)
    start_x, start_y = start
    first_diagonal = start_x - start_y
    furthest: dict[int, _Path] = {}  # By diagonal.
    best, best_progress = _Path(start_x, start_x, first_diagonal, None), start_x + start_y
    for edits in range(max_edits + 1):
        for diagonal in range(first_diagonal - edits, first_diagonal + edits + 1, 2):
            removal, addition = furthest.get(diagonal - 1), furthest.get(diagonal + 1)
            if removal and removal.end >= rows:
                removal = None
            if addition and addition.end - diagonal > columns:
                addition = None
            before: _Path | None
            if removal and (not addition or removal.end >= addition.end):
                before, begin = removal, removal.end + 1
            elif addition:
                before, begin = addition, addition.end
            elif edits == 0:
                before, begin = None, start_x
            else:
                continue
            x = begin
            while x < rows and x - diagonal < columns and old[x] == new[x - diagonal]:
                x += 1
                if x - begin == _LONG_RUN:
                    for stride in _STRIDES:
                        while x + stride <= rows and old[x : x + stride] == new[x - diagonal : x - diagonal + stride]:
                            x += stride
            furthest[diagonal] = path = _Path(begin, x, diagonal, before)
            progress = 2 * x - diagonal  # x + y
            if progress > best_progress:
                best, best_progress = path, progress
        if best_progress == rows + columns:
            break
    return _matches_on(best), (best.end, best.end - best.diagonal)


def _matches_on(path: _Path | None) -> list[Match]:
    backwards: list[Match] = []
    while path:
        diagonal = path.diagonal
        backwards += [(x, x - diagonal) for x in range(path.end - 1, path.begin - 1, -1)]
        path = path.before
    return backwards[::-1]


def _search_between_anchors(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Matches the anchors and the equal ending outright, and searches each gap before them a window at a time."""
    head = _common_prefix_length(old, new)
    tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
    anchors = [(head + x, head + y) for x, y in _anchors(old[head : len(old) - tail], new[head : len(new) - tail])]
    ending = [(len(old) - back, len(new) - back) for back in range(tail, 0, -1)]
    past_the_end = (len(old), len(new))
    matches: list[Match] = []
    gap_x = gap_y = 0
    for stop_x, stop_y in [*anchors, *ending, past_the_end]:
        old_gap, new_gap = old[gap_x:stop_x], new[gap_y:stop_y]
        at_x = at_y = 0
        while at_x < len(old_gap) and at_y < len(new_gap):
            found, (at_x, at_y) = _search(old_gap, new_gap, (at_x, at_y), _WINDOW_EDITS)
            matches += [(gap_x + x, gap_y + y) for x, y in found]
        matches.append((stop_x, stop_y))
        gap_x, gap_y = stop_x + 1, stop_y + 1
    return matches[:-1]


def _common_prefix_length(old: Sequence[int], new: Sequence[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _unique_positions(keys: Sequence[int]) -> dict[int, int]:
    """Where each key that occurs only once is, in order."""
    positions: dict[int, int] = {}
    for index, key in enumerate(keys):
        positions[key] = _REPEATED if key in positions else index
    return {key: index for key, index in positions.items() if index != _REPEATED}


def _anchors(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """The longest common subsequence of the keys that occur once on each side. It bridges large edits."""
    in_new = _unique_positions(new)
    # For each length, the chain that ends earliest in the new list, and where it ends there.
    chains: list[_Chain] = []
    ends: list[int] = []
    for key, x in _unique_positions(old).items():
        if (y := in_new.get(key)) is None:
            continue
        at = bisect_left(ends, y)
        chain = _Chain((x, y), chains[at - 1] if at else None)
        if at == len(chains):
            chains.append(chain)
            ends.append(y)
        else:
            chains[at], ends[at] = chain, y
    backwards: list[Match] = []
    link = chains[-1] if chains else None
    while link:
        backwards.append(link.last)
        link = link.before
    return backwards[::-1]
