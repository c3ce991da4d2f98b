"""The output shapes of one op call: our rule where there is one, and otherwise onnx's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper

from ..model import dtypes
from ..model.graph import STANDARD, declared_dims
from . import validity
from .registry import find_shape_rule
from .values import UNKNOWN, OpCall, UnknownError, Value

# The first versions of a few ops have no inference function. Later versions do, and give the same shapes.
_FALLBACK_OPSET = 18
INVALID_CALL = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What a rule raises for inputs or attributes that do not fit the op."""


@cache
def _schema(op_type: str, domain: str, opset: int) -> Any:
    candidates = (validity.schema_of(op_type, version, domain) for version in (opset, max(opset, _FALLBACK_OPSET)))
    return next((schema for schema in candidates if schema and schema.has_type_and_shape_inference_function), None)


def _onnx_outputs(
    op: OpCall, schema: Any, inputs: Sequence[Value | None], wanted: Sequence[int], attributes: Mapping[str, Any]
) -> list[Value]:
    proto = NodeProto(op_type=schema.name, domain=schema.domain)
    proto.output.extend(f"o{index}" if tensor else "" for index, tensor in enumerate(wanted))
    allowed = schema.attributes
    proto.attribute.extend(
        each for name, each in op.node.attributes.items() if name in allowed and name not in attributes
    )
    proto.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    types: dict[str, TypeProto] = {}
    data = {}
    for index, value in enumerate(inputs):
        proto.input.append("" if value is None else f"i{index}")
        if value is not None:
            types[f"i{index}"] = helper.make_tensor_type_proto(value.dtype or dtypes.FLOAT, value.shape)
            if value.data is not None:
                data[f"i{index}"] = numpy_helper.from_array(value.data)
    imports = [helper.make_opsetid(schema.domain, schema.since_version)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    return [from_type(inferred.get(name)) for name in proto.output]


def from_type(declared: TypeProto | None, symbols: Mapping[str, int] | None = None) -> Value:
    """The value for a declared type. Its shape is known only if every axis is."""
    if declared is None:
        return UNKNOWN
    dims = declared_dims(declared)
    sizes = [(symbols or {}).get(dim) if isinstance(dim, str) else dim for dim in dims or ()]
    known = tuple(size for size in sizes if size is not None)
    return Value(declared.tensor_type.elem_type, known if dims is not None and len(known) == len(dims) else None)


def like(op: OpCall, op_type: str, *shapes: Sequence[int], **attributes: Any) -> tuple[int, ...]:
    """The output shape of a standard op on float inputs of these shapes, with this op's attributes."""
    inputs = [Value(dtypes.FLOAT, tuple(shape)) for shape in shapes]
    shape = _onnx_outputs(op, _schema(op_type, STANDARD, 13), inputs, [1], attributes)[0].shape
    if shape is None:
        raise UnknownError
    return shape


def standard_outputs(op: OpCall) -> list[Value]:
    """What onnx infers for the standard op of the same name."""
    node = op.node
    schema = _schema(node.op_type, node.domain, node.opset) or _schema(node.op_type, STANDARD, _FALLBACK_OPSET)
    return _onnx_outputs(op, schema, op.inputs, node.outputs, {})


def infer(op: OpCall) -> list[Value]:
    """One value for each output. Raises one of `INVALID_CALL` if the inputs do not fit the op."""
    validity.check_schema(op)
    node = op.node
    outputs: Sequence[Value] | None = None
    rule = find_shape_rule(node)
    try:
        outputs = rule(op) if rule else None
        if outputs is None and _schema(node.op_type, node.domain, node.opset):
            outputs = standard_outputs(op)
    except UnknownError:
        pass
    padded = [*(outputs or ()), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]
    if any(value.shape and min(value.shape) < 0 for value in padded):
        raise ValueError("an output would have a negative size")
    validity.check(op, padded)
    return padded
