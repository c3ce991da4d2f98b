"""Recognising a decoder with a cache, and the sizes of its inputs that follow from others."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ....core.errors import NnperfError
from . import dtypes, roles
from .graph import Axis, Model, Node, declared_dims
from .ports import MASK, ROLES, TOKENS, Ports, cache_key, is_cross_attention

_PACKED_BITS = 4
"""The `kv_cache_bit_width` of a cache that packs two values into each element."""
_MAX_OPS_BEFORE_ATTENTION = 4
_MIN_CACHE_RANK = 3
"""A cache tensor has at least a batch axis, a length axis and a width axis."""


def axes_of(model: Model) -> dict[str, list[Axis]]:
    """The axes of each required input, by the input's name."""
    return {model.names[tensor]: model.axes(tensor) or [] for tensor in model.required_inputs}


def ports(model: Model) -> Ports | None:
    """The roles of a decoder's inputs and outputs. None unless the model takes tokens and returns logits."""
    axes, outputs = axes_of(model), [model.names[tensor] for tensor in model.graph.outputs]
    present = {key: name for name in outputs if (key := cache_key(name, "present")) is not None}
    logits = next((name for name in outputs if "logits" in name), None)
    if logits is None or TOKENS not in map(ROLES.get, axes):
        return None
    types = {model.names[tensor]: model.dtype(tensor) for tensor in model.required_inputs}
    driven = {
        name: (dtypes.to_numpy(types[name]).name, [dim if isinstance(dim, int) else None for dim in dims])
        for name, dims in axes.items()
        if name in ROLES
    }
    return Ports(driven, {key: name for name in axes if (key := cache_key(name, "past")) is not None}, present, logits)


def length_axis(axes: list[Axis]) -> int | None:
    """The index of the axis along which a cache tensor grows. None for a state of a fixed size."""
    named = [index for index, dim in enumerate(axes) if isinstance(dim, str) and "batch" not in dim and index]
    likely = [index for index in named if any(word in str(axes[index]).lower() for word in ("past", "seq", "len"))]
    if len(likely) == 1:
        return likely[0]
    return len(axes) - 2 if len(axes) >= _MIN_CACHE_RANK and len(axes) - 2 in named else None


def attention_of(model: Model, past: str) -> Node | None:
    """The fused op that reads a cache tensor, as it is or after a few ops that copy it."""
    tensors = [next(each for each in model.graph.inputs if model.names[each] == past)]
    for _ in range(_MAX_OPS_BEFORE_ATTENTION + 1):
        readers = [node for tensor in tensors for node, _ in roles.uses(model, tensor) if node.op_type != "Shape"]
        if found := next((node for node in readers if "num_heads" in node.attributes), None):
            return found
        tensors = [tensor for node in readers for tensor in node.outputs[:1]]
    return None


def _head_size(model: Model, past: str) -> int | None:
    """The attention's output width (as declared, or from the next layer's weights) / `num_heads`, if known."""
    node = attention_of(model, past)
    if node is None or node.attr("kv_cache_bit_width") == _PACKED_BITS:
        return None
    widths = list(declared_dims(model.declared.get(node.outputs[0])) or ())[-1:]
    for reader, _ in model.consumers.get(node.outputs[0], ()):
        weight = model.stored.get(reader.inputs[-1]) if reader.op_type == "MatMul" else None
        widths.append(weight.shape[0] if weight else reader.attr("K"))
    return next((each // node.attr("num_heads") for each in widths if isinstance(each, int)), None)


def head_sizes(model: Model, dims: Mapping[str, int]) -> dict[str, int]:
    """The size of each dynamic head-size axis of the cache. Raises NnperfError if `dims` gives another.

    onnxruntime-genai's builder leaves the last axis of the cache dynamic, though only one size works.
    """
    sizes: dict[str, int | None] = {}
    for name, axes in axes_of(model).items():
        is_cache = cache_key(name, "past") is not None and len(axes) >= _MIN_CACHE_RANK
        if is_cache and isinstance(axes[-1], str) and axes[-1] not in sizes and length_axis(axes) != len(axes) - 1:
            sizes[axes[-1]] = _head_size(model, name)
    found = {axis: size for axis, size in sizes.items() if size}
    for axis, size in found.items():
        if dims.get(axis, size) != size:
            raise NnperfError(f"{axis}={dims[axis]} contradicts the weights, which give {size}. Leave it out of dims.")
    return found


class LengthAxes(NamedTuple):
    """A decoder's three sequence-length axes, where `past + new == total`."""

    past: Axis
    new: Axis
    total: Axis


def length_axes(model: Model) -> LengthAxes | None:
    found: dict[str | None, Axis] = {}
    for name, axes in axes_of(model).items():
        key = cache_key(name, "past")
        if key is not None and not is_cross_attention(key) and (index := length_axis(axes)) is not None:
            attention = None if "cache" in found else attention_of(model, name)
            if attention and attention.attr("sliding_window_cache"):  # Its cache is a ring buffer of any size.
                return None
            found.setdefault("cache", axes[index])
        elif len(axes) == 2:
            found.setdefault(ROLES.get(name), axes[1])
    if not {"cache", TOKENS, MASK} <= set(found) or found[MASK] in (found["cache"], found[TOKENS]):
        return None
    return LengthAxes(found["cache"], found[TOKENS], found[MASK])


def derived_axes(model: Model) -> set[Axis]:
    """The axes whose sizes follow from the weights or from other axes, so that `dims` need not give them."""
    lengths = length_axes(model)
    return {*head_sizes(model, {}), *([lengths.total] if lengths else ())}


def derive(model: Model, known: Mapping[str, int], from_dims: Collection[str]) -> dict[str, int]:
    """The sizes that follow from the known ones. Raises NnperfError if those in `dims` contradict each other.

    A cache that is given as an input may be a buffer, and longer than the tokens in it.
    """
    derived = head_sizes(model, {axis: size for axis, size in known.items() if axis in from_dims})
    axes = length_axes(model)
    if axes is None:
        return derived
    past, new, total = (axis if isinstance(axis, int) else known.get(axis) for axis in axes)
    if (past, new, total).count(None) > 1:
        return derived
    past = (total or 0) - (new or 0) if past is None else past
    new = (total or 0) - past if new is None else new
    is_buffer = axes.past not in from_dims and past > 0 and new > 0
    if total is not None and (past < 0 or new < 1 or past + new != total) and not is_buffer:
        listed = ", ".join(f"{axis}={known[axis]}" for axis in axes if isinstance(axis, str) and axis in known)
        raise NnperfError(
            f"These sizes contradict each other: {listed}. {axes.total} is {axes.past} plus {axes.new}, so leave it "
            "out of dims. For a cache that is a longer buffer, give the shapes of its tensors in inputs."
        )
    sizes = past, new, past + new
    return derived | {axis: size for axis, size in zip(axes, sizes, strict=True) if isinstance(axis, str)}
