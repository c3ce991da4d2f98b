"""Sequences and optionals. An optional is its element, or an empty sequence."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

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


class _Sequence(IntEnum):
    """The inputs of ops that read a sequence. SequenceAt and SequenceErase also take a position."""

    INPUT_SEQUENCE = 0
    POSITION = 1


class _Insert(IntEnum):
    INPUT_SEQUENCE = 0
    TENSOR = 1
    POSITION = 2


class _Split(IntEnum):
    SPLIT = 1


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
    sequence = op.input(_Insert.INPUT_SEQUENCE)
    if sequence.items is None:
        raise UnknownError
    items = list(sequence.items)
    is_unknown = op.has(_Insert.POSITION) and op.input(_Insert.POSITION).data is None
    position = op.ints(_Insert.POSITION)[0] if op.has(_Insert.POSITION) and not is_unknown else len(items)
    items.insert(position, op.input(_Insert.TENSOR))
    return [sequence_of(items, shuffled=is_unknown or sequence.shuffled)]


@shape_rule("SequenceErase")
def _erase(op: OpCall) -> list[Value]:
    items = members(op.input(_Sequence.INPUT_SEQUENCE))
    del items[op.ints(_Sequence.POSITION)[0] if op.has(_Sequence.POSITION) else -1]
    return [sequence_of(items)]


@shape_rule("SequenceAt")
def _at(op: OpCall) -> list[Value]:
    items = members(op.input(_Sequence.INPUT_SEQUENCE))
    if op.input(_Sequence.POSITION).data is None and len({item.shape for item in items}) == 1:
        return [Value(items[0].dtype, items[0].shape)]
    return [items[op.ints(_Sequence.POSITION)[0]]]


@shape_rule("SequenceLength")
def _length(op: OpCall) -> list[Value]:
    sequence = op.input(_Sequence.INPUT_SEQUENCE)
    return [
        Value(dtypes.INT64, (), None if sequence.items is None or sequence.shuffled else np.array(len(sequence.items)))
    ]


@shape_rule("SplitToSequence")
def _split(op: OpCall) -> list[Value]:
    shape = op.shape()
    axis = op.attr("axis", 0) % len(shape)
    if op.has(_Split.SPLIT) and op.input(_Split.SPLIT).data is None:
        return [sequence_of([Value(op.dtype(), shape)], shuffled=True)]
    if op.has(_Split.SPLIT) and op.shape(_Split.SPLIT):
        sizes = op.ints(_Split.SPLIT)
    else:
        step = op.ints(_Split.SPLIT)[0] if op.has(_Split.SPLIT) else 1
        sizes = [min(step, shape[axis] - start) for start in range(0, shape[axis], step)]
    keeps_axis = op.has(_Split.SPLIT) or op.attr("keepdims", 1)
    before, after = shape[:axis], shape[axis + 1 :]
    shapes = [(*before, size, *after) if keeps_axis else (*before, *after) for size in sizes]
    return [sequence_of(Value(op.dtype(), part) for part in shapes)]


@shape_rule("ConcatFromSequence")
def _concatenate(op: OpCall) -> list[Value]:
    parts = OpCall(op.node, members(op.input(_Sequence.INPUT_SEQUENCE)))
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
