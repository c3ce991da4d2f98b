"""Matrix products, plain, fused and quantised."""

from __future__ import annotations

from math import prod

from .....core.results import Shape
from ....arithmetic import PER_SOFTMAX_ELEMENT, Cost
from ...model import dtypes
from ...model.graph import MICROSOFT
from ...model.roles import EXPERT_WEIGHTS, expert_bits
from ..inference import like
from ..registry import formula, shape_rule
from ..values import OpCall, Value

_QGEMM_WEIGHTS, _QGEMM_OUTPUT_ZERO_POINT = 3, 8
_INPUT_SCALE, _PACKED_SHAPE, _NORM_SCALE, _ROUTER_SCORES = 2, 2, 2, 1


_BIAS_SLOT = {
    "DynamicQuantizeMatMul": 4, "MatMulIntegerToFloat": 6, "MatMulNBits": 5, "GemmFastGelu": 2, "GroupedMatMul": 3,
    "Gemm": 2, "FusedGemm": 2, "GemmFloat8": 2, "QGemm": 6, "MatMulBlockQuantizedFp8Weight": 4,
    "MatMulBlockQuantizedFp4Weight": 5,
}  # fmt: skip

_ROW_PER_OUTPUT = "MatMulPacked MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight"


def _product(op: OpCall, inner: int) -> Cost:
    bias = op.op_type in _BIAS_SLOT and op.has(_BIAS_SLOT[op.op_type])
    activation = op.op_type in ("FusedGemm", "FusedMatMulActivation", "GemmFastGelu")
    return Cost(op.output_size() * inner, op.output_size() * [bias, activation].count(True))


@formula("MatMul MatMulInteger QLinearMatMul GroupedMatMul")
@formula(
    "MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits MatMulBnb4 MatMulFpQ4 GemmFastGelu",
    MICROSOFT,
)
@formula(_ROW_PER_OUTPUT, MICROSOFT)
def matmul(op: OpCall) -> Cost:
    """MACs: outputs x inner size. Elementwise: 1 per output for a bias, 1 for a fused activation."""
    return _product(op, op.shape()[-1])


@formula("Gemm")
@formula("FusedGemm QGemm GemmFloat8 FusedMatMul TransposeMatMul FusedMatMulActivation", MICROSOFT)
def transposed_matmul(op: OpCall) -> Cost:
    """As MatMul, after the transposes. Scaling by `alpha` and `beta` is free."""
    return _product(op, _operand(op, 0, "A")[-1])


def _operand(op: OpCall, slot: int, letter: str) -> Shape:
    shape = op.shape(slot)
    if len(shape) > 2 and op.attr(f"transBatch{letter}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    if len(shape) > 1 and op.attr(f"trans{letter}"):
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


@shape_rule("FusedGemm FusedMatMul TransposeMatMul FusedMatMulActivation GemmFastGelu DynamicQuantizeMatMul", MICROSOFT)
def _same_type_product(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), like(op, "MatMul", _operand(op, 0, "A"), _operand(op, 1, "B")))]


@shape_rule("MatMulInteger16 MatMulIntegerToFloat GemmFloat8 QGemm", MICROSOFT)
def _converting_product(op: OpCall) -> list[Value]:
    if op.op_type == "QGemm":
        dtype = op.dtype(_QGEMM_OUTPUT_ZERO_POINT) if op.has(_QGEMM_OUTPUT_ZERO_POINT) else dtypes.FLOAT
    elif op.op_type == "MatMulIntegerToFloat":
        dtype = op.dtype(_INPUT_SCALE)
    else:
        dtype = op.attr("dtype", dtypes.INT32 if op.op_type == "MatMulInteger16" else dtypes.FLOAT)
    right = _operand(op, _QGEMM_WEIGHTS if op.op_type == "QGemm" else 1, "B")
    return [Value(dtype, like(op, "MatMul", _operand(op, 0, "A"), right))]


@shape_rule("MatMulNBits MatMulBnb4 MatMulFpQ4", MICROSOFT)
def _packed_product(op: OpCall) -> list[Value]:
    if op.op_type == "MatMulFpQ4":
        columns = op.ints(_PACKED_SHAPE)[-1]
    else:
        columns = op.attr("N" if op.attr("transB", 1) else "K")
    return [Value(op.dtype(), (*op.shape()[:-1], columns))]


@shape_rule(_ROW_PER_OUTPUT, MICROSOFT)
def _row_per_output(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), (*op.shape()[:-1], op.shape(1)[0]))]


@formula("MatMulNBitsMlp MatMulNBitsQkv", MICROSOFT)
def several_projections(op: OpCall) -> Cost:
    """MACs: inputs x the columns of all projections. Elementwise: 4 per input for the norm."""
    columns = 2 * op.attr("N") if op.op_type.endswith("Mlp") else op.attr("Nq") + 2 * op.attr("Nkv")
    norm = 4 * op.size() if op.has(_NORM_SCALE) else 0
    return Cost(op.size() * columns, norm)


@shape_rule("MatMulNBitsMlp MatMulNBitsQkv", MICROSOFT)
def _projection_shapes(op: OpCall) -> list[Value]:
    widths = ("N", "K") if op.op_type.endswith("Mlp") else ("Nq", "Nkv", "Nkv", "K")
    return [Value(op.dtype(), (*op.shape()[:-1], op.attr(name))) for name in widths]


def _einsum_terms(op: OpCall) -> tuple[list[list[str]], list[str], dict[str, int]]:
    """Each operand's labels, the output's labels, and each label's size. Ellipsis axes get labels of their own."""
    left, arrow, right = op.attr("equation").replace(" ", "").partition("->")
    terms, sizes, widest = [], dict[str, int](), 0

    def labels(term: str, ellipsis_rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        if not dots:
            return list(term)
        return [*before, *(f".{axis}" for axis in range(ellipsis_rank, 0, -1)), *after]

    for term, shape in zip(left.split(","), map(op.shape, range(len(op.inputs))), strict=True):
        spare = len(shape) - len(term.replace("...", ""))
        widest = max(widest, spare)
        terms.append(labels(term, spare))
        for label, size in zip(terms[-1], shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise ValueError(f"the label {label!r} has the sizes {sizes[label]} and {size}")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if not arrow:
        right = "..." + "".join(sorted(label for label in set(left) if label.isalpha() and left.count(label) == 1))
    return terms, labels(right, widest), sizes


@shape_rule("Einsum")
def _einsum_shape(op: OpCall) -> list[Value]:
    _, output, sizes = _einsum_terms(op)
    return [Value(op.dtype(), tuple(sizes[label] for label in output))]


@formula("Einsum")
def einsum(op: OpCall) -> Cost:
    """MACs: pairwise from the left, the product of all sizes in each pair. Alone: 1 elementwise per term summed."""
    terms, output, _ = _einsum_terms(op)
    operands = [dict(zip(term, op.shape(index), strict=True)) for index, term in enumerate(terms)]
    held = operands[0]
    if len(operands) == 1:
        return Cost(elementwise_flops=0 if set(held) <= set(output) else prod(held.values()))
    macs = 0
    for position, operand in enumerate(operands[1:], 2):
        pair = held | {label: size for label, size in operand.items() if size != 1 or label not in held}
        macs += prod(pair.values())
        later = set(output).union(*terms[position:])
        held = {label: size for label, size in pair.items() if label in later}
    return Cost(macs)


@formula("MoE", MICROSOFT)
@formula("QMoE", MICROSOFT, revision=2)
def mixture_of_experts(op: OpCall) -> Cost:
    """MACs: tokens x `k` x the weights of one expert. Elementwise: a softmax over the router's scores."""
    slots = filter(op.has, EXPERT_WEIGHTS[op.op_type])
    expert = sum(prod(op.shape(slot)[1:]) * 8 // expert_bits(op.node, slot) for slot in slots)
    return Cost(prod(op.shape()[:-1]) * op.attr("k", 1) * expert, PER_SOFTMAX_ELEMENT * op.size(_ROUTER_SCORES))


@formula("CDist", MICROSOFT)
def pairwise_distance(op: OpCall) -> Cost:
    """MACs: pairs x features. Elementwise: 3 per pair."""
    return Cost(op.output_size() * op.shape()[-1], 3 * op.output_size())


@shape_rule("CDist", MICROSOFT)
def _pairs(op: OpCall) -> list[Value]:
    return [Value(op.dtype(), (op.shape(0)[0], op.shape(1)[0]))]


@formula("Det")
@formula("Inverse", MICROSOFT)
def factorisation(op: OpCall) -> Cost:
    """Elementwise: 2n^3/3 for each n x n determinant, 2n^3 for an inverse."""
    work = 2 * op.size() * op.shape()[-1]
    return Cost(elementwise_flops=work // 3 if op.op_type == "Det" else work)
