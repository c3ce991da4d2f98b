"""The interface between a subject and everything that measures or judges it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from ..core.errors import NnperfError
from ..core.results import LiveTensor, Result, Roofline, TensorInfo
from ..core.scratch import ScratchFiles
from ..core.settings import Settings
from .grouping import Grouping
from .policy import MeasurementPolicy
from .runners import OURS, Interpreter, Origin, Output, Program, Runner, RunnerHost, Sample, StartWorker
from .usage import Usage


class Case(Protocol):
    """One set of inputs, shared by both sides."""

    @property
    def infos(self) -> tuple[TensorInfo, ...]: ...


class Device:
    """Where a subject runs. The defaults suit a CPU, and a subclass gives `name` and `is_cpu`."""

    caveat = ""
    """Why it was chosen in place of a device that the user may have expected. Usually empty."""

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...

        @property
        def is_cpu(self) -> bool: ...

    def hardware(self) -> str | None:
        """What identifies the accelerator, if there is a real one."""
        return None

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other processes from timing on the same accelerator."""
        return contextlib.nullcontext()

    def used_bytes(self) -> int | None:
        """How much of an accelerator's memory all processes hold now, if that is known."""
        return None

    def is_throttled(self) -> bool:
        """Whether its clock is lowered now, as by heat."""
        return False

    def is_used_by_others(self) -> bool:
        """Whether another program keeps it busy. Ask while none of our workers has it."""
        return False


class DeviceMemory(NamedTuple):
    peak_bytes: int
    tensors: tuple[LiveTensor, ...] = ()
    """The largest of those that stay on the device between calls."""


class Untimeable(NamedTuple):
    """Why a subject can only be counted."""

    reason: str
    """A clause."""
    is_intended: bool = True
    """False if the user may have expected a verdict on its time."""


class Leak(NamedTuple):
    """What each further call keeps."""

    bytes_per_call: int
    calls: int
    """How many calls were made."""
    is_on_device: bool = False
    source: str = ""
    """The line that allocates it, with its text, if that was found."""


class LongRun(NamedTuple):
    """Enough calls in a row for periodic and late work to show."""

    samples: Sequence[Sample]
    calls: int
    """How many calls were made in all. More follow the samples if garbage was piling up."""
    keeps_memory: bool
    """Whether memory grew, and the collector did not free it. That may be a leak."""
    compile_s: float | None = None
    """How long its process has compiled since the long run before. None if a cache on disk may have shortened that."""


class Start(NamedTuple):
    """What a subject showed when it was opened and run by itself. Its figures are named after their metrics."""

    runtime: str
    opening: Sample
    first_run: Sample
    peak_rss_bytes: int | None
    outputs: list[Output]
    device_memory: DeviceMemory | None = None
    long_run: LongRun | None = None
    leak: Leak | None = None
    """From a short look. One that is above the metric's floor has yet to be confirmed."""
    usage: Usage | None = None
    """What its test used, if it ran in a pytest session."""

    @property
    def peak_device_bytes(self) -> int | None:
        return self.device_memory.peak_bytes if self.device_memory else None


@dataclass(frozen=True)
class Identity:
    """What tells a subject from the one that a baseline recorded. None is unknown."""

    graph_sha256: str
    weights_sha256: str | None = None
    inputs_sha256: str | None = None
    external_data: bool | None = None
    """Whether its weights are in a file of their own, which changes its start-up and its memory."""
    counted_on: str | None = None
    """See `Code.counted_on`. None for a subject whose counts do not depend on the runtime."""


class Restoring(NamedTuple):
    """What is known when a subject that a worker has saved is made again in this process."""

    name: str
    settings: Settings
    counts: Result
    origin: Origin
    files: ScratchFiles
    """Whatever is opened is closed with it."""
    opened: dict[Path, Any]
    """The files that other parts of the same group have opened."""
    recounted: Result | None = None
    """The result of counting it once more, if that was done."""


Restore = Callable[[Restoring], tuple["Subject", Case]]


def _restore_as_saved(subject: Subject, case: Case, context: Restoring) -> tuple[Subject, Case]:
    return subject.with_settings(context.settings), case


class Subject:
    """What is measured. A subclass is a frozen dataclass. It must give the members that have no body here.

    Counting needs no device. `device`, `runtime` and `open` do.
    """

    if TYPE_CHECKING:  # A dataclass would take a real property for its field's default.

        @property
        def name(self) -> str: ...

        @property
        def settings(self) -> Settings: ...

        @property
        def device(self) -> Device: ...

        @property
        def runtime(self) -> str:
            """The version of what runs it in this environment."""

        @property
        def program(self) -> Program: ...

    def count(self, case: Any, start_worker: StartWorker) -> Result:
        raise NotImplementedError

    def identify(self, case: Any) -> Identity:
        raise NotImplementedError

    def open(self, case: Any, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        raise NotImplementedError

    def open_for_load(self, case: Any, worker: RunnerHost, *, seed: int = 0) -> Runner:
        """A runner that is set up as in production, and has a method `serve`. It needs `Result.service`."""
        return self.open(case, worker, seed=seed)

    @property
    def is_random(self) -> bool:
        """Whether one call may give other outputs than the next, on the same inputs."""
        return False

    @property
    def untimeable(self) -> Untimeable | None:
        return None

    def other_draws(self, case: Any, start_worker: StartWorker) -> list[Result]:
        """Its counts under other random seeds, if its work depends on what it draws."""
        return []

    def policy(self, counts: Result) -> MeasurementPolicy:
        return MeasurementPolicy.of(counts, self.settings, on_cpu=self.device.is_cpu)

    def with_settings(self, settings: Settings) -> Subject:
        """The same subject, run with other settings. It can be used until this one is closed."""
        return replace(self, settings=settings)  # type: ignore[type-var]

    def with_interpreter(self, interpreter: Interpreter) -> Subject:
        """The same subject, run by that interpreter. Raises NnperfError if it cannot be."""
        if interpreter != OURS:
            raise NnperfError(f"{self.name} can run only in this interpreter. Leave baseline_python out.")
        return self

    def runtime_packages(self) -> tuple[str, ...]:
        """The distributions that run it. A call has none here, since only running its test shows them."""
        return ()

    def revisions(self) -> dict[str, int]:
        """The revision of each rule that its counts rest on."""
        return {}

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        """The counts with a time on each op, from the trace of a profiling runner."""
        return counts

    def compile_s(self, case: Any, worker: RunnerHost) -> float:
        """Compiles it with empty caches. It needs `MeasurementPolicy.compiles`."""
        raise NotImplementedError

    def limits(self, start_worker: StartWorker) -> Roofline | None:
        """The best rates that its device reaches."""
        return None

    def saved_outputs(self, counts: Result) -> list[str]:
        """The names of the outputs that `Runner.save_outputs` saves, in order."""
        return [each.name for each in counts.outputs]

    def source_files(self) -> list[Path]:
        """The files that it was read from."""
        return []

    def save(self, case: Any, folder: Path, tree: Path) -> Restore:
        """In a worker: a function that can be pickled, and that makes the subject and its case in another process.

        Files in `tree` outlast the worker, and so do those that it writes to `folder`.
        """
        return partial(_restore_as_saved, self, case)

    def close(self) -> None:
        """Removes any files that running it needed."""


@runtime_checkable
class ObservableSubject(Protocol):
    """A subject whose ops' outputs can be read, so that `parity` can name the first op that differs."""

    def weights_by_op(self) -> list[str]:
        """For each op, a digest of the stored values that it reads."""

    def observe_ops(self, case: Any, worker: RunnerHost, ops: Sequence[int]) -> Runner:
        """An unoptimised runner whose outputs are the first outputs of these ops."""


class Side(NamedTuple):
    """One side of a comparison."""

    subject: Subject
    case: Case
    counts: Result
    part: str = ""
    """Its label, if it is one size of a sweep or one phase of a generation."""
    steps: int = 1
    """How many calls in a row make up its work, as the steps of decoding do. The next call starts it over."""
    lone_run: Start | None = None
    """A test's call is run by itself in the session that counts it."""
    trace: Path | None = None
    """The profile from that session."""

    @property
    def policy(self) -> MeasurementPolicy:
        policy = self.subject.policy(self.counts)
        return replace(policy, is_slow_to_open=True) if self.steps > 1 else policy  # Decoding starts with a prefill.

    def with_subject(self, subject: Subject) -> Side:
        """The side with another subject, and so without what was measured of this one."""
        return self._replace(subject=subject, lone_run=None, trace=None)

    def with_settings(self, settings: Settings) -> Side:
        return self.with_subject(self.subject.with_settings(settings))

    def with_interpreter(self, interpreter: Interpreter) -> Side:
        is_the_same = self.lone_run and self.subject.program.interpreter == interpreter
        return self if is_the_same else self.with_subject(self.subject.with_interpreter(interpreter))


@dataclass(frozen=True)
class SubjectGroup:
    """All that one call of the fixture measures: one side, or one for each size or phase."""

    parts: tuple[Side, ...]
    grouping: Grouping = field(default_factory=Grouping)

    @property
    def main(self) -> Side:
        return self.parts[self.grouping.main_index]

    def part(self, label: str) -> Side | None:
        return next((side for side in self.parts if side.part == label), None)
