"""The twin: a model's graph without its weights. Filled with random weights, it runs as fast as the model did."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Iterator

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, numpy_helper

from ..core.errors import NnperfError
from ..core.results import Shape
from ..core.settings import TwinKind
from ..core.units import format_bytes
from ..subjects.base import Subject
from ..subjects.generation.subject import Phase
from ..subjects.onnx.model import dtypes, needed, roles
from ..subjects.onnx.model.build import MAX_NODES, build
from ..subjects.onnx.model.digests import tensors_digest
from ..subjects.onnx.model.emit import copy_values, emit
from ..subjects.onnx.model.graph import Model, Node, StoredTensor, TensorSource
from ..subjects.onnx.model.skim import DEFERRED
from ..subjects.onnx.model.weights import attribute_weights, find_weights
from ..subjects.onnx.subject import OnnxSubject

GraphSubject = OnnxSubject | Phase
NAME = "the baseline's twin"
MAX_UNPACKED_BYTES: dict[TwinKind, int] = {"weightless": 32 << 20, "exact": 1 << 30}
_COMPRESSION: dict[TwinKind, int] = {"weightless": 9, "exact": 6}
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_STATISTICS, _SEED = "nnperf.statistics", "nnperf.seed"
_PERIOD = 65521
"""The period of the random values. Repeating them is quick, and a prime period keeps a matrix's rows different."""
_MAX_RANK = 32
_MAX_GRAPHS = 3
_FEW_VALUES = 16
_SAMPLED_VALUES = 1 << 16


class NoTwinError(NnperfError):
    """This model cannot have a twin."""


def _statistics(stored: StoredTensor) -> str:
    """Mean, deviation, minimum and maximum, to two digits. Up to 16 values reveal only their order of magnitude."""
    flat = stored.array().ravel()
    values = flat[:: max(flat.size // _SAMPLED_VALUES, 1) | 1].real.astype(np.float64)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    is_float, is_few = stored.dtype in dtypes.FLOATS, flat.size <= _FEW_VALUES
    with np.errstate(all="ignore"):
        mean, deviation, low, high = values.mean(), values.std(), values.min(), values.max()
        if (is_few and low != high) or flat.size == 1:
            scale = 2.0 ** np.round(np.log2(np.abs(values).max() or 1))
            low, high = (scale / 2 if low > 0 else -scale), (-scale / 2 if high < 0 else scale)
            mean, deviation = (low + high) / 2, (high - low) / 4
        if is_float:
            figures = np.clip(np.nan_to_num([mean, deviation, low, high]), -1e300, 1e300)
            return ",".join(f"{each:.2g}" for each in figures)
    least, most = (int(flat.min()), int(flat.max())) if stored.dtype in dtypes.NATIVE else (low, high)
    if is_few and least != most:
        least, most = (max(low, 0) if least >= 0 else low / 2), high // 2
    return f"{mean:.2g},{deviation:.2g},{int(least)},{int(most)}"


def _copy_shape_and_dtype(stored: StoredTensor, target: TensorProto) -> None:
    target.dims.extend(stored.shape)
    target.data_type = stored.dtype


def make(subject: Subject) -> bytes:
    """The content of a twin file. Raises NoTwinError if the subject cannot have the kind that its settings ask for."""
    if not isinstance(subject, GraphSubject):
        raise NoTwinError("it is not a graph")
    return b"".join(_gzip_member(files.model, subject.settings.twin) for files in subject.graphs)


def _gzip_member(model: Model, kind: TwinKind) -> bytes:
    """One graph as a gzip member. A twin file is one member per graph, concatenated."""
    too_large = NoTwinError(f"the twin would be over the limit of {format_bytes(MAX_UNPACKED_BYTES[kind])}")
    if kind == "exact" and sum(stored.nbytes for stored in model.stored.values()) > MAX_UNPACKED_BYTES[kind]:
        raise too_large
    proto = _weightless(model) if kind == "weightless" else emit(model, lambda _, *tensor: copy_values(*tensor))
    _drop_metadata(proto)
    content = proto.SerializeToString(deterministic=True)
    if len(content) > MAX_UNPACKED_BYTES[kind]:
        raise too_large
    return gzip.compress(content, _COMPRESSION[kind], mtime=0)


def _drop_metadata(proto: ModelProto) -> None:
    """Clears the descriptive fields that `emit` must keep because a graph's digest covers them."""
    for graph in _graphs(proto.graph):
        for info in (*graph.input, *graph.output, *graph.value_info):
            for described in (info.type, *info.type.tensor_type.shape.dim):
                described.ClearField("denotation")
        for attribute in (each for node in graph.node for each in node.attribute if each.HasField("t")):
            for field in ("name", "doc_string", "metadata_props"):
                attribute.t.ClearField(field)


def _holds_data(node: Node) -> bool:
    """Whether its attributes hold data, such as a vocabulary or a table, and not only settings."""
    if node.op_type in roles.WITH_VOCABULARIES:
        return any(
            each.strings or each.floats or len(each.ints) > 1 or each.HasField("t") for each in node.attributes.values()
        )
    return bool(node.domain or node.op_type == "RegexFullMatch") and any(
        max(
            len(each.floats),
            len(each.ints),
            len(each.strings),
            len(each.s) // _FEW_VALUES,
            math.prod(each.t.dims),
            _FEW_VALUES * 2 * len(each.tensors),
        )
        > _FEW_VALUES
        for each in node.attributes.values()
    )


def _bias_scales(model: Model) -> Iterator[tuple[int, tuple[StoredTensor, float]]]:
    """Each bias scale that equals its weight's scale x its input's scale, with those two scales.

    The runtime fuses a quantised layer only if that holds, so such a scale is not randomised independently.
    """

    def scale_of(tensor: int) -> int | None:
        node = model.producers.get(tensor)
        return (
            node.inputs[1] if node and node.op_type == "DequantizeLinear" and node.inputs[1] in model.stored else None
        )

    for node in model.nodes:
        scales = [scale for tensor in node.inputs if (scale := scale_of(tensor))]
        if len(scales) == len(node.inputs) == 3:
            input_scale, weight_scale, bias_scale = (model.stored[each] for each in scales)
            if input_scale.size == 1 and weight_scale.size == bias_scale.size:
                factor = float(input_scale.array().item())
                wanted = weight_scale.array().ravel().astype(np.float64) * factor
                if factor > 0 and np.allclose(bias_scale.array().ravel(), wanted, rtol=1e-2, atol=1e-6):
                    yield scales[2], (weight_scale, factor)


def _weightless(model: Model) -> ModelProto:
    if any(attribute_weights(node).params for node in model.nodes):
        raise NoTwinError("its ops keep trained values in their attributes, which a twin would reveal")
    if holder := next(filter(_holds_data, model.nodes), None):
        raise NoTwinError(
            f"its {holder.op_type} keeps a vocabulary or a table in attributes, which a twin would reveal"
        )
    shaping, data = roles.shaping_tensors(model), roles.input_dependent(model)
    weights = find_weights(model, shaping)
    seeds: dict[tuple[int, Shape, str], int] = {}
    multiples = dict(_bias_scales(model))

    def fill(number: int, stored: StoredTensor, target: TensorProto) -> None:
        if needed.is_needed(model, number, weights.get(number), shaping, data):
            copy_values(needed.shuffled_if_mask(model, number, data), target)
            return
        _copy_shape_and_dtype(stored, target)
        if stored.dtype == dtypes.STRING:
            mean_length = sum(map(len, stored.load().string_data)) // stored.size
            target.string_data.extend([b"x" * mean_length] * stored.size)
        else:
            origin, factor = multiples.get(number, (stored, None))
            figures = _statistics(origin)
            if factor is not None:
                figures = ",".join(f"{float(each) * factor:.7g}" for each in figures.split(","))
            # Tensors that were equal get the same seed, since the runtime may share them.
            seed = seeds.setdefault((origin.dtype, origin.shape, tensors_digest([origin])), len(seeds))
            target.external_data.add(key=_STATISTICS, value=figures)
            target.external_data.add(key=_SEED, value=str(seed))

    return emit(model, fill)


def _random_source(dtype: int, shape: Shape, figures: list[float], seed: int) -> TensorSource:
    """Uniform values with the recorded mean and deviation, inside the recorded range."""
    mean, deviation, low, high = figures

    def period() -> dtypes.Array:
        values = np.random.default_rng(seed).random(min(math.prod(shape), _PERIOD))
        with np.errstate(all="ignore"):
            values = np.clip(mean + (values - 0.5) * deviation * 12**0.5, low, high)
            return np.asarray(values if dtype in dtypes.FLOATS else np.round(values)).astype(dtypes.to_numpy(dtype))

    def stream() -> Iterator[bytes]:
        block = numpy_helper.from_array(np.tile(period(), 8)).raw_data  # Eight periods end on a byte in any type.
        size = dtypes.byte_size(dtype, shape)
        for start in range(0, size, max(len(block), 1)):
            yield block[: size - start]

    return TensorSource(lambda: numpy_helper.from_array(np.resize(period(), shape)), stream=stream)


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    if len(graph.node) > MAX_NODES:
        raise ValueError(f"it has more nodes than the limit of {MAX_NODES:,}")
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH or attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _parse(content: bytes, limit: int) -> tuple[ModelProto, bytes]:
    """The model in the first gzip member, and the remaining bytes."""
    unpacker = zlib.decompressobj(wbits=_GZIP_WINDOW)
    try:
        unpacked = unpacker.decompress(content, limit + 1)
        if len(unpacked) > limit:
            raise ValueError(f"it unpacks to more than the limit of {format_bytes(limit)}")
        if not unpacker.eof:
            raise ValueError("it is truncated")
        return ModelProto.FromString(unpacked), unpacker.unused_data
    except (zlib.error, DecodeError):
        raise ValueError("it is damaged, or nested too deeply") from None


def load(content: bytes, max_bytes: int, kind: TwinKind = "weightless") -> list[Model]:
    """The twin's graphs. The file is untrusted: raises ValueError unless it is self-contained and within limits."""
    models: list[Model] = []
    while content or not models:
        if len(models) == _MAX_GRAPHS:
            raise ValueError(f"it has more graphs than the limit of {_MAX_GRAPHS}")
        proto, content = _parse(content, MAX_UNPACKED_BYTES[kind])
        models.append(_model(proto, max_bytes))
    return models


def _model(proto: ModelProto, max_bytes: int) -> Model:
    if proto.functions:
        raise ValueError("it holds functions")
    sources: list[TensorSource] = []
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
            total += dtypes.byte_size(tensor.data_type, [abs(size) or 1 for size in tensor.dims[:_MAX_RANK]])
            if total > max_bytes or len(tensor.dims) > _MAX_RANK:
                raise ValueError(f"its tensors would take more than the limit of {format_bytes(max_bytes)}")
            entries = {each.key: str(each.value) for each in tensor.external_data}
            if tensor.data_location != TensorProto.DEFAULT or set(entries) - {_STATISTICS, _SEED}:
                raise ValueError("it refers to another file")
            if entries:
                figures = [float(each) for each in entries.get(_STATISTICS, "").split(",")]
                seed = entries.get(_SEED, str(len(sources)))
                is_valid = len(figures) == 4 and all(map(math.isfinite, figures)) and seed.isdecimal()
                if not is_valid or tensor.data_type == dtypes.STRING:
                    raise ValueError("a tensor's statistics are damaged")
                del tensor.external_data[:]
                tensor.external_data.add(key=DEFERRED, value=str(len(sources)))
                sources.append(_random_source(tensor.data_type, tuple(tensor.dims), figures, int(seed)))
    try:
        return build(proto, NAME, sources)
    except NnperfError as error:
        raise ValueError(str(error).removesuffix(". Export it again.")) from None
