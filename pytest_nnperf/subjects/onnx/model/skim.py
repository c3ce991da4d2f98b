"""Reading an ONNX model without its weights.

Large tensors become placeholders that hold an index into a list of sources. In a file they are seeked over, so
time and memory do not depend on the size of the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto

from ....core.errors import NnperfError
from . import dtypes
from .graph import FileRegion, TensorSource

DEFERRED = "nnperf.deferred"
MAX_NESTING = 64
GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9

_SMALL_BYTES = 4096
# Field numbers from onnx.proto: the paths from a model down to its tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": dict.fromkeys((4, 5, 6, 7, 9, 10, 11), "data"),
}
_FIXED_WIDTHS = {1: 8, 5: 4}


class TruncatedError(DecodeError):
    """A field runs past the end of the message that holds it."""


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while at < len(data):
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    raise TruncatedError


def encode_varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(out) + bytes([value])


def _placeholder(sources: list[TensorSource], source: TensorSource) -> TensorProto:
    sources.append(source)
    return TensorProto(external_data=[StringStringEntryProto(key=DEFERRED, value=str(len(sources) - 1))])


def skim_file(reopen: Callable[[], BinaryIO], path: Path | None = None) -> tuple[ModelProto, list[TensorSource]]:
    """The model with placeholders for large tensors, and their sources. Raises DecodeError if it is not protobuf."""
    sources: list[TensorSource] = []

    def load(start: int, end: int) -> TensorProto:
        try:
            with reopen() as source:
                source.seek(start)
                return TensorProto.FromString(source.read(end - start))
        except (OSError, DecodeError) as error:
            raise NnperfError(f"A weight cannot be read ({error}). The file is damaged: export it again.") from None

    def read(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def skim(start: int, end: int, kind: str, depth: int) -> bytes:
        if depth > 3 * MAX_NESTING:
            raise DecodeError("nested too deeply")
        children = _CHILDREN[kind]
        parts = []
        raw_data: range | None = None
        at = copied = start
        while at < end:
            head = read(at, at + 20)
            key, used = _varint(head, 0)
            if key & 7 in _FIXED_WIDTHS:
                at += used + _FIXED_WIDTHS[key & 7]
                continue
            if key & 7 not in (0, 2) or key < 8:
                raise DecodeError("not a protobuf message")
            length, used = _varint(head, used)
            if key & 7 == 0:
                at += used
                continue
            field, body, at = at, at + used, at + used + length
            child = children.get(key >> 3)
            if at <= end and child and (length > _SMALL_BYTES or child == "data"):
                parts.append(read(copied, field))
                copied = at
                if kind == "tensor" and key >> 3 == RAW_DATA_FIELD:
                    raw_data = range(body, at)
                if child != "data":
                    inner = skim(body, at, child, depth + 1)
                    parts += (encode_varint(key), encode_varint(len(inner)), inner)
        if at > end:
            raise TruncatedError
        parts.append(read(copied, end))
        if kind == "tensor":
            header = TensorProto.FromString(b"".join(parts))
            locate = None
            if path and raw_data and len(raw_data) == dtypes.byte_size(header.data_type, header.dims):
                locate = partial(FileRegion, path, raw_data.start)
            parts.append(_placeholder(sources, TensorSource(partial(load, start, end), locate)).SerializeToString())
        return b"".join(parts)

    with reopen() as file:
        return ModelProto.FromString(skim(0, file.seek(0, 2), "model", 0)), sources


def skim_proto(model: ModelProto) -> tuple[ModelProto, list[TensorSource]]:
    """Does what `skim_file` does for a model in memory, which may be too large to serialise."""
    sources: list[TensorSource] = []

    def holds_tensors(item: Any) -> bool:
        if isinstance(item, NodeProto):
            return any(map(holds_tensors, item.attribute))
        if isinstance(item, AttributeProto):
            return item.HasField("t") or item.HasField("g")
        if isinstance(item, TensorProto):
            return not item.external_data and dtypes.byte_size(item.data_type, item.dims) > _SMALL_BYTES
        return isinstance(item, GraphProto)

    def copy(source: Any, target: Any) -> None:
        if isinstance(source, TensorProto):
            target.CopyFrom(_placeholder(sources, TensorSource(lambda: source)))
            target.MergeFrom(TensorProto(name=source.name, dims=source.dims, data_type=source.data_type))
            return
        for descriptor, value in source.ListFields():
            name = descriptor.name
            if descriptor.message_type is None:
                target.MergeFrom(type(source)(**{name: value}))
                continue
            repeated = not hasattr(value, "ListFields")
            for item in value if repeated else [value]:
                slot = getattr(target, name).add() if repeated else getattr(target, name)
                slot.SetInParent()
                copy(item, slot) if holds_tensors(item) else slot.CopyFrom(item)

    skeleton = ModelProto()
    copy(model, skeleton)
    return skeleton, sources
