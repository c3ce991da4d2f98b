"""Seeded values for inputs that the user did not give, valid for the way the model uses them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

import numpy as np

from ....core.errors import NnperfError
from ....core.results import Shape
from ....core.units import format_bytes
from . import dtypes, roles
from .graph import Model, Node, declared_dims

MAX_GENERATED_BYTES = 16 << 30
# Small indices stay valid for the baseline's side too when a vocabulary has grown since it was recorded.
_MAX_INDEX = 100
_KEEPS_RANGE = roles.REARRANGING | {"Slice", "Split", "Concat", "Tile", "Gather", "Where", "Clip", "Pad"}
_KEEPS_RANGE |= {"Abs", "Max", "Min", "Relu"}
_RECURRENT = ("LSTM", "GRU", "RNN")
_MOVES_AXES = roles.SHAPE_ONLY_OPS | {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Einsum", *_RECURRENT}
_CHANGES_RANGE = frozenset({"Add", "Sub", "Mul"})
_SAMPLE_RATE = re.compile(r"(sr|sampl(e|ing)_?rate)(:0)?")
_FACTOR = re.compile(r"(^|_)(speed|temperature|penalty|length_scale)(:0)?$")
_KV_CACHE_RANK = 4  # Batch, heads, length and head size.


_WORD_TABLE, _SEGMENT_TABLE = 2, 4  # Inputs of EmbedLayerNormalization.
_SEQUENCE_LENGTHS = 4  # An input of the recurrent ops.
_QUERY, _PAST_KEY, _LAST_POSITIONS, _TOTAL_LENGTH = 0, 3, 5, 6  # Inputs of GroupQueryAttention.


def generate(model: Model, name: str, types: Mapping[str, tuple[int, Shape]]) -> dtypes.Array:
    """Generates one input. The same name, type and shape give the same values on every machine."""
    dtype, shape = types[name]
    if (size := dtypes.byte_size(dtype, shape)) > MAX_GENERATED_BYTES:
        raise NnperfError(
            f"The input {name!r} would take {format_bytes(size)}, over the limit of "
            f"{format_bytes(MAX_GENERATED_BYTES)} for generated tensors. Check its shape."
        )
    kind = dtypes.to_numpy(dtype)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    tensor = next(tensor for tensor in model.graph.inputs if model.names[tensor] == name)
    if dtype == dtypes.STRING:
        return np.full(shape, "text", object)
    if "mask" in name.lower():
        return np.ones(shape, kind)
    if dtype == dtypes.BOOL:
        return np.full(shape, "use_cache" not in name or _past_length(types) > 0)
    if (setting := setting_for(model, tensor)) is not None:
        return np.full(shape, setting, kind)
    bound = _index_bound(model, tensor)
    if dtype in dtypes.FLOATS:
        return np.asarray(random.random(shape, np.float32)).astype(kind)
    if (full := length(model, tensor, types)) is not None:
        return np.full(shape, min(full, bound - 1) if bound else full, kind)
    if "position" in name.lower() and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (bound or shape[-1] or 1), shape).astype(kind, order="C")
    if bound is None and dtypes.BITS[dtype] > dtypes.MAX_QUANTISED_BITS:
        return np.ones(shape, kind)
    # With no index to respect, a narrow integer is pixels or quantised data. It may be a divisor, so never 0.
    low, high = (1, 2 ** (dtypes.BITS[dtype] - 1)) if bound is None else (0, max(1, min(bound, _MAX_INDEX)))
    return np.asarray(random.integers(low, high, shape)).astype(kind)


def setting_for(model: Model, tensor: int) -> float | None:
    """The value for a one-element input: a usual one for its name, or the one the model compares it with, or None."""
    declared = model.declared.get(tensor)
    dims = declared_dims(declared)
    if declared is None or len(dims or ()) > 1 or any(isinstance(dim, int) and dim > 1 for dim in dims or ()):
        return None
    compared = [
        model.stored[other].array().item()
        for node, _ in roles.uses(model, tensor)
        for other in (node.inputs if node.op_type == "Equal" else ())
        if other in model.stored and model.stored[other].size == 1
    ]
    name, dtype = model.names[tensor].lower(), model.dtype(tensor)
    if _SAMPLE_RATE.fullmatch(name) and dtypes.BITS.get(dtype, 0) > dtypes.MAX_QUANTISED_BITS:
        return 16000 if 16000 in compared or not compared else float(max(compared))
    if _FACTOR.search(name) and dtype in dtypes.FLOATS:
        return 1.0
    is_number = dtype not in (dtypes.BOOL, dtypes.STRING) and dims in ([], [1])
    picks_a_branch = any(node.op_type == "If" for node, _ in roles.uses(model, tensor, roles.REARRANGING | {"Equal"}))
    return float(compared[0]) if compared and is_number and picks_a_branch else None


def _index_bound(model: Model, tensor: int) -> int | None:
    """How many positions the tensor may index: None if it is no index, 0 if only zero is known to be safe."""
    bounds, seen, pending = [], {tensor}, [(tensor, True)]
    while pending:
        current, exact = pending.pop()
        for node, slot in model.consumers.get(current, ()):
            onward = [inner for graph in node.graphs.values() for inner in graph.inputs]
            if slot in roles.INDEXING.get(node.op_type, ()):
                bounds.append(_table_rows(model, node, slot) if exact else 0)
            elif node.op_type in _KEEPS_RANGE | _CHANGES_RANGE:
                onward = list(node.outputs)
            for following in set(onward) - seen:
                seen.add(following)
                pending.append((following, exact and node.op_type not in _CHANGES_RANGE))
    return min(bounds, default=None)


def _table_rows(model: Model, node: Node, slot: int) -> int:
    if node.op_type.endswith("EmbedLayerNormalization"):
        table = node.inputs[_SEGMENT_TABLE if slot else _WORD_TABLE]
    elif node.op_type in ("Gather", "GatherBlockQuantized"):
        table = node.inputs[0]
    else:
        return 0
    stored = roles.stored_source(model, table, {"Cast", "Identity"})
    shape = () if stored is None else model.stored[stored].shape
    axis: int = node.attr("axis", node.attr("gather_axis", 0))
    return shape[axis] if -len(shape) <= axis < len(shape) else 0


def _past_length(types: Mapping[str, tuple[int, Shape]]) -> int:
    return next((shape[-2] for name, (_, shape) in types.items() if "past" in name and len(shape) >= _KV_CACHE_RANK), 0)


def _time_axis(node: Node, slot: int) -> int | None:
    """The time axis of the node's first input, if the input at `slot` holds the lengths along that axis."""
    if node.op_type in _RECURRENT and slot == _SEQUENCE_LENGTHS:
        return int(node.attr("layout", 0))
    return int(node.attr("time_axis", 0)) if (node.op_type, slot) == ("ReverseSequence", 1) else None


def _origin(model: Model, tensor: int, axis: int) -> tuple[int, int]:
    """The earliest tensor, and its axis, that an axis can be followed back to."""
    while (node := model.producers.get(tensor)) and node.op_type not in _MOVES_AXES:
        computed = [each for each in node.inputs if each and each not in model.stored]
        order = node.attr("perm", ()) if node.op_type == "Transpose" else range(axis + 1)
        if not computed or axis >= len(order) or (node.op_type == "Gather" and node.inputs[0] not in model.stored):
            break
        tensor, axis = computed[0], order[axis]
    return tensor, axis


def length(model: Model, tensor: int, types: Mapping[str, tuple[int, Shape]]) -> int | None:
    """The full length of the data, if the tensor holds sequence lengths."""

    def shape_of(number: int) -> Shape:
        return types.get(model.names[number], (0, ()))[1]

    def longest() -> int:
        for other in model.required_inputs:
            shape, dims = shape_of(other), declared_dims(model.declared.get(other)) or ()
            open_axes = [size for size, dim in zip(shape[1:], dims[1:], strict=False) if not isinstance(dim, int)]
            if len(shape) > 1:
                return (open_axes or shape[1:])[0]
        return 1

    name, uses = model.names[tensor].lower(), roles.uses(model, tensor)
    if timed := [(node, axis) for node, slot in uses if (axis := _time_axis(node, slot)) is not None]:
        origins = (_origin(model, node.inputs[0], axis) for node, axis in timed)
        return next((shape_of(data)[axis] for data, axis in origins if axis < len(shape_of(data))), longest())
    for node, slot in uses:
        if node.op_type == "GroupQueryAttention" and slot in (_LAST_POSITIONS, _TOTAL_LENGTH):
            past, new = shape_of(node.inputs[_PAST_KEY]), shape_of(node.inputs[_QUERY])
            total = (past[2] if past else 0) + (new[1] if new else longest())
            return total - 1 if slot == _LAST_POSITIONS else total
    if re.search(r"(^|[^a-z]|seq)len(gth)?s?($|[^a-z])", name):
        return 0 if "past" in name else longest()
    return None
