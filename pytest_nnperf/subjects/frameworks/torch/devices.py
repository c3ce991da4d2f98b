"""torch's accelerators: which are started, which to choose, and what lies in their memory."""

from __future__ import annotations

import gc
import heapq
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ....core.errors import NnperfError, brief
from ....core.results import LiveTensor
from ...call.sources import Owner, owner_of
from .shapes_only import offloaded_device
from .tensors import shape_of, storages_of

_MAX_TENSORS = 200


def backend() -> Any:
    """The module of this build's accelerator, such as torch.cuda, if this process has started that."""
    accelerator = torch.accelerator.current_accelerator()
    module = getattr(torch, accelerator.type, None) if accelerator else None
    if module is torch.mps:  # It has no state of being started, and no record of a peak.
        return module if module.is_available() and module.current_allocated_memory() else None
    return module if getattr(module, "is_initialized", bool)() else None


def started() -> list[str]:
    """The devices on which the allocator holds memory. Asking starts none."""
    if (module := backend()) is torch.mps:
        return ["mps"]
    kind = module.__name__.rpartition(".")[2] if module else ""
    indexes = range(module.device_count() if module else 0)
    return [f"{kind}:{index}".removesuffix(":0") for index in indexes if module.max_memory_reserved(index)]


def own_device(module: Any) -> str | None:
    tensors = (*module.parameters(), *module.buffers())
    return offloaded_device(module) or next((str(each.device) for each in tensors), None)


def choose(wanted: str, module: Any) -> str:
    """The device for a module. With "auto", one on an accelerator stays there, and any other gets CUDA if present."""
    name = wanted.strip().lower()
    if offloaded := offloaded_device(module):  # Its hooks decide, and it cannot be moved.
        if name.removesuffix(":0") not in ("auto", offloaded := offloaded.removesuffix(":0")):
            raise NnperfError(f"The module is offloaded, and runs on {offloaded}. Leave device={wanted!r} out.")
        return offloaded
    if name == "auto":
        own = own_device(module) or "cpu"
        name = "cuda" if own == "cpu" and torch.cuda.is_available() else own
    try:
        device = torch.device(name)
        if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():  # A context would take memory.
            torch.ones(1, device=name).item()
    except Exception as error:  # Each backend has its own kind.
        raise NnperfError(
            f"torch cannot run on the device {name!r}: {brief(error, lines=1, width=160).rstrip('.')}. "
            "Name one that this build of torch has, such as device='cpu'."
        ) from None
    return name.removesuffix(":0")


def _is_of_the_project(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return isinstance(file, str) and owner_of(file) is Owner.PROJECT


def _named_tensors() -> Iterator[tuple[str, Any]]:
    """Tensors with the name of the global or the attribute that holds them, and then all others."""
    objects = gc.get_objects()
    for each in objects:
        kind = type(each)
        if issubclass(kind, torch.nn.Module) and "_parameters" in vars(each):
            held = {**each._parameters, **each._buffers, **vars(each)}
        elif _is_of_the_project(vars(each).get("__name__") if kind is type(sys) else kind.__module__):
            held = dict(getattr(each, "__dict__", {}))
        else:
            continue
        owner = held.get("__name__") if kind is type(sys) else kind.__name__
        for name, value in held.items():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            yield from ((f"{owner}.{name}", item) for item in list(items) if issubclass(type(item), torch.Tensor))
    yield from (("(other tensors)", each) for each in objects if issubclass(type(each), torch.Tensor))


def resident_tensors(device: str) -> tuple[LiveTensor, ...]:
    """The largest holders of memory on a device. Tensors of one name, such as every Linear.weight, are added up."""
    found, counted = dict[str, LiveTensor](), set[int]()
    for name, tensor in _named_tensors():
        if str(tensor.device).removesuffix(":0") != device or torch.nn.parameter.is_lazy(tensor):
            continue
        try:
            storages = [each for each in storages_of(tensor) if each._cdata not in counted]
        except RuntimeError:  # It holds no memory now, as an output of a CUDA graph that a later run has overwritten.
            continue
        counted.update(each._cdata for each in storages)
        if size := sum(each.nbytes() for each in storages):
            earlier = found.get(name) or LiveTensor(name, name, shape_of(tensor), 0)
            found[name] = earlier._replace(bytes=earlier.bytes + size)
    return tuple(heapq.nlargest(_MAX_TENSORS, found.values(), key=lambda each: each.bytes))
