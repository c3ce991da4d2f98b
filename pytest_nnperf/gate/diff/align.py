"""Pairing the ops of two models by their order, since an edit renames everything that follows it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from ...core.garbage import collector_paused
from ...core.results import Op

Pair = tuple[Op | None, Op | None]
Match = tuple[int, int]
_NUMBERS = re.compile(r"_?\d+")
_EXACT_EDITS, _WINDOW = 700, 64


def signature(op: Op) -> Hashable:
    """What an op does, whatever it is called."""
    return (
        op.op_type, op.domain, op.attributes, op.dtype, op.input_shapes, op.output_shapes, op.macs,
        op.elementwise_flops, op.params, op.weight_bytes, op.output_bytes, op.calls,
    )  # fmt: skip


def _search(old: Sequence[int], new: Sequence[int], start: Match, most_edits: int) -> tuple[list[Match], Match]:
    """Myers' search for a longest common subsequence, stopped after so many edits so that time stays linear.

    Returns the matches on the path that got furthest, and where it ended.
    """
    rows, columns = len(old), len(new)
    # By diagonal: how far along `old` a path has come, where its last run of matches began, and the path before it.
    paths: dict[int, tuple[int, int, int, object]] = {}
    best: tuple[int, int, int, object] = (start[0], start[0], start[0] - start[1], None)
    for edits in range(most_edits + 1):
        for diagonal in range(start[0] - start[1] - edits, start[0] - start[1] + edits + 1, 2):
            removal, addition = paths.get(diagonal - 1), paths.get(diagonal + 1)
            if removal and removal[0] >= rows:
                removal = None
            if addition and addition[0] - diagonal > columns:
                addition = None
            before = removal if removal and (not addition or removal[0] >= addition[0]) else addition
            if edits and not before:
                continue
            x = begin = start[0] if not before else before[0] + (before is removal)
            while x < rows and x - diagonal < columns and old[x] == new[x - diagonal]:
                x += 1
                if x - begin == 3:  # A long run, as repeated blocks give on many diagonals. Slices compare it faster.
                    for stride in (128, 16):
                        while x + stride <= rows and old[x : x + stride] == new[x - diagonal : x - diagonal + stride]:
                            x += stride
            paths[diagonal] = path = (x, begin, diagonal, before)
            if 2 * x - diagonal > 2 * best[0] - best[2]:
                best = path
        if best[0] == rows and best[0] - best[2] == columns:
            break
    matches: list[Match] = []
    step: object = best
    while isinstance(step, tuple):
        end, begin, diagonal, step = step
        matches += [(x, x - diagonal) for x in range(end - 1, begin - 1, -1)]
    return matches[::-1], (best[0], best[0] - best[2])


def _anchors(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """The longest ordered run of keys that occur once on each side. They carry the search across large edits."""
    places: list[dict[int, int]] = [{}, {}]
    for side, keys in zip(places, (old, new), strict=True):
        for index, key in enumerate(keys):
            side[key] = -1 if key in side else index
    tops: list[int] = []
    chains: list[tuple[Match, object]] = []
    for key, x in places[0].items():
        if x >= 0 and (y := places[1].get(key, -1)) >= 0:
            at = bisect_left(tops, y)
            tops[at : at + 1], chains[at : at + 1] = [y], [((x, y), chains[at - 1] if at else None)]
    found: list[Match] = []
    link: object = chains[-1] if chains else None
    while isinstance(link, tuple):
        match, link = link
        found.append(match)
    return found[::-1]


def _equal_run(old: Sequence[int], new: Sequence[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _common(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Positions that hold the same key, in order."""
    shared = set(old) & set(new)
    old_at, new_at = ([index for index, key in enumerate(keys) if key in shared] for keys in (old, new))
    left, right = [old[index] for index in old_at], [new[index] for index in new_at]
    matches, end = _search(left, right, (0, 0), _EXACT_EDITS)
    if end != (len(left), len(right)):
        head = _equal_run(left, right)
        tail = _equal_run(left[head:][::-1], right[head:][::-1])
        middle = _anchors(left[head : len(left) - tail], right[head : len(right) - tail])
        ending = [(len(left) - back, len(right) - back) for back in range(tail, -1, -1)]
        matches, x, y = [], 0, 0
        for stop_x, stop_y in [*((head + a, head + b) for a, b in middle), *ending]:
            part_left, part_right, at = left[x:stop_x], right[y:stop_y], (0, 0)
            while at[0] < len(part_left) and at[1] < len(part_right):
                found, at = _search(part_left, part_right, at, _WINDOW)
                matches += [(x + a, y + b) for a, b in found]
            matches.append((stop_x, stop_y))
            x, y = stop_x + 1, stop_y + 1
        matches.pop()
    return [(old_at[x], new_at[y]) for x, y in matches]


def _refine(matches: list[Match], old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Adds matches by another key, inside the gaps that earlier keys left."""
    refined, x, y = [], 0, 0
    for stop_x, stop_y in [*matches, (len(old), len(new))]:
        if x < stop_x and y < stop_y:
            refined += [(x + a, y + b) for a, b in _common(old[x:stop_x], new[y:stop_y])]
        refined.append((stop_x, stop_y))
        x, y = stop_x + 1, stop_y + 1
    return refined[:-1]


def _keys(ops: Sequence[Op], numbers: dict[Hashable, int]) -> dict[str, list[int]]:
    def numbered(keys: Sequence[Hashable]) -> list[int]:
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    work = numbered([signature(op) for op in ops])
    # torch's exporter numbers its nodes anew on each export, and names the module in the scope.
    names = [(op.scope if op.name.startswith("node_") else op.label, op.op_type) for op in ops]
    name = numbered(names)
    role = numbered([(_NUMBERS.sub("", label), kind, None) for label, kind in names])
    return {
        "name+work": numbered(list(zip(name, work, strict=True))),
        "role+work": numbered(list(zip(role, work, strict=True))),
        "name": name,
        "role": role,
        "work": work,
        "type": numbered([op.op_type for op in ops]),
    }


# Names may be stable, renumbered or all new, and no order of keys suits each case. The smallest diff wins.
_STRATEGIES = (
    ("name+work", "name", "role+work", "work", "role", "type"),
    ("role+work", "work", "role", "type"),
    ("role", "work", "type"),
    ("work", "role", "type"),
)


@collector_paused()
def align(old: Sequence[Op], new: Sequence[Op]) -> list[Pair]:
    """Every op of both models once, in the new model's order. None stands for an op that one side lacks."""
    numbers: dict[Hashable, int] = {}
    old_keys, new_keys = _keys(old, numbers), _keys(new, numbers)
    old_work, new_work = old_keys["work"], new_keys["work"]
    fewest = len(old) + len(new) - 2 * _overlap(old_work, new_work)
    best: tuple[int, list[Match]] | None = None
    for strategy in _STRATEGIES:
        matches: list[Match] = []
        for kind in strategy:
            matches = _refine(matches, old_keys[kind], new_keys[kind])
        changed = sum(old_work[x] != new_work[y] for x, y in matches)
        edits = len(old) + len(new) - 2 * len(matches) + changed
        if best is None or edits < best[0]:
            best = edits, matches
        if edits <= max(abs(len(old) - len(new)), (fewest + abs(len(old) - len(new))) // 2):
            break
    assert best
    partner = {y: x for x, y in best[1]}
    # An op that only moved, as when an exporter sorts independent branches another way, is unchanged.
    unmatched: dict[int, deque[int]] = {}
    for x in sorted(set(range(len(old))) - set(partner.values())):
        unmatched.setdefault(old_keys["role+work"][x], deque()).append(x)
    for y, key in enumerate(new_keys["role+work"]):
        if y not in partner and unmatched.get(key):
            partner[y] = unmatched[key].popleft()
    removed = deque(sorted(x for group in unmatched.values() for x in group))
    pairs: list[Pair] = []
    for y, op in enumerate(new):
        while removed and removed[0] < partner.get(y, -1):
            pairs.append((old[removed.popleft()], None))
        pairs.append((old[partner[y]] if y in partner else None, op))
    return pairs + [(old[x], None) for x in removed]


def _overlap(old: Sequence[int], new: Sequence[int]) -> int:
    return sum((Counter(old) & Counter(new)).values())
