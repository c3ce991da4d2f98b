"""Digests that tell whether a model is the one that a baseline recorded. Baselines store them, so they are fixed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from onnx import TensorProto

from . import dtypes, roles
from .emit import emit
from .graph import Model, StoredTensor
from .weights import find_weights

_MAX_STEERING_VALUES = 4096


def graph_digest(model: Model) -> str:
    """Changes with the graph and with the constants that steer it, but not with the values of weights."""
    shaping = roles.shaping_tensors(model)
    weights = find_weights(model, shaping)

    def fill(number: int, stored: StoredTensor, target: TensorProto) -> None:
        target.dims.extend(stored.shape)
        target.data_type = stored.dtype
        if number in weights or stored.size > _MAX_STEERING_VALUES or stored.dtype == dtypes.STRING:
            return
        if number in shaping or any(node.op_type == "Pow" for node, _ in model.consumers.get(number, ())):
            target.raw_data = stored.array().tobytes()

    return hashlib.sha256(emit(model, fill, seeded=True).SerializeToString(deterministic=True)).hexdigest()


def _content(array: dtypes.Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.kind in "OUS" else array.tobytes()


def tensors_digest(tensors: Iterable[StoredTensor]) -> str:
    digest = hashlib.sha256()
    for stored in tensors:
        is_as_numpy_holds_it = stored.dtype != dtypes.STRING and dtypes.BITS[stored.dtype] % 8 == 0
        for chunk in stored.chunks() if is_as_numpy_holds_it else [_content(stored.array())]:
            digest.update(chunk)
    return digest.hexdigest()


def arrays_digest(arrays: Iterable[dtypes.Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(_content(array))
    return digest.hexdigest()
