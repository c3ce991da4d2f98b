"""The interface to a library whose ops a call may run, such as torch or onnxruntime."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from ...core.results import Op, Shape
from ..base import DeviceMemory
from ..call.recording import Activity, Event, OpSpan, Recording

Wait = Callable[[Any], object]
"""Blocks until a framework's queued work is done. It is given the call's result, or None before the call."""


class UnknownCompilerError(Exception):
    """An untested release of a framework does not report its compilations in the way that we read."""


class Watched(NamedTuple):
    """What is known of a call that is about to be recorded."""

    function: Any = None
    inputs: Sequence[Any] = ()
    """The leaves of its arguments."""
    arguments: Mapping[str, Any] = {}
    """The arguments themselves, by their parameters' names."""


class Framework:
    """Each method has a default that suits a library which is synchronous and keeps no state.

    Methods are called only after the user's code has imported the library.
    """

    name: str
    """The library's top-level module."""
    lazy_modules: tuple[str, ...] = ()
    """Other modules that change how it is watched. If a call imports one, the call is recorded again."""

    times_ops = True
    """Whether `timing_ops` gives the time of its ops."""
    tested_releases: tuple[str, ...] = ()
    """On any other release, what we read from its private API is first checked on a known case."""

    @property
    def module(self) -> Any:
        return sys.modules[self.name]

    def is_loaded(self) -> bool:
        return self.name in sys.modules

    def version(self) -> str:
        return str(self.module.__version__).partition("+")[0]

    def is_tested(self) -> bool:
        return ".".join(self.version().split(".")[:2]) in self.tested_releases

    def watching(self, recording: Recording, call: Watched) -> AbstractContextManager[object]:
        """Adds each op that runs inside the block to the recording."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def timing_ops(self, op_types: Collection[str], device: str, activity: Activity) -> Iterator[None]:
        """Adds the time of each op of those types in the block to `activity`, and slows them as little as it can."""
        with self.watching(recording := Recording("input"), Watched()):
            yield
        activity.ops += (OpSpan(event.op.op_type, *event.period_ns) for event in recording.events)

    def can_profile(self, device: str) -> bool:
        """Whether `timing_ops` sees every kernel on that device, whoever launched it."""
        return False

    def started_devices(self) -> Sequence[str]:
        """The accelerators that it has begun to use. A call may launch work on them without any op."""
        return ()

    def device_memory(self, device: str) -> DeviceMemory | None:
        """The most memory that it has held on an accelerator, if it knows that."""
        return None

    def allocated_bytes(self, device: str) -> int:
        """The memory that its tensors take on an accelerator now."""
        return 0

    def release_memory(self) -> None:
        """Returns to the devices what its allocator has cached."""

    def compile_s(self) -> float:
        """How long it has spent compiling so far."""
        return 0.0

    def has_cache_on_disk(self) -> bool:
        """Whether what it compiles may come from an earlier process."""
        return True

    def empty_caches(self, folder: str) -> Mapping[str, str]:
        """The variables that make a new process keep its compiler's caches in that folder."""
        return {}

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
        """Seeds its global random generators, and those of the devices that it has started."""

    def running(self, call: Watched) -> AbstractContextManager[object]:
        """The state that such a call needs in order to run."""
        return contextlib.nullcontext()

    def copied(self, value: Any) -> Any:
        """A copy of an argument that a call could consume, as JAX does a donated one. Any other stays as it is."""
        return value

    def was_consumed(self, value: Any) -> bool:
        return False

    def restoring_state(self, inputs: Sequence[Any], *, is_exact: bool) -> AbstractContextManager[object]:
        """Afterwards, puts back the state that calls have changed. Unless `is_exact`, only training must be undone."""
        return contextlib.nullcontext()

    def using_threads(self, count: int) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def compilations(self) -> int:
        """How many times it has compiled so far. Warm-up goes on while this grows."""
        return 0

    def graph_breaks(self, recording: Recording, call: Callable[[], object], root: Path) -> Sequence[Op] | None:
        """A row for each graph break and recompilation. None if the recorded call is not compiled.

        Raises UnknownCompilerError if this, `compilations` or `compile_s` would be wrong.
        """
        return None

    def describe(self, value: Any) -> tuple[str, Shape] | None:
        """The element type and the shape, if the value is one of its tensors."""
        return None

    def to_numpy(self, tensor: Any) -> Any:
        """The values of one of its tensors, or None if it holds none."""
        return tensor
