"""A call that lives in workers. Code cannot be sent to one, but a worker can run the test that makes the call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from ...core.results import Result, TensorInfo
from ..base import Restoring
from ..policy import MeasurementPolicy
from ..runners import Failure, Interpreter, Program, Recipe, Runner, RunnerHost, StartWorker
from . import frameworks
from .common import Call, CallDevice
from .counting import CallFacts

PROGRAM = "pytest_nnperf.plugin.rerun.program"
"""The module that such a worker runs. It needs pytest, so this layer knows it only by name."""
FIRST_CALL = ""
"""A name that no call of the fixture can have, and that stands for the first."""
NO_SUCH_TEST, NO_SUCH_CALL = "no such test", "no such call"
"""Values of `RunnerError.error_code`."""


@dataclass(frozen=True)
class TestToRun:
    """A test, with all that a worker needs in order to run it. Its paths are those of the working tree."""

    __test__ = False

    test: str
    name: str | None
    """Which of the test's calls of the fixture."""
    root: str
    config_file: str | None
    folder: str
    sys_path: list[str]
    environment: dict[str, str]
    options: list[str]
    """pytest's options that decide how tests are found and imported. Any other might write to this run's files."""
    given: list[str]
    """This run's command line, for the options that the project itself adds. Each revision has its own `addopts`."""
    is_reference: bool = False
    """Whether it is that call's `reference=` that is wanted."""
    part: str = ""
    """Which size or phase of it."""
    timings: Mapping[str, Any] = field(default_factory=dict)
    """The timings of the test's earlier calls, by name and then by part, for it to assert on."""

    @property
    def file(self) -> str:
        return f"{self.root}/{self.test.partition('::')[0]}"


@dataclass(frozen=True)
class Origin:
    """How a worker gets to a test's subject."""

    program: Program
    test: TestToRun
    trees: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `RevisionGuard`."""

    def of_test(self, test: str, name: str | None) -> Origin:
        """The same origin for a revision in which the test had another name."""
        return replace(self, test=replace(self.test, test=test, name=name))

    def of_part(self, part: str) -> Origin:
        return replace(self, test=replace(self.test, part=part))

    def with_interpreter(self, interpreter: Interpreter) -> Origin:
        return replace(self, program=replace(self.program, interpreter=interpreter))

    def arguments(self, temporary: str) -> dict[str, Any]:
        interpreter = self.program.interpreter._asdict()
        return {"test": asdict(self.test), "trees": self.trees, "interpreter": interpreter, "temporary": temporary}


@dataclass(frozen=True)
class HostedCall(Call):
    """A call that each worker makes for itself, by running its test."""

    found: CallFacts
    device: CallDevice
    origin: Origin
    inputs_file: str | None = None
    """See `Spec.inputs_file`."""
    report_file: str | None = None
    """Where a worker is to write what it has used."""
    timed_modules: tuple[str, ...] = ()
    """See `CallSpec.timed_modules`."""

    @property
    def facts(self) -> CallFacts:
        return self.found

    def with_interpreter(self, interpreter: Interpreter) -> HostedCall:
        return replace(self, origin=self.origin.with_interpreter(interpreter))

    def timing_functions_of(self, modules: tuple[str, ...]) -> HostedCall:
        return replace(self, timed_modules=modules)

    def policy(self, counts: Result) -> MeasurementPolicy:
        policy = replace(super().policy(counts), compiles=counts.graph_breaks is not None)
        return replace(policy, new_process_per_round=True, is_slow_to_open=True, keeps_freed_memory=True)

    def compile_s(self, case: Any, worker: RunnerHost) -> float:
        """It includes whatever the test compiles before its call."""
        folder, test = self.files.new_path(), self.origin.test
        variables = {
            name: text for each in frameworks.REGISTRY.values() for name, text in each.empty_caches(folder).items()
        }
        origin = replace(self.origin, test=replace(test, environment=test.environment | variables))
        return float(replace(self, origin=origin).open(case, worker).ask("compile_s"))

    def count(self, case: Any, start_worker: StartWorker) -> Result:
        return self.found.counts

    @property
    def program(self) -> Program:
        """A fork server has imported the frameworks and started no device, so its workers can start one."""
        return self.origin.program

    def open(self, case: Any, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        spec = replace(self.spec(seed, profiling), inputs_file=self.inputs_file, timed_modules=self.timed_modules)
        arguments = self.origin.arguments(self.files.new_path()) | {"spec": asdict(spec), "report": self.report_file}
        return worker.open(Recipe(self, arguments, self._explain, self.start_s))

    def _explain(self, failure: Failure, message: str) -> str:
        return f"A worker ran the test to get {self.name}, and {message}" if failure is Failure.LOAD else message


class _Inputs(NamedTuple):
    """The case of a call that this process never makes."""

    infos: tuple[TensorInfo, ...]


def restore(facts: CallFacts, device: CallDevice, context: Restoring) -> tuple[HostedCall, _Inputs]:
    call = HostedCall(context.name, context.settings, context.files, facts, device, context.origin)
    return call, _Inputs(context.counts.inputs)
