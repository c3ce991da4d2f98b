"""Constant folding of the small tensors that shapes and indices are computed from."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ..model import dtypes, roles
from ..model.graph import STANDARD, Model, Node
from .values import OpCall, Value

MAX_ELEMENTS = 1 << 18
"""The size of the largest tensor that is computed, so that counting stays quick and takes little memory."""
_REDUCE_AXES = 1  # The position of a reduction's `axes` input.
INDEX_TYPES = frozenset({dtypes.INT32, dtypes.INT64, dtypes.BOOL})
"""The types of index arithmetic. Floats are excluded: they may be weights, and the runtime may round differently."""


def _axes(op: OpCall) -> tuple[int, ...] | None:
    axes = op.ints(_REDUCE_AXES) if op.has(_REDUCE_AXES) else op.attr("axes")
    return tuple(axes) if axes else None


def _divide(left: dtypes.Array, right: dtypes.Array) -> Any:
    if left.dtype.kind not in "iu":
        return left / right
    return np.sign(left) * np.sign(right) * (np.abs(left) // np.abs(right))  # Integers round towards zero.


def _slice(op: OpCall) -> Any:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (op.ints(slot) if op.has(slot) else op.attr(name) for slot, name in enumerate(names, 1))
    index = [slice(None)] * len(op.shape())
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[position] if axes else position, steps[position] if steps else 1
        index[axis] = slice(max(start, -op.shape()[axis]), end, step)
    return op.data(0)[tuple(index)]


def _input_data(op: OpCall) -> list[dtypes.Array]:
    return [op.data(index) for index in range(len(op.inputs))]


def _applying(function: Callable[..., Any]) -> Callable[[OpCall], Any]:
    return lambda op: function(*_input_data(op))


def _reducing(function: Callable[..., Any]) -> Callable[[OpCall], Any]:
    return lambda op: (
        op.data(0) if not _axes(op) and op.attr("noop_with_empty_axes") else function(op.data(0), _axes(op))
    )


# Results are cast and reshaped to the inferred type and shape, so ops that do only that return their input.
_NUMPY_OPS: dict[str, Callable[[OpCall], Any]] = {
    **dict.fromkeys(
        ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda op: op.data(0)
    ),
    **{
        name: _applying(function)
        for name, function in dict[str, Callable[..., Any]](
            Add=np.add, Sub=np.subtract, Mul=np.multiply, Div=_divide, Neg=np.negative, Abs=np.abs, Sqrt=np.sqrt,
            Floor=np.floor, Ceil=np.ceil, Equal=np.equal, Less=np.less, Greater=np.greater, Where=np.where,
            LessOrEqual=np.less_equal, GreaterOrEqual=np.greater_equal, Not=np.logical_not, And=np.logical_and,
            Or=np.logical_or, Range=np.arange,
        ).items()
    },
    "Shape": lambda op: op.shape()[op.attr("start", 0) : op.attr("end")],
    "Size": lambda op: op.size(),
    "Gather": lambda op: np.take(op.data(0), op.data(1), op.attr("axis", 0)),
    "Concat": lambda op: np.concatenate(_input_data(op), op.attr("axis", 1)),
    "Slice": _slice,
    "Transpose": lambda op: np.transpose(op.data(0), op.attr("perm")),
    "Expand": lambda op: np.broadcast_to(op.data(0), op.output_shape()),
    "ConstantOfShape": lambda op: np.full(op.ints(0), _fill_value(op)),
    "Mod": lambda op: (np.fmod if op.attr("fmod") else np.mod)(op.data(0), op.data(1)),
    "Min": lambda op: functools.reduce(np.minimum, _input_data(op)),
    "Max": lambda op: functools.reduce(np.maximum, _input_data(op)),
    "ReduceProd": _reducing(np.prod),
    "ReduceMax": _reducing(np.max),
    "ReduceMin": _reducing(np.min),
}  # fmt: skip


def _fill_value(op: OpCall) -> Any:
    value = op.attr("value")
    return 0 if value is None else numpy_helper.to_array(value).ravel()[0]


def _by_reference(op: OpCall) -> list[Any]:
    """Computes the outputs with onnx's reference implementation, which has every op but is slow to import."""
    from onnx.reference import ReferenceEvaluator

    node = op.node
    feeds = {f"i{index}": op.data(index) for index in range(len(op.inputs)) if op.has(index)}
    inputs = [f"i{index}" if op.has(index) else "" for index in range(len(op.inputs))]
    proto = helper.make_node(node.op_type, inputs, [f"o{index}" for index in range(len(node.outputs))])
    proto.attribute.extend(node.attributes.values())
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph([proto], "fold", list(map(untyped, feeds)), list(map(untyped, proto.output)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(ReferenceEvaluator(graph, opsets={STANDARD: node.opset}).run(None, feeds))


def fold(op: OpCall) -> Sequence[Value]:
    """The outputs with their data filled in, if it is small and can be computed exactly; otherwise as they were."""
    node, present = op.node, [value for value in op.inputs if value is not None]
    if node.domain != STANDARD or node.op_type in roles.RANDOM:
        return op.outputs
    measuring = node.op_type in roles.SHAPE_ONLY_OPS
    if not measuring and any(value.data is None for value in present):
        return op.outputs
    fed = not measuring and any(value.fed for value in present)
    try:
        if node.op_type != "NonZero" and sum(map(op.output_size, range(len(op.outputs)))) > MAX_ELEMENTS:
            return op.outputs
        with np.errstate(all="ignore"):
            if node.op_type in _NUMPY_OPS:
                results = [_NUMPY_OPS[node.op_type](op)]
            elif fed and any(value.dtype in dtypes.FLOATS for value in present):
                return op.outputs  # Rounding may differ from the runtime's, so let a run decide.
            else:
                results = _by_reference(op)
            folded = []
            for value, result in zip(op.outputs, results, strict=True):
                array = np.asarray(result).astype(dtypes.to_numpy(value.dtype))
                array = array if value.shape is None else array.reshape(value.shape)
                folded.append(Value(value.dtype, array.shape, array, fed=fed))
            return folded
    except Exception:  # The reference implementation raises anything. Its failure only means "not known".
        return op.outputs


def looks_up(node: Node) -> bool:
    return node.domain == STANDARD and node.op_type in ("Gather", "GatherElements") and len(node.inputs) == 2


def index_sources(model: Model) -> set[int]:
    """Every tensor whose values lead to indices through ops that are quick to compute.

    Tensors made in a loop are left out: their values would make each iteration differ, so each would need a walk.
    """
    bodies = [graph for node in model.nodes if node.op_type == "Loop" for graph in node.graphs.values()]
    looping = {node for body in bodies for node in body.walk()}
    pending = [node.inputs[1] for node in model.nodes if looks_up(node)]
    sources: set[int] = set()
    while pending:
        tensor = pending.pop()
        producer = model.producers.get(tensor)
        if not tensor or tensor in sources:
            continue
        if tensor in model.stored:
            sources.add(tensor)
        elif producer and producer not in looping and producer.op_type in _NUMPY_OPS:
            sources.add(tensor)
            pending += () if producer.op_type in roles.SHAPE_ONLY_OPS else producer.inputs
    return sources
