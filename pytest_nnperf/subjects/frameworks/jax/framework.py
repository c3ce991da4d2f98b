"""JAX as a `Framework`. This module is loaded for every call, so it imports JAX only inside its methods."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from ....core import clocks
from ....core.results import RECOMPILE, Op, Shape
from ...base import DeviceMemory
from ...call.line_timer import Line, LineChooser
from ...call.recording import Recording
from ..interface import Framework, UnknownCompilerError, Wait, Watched

_COMPILING, _COMPILED = "/jax/core/compile/", "/jax/core/compile/backend_compile_duration"
_WARMUP_CALLS, _WATCHED_CALLS = 2, 3
_CHECKED_CALLS, _MIN_WAIT_S, _READY_ARRAY_S = 5, 20e-6, 2e-6
"""The last is more than it takes to wait for an array that is already finished."""


class _Compilations:
    """What JAX has compiled since this began to listen."""

    def __init__(self) -> None:
        self.seconds, self.lines = 0.0, list[Line | None]()
        sys.modules["jax"].monitoring.register_event_duration_secs_listener(self._note)

    def _note(self, event: str, duration_s: float, **details: object) -> None:
        if event.startswith(_COMPILING) and "trace" not in event:  # Traces nest, so their times would count twice.
            self.seconds += duration_s
        if event == _COMPILED:
            self.lines.append(LineChooser().in_stack(sys._getframe(1)))


_compilations = cache(_Compilations)


@cache
def _hears_compilations() -> bool:
    """Whether JAX still gives its events the names that we listen for."""
    heard = _compilations()
    count, seconds = len(heard.lines), heard.seconds
    sys.modules["jax"].jit(lambda x: x + 1)(1.0)
    return len(heard.lines) > count and heard.seconds > seconds


class Jax(Framework):
    name, times_ops = "jax", False
    tested_releases = ("0.10", "0.11", "0.12")

    def watching(self, recording: Recording, call: Watched) -> AbstractContextManager[None]:
        from . import dispatch

        return dispatch.watching(recording, call.function, call.arguments, self)

    def _arrays(self, value: Any) -> list[Any]:
        return [each for each in self.module.tree.leaves(value) if isinstance(each, self.module.Array)]

    def waiter(self, devices: Sequence[str]) -> Wait:
        """Waits for every live array, since a call may keep its results or return them inside any object.

        That takes longer the more arrays there are. So once the arrays in the result have been the last to finish for
        several calls in a row, only they are waited for.
        """
        from .weights import is_pytree

        checks_left = _CHECKED_CALLS
        returns_pytree: bool | None = None

        def block(arrays: Sequence[Any]) -> bool:
            """Returns whether it had to wait. That goes by the clock, since `is_ready` crashes on a deleted array."""
            start_s = clocks.wall_s()
            for each in arrays:
                try:
                    each.block_until_ready()
                except RuntimeError:
                    if not each.is_deleted():  # Under load, another client may donate it at any moment.
                        raise
            return clocks.wall_s() - start_s > _MIN_WAIT_S + _READY_ARRAY_S * len(arrays)

        def wait(result: Any) -> None:
            nonlocal checks_left, returns_pytree
            if returns_pytree is None and result is not None:
                returns_pytree = is_pytree(result)
            returned = self._arrays(result) if returns_pytree else []
            others = self.module.live_arrays() if checks_left > 0 or not returned else ()
            block(returned)
            checks_left = _CHECKED_CALLS if block(others) else checks_left - bool(returned)
            self.module.effects_barrier()

        return wait

    def copied(self, value: Any) -> Any:
        from .weights import is_pytree

        if not (is_pytree(value) and self._arrays(value)):
            return value
        copy = self.module.tree.map(lambda each: each.copy() if isinstance(each, self.module.Array) else each, value)
        return self.module.block_until_ready(copy)

    def was_consumed(self, value: Any) -> bool:
        return any(each.is_deleted() for each in self._arrays(value))

    def _device(self, name: str) -> Any:
        from .dispatch import device_name

        if not sys.modules["jax._src.xla_bridge"].backends_are_initialized():
            return None
        return next((device for device in self.module.local_devices() if device_name(device) == name), None)

    def hardware(self, device: str) -> str | None:
        return str(found.device_kind) if (found := self._device(device)) else None

    def _memory(self, device: str, figure: str) -> int:
        found = self._device(device) if device != "cpu" else None
        return int(((found and found.memory_stats()) or {}).get(figure, 0))

    def device_memory(self, device: str) -> DeviceMemory | None:
        return DeviceMemory(peak) if (peak := self._memory(device, "peak_bytes_in_use")) else None

    def allocated_bytes(self, device: str) -> int:
        return self._memory(device, "bytes_in_use")

    def compilations(self) -> int:
        return len(_compilations().lines)

    def compile_s(self) -> float:
        return _compilations().seconds

    def has_cache_on_disk(self) -> bool:
        return bool(self.module.config.jax_compilation_cache_dir)

    def empty_caches(self, folder: str) -> dict[str, str]:
        return {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def graph_breaks(self, recording: Recording, call: Callable[[], object], root: Path) -> list[Op] | None:
        """JAX has no graph breaks, but it compiles again for each new shape, static value or function object."""
        if not any(event.framework == self.name for event in recording.events):
            return None
        if not (self.is_tested() or _hears_compilations()):
            raise UnknownCompilerError
        for _ in range(_WARMUP_CALLS):
            call()
        before = self.compilations()
        for _ in range(_WATCHED_CALLS):
            call()
        rows = []
        for line in dict.fromkeys(_compilations().lines[before:]):
            stack = (line.frame(root),) if line else ()
            source = f"{stack[0].file}:{stack[0].line}" if stack else None
            rows.append(Op("recompile: traced again after warm-up", RECOMPILE, "jax", source=source, stack=stack))
        return rows

    def describe(self, value: Any) -> tuple[str, Shape] | None:
        return (str(value.dtype), tuple(value.shape)) if isinstance(value, self.module.Array) else None

    def to_numpy(self, tensor: Any) -> Any:
        numpy = self.module.numpy
        if tensor.is_deleted() or self.module.dtypes.issubdtype(tensor.dtype, self.module.dtypes.prng_key):
            return None
        array = sys.modules["numpy"].asarray(tensor)
        is_narrow = numpy.issubdtype(tensor.dtype, numpy.floating) and array.itemsize < 4
        return array.astype("float32") if is_narrow else array
