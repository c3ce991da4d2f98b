"""Digests that identify a model. Baselines store them, so how they are computed must not change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from onnx import TensorProto

from . import dtypes, roles
from .emit import emit
from .graph import Model, StoredTensor
from .weights import find_weights

_MAX_HASHED_ELEMENTS = 4096


def graph_digest(model: Model) -> str:
    """A SHA-256 of the graph and of the constants that set shapes, branches or exponents, but not of weights."""
    shaping = roles.shaping_tensors(model)
    weights = find_weights(model, shaping)

    def fill(number: int, stored: StoredTensor, target: TensorProto) -> None:
        target.dims.extend(stored.shape)
        target.data_type = stored.dtype
        if number in weights or stored.size > _MAX_HASHED_ELEMENTS or stored.dtype == dtypes.STRING:
            return
        if number in shaping or any(node.op_type == "Pow" for node, _ in model.consumers.get(number, ())):
            target.raw_data = stored.array().tobytes()

    return hashlib.sha256(emit(model, fill, seeded=True).SerializeToString(deterministic=True)).hexdigest()


def _content(array: dtypes.Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.kind in "OUS" else array.tobytes()


def tensors_digest(tensors: Iterable[StoredTensor]) -> str:
    digest = hashlib.sha256()
    for stored in tensors:
        is_byte_aligned = stored.dtype != dtypes.STRING and dtypes.BITS[stored.dtype] % 8 == 0
        for chunk in stored.chunks() if is_byte_aligned else [_content(stored.array())]:
            digest.update(chunk)
    return digest.hexdigest()


def arrays_digest(arrays: Iterable[dtypes.Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(_content(array))
    return digest.hexdigest()
