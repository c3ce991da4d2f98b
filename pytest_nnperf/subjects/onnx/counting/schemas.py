"""The checks of a standard op against its schema that onnxruntime makes when it loads a model."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx

from ..model import dtypes
from ..model.graph import STANDARD
from .values import OpCall

_RUNTIME_DEFINED_OPS = frozenset({"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"})
"""Ops for which onnxruntime has its own schemas, from before the standard had them."""


@cache
def _schema(op_type: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, STANDARD)
    except onnx.defs.SchemaError:
        return None


def check(op: OpCall) -> None:
    """Raises ValueError if the call breaks its schema. Ops and opsets that the installed onnx lacks are skipped."""
    node = op.node
    if node.domain != STANDARD or node.op_type in _RUNTIME_DEFINED_OPS or not onnx.defs.has(node.op_type):
        return
    if not 0 < node.opset <= onnx.defs.onnx_opset_version():
        return
    schema = _schema(node.op_type, node.opset)
    if schema is None:
        raise ValueError(f"opset {node.opset} does not have this op yet")
    for name in node.attributes:
        if name not in schema.attributes and not name.startswith("__"):  # Those are for a tool's own use.
            raise ValueError(f"it has no attribute {name!r} in opset {node.opset}")
    bound: dict[str, int] = {}
    for formal, value in zip(schema.inputs, op.inputs, strict=False):
        if value is not None and value.dtype and formal.is_homogeneous:
            first = bound.setdefault(formal.type_str, value.dtype)
            if first != value.dtype:
                raise ValueError(
                    f"it cannot mix {dtypes.NAMES.get(first, '?')} and {dtypes.NAMES.get(value.dtype, '?')}"
                )
