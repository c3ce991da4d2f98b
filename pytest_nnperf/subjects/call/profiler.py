"""Time per op and per Python function. It explains a verdict and never makes one, since watching slows a call."""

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
"""Of a run. Quicker functions get no row of their own."""
_REST = "(other Python)"


class _Execution(NamedTuple):
    row: str
    start_s: float | None
    """None for a function, whose time is in pieces."""
    spent_s: float


@dataclass
class Trace:
    """It goes from a runner to its subject, perhaps from a worker. Rows are known by their names."""

    rows: dict[str, Op] = field(default_factory=dict)
    runs: list[list[_Execution]] = field(default_factory=list)

    def add(self, recording: Recording, recorder: Recorder) -> None:
        assert recording.functions
        rows, run = recorder.rows(recording), list[_Execution]()
        graph_runs = [event.graph for event in recording.events if event.graph]
        for event, first in zip(recording.events, rows.of_events, strict=True):
            if event.graph and rows.ops[first].op_type != event.op.op_type:
                profiled = recorder.graphs.profile(_stand_in(event.graph, graph_runs))
                run += self._spread(event, profiled, rows.ops[first:])
            else:
                op = rows.ops[first]
                self.rows[op.name] = replace(op, kernel=op.op_type)
                run.append(_Execution(op.name, *event.moment))
        for code, spent_s in recording.functions.spent_s().items():
            row = _function_row(code, recording.functions.calls[code], recorder.root)
            self.rows[row.name] = row
            run.append(_Execution(row.name, None, spent_s))
        self.runs.append(run)

    def _spread(self, event: Event, profiled: Result | None, ops: Sequence[Op]) -> Iterator[_Execution]:
        """A session's time is shared among its nodes as a profile of its graph shares it."""
        total_s = sum(op.time_s or 0.0 for op in profiled.rows) if profiled else 0.0
        if not (profiled and total_s):
            whole = Op.extra_row("unattributed", "(unattributed InferenceSession)", "InferenceSession")
            self.rows[whole.name] = whole
            yield _Execution(whole.name, *event.moment)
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


def _stand_in(run: GraphRun, runs: Sequence[GraphRun]) -> GraphRun:
    """A loop may have new shapes at each step, so only a model's first and last are profiled."""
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
    """A row's time is its lower quartile over the runs, which noise moves far less than the mean."""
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


def _homes(trace: Trace, counts: Result, times: dict[str, list[float]]) -> dict[str, Op]:
    """The row that takes the time of each name in the trace."""
    counted = {op.name: op for op in counts.ops}
    least_s = _MIN_SHARE * sum(map(statistics.fmean, times.values()))
    homes = {}
    for name, seen in trace.rows.items():
        if seen.kind == "op":  # One that was not counted came from a rare branch, or from another device's kernels.
            homes[name] = counted.get(name) or Op.extra_row(
                "unattributed", f"(unattributed {seen.op_type})", seen.op_type
            )
        elif seen.kind == "python" and statistics.fmean(times[name]) < least_s:
            homes[name] = _function_row(None, 1, Path())
        else:
            homes[name] = seen
    return homes


def _times_by_row(trace: Trace, row_of: Any) -> defaultdict[str, list[float]]:
    times: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(trace.runs))
    for index, run in enumerate(trace.runs):
        for execution in run:
            times[row_of(execution.row)][index] += execution.spent_s
    return times


def with_op_times(counts: Result, path: Path) -> Result:
    trace: Trace = pickle.loads(path.read_bytes())
    skipped = min(PROFILER_WARMUP_RUNS, len(trace.runs) - 1)
    homes = _homes(trace, counts, _times_by_row(trace, str))
    times = _times_by_row(trace, lambda name: homes[name].name)
    starts = {homes[each.row].name: each.start_s for each in reversed(trace.runs[-1])}
    seen = {home.name: trace.rows[name] for name, home in homes.items()}
    extra = {home.name: replace(home, calls=home.calls or 1) for home in homes.values() if home.kind != "op"}
    rows = [
        _timed(op, seen.get(op.name, op), times[op.name], skipped, starts.get(op.name))
        for op in (*counts.ops, *extra.values())
    ]
    positions = {op.name: index for index, op in enumerate(rows)}
    lost_s = sum(op.time_s or 0.0 for op in rows if op.kind == "unattributed")
    profile = Profile(
        run_s=tuple(sum(each.spent_s for each in run) for run in trace.runs[skipped:]),
        kernels=dict(sorted(Counter(op.kernel for op in rows if op.kernel).items())),
        glue=tuple(rows[len(counts.ops) :]),
        attributed=1 - lost_s / (sum(op.time_s or 0.0 for op in rows) or 1),
        steps=tuple(
            tuple(
                Span(positions[homes[row].name], start_s, spent_s, spent_s, None, 0)
                for row, start_s, spent_s in run
                if start_s is not None
            )
            for run in trace.runs[skipped:]
        ),
    )
    return replace(counts, ops=tuple(rows[: len(counts.ops)]), profile=profile)
