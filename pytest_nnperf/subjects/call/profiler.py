"""Time per op and per Python function. It explains a verdict but never decides one, since tracing slows a call."""

from __future__ import annotations

import linecache
import pickle
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ...core.results import Frame, Op, Profile, Result, Span, quantile
from ..base import PROFILER_WARMUP_RUNS
from ..paths import portable_path
from .recording import Event, Recording
from .sessions import GraphRun, model_key
from .watching import Recorder

_MIN_SHARE = 0.001
"""The fraction of a run's time that a function needs to get a row of its own."""
_REST = "(other Python)"


class _Execution(NamedTuple):
    row: str
    start_s: float | None
    """When it started. It is None for a function, whose time is not contiguous."""
    spent_s: float


@dataclass
class Trace:
    """The profiled runs of a call, which a runner passes to its subject, perhaps from a worker. Rows go by name."""

    rows: dict[str, Op] = field(default_factory=dict)
    runs: list[list[_Execution]] = field(default_factory=list)

    def add(self, recording: Recording, recorder: Recorder) -> None:
        assert recording.functions
        rows, run = recorder.rows(recording), list[_Execution]()
        graph_runs = [event.graph for event in recording.events if event.graph]
        for event, first in zip(recording.events, rows.of_events, strict=True):
            if event.graph and rows.ops[first].op_type != event.op.op_type:
                profiled = recorder.graphs.profile(_run_to_profile(event.graph, graph_runs))
                run += self._split_among_nodes(event, profiled, rows.ops[first:])
            else:
                op = rows.ops[first]
                self.rows[op.name] = replace(op, kernel=op.op_type)
                run.append(_Execution(op.name, *event.moment))
        for code, spent_s in recording.functions.spent_s().items():
            row = _function_row(code, recording.functions.calls[code], recorder.root)
            self.rows[row.name] = row
            run.append(_Execution(row.name, None, spent_s))
        self.runs.append(run)

    def _split_among_nodes(self, event: Event, profiled: Result | None, ops: Sequence[Op]) -> Iterator[_Execution]:
        """Divides a session's time among its nodes, in the proportions of its graph's profile."""
        total_s = sum(op.time_s or 0.0 for op in profiled.rows) if profiled else 0.0
        if not (profiled and total_s):
            row = Op.extra_row("unattributed", "(unattributed InferenceSession)", "InferenceSession")
            self.rows[row.name] = row
            yield _Execution(row.name, *event.moment)
            return
        start_s = event.moment.start_s
        for index, op in enumerate(profiled.rows):
            name = ops[index].name if op.kind == "op" else op.name
            if op.kind != "unused":
                self.rows[name] = replace(op, name=name)
            if spent_s := (op.time_s or 0.0) / total_s * event.moment.spent_s:
                yield _Execution(name, start_s, spent_s)
                start_s += spent_s

    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self))


def _run_to_profile(run: GraphRun, runs: Sequence[GraphRun]) -> GraphRun:
    """The run whose profile represents `run`: its model's first or last, as a loop may change shapes at every step."""
    own = [each for each in runs if model_key(each.session) == model_key(run.session)]
    return run if run.key == own[0].key else own[-1]


def _function_row(code: CodeType | None, calls: int, root: Path) -> Op:
    if code is None:
        return replace(Op.extra_row("python", _REST, "Python"), calls=1)
    file, line = portable_path(code.co_filename, root), code.co_firstlineno
    source, frame = f"{file}:{line}", Frame(file, line, code.co_name, linecache.getline(code.co_filename, line).strip())
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return replace(Op.extra_row("python", f"{name} ({source})", "Python", source=source, stack=(frame,)), calls=calls)


def _timed(op: Op, seen: Op, times: Sequence[float], skipped: int, start_s: float | None) -> Op:
    """The op with its times. `time_s` is the lower quartile over the runs, which noise moves far less than the mean."""
    time_s, on_cpu = quantile(times[skipped:], 0.25), seen.device in (None, "cpu")
    return replace(
        op,
        time_s=time_s,
        cpu_time_s=time_s if on_cpu else 0.0,
        accelerator_time_s=0.0 if on_cpu else time_s,
        mean_time_s=statistics.fmean(times[skipped:]),
        first_time_s=times[0],
        start_s=start_s,
        device=seen.device,
        kernel=seen.kernel,
        fused_into=seen.fused_into,
    )


def _target_rows(trace: Trace, counts: Result, times: dict[str, list[float]]) -> dict[str, Op]:
    """Maps each name in the trace to the row that is charged with its time."""
    counted = {op.name: op for op in counts.ops}
    least_s = _MIN_SHARE * sum(map(statistics.fmean, times.values()))
    targets = {}
    for name, seen in trace.rows.items():
        if seen.kind == "op":  # An op that was not counted came from a rare branch, or from another device's kernels.
            targets[name] = counted.get(name) or Op.extra_row(
                "unattributed", f"(unattributed {seen.op_type})", seen.op_type
            )
        elif seen.kind == "python" and statistics.fmean(times[name]) < least_s:
            targets[name] = _function_row(None, 1, Path())
        else:
            targets[name] = seen
    return targets


def _times_by_row(trace: Trace, row_of: Any) -> defaultdict[str, list[float]]:
    times: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(trace.runs))
    for index, run in enumerate(trace.runs):
        for execution in run:
            times[row_of(execution.row)][index] += execution.spent_s
    return times


def with_op_times(counts: Result, path: Path) -> Result:
    trace: Trace = pickle.loads(path.read_bytes())
    skipped = min(PROFILER_WARMUP_RUNS, len(trace.runs) - 1)
    targets = _target_rows(trace, counts, _times_by_row(trace, str))
    times = _times_by_row(trace, lambda name: targets[name].name)
    starts = {targets[each.row].name: each.start_s for each in reversed(trace.runs[-1])}
    seen = {target.name: trace.rows[name] for name, target in targets.items()}
    extra = {op.name: replace(op, calls=op.calls or 1) for op in targets.values() if op.kind != "op"}
    rows = [
        _timed(op, seen.get(op.name, op), times[op.name], skipped, starts.get(op.name))
        for op in (*counts.ops, *extra.values())
    ]
    positions = {op.name: index for index, op in enumerate(rows)}
    unattributed_s = sum(op.time_s or 0.0 for op in rows if op.kind == "unattributed")
    profile = Profile(
        run_s=tuple(sum(each.spent_s for each in run) for run in trace.runs[skipped:]),
        kernels=dict(sorted(Counter(op.kernel for op in rows if op.kernel).items())),
        glue=tuple(rows[len(counts.ops) :]),
        attributed=1 - unattributed_s / (sum(op.time_s or 0.0 for op in rows) or 1),
        steps=tuple(
            tuple(
                Span(positions[targets[row].name], start_s, spent_s, spent_s, None, 0)
                for row, start_s, spent_s in run
                if start_s is not None
            )
            for run in trace.runs[skipped:]
        ),
    )
    return replace(counts, ops=tuple(rows[: len(counts.ops)]), profile=profile)
