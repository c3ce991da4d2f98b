"""A call as a `Subject`."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import Result, Roofline
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import Restore
from ..runners import OURS, Interpreter, Program, Recipe, Runner, RunnerHost, StartWorker
from . import counting, repeatability, runner, values
from .common import Call, CallDevice
from .counting import CallFacts
from .hosted import HostedCall, Origin, restore
from .invocation import Invocation
from .repeatability import FirstCall
from .watching import Recorder

METHOD_REVISION = 3
"""Raised when a change in torch's formulas, or in what is recorded, alters counts."""


class CallResources(ScratchFiles):
    """A call with its recorder and files. Closing it restores the state that the call changed."""

    def __init__(self, call: Invocation, settings: Settings, root: Path) -> None:
        super().__init__()
        self.call, self.recorder = call, Recorder(settings, root)
        self.facts: CallFacts | None = None
        self.first_call: FirstCall | None = None
        call.read_inputs(root)
        self.enter_context(call.restoring_state(settings.thread_count))
        self.callback(self.recorder.close)
        self.callback(call.close)

    @cached_property
    def inputs_file(self) -> str | None:
        """A pickle of the arguments. None if they need the project's code, or if `setup` may rely on their identity."""
        arguments, path = (self.call.args, dict(self.call.kwargs)), self.new_path()
        if self.call.setup or not values.is_plain_data(arguments):
            return None
        Path(path).write_bytes(pickle.dumps(arguments))
        return path


@dataclass(frozen=True)
class CallSubject(Call):
    """A call that runs in this process."""

    files: CallResources
    origin: Origin | None = None
    """The test that it came from, if any."""
    program = Program(runner.__name__, in_this_process=True)

    @property
    def facts(self) -> CallFacts:
        assert self.files.facts
        return self.files.facts

    def in_test(self, origin: Callable[[], Origin]) -> CallSubject:
        return replace(self, origin=origin())

    def save(self, case: Invocation, folder: Path, tree: Path) -> Restore:
        return partial(restore, self.facts, self.device)

    def in_subprocess(self) -> CallSubject | HostedCall:
        if self.origin is None:
            return self
        inputs_file = self.files.inputs_file if self.settings.parity else None
        return HostedCall(self.name, self.settings, self.files, self.facts, self.device, self.origin, inputs_file)

    def with_interpreter(self, interpreter: Interpreter) -> CallSubject | HostedCall:
        if interpreter == OURS:
            return self
        if self.origin is None:
            raise NnperfError(
                f"baseline_python cannot run {self.name}: another interpreter gets a call only by running its test. "
                "Pass it to the nnperf fixture as reference=, or leave baseline_python out."
            )
        return self.in_subprocess().with_interpreter(interpreter)

    def by_itself(self) -> CallSubject | HostedCall:
        """A module that must be copied to an accelerator runs in a worker, so that this process holds none of that."""
        return self if self.device.name == self.facts.device else self.in_subprocess()

    def count(self, case: Invocation, start_worker: StartWorker) -> Result:
        recorder = self.files.recorder
        with case.running(self.settings.thread_count, recorder.root):
            found, first_call = counting.count(case, recorder)
        self.files.facts, self.files.first_call = found, self.files.first_call or first_call

        def count_another(call: Invocation) -> Result:
            with call.running(self.settings.thread_count, recorder.root):
                return recorder.rows(recorder.record(call)).result(case.name)

        counts, wanted = case.completed(found.counts, count_another), self.settings.device.lower().removesuffix(":0")
        if case.is_module or found.untimeable or wanted in ("auto", found.device):
            return counts
        note = f"A call chooses its own device. {self.name} runs on {found.device}, although device is {wanted!r}."
        return replace(counts, notes=(*counts.notes, note))

    def check_repeatable(self) -> None:
        call, recorder, first = self.files.call, self.files.recorder, self.files.first_call
        assert first
        if not call.is_module:
            with call.running(self.settings.thread_count, recorder.root):
                repeatability.check(call, first, lambda: recorder.rows(recorder.record(call)).result(call.name))

    def revisions(self) -> dict[str, int]:
        graphs = self.files.recorder.graphs.subjects.values() if "onnxruntime" in self.facts.devices else ()
        found = {kind: revision for graph in graphs for kind, revision in graph.revisions().items()}
        return found | {"call": METHOD_REVISION}

    @property
    def device(self) -> CallDevice:
        call = self.files.call
        if call.is_module and not self.untimeable:
            from ..torch import devices

            return CallDevice(devices.choose(self.settings.device, call.function))
        return CallDevice(self.facts.device)

    def open(self, case: Invocation, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        spec = self.spec(seed, profiling)
        arguments = {"call": self.files.call, "recorder": self.files.recorder, "spec": spec}
        return worker.open(Recipe(self, arguments, lambda failure, message: message, self.start_s))

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        """The CPU's limits do not depend on the framework. torch measures an accelerator's, in the call's main type."""
        if not (counts := self.facts.counts).macs:
            return None
        if not self.device.is_cpu:
            from ..torch import limits

            main, has_torch = max(counts.ops, key=lambda op: op.macs or 0), "torch" in self.facts.devices
            return limits.measure(self.device.name, main.dtype, start_worker, main.op_type) if has_torch else None
        from ..onnx.subject import device_limits

        return device_limits("cpu", self.settings.thread_count, start_worker)

    def close(self) -> None:
        self.files.close()


def invocation(source: Any, inputs: Any, setup: Any, root: Path, *, is_module: bool) -> Invocation:
    if setup is not None and not callable(setup):
        raise NnperfError(
            f"setup={setup!r} cannot be called. Pass the function itself, as in setup=optimizer.zero_grad."
        )
    if is_module:
        from ..torch.arguments import as_module, module_arguments

        args, kwargs = module_arguments(source, inputs, root)
        return Invocation(as_module(source), args, kwargs, setup, is_module=True)
    if isinstance(inputs, Mapping):
        if not all(isinstance(key, str) for key in inputs):
            raise NnperfError("A dict of inputs is passed by keyword. To pass it as one argument, write (inputs,).")
        return Invocation(source, (), inputs, setup)
    is_several = isinstance(inputs, tuple) and type(inputs).__name__ != "PackedSequence"
    return Invocation(source, () if inputs is None else tuple(inputs) if is_several else (inputs,), {}, setup)


def load_call(call: Invocation, settings: Settings, root: Path) -> CallSubject:
    """The call as a subject. Its start-up is all that its test does before it, so that is compared only on request."""
    off = {} if settings.names_tolerance("startup") else {"startup": None}
    settings = replace(settings, tolerance={**settings.tolerance, **off}, outputs=())
    return CallSubject(call.name, settings, CallResources(call, settings, root))
