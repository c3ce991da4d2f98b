"""The checks of an op's inputs that onnxruntime makes and onnx's shape inference does not.

A failed check is not final: the model is then run, and it is an error only if that fails too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import onnx

from ...arithmetic import CELLS
from ..model import dtypes
from ..model.graph import MICROSOFT, STANDARD
from .folding import looks_up
from .values import OpCall, UnknownError, Value

Rule = Callable[[OpCall], None]
_RULES: dict[str, list[Rule]] = {}
BEYOND_TABLE = "its table takes"
"""The start of the message for an index past the end of a table, which only a smaller axis size can fix."""
_MAX_OPSET = 1 << 20  # A file may declare any 64-bit version, but onnx's lookup takes a C int.
_RUNTIME_DEFINED_OPS = frozenset({"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"})
"""Ops for which onnxruntime has its own schemas, from before the standard had them."""


@cache
def schema_of(op_type: str, opset: int, domain: str = STANDARD) -> Any:
    try:
        return onnx.defs.get_schema(op_type, min(opset, _MAX_OPSET), domain)
    except onnx.defs.SchemaError:
        return None


def check_schema(op: OpCall) -> None:
    """Raises ValueError if the call breaks its schema. Ops and opsets that the installed onnx lacks are skipped."""
    node = op.node
    if node.domain != STANDARD or node.op_type in _RUNTIME_DEFINED_OPS or not onnx.defs.has(node.op_type):
        return
    if not 0 < node.opset <= onnx.defs.onnx_opset_version():
        return
    schema = schema_of(node.op_type, node.opset)
    _require(schema is not None, f"opset {node.opset} does not have this op yet")
    for name in node.attributes:
        is_allowed = name in schema.attributes or name.startswith("__")  # Those are for a tool's own use.
        _require(is_allowed, f"it has no attribute {name!r} in opset {node.opset}")
    bound: dict[str, int] = {}
    for formal, value in zip(schema.inputs, op.inputs, strict=False):
        if value is not None and value.dtype and formal.is_homogeneous:
            _require_same_dtype(bound.setdefault(formal.type_str, value.dtype), value.dtype)


def _rule(op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types.split():
            _RULES.setdefault(op_type, []).append(rule)
        return rule

    return register


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _takes(wanted: int, given: int, what: str) -> None:
    """Requires `wanted == given`. The `sizes` module parses the wanted size from the message."""
    _require(wanted == given, f"it takes {wanted} {what}, not {given}")


def check(op: OpCall, outputs: Sequence[Value]) -> None:
    """Raises ValueError if the runtime would reject the call. A rule that needs an unknown shape is skipped."""
    rules = _RULES.get(op.op_type, ()) if op.node.domain in (STANDARD, MICROSOFT) else ()
    op.outputs = outputs
    for rule in rules:
        with contextlib.suppress(UnknownError):
            rule(op)


def _require_same_dtype(first: int, second: int) -> None:
    if first and second and first != second:
        raise ValueError(f"it cannot mix {dtypes.NAMES.get(first, '?')} and {dtypes.NAMES.get(second, '?')}")


@_rule("FusedConv NhwcConv NhwcFusedConv")
def _fused_dtypes(op: OpCall) -> None:
    _require_same_dtype(op.dtype(0), op.dtype(1))


@_rule("Conv ConvInteger QLinearConv FusedConv NhwcConv NhwcFusedConv")
def _convolution(op: OpCall) -> None:
    shape, weight = op.shape(), op.shape(3 if op.op_type == "QLinearConv" else 1)
    if op.op_type.startswith("Nhwc") or op.attr("channels_last"):
        shape = (shape[0], shape[-1], *shape[1:-1])
    if op.op_type == "NhwcConv":
        weight = (weight[0], weight[-1], *weight[1:-1])
    rank, group = len(shape) - 2, op.attr("group", 1)
    _takes(weight[1] * group, shape[1], "channels")
    _require(weight[0] % group == 0, f"{weight[0]} filters do not make {group} groups")
    _require(tuple(op.attr("kernel_shape", weight[2:])) == weight[2:], "its kernel_shape is not its weights'")
    if op.op_type.endswith("Conv") and op.op_type != "QLinearConv" and op.has(2):
        _require(op.size(2) == weight[0], f"it has {weight[0]} filters, and a bias of {op.size(2)}")
    pads, dilations = op.attr("pads") or [0] * 2 * rank, op.attr("dilations") or [1] * rank
    for axis, (size, kernel) in enumerate(zip(shape[2:], weight[2:], strict=True)):
        reach = (kernel - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + rank]
        needed = 1 if op.attr("auto_pad", "").startswith("SAME") else reach
        _require(size >= needed, f"its kernel needs a length of {needed}, and gets {size}")


@_rule("ConvTranspose")
def _transposed_convolution(op: OpCall) -> None:
    _takes(op.shape(1)[0], op.shape()[1], "channels")
    _require(not op.has(2) or op.size(2) == op.output_shape()[1], "its bias is of another size than its output")


@_rule("ConvTranspose MaxPool AveragePool LpPool QLinearAveragePool NhwcMaxPool STFT")
def _output_not_empty(op: OpCall) -> None:
    _require(op.output_size() or not op.size(), "its input is too short to leave any output")


@_rule("Gemm FusedGemm")
def _gemm(op: OpCall) -> None:
    inner = op.shape()[0 if op.attr("transA") else 1], op.shape(1)[1 if op.attr("transB") else 0]
    _takes(inner[1], inner[0], "features")
    _require(not op.has(2) or _broadcasts(op.shape(2), op.output_shape()), "its bias does not fit its output")


@_rule("MatMulNBits MatMulBnb4")
def _packed_product(op: OpCall) -> None:
    _takes(op.attr("K"), op.shape()[-1], "features")


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


@_rule("BatchNormalization InstanceNormalization")
def _channel_norm(op: OpCall) -> None:
    channels = (*op.shape()[1:2], 1)[0]
    for slot in range(1, len(op.inputs)) if op.attr("spatial", 1) else ():
        _takes(op.size(slot), channels, "channels")


@_rule("LayerNormalization SimplifiedLayerNormalization RMSNormalization")
def _layer_norm(op: OpCall) -> None:
    for slot in filter(op.has, (1, 2)):
        flat = op.size(slot) == prod(op.shape()[op.attr("axis", -1) :])
        _require(flat or _broadcasts(op.shape(slot), op.shape()), f"its {op.size(slot)} weights do not fit its input")


@_rule("LSTM GRU RNN")
def _recurrent(op: OpCall) -> None:
    hidden, directions = op.attr("hidden_size") or op.shape(2)[2], 2 if op.attr("direction") == "bidirectional" else 1
    rows, batch = CELLS[op.op_type][0] * hidden, op.shape()[0 if op.attr("layout") else 1]
    state = (batch, directions, hidden) if op.attr("layout") else (directions, batch, hidden)
    wanted = {1: (directions, rows, op.shape()[2]), 2: (directions, rows, hidden), 3: (directions, 2 * rows)}
    for slot, shape in (wanted | {4: (batch,), 5: state, 6: state}).items():
        _require(not op.has(slot) or op.shape(slot) == shape, f"its input {slot} should have the shape {shape}")


@_rule("Reshape")
def _reshape(op: OpCall) -> None:
    wanted = op.output_size()
    _require(wanted == op.size(), f"it needs {wanted} elements, and gets {op.size()}")


@_rule("Pad")
def _reflection(op: OpCall) -> None:
    if op.attr("mode") == "reflect" and op.output_size():
        pads = op.ints(1) if op.has(1) else op.attr("pads", ())
        sizes = [op.shape()[axis] for axis in op.ints(3)] if op.has(3) else op.shape()
        for size, pad in zip([*sizes, *sizes], pads, strict=False):
            _require(pad < size, f"it needs a length of {pad + 1} to reflect, and gets {size}")


@_rule("Conv ConvTranspose ConvInteger QLinearConv FusedConv MaxPool AveragePool LpPool")
def _padding_mode(op: OpCall) -> None:
    mode, modes = op.attr("auto_pad"), ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    _require(not mode or mode in modes, f"its auto_pad is {mode!r}, and not one of {', '.join(modes)}")


def _divides(op: OpCall, size: int, parts: int, what: str) -> None:
    _require(not op.size() or size % parts == 0, f"{size} {what} are not a multiple of {parts}")


@_rule("SpaceToDepth")
def _space_to_depth(op: OpCall) -> None:
    for size, what in zip(op.shape()[2:], ("rows", "columns"), strict=False):
        _divides(op, size, op.attr("blocksize"), what)


@_rule("DepthToSpace")
def _depth_to_space(op: OpCall) -> None:
    _divides(op, op.shape()[1], op.attr("blocksize") ** 2, "channels")


@_rule("GroupNormalization")
def _group_norm(op: OpCall) -> None:
    _divides(op, op.shape()[1], op.attr("num_groups"), "channels")


@_rule("MultiHeadAttention")
def _heads(op: OpCall) -> None:
    if len(op.shape()) == 3:
        _divides(op, op.shape()[2], op.attr("num_heads"), "features")


@_rule("Attention QAttention DecoderMaskedSelfAttention")
def _projections(op: OpCall) -> None:
    if op.node.domain == MICROSOFT:
        _takes(op.shape(1)[0], op.shape()[-1], "features")


@_rule("BiasGelu FastGelu BiasAdd BiasSplitGelu")
def _fused_bias(op: OpCall) -> None:
    if op.has(1):
        _takes(op.size(1), op.shape()[-1], "features")


def _has_positions(rows: int, length: int) -> None:
    _require(length <= rows, f"{BEYOND_TABLE} {rows} positions, not {length}")


@_rule("EmbedLayerNormalization QEmbedLayerNormalization")
def _embedded_positions(op: OpCall) -> None:
    is_given_positions = op.op_type == "EmbedLayerNormalization" and op.has(8)
    if not is_given_positions:
        _has_positions(op.shape(3)[0], op.shape()[1])


@_rule("RotaryEmbedding")
def _rotated_positions(op: OpCall) -> None:
    if op.node.domain == MICROSOFT and not op.attr("is_packed_batching"):
        _has_positions(op.shape(2)[0], op.shape()[-2])


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(op: OpCall) -> None:
    _takes(op.size(2), op.shape()[-1], "features")


@_rule("PRelu")
def _slope(op: OpCall) -> None:
    """Checks the slope. Unlike the specification, the runtime also broadcasts the input to the slope's shape."""
    for size, slopes in zip(op.shape()[::-1], op.shape(1)[::-1], strict=False):
        _require(size == slopes or 1 in (size, slopes), f"its slope takes {slopes} channels, not {size}")


@_rule("QuantizeLinear DequantizeLinear")
def _scale_per_axis(op: OpCall) -> None:
    """Checks that the scales match some axis. The runtime may ignore `axis` when it fuses the op with a neighbour."""
    if len(op.shape(1)) == 1 and not op.attr("block_size"):
        _require(op.size(1) in (1, *op.shape()), f"it takes {op.size(1)} channels, one for each scale")


@_rule("ScatterND")
def _updates(op: OpCall) -> None:
    wanted = (*op.shape(1)[:-1], *op.shape()[op.shape(1)[-1] :])
    _require(op.shape(2) == wanted, f"its updates should have the shape {wanted}")


@_rule("GatherElements")
def _picked_elements(op: OpCall) -> None:
    _require(len(op.shape(1)) == len(op.shape()), "its indices are of another rank than its input")
    for axis, (size, picked) in enumerate(zip(op.shape(), op.shape(1), strict=True)):
        if axis != op.attr("axis", 0) % len(op.shape()):
            _require(picked <= size, f"its indices need a length of {picked}, and it gets {size}")


def check_indices(op: OpCall) -> None:
    """Raises ValueError for an index out of range. Unknown indices, and those from input values, are skipped."""
    if not looks_up(op.node):
        return
    table, indices = op.input(0), op.input(1)
    if indices.data is None or indices.fed or not indices.data.size or not table.shape or 0 in table.shape:
        return
    size = table.shape[op.attr("axis", 0)]
    needed = max(int(indices.data.max()) + 1, -int(indices.data.min()))
    if table.constant:
        _has_positions(size, needed)
    _require(needed <= size, f"its indices need a length of {needed}, and it gets {size}")
