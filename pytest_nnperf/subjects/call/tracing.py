"""Profiling a call. One run is recorded to learn its ops, and others are timed with tools that disturb them little."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core import clocks
from ...core.results import Op, Result
from ..frameworks.onnx_sessions import GraphRun, model_key
from ..runners import PROFILER_WARMUP_RUNS
from . import frameworks
from .activity import Activity
from .attribution import ProfiledCall, Timeline
from .invocation import Invocation
from .line_timer import WAITING, Line, LineChooser, LineTimer, Site, TracedCall
from .recorder import Recorder

_BATCH_S, _MAX_BATCH_CALLS = 0.005, 40
"""A batch holds several short calls, since the first runs with cold caches."""
_BATCH_OPS, _ENOUGH_CALLS = 100, 20
"""Reading an op's events takes far longer than a small op does, so a batch of so many ops and calls ends early."""
OTHER_PYTHON, WAITING_ROW = "(other Python)", "(waiting for queued work)"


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
        rows, graph_runs = recorder.rows(recording), [each.graph for each in recording.events if each.graph]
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
