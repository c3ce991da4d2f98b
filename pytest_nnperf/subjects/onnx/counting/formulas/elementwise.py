"""Arithmetic, activations, reductions and quantisation."""

from __future__ import annotations

from math import ceil, prod

import numpy as np

from ....arithmetic import PER_SOFTMAX_ELEMENT, Cost
from ...model import dtypes
from ...model.graph import MICROSOFT, ML, STANDARD
from ..inference import standard_outputs
from ..registry import formula, shape_rule
from ..values import OpCall, Value

_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Swish Tan Tanh ThresholdedRelu ParametricSoftplus ScaledTanh Scale CumSum CumProd"
)
_BINARY = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mod Mul Or Pow "
    "PRelu Sub Xor"
)


_BIAS, _TARGETS, _UPDATES, _SCORES = 1, 1, 2, 1
_SCALE, _ZERO_POINT = 1, 2
_BROADCAST_SLOTS = {"QLinearAdd": (0, 3), "QLinearMul": (0, 3), "QLinearWhere": (0, 1, 4)}


@formula(f"{_UNARY} {_BINARY} IsInf IsNaN Where Range")
@formula("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli")
@formula("Gelu QuickGelu QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearWhere Range", MICROSOFT)
@formula("Binarizer Imputer", ML)
def one_per_output(op: OpCall) -> Cost:
    """Elementwise: 1 per output, whether the function is an add or a transcendental."""
    return Cost(elementwise_flops=op.output_size())


@formula("QuantizeLinear DequantizeLinear", (STANDARD, MICROSOFT))
@formula("Affine ImageScaler SwiGLU GeGLU DequantizePacked")
@formula("BiasGelu BiasAdd GatedAdd ScaledSiLU SwiGLU GatherBlockQuantized GatherPacked", MICROSOFT)
@formula("Scaler", ML)
def two_per_output(op: OpCall) -> Cost:
    """Elementwise: 2 per output."""
    return Cost(elementwise_flops=2 * op.output_size())


@formula("FastGelu", MICROSOFT)
def fast_gelu(op: OpCall) -> Cost:
    """Elementwise: 1 per output, and 1 for a bias."""
    per_output = 2 if op.has(_BIAS) else 1
    return Cost(elementwise_flops=per_output * op.output_size())


@formula("RotaryEmbedding", (STANDARD, MICROSOFT))
@formula("LogCumSumExp")
@formula("MRotaryEmbedding ComplexMul ComplexMulConj", MICROSOFT)
def three_per_output(op: OpCall) -> Cost:
    """Elementwise: 3 per output."""
    return Cost(elementwise_flops=3 * op.output_size())


@formula("DynamicQuantizeLinear")
@formula("BiasSplitGelu LinearAttentionGate", MICROSOFT)
def four_per_output(op: OpCall) -> Cost:
    """Elementwise: 4 per output."""
    return Cost(elementwise_flops=4 * op.output_size())


@formula("Sum Max Min Mean")
def variadic(op: OpCall) -> Cost:
    """Elementwise: 1 per output for each input after the first, and 1 more for a mean."""
    per_output = len(op.inputs) if op.op_type == "Mean" else len(op.inputs) - 1
    return Cost(elementwise_flops=per_output * op.output_size())


@formula("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceLogSum ArgMax ArgMin Hardmax")
@formula("TopK NonZero Unique Multinomial")
@formula("QLinearReduceMean ReduceSumInteger Unique MurmurHash3", MICROSOFT)
def one_per_input(op: OpCall) -> Cost:
    """Elementwise: 1 per input element."""
    return Cost(elementwise_flops=op.size())


@formula("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp")
def two_per_input(op: OpCall) -> Cost:
    """Elementwise: 2 per input element."""
    return Cost(elementwise_flops=2 * op.size())


@formula("Softmax LogSoftmax")
@formula("QLinearSoftmax BiasSoftmax", MICROSOFT)
def softmax(op: OpCall) -> Cost:
    """Elementwise: 5 per element (maximum, subtract, exponent, sum, divide), and 1 for a bias."""
    bias = 1 if op.op_type == "BiasSoftmax" else 0
    return Cost(elementwise_flops=(PER_SOFTMAX_ELEMENT + bias) * op.size())


@formula("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(op: OpCall) -> Cost:
    """Elementwise: 2 per target, after a softmax if there is one."""
    per_score = PER_SOFTMAX_ELEMENT if op.op_type == "SoftmaxCrossEntropyLoss" else 0
    return Cost(elementwise_flops=2 * op.size(_TARGETS) + per_score * op.size())


@formula("Scatter ScatterElements ScatterND")
def scatter(op: OpCall) -> Cost:
    """Elementwise: 1 per update if there is a reduction, and otherwise nothing."""
    per_update = 0 if op.attr("reduction", "none") == "none" else 1
    return Cost(elementwise_flops=per_update * op.size(_UPDATES))


@formula("NonMaxSuppression")
def suppression(op: OpCall) -> Cost:
    """Elementwise: 1 per score, and 1 per box for each box selected."""
    return Cost(elementwise_flops=op.size(_SCORES) + op.output_shape()[0] * op.shape()[1])


@formula("Adagrad Adam Momentum", "ai.onnx.preview.training")
def optimiser(op: OpCall) -> Cost:
    """Elementwise: 4 per element of each output."""
    return Cost(elementwise_flops=4 * sum(prod(shape or ()) for shape in op.output_shapes))


@shape_rule(f"{_UNARY} Affine ImageScaler MeanVarianceNormalization MemcpyFromHost MemcpyToHost")
@shape_rule(
    "Gelu QuickGelu FastGelu BiasGelu BiasAdd BiasSoftmax QLinearSigmoid QLinearLeakyRelu QLinearSoftmax Inverse "
    "RotaryEmbedding MRotaryEmbedding MoE QMoE GroupNorm Trilu GatedRMSNorm GatedAdd ScaledSiLU",
    MICROSOFT,
)
@shape_rule("Scaler Imputer Normalizer", ML)
def same_shape(op: OpCall) -> list[Value]:
    dtype = dtypes.FLOAT if op.op_type in ("Scaler", "Normalizer") else op.dtype()
    return [Value(dtype, op.input(0).shape)]


@shape_rule("QuantizeLinear DequantizeLinear", MICROSOFT)
def _requantised(op: OpCall) -> list[Value]:
    if op.op_type == "DequantizeLinear":
        return [Value(op.dtype(_SCALE), op.shape())]
    dtype = op.dtype(_ZERO_POINT) if op.has(_ZERO_POINT) else dtypes.from_numpy(np.dtype("uint8"))
    return [Value(dtype, op.shape())]


@shape_rule("QLinearAdd QLinearMul QLinearWhere", MICROSOFT)
def _quantised_broadcast(op: OpCall) -> list[Value]:
    slots = _BROADCAST_SLOTS[op.op_type]
    return [Value(op.dtype(slots[-1]), np.broadcast_shapes(*map(op.shape, slots)))]


@shape_rule("LinearAttentionGate", MICROSOFT)
def _two_gates(op: OpCall) -> list[Value]:
    return same_shape(op) * 2


@shape_rule("BiasSplitGelu", MICROSOFT)
def _halved(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), (*op.shape()[:-1], op.shape()[-1] // 2))]


@shape_rule("Range", (STANDARD, MICROSOFT))
def _range(op: OpCall) -> list[Value]:
    start, limit, step = (op.data(slot).item() if op.has(slot) else 1 for slot in range(3))
    steps = -((start - limit) // step) if isinstance(start, int) else ceil((float(limit) - float(start)) / float(step))
    return [Value(op.dtype(), (max(steps, 0),))]


shape_rule("GatherND GridSample", MICROSOFT)(standard_outputs)
