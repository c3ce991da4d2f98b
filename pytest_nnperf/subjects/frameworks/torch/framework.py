"""torch as a `Framework`. This module is loaded for every call, so it imports torch only inside its methods."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from ....core.results import GRAPH_BREAK, RECOMPILE, Op, Shape
from ...base import DeviceMemory
from ...call.line_timer import Line
from ...call.recording import Activity, Recording
from ..interface import Framework, UnknownCompilerError, Wait, Watched

_COMPILED_ENTRY = ("eval_frame.py", "compile_wrapper")


def _is_compiled(recording: Recording) -> bool:
    """Whether an op ran under `torch.compile`. torch's own control flow is compiled too, and does not count."""
    for places in {event.site.places for event in recording.events}:
        for code in (place.code for place in places):
            if "_higher_order_ops" in code.co_filename:
                break
            if (os.path.basename(code.co_filename), code.co_name) == _COMPILED_ENTRY:
                return True
    return False


@cache
def _reads_the_compiler(framework: Torch) -> bool:
    """Whether the counters and the logs that we read still show a known compilation."""
    from . import breaks

    count, seconds = framework.compilations(), framework.compile_s()
    framework.module.compile(lambda x: x + 1, backend="eager")(framework.module.ones(1))
    return framework.compilations() > count and framework.compile_s() > seconds and breaks.finds_known_breaks()


class Torch(Framework):
    name, lazy_modules = "torch", ("torch._dynamo",)
    tested_releases = ("2.8", "2.10", "2.13", "2.14")

    @contextlib.contextmanager
    def watching(self, recording: Recording, call: Watched) -> Iterator[None]:
        from . import dispatch, state

        watcher = dispatch.Watcher(recording, getattr(call.function, "__self__", call.function), call.inputs)
        recording.finalizers.append(watcher.finish)
        with state.uncompiled(), watcher.watching():
            yield

    @contextlib.contextmanager
    def timing_ops(self, op_types: Collection[str], device: str, activity: Activity) -> Iterator[None]:
        from .profiling import profiled

        with profiled(op_types, device if self.can_profile(device) else "cpu", activity):
            yield

    def can_profile(self, device: str) -> bool:
        kind = device.partition(":")[0].upper()
        return kind != "CPU" and any(each.name == kind for each in self.module.autograd._supported_activities())

    def started_devices(self) -> list[str]:
        from . import devices

        return devices.started()

    def device_memory(self, device: str) -> DeviceMemory | None:
        from . import devices

        if device == "mps" or device not in devices.started():  # MPS keeps no peak.
            return None
        return DeviceMemory(devices.backend().max_memory_allocated(device), devices.resident_tensors(device))

    def allocated_bytes(self, device: str) -> int:
        from . import devices

        if device not in devices.started():
            return 0
        backend = devices.backend()
        return int(backend.current_allocated_memory() if device == "mps" else backend.memory_allocated(device))

    def release_memory(self) -> None:
        from . import devices

        if backend := devices.backend():
            gc.collect()
            backend.empty_cache()

    def compile_s(self) -> float:
        spent = self.module._dynamo.utils.calculate_time_spent() if "torch._dynamo" in sys.modules else {}
        return float(spent.get("total_wall_time", 0.0))

    def empty_caches(self, folder: str) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}

    def hardware(self, device: str) -> str | None:
        backend = getattr(self.module, device.partition(":")[0], None)
        return str(backend.get_device_name(device)) if hasattr(backend, "get_device_name") and backend else None

    def waiter(self, devices: Sequence[str]) -> Wait | None:
        accelerators = [self.module.device(each) for each in dict.fromkeys(devices) if each != "cpu"]
        return (lambda result: [*map(self.module.accelerator.synchronize, accelerators)]) if accelerators else None

    def seed(self, seed: int) -> None:
        from . import devices

        self.module.default_generator.manual_seed(seed)
        if backend := devices.backend():
            getattr(backend, "manual_seed_all", backend.manual_seed)(seed)

    def running(self, call: Watched) -> AbstractContextManager[object]:
        from . import shapes_only

        return shapes_only.running(getattr(call.function, "__self__", call.function), call.inputs)

    @contextlib.contextmanager
    def restoring_state(self, inputs: Sequence[Any], *, is_exact: bool) -> Iterator[None]:
        from . import state

        restoring = state.left_as_found if is_exact else state.left_as_before_backward
        with restoring(inputs), state.without_compile_traces():
            yield

    @contextlib.contextmanager
    def using_threads(self, count: int) -> Iterator[None]:
        torch, earlier = self.module, self.module.get_num_threads()
        if earlier != count:
            torch.set_num_threads(count)
        try:
            yield
        finally:
            if torch.get_num_threads() != earlier:
                torch.set_num_threads(earlier)

    def compilations(self) -> int:
        return int(self.module._dynamo.utils.counters["frames"]["total"]) if "torch._dynamo" in sys.modules else 0

    def graph_breaks(self, recording: Recording, call: Callable[[], object], root: Path) -> list[Op] | None:
        if not _is_compiled(recording):
            return None
        from . import breaks

        if not (self.is_tested() or _reads_the_compiler(self)):
            raise UnknownCompilerError
        rows = []
        for file, line, reason, is_recompile in breaks.find(call):
            frame = Line(file, line).frame(root)
            label, kind = ("recompile", RECOMPILE) if is_recompile else ("graph break", GRAPH_BREAK)
            rows.append(Op(f"{label}: {reason}", kind, "torch.compile", source=f"{frame.file}:{line}", stack=(frame,)))
        return rows

    def describe(self, value: Any) -> tuple[str, Shape] | None:
        if not isinstance(value, self.module.Tensor):
            return None
        from .tensors import dtype_name, shape_of

        return dtype_name(value), shape_of(value)

    def to_numpy(self, tensor: Any) -> Any:
        from .shapes_only import has_no_values

        if has_no_values(tensor):
            return None
        value = getattr(tensor, "_local_tensor", tensor).detach()
        value = value.dequantize() if value.is_quantized else value.to_padded_tensor(0) if value.is_nested else value
        value = value.to_dense().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy(force=True)
