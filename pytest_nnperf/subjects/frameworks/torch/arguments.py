"""Turning what a test passes into a torch module and its arguments."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ....core.errors import NnperfError, brief
from ...paths import read_npz


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def module_arguments(source: Any, inputs: Any, root: Path) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(inputs, root)
    if inputs is None:
        if getattr(source, "example_inputs", None) is None:
            raise NnperfError("A torch module needs example inputs: nnperf(module, torch.randn(1, 3, 224, 224)).")
        return source.example_inputs[0], dict(source.example_inputs[1])
    if isinstance(inputs, Mapping):
        return (), pytree.tree_map(_as_tensor, dict(inputs))
    is_several = isinstance(inputs, tuple | list) and not isinstance(inputs, torch.nn.utils.rnn.PackedSequence)
    args = tuple(inputs) if is_several else (inputs,)
    if args and all(isinstance(each, int) for each in args):
        raise NnperfError(f"A torch module takes example tensors, not a shape. Pass torch.randn{args}.")
    args = pytree.tree_map(_as_tensor, args)
    is_python = isinstance(source, torch.nn.Module) and not isinstance(source, torch.jit.ScriptModule)
    keywords = inspect.signature(source.forward).parameters if is_python else ()
    if len(args) > 1 and isinstance(args[-1], dict) and all(key in keywords for key in args[-1]):
        return args[:-1], args[-1]  # As torch.onnx.export takes them.
    return args, {}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Runs without gradients, on a forked RNG, and with no output or warnings, which `-W error` would raise."""
    disabled, tracing = logging.root.manager.disable, logging.getLogger("torch.__trace")
    logging.disable(logging.CRITICAL)
    handlers, tracing.handlers = tracing.handlers, []  # This logger ignores `disable`, and pytest listens to it.
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        tracing.handlers = handlers


def load_program(path: Path) -> Any:
    try:
        with quietly():
            return torch.export.load(path)
    except Exception as error:
        raise NnperfError(
            f"{path.name} is not an exported program ({brief(error)}). Save it with torch.export.save."
        ) from None


def as_module(source: Any) -> Any:
    return source.module() if isinstance(source, torch.export.ExportedProgram) else source
