"""A call that lives in a side's pytest session. Code cannot be sent to a process, but a session can run its test."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...core.results import Result, TensorInfo
from ..base import Restoring
from ..policy import MeasurementPolicy
from ..runners import Interpreter, Origin, Program, Recipe, Runner, RunnerHost, StartWorker
from . import frameworks
from .common import Call, CallDevice
from .counting import CallFacts

_LONG_RUNS_S, _LONGEST_RUN_S = 2.0, 0.5
"""The tests of a small suite share the first for their long runs, and each gets the second at most."""


@dataclass(frozen=True)
class HostedCall(Call):
    """A call that each session makes for itself, by running its test."""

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


def restore(
    facts: CallFacts, device: CallDevice, rules: dict[str, int], inputs_file: str | None, context: Restoring
) -> tuple[HostedCall, _Inputs]:
    call = HostedCall(context.name, context.settings, context.files, facts, device, context.origin, rules, inputs_file)
    return replace(call, recounted=context.recounted), _Inputs(context.counts.inputs)
