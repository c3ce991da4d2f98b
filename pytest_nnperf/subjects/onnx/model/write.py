"""Saving a model so that onnxruntime can open it. Large weights are streamed, and never held in memory at once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from . import dtypes
from .emit import copy_values, emit, tensor_names
from .graph import FileRegion, Model, StoredTensor
from .skim import GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD, encode_varint

_INLINE_LIMIT_BYTES = (1 << 31) - (1 << 26)
"""The most weight bytes to store inline: a protobuf message is limited to 2 GiB, of which the graph needs some."""
_LARGE_BYTES = 1 << 16
"""The size from which a tensor is large. Smaller ones stay in the graph, where shape inference can read them."""
_PAGE_BYTES = 1 << 16
"""The alignment of external data, chosen so that any system can memory-map it."""
_LENGTH_DELIMITED = 2


def has_external_data(model: Model) -> bool:
    """Whether the model keeps weights outside its graph's file, or would have to."""
    stored = model.stored.values()
    return any(each.source.is_external for each in stored) or sum(each.nbytes for each in stored) >= _INLINE_LIMIT_BYTES


def _is_large(stored: StoredTensor) -> bool:
    return stored.nbytes >= _LARGE_BYTES and stored.dtype != dtypes.STRING


def weight_regions(model: Model) -> dict[int, FileRegion]:
    """The file region of each large weight that has one. Raises MissingWeightsError if external data is absent."""
    found = {number: stored.source.locate() for number, stored in model.stored.items() if stored.source.locate}
    return {number: place for number, place in found.items() if _is_large(model.stored[number])}


def _append_initializer(file: BinaryIO, name: str, stored: StoredTensor) -> int:
    """Appends an initializer to a model file, and returns the offset of its values.

    Protobuf merges consecutive messages, so this writes a second model that holds only this tensor.
    """

    def field_start(number: int, length: int) -> bytes:
        return encode_varint(number << 3 | _LENGTH_DELIMITED) + encode_varint(length)

    head = TensorProto(name=name, dims=stored.shape, data_type=stored.dtype).SerializeToString()
    head += field_start(RAW_DATA_FIELD, stored.nbytes)
    for number in (INITIALIZER_FIELD, GRAPH_FIELD):
        head = field_start(number, len(head) + stored.nbytes) + head
    file.write(head)
    offset = file.tell()
    file.writelines(stored.chunks())
    return offset


def write_linked(
    model: Model, path: Path, places: Mapping[int, FileRegion], folder: Path, *, observing: bool = False
) -> dict[int, FileRegion]:
    """Saves the model, which refers to the weights in `places` by their paths from `folder`, and holds the others.

    Returns the file regions of the large weights that it wrote.
    """

    def fill(number: int, stored: StoredTensor, target: TensorProto) -> None:
        if number in places:
            file, offset = places[number]
            location = Path(os.path.realpath(file)).relative_to(os.path.realpath(folder)).as_posix()
            target.MergeFrom(TensorProto(dims=stored.shape, data_type=stored.dtype, data_location=TensorProto.EXTERNAL))
            for key, value in {"location": location, "offset": offset, "length": stored.nbytes}.items():
                target.external_data.add(key=key, value=str(value))
        else:
            copy_values(stored, target)

    appended = {each for each in model.graph.initializers if _is_large(model.stored[each])} - set(places)
    rest = replace(model.graph, initializers=[each for each in model.graph.initializers if each not in appended])
    proto = emit(replace(model, graph=rest), fill, seeded=observing, observing=observing)
    names = tensor_names(model)
    with path.open("wb") as file:
        file.write(proto.SerializeToString())
        return {
            each: FileRegion(path, _append_initializer(file, names[each], model.stored[each]))
            for each in sorted(appended)
        }


def write_copy(model: Model, path: Path, *, external_data: bool, observing: bool = False) -> dict[int, FileRegion]:
    """Saves the model with its weights, inline or in a file beside it. Returns the regions of the large ones."""
    places, data_path = {}, path.with_suffix(".data")
    if external_data:
        with data_path.open("wb") as data:
            for number, stored in model.stored.items():
                if _is_large(stored):
                    data.write(bytes(-data.tell() % _PAGE_BYTES))
                    places[number] = FileRegion(data_path, data.tell())
                    data.writelines(stored.chunks())
    return places | write_linked(model, path, places, path.parent, observing=observing)
