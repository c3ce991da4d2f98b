"""Finding why an unedited op costs more: an earlier edit gave it larger inputs, or runs it more often."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.checks import Comparison, OpChange
from ..core.results import Op, Result
from ..gate.diff.likeness import attribute_changes


def _is_untouched(change: OpChange) -> bool:
    old, new = change.old, change.new
    if not (old and new) or any(attribute_changes(old, new)):
        return False
    return (old.op_type, old.dtype, old.weight_bytes) == (new.op_type, new.dtype, new.weight_bytes)


def _only_inputs_changed(change: OpChange) -> bool:
    old, new = change.old, change.new
    return bool(old and new and old.input_shapes != new.input_shapes and _is_untouched(change))


def _producers(op: Op | None, result: Result | None) -> Iterator[str]:
    if op and result:
        yield from (result.ops[each].name for each in op.producers if each < len(result.ops))


def reshaping_edit(comparison: Comparison, changes: Sequence[OpChange]) -> str | None:
    """The title of the nearest upstream edit, if these ops changed only in their input shapes."""
    if not all(map(_only_inputs_changed, changes)):
        return None
    olds = {each.old.name: each for each in comparison.op_diff if each.old}
    news = {each.new.name: each for each in comparison.op_diff if each.new}
    pending, seen = list(changes), set(map(id, changes))
    for change in pending:
        if not (change.is_minor or _only_inputs_changed(change)):
            return change.edit or None
        earlier = [news.get(name) for name in _producers(change.new, comparison.result)]
        earlier += [olds.get(name) for name in _producers(change.old, comparison.reference)]
        for each in earlier:
            if each and id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
    return None


def runner(comparison: Comparison, changes: Sequence[OpChange]) -> Op | None:
    """The Loop or If that now runs these ops another number of times, if that is all that changed."""
    if not all(_is_untouched(each) and each.delta("calls") for each in changes):
        return None
    parent, ops = changes[0].op.parent, comparison.result.ops
    return ops[parent] if parent is not None and parent < len(ops) else None
