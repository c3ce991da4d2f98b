"""Grouping changed ops into the edits that a person made. A replacement is one edit, and repeats are reported once."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.checks import OpChange
from ...core.results import RECOMPUTE, Op
from ...core.units import plural, some_of
from .likeness import attribute_changes, is_alike, is_bookkeeping

_MAX_TYPES, _MAX_NUMBERS, _MAX_KINDS_OF_A_TYPE = 4, 3, 4
_OF_CALLS = ("aten", "jax")
"""The domains of ops whose names, without a scope, say less than their source lines do."""
_SCALING = ("Cast", "Mul")
_SHARED_TYPES = 0.7
"""Two replacements are alike if their sets of op types have at least this Jaccard similarity."""
_NUMBER = re.compile(r"([0-9]+)")


@dataclass
class ModelEdit:
    """One edit, in one place."""

    changes: list[OpChange]
    kind: Hashable
    """A key that all repeats of this edit share."""
    title: str = ""
    """What the edit did. It is empty for a replacement, whose title depends on its repeats."""


class _ReplacementKind(NamedTuple):
    """The kind of a replacement: the op types that it removes, those that it adds, and those of them with MACs."""

    removed: frozenset[str]
    added: frozenset[str]
    products: frozenset[str]

    def resembles(self, other: _ReplacementKind) -> bool:
        """Whether both are the same replacement. A fused op's expansion varies by layer, but not in its products."""

        def overlap(mine: frozenset[str], theirs: frozenset[str]) -> bool:
            return len(mine & theirs) >= _SHARED_TYPES * len(mine | theirs)

        is_replacement = bool(self.removed and self.added)
        is_near = overlap(self.removed, other.removed) and overlap(self.added, other.added)
        return is_replacement and is_near and self.products == other.products


def is_minor(change: OpChange) -> bool:
    """Whether the change is only another way to write the same model, or no change at all."""
    sides = [op for op in (change.old, change.new) if op]
    if len(sides) == 2 and sides[0].kernel and sides[1].kernel and sides[0].device != sides[1].device:
        return False
    if change.delta("host_syncs"):
        return False
    return all(map(is_bookkeeping, sides)) or (len(sides) == 2 and is_alike(*sides))


def _type_label(op: Op) -> str:
    """The op's type, with "quantised" added if its weights are narrow. In QDQ form the type does not show that."""
    is_plain = op.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose")
    return f"quantised {op.op_type}" if is_plain and 0 < op.weight_bytes < 1.7 * op.params else op.op_type


def _conversion_title(change: OpChange) -> str:
    """A title if the op changed type or was quantised or dequantised, else "". A resized op gets a different title."""
    old, new = change.old, change.new
    assert old and new
    if old.op_type != new.op_type:
        size = ""
        if old.macs and new.macs and old.macs != new.macs:
            size = "larger " if new.macs > old.macs else "smaller "
        return f"{_type_label(old)} -> {size}{_type_label(new)}"
    is_same_layer = old.params and (old.macs, old.dtype, old.output_shapes) == (new.macs, new.dtype, new.output_shapes)
    if not (is_same_layer and new.params):
        return ""
    shrinkage = (old.weight_bytes / old.params) / (new.weight_bytes / new.params or 1)
    forms = [f"quantised {new.op_type}" if narrow else new.op_type for narrow in (shrinkage <= 0.6, shrinkage >= 1.7)]
    return " -> ".join(forms) if forms[0] != forms[1] else ""


def _has_same_shapes(old: Op, new: Op) -> bool:
    return (old.input_shapes, old.output_shapes) == (new.input_shapes, new.output_shapes)


def _new_form(change: OpChange) -> str:
    """A title if the op was converted, or has another dtype at the same shapes. Otherwise ""."""
    old, new = change.old, change.new
    if not (old and new and new.kind == "op"):
        return ""
    is_recast = old.dtype != new.dtype and _has_same_shapes(old, new)
    return _conversion_title(change) or (f"{old.dtype} -> {new.dtype}" if is_recast else "")


def replaces_ops(changes: Sequence[OpChange]) -> bool:
    """Whether an edit puts other ops, or another form of an op, in the place of the old ones."""
    kinds = {change.change for change in changes if change.op.kind == "op"}
    return {"added", "removed"} <= kinds or any(map(_new_form, changes))


def _in_place(change: OpChange) -> ModelEdit:
    old, new = change.old, change.new
    assert old and new
    if title := _new_form(change):
        return ModelEdit([change], title, title)
    shapes = () if _has_same_shapes(old, new) else (_NUMBER.sub("", new.scope), old.input_shapes, new.input_shapes)
    kind = new.op_type, str(attribute_changes(old, new)), shapes, new.calls < old.calls
    return ModelEdit([change], kind, new.op_type)


def _quantisation_ops(changes: Sequence[OpChange], hosts: Sequence[int], new_ops: Sequence[Op]) -> dict[int, int]:
    """Maps the position of each op that quantises, casts or scales to that of the nearest converted op in `hosts`."""
    host_of, scaled = {}, {id(changes[host].new) for host in hosts if "Integer" in changes[host].op_type}
    for position, change in enumerate(changes if hosts else ()):
        op = change.op
        if change.change == "changed":
            continue
        follows = change.new and op.op_type in _SCALING and any(id(new_ops[each]) in scaled for each in op.producers)
        if follows or "uantizeLinear" in op.op_type or (op.op_type in _SCALING and "_quant" in op.name):
            near = hosts[max(bisect.bisect(hosts, position) - 1, 0) :][:2]
            host_of[position] = min(near, key=lambda host: abs(host - position))
            scaled |= {id(op)} if op.op_type == "Cast" else set()
    return host_of


def _types(changes: Iterable[OpChange], change: str) -> list[str]:
    """The distinct op types with this kind of change, in order. If they are too many to show, products go first."""
    ops = [each.op for each in changes if each.change == change]
    counts, products = Counter(op.op_type for op in ops), {op.op_type for op in ops if op.macs}
    return sorted(counts, key=lambda name: name not in products) if len(counts) > _MAX_TYPES else list(counts)


def _replacement(changes: list[OpChange]) -> ModelEdit:
    removed, added = (frozenset(_types(changes, change)) for change in ("removed", "added"))
    products = frozenset(change.op_type for change in changes if change.op.macs)
    return ModelEdit(changes, _ReplacementKind(removed, added, products))


def _split(run: list[OpChange]) -> Iterator[ModelEdit]:
    """Splits a run of added and removed ops into edits, at its first and last product (a norm, then an attention).

    A run that only adds or only removes is split by scope instead, unless its ops share one.
    """
    sides = [[each for each in run if each.change == change] for change in ("removed", "added")]
    products = [[index for index, each in enumerate(side) if each.op.macs] for side in sides]
    if not all(sides) and not all(each.op.scope and _shared_scope(run) for each in run[:1] + run[-1:]):
        yield from (_replacement(list(part)) for _, part in itertools.groupby(run, lambda each: each.op.scope))
        return
    if not all(products):
        yield _replacement(run)
        return
    before = [side[: at[0]] for side, at in zip(sides, products, strict=True)]
    after = [side[at[-1] + 1 :] for side, at in zip(sides, products, strict=True)]
    outer = [[*part[0], *part[1]] for part in (before, after) if all(part)]
    taken = {id(change) for part in outer for change in part}
    yield from map(_replacement, [[change for change in run if id(change) not in taken], *outer])


def find(changes: Sequence[OpChange], new_ops: Sequence[Op]) -> list[ModelEdit]:
    """The edits among `changes`, which must hold every op of both models, in order."""
    again = [each for each in changes if each.op.phase == RECOMPUTE and each.change != "changed"]
    if again:
        others = [each for each in changes if each.op.phase != RECOMPUTE or each.change == "changed"]
        return [*find(others, new_ops), ModelEdit(again, RECOMPUTE, "recompute (activation checkpointing)")]
    edited = {position for position, change in enumerate(changes) if not is_minor(change)}
    in_place = {at: _in_place(changes[at]) for at in sorted(edited) if changes[at].change == "changed"}
    helpers = _quantisation_ops(changes, [at for at in in_place if _conversion_title(changes[at])], new_ops)
    for position, host in helpers.items():
        in_place[host].changes.append(changes[position])
    kept = (at for at, change in enumerate(changes) if at in edited or not is_bookkeeping(change.op))
    runs = itertools.groupby((changes[at] for at in kept if at not in helpers), lambda x: x.change == "changed")
    return [*in_place.values(), *(edit for is_paired, run in runs if not is_paired for edit in _split(list(run)))]


def repeats(edits: Sequence[ModelEdit]) -> list[list[ModelEdit]]:
    """Groups the repeats of each edit. A type that changed in many ways, as after a change of width, is one group."""
    kinds = Counter(title for title, _ in {(edit.title, edit.kind) for edit in edits})
    groups: dict[Hashable, list[ModelEdit]] = {}
    for edit in edits:
        key = edit.title if edit.title and kinds[edit.title] > _MAX_KINDS_OF_A_TYPE else edit.kind
        if isinstance(key, _ReplacementKind) and key not in groups:
            key = next((each for each in groups if isinstance(each, _ReplacementKind) and each.resembles(key)), key)
        groups.setdefault(key, []).append(edit)
    return list(groups.values())


def _with_numbers_joined(names: Sequence[str]) -> str | None:
    """One pattern, such as `layer.{2,4}/dense`, for names that differ only in their numbers. Otherwise None."""
    pieces = [_NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return None
    columns = [list(dict.fromkeys(column)) for column in zip(*pieces, strict=True)]
    return "".join(
        each[0] if len(each) == 1 else f"{{{','.join(each)}}}" if len(names) <= _MAX_NUMBERS else "*"
        for each in columns
    )


def _common_prefix(parts: Iterable[Sequence[str]]) -> list[str]:
    same = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))
    return [column[0] for column in same]


def _scope_pattern(scopes: Iterable[str]) -> str:
    names = sorted(set(scopes))
    if (joined := _with_numbers_joined(names)) is not None and (joined.count("*") < 2 or "/" not in joined):
        return joined
    separator = "/" if any("/" in name for name in names) else "."
    paths = [name.split(separator) for name in names]
    ending = _common_prefix(path[::-1] for path in paths)[::-1]
    return separator.join(["*", *ending] if ending else [*start, "*"] if (start := _common_prefix(paths)) else [])


def _shared_scope(changes: Iterable[OpChange]) -> str:
    scopes = [each.op.scope for each in changes if each.op.scope] or [""]
    separator = "/" if "/" in "".join(scopes) else "."
    return separator.join(_common_prefix(scope.split(separator) for scope in scopes))


def _scope(edit: ModelEdit) -> str:
    """The edit's scope. A replacement takes it from the side with more ops, since a fused op has none of its own."""
    sides = ([each for each in edit.changes if each.change == change] for change in ("added", "removed"))
    longer = max(sides, key=len)
    return _shared_scope(edit.changes[:1] if edit.title else longer)


def title(group: Sequence[ModelEdit], leader: OpChange) -> str:
    """The title of a group, such as `22x Relu -> Sigmoid, Mul in */activation`. A single op goes by its name."""
    changes, what = [change for edit in group for change in edit.changes], group[0].title
    if group[0].kind == RECOMPUTE:
        return what
    if leader.op.kind == "python" and len(changes) > 1:
        return f"{leader.op.label} and {plural(len(changes) - 1, 'more line')}"
    if len(changes) == 1 and not replaces_ops(changes):
        label, kind = leader.op.label, leader.op_type
        return label if kind in label or leader.op.kind != "op" else f"{label} ({kind})"
    if not what:
        removed, added = (some_of(_types(changes, change), _MAX_TYPES) for change in ("removed", "added"))
        what = f"{removed} -> {added}" if removed and added else removed or added
    is_one_kind = len({(change.change, change.op_type) for change in changes}) == 1
    count, where = len(changes if is_one_kind else group), _scope_pattern(map(_scope, group))
    what = f"{count:,}x {what}" if count > 1 else what
    if where.strip("*"):
        return f"{what} in {where}"
    place = leader.op.source if leader.op.domain in _OF_CALLS and leader.op.source else leader.op.label
    return what if count > _MAX_NUMBERS else f"{what} {'such as' if count > 1 else 'at'} {place}"
