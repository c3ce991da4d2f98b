"""What a call is like as a subject, wherever it runs."""

from __future__ import annotations

import contextlib
import hashlib
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.results import Result, Roofline
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import DeviceMemory, Identity, Leak, LongRun, Subject, Untimeable
from ..devices.accelerator import Accelerator
from ..policy import MeasurementPolicy
from ..runners import FIRST_CALL_FACTOR, OURS, SLOWEST_COMPILATION_S, Runner, StartWorker
from . import frameworks, profiler
from .counting import CallFacts
from .runner import CallSpec, LongRunLimits


@dataclass(frozen=True)
class CallDevice(Accelerator):
    name: str
    product: str | None = None
    """Its product name, if the process that ran the call has told it."""

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2] or 0)

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith(("cuda", "tensorrt"))

    def hardware(self) -> str | None:
        return self.product or next(filter(None, (each.hardware(self.name) for each in frameworks.loaded())), None)

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        for framework in () if self.is_cpu else frameworks.loaded():  # The workers will need that memory.
            framework.release_memory()
        return super().exclusive()


@dataclass(frozen=True)
class Call(Subject):
    """The base class of a call in this process and a call in workers."""

    name: str
    settings: Settings
    files: ScratchFiles
    is_random = True
    long_run_s = 0.1

    if TYPE_CHECKING:

        @property
        def facts(self) -> CallFacts: ...

    @property
    def runtime(self) -> str:
        return self.facts.runtime

    @property
    def untimeable(self) -> Untimeable | None:
        return self.facts.untimeable

    def identify(self, case: Any) -> Identity:
        work = [(op.name, op.input_shapes, op.attributes, op.calls) for op in self.facts.counts.ops]
        device = self.facts.device.partition(":")[0]
        counted_on = f"{self.runtime} ({platform.system()} {platform.machine()}, {device})"
        return Identity(hashlib.sha256(repr(work).encode()).hexdigest(), counted_on=counted_on)

    def policy(self, counts: Result) -> MeasurementPolicy:
        """Any Python may do something now and then, such as clearing a cache."""
        return replace(super().policy(counts), runs_python=True, calls_differ=True)

    def spec(self, seed: int, profiling: bool) -> CallSpec:
        device, devices, trains = self.device.name, self.facts.devices, self.facts.trains
        if device != self.facts.device:  # It is a module, which is moved there.
            devices = dict.fromkeys(devices, (device,))
        trace_file = self.files.new_path() if profiling else None
        runtime = self.runtime if self.program.interpreter == OURS else ""
        return CallSpec(runtime, device, self.settings.thread_count, devices, seed, trace_file, trains=trains)

    @property
    def start_s(self) -> float:
        compiles = self.facts.counts.graph_breaks is not None
        return SLOWEST_COMPILATION_S if compiles else FIRST_CALL_FACTOR * self.settings.max_time

    def device_memory(self, runner: Runner) -> DeviceMemory | None:
        """What a new runner has held on its accelerator, if its framework knows that."""
        memory: DeviceMemory | None = runner.ask("device_memory")
        return memory

    def long_run(self, runner: Runner, steps: int, calls: int | None = None) -> LongRun:
        """`calls` fixes their number."""
        max_time = self.settings.max_time
        limits = LongRunLimits(calls, min(self.long_run_s, max_time / 60), max_time / 60, max_time / 8)
        long_run: LongRun = runner.ask("long_run", steps, limits, extra_s=(2 + steps) * max_time)
        return long_run

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        """The CPU's limits do not depend on the framework. torch measures an accelerator's, in the call's main type."""
        if not (counts := self.facts.counts).macs:
            return None
        if not self.device.is_cpu:
            from ..frameworks.torch import limits

            main, has_torch = max(counts.ops, key=lambda op: op.macs or 0), "torch" in self.facts.devices
            return limits.measure(self.device.name, main.dtype, start_worker, main.op_type) if has_torch else None
        from ..onnx.subject import device_limits

        return device_limits("cpu", self.settings.thread_count, start_worker)

    def leak(self, runner: Runner, steps: int, limit_s: float, *, finds_line: bool = False) -> Leak:
        """Calls it until its memory stops growing, or for `limit_s`."""
        extra_s = limit_s + (8 + 4 * steps) * self.settings.max_time
        leak: Leak = runner.ask("leak", steps, limit_s, finds_line, extra_s=extra_s)
        return leak

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        return profiler.with_op_times(counts, trace)
