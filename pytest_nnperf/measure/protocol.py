"""The messages between a worker and its owner. Another Python may import this, so it needs no package."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..core.settings import Settings
    from ..subjects.runners import SideSpec


class EnterFolder(NamedTuple):
    """The first request. A forked worker takes on its owner's environment too."""

    folder: str
    environment: Mapping[str, str] | None


class TuneAllocator(NamedTuple):
    """glibc's `M_MMAP_THRESHOLD`, `M_TRIM_THRESHOLD` and `M_MMAP_MAX`. None changes nothing."""

    mapped_from_bytes: int | None = None
    kept_bytes: int | None = None
    max_mapped_blocks: int | None = None


class OpenRunner(NamedTuple):
    arguments: Mapping[str, Any]


class UseRunner(NamedTuple):
    number: int
    method: str
    arguments: Sequence[Any]


class StartSession(NamedTuple):
    """Has a side start pytest and collect. It has no reply."""

    spec: SideSpec
    name: str
    """The value of `nnperf_side`."""


class RunTests(NamedTuple):
    """The replies are `PassStart`, an `Arrival` for each measured call, a `TestEnd` for each test, and `PassEnd`."""

    tests: Sequence[str]
    watches: bool


class CountSubject(NamedTuple):
    """Has a paused test load and count its subject, and save in `folder` what is needed to make it again."""

    folder: str
    is_reference: bool = False
    counts_twice: bool = False


class ReadPeakMemory(NamedTuple):
    """The reply is the most resident memory that the paused test has added so far, or None if that is unknown."""


class ReadUsage(NamedTuple):
    """The reply is the `Usage` of the paused test."""


class Proceed(NamedTuple):
    """Lets a paused test go on. Between passes, it ends the session."""


class Reply(NamedTuple):
    value: Any = None


class Refusal(NamedTuple):
    """The request raised an exception."""

    message: str
    code: str = ""


class Arrival(NamedTuple):
    """A test has paused at a call of the fixture."""

    name: str | None
    settings: Settings
    has_call: bool
    """Whether its subject or its `reference=` is a call."""
    has_reference: bool
    may_compile: bool


class TestEnd(NamedTuple):
    problem: str
    """A clause that says why it made no further call of the fixture."""
    code: str = ""


class PassStart(NamedTuple):
    pid: int


class PassEnd(NamedTuple):
    can_run_again: bool


def send(message: object, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(message, protocol=4))
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message, or None once the other process has gone."""
    try:
        return pickle.load(stream)
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return None
