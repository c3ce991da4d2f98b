"""What the gate knows of a call, and a call that runs in sessions. A graph's test loads this, so it imports little."""

from __future__ import annotations

import contextlib
import hashlib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.results import Result, Roofline, TensorInfo
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import DeviceMemory, Identity, Leak, LongRun, Restoring, Subject, Untimeable
from ..devices.accelerator import Accelerator
from ..policy import MeasurementPolicy
from ..runners import (
    FIRST_CALL_FACTOR,
    OURS,
    SLOWEST_COMPILATION_S,
    Interpreter,
    Origin,
    Program,
    Recipe,
    Runner,
    RunnerHost,
    StartWorker,
)

_LONG_RUNS_S, _LONGEST_RUN_S = 2.0, 0.5
"""The tests of a small suite share the first for their long runs, and each gets the second at most."""


class CallFacts(NamedTuple):
    """What counting a call has shown."""

    counts: Result
    devices: dict[str, tuple[str, ...]]
    """For each framework that ran an op, the devices that it used."""
    runtime: str
    untimeable: Untimeable | None
    trains: bool

    @property
    def device(self) -> str:
        """The first accelerator that it used, or else "cpu"."""
        return next((name for names in self.devices.values() for name in names if name != "cpu"), "cpu")


class LongRunLimits(NamedTuple):
    calls: int | None
    """If set, it makes exactly so many calls, unless that takes over `longest_s`."""
    usual_s: float
    for_rare_calls_s: float
    longest_s: float
    """Also the time that garbage gets in which to pile up."""


@dataclass(frozen=True)
class CallSpec:
    """How to run a call."""

    runtime: str
    """Empty in another interpreter, which finds its own."""
    device: str
    threads: int
    devices: Mapping[str, Sequence[str]]
    """See `CallFacts.devices`."""
    seed: int = 0
    trace_file: str | None = None
    """Where to write the profile. None if the call is only timed."""
    inputs_file: str | None = None
    """Arguments that both sides share when their outputs are compared."""
    timed_modules: Sequence[str] = ()
    """Top-level modules of libraries whose functions are profiled as the project's are."""
    trains: bool = False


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
        from . import frameworks

        return self.product or next(filter(None, (each.hardware(self.name) for each in frameworks.loaded())), None)

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        from . import frameworks

        for framework in () if self.is_cpu else frameworks.loaded():  # The workers will need that memory.
            framework.release_memory()
        return super().exclusive()


@dataclass(frozen=True)
class Call(Subject):
    """The base class of a call in this process and a call in sessions."""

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

    def check_repeatable(self) -> None:
        """Raises NnperfError if it does its work only once. A session has checked its own call as it counted it."""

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
        from . import profiler

        return profiler.with_op_times(counts, trace)


@dataclass(frozen=True)
class HostedCall(Call):
    """A call that each session makes for itself by running its test, since code cannot be sent to a process."""

    facts: CallFacts
    device: CallDevice
    origin: Origin
    rules: dict[str, int]
    inputs_file: str | None = None
    """See `CallSpec.inputs_file`."""
    timed_modules: tuple[str, ...] = ()
    """See `CallSpec.timed_modules`."""
    recounted: Result | None = None
    """The result of counting it once more, if that was done."""

    @property
    def long_run_s(self) -> float:  # type: ignore[override]
        return min(max(_LONG_RUNS_S / max(len(self.origin.scheduler.order), 1), Call.long_run_s), _LONGEST_RUN_S)

    def revisions(self) -> dict[str, int]:
        return self.rules

    def with_interpreter(self, interpreter: Interpreter) -> HostedCall:
        return replace(self, origin=self.origin.with_spec(interpreter=interpreter))

    def policy(self, counts: Result) -> MeasurementPolicy:
        compiles = counts.graph_breaks is not None
        policy = super().policy(counts)
        memory = policy.memory._replace(wants_huge_pages=False)
        return replace(policy, compiles=compiles, memory=memory, new_process_per_round=True, is_slow_to_open=True)

    def with_empty_caches(self) -> HostedCall:
        from . import frameworks

        folder = self.files.new_path()
        variables = (pair for each in frameworks.REGISTRY.values() for pair in each.empty_caches(folder).items())
        return replace(self, origin=self.origin.with_spec(variables=(*self.origin.spec.variables, *variables)))

    def compile_s(self, case: Any, worker: RunnerHost) -> float:
        """It includes whatever the test compiles before its call."""
        return float(self.open(case, worker).ask("compile_s"))

    def count(self, case: Any, start_worker: StartWorker) -> Result:
        assert self.recounted, "only a session can count it"
        return self.recounted

    @property
    def program(self) -> Program:
        origin = replace(self.origin.with_spec(threads=self.settings.thread_count), label=self.name)
        return Program("", origin.spec.interpreter, origin=origin)

    def open(self, case: Any, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        spec = replace(self.spec(seed, profiling), inputs_file=self.inputs_file, timed_modules=self.timed_modules)
        arguments = {"spec": spec, "part": self.origin.part, "is_reference": self.origin.is_reference}
        return worker.open(Recipe(self, arguments, lambda failure, message: message, self.start_s))


class _Inputs(NamedTuple):
    """The case of a call that this process does not hold."""

    infos: tuple[TensorInfo, ...]


def restore_hosted(
    facts: CallFacts, device: CallDevice, rules: dict[str, int], inputs_file: str | None, context: Restoring
) -> tuple[HostedCall, _Inputs]:
    call = HostedCall(context.name, context.settings, context.files, facts, device, context.origin, rules, inputs_file)
    return replace(call, recounted=context.recounted), _Inputs(context.counts.inputs)
