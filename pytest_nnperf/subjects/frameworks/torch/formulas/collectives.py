"""Collectives. They do no counted arithmetic, and cost the bytes that this rank gives to them."""

from __future__ import annotations

from typing import Any

import torch

from ..costs import TorchCall
from ..tensors import bytes_of, tensors_in

DOMAINS = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
WITHOUT_A_ROW = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
_GIVEN = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors", "tensor", "self")


def given_bytes(call: TorchCall) -> int:
    if call.domain not in DOMAINS or "recv" in call.name or "barrier" in call.name:
        return 0
    return sum(map(bytes_of, tensors_in([next((call[name] for name in _GIVEN if call[name] is not None), ())])))


def completed(op: Any, result: Any) -> Any:
    """An op's result. The fake process group leaves an all-reduce's future empty, and DDP needs the tensors there."""
    if not (op.namespace == "c10d" and op.__name__.startswith("allreduce_.")):
        return result
    if not (torch.distributed.is_initialized() and str(torch.distributed.get_backend()) == "fake"):
        return result
    (future := torch.futures.Future()).set_result(result[0])
    return result[0], torch._C._distributed_c10d._create_work_from_future(future).boxed()
