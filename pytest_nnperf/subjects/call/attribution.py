"""Dividing the time of each call among its ops, its kernels and its lines of Python. Nothing here runs anything."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .activity import Activity, Kernel, OpSpan, union
from .line_timer import WAITING, Site

_MAX_COST_OF_A_STEP_S = 1e-6
"""Tracing may account for the first microsecond of each step of Python."""
_OWN_STEP_S = 10e-6
"""A shorter step outside any line is this package's own code around the call."""


class Placed(NamedTuple):
    """One span of a call's timeline, in seconds from the call's start."""

    row: str
    start_s: float
    duration_s: float
    thread: int
    stream: int | None = None


@dataclass
class ProfiledCall:
    """Where the time of one call went. Ops and kernels go by the names of their rows."""

    total_s: float
    host_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time of each op, and that of each line outside any op."""
    events: Counter[str] = field(default_factory=Counter)
    """See `OpSpan.events`."""
    tracing_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The most that tracing can have added to each line."""
    page_faults: Counter[str] = field(default_factory=Counter)
    collector_ns: Counter[str] = field(default_factory=Counter)
    kernel_s: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """By row and kernel. The row is empty if no op launched it."""
    device_s: float | None = None
    """For how long any kernel ran. Streams overlap, so this is less than their sum."""
    placed: list[Placed] = field(default_factory=list)


def _rows_of(spans: Sequence[OpSpan], recorded: Mapping[str, Sequence[str]]) -> dict[OpSpan, str]:
    """The nth execution of a type is the nth that was recorded. If their numbers differ, they are spread evenly."""
    by_type = defaultdict[str, list[OpSpan]](list)
    for span in spans:
        by_type[span.op_type].append(span)
    return {
        span: rows[index * len(rows) // len(own)]
        for op_type, own in by_type.items()
        if (rows := recorded.get(op_type))
        for index, span in enumerate(own)
    }


class Timeline:
    """One session of the profiler and the line timer, on the clock of `Activity`."""

    def __init__(
        self, lost_ns: Sequence[tuple[int, int]], activity: Activity, recorded: Mapping[str, Sequence[str]]
    ) -> None:
        """`lost_ns` is as in `LineTimer`, and `recorded` has the row of each execution, by op type."""
        self._activity, self._recorded, self._origin_ns = activity, recorded, lost_ns[0][0]
        self._moments, self._lost = (np.array(lost_ns) - (self._origin_ns, 0)).T.astype(float)
        self._ops = sorted(activity.ops, key=lambda span: span.start_ns)
        self._op_starts = [span.start_ns for span in self._ops]
        self._in_ops = self._own_clock_s(union(each for each in self._ops if recorded.get(each.op_type)))

    def _own_clock_s(self, periods: Any) -> Any:
        """The start and the end of each period, on a clock that stands still while other programs have the core."""
        moments = np.array(periods, np.int64).reshape(-1, 2) - self._origin_ns
        return (moments - np.interp(moments, self._moments, self._lost)) / 1e9

    def _own_time_s(self, periods: Any) -> list[float]:
        return list(np.diff(self._own_clock_s(periods))[:, 0].tolist())

    def lines(self, periods: Any, sites: Sequence[Site]) -> Iterator[tuple[Site, float, float]]:
        """Each site of these steps, with its time outside ops, and the most that tracing can have added."""
        ends = self._own_clock_s(periods)
        if len(self._in_ops):
            lengths = np.diff(self._in_ops)
            ends -= np.interp(ends, self._in_ops.ravel(), (np.cumsum(lengths)[:, None] - lengths * (1, 0)).ravel())
        spent_s, added_s = defaultdict[Site, float](float), defaultdict[Site, float](float)
        for site, step_s in zip(sites, np.diff(ends)[:, 0].tolist(), strict=True):
            if step_s > (_OWN_STEP_S if site.line in (None, WAITING) else 0):
                spent_s[site] += step_s
                added_s[site] += min(step_s, _MAX_COST_OF_A_STEP_S)
        return ((site, spent_s[site], added_s[site]) for site in spent_s)

    def run(self, start_ns: int, end_ns: int, *, with_spans: bool) -> ProfiledCall:
        """The ops and kernels of one call."""
        own = self._ops[bisect.bisect_left(self._op_starts, start_ns) : bisect.bisect(self._op_starts, end_ns)]
        rows, run = _rows_of(own, self._recorded), ProfiledCall(self._own_time_s([(start_ns, end_ns)])[0])
        spent = self._own_time_s([(span.start_ns, span.end_ns - span.waited_ns) for span in rows])
        for (span, row), spent_s in zip(rows.items(), spent, strict=True):
            run.host_s[row] += spent_s
            run.events[row] += span.events
        kernels = [each for each in self._activity.kernels if start_ns <= each.launched_ns <= end_ns]
        for kernel in kernels:
            run.kernel_s[_row_of(kernel, rows), kernel.name] += (kernel.end_ns - kernel.start_ns) / 1e9
        if self._activity.sees_kernels:
            run.device_s = sum(end - start for start, end in union(kernels)) / 1e9

        def placed(row: str, span: OpSpan | Kernel, thread: int, stream: int | None = None) -> Placed:
            return Placed(row, (span.start_ns - start_ns) / 1e9, (span.end_ns - span.start_ns) / 1e9, thread, stream)

        if with_spans:
            run.placed = [placed(row, span, span.thread) for span, row in rows.items()]
            run.placed += [placed(_row_of(each, rows) or each.name, each, 0, each.stream) for each in kernels]
            run.placed.sort(key=lambda each: each.start_s)
        return run


def _row_of(kernel: Kernel, rows: Mapping[OpSpan, str]) -> str:
    return rows.get(kernel.op, "") if kernel.op else ""
