"""Profiling a call. One run is recorded to learn its ops, and others are timed with tools that disturb them little."""

from __future__ import annotations

import contextlib
import linecache
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.results import Frame, Op, Result
from ..paths import portable_path
from ..runners import PROFILER_WARMUP_RUNS
from . import frameworks
from .activity import Activity
from .attribution import ProfiledCall, Timeline
from .invocation import Invocation
from .recording import Event
from .sampler import WAITING, Line, LineChooser, Sampler
from .sessions import GraphRun, model_key
from .watching import Recorder

_BATCH_S, _MAX_BATCH_CALLS = 0.02, 200
"""A batch holds several short calls, so that the sampler meets them."""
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
    line_rows: dict[Line | None, str] = field(default_factory=dict)
    ops_by_line: Counter[str] = field(default_factory=Counter)
    """How many ops each line's row starts in one call."""
    untimed: set[str] = field(default_factory=set)
    """The ops whose framework gives no time for them."""


def _run_to_profile(run: GraphRun, runs: Sequence[GraphRun]) -> GraphRun:
    """The run whose profile represents `run`: its model's first or last, as a loop may change shapes at every step."""
    own = [each for each in runs if model_key(each.session) == model_key(run.session)]
    return run if run.key == own[0].key else own[-1]


def _line_row(line: Line | None, root: Path) -> Op:
    if line is None or line == WAITING:
        return Op.extra_row("python", WAITING_ROW if line else OTHER_PYTHON, "Python")
    file, text = portable_path(line.file, root), linecache.getline(line.file, line.number).strip()
    source, frame = f"{file}:{line.number}", Frame(file, line.number, line.function, text)
    return Op.extra_row("python", f"{line.function} ({source})", "Python", source=source, stack=(frame,))


class Tracer:
    def __init__(self, call: Invocation, recorder: Recorder, device: str, timed_modules: Sequence[str]) -> None:
        """It runs the call once."""
        self._call, self._root, self._device, self._chooser = call, recorder.root, device, LineChooser(timed_modules)
        self.trace, self._recorded = Trace(), defaultdict[str, list[str]](list)
        recording = recorder.record(call)
        rows, graph_runs = recorder.rows(recording), [each.graph for each in recording.events if each.graph]
        self._frameworks = {each.framework for each in recording.events}
        launchers = Counter[tuple[str, int]]()
        for event, first in zip(recording.events, rows.of_events, strict=True):
            op = rows.ops[first]
            if event.graph and op.op_type != event.op.op_type:
                run = _run_to_profile(event.graph, graph_runs)
                name = self._add_session(
                    f"session {first} {hash(run.key)}", recorder.graphs.profile(run), rows.ops[first:]
                )
            else:
                self.trace.rows[name := op.name] = replace(op, device=event.op.device)
            if not frameworks.REGISTRY[event.framework].times_ops:
                self.trace.untimed.add(name)
            self._recorded[event.op.op_type].append(name)
            launchers[self._line_of(event)] += 1
        self._launchers = launchers

    def _line_of(self, event: Event) -> tuple[str, int]:
        inner = max(
            reversed(event.site.places), key=lambda each: self._chooser.rank(each.code.co_filename), default=None
        )
        return (
            (inner.code.co_filename, inner.line) if inner and self._chooser.rank(inner.code.co_filename) else ("", -1)
        )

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
        sampler, activity, periods = Sampler(self._chooser), Activity(), list[tuple[int, int]]()
        self._call.prepare()
        with contextlib.ExitStack() as stack:
            for each in frameworks.loaded():
                if each.name in self._frameworks or each.can_profile(self._device):
                    stack.enter_context(each.timing_ops(self._recorded.keys(), self._device, activity))
            deadline, most_calls = time.perf_counter() + _BATCH_S, self._most_calls()
            stack.enter_context(sampler.sampling())
            while not periods or (time.perf_counter() < deadline and len(periods) < most_calls):
                if periods:
                    self._call.prepare()
                wait(None)
                start_ns = sampler.mark()
                result, sampler.is_waiting = self._call(), True
                wait(result)
                sampler.is_waiting = False
                del result
                periods.append((start_ns, sampler.mark()))
        ticks = range(sampler.started_ns, periods[-1][1], sampler.period_ns) if sampler.started_ns else range(0)
        timeline = Timeline(sampler.readings, ticks, activity, self._recorded)
        runs = [timeline.run(*period, with_spans=period is periods[-1]) for period in periods]
        self.trace.batches.append(runs)
        for line in {None, *(line for run in runs for line in run.ticks)} - self.trace.line_rows.keys():
            row = _line_row(line, self._root)
            self.trace.rows[row.name], self.trace.line_rows[line] = row, row.name
            self.trace.ops_by_line[row.name] = self._launchers[(line.file, line.number) if line else ("", -1)]
