"""Pairing the ops of two models by their order, since an edit renames everything that follows it."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from ...core.garbage import collector_paused
from ...core.results import Op
from .myers import Match, common_subsequence

Pair = tuple[Op | None, Op | None]
_NUMBERS = re.compile(r"_?\d+")


def signature(op: Op) -> Hashable:
    """What an op does, whatever it is called."""
    return (
        op.op_type, op.domain, op.attributes, op.dtype, op.input_shapes, op.output_shapes, op.macs,
        op.elementwise_flops, op.params, op.weight_bytes, op.output_bytes, op.calls,
    )  # fmt: skip


def _refine(matches: list[Match], old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Adds matches by another key, inside the gaps that earlier keys left."""
    refined, x, y = [], 0, 0
    for stop_x, stop_y in [*matches, (len(old), len(new))]:
        if x < stop_x and y < stop_y:
            refined += [(x + a, y + b) for a, b in common_subsequence(old[x:stop_x], new[y:stop_y])]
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
    # No alignment has fewer edits: each op with no equal on the other side needs one, which at best mends two.
    unequal = len(old) + len(new) - 2 * _overlap(old_work, new_work)
    fewest_possible = (unequal + abs(len(old) - len(new))) // 2
    best: list[Match] = []
    best_edits = math.inf
    for strategy in _STRATEGIES:
        matches: list[Match] = []
        for kind in strategy:
            matches = _refine(matches, old_keys[kind], new_keys[kind])
        changed = sum(old_work[x] != new_work[y] for x, y in matches)
        edits = len(old) + len(new) - 2 * len(matches) + changed
        if edits < best_edits:
            best, best_edits = matches, edits
        if edits <= fewest_possible:
            break
    partner = {y: x for x, y in best}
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
