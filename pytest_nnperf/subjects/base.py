"""The seam between a subject and everything that measures or judges it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..core.errors import NnperfError
from ..core.results import Result, Roofline, Shape, TensorInfo
from ..core.settings import Settings

PROFILER_WARMUP_RUNS = 2
"""The first runs of a profile, which give no op its time."""


class Case(Protocol):
    """One set of inputs, shared by both sides."""

    @property
    def infos(self) -> tuple[TensorInfo, ...]: ...


class Sample(NamedTuple):
    """How long something took. `cpu_s` is the CPU time of the thread that did it."""

    wall_s: float
    cpu_s: float


class Output(NamedTuple):
    name: str
    shape: Shape | None
    finite: bool


class Runner(Protocol):
    """An open subject. Each method raises `RunnerError` if the subject fails."""

    runtime: str
    """The version of what runs it."""
    opening: Sample

    def run(self, calls: int, dropped: int = 0, *, with_copies: bool = False) -> list[Sample]:
        """Times each call, after `dropped` untimed ones. `with_copies` includes the copies to and from a device."""

    def outputs(self) -> list[Output]:
        """Runs once, and describes the outputs."""

    def save_outputs(self, path: Path) -> None:
        """Runs once, and saves each output that is made of numbers or text in an .npz file, under its position."""

    def profile(self) -> Path:
        """Ends profiling, and returns the trace for `Subject.with_op_times`."""

    def close(self) -> None: ...


class Failure(Enum):
    LOAD = auto()
    """The runtime refused the subject, or its weights are absent."""
    RUN = auto()
    """It opened, and failed on its inputs."""
    STOP = auto()
    """It crashed its process, hung, or used up the memory."""


class RunnerError(NnperfError):
    """A subject could not be opened or run."""

    def __init__(self, message: str, failure: Failure = Failure.RUN, subject_name: str = "") -> None:
        super().__init__(message)
        self.failure, self.subject_name = failure, subject_name


class Program(NamedTuple):
    """What a worker process runs.

    The module has `open_runner(**arguments)`, which returns an object with the members of `Runner` in plain data, and
    `preload()`, which imports what it needs. It imports nothing from this package, since `python` may not have it.
    """

    module: str
    python: str | None = None
    """Another interpreter than ours."""
    may_fork: bool = True
    in_this_process: bool = False
    """Whether it needs something that only this process has."""


@dataclass(frozen=True)
class Recipe:
    """How a worker opens one runner."""

    subject: Subject
    arguments: Mapping[str, Any]
    explain: Callable[[Failure, str], str]
    """Puts the message of an exception in the user's terms."""
    start_s: float
    """How long opening and the first run may each take, beyond the limit on any run."""


class Worker(Protocol):
    """A process that hosts runners."""

    def open(self, recipe: Recipe) -> Runner: ...


StartWorker = Callable[[Program], AbstractContextManager[Worker]]


class Device(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_cpu(self) -> bool: ...

    def hardware(self) -> str | None:
        """What identifies the accelerator, if there is a real one."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other processes from timing on the same accelerator."""


@dataclass(frozen=True)
class Identity:
    """What tells a subject from the one that a baseline recorded. None is unknown."""

    graph_sha256: str
    weights_sha256: str | None = None
    inputs_sha256: str | None = None
    external_data: bool | None = None
    """Whether its weights are in a file of their own, which changes its start-up and its memory."""


class Subject(Protocol):
    """What is measured. Counting needs no device; `device`, `runtime` and what follows them do."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Settings: ...

    def with_settings(self, settings: Settings) -> Subject:
        """The same subject, run another way. It can be used until this one is closed."""

    def as_old_side(self, settings: Settings) -> Subject:
        """The same, and in the interpreter `baseline_python` if that is set."""

    def count(self, case: Any, start_worker: StartWorker) -> Result: ...

    def revisions(self) -> dict[str, int]:
        """The revision of each rule that its counts rest on."""

    def identify(self, case: Any) -> Identity: ...

    @property
    def device(self) -> Device: ...

    @property
    def runtime(self) -> str:
        """The version of what runs it in this environment."""

    @property
    def program(self) -> Program: ...

    @property
    def is_random(self) -> bool:
        """Whether one call may do other work than the next, on the same inputs."""

    def open(self, case: Any, worker: Worker, *, seed: int = 0, profiling: bool = False) -> Runner: ...

    def with_op_times(self, counts: Result, trace: Path) -> Result: ...

    def observe_ops(self, case: Any, worker: Worker, ops: Sequence[int]) -> Runner:
        """An unoptimised runner whose outputs are the first outputs of these ops."""

    def weights_by_op(self) -> list[str]:
        """For each op, a digest of the stored values that it reads."""

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        """The best rates that its device reaches."""

    def close(self) -> None:
        """Removes any files that running it needed."""


class Side(NamedTuple):
    """One side of a comparison."""

    subject: Subject
    case: Case
    counts: Result

    def with_settings(self, settings: Settings) -> Side:
        return self._replace(subject=self.subject.with_settings(settings))
