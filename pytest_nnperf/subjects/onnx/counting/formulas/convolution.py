"""Convolutions."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from .....core.results import Shape
from ....arithmetic import Cost, convolution_macs
from ...model.graph import MICROSOFT, STANDARD
from ..inference import like
from ..registry import formula, shape_rule
from ..values import OpCall, Value

NCHWC = "com.microsoft.nchwc"


_WEIGHTS, _BIAS, _RESIDUAL = 1, 2, 3
_QLINEAR_WEIGHTS, _QLINEAR_OUTPUT_ZERO_POINT, _DYNAMIC_PADS = 3, 7, 2
_BIAS_SLOT = {"QLinearConv": 8, "DeformConv": 3, "ConvInteger": None, "ConvTransposeWithDynamicPads": 3}


def _weight(op: OpCall) -> Shape:
    return op.shape(_QLINEAR_WEIGHTS if op.op_type == "QLinearConv" else _WEIGHTS)


def _epilogue(op: OpCall) -> int:
    """The elementwise work after the product: 1 per output for each of bias, residual and activation."""
    bias_slot = _BIAS_SLOT.get(op.op_type, _BIAS)
    bias = bias_slot is not None and op.has(bias_slot)
    residual = op.has(_RESIDUAL) and (op.op_type.endswith("FusedConv") or op.node.domain == NCHWC)
    activation = op.attr("activation", "none") != "none"
    return op.output_size() * [bias, residual, activation].count(True)


@formula("Conv ConvInteger QLinearConv DeformConv CausalConvWithState")
@formula("FusedConv NhwcConv NhwcFusedConv QLinearConv CausalConvWithState", MICROSOFT)
@formula("Conv", NCHWC)
def conv(op: OpCall) -> Cost:
    """MACs: outputs x kernel x input channels / group. Elementwise: 1 per output for bias, residual, activation."""
    return Cost(convolution_macs(op.output_size(), _weight(op)), _epilogue(op))


@formula("ConvTranspose")
@formula("ConvTransposeWithDynamicPads", MICROSOFT)
def conv_transpose(op: OpCall) -> Cost:
    """MACs: input positions x weights, or output positions with `conv_transpose="output"`. Elementwise: the bias."""
    batch, _, *positions = op.shape() if op.conv_transpose == "input" else op.output_shape()
    return Cost(batch * prod(positions) * op.size(_WEIGHTS), _epilogue(op))


def in_channels_first(op: OpCall, rule: Callable[[Shape], Shape]) -> Shape:
    """Applies a rule for NCHW to the first input, whichever layout it has."""
    shape = op.shape()
    if not (op.op_type.startswith("Nhwc") or op.attr("channels_last")):
        return rule(shape)
    batch, channels, *positions = rule((shape[0], shape[-1], *shape[1:-1]))
    return (batch, *positions, channels)


@shape_rule("Conv", (STANDARD, NCHWC))
@shape_rule("FusedConv NhwcConv NhwcFusedConv QLinearConv", MICROSOFT)
def _conv_shape(op: OpCall) -> list[Value]:
    weight = _weight(op)
    if op.op_type == "NhwcConv":  # The fused one keeps its weights channels first.
        weight = (weight[0], weight[-1], *weight[1:-1])

    def rule(shape: Shape) -> Shape:
        if op.node.domain != NCHWC and shape[1] != weight[1] * op.attr("group", 1):
            raise ValueError(f"it takes {weight[1] * op.attr('group', 1)} channels on axis 1, not {shape[1]}")
        if op.node.domain == NCHWC:
            shape = (shape[0], weight[1] * op.attr("group", 1), *shape[2:])
        return like(op, "Conv", shape, weight)

    dtype = op.dtype(_QLINEAR_OUTPUT_ZERO_POINT if op.op_type == "QLinearConv" else 0)
    return [Value(dtype, in_channels_first(op, rule))]


@shape_rule("CausalConvWithState", MICROSOFT)
def _causal_shapes(op: OpCall) -> list[Value] | None:
    """The shapes of the output and the state, for the default layout. Other layouts need a run."""
    if any(op.attr(name) for name in op.node.attributes if name not in ("activation", "ndim")) or len(op.shape()) != 3:
        return None
    return [Value(op.dtype(), shape) for shape in (op.shape(), (*op.shape()[:2], op.shape(_WEIGHTS)[2] - 1))]


@shape_rule("ConvTranspose")
@shape_rule("ConvTransposeWithDynamicPads", MICROSOFT)
def _conv_transpose_shape(op: OpCall) -> list[Value]:
    """The output shape as onnxruntime computes it. onnx differs where SAME padding would be negative."""
    (batch, _, *positions), (_, channels, *kernel) = op.shape(), op.shape(_WEIGHTS)
    rank = len(positions)
    pads = op.ints(_DYNAMIC_PADS) if op.op_type != "ConvTranspose" else op.attr("pads", [0] * 2 * rank)
    strides, dilations = (op.attr(name, [1] * rank) for name in ("strides", "dilations"))
    sizes = []
    for axis, size in enumerate(positions):
        extra = op.attr("output_padding", [0] * rank)[axis]
        full = (size - 1) * strides[axis] + extra + (kernel[axis] - 1) * dilations[axis] + 1
        same = op.attr("auto_pad", "").startswith("SAME")
        sizes.append(min(full, size * strides[axis]) if same else full - pads[axis] - pads[axis + rank])
    return [Value(op.dtype(), (batch, channels * op.attr("group", 1), *op.attr("output_shape", sizes)[-rank:]))]
