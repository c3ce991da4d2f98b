"""A call that lives in workers. Code cannot be sent to one, but a worker can run the test that makes the call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...core.results import Result
from ..base import Failure, Program, Recipe, Runner, RunnerHost, StartWorker
from .common import Call, CallDevice
from .counting import CallFacts

PROGRAM = "pytest_nnperf.plugin.rerun.program"
"""It needs pytest, so it is known here only by name."""
FIRST_CALL = ""
"""A name that no call of the fixture can have, and that stands for the first."""
NO_SUCH_TEST, NO_SUCH_CALL = "it has no such test", "the test ended without that call"


@dataclass(frozen=True)
class TestToRun:
    """Its paths are those of the working tree."""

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
    """Those that decide how tests are found and imported. Any other might write to this run's files."""
    given: list[str]
    """This run's command line, for the options that the project itself adds. Each revision has its own `addopts`."""
    is_reference: bool = False
    """Whether it is that call's `reference=` that is wanted."""
    part: str = ""
    """Which size or phase of it."""
    timings: Mapping[str, Any] = field(default_factory=dict)
    """Of the test's earlier calls, by name and then by part, for it to assert on."""

    @property
    def file(self) -> str:
        return f"{self.root}/{self.test.partition('::')[0]}"


@dataclass(frozen=True)
class Origin:
    """How a worker gets to a test's subject."""

    program: Program
    test: TestToRun
    trees: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `Trees`."""

    def of_test(self, test: str, name: str | None) -> Origin:
        """For a revision in which it had another name."""
        return replace(self, test=replace(self.test, test=test, name=name))

    def of_part(self, part: str) -> Origin:
        return replace(self, test=replace(self.test, part=part))

    def arguments(self, temporary: str) -> dict[str, Any]:
        return {"test": asdict(self.test), "trees": self.trees, "temporary": temporary}


@dataclass(frozen=True)
class HostedCall(Call):
    found: CallFacts
    device: CallDevice
    origin: Origin
    inputs_file: str | None = None
    """See `Spec.inputs_file`."""
    report_file: str | None = None
    """Where a worker is to list the files that it has used."""

    @property
    def findings(self) -> CallFacts:
        return self.found

    def in_subprocess(self) -> HostedCall:
        return self

    def count(self, case: Any, start_worker: StartWorker) -> Result:
        return self.found.counts

    def check_repeatable(self) -> None:
        """Only the process that made the first call can tell."""

    def revisions(self) -> dict[str, int]:
        return {}

    @property
    def program(self) -> Program:
        return replace(self.origin.program, may_fork=self.device.is_cpu)

    def open(self, case: Any, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        spec = replace(self.spec(self.device, seed, profiling), inputs_file=self.inputs_file)
        arguments = self.origin.arguments(self.files.new_path()) | {"spec": asdict(spec), "report": self.report_file}
        return worker.open(Recipe(self, arguments, self._explain, self.start_s))

    def _explain(self, failure: Failure, message: str) -> str:
        return f"A worker ran the test to get {self.name}, and {message}" if failure is Failure.LOAD else message

    def close(self) -> None:
        """Its files are those of whoever made it."""
