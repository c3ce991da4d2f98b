"""The interface to a library whose ops a call may run, such as torch or onnxruntime."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ...core.results import Op, Shape
from .recording import Event, Recording

Wait = Callable[[Any], object]
"""Blocks until a framework's queued work is done. It is given the call's result, or None before the call."""


class Framework:
    """Each method but `watching` has a default that suits a library which is synchronous and keeps no state.

    Methods are called only after the user's code has imported the library.
    """

    name: str
    """The library's top-level module."""
    lazy_modules: tuple[str, ...] = ()
    """Other modules that change how it is watched. If a call imports one, the call is recorded again."""

    def version(self) -> str:
        return str(sys.modules[self.name].__version__).partition("+")[0]

    def watching(self, recording: Recording, function: Any, inputs: Sequence[Any]) -> AbstractContextManager[object]:
        """Adds each op that runs inside the block to the recording."""
        raise NotImplementedError

    def device_of(self, event: Event) -> str:
        """The name of the device that one of its ops ran on."""
        return event.op.device or "cpu"

    def hardware(self, device: str) -> str | None:
        """The product name of an accelerator, if the library knows it."""
        return None

    def waiter(self, devices: Sequence[str]) -> Wait | None:
        """How to wait for its work on these devices. None if that work is done when an op returns."""
        return None

    def seed(self, seed: int) -> None:
        """Seeds its global random generators."""

    def restoring_state(self, inputs: Sequence[Any]) -> AbstractContextManager[object]:
        """Afterwards, puts back the state that calls inside the block have changed."""
        return contextlib.nullcontext()

    def using_threads(self, count: int) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def compilations(self) -> int:
        """How many times it has compiled so far. Warm-up goes on while this grows."""
        return 0

    def graph_breaks(self, recording: Recording, call: Callable[[], object], root: Path) -> Sequence[Op] | None:
        """A row for each graph break and recompilation. None if the recorded call is not compiled."""
        return None

    def describe(self, value: Any) -> tuple[str, Shape] | None:
        """The element type and the shape, if the value is one of its tensors."""
        return None

    def to_numpy(self, tensor: Any) -> Any:
        """The values of one of its tensors, or None if it holds none."""
        return tensor
