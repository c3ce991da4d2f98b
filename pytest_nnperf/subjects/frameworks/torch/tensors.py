"""Reading any kind of tensor: dense, nested, sparse, packed, or a subclass that wraps others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ....core.results import Shape


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape_of(tensor: Any) -> Shape:
    """A tensor's shape. For a nested tensor, it is the shape that would hold its largest member."""
    if tensor.is_nested:
        members = [member.shape for member in tensor.unbind()]
        return len(members), *map(max, zip(*members, strict=True))
    return tuple(map(int, tensor.shape))


def parts_of(tensor: Any) -> Iterator[Any]:
    """The plain tensors that hold its values."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from parts_of(part)
    elif tensor.layout == torch.sparse_coo:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    else:
        yield tensor


def on_this_rank(tensor: Any) -> Any:
    """The tensor that holds the values here: a DTensor's shard, or what `torch.func` has wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor, "_local_tensor", tensor)


def bytes_of(tensor: Any) -> int:
    return sum(part.numel() * part.element_size() for part in parts_of(tensor))


def storages_of(tensor: Any) -> list[Any]:
    """The storages behind a tensor. One in oneDNN's own layout has none."""
    return [part.untyped_storage() for part in parts_of(tensor) if not part.is_mkldnn]


class Packed:
    """The weights inside the opaque objects that quantised kernels take. Each is unpacked once."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Any, list[Any]]] = {}

    def unpack(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self.unpack(item)
        elif isinstance(value, torch.ScriptObject):
            if hash(value) not in self._held:  # The hash is its address, which holding it keeps from being reused.
                self._held[hash(value)] = value, list(self.unpack(_contents(value)))
            yield from self._held[hash(value)][1]


def _contents(packed: Any) -> Any:
    methods = packed._method_names()
    if "unpack" in methods:
        return packed.unpack()
    if packed._type().name() != "CellParamsBase":
        return None
    (_, tensors, _, _, products), _ = packed.__getstate__()
    return products or tensors  # The products hold the biases too.
