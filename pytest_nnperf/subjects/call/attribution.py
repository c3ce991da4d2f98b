"""Dividing the time of each call among its ops, its kernels and its lines of Python. Nothing here runs anything."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .activity import Activity, Kernel, OpSpan, union
from .sampler import Line, Reading

_MAX_COST_OF_AN_EVENT_S, _MIN_KEPT = 3e-6, 0.25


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
    python_s: float
    """The time outside ops."""
    host_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    events: Counter[str] = field(default_factory=Counter)
    """See `OpSpan.events`."""
    kernel_s: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """By row and kernel. The row is empty if no op launched it."""
    device_s: float | None = None
    """For how long any kernel ran. Streams overlap, so this is less than their sum."""
    ticks: Mapping[Line | None, float] = field(default_factory=dict)
    """How often the timer found each line running outside an op."""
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
    """One session of the profiler and the sampler. `recorded` has the row of each execution, by op type."""

    def __init__(
        self,
        readings: Sequence[Reading],
        ticks_ns: range,
        activity: Activity,
        recorded: Mapping[str, Sequence[str]],
    ) -> None:
        self._readings, self._ticks_ns, self._activity, self._recorded = readings, ticks_ns, activity, recorded
        self._times = [each.at_ns for each in readings]
        self._offsets = np.array([at_ns - self._times[0] for at_ns in self._times], float)
        self._own_s = np.cumsum([each.own_s for each in readings])
        self._ops = sorted(activity.ops, key=lambda span: span.start_ns)
        self._op_starts = [span.start_ns for span in self._ops]

    def _own_time_s(self, periods: Sequence[tuple[int, int]]) -> list[float]:
        """The length of each period, without what other programs took from it."""
        ends = np.array([[at_ns - self._times[0] for at_ns in each] for each in periods], float).reshape(-1, 2)
        return list(map(float, np.diff(np.interp(ends, self._offsets, self._own_s))[:, 0]))

    def _ticks(self, start_ns: int, end_ns: int, in_ops: Sequence[tuple[int, int]]) -> dict[Line | None, float]:
        """A signal waits for native code to return, so one sample may answer for many ticks."""
        found, starts, ticks = defaultdict[Line | None, float](float), [start for start, _ in in_ops], self._ticks_ns
        for at_ns in ticks[bisect.bisect(ticks, start_ns) : bisect.bisect(ticks, end_ns)]:
            op, index = bisect.bisect(starts, at_ns) - 1, bisect.bisect_left(self._times, at_ns)
            reading = self._readings[index]
            if reading.is_sample and not (op >= 0 and at_ns < in_ops[op][1]):
                found[reading.line] += min(reading.own_s * 1e9 / max(reading.at_ns - self._times[index - 1], 1), 1)
        return found

    def run(self, start_ns: int, end_ns: int, *, with_spans: bool) -> ProfiledCall:
        own = self._ops[bisect.bisect_left(self._op_starts, start_ns) : bisect.bisect(self._op_starts, end_ns)]
        rows = _rows_of(own, self._recorded)
        in_ops, (total_s,) = union(rows), self._own_time_s([(start_ns, end_ns)])
        run = ProfiledCall(
            total_s, max(total_s - sum(self._own_time_s(in_ops)), 0.0), ticks=self._ticks(start_ns, end_ns, in_ops)
        )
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


def without_overhead(times: Mapping[str, float], events: Mapping[str, float], total_s: float) -> dict[str, float]:
    """Times that add up to `total_s`, which is the call's time with no profiler.

    The profiler's cost comes off the rows in proportion to their events. Any other difference is spread evenly.
    """
    excess_s = max(sum(times.values()) - total_s, 0.0)
    per_event_s = min(excess_s / (sum(events.values()) or 1), _MAX_COST_OF_AN_EVENT_S)
    lessened = {
        row: max(time_s - per_event_s * events.get(row, 0), _MIN_KEPT * time_s) for row, time_s in times.items()
    }
    factor = total_s / (sum(lessened.values()) or 1)
    return {row: time_s * factor for row, time_s in lessened.items()}
