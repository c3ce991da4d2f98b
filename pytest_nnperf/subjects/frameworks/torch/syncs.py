"""Which ops make the host wait for an accelerator: for a tensor's values, or for a size that depends on them."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .costs import TorchCall
from .tensors import tensors_in

_UNTAGGED = ("_linalg_check_errors", "_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned")
_BY_MASK = ("index", "index_put", "index_put_", "_index_put_impl_")
_TO_HOST = ("cpu", "tolist", "numpy", "to")
"""Methods that run no op on a CPU."""
_NAMES_THE_CPU = re.compile(r"""\.to\([^)]*["']cpu["']""")


def _has_mask(call: TorchCall) -> bool:
    masks = [each for each in tensors_in([call["indices"]]) if each.dtype in (torch.bool, torch.uint8)]
    is_fill = call.name != "index" and len(call.inputs) == 3 and call["values"].numel() == 1 and not call["accumulate"]
    return bool(masks) and not is_fill  # That becomes a masked_fill.


def _crosses(source: Any, target: Any) -> bool:
    """Whether one is on the host and the other on an accelerator. A blocking copy in either direction waits."""
    kinds = {source.device.type, target.device.type}
    return len(kinds) == 2 and "cpu" in kinds and "meta" not in kinds


def is_sync(call: TorchCall) -> bool:
    """torch tags the ops whose result, or whose result's shape, depends on values. Some need not always wait."""
    if call.name in _BY_MASK:
        indices = tensors_in([call["indices"]])  # Those on the host are copied to the device first.
        return _has_mask(call) or any(each.dim() and _crosses(each, call.inputs[0]) for each in indices)
    if call.name in ("_to_copy", "copy_"):
        return _crosses(call.inputs[-1], call.outputs[0]) and not call["non_blocking"]
    if call.name == "repeat_interleave":
        return call["output_size"] is None
    tags = getattr(call.op, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags or call.name in _UNTAGGED


def _moves_to_the_host(name: str, options: dict[str, Any]) -> bool:
    """On a CPU, `x.to(device)` cannot be told from a move to the host, unless the line itself names the CPU."""
    if name != "to":
        return True
    caller = sys._getframe(2)
    text = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    return bool(_NAMES_THE_CPU.search(text)) and not options.get("non_blocking")


@contextlib.contextmanager
def watching_moves(note: Callable[[str, Any, bool], None]) -> Iterator[None]:
    """Reports each such method of a CPU tensor: its name, the tensor, and whether it goes to the host or from it."""
    inside = threading.local()

    def watched(name: str) -> Callable[..., Any]:
        real = getattr(torch.Tensor, name)

        @functools.wraps(real)
        def method(tensor: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(inside, "is_running", False) or torch.compiler.is_compiling():
                return real(tensor, *arguments, **options)
            inside.is_running = True
            try:
                is_move = _moves_to_the_host(name, options)
                names_a_device = any(isinstance(x, str | torch.device) for x in (*arguments, *options.values()))
                result = real(tensor, *arguments, **options)
                if tensor.is_cpu and (is_move or names_a_device):
                    note(name, result if isinstance(result, torch.Tensor) else tensor, is_move)
                return result
            finally:
                inside.is_running = False

        return method

    methods: dict[str, Any] = {name: watched(name) for name in _TO_HOST}
    with mock.patch.multiple(torch.Tensor, **methods):
        yield


@contextlib.contextmanager
def watching_waits(note: Callable[[], None]) -> Iterator[None]:
    """Reports each `synchronize()` of a device, a stream or an event."""

    def watched(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def synchronize(*arguments: Any, **options: Any) -> Any:
            if is_watching:  # A module that the call imports may keep this function.
                note()
            return real(*arguments, **options)

        return synchronize

    backends, is_watching = (torch.accelerator, torch.cuda, torch.xpu, torch.mps), True
    classes = [getattr(each, name) for each in backends for name in ("Stream", "Event") if hasattr(each, name)]
    try:
        with contextlib.ExitStack() as stack:
            for owner in (*backends, *classes):
                stack.enter_context(mock.patch.object(owner, "synchronize", watched(owner.synchronize)))
            yield
    finally:
        is_watching = False
