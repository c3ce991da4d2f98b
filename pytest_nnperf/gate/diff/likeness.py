"""Which differences between two ops matter to a reader."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from functools import cache

from ...core.results import Op

_FAMILIES = {
    "MatMul": re.compile(r"MatMul|Gemm|^(mm|bmm|addmm|linear|_int_mm|linear_dynamic)$"),
    "ConvTranspose": re.compile(r"ConvTranspose"),
    "Conv": re.compile(r"Conv(Integer)?$"),
    "Attention": re.compile(r"Attention$"),
    "Gather": re.compile(r"^Gather(BlockQuantized)?$"),
}
_SHOWN_BY_SHAPES = "allowzero="
_MAX_AXES = 16
LARGE_TENSOR_BYTES = 1 << 20

# The default values of ONNX attributes. Some exporters write them out, and others omit them.
_WINDOW = "auto_pad=NOTSET dilations=1 pads=0 strides=1"
_RECURRENT = "direction=forward layout=0"
_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
_CONVOLUTIONS = "Conv ConvInteger ConvTranspose QLinearConv"
_BY_OP_TYPES = {
    "ArgMax ArgMin": "axis=0 keepdims=1 select_last_index=0",
    "Attention": "is_causal=0 qk_matmul_output_mode=0 softcap=0",
    "AveragePool": f"{_WINDOW} ceil_mode=0 count_include_pad=0",
    "BatchNormalization": "epsilon=1e-05 momentum=0.9 spatial=1 training_mode=0",
    "Cast CastLike": "round_mode=up saturate=1",
    "Celu Elu ThresholdedRelu": "alpha=1",
    "ConcatFromSequence": "new_axis=0",
    _CONVOLUTIONS: f"{_WINDOW} group=1 output_padding=0",
    "CumSum": "exclusive=0 reverse=0",
    "DepthToSpace": "mode=DCR",
    "DequantizeLinear": "axis=1 block_size=0 output_dtype=0",
    "DFT": "inverse=0 onesided=0",
    "Flatten": "axis=1",
    "Gather GatherElements Split": "axis=0",
    "GatherND": "batch_dims=0",
    "Gelu": "approximate=none",
    "Gemm": "alpha=1 beta=1 transA=0 transB=0",
    "GridSample": "align_corners=0 mode=bilinear mode=linear padding_mode=zeros",
    "GroupNormalization": "epsilon=1e-05 stash_type=1",
    "GRU": f"{_RECURRENT} linear_before_reset=0",
    "Hardmax LogSoftmax OneHot Softmax": "axis=-1",
    "HardSigmoid": "alpha=0.2 beta=0.5",
    "InstanceNormalization": "epsilon=1e-05",
    "IsInf": "detect_negative=1 detect_positive=1",
    "LayerNormalization RMSNormalization": "axis=-1 epsilon=1e-05 stash_type=1",
    "LeakyRelu": "alpha=0.01",
    "LpNormalization": "axis=-1 p=2",
    "LpPool": f"{_WINDOW} ceil_mode=0 p=2",
    "LRN": "alpha=0.0001 beta=0.75 bias=1",
    "LSTM": f"{_RECURRENT} input_forget=0",
    "MaxPool": f"{_WINDOW} ceil_mode=0 storage_order=0",
    "Mod": "fmod=0",
    "NonMaxSuppression": "center_point_box=0",
    "Pad": "mode=constant value=0",
    "QuantizeLinear": "axis=1 block_size=0 output_dtype=0 precision=0 saturate=1",
    "RandomNormal": "dtype=1 mean=0 scale=1",
    "RandomNormalLike": "mean=0 scale=1",
    "RandomUniform": "dtype=1 high=1 low=0",
    "RandomUniformLike": "high=1 low=0",
    _REDUCTIONS: "keepdims=1 noop_with_empty_axes=0",
    "Resize": (
        "antialias=0 coordinate_transformation_mode=half_pixel cubic_coeff_a=-0.75 exclude_outside=0 "
        "extrapolation_value=0 keep_aspect_ratio_policy=stretch mode=nearest nearest_mode=round_prefer_floor"
    ),
    "RNN": _RECURRENT,
    "RoiAlign": "mode=avg output_height=1 output_width=1 sampling_ratio=0 spatial_scale=1",
    "RotaryEmbedding": "interleaved=0 rotary_embedding_dim=0",
    "ScatterElements": "axis=0 reduction=none",
    "ScatterND": "reduction=none",
    "Shape": "start=0",
    "SplitToSequence": "axis=0 keepdims=1",
    "STFT": "onesided=1",
    "TopK": "axis=-1 largest=1 sorted=1",
    "Trilu": "upper=1",
    "Unique": "sorted=1",
}
DEFAULTS = {op_type: set(texts.split()) for op_types, texts in _BY_OP_TYPES.items() for op_type in op_types.split()}
"""The defaults by op type, written as in `Op.attributes`. One value covers all items of a list. Others are edits."""


def _is_default(op: Op, attribute: str) -> bool:
    """Whether the op would be the same without this attribute, which is a text such as `axis=0`."""
    if op.domain or op.op_type not in DEFAULTS:
        return False
    name, _, text = attribute.partition("=")
    if name == "kernel_shape":
        return op.op_type in _CONVOLUTIONS.split()  # The weight's shape implies it.
    values = set(text.split(","))
    if len(values) > 1:
        return False
    first_input = op.input_shapes[0] if op.input_shapes else None
    if name == "axis" and first_input and text.isdecimal() and op.op_type != "OneHot":  # Its axis indexes the output.
        values.add(str(int(text) - len(first_input)))
    return any(f"{name}={value}" in DEFAULTS[op.op_type] for value in values)


@cache
def family(op_type: str) -> str:
    """The name that an op type shares with its quantised and fused forms."""
    plain = re.sub(r"^(QLinear|DynamicQuantize(?!Linear))", "", op_type)
    return next((name for name, pattern in _FAMILIES.items() if pattern.search(plain)), plain)


def signature(op: Op) -> Hashable:
    """A key for what an op computes, regardless of its name."""
    return cost(op), op.attributes, op.input_shapes


def cost(op: Op) -> Hashable:
    return (
        op.op_type, op.domain, op.dtype, op.output_shapes, op.macs, op.elementwise_flops, op.weight_bytes,
        op.output_bytes, op.calls, op.collective_bytes,
    )  # fmt: skip


def attribute_changes(old: Op, new: Op) -> tuple[list[str], list[str]]:
    """The attributes that only the old op has, and those that only the new has. Written-out defaults are ignored."""

    def own(op: Op, other: Op) -> list[str]:
        others = other.attributes.split()
        names = {each.partition("=")[0] for each in others}
        differing = (x for x in op.attributes.split() if x not in others and not x.startswith(_SHOWN_BY_SHAPES))
        return [each for each in differing if each.partition("=")[0] in names or not _is_default(op, each)]

    return own(old, new), own(new, old)


def is_alike(old: Op, new: Op) -> bool:
    """Whether two ops differ at most in how they are written."""
    return cost(old) == cost(new) and not any(attribute_changes(old, new))


def is_bookkeeping(op: Op) -> bool:
    """Whether the op is a constant, or only does arithmetic on shapes and scalars."""
    has_cost = op.macs or op.weight_bytes or op.uncounted or op.graph_breaks or op.collective_bytes
    if has_cost or op.kind != "op" or not op.calls or op.op_type in ("If", "Loop", "Scan"):
        return False
    if op.op_type in ("Constant", "Identity"):
        return True
    sizes = [math.prod(shape) if shape is not None else math.inf for shape in op.output_shapes]
    is_of_shapes = op.dtype.startswith(("int", "bool")) and sum(sizes) <= _MAX_AXES
    is_folded = op.output_bytes == 0 and not op.elementwise_flops and op.folded_bytes < LARGE_TENSOR_BYTES
    return is_folded or (is_of_shapes and (op.elementwise_flops or 0) <= _MAX_AXES)
