"""Profiling a call. One run is recorded to learn its ops, and others are timed with tools that disturb them little."""

from __future__ import annotations

import bisect
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core import clocks
from ...core.results import Op, Result
from ..frameworks.onnx_sessions import GraphRun, model_key
from ..runners import PROFILER_WARMUP_RUNS
from . import frameworks
from .invocation import Invocation
from .line_timer import WAITING, Line, LineChooser, LineTimer, Site, TracedCall
from .recorder import Recorder
from .recording import Activity, Kernel, OpSpan

_BATCH_S, _MAX_BATCH_CALLS = 0.003, 25
"""A batch holds several short calls, since the first runs with cold caches."""
_BATCH_OPS, _ENOUGH_CALLS = 100, 20
"""Reading an op's events takes far longer than a small op does, so a batch of so many ops and calls ends early."""
OTHER_PYTHON, WAITING_ROW = "(other Python)", "(waiting for queued work)"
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


def _union(spans: Iterable[OpSpan | Kernel]) -> list[tuple[int, int]]:
    """The disjoint periods, in order, that at least one of the spans covers."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted((span.start_ns, span.end_ns) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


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
        self._in_ops = self._own_clock_s(_union(span for span in self._ops if recorded.get(span.op_type)))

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
        kernels = [kernel for kernel in self._activity.kernels if start_ns <= kernel.launched_ns <= end_ns]
        for kernel in kernels:
            run.kernel_s[_row_of(kernel, rows), kernel.name] += (kernel.end_ns - kernel.start_ns) / 1e9
        if self._activity.sees_kernels:
            run.device_s = sum(end - start for start, end in _union(kernels)) / 1e9

        def placed(row: str, span: OpSpan | Kernel, thread: int, stream: int | None = None) -> Placed:
            return Placed(row, (span.start_ns - start_ns) / 1e9, (span.end_ns - span.start_ns) / 1e9, thread, stream)

        if with_spans:
            run.placed = [placed(row, span, span.thread) for span, row in rows.items()]
            run.placed += [placed(_row_of(each, rows) or each.name, each, 0, each.stream) for each in kernels]
            run.placed.sort(key=lambda span: span.start_s)
        return run


def _row_of(kernel: Kernel, rows: Mapping[OpSpan, str]) -> str:
    return rows.get(kernel.op, "") if kernel.op else ""


@dataclass
class Trace:
    """The profiled runs of a call, which a runner passes to its subject, perhaps from a worker. Rows go by name."""

    rows: dict[str, Op] = field(default_factory=dict)
    batches: list[list[ProfiledCall]] = field(default_factory=list)
    shares: dict[str, list[tuple[str, float]]] = field(default_factory=dict)
    """For each run of an onnxruntime session, the rows of its nodes, with their shares of its time."""
    ops_by_line: Counter[str] = field(default_factory=Counter)
    """How many ops each line's row starts in one call."""
    untimed: set[str] = field(default_factory=set)
    """The ops whose framework gives no time for them."""


def _run_to_profile(run: GraphRun, runs: Sequence[GraphRun]) -> GraphRun:
    """The run whose profile represents `run`: its model's first or last, as a loop may change shapes at every step."""
    own = [each for each in runs if model_key(each.session) == model_key(run.session)]
    return run if run.key == own[0].key else own[-1]


def _line_row(stack: Sequence[Line], calls: int | None, root: Path) -> Op:
    """The row of the last line of the stack. `calls` is how often its function is called."""
    if not stack or stack[-1] == WAITING:
        return Op.extra_row("python", WAITING_ROW if stack else OTHER_PYTHON, "Python")
    frames = tuple(line.frame(root) for line in stack)
    source = f"{frames[-1].file}:{frames[-1].line}"
    name = f"{frames[-1].function} ({source})"
    return Op.extra_row("python", name, "Python", source=source, stack=frames, function_calls=calls)


class Tracer:
    def __init__(self, call: Invocation, recorder: Recorder, device: str, timed_modules: Sequence[str]) -> None:
        """It runs the call once."""
        self._call, self._root, self._device, self._chooser = call, recorder.root, device, LineChooser(timed_modules)
        self.trace, self._recorded = Trace(), defaultdict[str, list[str]](list)
        recording = recorder.record(call)
        rows, graph_runs = recorder.rows(recording), [event.graph for event in recording.events if event.graph]
        self._frameworks = set[str]()
        self._launchers, self._line_rows = Counter[object](), dict[object, str]()
        for event, first in zip(recording.events, rows.of_events, strict=True):
            op = rows.ops[first]
            if event.graph and op.op_type != event.op.op_type:
                run = _run_to_profile(event.graph, graph_runs)
                profiled = recorder.graphs.profile(run)
                name = self._add_session(f"session {first} {hash(run.key)}", profiled, rows.ops[first:])
            else:
                self.trace.rows[name := op.name] = replace(op, device=event.op.device)
            if frameworks.REGISTRY[event.framework].times_ops:
                self._frameworks.add(event.framework)
            else:
                self.trace.untimed.add(name)
            self._recorded[event.op.op_type].append(name)
            line = self._chooser.choose(event.site.lines())
            self._launchers[line and line[:2]] += 1
        self.trace.rows[OTHER_PYTHON] = _line_row((), None, self._root)

    def _add_session(self, name: str, profiled: Result | None, ops: Sequence[Op]) -> str:
        """Divides a session's time among its nodes, in the proportions of its graph's profile."""
        if name in self.trace.shares:
            return name
        total_s = sum(op.time_s or 0.0 for op in profiled.rows) if profiled else 0.0
        if not (profiled and total_s):
            row = Op.extra_row("unattributed", "(unattributed InferenceSession)", "InferenceSession")
            self.trace.rows[row.name] = row
            return row.name
        nodes = [replace(op, name=ops[at].name) if op.kind == "op" else op for at, op in enumerate(profiled.rows)]
        self.trace.rows |= {op.name: op for op in nodes if op.kind != "unused"}
        self.trace.shares[name] = [(op.name, op.time_s / total_s) for op in nodes if op.time_s]
        return name

    def _most_calls(self) -> int:
        if len(self.trace.batches) < PROFILER_WARMUP_RUNS:
            return _ENOUGH_CALLS // 4
        timed_ops = sum(name not in self.trace.untimed for names in self._recorded.values() for name in names)
        return max(_BATCH_OPS // timed_ops, _ENOUGH_CALLS) if timed_ops else _MAX_BATCH_CALLS

    def add_batch(self, wait: Callable[[Any], None]) -> None:
        """Profiles one call, or several short ones. `wait` blocks until their queued work is done."""
        activity, calls = Activity(), list[TracedCall]()
        self._call.prepare()
        with contextlib.ExitStack() as stack:
            for framework in frameworks.loaded():
                if framework.name in self._frameworks or framework.can_profile(self._device):
                    stack.enter_context(framework.timing_ops(self._recorded.keys(), self._device, activity))
            deadline, most_calls = clocks.wall_s() + _BATCH_S, self._most_calls()
            timer = stack.enter_context(LineTimer(self._chooser))
            while not calls or (clocks.wall_s() < deadline and len(calls) < most_calls):
                if calls:
                    self._call.prepare()
                wait(None)
                timer.start()
                result = self._call()
                timer.switch(to_waiting=True)
                wait(result)
                timer.switch(to_waiting=False)
                del result
                calls.append(timer.stop())
        shift_ns = max(clocks.epoch_ns() - clocks.wall_ns() for _ in range(3))
        timeline = Timeline([(at + shift_ns, lost) for at, lost in timer.lost_ns], activity, self._recorded)
        if len(self.trace.batches) <= PROFILER_WARMUP_RUNS:
            self._line_rows.clear()  # A warm call may reach a line by another way.
        runs = [self._divided(call, timeline, shift_ns, with_spans=call is calls[-1]) for call in reversed(calls)]
        self.trace.batches.append(runs[::-1])

    def _divided(self, call: TracedCall, timeline: Timeline, shift_ns: int, *, with_spans: bool) -> ProfiledCall:
        """`shift_ns` turns the call's clock into the timeline's."""
        steps = np.array([call.steps[::3], call.steps[1::3]], np.int64).T + shift_ns
        run = timeline.run(call.start_ns + shift_ns, int(steps[-1, 1]), with_spans=with_spans)
        for site, spent_s, tracing_s in sorted(timeline.lines(steps, call.steps[2::3]), key=lambda each: -each[1]):
            run.host_s[name := self._row_of(site, call)] += spent_s
            run.tracing_s[name] += tracing_s
            run.page_faults[name] += call.page_faults[site]
            run.collector_ns[name] += call.collector_ns[site]
        return run

    def _row_of(self, site: Site, call: TracedCall) -> str:
        """The name of a line's row. The row has the callers of the first site that is given, the costliest."""
        if (place := site.line and site.line[:2]) not in self._line_rows:
            while site.caller and site.caller.line and site.caller.line[:2] == place:  # An entry, or a lambda.
                site = site.caller
            row = _line_row(site.stack(), call.entries[id(site.code)] or None, self._root)
            self.trace.rows[row.name], self._line_rows[place] = row, row.name
            self.trace.ops_by_line[row.name] = self._launchers[place]
        return self._line_rows[place]
