"""Finding why an op costs more: a changed line leads to it, or an earlier edit resized it or runs it more often."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..core.checks import ChangedFile, Comparison, OpChange
from ..core.results import Frame, Op, Result
from ..gate.diff.changes import total_change
from ..gate.diff.likeness import attribute_changes


def frames_of(op: Op) -> list[Frame]:
    """The lines that lead to an op, innermost first."""
    file, _, number = (op.source or "").rpartition(":")
    return list(op.stack[::-1]) or ([Frame(file, int(number), "", "")] if number.isdecimal() else [])


def changed_line(files: Sequence[ChangedFile], changes: Sequence[OpChange], field: str) -> tuple[Frame | None, float]:
    """The changed line that leads to the most of these rows' change, and its share. A tie goes to the innermost."""
    changed, sizes = {(each.path, line) for each in files for line in each.lines}, defaultdict[Frame, float](float)
    total = total_change(changes, field)
    for change in changes if total else ():
        frames = {frame[:2]: frame for frame in frames_of(change.new)} if change.new else {}
        for frame in (frames[place] for place in frames if place in changed):
            sizes[frame] += (change.delta(field) or 0) / total
    return max(((frame, size) for frame, size in sizes.items() if size > 0), key=lambda x: x[1], default=(None, 0.0))


def changed_places(files: Sequence[ChangedFile], changes: Sequence[OpChange], field: str) -> list[tuple[str, int]]:
    """Each changed file with its line that is nearest to these rows, or 0 if it has no lines. The nearest is first."""
    leading = changed_line(files, changes, field)[0]
    frames = [leading] if leading else [frame for change in changes[:1] for frame in frames_of(change.op)]

    def distance(place: tuple[str, int]) -> tuple[float, bool]:
        near = (abs(frame.line - place[1]) for frame in frames if frame.file == place[0])
        return min(near, default=math.inf), not place[1]

    return sorted((min(((each.path, at) for at in each.lines or (0,)), key=distance) for each in files), key=distance)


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
