"""A call that runs in this process, as a `Subject`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import Result
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ..base import Restore
from ..runners import (
    OURS,
    Interpreter,
    Program,
    Recipe,
    Runner,
    RunnerHost,
    StartWorker,
)
from . import counting, repeatability, runner, values
from .interface import Call, CallDevice, CallFacts, restore_hosted
from .invocation import Invocation
from .recorder import Recorder
from .repeatability import FirstCall

METHOD_REVISION = 3
"""Raised when a change in torch's formulas, or in what is recorded, alters counts."""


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
        return partial(restore_hosted, self.facts, device, self.revisions(), str(path) if path else None)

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
