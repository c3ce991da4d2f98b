"""Running a call on tensors that have shapes and no values: fake tensors, and those on the meta device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from .tensors import parts_of

_READ_VALUES = ("_local_scalar_dense", "equal", "allclose")
GUESSED = "Its tensors have no values, so each value that it read was taken as 0 or False."


def has_no_values(tensor: Any) -> bool:
    return any(isinstance(part, FakeTensor) or part.is_meta for part in parts_of(tensor))


def offloaded_device(module: Any) -> str | None:
    """Where a module runs whose weights accelerate loads for each forward. In between, they are on the meta device."""
    hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
    for hook in (each for outer in hooks for each in getattr(outer, "hooks", [outer])):
        if getattr(hook, "offload", False):
            return str(torch.device(hook.execution_device))
    return None


def fake_mode_of(tensors: Iterable[Any]) -> Any:
    """The mode that made the first fake tensor, which from now on takes real tensors too. None if there is none."""
    parts = (part for each in tensors if isinstance(each, torch.Tensor) for part in parts_of(each))
    mode = next((part.fake_mode for part in parts if isinstance(part, FakeTensor)), None)
    if mode:
        mode.allow_non_fake_inputs = True
    return mode


class _Guessing(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {}) if (result := guess(op, args)) is None else result


@contextlib.contextmanager
def running(subject: Any, inputs: Sequence[Any]) -> Iterator[None]:
    """If the inputs or the module have no values, the tensors that the call makes take no memory either."""
    has_own = isinstance(subject, torch.nn.Module) and not offloaded_device(subject)
    own = itertools.islice(subject.parameters(), 1) if has_own else ()
    tensors = [each for each in (*inputs, *own) if isinstance(each, torch.Tensor)]
    if not any(map(has_no_values, tensors)):
        yield
        return
    with fake_mode_of(tensors) or contextlib.nullcontext(), _Guessing(), fused_attention():
        yield


def only_finds_shapes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Forward-mode differentiation adds its zero tensors on the meta device, to learn the shape of the sum.

    Offloading moves a weight there to free it, which takes no work and no memory.
    """
    if op is torch.ops.aten._to_copy.default:
        return str(kwargs.get("device")) == "meta" and not args[0].is_meta
    if op is torch.ops.aten.to.dtype_layout:
        return str(kwargs.get("device")) == "meta"
    return op.namespace == "prims" and any(getattr(each, "is_meta", False) for each in args)


def guess(op: Any, args: Sequence[Any]) -> Any:
    """What stands for the result of an op that reads a value which is not there. None for any other op."""
    if op.__name__.partition(".")[0] not in _READ_VALUES or not any(map(has_no_values, args[: 1 + (len(args) > 1)])):
        return None
    if len(args) == 1 and getattr(args[0], "constant", None) is not None:
        return None  # A fake tensor remembers a small constant, such as an optimiser's step.
    dtype = args[0].dtype
    return False if len(args) > 1 or dtype == torch.bool else 0.0 if dtype.is_floating_point else 0


@contextlib.contextmanager
def fused_attention() -> Iterator[None]:
    """On the meta device, attention would take its unfused form, and its scores would swell the memory count."""
    real = torch.nn.functional.scaled_dot_product_attention

    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        if not (query.is_meta and query.dim() == 4 and query.shape[-1] == value.shape[-1]):
            return real(query, key, value, attn_mask, dropout_p, is_causal, **options)
        mask = None if attn_mask is None else attn_mask.to(query.dtype)
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))[0]

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention):
        yield
