"""What a call executed: its ops in order, where each was called from, the memory alive at each, and their times."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

from ...core.clocks import epoch_ns
from ...core.results import Op, Shape
from ..base import Untimeable
from .line_timer import Line
from .sources import Owner, owner_of

T = TypeVar("T")
Phase = Literal["", "backward", "recompute", "optimiser_step"]


class StackFrame(NamedTuple):
    """One frame of a stack. The instruction tells two ops of one line apart, however the line is wrapped."""

    code: CodeType
    instruction: int
    line: int


class CallSite(NamedTuple):
    """Where an op was called from. A backward op has the site of its forward."""

    places: tuple[StackFrame, ...]
    """Outermost first."""
    module: int | None = None
    """The id of the innermost torch module."""
    phase: Phase = ""

    def lines(self) -> list[Line]:
        """Innermost first."""
        return [Line(code.co_filename, line, code.co_name) for code, _, line in reversed(self.places)]


class WeightSize(NamedTuple):
    params: int
    bytes: int


class Event(NamedTuple):
    """One execution of one op."""

    framework: str
    site: CallSite
    op: Op
    """Its name, scope and stack are filled in later, from its site."""
    reads: tuple[Hashable, ...] = ()
    """Keys of `Recording.weights`, and of whatever else it read that was there before the call."""
    graph: Any = None
    """The `GraphRun`, if this is a run of an onnxruntime session. It stands for all the ops of its graph."""
    period_ns: tuple[int, int] = (0, 0)
    """When it started and ended. Only `run_op` notes that."""


@dataclass
class Buffer:
    """Memory that an op allocated."""

    shape: Shape
    bytes: int
    born: int
    died: int | None = None
    """The index of the first event after it was freed."""


@dataclass
class Recording:
    conv_transpose: str
    events: list[Event] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    live_bytes: int = 0
    weights: dict[Hashable, WeightSize] = field(default_factory=dict)
    scopes: dict[int, str] = field(default_factory=dict)
    """The name of each module, by its id."""
    made_lasting_state: bool = False
    """Whether the call set something up that the next will find ready."""
    seconds: float = 0.0
    """How long it took, with the cost of recording."""
    has_imported: bool = False
    ran_torch: bool = False
    """Whether torch ran an op. Only it tells host syncs and what is trained."""
    sees_collectives: bool = False
    trainable: WeightSize = WeightSize(0, 0)  # noqa: RUF009
    kept_gradient_bytes: int = 0
    state_bytes: int = 0
    kept: list[tuple[Callable[[], object], int]] = field(default_factory=list)
    """A weak reference to each other tensor that outlived the call, with its size."""
    notes: list[str] = field(default_factory=list)
    cannot_be_timed: Untimeable | None = None
    finalizers: list[Callable[[], None]] = field(default_factory=list)
    """They are called once the call's result has been freed."""

    @property
    def trains(self) -> bool:
        return any(event.site.phase for event in self.events)

    def snapshot(self) -> Recording:
        """A copy that stays as it is. A thread that the call has left running may still add to this one."""
        events = list(self.events)
        buffers = [buffer for buffer in list(self.buffers) if buffer.born < len(events)]
        return replace(self, events=events, buffers=buffers, weights=dict(self.weights))

    def places(self) -> tuple[StackFrame, ...]:
        """The stack, from the call down."""
        places = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not enter.__code__:
            if owner_of(frame.f_code.co_filename) not in (Owner.PLUGIN, Owner.PYTHON):
                places.append(StackFrame(frame.f_code, frame.f_lasti, frame.f_lineno or 0))
            frame = frame.f_back
        return tuple(reversed(places))

    def run_op(self, framework: str, op: Op, work: Callable[[], T]) -> T:
        """Does the work of an op whose cost is known beforehand, and records it at the current line."""
        site, start_ns = CallSite(self.places()), epoch_ns()
        result = work()
        self.events.append(Event(framework, site, op, period_ns=(start_ns, epoch_ns())))
        return result

    def allocate(self, shape: Shape, size: int) -> Buffer:
        self.buffers.append(Buffer(shape, size, len(self.events)))
        self.live_bytes += size
        return self.buffers[-1]

    def free(self, buffer: Buffer) -> None:
        buffer.died = len(self.events)
        self.live_bytes -= buffer.bytes

    def discount(self, buffers: Iterable[Buffer]) -> None:
        """Takes back allocations that have turned out to reuse memory which was there before."""
        changes = [0] * (len(self.events) + 1)
        for buffer in buffers:
            changes[buffer.born] += buffer.bytes
            changes[-1 if buffer.died is None else buffer.died] -= buffer.bytes
            self.live_bytes -= buffer.bytes if buffer.died is None else 0
            buffer.bytes = 0
        for at, size in enumerate(itertools.accumulate(changes)):
            if size:
                op = self.events[at].op
                self.events[at] = self.events[at]._replace(op=replace(op, live_bytes=op.live_bytes - size))


class OpSpan(NamedTuple):
    """The time that the host spent in one execution of an op."""

    op_type: str
    start_ns: int
    end_ns: int
    thread: int = 0
    events: int = 1
    """How many events the profiler recorded inside it, each of which slowed it."""
    waited_ns: int = 0
    """How much of it was a wait for a device."""


class Kernel(NamedTuple):
    """One kernel, copy or fill on a device."""

    name: str
    start_ns: int
    end_ns: int
    stream: int
    launched_ns: int
    op: OpSpan | None = None
    """None if no op launched it, as with Triton, compiled code and a captured graph."""


@dataclass
class Activity:
    """What frameworks did during some calls, on one timeline. Times are nanoseconds of `clocks.epoch_ns`."""

    ops: list[OpSpan] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    sees_kernels: bool = False
    """Whether `kernels` is complete, so that an empty list means an idle device."""


def enter(work: Callable[[], T]) -> T:
    """Calls `work`. Recorded stacks start below this frame."""
    return work()
