"""Decides which stored values affect how a graph runs. A weightless twin keeps those and randomises the rest."""

from __future__ import annotations

import math
import zlib
from collections.abc import Set
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from . import dtypes, roles
from .graph import Model, Node, StoredTensor, TensorSource
from .weights import Weight

_MAX_KEPT_BYTES = 4 << 20
_MAX_COMPRESSED_BYTES = 128 << 10
_MAX_DISTINCT_STEPS = 16
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LEARNABLE_SETTING_OPS = ("Pow", "CastLike")
"""Ops whose setting input may be a learned tensor. Random values work just as well there."""
_SELECTING = (("Compress", 1), ("NonZero", 0))
_MAX_AXES = 8
# Exporters sometimes give these the shape [1], and the runtime fuses an activation only if they are exact.
_ACTIVATION_CONSTANTS = np.array([0, 1, 2, 3, 6, 0.5, 1 / 6, 2**0.5, 0.5**0.5, 0.044715, (2 / math.pi) ** 0.5, 1.702])


def is_needed(model: Model, tensor: int, weight: Weight | None, shaping: Set[int], data: Set[int]) -> bool:
    """Whether a twin must keep the values. `shaping` is `roles.shaping_tensors`, `data` `roles.input_dependent`."""
    stored = model.stored[tensor]
    if not stored.size:
        return True
    if weight is not None:
        return _is_needed_scalar(stored, weight) or (stored.size == 1 and _is_threshold(model, tensor, shaping))
    if stored.dtype == dtypes.STRING:
        return stored.size == 1 and tensor in shaping
    if stored.size == 1 or (stored.dtype not in dtypes.FLOATS and stored.size <= _MAX_AXES):
        return True
    only_sets_shapes = tensor in shaping and all(data.isdisjoint(node.outputs) for node, _ in roles.uses(model, tensor))
    return (only_sets_shapes or _is_only_control(model, tensor)) and _compresses_small(stored)


def _is_needed_scalar(stored: StoredTensor, weight: Weight) -> bool:
    """Whether it is a per-tensor scale or zero point, or one of the constants of an activation function."""
    if stored.size != 1:
        return False
    if weight.bytes and not weight.params:
        return stored.dtype != dtypes.INT32  # That is a quantised bias.
    return bool(np.isclose(abs(float(stored.array().item())), _ACTIVATION_CONSTANTS, rtol=1e-4, atol=0).any())


def _is_threshold(model: Model, tensor: int, shaping: Set[int]) -> bool:
    """Whether it is only compared with something, to choose a branch or a shape."""
    return tensor in shaping and all(node.op_type in _COMPARISONS for node, _ in roles.uses(model, tensor))


def _is_only_control(model: Model, tensor: int) -> bool:
    """Whether each use of a tensor is as a setting, as positions in the data, or as a mask.

    A mask or the indices of a gather may have been learned, so they count only if they have a regular pattern.
    """

    def is_control(node: Node, slot: int) -> bool:
        is_index = slot in roles.INDEXING.get(node.op_type, ())
        if is_index or slot in roles.MASKING.get(node.op_type, ()):
            indexes_codebook = is_index and roles.stored_source(model, node.inputs[0]) is not None
            may_be_random = not is_index or node.op_type in ("Gather", "GatherElements", "ArrayFeatureExtractor")
            return not indexes_codebook and (not may_be_random or _is_regular(model.stored[tensor]))
        is_setting = slot in roles.SETTINGS.get(node.op_type, ()) and node.op_type not in _LEARNABLE_SETTING_OPS
        return is_setting or slot in roles.SHAPING.get(node.op_type, ())

    uses = roles.uses(model, tensor, roles.REARRANGING | {"Slice", "Tile"})
    return bool(uses) and all(is_control(node, slot) for node, slot in uses)


def _decides_a_selection(model: Model, tensor: int, data: Set[int]) -> bool:
    """Whether its values decide which elements a Compress or a NonZero picks, directly or through constant ops."""
    seen, pending = {tensor}, [tensor]
    while pending:
        for node, slot in model.consumers.get(pending.pop(), ()):
            if (node.op_type, slot) in _SELECTING:
                return True
            if node.op_type not in roles.SHAPE_ONLY_OPS and slot not in roles.SHAPING.get(node.op_type, ()):
                onward = [each for each in node.outputs if each and each not in seen and each not in data]
                seen.update(onward)
                pending += onward
    return False


def shuffled_if_mask(model: Model, tensor: int, data: Set[int]) -> StoredTensor:
    """The tensor to keep. An irregular selection mask is shuffled, since only its count of ones decides a shape."""
    stored = model.stored[tensor]
    is_short = stored.size <= (1 if stored.dtype in dtypes.FLOATS else _MAX_AXES)
    if is_short or not _decides_a_selection(model, tensor, data) or _is_regular(stored):
        return stored
    mask = np.random.default_rng(0).permutation(np.sort(stored.array().ravel() != 0)).reshape(stored.shape)
    return replace(
        stored, source=TensorSource(lambda: numpy_helper.from_array(mask.astype(dtypes.to_numpy(stored.dtype))))
    )


def _is_regular(stored: StoredTensor) -> bool:
    """Whether the differences between neighbours compress to half a bit each, as in a range or a causal mask."""
    if stored.nbytes > _MAX_KEPT_BYTES:
        return False
    values = stored.array().ravel()
    if stored.dtype in dtypes.FLOATS:
        distinct, ranks = np.unique(values.astype(np.float64), return_inverse=True)
        if len(distinct) <= 2:  # A mask, whichever two numbers stand for true and false.
            values = ranks
        elif not all(map(float.is_integer, distinct)):
            return False
    steps = np.diff(values.astype(np.int64))
    codes = np.unique(steps, return_inverse=True)[1].astype(np.uint8)
    max_bytes = 16 + stored.size // 16  # The overhead of zlib, and half a bit per value.
    return len(np.unique(steps)) <= _MAX_DISTINCT_STEPS and len(zlib.compress(codes.tobytes())) <= max_bytes


def _compresses_small(stored: StoredTensor) -> bool:
    if stored.nbytes <= _MAX_COMPRESSED_BYTES:
        return True
    return stored.nbytes <= _MAX_KEPT_BYTES and len(zlib.compress(stored.array().tobytes(), 1)) <= _MAX_COMPRESSED_BYTES
