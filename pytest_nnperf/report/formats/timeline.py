"""A timeline in the Trace Event format, for Perfetto and chrome://tracing."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.results import Result, Span
from ..op_groups import scope_path
from ..options import Options, shapes_text

Event = dict[str, Any]
_US_PER_S = 1e6  # The format's times are in microseconds.
_TICK_S = 1e-6


def _spans(result: Result) -> Sequence[Span]:
    """The spans of the run of median length, or else one span per op from its total time (one tick if untimed)."""
    profile, rows = result.profile, result.rows
    if profile and profile.steps:
        by_length = sorted(range(len(profile.steps)), key=profile.run_s.__getitem__)
        return profile.steps[by_length[len(by_length) // 2]]
    ran = [index for index, op in enumerate(rows) if (op.kernel if profile else op.calls)]
    spans, clock = [], 0.0
    for index in sorted(ran, key=lambda index: rows[index].start_s or 0.0):
        length = rows[index].cpu_time_s or _TICK_S
        spans.append(Span(index, clock, length, length, rows[index].accelerator_time_s, 0))
        clock += length
    return spans


class _Timeline:
    def __init__(self, title: str, result: Result, options: Options, ids: Iterator[int]) -> None:
        self.title, self.result, self.options, self.ids = title, result, options, ids
        self.events: list[Event] = []
        self.processes: dict[str, int] = {}
        self.threads: dict[tuple[str, object], int] = {}
        self.drawn: dict[int, Event] = {}
        started = not options.start
        device_free = 0.0
        for span in _spans(result):
            op = result.rows[span.op]
            started = started or options.starts_at(op.label)
            start = span.start_s * _US_PER_S
            if op.output_shapes and span.stream is None:
                where = {"pid": self._lane("memory", None)["pid"], "ts": start}
                self.events.append({"ph": "C", "name": "live activations", **where, "args": {"bytes": op.live_bytes}})
            deep = options.depth is not None and len(scope_path(op)) > options.depth
            if not started or deep or not options.accounts_for(op) or not options.shows(op.label, [op]):
                continue
            track = span.thread if span.stream is None else f"stream {span.stream}"
            lane = self._lane(op.device or "stored order (not timed)", track)
            self._draw(span.op, lane, start, span.duration_s * _US_PER_S)
            if span.accelerator_s:  # The device has a separate clock, so its kernels are drawn back to back.
                device_free = max(device_free, start)
                length = span.accelerator_s * _US_PER_S
                self._draw(span.op, self._lane(op.device or "", "device queue"), device_free, length)
                device_free += length
        self._keep_longest()
        self._connect()

    def _lane(self, device: str, thread: object) -> Event:
        if device not in self.processes:
            pid = self.processes[device] = next(self.ids)
            name = f"{self.title}: {device}"
            self.events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        lane = {"pid": self.processes[device], "tid": self.threads.get((device, thread), len(self.threads) + 1)}
        if thread is not None and (device, thread) not in self.threads:
            hosts = sum(key[0] == device and not isinstance(key[1], str) for key in self.threads)
            name = thread if isinstance(thread, str) else f"host thread {hosts}"
            self.threads[device, thread] = lane["tid"]
            self.events.append({"ph": "M", "name": "thread_name", **lane, "args": {"name": name}})
        return lane

    def _draw(self, row: int, lane: Event, start: float, length: float) -> None:
        op = self.result.rows[row]
        details = dict(op_type=op.op_type, kernel=op.kernel, shapes=shapes_text(op), flops=op.flops, source=op.source)
        times = {"ts": round(start, 3), "dur": round(length, 3)}
        event = {"ph": "X", "cat": "op", "name": op.label, **lane, **times, "args": details}
        self.events.append(event)
        self.drawn.setdefault(row, event)

    def _keep_longest(self) -> None:
        if self.options.top is not None:
            self.drawn = dict(sorted(self.drawn.items(), key=lambda item: -item[1]["dur"])[: self.options.top])
            names = {event["name"] for event in self.drawn.values()}
            self.events = [event for event in self.events if event["ph"] != "X" or event["name"] in names]

    def _connect(self) -> None:
        """Adds an arrow for each tensor between two drawn ops. A fused op uses the op that it was fused into."""
        ops = self.result.ops
        by_name = {op.name: index for index, op in enumerate(ops)}
        host = {index: by_name.get(op.fused_into or "", index) for index, op in enumerate(ops)}
        edges = {(host.get(source, -1), host[index]): None for index, op in enumerate(ops) for source in op.producers}
        for source, target in edges:
            if source != target and source in self.drawn and target in self.drawn:
                arrow = {"cat": "tensor", "name": "tensor", "id": next(self.ids)}
                for end, event in (({"ph": "s"}, self.drawn[source]), ({"ph": "f", "bp": "e"}, self.drawn[target])):
                    middle = event["ts"] + event["dur"] / 2
                    self.events.append(arrow | end | {"pid": event["pid"], "tid": event["tid"], "ts": middle})


def render(results: Sequence[tuple[str, Result]], options: Options) -> str:
    ids = itertools.count(1)
    events = [event for title, result in results for event in _Timeline(title, result, options, ids).events]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}) + "\n"
