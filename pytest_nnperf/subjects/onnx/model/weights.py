"""Which stored tensors are weights."""

from __future__ import annotations

from collections.abc import Iterator, Set
from math import prod
from typing import NamedTuple

from onnx import AttributeProto

from ....core.errors import NnperfError
from . import dtypes, roles
from .graph import STANDARD, Model, Node, StoredTensor, TensorSource

_LEARNED_ATTRIBUTES = (
    "coefficients", "intercepts", "support_vectors", "rho", "offset", "scale", "imputed_value_floats",
    "nodes_values", "nodes_splits", "leaf_weights", "class_weights", "target_weights",
)  # fmt: skip
_UNPACKING = frozenset({"BitShift", "BitwiseAnd", "Mod"})
_CONTRACTING = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulInteger", "ConvInteger"})
_TABLE_TYPES = frozenset(dtypes.NAMES) - dtypes.FLOATS - dtypes.QUANTISED - {dtypes.STRING}
_MAX_SETTING_ENTRIES = 8
"""The size up to which a tensor is taken for a shape or a list of settings, and not for a weight."""
_MAX_SHIFT_TABLE = 64
"""The size up to which an integer input of a shift or a mask is the shifts or masks. A larger one is packed weights."""


class Weight(NamedTuple):
    params: int
    """The number of parameters, which is 0 for quantisation scales and zero points."""
    bytes: int


def find_weights(model: Model, shaping: Set[int]) -> dict[int, Weight]:
    """The weights by tensor number. `shaping` comes from `roles.shaping_tensors`."""
    data = roles.input_dependent(model)
    found: dict[int, Weight] = {}
    seen: set[StoredTensor] = set()
    for tensor, stored in (*model.stored.items(), *_filled_weights(model)):
        weight = _classify(model, tensor, stored, shaping, data)
        if weight:
            found[tensor] = Weight(0, 0) if stored in seen else weight
            seen.add(stored)
    return found


def is_integer_table(model: Model, tensor: int, stored: StoredTensor, data: Set[int]) -> bool:
    """Whether wide integers or booleans are looked up by the model's inputs, as the rows of an embedding are."""
    if stored.dtype not in _TABLE_TYPES or stored.size <= _MAX_SETTING_ENTRIES:
        return False
    return any(
        node.op_type in roles.LOOKING_UP and slot == 0 and not data.isdisjoint(node.inputs[1:])
        for node, slot in roles.uses(model, tensor)
    )


def _classify(model: Model, tensor: int, stored: StoredTensor, shaping: Set[int], data: Set[int]) -> Weight | None:
    if is_integer_table(model, tensor, stored, data):
        return Weight(stored.size, stored.nbytes)
    if stored.dtype in (dtypes.INT64, dtypes.BOOL, dtypes.STRING) and (tensor in shaping or len(stored.shape) < 2):
        return None
    uses = roles.uses(model, tensor)
    elements = stored.size if stored.stored_elements is None else stored.stored_elements
    size = dtypes.byte_size(stored.dtype, [elements])
    if any(slot in roles.LEARNED.get(node.op_type, ()) for node, slot in uses):
        return Weight(elements if stored.shape else 0, size)
    if uses and all(_takes_scale(model, node, slot) for node, slot in uses):
        return Weight(0, size)
    for node, slot in uses:
        if (logical := _packed_elements(node, slot, stored)) is not None:
            return Weight(logical, size)
    is_integer_bias = stored.dtype == dtypes.INT32 and any(_is_bias_or_scale(model, node) for node, _ in uses)
    is_packed = (
        stored.size > _MAX_SHIFT_TABLE and tensor not in shaping and any(node.op_type in _UNPACKING for node, _ in uses)
    )
    if not stored.shape or not (stored.dtype in dtypes.FLOATS | dtypes.QUANTISED or is_integer_bias or is_packed):
        return None
    for node, slot in uses:
        configures = any(slot in table.get(node.op_type, ()) for table in (roles.SHAPING, roles.SETTINGS))
        computes_shape = tensor in shaping and data.isdisjoint(node.outputs) and stored.size <= _MAX_SETTING_ENTRIES
        if not configures and not computes_shape:
            return Weight(elements, size)
    return None if uses or stored.size == 1 else Weight(elements, size)


def _takes_scale(model: Model, node: Node, slot: int) -> bool:
    if node.op_type == "Mul" and len(node.inputs) == 2:  # Dynamic quantisation multiplies the two scales itself.
        other = model.producers.get(node.inputs[1 - slot])
        return other is not None and other.op_type == "DynamicQuantizeLinear"
    return slot in roles.SCALES.get(node.op_type, ())


def _packed_elements(node: Node, slot: int, stored: StoredTensor) -> int | None:
    """The logical size of a weight that holds several values in each byte."""
    if node.op_type in ("MatMulNBits", "MatMulBnb4", "MatMulPacked") and slot == 1:
        return int(node.attr("K", 0) * node.attr("N", 0))
    if dtypes.NAMES[stored.dtype] == "uint8":
        if node.op_type == "GatherBlockQuantized" and slot == 0:
            return int(stored.size * 8 // (node.attr("bits") or 4))
        if node.op_type == "MatMulBlockQuantizedFp4Weight" and slot == 1:
            return 2 * stored.size
        by_rows = {"MatMulNBitsMlp": (3, 6, 9), "MatMulNBitsQkv": (3, 6, 9), "GatherPacked": (0,)}
        if slot in by_rows.get(node.op_type, ()):
            return int(stored.shape[0] * node.attr("K", 0))
        if node.op_type == "QMoE" and slot in roles.EXPERT_WEIGHTS["QMoE"]:
            return int(stored.size * 8 // roles.expert_bits(node, slot))
    return None


def _filled_weights(model: Model) -> Iterator[tuple[int, StoredTensor]]:
    """Weights that a ConstantOfShape makes from a stored shape."""
    for node in model.nodes:
        if node.op_type != "ConstantOfShape" or not node.inputs or node.inputs[0] not in model.stored:
            continue
        value = node.attr("value")
        dtype = dtypes.FLOAT if value is None else value.data_type
        uses = roles.uses(model, node.outputs[0]) if dtype in dtypes.FLOATS | dtypes.QUANTISED else []
        if any(slot in roles.LEARNED.get(user.op_type, ()) or _is_bias_or_scale(model, user) for user, slot in uses):
            try:
                shape = tuple(map(int, model.stored[node.inputs[0]].array().ravel()))
            except NnperfError:
                continue
            yield node.outputs[0], StoredTensor(dtype, shape, TensorSource(model.stored[node.inputs[0]].load))


def _is_bias_or_scale(model: Model, node: Node, depth: int = 2) -> bool:
    """Whether an Add or a Mul acts as the bias or the scale of the layer before it."""
    if node.op_type not in ("Add", "Mul") or not depth:
        return False
    layers = [model.producers[tensor] for tensor in node.inputs if tensor in model.producers]
    return any(
        layer.op_type in _CONTRACTING
        or layer.op_type.endswith("Normalization")
        or _is_bias_or_scale(model, layer, depth - 1)
        for layer in layers
    )


def attribute_weights(node: Node) -> Weight:
    """The weights in a node's attributes, where the trees, linear models and SVMs of `ai.onnx.ml` keep them."""
    params = size = 0
    for name, attribute in node.attributes.items() if node.domain != STANDARD else ():
        if name.removesuffix("_as_tensor") in _LEARNED_ATTRIBUTES:
            is_tensor = attribute.type == AttributeProto.TENSOR
            count = prod(attribute.t.dims) if is_tensor else len(attribute.floats)
            params += count
            size += dtypes.byte_size(attribute.t.data_type if is_tensor else dtypes.FLOAT, [count])
    return Weight(params, size)
