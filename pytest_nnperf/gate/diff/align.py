"""Pairing the ops of two models by their order, since an edit can renumber the names of all later ops."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from ...core.garbage import collector_paused
from ...core.results import RECOMPUTE, Op
from .likeness import cost, family, signature

Match = tuple[int, int]
"""A position in the old list, and one in the new."""
Pair = tuple[Op | None, Op | None]
_NUMBERS = re.compile(r"_?\d+")
_QUANTISED_ENDINGS = ("_quant", "_Q4", "_Q8")
"""The suffixes that onnxruntime's quantisers add to an op's name."""
_MAX_TABLE_BITS = 1 << 30


def either(pair: Pair) -> Op:
    """The op as it is now, or as it was if it is gone."""
    op = pair[1] or pair[0]
    assert op
    return op


def common_subsequence(old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Pairs of positions with equal keys, in order. The subsequence is a longest one unless the lists are very long."""
    if old == new:
        return [(at, at) for at in range(len(old))]
    from rapidfuzz.distance import LCSseq, Levenshtein

    # LCSseq keeps a bit for each pair of keys. Levenshtein needs only linear memory, but may find fewer matches.
    fits = len(old) * len(new) <= _MAX_TABLE_BITS
    edits = LCSseq.editops(old, new) if fits else Levenshtein.editops(old, new, score_hint=1)
    return [(block.a + step, block.b + step) for block in edits.as_matching_blocks() for step in range(block.size)]


def _refine(matches: list[Match], old: Sequence[int], new: Sequence[int]) -> list[Match]:
    """Adds matches by another key, inside the gaps that earlier keys left."""
    refined, x, y = [], 0, 0
    for stop_x, stop_y in [*matches, (len(old), len(new))]:
        if x < stop_x and y < stop_y:
            refined += [(x + a, y + b) for a, b in common_subsequence(old[x:stop_x], new[y:stop_y])]
        refined.append((stop_x, stop_y))
        x, y = stop_x + 1, stop_y + 1
    return refined[:-1]


def _label(op: Op) -> tuple[str, str]:
    """An op's label without a quantiser's suffix, and its type family. Quantising the op changes neither."""
    if op.name.endswith(_QUANTISED_ENDINGS):
        return op.label.rpartition("_")[0], family(op.op_type)
    return op.label, family(op.op_type)


def _is_path(op: Op) -> bool:
    """Whether its name is its place in the model, and not a number that an exporter gave it."""
    return bool(op.scope) and not op.name.startswith("node_")


def _keys(ops: Sequence[Op], numbers: dict[Hashable, int]) -> dict[str, list[int]]:
    def numbered(keys: Sequence[Hashable]) -> list[int]:
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    work = numbered([signature(op) for op in ops])
    # torch's exporter numbers its nodes anew on each export, and names the module in the scope.
    names = [(op.scope, op.op_type) if op.name.startswith("node_") else _label(op) for op in ops]
    name = numbered(names)
    role = numbered([(_NUMBERS.sub("", label), kind, None) for label, kind in names])
    # Exporters number the ops of one type in a scope, so their labels can shift. `object()` matches nothing.
    per_scope = Counter((op.scope, op.op_type) for op in ops if op.scope and not op.macs)
    stable = [object() if per_scope[op.scope, op.op_type] > 1 else _label(op) for op in ops]
    return {
        "name+work": numbered(list(zip(name, work, strict=True))),
        "role+work": numbered(list(zip(role, work, strict=True))),
        "path+work": numbered([(stable[at], work[at]) if _is_path(op) else object() for at, op in enumerate(ops)]),
        "label": numbered(stable),
        "name": name,
        "role": role,
        "work": work,
        "cost": numbered([cost(op) for op in ops]),
        "product": numbered([(family(op.op_type), op.macs) if op.macs else object() for op in ops]),
        "type": numbered([op.op_type for op in ops]),
        "family": numbered([family(op.op_type) for op in ops]),
    }


# Names may be stable, renumbered or all new, and no order of keys suits each case. The smallest diff wins.
_STRATEGIES = (
    ("name+work", "name", "role+work", "work", "product", "cost", "role", "type", "family"),
    ("role+work", "work", "product", "cost", "role", "type", "family"),
    ("role", "work", "product", "cost", "type", "family"),
    ("product", "work", "cost", "role", "type", "family"),
)
_MAX_ROW_RATIO = 0.8
"""A later strategy must cut the rows below this ratio. Shifting identical blocks saves a few, but ignores names."""
_KEYS_FOR_MOVED_OPS = ("name+work", "role+work", "work", "cost", "product", "label")


@collector_paused()
def align(old: Sequence[Op], new: Sequence[Op]) -> list[Pair]:
    """Every op of both models once, in the new model's order. None stands for an op that one side lacks.

    Recomputed ops repeat the forward's, and must not be paired with those or with the backward's.
    """
    again = [[op for op in ops if op.phase == RECOMPUTE] for ops in (old, new)]
    if not any(again):
        return _align(old, new)
    return _align(*([op for op in ops if op.phase != RECOMPUTE] for ops in (old, new))) + _align(*again)


def _align(old: Sequence[Op], new: Sequence[Op]) -> list[Pair]:
    numbers: dict[Hashable, int] = {}
    old_keys, new_keys = _keys(old, numbers), _keys(new, numbers)
    old_work, new_work = old_keys["work"], new_keys["work"]
    # A lower bound on the edits: each op with no equal on the other side needs one, and one edit covers at most two.
    unequal = len(old) + len(new) - 2 * (Counter(old_work) & Counter(new_work)).total()
    fewest_possible = (unequal + abs(len(old) - len(new))) // 2
    best: list[Match] = []
    best_rows = math.inf
    is_shown = [[op.op_type not in ("Constant", "Identity") for op in ops] for ops in (old, new)]
    for strategy in _STRATEGIES:
        matches: list[Match] = []
        for kind in strategy:
            matches = _refine(matches, old_keys[kind], new_keys[kind])
        changed = sum(old_work[x] != new_work[y] for x, y in matches)
        rows_saved = sum(1 + (old_work[x] == new_work[y]) for x, y in matches if is_shown[0][x] and is_shown[1][y])
        if (rows := sum(map(sum, is_shown)) - rows_saved) < _MAX_ROW_RATIO * best_rows:
            best, best_rows = matches, rows
        if len(old) + len(new) - 2 * len(matches) + changed <= fewest_possible:
            break
    partner = _with_moved_ops({y: x for x, y in best}, old_keys, new_keys)
    removed = deque(sorted(set(range(len(old))) - set(partner.values())))
    in_order = {y: x for x, y in best if partner.get(y) == x}
    pairs: list[Pair] = []
    for y, op in enumerate(new):
        while removed and removed[0] < in_order.get(y, -1):
            pairs.append((old[removed.popleft()], None))
        pairs.append((old[partner[y]] if y in partner else None, op))
    return pairs + [(old[x], None) for x in removed]


def _with_moved_ops(
    partner: dict[int, int], old_keys: dict[str, list[int]], new_keys: dict[str, list[int]]
) -> dict[int, int]:
    """Adds pairs for ops that only moved, as when an exporter sorts independent branches differently.

    An op that kept its path and its work is paired in any case. One whose shapes changed when it moved is matched by
    its label. Pairing by order may have joined two unrelated ops, so a pair that differs in cost is undone if either
    op has a better match, provided that they differ in role too, or that the new op's name and work were there before.
    """
    old_cost, new_cost, were_there = old_keys["cost"], new_keys["cost"], set(old_keys["name+work"])
    doubtful = {
        y: x
        for y, x in partner.items()
        if old_cost[x] != new_cost[y]
        and (old_keys["role"][x] != new_keys["role"][y] or new_keys["name+work"][y] in were_there)
    }
    olds, news = (_unique_positions(keys["path+work"]) for keys in (old_keys, new_keys))
    kept = {y: olds[key] for key, y in news.items() if key in olds}
    taken = set(kept.values())
    paired = {y: x for y, x in partner.items() if y not in doubtful and x not in taken} | kept
    for kind in _KEYS_FOR_MOVED_OPS:
        free: dict[int, deque[int]] = {}
        for x in sorted(set(range(len(old_cost))) - set(paired.values())):
            free.setdefault(old_keys[kind][x], deque()).append(x)
        for y, key in enumerate(new_keys[kind]):
            if y not in paired and free.get(key):
                paired[y] = free[key].popleft()
    taken = set(paired.values())
    return paired | {y: x for y, x in doubtful.items() if y not in paired and x not in taken}


def _unique_positions(keys: Sequence[int]) -> dict[int, int]:
    counts = Counter(keys)
    return {key: position for position, key in enumerate(keys) if counts[key] == 1}
