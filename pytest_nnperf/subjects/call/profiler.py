"""From a call's trace to a time for each op, kernel and line. It explains a verdict, and never decides one."""

from __future__ import annotations

import math
import pickle
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...core import remarks
from ...core.results import Op, Profile, Result, Span
from ..runners import PROFILER_WARMUP_RUNS
from .tracing import OTHER_PYTHON, WAITING_ROW, Placed, ProfiledCall, Trace

_MIN_SHARE = 0.002
"""The fraction of a call's time that a line needs to get a row of its own."""
_TYPICAL = 1.1
"""A run is typical if it took at most this many times the median."""
_USUAL_SHARE = 0.8
"""Even in a typical run one short line may stall, so a row's usual time leaves out its slowest fifth."""
_EVENTS_AROUND_AN_OP = 2
"""The profiler also records the views and the composite ops that lead to an op, and their cost falls on its line."""
_MAX_COST_OF_AN_EVENT_S, _MIN_KEPT = 3e-6, 0.25
_MAX_TRACING_SHARE = 0.98
"""Tracing never accounts for quite all of a step."""


def without_tracing(times: Mapping[str, float], tracing_s: Mapping[str, float], total_s: float) -> dict[str, float]:
    """Takes the excess over `total_s` off the short steps of Python, since tracing hardly lengthens a long one."""
    share = min(max(sum(times.values()) - total_s, 0.0) / (sum(tracing_s.values()) or 1), _MAX_TRACING_SHARE)
    return {row: time_s - share * tracing_s.get(row, 0.0) for row, time_s in times.items()}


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


def _target(name: str, trace: Trace, counted: Mapping[str, Op]) -> Op:
    """The row for a name in the trace. An op that was not counted came from a rare branch, or from another device."""
    seen = trace.rows[name]
    if seen.kind != "op":
        return seen
    return counted.get(name) or Op.extra_row("unattributed", f"(unattributed {seen.op_type})", seen.op_type)


def _mean(tables: Sequence[Mapping[str, float]], share: float = 1.0) -> dict[str, float]:
    """For each name, the mean of that share of its values which is lowest."""
    names, kept = dict.fromkeys(name for table in tables for name in table), math.ceil(share * len(tables))
    return {name: sum(sorted(table.get(name, 0) for table in tables)[:kept]) / kept for name in names}


def _host_times(runs: Sequence[ProfiledCall], plain_s: float | None, share: float = 1.0) -> dict[str, float]:
    """The mean time of each op, session and line over these runs. `plain_s` is the call's time with no profiler."""
    times = _mean([run.host_s for run in runs], share)
    times = times if any(times.values()) else {OTHER_PYTHON: statistics.fmean(run.total_s for run in runs)}
    return without_tracing(times, _mean([run.tracing_s for run in runs], share), plain_s or 0.0)


class _Rows:
    """The rows of a profile: the counted ops, and then whatever else took time."""

    def __init__(self, trace: Trace, counts: Result, runs: Sequence[ProfiledCall]) -> None:
        self._trace, self._counted = trace, {op.name: op for op in counts.ops}
        self.ops, self.seen = dict(self._counted), dict[str, Op]()
        """`seen` has each op that took time, as the profiled process ran it."""
        times = _host_times(runs, counts.timing.undisturbed_s if counts.timing else None)
        least_s = _MIN_SHARE * sum(times.values())
        lines = (name for name, op in trace.rows.items() if op.kind == "python")
        self._minor = {name for name in lines if times.get(name, 0.0) < least_s}

    def parts(self, name: str) -> Iterator[tuple[str, float]]:
        """The rows that a name in the trace stands for, with their shares."""
        for part, share in self._trace.shares.get(name, [(name, 1.0)]):
            row = _target(OTHER_PYTHON if part in self._minor else part, self._trace, self._counted)
            self.ops.setdefault(row.name, replace(row, calls=row.calls or 1))
            self.seen[row.name] = self._trace.rows[part]
            yield row.name, share

    def of_kernel(self, op: str, kernel: str) -> str:
        if op:
            return next(self.parts(op))[0]
        return self.ops.setdefault(kernel, replace(Op.extra_row("kernel", kernel, "Kernel"), calls=1)).name

    def spread(self, times: Mapping[str, float]) -> defaultdict[str, float]:
        row_times = defaultdict[str, float](float)
        for name, time_s in times.items():
            for row, share in self.parts(name):
                row_times[row] += share * time_s
        return row_times

    def spans(self, placed: Sequence[Placed]) -> Iterator[tuple[str, Placed]]:
        for each in placed:
            if each.stream is not None:
                yield self.of_kernel(each.row if each.row in self._trace.rows else "", each.row), each
                continue
            start_s = each.start_s
            for row, share in self.parts(each.row):
                yield row, each._replace(start_s=start_s, duration_s=share * each.duration_s)
                start_s += share * each.duration_s


def _kernel_times(rows: _Rows, runs: Sequence[ProfiledCall]) -> dict[str, dict[str, float]]:
    by_row = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for run in runs:
        for (op, kernel), spent_s in run.kernel_s.items():
            by_row[rows.of_kernel(op, kernel)][kernel] += spent_s / len(runs)
    return {name: dict(times) for name, times in by_row.items()}


def with_op_times(counts: Result, path: Path) -> Result:
    """On a CPU, the rows add up to the call's time with no profiler. On a device, host and kernels overlap."""
    trace: Trace = pickle.loads(path.read_bytes())
    batches = trace.batches[min(PROFILER_WARMUP_RUNS, len(trace.batches) - 1) :]
    runs = [run for batch in batches for run in batch]
    longest_s = _TYPICAL * statistics.median(run.total_s for run in runs)
    typical, rows, timing = [run for run in runs if run.total_s <= longest_s], _Rows(trace, counts, runs), counts.timing
    device_times = [run.device_s for run in runs if run.device_s is not None]
    events = {**{name: _EVENTS_AROUND_AN_OP * count for name, count in trace.ops_by_line.items()}, **runs[-1].events}

    def host_times(chosen: Sequence[ProfiledCall], plain_s: float | None, share: float) -> defaultdict[str, float]:
        times = _host_times(chosen, plain_s, share)
        if device_times:
            times.pop(WAITING_ROW, None)  # The kernels account for it.
        return rows.spread(without_overhead(times, events, plain_s) if plain_s and not device_times else times)

    usual = host_times(typical, timing.undisturbed_s if timing else None, _USUAL_SHARE)
    mean = host_times(runs, statistics.fmean(timing.steady_samples_s) if timing else None, 1)
    first, kernels = host_times(trace.batches[0][:1], None, 1), _kernel_times(rows, typical)
    faults, collector_ns = _mean([run.page_faults for run in typical]), _mean([run.collector_ns for run in typical])
    steps = [list(rows.spans(batch[-1].placed)) for batch in batches]
    starts = {row: each.start_s for row, each in reversed(steps[-1])}

    def timed(op: Op) -> Op:
        seen, own = rows.seen.get(op.name), kernels.get(op.name, {})
        host_s, device_s = usual[op.name], sum(own.values())
        if op.name in trace.untimed:
            return op
        if seen and seen.accelerator_time_s:  # A node of a session on a device.
            host_s, device_s = 0.0, host_s
        # A session's node has the kernel of its own profile. Any other op that ran is its own kernel.
        kernel = (op.op_type if seen.kind == "op" and seen.time_s is None else seen.kernel) if seen else None
        return replace(
            op,
            time_s=host_s + device_s,
            cpu_time_s=host_s,
            accelerator_time_s=device_s,
            mean_time_s=mean[op.name] + sum(own.values()),
            first_time_s=first[op.name],
            start_s=starts.get(op.name),
            device=seen.device if seen else timing.device if timing and own else None,
            page_faults=round(faults[op.name]) if faults.get(op.name) else None,
            collector_s=collector_ns[op.name] / 1e9 if collector_ns.get(op.name) else None,
            kernel=max(own, key=own.__getitem__) if own else kernel,
            fused_into=trace.rows[op.name].fused_into if op.name in trace.rows else None,
        )

    ops, positions = list(map(timed, rows.ops.values())), {name: index for index, name in enumerate(rows.ops)}
    unattributed_s = sum(op.time_s or 0.0 for op in ops if op.kind == "unattributed")
    profile = Profile(
        run_s=tuple(batch[-1].total_s for batch in batches),
        kernels=dict(sorted(Counter(op.kernel for op in ops if op.kernel).items())),
        glue=tuple(ops[len(counts.ops) :]),
        attributed=1 - unattributed_s / (sum(op.time_s or 0.0 for op in ops) or 1),
        steps=tuple(
            tuple(
                Span(positions[row], x.start_s, x.duration_s, x.duration_s, None, x.thread, x.stream) for row, x in step
            )
            for step in steps
        ),
    )
    if timing and device_times:
        timing = replace(timing, device_s=statistics.median(device_times))
    notes = [remarks.unknown_op_times(trace.rows[each].domain) for each in sorted(trace.untimed)]
    notes = list(dict.fromkeys([*counts.notes, *notes]))
    return replace(counts, ops=tuple(ops[: len(counts.ops)]), profile=profile, timing=timing, notes=tuple(notes))
