"""What a call is like as a subject, wherever it runs."""

from __future__ import annotations

import contextlib
import hashlib
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ...core.results import Result, Roofline
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import Identity, Runner, RunnerHost, StartWorker
from ..lock import accelerator_lock
from . import profiler
from .counting import CallFacts
from .runner import CallSpec

C = TypeVar("C", bound="Call")
SLOWEST_START_S = 600.0
"""How long a test may take to reach its call and to make it once, before that is taken for a hang."""
_SLOWEST_COMPILATION_S = 3600.0


@dataclass(frozen=True)
class CallDevice:
    name: str
    caveat = ""

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    def hardware(self) -> str | None:
        if "torch" not in sys.modules:
            return None
        from ..torch import state

        with contextlib.suppress(RuntimeError):  # It is one of onnxruntime's devices.
            return state.hardware(self.name)
        return None

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.is_cpu else accelerator_lock(int(self.name.partition(":")[2] or 0))


@dataclass(frozen=True)
class Call:
    name: str
    settings: Settings
    files: ScratchFiles
    is_call = is_random = True

    @property
    def findings(self) -> CallFacts:
        raise NotImplementedError

    def with_settings(self: C, settings: Settings) -> C:
        return replace(self, settings=settings)

    as_old_side = with_settings

    @property
    def runtime(self) -> str:
        return self.findings.runtime

    def identify(self, case: Any) -> Identity:
        work = [(op.name, op.input_shapes, op.attributes, op.calls) for op in self.findings.counts.ops]
        device = self.findings.device.partition(":")[0]
        counted_on = f"{self.runtime} ({platform.system()} {platform.machine()}, {device})"
        return Identity(hashlib.sha256(repr(work).encode()).hexdigest(), counted_on=counted_on)

    def calls_differ(self, counts: Result) -> bool:
        """Any Python may do something now and then, such as clearing a cache."""
        return True

    def spec(self, device: CallDevice, seed: int, profiling: bool) -> CallSpec:
        trace_file = self.files.new_path() if profiling else None
        torch_devices = self.findings.torch_devices
        if not (torch_devices or device.is_cpu or "onnxruntime" in self.runtime):  # A module that is moved there.
            torch_devices = (device.name,)
        return CallSpec(self.runtime, device.name, self.settings.thread_count, torch_devices, seed, trace_file)

    @property
    def start_s(self) -> float:
        return _SLOWEST_COMPILATION_S if self.findings.is_compiled else SLOWEST_START_S

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        return profiler.with_op_times(counts, trace)

    def observe_ops(self, case: Any, worker: RunnerHost, ops: Sequence[int]) -> Runner:
        raise NotImplementedError("`weights_by_op` has said that its ops cannot be observed")

    def weights_by_op(self) -> None:
        return None

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        return None
