"""What frameworks did during some calls, on one timeline. Times are nanoseconds of `clocks.epoch_ns`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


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
    ops: list[OpSpan] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    sees_kernels: bool = False
    """Whether `kernels` is complete, so that an empty list means an idle device."""


def union(spans: Iterable[OpSpan | Kernel]) -> list[tuple[int, int]]:
    """The disjoint periods, in order, that at least one of the spans covers."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted((span.start_ns, span.end_ns) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged
