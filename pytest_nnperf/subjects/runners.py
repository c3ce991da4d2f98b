"""Runners, which are open subjects, and how a worker process is asked to host one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..core.errors import NnperfError
from ..core.results import Shape
from ..core.settings import Settings

PROFILER_WARMUP_RUNS = 2
"""The first runs of a profile, which give no op its time."""
FIRST_CALL_FACTOR = 3
"""A first call may load weights, so it gets this many more times `max_time` before it is taken for a hang."""
SLOWEST_COMPILATION_S = 3600.0


class Sample(NamedTuple):
    """How long something took. `cpu_s` is the CPU time of the thread that did it."""

    wall_s: float
    cpu_s: float
    blocked_s: float = 0.0
    """How long that thread slept or waited, for anything but a core."""
    helpers_s: float = 0.0
    """The CPU time of other threads and of child processes. These and the fields below are measured only for a call."""
    page_faults: float = 0.0
    calls: int = 1
    """How many calls were timed together, since reading a clock takes as long as a short call. The rest is per call."""

    @property
    def span_s(self) -> float:
        return self.wall_s * self.calls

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
        """Takes so many samples, after `dropped` unused ones. `with_copies` includes copies to and from a device."""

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
    """The Python that runs a worker, with its packages and variables. The default is this process's."""

    python: str | None = None
    """The setting `baseline_python`, if that is used."""
    overlay: tuple[str, ...] = ()
    """Folders of old packages, which come first on its import path."""
    hidden: tuple[str, ...] = ()
    """Modules that it must fail to import."""
    variables: tuple[tuple[str, str | None], ...] = ()
    """Environment variables that replace today's. None unsets one."""

    def environment(self, today: Mapping[str, str]) -> dict[str, str]:
        return {name: text for name, text in {**today, **dict(self.variables)}.items() if text is not None}


OURS = Interpreter()


@dataclass(frozen=True, eq=False)
class Launch:
    """How the user started pytest. Every side's session starts from this. Its paths are those of the working tree."""

    root: str
    config_file: str | None
    folder: str
    sys_path: Sequence[str]
    environment: Mapping[str, str]
    arguments: Sequence[str]
    top: str
    """The top of the repository."""
    installed_copies: Mapping[str, str]
    """For each installed copy of a package of the project, the path of its source from `top`."""
    watched_folders: Sequence[str]
    """Where the reads of native code and of child processes are noted."""
    scratch: str
    """The folder that holds the scratch copies of old commits."""
    shared: str
    """A folder in that one, which the sessions of this run share."""


class OldTree(NamedTuple):
    """The scratch copy of a commit that a session runs in."""

    top: str
    changed: frozenset[str]
    """The files that differ from the working tree's."""
    writable: tuple[str, ...] | None
    """The only paths that the session can write to. None if this system cannot confine it."""


class SideSpec(NamedTuple):
    """What tells the pytest session of one side from that of another."""

    launch: Launch
    files: tuple[str, ...]
    """The test files that it collects, from the rootdir."""
    threads: int = 1
    interpreter: Interpreter = OURS
    tree: OldTree | None = None
    """None for the working tree."""
    variables: tuple[tuple[str, str], ...] = ()
    """Environment variables that replace those of the launch."""


FIRST_CALL = ""
"""A name that no call of the fixture can have, and that stands for the first."""
NO_SUCH_TEST, NO_SUCH_CALL = "no such test", "no such call"
"""Values of `RunnerError.error_code`."""


class Visit(NamedTuple):
    """What a measurement asks of the session that it is made in."""

    watches: bool = False
    """Whether the session notes the files, packages and memory that the test uses. That slows imports and I/O."""
    is_only_test: bool = False
    """Whether no other test may run before it."""
    has_own_process: bool = False
    """Whether the session must be started for it, and collect no other file."""
    after_generation: int = -1
    """The session must be of a later generation than this. See `Scheduler.generation`."""
    tunes_allocator: bool = False
    """That lasts for the rest of the pass, where it would hide other tests' page faults."""


@dataclass(frozen=True)
class Origin:
    """How to reach a test's subject: a pytest session runs the test, and pauses at its call of the fixture."""

    scheduler: Any
    """The `Scheduler` that starts such sessions."""
    spec: SideSpec
    test: str
    name: str | None
    """Which of the test's calls of the fixture."""
    is_reference: bool = False
    """Whether it is that call's `reference=` that is wanted."""
    part: str = ""
    """Which size or phase of it."""
    label: str = "its subject"
    """What messages call the subject."""

    def of_test(self, test: str, name: str | None) -> Origin:
        """The same origin for a revision in which the test had another name."""
        files = tuple(dict.fromkeys((*self.spec.files, test.partition("::")[0])))
        return replace(self.with_spec(files=files), test=test, name=name)

    def with_spec(self, **changes: Any) -> Origin:
        return replace(self, spec=self.spec._replace(**changes))


@dataclass(frozen=True)
class Program:
    """What a worker process runs.

    The module has `open_runner(**arguments)`, which returns an object with the members of `Runner` in plain data, and
    `preload()`, which imports what it needs.
    """

    module: str
    interpreter: Interpreter = OURS
    may_fork: bool = True
    in_this_process: bool = False
    """Whether it runs in this process and not in a worker, since it needs something that only this process has."""
    origin: Origin | None = None
    """Set if the worker is a pytest session, since only running a test makes the subject."""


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
