"""The twin: a model's graph without its weights. Filled with random weights, it runs as fast as the model did."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Iterator, Set
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, numpy_helper

from ..core.errors import NnperfError
from ..core.results import Shape
from ..core.settings import TwinKind
from ..core.units import format_bytes
from ..subjects.base import Subject
from ..subjects.generation.subject import Phase
from ..subjects.onnx.model import dtypes, roles
from ..subjects.onnx.model.build import MAX_NODES, build
from ..subjects.onnx.model.digests import tensors_digest
from ..subjects.onnx.model.emit import copy_values, emit
from ..subjects.onnx.model.graph import Model, Node, StoredTensor, TensorSource
from ..subjects.onnx.model.skim import DEFERRED
from ..subjects.onnx.model.weights import Weight, attribute_weights, find_weights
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


class NoTwinError(NnperfError):
    """This model cannot have a twin."""


def _is_needed(model: Model, tensor: int, weight: Weight | None, shaping: Set[int], data: Set[int]) -> bool:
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
                onward = [output for output in node.outputs if output and output not in seen and output not in data]
                seen.update(onward)
                pending += onward
    return False


def _shuffled_if_mask(model: Model, tensor: int, data: Set[int]) -> StoredTensor:
    """The tensor to keep. An irregular selection mask is shuffled, since only its count of ones decides a shape."""
    stored = model.stored[tensor]
    is_short = stored.size <= (1 if stored.dtype in dtypes.FLOATS else _MAX_AXES)
    if is_short or not _decides_a_selection(model, tensor, data) or _is_regular(stored):
        return stored
    mask = np.random.default_rng(0).permutation(np.sort(stored.array().ravel() != 0)).reshape(stored.shape)
    proto = numpy_helper.from_array(mask.astype(dtypes.to_numpy(stored.dtype)))
    return replace(stored, source=TensorSource(lambda: proto))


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

    def is_data(attribute: AttributeProto) -> bool:
        if node.op_type in roles.WITH_VOCABULARIES:
            return bool(attribute.strings or attribute.floats or len(attribute.ints) > 1 or attribute.HasField("t"))
        lengths = len(attribute.floats), len(attribute.ints), len(attribute.strings), len(attribute.s) // _FEW_VALUES
        return bool(attribute.tensors) or max(*lengths, math.prod(attribute.t.dims)) > _FEW_VALUES

    may_hold_data = bool(node.domain) or node.op_type in (*roles.WITH_VOCABULARIES, "RegexFullMatch")
    return may_hold_data and any(map(is_data, node.attributes.values()))


def _bias_scales(model: Model) -> Iterator[tuple[int, tuple[StoredTensor, float]]]:
    """Each bias scale that equals its weight's scale x its input's scale, with those two scales.

    The runtime fuses a quantised layer only if that holds, so such a scale is not randomised independently.
    """

    def scale_of(tensor: int) -> int | None:
        node = model.producers.get(tensor)
        scale = node.inputs[1] if node and node.op_type == "DequantizeLinear" else None
        return scale if scale in model.stored else None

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
        if _is_needed(model, number, weights.get(number), shaping, data):
            copy_values(_shuffled_if_mask(model, number, data), target)
            return
        target.dims.extend(stored.shape)
        target.data_type = stored.dtype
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
