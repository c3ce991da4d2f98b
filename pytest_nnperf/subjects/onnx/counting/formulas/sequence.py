"""Sequences and optionals. An optional is its element, or an empty sequence."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...model import dtypes
from ..inference import like
from ..registry import formula, shape_rule
from ..values import OpCall, UnknownError, Value
from .movement import move

formula(
    "SequenceEmpty SequenceConstruct SequenceInsert SequenceErase SequenceAt SequenceLength SplitToSequence "
    "ConcatFromSequence Optional OptionalGetElement OptionalHasElement"
)(move)


_POSITION, _INSERT_POSITION, _SPLIT = 1, 2, 1


def members(value: Value) -> list[Value]:
    if value.items is None or value.shuffled:
        raise UnknownError
    return list(value.items)


def sequence_of(items: Iterable[Value], *, shuffled: bool = False) -> Value:
    held = tuple(items)
    return Value(held[0].dtype if held else 0, items=held, shuffled=shuffled)


@shape_rule("SequenceEmpty SequenceConstruct")
def _construct(op: OpCall) -> list[Value]:
    return [sequence_of(map(op.input, range(len(op.inputs))))]


@shape_rule("SequenceInsert")
def _insert(op: OpCall) -> list[Value]:
    sequence, tensor = op.input(0), op.input(1)
    if sequence.items is None:
        raise UnknownError
    items = list(sequence.items)
    is_unknown = op.has(_INSERT_POSITION) and op.input(_INSERT_POSITION).data is None
    position = op.ints(_INSERT_POSITION)[0] if op.has(_INSERT_POSITION) and not is_unknown else len(items)
    items.insert(position, tensor)
    return [sequence_of(items, shuffled=is_unknown or sequence.shuffled)]


@shape_rule("SequenceErase")
def _erase(op: OpCall) -> list[Value]:
    items = members(op.input(0))
    del items[op.ints(_POSITION)[0] if op.has(_POSITION) else -1]
    return [sequence_of(items)]


@shape_rule("SequenceAt")
def _at(op: OpCall) -> list[Value]:
    items = members(op.input(0))
    if op.input(_POSITION).data is None and len({item.shape for item in items}) == 1:
        return [Value(items[0].dtype, items[0].shape)]
    return [items[op.ints(_POSITION)[0]]]


@shape_rule("SequenceLength")
def _length(op: OpCall) -> list[Value]:
    sequence = op.input(0)
    length = None if sequence.items is None or sequence.shuffled else np.array(len(sequence.items))
    return [Value(dtypes.INT64, (), length)]


@shape_rule("SplitToSequence")
def _split(op: OpCall) -> list[Value]:
    shape = op.shape()
    axis = op.attr("axis", 0) % len(shape)
    if op.has(_SPLIT) and op.input(_SPLIT).data is None:
        return [sequence_of([Value(op.dtype(), shape)], shuffled=True)]
    if op.has(_SPLIT) and op.shape(_SPLIT):
        sizes = op.ints(_SPLIT)
    else:
        step = op.ints(_SPLIT)[0] if op.has(_SPLIT) else 1
        sizes = [min(step, shape[axis] - start) for start in range(0, shape[axis], step)]
    keeps_axis = op.has(_SPLIT) or op.attr("keepdims", 1)
    before, after = shape[:axis], shape[axis + 1 :]
    shapes = [(*before, size, *after) if keeps_axis else (*before, *after) for size in sizes]
    return [sequence_of(Value(op.dtype(), part) for part in shapes)]


@shape_rule("ConcatFromSequence")
def _concatenate(op: OpCall) -> list[Value]:
    parts = OpCall(op.node, members(op.input(0)))
    shapes = [parts.shape(index) for index in range(len(parts.inputs))]
    if op.attr("new_axis"):
        axis = op.attr("axis") % (len(shapes[0]) + 1)
        shapes = [(*shape[:axis], 1, *shape[axis:]) for shape in shapes]
    return [Value(parts.dtype(), like(op, "Concat", *shapes))]


@shape_rule("Optional OptionalGetElement")
def _optional(op: OpCall) -> list[Value]:
    return [op.input(0) if op.has(0) else sequence_of([])]


@shape_rule("OptionalHasElement")
def _has_element(op: OpCall) -> list[Value]:
    return [Value(dtypes.BOOL, ())]
