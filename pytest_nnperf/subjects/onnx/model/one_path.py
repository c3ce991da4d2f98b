"""Checks that inputs of several sizes take the same path through `forward`, since an export records only one."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_PRODUCTS = ("linear", "matmul", "mm", "einsum", "conv", "attention", "lstm", "gru", "rnn")
Steps = Counter[tuple[str, str]]


def _caller() -> FrameType:
    """The innermost frame outside torch."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    return frame


def steps(module: Any, args: Any, kwargs: Any) -> Steps | None:
    """How often each line calls each torch function in an eager run. None if the run fails or is unlike an export.

    Libraries skip ops at some sizes in eager mode only, so in their code only matmuls and similar ops are counted.
    """
    found, functions = Steps(), set[str]()

    def intercept(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, name = _caller(), getattr(function, "__name__", "")
        file, result = frame.f_code.co_filename, function(*args, **(kwargs or {}))
        functions.update(frame.f_code.co_names)
        is_user_code = "-packages" not in file and file != __file__
        if any(each in name for each in _PRODUCTS) or (is_user_code and isinstance(result, torch.Tensor)):
            found[name, "" if file == __file__ else f"{Path(file).name}:{frame.f_lineno}"] += 1
        return result

    try:
        with torch.no_grad(), type("Watch", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})():
            module(*args, **kwargs)
    except Exception:  # The export, or the count at this size, will report the error more clearly.
        return None
    return found if functions.isdisjoint(("cond", "while_loop", "is_exporting", "is_in_onnx_export")) else None


def difference(traced: Steps | None, other: Steps | None) -> str | None:
    """The line, or else the function, at which two runs first differ."""
    if traced is None or other is None or traced == other:
        return None
    name, place = next(step for step in (*other, *traced) if traced[step] != other[step])
    return place or name
