"""Saving a model so that onnxruntime can open it. No large weight is ever held whole."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from . import dtypes
from .emit import copy_values, emit, tensor_names
from .graph import Model, Stored
from .skim import GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD, encode_varint

_INLINE_LIMIT_BYTES = (1 << 31) - (1 << 26)
"""A protobuf message ends at 2 GiB, and the graph needs some of that."""
_LARGE_BYTES = 1 << 16
"""Smaller tensors stay in the graph, where shape inference can read them."""
_PAGE_BYTES = 1 << 16
"""External data starts on a page of this size, so that any system can map it."""
_LENGTH_DELIMITED = 2


def has_external_data(model: Model) -> bool:
    """Whether the model keeps weights outside its graph's file, or would have to."""
    stored = model.stored.values()
    return any(each.source.is_external for each in stored) or sum(each.nbytes for each in stored) >= _INLINE_LIMIT_BYTES


def _is_large(stored: Stored) -> bool:
    return stored.nbytes >= _LARGE_BYTES and stored.dtype != dtypes.STRING


def folder_of_weights(model: Model) -> Path | None:
    """The folder that holds every large weight that lies in a file. None if there are none."""
    places = (each.source.locate() for each in model.stored.values() if each.source.locate and _is_large(each))
    folders = {os.path.dirname(os.path.realpath(file)) for file in {place.file for place in places}}
    return Path(os.path.commonpath(folders)) if folders else None


def _refer(stored: Stored, target: TensorProto, location: str, offset: int) -> None:
    target.MergeFrom(TensorProto(dims=stored.shape, data_type=stored.dtype, data_location=TensorProto.EXTERNAL))
    for key, value in {"location": location, "offset": offset, "length": stored.nbytes}.items():
        target.external_data.add(key=key, value=str(value))


def _append_initializer(file: BinaryIO, name: str, stored: Stored) -> None:
    """Protobuf merges messages that follow each other, so this writes a model that holds the one tensor."""

    def field_start(number: int, length: int) -> bytes:
        return encode_varint(number << 3 | _LENGTH_DELIMITED) + encode_varint(length)

    head = TensorProto(name=name, dims=stored.shape, data_type=stored.dtype).SerializeToString()
    head += field_start(RAW_DATA_FIELD, stored.nbytes)
    for number in (INITIALIZER_FIELD, GRAPH_FIELD):
        head = field_start(number, len(head) + stored.nbytes) + head
    file.write(head)
    file.writelines(stored.chunks())


def _write_graph(
    model: Model, path: Path, send_out: Callable[[Stored, TensorProto], None] | None, outside: set[int], observing: bool
) -> None:
    """`send_out` describes each of the tensors that are kept `outside` the file."""

    def fill(number: int, stored: Stored, target: TensorProto) -> None:
        if send_out and number in outside:
            send_out(stored, target)
        else:
            copy_values(stored, target)

    appended = {each for each in model.graph.initializers if _is_large(model.stored[each])} - outside
    rest = replace(model.graph, initializers=[each for each in model.graph.initializers if each not in appended])
    proto = emit(replace(model, graph=rest), fill, seeded=observing, observing=observing)
    names = tensor_names(model)
    with path.open("wb") as file:
        file.write(proto.SerializeToString())
        for number in sorted(appended):
            _append_initializer(file, names[number], model.stored[number])


def write_copy(model: Model, path: Path, *, external_data: bool, observing: bool = False) -> None:
    """Saves the model with its weights, which are inline or in a file beside it."""
    if not external_data:
        _write_graph(model, path, None, set(), observing)
        return
    with path.with_suffix(".data").open("wb") as data:

        def send_out(stored: Stored, target: TensorProto) -> None:
            data.write(bytes(-data.tell() % _PAGE_BYTES))
            _refer(stored, target, path.with_suffix(".data").name, data.tell())
            data.writelines(stored.chunks())

        large = {number for number, stored in model.stored.items() if _is_large(stored)}
        _write_graph(model, path, send_out, large, observing)


def write_linked(model: Model, path: Path, folder: Path, *, observing: bool = False) -> None:
    """Saves the graph alone. It refers to its weights where they lie, by their paths from `folder`."""

    def send_out(stored: Stored, target: TensorProto) -> None:
        assert stored.source.locate
        place = stored.source.locate()
        _refer(stored, target, Path(os.path.realpath(place.file)).relative_to(folder).as_posix(), place.offset)

    placed = {number for number, stored in model.stored.items() if _is_large(stored) and stored.source.locate}
    _write_graph(model, path, send_out, placed, observing)
