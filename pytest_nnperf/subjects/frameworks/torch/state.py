"""Setting torch up for a call, and putting back what the call changed."""

from __future__ import annotations

import contextlib
import copy
import gc
import itertools
import logging
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from . import devices


@contextlib.contextmanager
def left_as_found(inputs: Sequence[Any]) -> Iterator[None]:
    """Restores every module's mode, every gradient, and the random state. Nothing tells which a call will touch."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor) and each.is_leaf]
    kinds = [torch.nn.Module, torch.Tensor]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    objects = gc.get_objects()  # Nearly every object is of neither kind, and no bytecode runs for those.
    objects = list(itertools.compress(objects, map(set(kinds).__contains__, map(type, objects))))
    modules = [each for each in objects if issubclass(type(each), torch.nn.Module)]
    tensors += (
        x for x in objects if issubclass(type(x), torch.nn.Parameter) or (type(x) is torch.Tensor and _is_trained(x))
    )
    modes = [(module, module.training) for module in modules if _has_mode(module)]
    gradients = [(weakref.ref(each), each.grad) for each in tensors]
    del objects, tensors  # Holding them would keep what the call frees.
    saved = [(gradient, gradient.data, gradient.detach().clone()) for _, gradient in gradients if gradient is not None]
    try:
        started = [torch.device(each) for each in devices.started()]
        kind = started[0].type if started else "cuda"
        with torch.random.fork_rng([each.index or 0 for each in started], device_type=kind):
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training
        for gradient, memory, values in saved:
            gradient.data = _refilled(memory, values)
        for reference, gradient in gradients:
            if (tensor := reference()) is not None and tensor.grad is not gradient:
                tensor.grad = gradient


@contextlib.contextmanager
def left_as_before_backward(inputs: Sequence[Any]) -> Iterator[None]:
    """As `left_as_found`, from the first backward pass on. That spares most calls its search of the heap."""
    real = torch.autograd.backward

    def backward(*arguments: Any, **options: Any) -> Any:
        torch.autograd.backward = real
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            stack.enter_context(left_as_found(inputs))
        return real(*arguments, **options)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, torch.autograd, "backward", real)
        torch.autograd.backward = backward
        yield


def _is_trained(tensor: Any) -> bool:
    return bool(tensor.requires_grad and tensor.is_leaf)


def _refilled(memory: Any, values: Any) -> Any:
    """A gradient may be a view of a flat buffer, and must stay one. An expanded or a sparse one cannot be written."""
    with contextlib.suppress(RuntimeError):
        if memory.layout == torch.strided:
            return memory.copy_(values)
    return values


def _has_mode(module: Any) -> bool:
    """A frozen TorchScript module has none, and nor has one that is half built."""
    return isinstance(getattr(module, "training", None), bool)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Runs TorchScript and compiled code eagerly, since fused kernels would hide their ops."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules or "torch.nn.attention.flex_attention" in sys.modules:  # That one compiles.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def without_compile_traces() -> Iterator[None]:
    """Detaches pytest from torch's trace logger. It would end a failure with hundreds of its empty lines."""
    log = logging.getLogger("torch.__trace")
    handlers = log.handlers
    log.handlers = [each for each in handlers if type(each).__module__.startswith("torch")]
    try:
        yield
    finally:
        log.handlers = handlers


def on_device(module: Any, arguments: Any, device: str) -> tuple[Any, Any]:
    """The module and its arguments on a device. If the module has to move, a copy does."""
    if (devices.own_device(module) or device).removesuffix(":0") != device:
        module = copy.deepcopy(module).to(device)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) or _is_packed(value) else value

    return module, pytree.tree_map(moved, arguments, is_leaf=_is_packed)


def _is_packed(value: Any) -> bool:
    """Whether it is a packed sequence, which moves itself since its batch sizes must stay on the CPU."""
    return isinstance(value, torch.nn.utils.rnn.PackedSequence)
