"""Which differences between two ops matter to a reader."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from functools import cache

from ...core.results import Op
from .defaults import is_default

_FAMILIES = {
    "MatMul": re.compile(r"MatMul|Gemm|^(mm|bmm|addmm|linear|_int_mm|linear_dynamic)$"),
    "ConvTranspose": re.compile(r"ConvTranspose"),
    "Conv": re.compile(r"Conv(Integer)?$"),
    "Attention": re.compile(r"Attention$"),
    "Gather": re.compile(r"^Gather(BlockQuantized)?$"),
}
_SHOWN_BY_SHAPES = re.compile("allowzero=")
_MAX_AXES = 16
LARGE_TENSOR_BYTES = 1 << 20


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
        differing = (each for each in op.attributes.split() if each not in others and not _SHOWN_BY_SHAPES.match(each))
        return [each for each in differing if each.partition("=")[0] in names or not is_default(op, each)]

    return own(old, new), own(new, old)


def is_alike(old: Op, new: Op) -> bool:
    """Whether two ops differ at most in how they are written."""
    return cost(old) == cost(new) and not any(attribute_changes(old, new))


def is_bookkeeping(op: Op) -> bool:
    """Whether the op is a constant, or only does arithmetic on shapes and scalars."""
    if (
        op.kind != "op"
        or op.macs
        or op.weight_bytes
        or op.uncounted
        or op.graph_breaks
        or op.collective_bytes
        or not op.calls
    ):
        return False
    if op.op_type in ("If", "Loop", "Scan"):
        return False
    if op.op_type in ("Constant", "Identity"):
        return True
    sizes = [math.prod(shape) if shape is not None else math.inf for shape in op.output_shapes]
    is_of_shapes = op.dtype.startswith(("int", "bool")) and sum(sizes) <= _MAX_AXES
    is_folded = op.output_bytes == 0 and not op.elementwise_flops and op.folded_bytes < LARGE_TENSOR_BYTES
    return is_folded or (is_of_shapes and (op.elementwise_flops or 0) <= _MAX_AXES)
