"""Runners, which are open subjects, and how a worker process is asked to host one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..core.errors import NnperfError
from ..core.results import Shape
from ..core.settings import Settings

PROFILER_WARMUP_RUNS = 2
"""The first runs of a profile, which give no op its time."""


class Sample(NamedTuple):
    """How long something took. `cpu_s` is the CPU time of the thread that did it."""

    wall_s: float
    cpu_s: float
    blocked_s: float = 0.0
    """How long that thread slept or waited, for anything but a core."""
    helpers_s: float = 0.0
    """The CPU time of other threads and of child processes. These two are measured only for a call."""

    @property
    def own_s(self) -> float:
        """The time without what other programs took from it."""
        elsewhere_s = max(self.blocked_s, self.helpers_s)
        return min(self.cpu_s + elsewhere_s, self.wall_s) if elsewhere_s else self.cpu_s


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

    def ask(self, method: str, *arguments: object, extra_s: float = 0.0) -> Any:
        """Calls a method that only this kind of runner has. It may take `extra_s` longer than a run."""

    def close(self) -> None: ...


OUT_OF_MEMORY = "out of memory"
"""A value of `RunnerError.error_code`."""


class Failure(Enum):
    LOAD = auto()
    """The runtime refused the subject, or its weights are absent."""
    RUN = auto()
    """It opened, and failed on its inputs."""
    STOP = auto()
    """It crashed its process, hung, or used up the memory."""


class RunnerError(NnperfError):
    """A subject could not be opened or run."""

    def __init__(self, message: str, failure: Failure = Failure.RUN, subject_name: str = "", code: str = "") -> None:
        super().__init__(message)
        self.failure, self.subject_name = failure, subject_name
        self.error_code = code
        """What went wrong, for callers that react to it. It is the `error_code` of the exception in the worker."""


class Interpreter(NamedTuple):
    """The Python that runs a worker, and the packages that it sees. The default is this process's."""

    python: str | None = None
    """The setting `baseline_python`, if that is used."""
    overlay: tuple[str, ...] = ()
    """Folders of old packages, which come first on its import path."""
    hidden: tuple[str, ...] = ()
    """Modules that it must fail to import."""


OURS = Interpreter()


@dataclass(frozen=True)
class Program:
    """What a worker process runs.

    The module has `open_runner(**arguments)`, which returns an object with the members of `Runner` in plain data, and
    `preload(*names)`, which imports what it needs.
    """

    module: str
    interpreter: Interpreter = OURS
    may_fork: bool = True
    in_this_process: bool = False
    """Whether it runs in this process and not in a worker, since it needs something that only this process has."""
    is_single_use: bool = False
    """Whether a process serves one runner for life. Its module then has `host(serve, **arguments)` in place of
    `open_runner`, which calls `serve` with the runner, and tidies up when that returns."""
    packages: frozenset[str] = frozenset()
    """What `preload` imports beside its own needs."""
    submodules: tuple[str, ...] = field(default=(), compare=False)
    """Those of `packages` that are worth importing once for many workers."""


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Settings: ...


@dataclass(frozen=True)
class Recipe:
    """How a worker opens one runner."""

    subject: Named
    arguments: Mapping[str, Any]
    explain: Callable[[Failure, str], str]
    """Puts the message of an exception in the user's terms."""
    start_s: float
    """How long opening and the first run may each take, beyond the limit on any run."""


class RunnerHost(Protocol):
    """A process that hosts runners."""

    def open(self, recipe: Recipe) -> Runner: ...


StartWorker = Callable[[Program], AbstractContextManager[RunnerHost]]
