"""Reading the runtime's profile: kernel events, grouped by run, with nesting resolved."""

from __future__ import annotations

import bisect
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....core.results import Shape
from ..counting.control import Execution, Observed
from ..model import dtypes
from ..model.emit import ARGUMENT_TAG, NODE_TAG, SUBGRAPH_RUN_TAG
from ..model.roles import WITH_SUBGRAPHS

_SUFFIX = "_kernel_time"
_SERIAL_NUMBERS = re.compile(r"(_[0-9]+)+$")
_TYPES = {name: code for code, name in dtypes.NAMES.items()} | {"float": dtypes.FLOAT}
_TYPES["double"] = _TYPES["float64"]


@dataclass(slots=True, eq=False)
class KernelEvent:
    """One execution of a kernel. Times are in microseconds."""

    name: str
    start: int
    duration: int
    thread: int
    args: dict[str, Any]
    parent: KernelEvent | None = None
    nested: int = 0
    device_time: float | None = None

    @property
    def op_type(self) -> str:
        """The op type without the serial numbers that a compiling provider adds, which differ in each session."""
        return _SERIAL_NUMBERS.sub("", str(self.args.get("op_name", "")))


@dataclass
class TracedRun:
    start: int
    duration: int
    events: list[KernelEvent] = field(default_factory=list)


def read(path: Path) -> list[TracedRun]:
    """Reads and deletes a trace, and returns its complete runs. Recording stops silently after a million events."""
    entries = json.loads(path.read_bytes(), strict=False)
    path.unlink()
    return parse(entries)


def parse(entries: list[dict[str, Any]]) -> list[TracedRun]:
    runs = sorted(
        (TracedRun(e["ts"], e["dur"]) for e in entries if e["name"] == "model_run"), key=lambda run: run.start
    )
    starts = [run.start for run in runs]
    events: list[KernelEvent] = []
    latest: dict[str, KernelEvent] = {}
    for entry in entries:
        name, args = entry["name"], entry.get("args", {})
        if entry.get("cat") == "Node" and name.endswith(_SUFFIX):
            latest[name] = KernelEvent(name.removesuffix(_SUFFIX), entry["ts"], entry["dur"], entry["tid"], args)
            events.append(latest[name])
        elif entry.get("cat") == "Kernel" and (host := latest.get(args.get("parent_name", ""))):
            host.device_time = (host.device_time or 0) + entry["dur"]  # CUDA lists each after its host event.
    events.sort(key=lambda event: (event.start, -event.duration))
    open_events: dict[int, list[KernelEvent]] = {}
    for event in events:
        stack = open_events.setdefault(event.thread, [])
        while stack and event.start + event.duration > stack[-1].start + stack[-1].duration:
            stack.pop()
        if stack and stack[-1].op_type in WITH_SUBGRAPHS:
            event.parent = stack[-1]
            event.parent.nested += event.duration
        stack.append(event)
        position = bisect.bisect_right(starts, event.start) - 1
        if position >= 0 and event.start <= runs[position].start + runs[position].duration:
            runs[position].events.append(event)
    _add_webgpu_times(entries, runs)
    return runs


def _add_webgpu_times(entries: list[dict[str, Any]], runs: list[TracedRun]) -> None:
    """Sets device times from WebGPU's events. They use another clock, so they are matched by name and order."""
    durations: dict[str, list[float]] = {}
    for entry in entries:
        if entry.get("cat") == "Api" and "&" in entry["name"]:
            durations.setdefault(entry["name"].partition("&")[0], []).append(entry["dur"])
    hosts: dict[str, list[KernelEvent]] = {}
    for event in (event for run in runs for event in run.events if event.name in durations):
        hosts.setdefault(event.name, []).append(event)
    for name, events in hosts.items():
        # A kernel may take several programs. Any that ran only once, to prepare weights, come first.
        each = max(len(durations[name]) // len(events), 1)
        remaining = durations[name]
        for event in reversed(events):
            if remaining:
                event.device_time = sum(remaining[-each:])
                del remaining[-each:]


def observations(run: TracedRun) -> Observed:
    """The value-dependent shapes, branches and trip counts of one unoptimised run."""
    observed: Observed = {}
    for event in run.events:
        if visit := SUBGRAPH_RUN_TAG.fullmatch(event.name):
            observed[int(visit[1])][-1].subgraph_runs[visit[2]] += 1
        elif tag := ARGUMENT_TAG.fullmatch(event.name):
            observed[int(tag[1])][-1].arguments.setdefault(int(tag[2]), []).extend(_outputs(event.args))
        elif tag := NODE_TAG.fullmatch(event.name):
            observed.setdefault(int(tag[1]), []).append(Execution(_outputs(event.args)))
    return observed


def _outputs(details: dict[str, Any]) -> list[tuple[int, Shape]]:
    listed = details.get("output_type_shape", ())
    return [(_TYPES.get(kind.lower(), 0), tuple(shape)) for each in listed for kind, shape in each.items()]
