"""A call as a `Subject`."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import platform
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...core import scratch
from ...core.errors import NnperfError
from ...core.results import Result, Roofline
from ...core.settings import Settings
from ..base import Failure, Identity, Origin, Program, Recipe, Runner, StartWorker, Worker
from ..lock import accelerator_lock
from . import counting, profiler, runner, values
from .counting import Findings
from .invocation import Invocation
from .runner import Spec
from .watching import Recorder

METHOD_REVISION = 1
"""Raised when a change in torch's formulas, or in what is recorded, alters counts."""
# How long a test may take to reach its call and to make it once, before that is taken for a hang.
_SLOWEST_START_S, _SLOWEST_COMPILATION_S = 600.0, 3600.0


@dataclass(frozen=True)
class CallDevice:
    name: str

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


class Borrowed(contextlib.ExitStack):
    """A call, and all that is kept for it until the test has it back. The variants of a subject share one."""

    def __init__(self, call: Invocation, settings: Settings, root: Path) -> None:
        super().__init__()
        self.call, self.recorder = call, Recorder(settings, root)
        self.findings: Findings | None = None
        self.enter_context(call.borrowed(settings.thread_count))
        self.callback(self.recorder.close)

    @cached_property
    def folder(self) -> Path:
        return self.enter_context(scratch.folder())

    def new_path(self) -> str:
        return str(self.folder / uuid.uuid4().hex[:12])

    @cached_property
    def inputs_file(self) -> str | None:
        """None if the arguments cannot be sent to a worker, or if `setup` may rely on their being the very objects."""
        arguments, path = (self.call.args, dict(self.call.kwargs)), self.new_path()
        if self.call.setup or not values.is_plain_data(arguments):
            return None
        Path(path).write_bytes(pickle.dumps(arguments))
        return path


@dataclass(frozen=True)
class CallSubject:
    borrowed: Borrowed
    settings: Settings
    name: str
    origin: Origin | None = None
    """The test that it came from, if any."""
    is_apart: bool = False
    """Whether it runs in workers, each of which runs that test to get a call of its own."""
    is_call = is_random = True

    @property
    def _findings(self) -> Findings:
        assert self.borrowed.findings
        return self.borrowed.findings

    def with_settings(self, settings: Settings) -> CallSubject:
        return replace(self, settings=settings)

    as_old_side = with_settings

    def apart(self) -> CallSubject:
        return replace(self, is_apart=self.origin is not None)

    def with_arguments(self, **arguments: Any) -> CallSubject:
        """For the worker's program."""
        assert self.origin
        return replace(self, origin=self.origin._replace(arguments={**self.origin.arguments, **arguments}))

    def count(self, case: Invocation, start_worker: StartWorker) -> Result:
        recorder = self.borrowed.recorder
        with case.running(self.settings.thread_count, recorder.root):
            self.borrowed.findings = found = counting.count(case, recorder)
        wanted = self.settings.device.lower().removesuffix(":0")
        if case.is_module or wanted in ("auto", found.device):
            return found.counts
        note = f"A call chooses its own device. {self.name} runs on {found.device}, although device is {wanted!r}."
        return replace(found.counts, notes=(*found.counts.notes, note))

    def revisions(self) -> dict[str, int]:
        graphs = self.borrowed.recorder.graphs.subjects.values() if "onnxruntime" in self.runtime else ()
        found = {kind: revision for graph in graphs for kind, revision in graph.revisions().items()}
        return found | {"call": METHOD_REVISION}

    def identify(self, case: Invocation) -> Identity:
        work = [(op.name, op.input_shapes, op.attributes, op.calls) for op in self._findings.counts.ops]
        device = self._findings.device.partition(":")[0]
        counted_on = f"{self.runtime} ({platform.system()} {platform.machine()}, {device})"
        return Identity(hashlib.sha256(repr(work).encode()).hexdigest(), counted_on=counted_on)

    @property
    def device(self) -> CallDevice:
        call = self.borrowed.call
        if call.is_module:
            from ..torch import state

            return CallDevice(state.choose_device(self.settings.device, call.function))
        if self._findings.device == "meta":
            raise NnperfError(f"{self.name} runs on torch's meta device, so it can be counted and not timed.")
        return CallDevice(self._findings.device)

    @property
    def runtime(self) -> str:
        return self._findings.runtime

    @property
    def program(self) -> Program:
        if self.origin and self.is_apart:
            return replace(self.origin.program, may_fork=self.device.is_cpu)
        return Program(runner.__name__, in_this_process=True)

    def calls_differ(self, counts: Result) -> bool:
        """Any Python may do something now and then, such as clearing a cache."""
        return True

    def open(self, case: Invocation, worker: Worker, *, seed: int = 0, profiling: bool = False) -> Runner:
        borrowed = self.borrowed
        trace_file = borrowed.new_path() if profiling else None
        spec = Spec(self.runtime, self.device.name, self.settings.thread_count, seed, trace_file)
        arguments: dict[str, Any] = {"call": borrowed.call, "recorder": borrowed.recorder, "spec": spec}
        if self.origin and self.is_apart:
            spec = replace(spec, inputs_file=borrowed.inputs_file if self.settings.parity else None)
            own = {"spec": asdict(spec), "temporary": borrowed.new_path()}
            arguments = {**self.origin.arguments, **own}
        start_s = _SLOWEST_COMPILATION_S if self._findings.is_compiled else _SLOWEST_START_S
        return worker.open(Recipe(self, arguments, self._explain, start_s))

    def _explain(self, failure: Failure, message: str) -> str:
        if failure is Failure.LOAD and self.is_apart:
            return f"A worker ran the test to get {self.name}, and {message}"
        return message

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        return profiler.with_op_times(counts, trace)

    def observe_ops(self, case: Invocation, worker: Worker, ops: Sequence[int]) -> Runner:
        raise NotImplementedError("`weights_by_op` has said that its ops cannot be observed")

    def weights_by_op(self) -> None:
        return None

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        """Those of the CPU do not depend on who uses it."""
        if not (self.device.is_cpu and self._findings.counts.macs):
            return None
        from ..onnx.subject import device_limits

        return device_limits("cpu", self.settings.thread_count, start_worker)

    def close(self) -> None:
        self.borrowed.close()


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
    """A call's start-up is all that its test does before it, so it is compared only on request."""
    off = {} if settings.names_tolerance("startup") else {"startup": None}
    settings = replace(settings, tolerance={**settings.tolerance, **off}, baseline_python=None, outputs=())
    return CallSubject(Borrowed(call, settings, root), settings, call.name)
