"""A call as a `Subject`, in this process or in a side's pytest session."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.errors import NnperfError
from ...core.results import Result, Roofline, TensorInfo
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import DeviceMemory, Identity, Leak, LongRun, Restore, Restoring, Subject, Untimeable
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
from . import counting, frameworks, profiler, repeatability, runner, values
from .counting import CallFacts
from .invocation import Invocation
from .recorder import Recorder
from .repeatability import FirstCall
from .runner import CallSpec, LongRunLimits

METHOD_REVISION = 3
"""Raised when a change in torch's formulas, or in what is recorded, alters counts."""
_LONG_RUNS_S, _LONGEST_RUN_S = 2.0, 0.5
"""The tests of a small suite share the first for their long runs, and each gets the second at most."""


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


def _restore(
    facts: CallFacts, device: CallDevice, rules: dict[str, int], inputs_file: str | None, context: Restoring
) -> tuple[HostedCall, _Inputs]:
    call = HostedCall(context.name, context.settings, context.files, facts, device, context.origin, rules, inputs_file)
    return replace(call, recounted=context.recounted), _Inputs(context.counts.inputs)


class CallResources(ScratchFiles):
    """A call with its recorder and files. Closing it restores the state that the call changed."""

    def __init__(self, call: Invocation, settings: Settings, root: Path, *, is_in_a_side: bool = False) -> None:
        super().__init__()
        self.call, self.recorder = call, Recorder(settings, root)
        self.facts: CallFacts | None = None
        self.first_call: FirstCall | None = None
        call.read_inputs(root, describes=True)
        self.enter_context(call.restoring_state(is_exact=not is_in_a_side))
        self.callback(self.recorder.close)
        self.callback(call.close)


@dataclass(frozen=True)
class CallSubject(Call):
    """A call that runs in this process."""

    files: CallResources
    program = Program(runner.__name__, in_this_process=True)

    @property
    def facts(self) -> CallFacts:
        assert self.files.facts
        return self.files.facts

    def save(self, case: Invocation, folder: Path, tree: Path) -> Restore:
        """`parity` gives both sides the same arguments, unless those need the project's code or `setup` has them."""
        arguments, path = (case.args, dict(case.kwargs)), None
        if self.settings.parity and not case.setup and values.is_plain_data(arguments):
            (path := folder / f"{id(case)}.pickle").write_bytes(pickle.dumps(arguments))
        device = replace(self.device, product=None if self.device.is_cpu else self.device.hardware())
        return partial(_restore, self.facts, device, self.revisions(), str(path) if path else None)

    def with_interpreter(self, interpreter: Interpreter) -> CallSubject:
        if interpreter != OURS:
            raise NnperfError(
                f"baseline_python cannot run {self.name}: another interpreter gets a call only by running its test. "
                "Pass it to the nnperf fixture as reference=, or leave baseline_python out."
            )
        return self

    def count(self, case: Invocation, start_worker: StartWorker) -> Result:
        recorder = self.files.recorder
        with case.running(recorder.root):
            facts, first_call = counting.count(case, recorder)
        self.files.facts, self.files.first_call = facts, self.files.first_call or first_call
        counts, wanted = case.completed(facts.counts, recorder.count), self.settings.device.lower().removesuffix(":0")
        if case.is_module or facts.untimeable or wanted in ("auto", facts.device):
            return counts
        note = f"A call chooses its own device. {self.name} runs on {facts.device}, although device is {wanted!r}."
        return replace(counts, notes=(*counts.notes, note))

    def check_repeatable(self) -> None:
        """Raises NnperfError if it does its work only once, so that timing it again would measure nothing."""
        call, recorder, first = self.files.call, self.files.recorder, self.files.first_call
        assert first
        if not (call.is_module or call.is_as_written):
            repeatability.check(call, first, recorder)

    def revisions(self) -> dict[str, int]:
        graphs = self.files.recorder.graphs.subjects.values() if "onnxruntime" in self.facts.devices else ()
        revisions = {kind: revision for graph in graphs for kind, revision in graph.revisions().items()}
        return revisions | {"call": METHOD_REVISION}

    @property
    def device(self) -> CallDevice:
        call = self.files.call
        if call.is_module and not self.untimeable:
            from ..frameworks.torch import devices

            return CallDevice(devices.choose(self.settings.device, call.function))
        return CallDevice(self.facts.device)

    def open(self, case: Invocation, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        spec = self.spec(seed, profiling)
        arguments = {"call": self.files.call, "recorder": self.files.recorder, "spec": spec}
        return worker.open(Recipe(self, arguments, lambda failure, message: message, self.start_s))

    def close(self) -> None:
        self.files.close()


def invocation(source: Any, inputs: Any, setup: Any, root: Path, *, is_module: bool) -> Invocation:
    if setup is not None and not callable(setup):
        raise NnperfError(
            f"setup={setup!r} cannot be called. Pass the function itself, as in setup=optimizer.zero_grad."
        )
    if is_module:
        from ..frameworks.torch.arguments import as_module, module_arguments

        args, kwargs = module_arguments(source, inputs, root)
        return Invocation(as_module(source), args, kwargs, setup, is_module=True)
    if isinstance(inputs, Mapping):
        if not all(isinstance(key, str) for key in inputs):
            raise NnperfError("A dict of inputs is passed by keyword. To pass it as one argument, write (inputs,).")
        return Invocation(source, (), inputs, setup)
    is_several = isinstance(inputs, tuple) and type(inputs).__name__ != "PackedSequence"
    return Invocation(source, () if inputs is None else tuple(inputs) if is_several else (inputs,), {}, setup)


def load_call(call: Invocation, settings: Settings, root: Path, *, is_in_a_side: bool = False) -> CallSubject:
    """The call as a subject. Its start-up is all that its test does before it, so that is compared only on request.

    The same holds for a benchmark's memory and compile time, which may take new sessions for each of hundreds of tests.
    """
    on_request = ("startup", "peak_rss_bytes", "compile_time") if call.is_as_written else ("startup",)
    off = {metric: None for metric in on_request if not settings.names_tolerance(metric)}
    settings = replace(settings, tolerance={**settings.tolerance, **off}, outputs=())
    return CallSubject(call.name, settings, CallResources(call, settings, root, is_in_a_side=is_in_a_side))
