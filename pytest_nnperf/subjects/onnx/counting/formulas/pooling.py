"""Pooling and resampling."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from .....core.results import Shape
from ....arithmetic import Cost, resampling_flops
from ...model import dtypes
from ...model.graph import MICROSOFT, STANDARD
from ..registry import formula, shape_rule
from ..values import OpCall, Value
from .convolution import NCHWC, in_channels_first

_TAPS = {"nearest": 0, "linear": 2, "bilinear": 2, "trilinear": 2, "cubic": 4, "bicubic": 4}
_PER_ROI_SAMPLE = 8  # Four bilinear taps, each a multiply and an add.
_ADAPTIVE_SAMPLING_RATIO = 2  # The true ratio depends on each region's size, which only a run shows.


@formula("MaxPool AveragePool", (STANDARD, NCHWC))
@formula("LpPool")
@formula("NhwcMaxPool MaxpoolWithMask QLinearAveragePool", MICROSOFT)
def pool(op: OpCall) -> Cost:
    """Elementwise: outputs x kernel."""
    return Cost(elementwise_flops=op.output_size() * prod(op.attr("kernel_shape")))


@formula("GlobalAveragePool GlobalMaxPool", (STANDARD, NCHWC))
@formula("GlobalLpPool")
@formula("QLinearGlobalAveragePool", MICROSOFT)
def global_pool(op: OpCall) -> Cost:
    """Elementwise: 1 per input element."""
    return Cost(elementwise_flops=op.size())


def _pooled(op: OpCall, shape: Shape) -> Shape:
    """The output shape as onnxruntime computes it. Before opset 22, onnx kept a last window starting in padding."""
    rank = len(shape) - 2
    if "Global" in op.op_type:
        return (*shape[:2], *[1] * rank)
    auto_pad = op.attr("auto_pad", "NOTSET")
    pads = op.attr("pads", [0] * 2 * rank) if auto_pad == "NOTSET" else [0] * 2 * rank
    strides, dilations = (op.attr(name) or [1] * rank for name in ("strides", "dilations"))
    sizes = []
    for axis, (size, kernel) in enumerate(zip(shape[2:], op.attr("kernel_shape"), strict=True)):
        stride = strides[axis]
        room = size + pads[axis] + pads[axis + rank] - (kernel - 1) * dilations[axis] - 1
        if auto_pad.startswith("SAME"):
            sizes.append(-(-size // stride))
        elif op.attr("ceil_mode"):
            steps = -(-room // stride)
            last_starts_in_padding = steps * stride >= size + pads[axis]
            sizes.append(steps if last_starts_in_padding else steps + 1)
        else:
            sizes.append(int(room / stride) + 1)
    return (*shape[:2], *sizes)


@shape_rule("MaxPool AveragePool GlobalAveragePool GlobalMaxPool", (STANDARD, NCHWC))
@shape_rule("LpPool")
@shape_rule("NhwcMaxPool MaxpoolWithMask QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def _pool_shapes(op: OpCall) -> list[Value]:
    shape = in_channels_first(op, partial(_pooled, op))
    return [Value(op.dtype(), shape), Value(dtypes.INT64, shape)]


@formula("Resize Upsample GridSample")
@formula("GridSample CropAndResize", MICROSOFT)
@formula("Upsample", NCHWC)
def resample(op: OpCall) -> Cost:
    """Elementwise: 2 per tap and output, with 2 (linear) or 4 (cubic) taps per resampled axis. Nearest is free."""
    resizing = op.op_type in ("Resize", "Upsample")
    taps = _TAPS[op.attr("mode", "nearest" if resizing else "linear")]
    changed = sum(before != after for before, after in zip(op.shape(), op.output_shape(), strict=True))
    axes = changed if resizing else len(op.shape()) - 2
    return Cost(elementwise_flops=resampling_flops(op.output_size(), taps, axes))


@shape_rule("Resize Upsample")
@shape_rule("Upsample", NCHWC)
def _resized(op: OpCall) -> list[Value] | None:
    """The output shape, scaled in float32 as onnxruntime does. onnx uses float64, which can round differently."""
    shape = list(op.shape())
    if op.has(3) and op.size(3):  # It is given sizes in place of scales.
        return None
    scales = op.attr("scales") or op.data(2 if op.has(2) else 1)  # Before opset 11, no region comes before them.
    for axis, scale in zip(op.attr("axes", range(len(shape))), scales, strict=True):
        shape[axis] = int(np.float32(scale) * np.float32(shape[axis]))
    return [Value(op.dtype(), tuple(shape))]


@shape_rule("MaxUnpool")
def _unpooled(op: OpCall) -> list[Value] | None:
    """The shape that the optional third input asks for."""
    return [Value(op.dtype(), tuple(op.ints(2)))] if op.has(2) else None


@formula("RoiAlign MaxRoiPool")
def region_pool(op: OpCall) -> Cost:
    """Elementwise: 8 per sample for RoiAlign, with 2 x 2 samples per output if adaptive. MaxRoiPool: 1 per output."""
    samples = (op.attr("sampling_ratio") or _ADAPTIVE_SAMPLING_RATIO) ** 2
    return Cost(elementwise_flops=op.output_size() * (_PER_ROI_SAMPLE * samples if op.op_type == "RoiAlign" else 1))


@formula("AffineGrid")
def affine_grid(op: OpCall) -> Cost:
    """Elementwise: 2 per output and spatial axis."""
    return Cost(elementwise_flops=2 * op.output_size() * op.output_shape()[-1])
