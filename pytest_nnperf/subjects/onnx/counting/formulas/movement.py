"""Ops that only move, select, convert or describe data. Their cost is zero, as opposed to unknown."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from ....arithmetic import Cost
from ...model.graph import MICROSOFT, ML
from ...model.roles import GENERATING
from ..inference import like
from ..registry import formula, shape_rule
from ..values import OpCall, Value
from .convolution import NCHWC

_CONDITION, _TARGET_SHAPE = 1, 1
_INDICES, _SCALES = 1, 2


@formula(
    "BitCast Cast CastLike CenterCropPad Compress Concat Constant ConstantOfShape Crop DepthToSpace Dropout "
    "DynamicSlice Expand EyeLike Flatten Gather GatherElements GatherND Identity ImageDecoder MaxUnpool MemcpyFromHost "
    "MemcpyToHost OneHot Pack Pad Reshape ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze TensorScatter "
    "Tile Transpose Trilu Unpack Unsqueeze RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
)
@formula("ExpandDims GatherND Pad QLinearConcat Trilu UnfoldTensor Tokenizer RelativePositionBias", MICROSOFT)
@formula("ReorderInput ReorderOutput", NCHWC)
@formula(
    "ArrayFeatureExtractor CastMap CategoryMapper DictVectorizer FeatureVectorizer LabelEncoder OneHotEncoder ZipMap",
    ML,
)
def move(op: OpCall) -> Cost:
    """Nothing: data is moved, converted or looked up."""
    return Cost()


@formula("If Loop Scan SequenceMap")
def control(op: OpCall) -> Cost:
    """Nothing of its own: the ops of its subgraphs are counted as often as they run."""
    return Cost()


@formula(" ".join(GENERATING), MICROSOFT)
def generation(op: OpCall) -> Cost:
    """Its subgraphs, for each step that ran. Elementwise: a softmax over the scores of each step."""
    return Cost()


@formula("Col2Im")
def fold_columns(op: OpCall) -> Cost:
    """Elementwise: 1 per input element."""
    return Cost(elementwise_flops=op.size())


@shape_rule("Identity")
def _identity(op: OpCall) -> list[Value]:
    return [op.input(0)]


@shape_rule("Dropout")
def _dropout(op: OpCall) -> list[Value] | None:
    """The shapes of the output and the mask before opset 10, where onnx infers nothing for the mask."""
    return [Value(op.dtype(), op.shape())] * 2 if op.node.opset < 10 else None


@shape_rule("Compress")
def _compressed(op: OpCall) -> list[Value] | None:
    if op.input(_CONDITION).data is None:
        return None
    shape = list(op.shape()) if "axis" in op.node.attributes else [op.size()]
    axis = op.attr("axis", 0)
    shape[axis] = int(np.count_nonzero(op.data(_CONDITION)[: shape[axis]]))
    return [Value(op.dtype(), tuple(shape))]


@shape_rule("Reshape")
def _reshaped(op: OpCall) -> list[Value] | None:
    """Rejects a target of the wrong size, as from a batch size frozen into the model. onnx does not check that."""
    if op.has(_TARGET_SHAPE) and op.input(0).shape is not None and op.input(_TARGET_SHAPE).data is not None:
        target = op.ints(_TARGET_SHAPE)
        if min(target, default=1) > 0 and np.prod(target, dtype=object) != op.size():
            raise ValueError(f"it cannot be reshaped to {target}")
    return None


@shape_rule("QLinearConcat", MICROSOFT)
def _concatenated(op: OpCall) -> list[Value]:
    tensors = range(2, len(op.inputs), 3)  # The output, and then each input, has a scale and a zero point.
    return [Value(op.dtype(tensors.start), like(op, "Concat", *map(op.shape, tensors)))]


@shape_rule("GatherBlockQuantized", MICROSOFT)
def _gathered(op: OpCall) -> list[Value]:
    shape = list(op.shape())
    if op.bytes_for(2) == 2:  # Several values are packed in each byte of the last axis.
        shape[-1] *= 8 // op.attr("bits", 4)
    axis = op.attr("gather_axis", 0) % len(shape)
    return [Value(op.dtype(_SCALES), (*shape[:axis], *op.shape(_INDICES), *shape[axis + 1 :]))]


@shape_rule("GatherPacked", MICROSOFT)
def _unpacked_rows(op: OpCall) -> list[Value]:
    return [Value(op.attr("output_dtype", TensorProto.BFLOAT16), (*op.shape(_INDICES), op.attr("K")))]


@shape_rule("ZipMap", ML)
def _zipped(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), items=(Value(op.dtype(), op.shape()),), shuffled=True)]
