"""The twin: a model's graph without its weights, from which a model that runs just as fast can be drawn."""

from __future__ import annotations

import gzip
import hashlib
import math
import zlib
from collections.abc import Iterator, Set
from functools import partial

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, numpy_helper

from ..core.errors import NnperfError
from ..core.units import format_bytes
from ..subjects.onnx.model import dtypes, roles
from ..subjects.onnx.model.build import MAX_NODES, build
from ..subjects.onnx.model.emit import copy_values, emit
from ..subjects.onnx.model.graph import Model, Node, Stored
from ..subjects.onnx.model.skim import DEFERRED, Loader
from ..subjects.onnx.model.weights import Weight, attribute_weights, find_weights

MAX_UNPACKED_BYTES = 32 << 20
_STATISTICS = "nnperf.statistics"
_KEPT_BYTES = 4 << 20
_KEPT_PACKED_BYTES = 128 << 10
_FEW = 16
_MOST_AXES = 8
_SAMPLE = 1 << 16
# Exporters sometimes give these the shape [1], and the runtime fuses an activation only if they are exact.
_WELL_KNOWN = np.array([0, 1, 2, 3, 6, 0.5, 1 / 6, 2**0.5, 0.5**0.5, 0.044715, (2 / math.pi) ** 0.5, 1.702])


class NoTwinError(NnperfError):
    """This model cannot have a twin."""


def _is_kept(model: Model, tensor: int, weight: Weight | None, shaping: Set[int]) -> bool:
    """Whether a twin holds a tensor's values. It holds only what the graph needs in order to run as the model does."""
    stored = model.stored[tensor]
    if not stored.size:
        return True
    if weight is not None:
        return _is_needed_scalar(stored, weight)
    if stored.dtype == dtypes.STRING:
        return stored.size == 1 or tensor in shaping
    is_few_integers = stored.dtype not in dtypes.FLOATS and stored.size <= _MOST_AXES
    if stored.size == 1 or is_few_integers or tensor in shaping or _only_steers(model, tensor):
        return _packs_small(stored)
    return False


def _is_needed_scalar(stored: Stored, weight: Weight) -> bool:
    """A scale or a zero point that serves a whole tensor, or a well-known number."""
    if stored.size != 1:
        return False
    if weight.bytes and not weight.params:
        return stored.dtype != dtypes.INT32  # That is a quantised bias.
    return bool(np.isclose(abs(float(stored.array().item())), _WELL_KNOWN, rtol=1e-4, atol=0).any())


def _only_steers(model: Model, tensor: int) -> bool:
    """Whether each use of a tensor is as a setting, a mask, or positions in something other than a stored table."""

    def steers(node: Node, slot: int) -> bool:
        if slot in roles.INDEXING.get(node.op_type, ()):  # Positions in a codebook are a compressed weight.
            return node.inputs[0] not in model.stored
        return any(slot in table.get(node.op_type, ()) for table in (roles.SHAPING, roles.SETTINGS, roles.MASKING))

    uses = roles.uses(model, tensor, roles.REARRANGING | {"Slice", "Tile"})
    return bool(uses) and all(steers(node, slot) for node, slot in uses)


def _packs_small(stored: Stored) -> bool:
    if stored.nbytes <= _KEPT_PACKED_BYTES:
        return True
    return stored.nbytes <= _KEPT_BYTES and len(zlib.compress(stored.array().tobytes(), 1)) <= _KEPT_PACKED_BYTES


def _statistics(stored: Stored) -> str:
    """Mean, deviation, minimum and maximum, to two digits. A handful of values gives only its order of magnitude."""
    flat = stored.array().ravel()
    values = flat[:: max(flat.size // _SAMPLE, 1) | 1].real.astype(np.float64)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    with np.errstate(all="ignore"):
        figures = [values.mean(), values.std(), values.min(), values.max()]
        if (flat.size <= _FEW and figures[2] != figures[3]) or flat.size == 1:
            scale = 2.0 ** np.round(np.log2(np.abs(values).max() or 1))
            low, high = (scale / 2 if figures[2] > 0 else -scale), (-scale / 2 if figures[3] < 0 else scale)
            figures = [(low + high) / 2, (high - low) / 4, low, high]
        if stored.dtype in dtypes.FLOATS:
            return ",".join(f"{each:.2g}" for each in np.clip(np.nan_to_num(figures), -1e300, 1e300))
    low, high = (int(flat.min()), int(flat.max())) if stored.dtype in dtypes.NATIVE else figures[2:]
    if flat.size <= _FEW and low != high:
        low, high = (max(figures[2], 0) if low >= 0 else figures[2] / 2), figures[3] // 2
    return f"{figures[0]:.2g},{figures[1]:.2g},{int(low)},{int(high)}"


def _describe(stored: Stored, target: TensorProto) -> None:
    target.dims.extend(stored.shape)
    target.data_type = stored.dtype


def make(model: Model) -> bytes:
    """The content of a twin file."""
    if any(attribute_weights(node).params for node in model.nodes):
        raise NoTwinError("its ops keep trained values in their attributes, which a twin would reveal")
    shaping = roles.shaping_tensors(model)
    weights = find_weights(model, shaping)

    def fill(number: int, stored: Stored, target: TensorProto) -> None:
        if _is_kept(model, number, weights.get(number), shaping):
            copy_values(stored, target)
        elif stored.dtype == dtypes.STRING:
            _describe(stored, target)
            texts = stored.load().string_data
            target.string_data.extend([b"x" * (sum(map(len, texts)) // stored.size)] * stored.size)
        else:
            _describe(stored, target)
            target.external_data.add(key=_STATISTICS, value=_statistics(stored))

    content = emit(model, fill).SerializeToString(deterministic=True)
    if len(content) > MAX_UNPACKED_BYTES:
        raise NoTwinError(f"its graph alone is over the limit of {format_bytes(MAX_UNPACKED_BYTES)}")
    return gzip.compress(content, mtime=0)


def graph_digest(model: Model) -> str:
    """Changes with the graph and with the constants that steer it, but not with the values of weights."""
    shaping = roles.shaping_tensors(model)
    weights = find_weights(model, shaping)

    def fill(number: int, stored: Stored, target: TensorProto) -> None:
        _describe(stored, target)
        if number in weights or stored.size > 4096 or stored.dtype == dtypes.STRING:
            return
        if number in shaping or any(node.op_type == "Pow" for node, _ in model.consumers.get(number, ())):
            target.raw_data = stored.array().tobytes()

    return hashlib.sha256(emit(model, fill).SerializeToString(deterministic=True)).hexdigest()


def weights_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for stored in model.stored.values():
        array = stored.array()
        digest.update(repr(array.tolist()).encode() if stored.dtype == dtypes.STRING else array.tobytes())
    return digest.hexdigest()


def _draw(dtype: int, shape: tuple[int, ...], figures: list[float], seed: int) -> TensorProto:
    """Uniform values with the recorded mean and deviation, inside the recorded range."""
    mean, deviation, low, high = figures
    size = math.prod(shape)
    # A prime period is quick to draw, and keeps the rows of a large matrix different from each other.
    values = np.random.default_rng(seed).random(min(size, 65521))
    with np.errstate(all="ignore"):
        values = np.clip(mean + (values - 0.5) * deviation * 12**0.5, low, high)
        values = (values if dtype in dtypes.FLOATS else np.round(values)).astype(dtypes.to_numpy(dtype))
    return numpy_helper.from_array(np.resize(values, shape))


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    if len(graph.node) > MAX_NODES:
        raise ValueError(f"it has more nodes than the limit of {MAX_NODES:,}")
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH or attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _parse(content: bytes) -> ModelProto:
    unpacker = zlib.decompressobj(wbits=31)
    try:
        unpacked = unpacker.decompress(content, MAX_UNPACKED_BYTES + 1)
        if len(unpacked) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {format_bytes(MAX_UNPACKED_BYTES)}")
        if not unpacker.eof:
            raise ValueError("it is truncated")
        return ModelProto.FromString(unpacked)
    except (zlib.error, DecodeError):
        raise ValueError("it is damaged, or nested too deeply") from None


def load(content: bytes, max_bytes: int) -> Model:
    """The twin as a model. It may be a stranger's file: raises ValueError unless it is plain and within the limits."""
    proto = _parse(content)
    if proto.functions:
        raise ValueError("it holds functions")
    loaders: list[Loader] = []
    total = 0
    for graph in _graphs(proto.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        if graph.sparse_initializer or any(
            each.HasField("sparse_tensor") or each.sparse_tensors for each in attributes
        ):
            raise ValueError("it holds sparse tensors")
        if any(node.op_type == "EPContext" for node in graph.node):
            raise ValueError("it refers to another file")
        for tensor in (*graph.initializer, *(t for each in attributes for t in (each.t, *each.tensors))):
            total += dtypes.byte_size(tensor.data_type, [abs(size) or 1 for size in tensor.dims[:64]])
            if total > max_bytes or len(tensor.dims) > 32:
                raise ValueError(f"its tensors would take more than the limit of {format_bytes(max_bytes)}")
            keys = [each.key for each in tensor.external_data]
            if tensor.data_location != TensorProto.DEFAULT or keys not in ([], [_STATISTICS]):
                raise ValueError("it refers to another file")
            for entry in tensor.external_data:
                figures = [float(each) for each in str(entry.value).split(",")]
                if len(figures) != 4 or not all(map(math.isfinite, figures)) or tensor.data_type == dtypes.STRING:
                    raise ValueError("a tensor's statistics are damaged")
                entry.key, entry.value = DEFERRED, str(len(loaders))
                loaders.append(partial(_draw, tensor.data_type, tuple(tensor.dims), figures, len(loaders)))
    try:
        return build(proto, "the baseline's twin", loaders)
    except NnperfError as error:
        raise ValueError(str(error).removesuffix(". Export it again.")) from None
