"""Normalisation layers, and what onnxruntime fuses into them."""

from __future__ import annotations

from ....arithmetic import ROOT_MEAN_SQUARE, SCALE_AND_SHIFT, STANDARDISE, Cost
from ...model import dtypes
from ...model.graph import MICROSOFT, ML
from ..registry import formula, shape_rule
from ..values import OpCall, Value

_SCALE, _BIAS, _GATE = 1, 2, 2
_SKIP_SCALE_AND_BIASES = (1, 2, 3, 4)
_WORD_TABLE, _POSITION_TABLE, _SEGMENT_TABLE = 2, 3, 4


def _per_output(op: OpCall, fixed: int, *optional_slots: int) -> Cost:
    """`fixed` operations for each output, and one more for each of the optional inputs that is present."""
    return Cost(elementwise_flops=op.output_size() * (fixed + sum(map(op.has, optional_slots))))


@formula("BatchNormalization")
def batch_norm(op: OpCall) -> Cost:
    """Elementwise: 2 per output, or 7 in training mode."""
    statistics = STANDARDISE if op.attr("training_mode") else 0
    return _per_output(op, statistics + SCALE_AND_SHIFT)


@formula("LayerNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization")
@formula("GroupNorm", MICROSOFT)
def layer_norm(op: OpCall) -> Cost:
    """Elementwise: 5 per output, and 1 for each of scale and bias."""
    activation = 1 if op.attr("activation") else 0
    return _per_output(op, STANDARDISE + activation, _SCALE, _BIAS)


@formula("RMSNormalization SimplifiedLayerNormalization LpNormalization")
@formula("BranchwiseRMSNorm GatedRMSNorm", MICROSOFT)
@formula("Normalizer", ML)
def rms_norm(op: OpCall) -> Cost:
    """Elementwise: 3 per output, and 1 for each of scale and gate."""
    return _per_output(op, ROOT_MEAN_SQUARE, _SCALE, _GATE)


@formula("SkipLayerNormalization SkipSimplifiedLayerNormalization SkipGroupNorm", MICROSOFT)
def skip_norm(op: OpCall) -> Cost:
    """Elementwise: the norm's 5 (or 3, simplified) per output, and 1 for each of skip, scale and biases."""
    return _per_output(op, ROOT_MEAN_SQUARE if "Simplified" in op.op_type else STANDARDISE, *_SKIP_SCALE_AND_BIASES)


@formula("EmbedLayerNormalization QEmbedLayerNormalization", MICROSOFT)
def embed_norm(op: OpCall) -> Cost:
    """Elementwise: 7 per output for the norm, and 1 for each embedding added."""
    return _per_output(op, STANDARDISE + SCALE_AND_SHIFT, _POSITION_TABLE, _SEGMENT_TABLE)


@formula("LRN")
def local_response_norm(op: OpCall) -> Cost:
    """Elementwise: `size` + 4 per output."""
    return _per_output(op, op.attr("size") + 4)


@shape_rule("SimplifiedLayerNormalization")
@shape_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def _with_statistics(op: OpCall) -> list[Value]:
    shape = op.shape()
    axis = op.attr("axis", -1) % len(shape)
    full, statistic = Value(op.dtype(), shape), Value(dtypes.FLOAT, shape[:axis] + (1,) * (len(shape) - axis))
    return [full, statistic, statistic, full]


@shape_rule("LayerNormalization")
def _layer_norm_shapes(op: OpCall) -> list[Value] | None:
    """The shapes before opset 17, which lacks this op. onnxruntime's optimisers write it into such models anyway."""
    return _with_statistics(op) if op.node.opset < 17 else None


@shape_rule("GroupNormalization")
@shape_rule("SkipGroupNorm", MICROSOFT)
def _unchanged(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), op.shape())] * 2


@shape_rule("EmbedLayerNormalization QEmbedLayerNormalization", MICROSOFT)
def _embedded(op: OpCall) -> list[Value]:
    dtype = op.dtype(_WORD_TABLE) if op.op_type == "EmbedLayerNormalization" else dtypes.FLOAT
    hidden = Value(dtype, (*op.shape(), op.shape(_WORD_TABLE)[1]))
    return [hidden, Value(dtypes.INT32, op.shape()[:1]), hidden]
