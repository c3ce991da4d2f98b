"""Time per op, from the runtime's profiler. The profiler slows each op, so these times never decide a verdict."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ....core.errors import NnperfError
from ....core.results import Op, Profile, Result, RowKind, Span
from ....core.timings import quantile
from ....core.units import plural, some_of
from ...runners import PROFILER_WARMUP_RUNS
from ..model import roles
from ..model.emit import NODE_TAG, TENSOR_TAG
from ..model.graph import Model, Node
from ..model.load import read_file
from . import trace
from .devices import OnnxDevice, short_name
from .session import OPTIMIZED_FILE
from .trace import KernelEvent, TracedRun

_TIMES = ("time_s", "cpu_time_s", "accelerator_time_s", "mean_time_s", "first_time_s")
GLUE, UNATTRIBUTED = -1, -2  # Owners of a kernel that the runtime inserted, and of one that matches no node.
_ALWAYS_GLUE = ("Reorder", "Memcpy")
_MOVING_OPS = frozenset({"Transpose", "Reshape", "Cast", "Squeeze", "Unsqueeze", "Identity"})
_PRODUCT_OPS = re.compile("Conv|MatMul|Gemm|Attention|LSTM")
_MAX_SEARCHED_NODES = 64


class Attribution:
    """Maps kernels to nodes. `optimized` is the graph that ran, or None if a compiling provider cannot save it.

    The runtime fuses, renames and inserts nodes. The tags that `emit` gave to nodes and tensors survive in some
    kernel names and on some edges of the optimised graph; from those we walk the original graph to the node that a
    kernel stands for. Each kernel gets one owner, so no time is counted twice.
    """

    def __init__(self, model: Model, ops: Sequence[Op], optimized: Model | None) -> None:
        self._model, self._ops, self._optimized = model, ops, optimized
        self._public = {model.names[tensor]: tensor for tensor in (*model.graph.inputs, *model.graph.outputs)}
        self._from_data = roles.input_dependent(model)
        self._claimed: set[Node] = set()
        self._surviving: set[int] = set()
        self._owners: dict[tuple[str, str], int] = {}
        self._nameless: dict[tuple[str, str], list[int]] = {}
        if optimized is None:
            return
        self._surviving = {anchor for tensor in optimized.producers if (anchor := self._original(tensor, exact=True))}
        parents = {inner: node.name for node in optimized.nodes for g in node.graphs.values() for inner in g.nodes}
        for kernel in optimized.nodes:
            owner = self._find_owner(kernel.name, kernel.op_type, kernel)
            if kernel.origin.name:
                self._owners[parents.get(kernel, ""), kernel.name] = owner
            else:
                self._nameless.setdefault((parents.get(kernel, ""), kernel.op_type), []).append(owner)

    def owner(self, event: KernelEvent) -> int:
        """The number of the kernel's node, or GLUE or UNATTRIBUTED. Call it in the order of execution."""
        parent = event.parent.name if event.parent else ""
        if (parent, event.name) not in self._owners:
            # The pieces of an inlined op have no names. The profile lists them in the saved graph's order.
            pieces = self._nameless.get((parent, event.op_type))
            found = pieces.pop(0) if pieces else self._find_owner(event.name, event.op_type, None)
            self._owners[parent, event.name] = found
        return self._owners[parent, event.name]

    def _original(self, tensor: int, *, exact: bool = False) -> int | None:
        """The original tensor that one of the optimised graph stands for."""
        assert self._optimized
        name = self._optimized.names[tensor]
        tag = TENSOR_TAG.fullmatch(name) if exact else TENSOR_TAG.search(name)
        return int(tag[1]) if tag else self._public.get(name)

    def _results(self, kernel: Node, *, follow: bool) -> list[Node]:
        """The original nodes whose results a kernel yields, or, with `follow`, leads to."""
        assert self._optimized
        pending = [kernel]
        for current in pending:
            anchors = filter(None, map(self._original, filter(None, current.outputs)))
            found = [self._model.producers[anchor] for anchor in anchors if anchor in self._model.producers]
            if found or not follow or len(pending) > _MAX_SEARCHED_NODES:
                return found
            pending += [node for tensor in current.outputs for node, _ in self._optimized.consumers.get(tensor, ())]
        return []

    def _region(self, seeds: Iterable[Node]) -> list[Node]:
        """The seeds and the nodes fused into them, nearest first, back to the tensors that survived optimisation."""
        region = [seed for seed in dict.fromkeys(seeds) if seed not in self._claimed]
        for node in region:
            for tensor in node.inputs:
                producer = self._model.producers.get(tensor)
                is_fused = tensor in self._from_data and tensor not in self._surviving
                has_room = len(region) < _MAX_SEARCHED_NODES
                if producer and is_fused and has_room and producer not in self._claimed and producer not in region:
                    region.append(producer)
        return region

    def _find_owner(self, name: str, op_type: str, kernel: Node | None) -> int:
        model = self._model
        if op_type.startswith(_ALWAYS_GLUE) and not NODE_TAG.fullmatch(name):
            return GLUE
        seeds = [model.nodes[int(number)] for number in NODE_TAG.findall(name)]
        owner = next((seed for seed in seeds if seed.op_type == op_type), None)
        if owner is None:
            if op_type not in _MOVING_OPS:
                tensors = [
                    *map(int, TENSOR_TAG.findall(name)),
                    self._public.get(re.sub(r"(_bn|_mul)?_nchwc.*", "", name), 0),
                ]
                seeds += [model.producers[tensor] for tensor in tensors if tensor in model.producers]
            if kernel:
                seeds += self._results(kernel, follow=not seeds and op_type not in _MOVING_OPS)
            owner = self._best_match(self._region(seeds), op_type)
            if owner is None and op_type in _MOVING_OPS:
                return GLUE
            owner = owner or next(iter(seeds), None)
        if owner is None:
            return UNATTRIBUTED
        self._claimed.add(owner)
        return model.numbers[owner]

    def _best_match(self, region: Sequence[Node], op_type: str) -> Node | None:
        def op(node: Node) -> Op:
            return self._ops[self._model.numbers[node]]

        alike = [node for node in region if node.op_type in (op_type, op_type.removeprefix("QLinear"))]
        if alike or op_type in _MOVING_OPS or not region:
            return next(iter(alike), None)
        if _PRODUCT_OPS.search(op_type) and any(op(node).macs for node in region):
            return max(region, key=lambda node: op(node).macs or 0)
        return max(
            region, key=lambda node: (not op(node).macs, "uantize" not in node.op_type, op(node).elementwise_flops or 0)
        )

    def fused(self) -> dict[int, int]:
        """For each node that does work but has no kernel of its own, the node whose kernel does it."""
        model = self._model
        into = {node: node for node in self._claimed}
        if self._optimized is None:
            return {}
        pending = [node for node in model.nodes if node not in into and not self._from_data.isdisjoint(node.outputs)]
        for node in pending:
            before = (model.producers.get(tensor) for tensor in node.inputs if tensor not in self._surviving)
            if hosts := [into[producer] for producer in before if producer in into]:
                into[node] = max(hosts, key=model.numbers.__getitem__)
        for node in reversed(pending):
            after = (user for t in node.outputs if t not in self._surviving for user, _ in model.consumers.get(t, ()))
            if node not in into and (host := next((into[user] for user in after if user in into), None)):
                into[node] = host
        return {model.numbers[node]: model.numbers[host] for node, host in into.items() if node is not host}


class _RowTime(NamedTuple):
    """The start and the time of one row of the op table in one run."""

    start_s: float = 0.0
    cpu_s: float = 0.0
    accelerator_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.cpu_s + self.accelerator_s


def _device(event: KernelEvent) -> str:
    return short_name(event.args.get("provider", ""))


def with_op_times(model: Model, device: OnnxDevice, counts: Result, trace_file: Path) -> Result:
    runs = trace.read(trace_file)
    if not runs:
        note = "No time per op: one run executes more ops than the runtime's profiler can record."
        return replace(counts, notes=(*counts.notes, note))
    try:
        optimized = read_file(trace_file.with_name(OPTIMIZED_FILE))
    except NnperfError:
        optimized = None
    attribution = Attribution(model, counts.ops, optimized)
    first_run = runs[0].events
    if not device.is_cpu and first_run and all(_device(event) == "cpu" for event in first_run):
        raise NnperfError(
            f"Every op of {counts.model} fell back to the CPU: {device.name} runs none of them. Set device='cpu', or "
            f"check that {device.provider.package} supports the model's ops and types."
        )
    has_device_times = any(event.device_time is not None for run in runs for event in run.events)
    queued = device.provider.queues and not device.is_cpu
    rows, glue_rows = list(counts.ops), dict[tuple[str, int], int]()
    kernels: dict[int, KernelEvent] = {}

    def row_of(event: KernelEvent) -> int:
        row = attribution.owner(event)
        if row < 0:
            if (event.op_type, row) not in glue_rows:
                glue_rows[event.op_type, row] = len(rows)
                kind: RowKind = "unattributed" if row == UNATTRIBUTED else "runtime"
                rows.append(Op.extra_row(kind, f"({kind} {event.op_type})", event.op_type))
            row = glue_rows[event.op_type, row]
        if row not in kernels or event.duration > kernels[row].duration:
            kernels[row] = event
        return row

    steps = [_spans(run, list(map(row_of, run.events)), has_device_times) for run in runs]
    skipped = min(PROFILER_WARMUP_RUNS, len(runs) - 1)
    sums = [_by_row(spans) for spans in steps]
    for row, event in kernels.items():
        # Without device events, the host's time in a queued kernel says nothing about what the op costs.
        unknown = queued and _device(event) != "cpu" and not has_device_times
        rows[row] = _timed(rows[row], event, [step.get(row) for step in sums], skipped, unknown)
        if row >= len(counts.ops):
            rows[row] = replace(rows[row], calls=sum(span.op == row for span in steps[-1]))
    fused = attribution.fused()
    hidden = any(op.kind == "unattributed" for op in rows) or (queued and not has_device_times)
    for row, op in enumerate(counts.ops):
        if row not in kernels:
            host = rows[fused[row]] if row in fused else None
            zero = None if hidden and op.op_type != "Constant" and (host is None or host.time_s is None) else 0.0
            times: dict[str, Any] = dict.fromkeys(_TIMES, zero)
            rows[row] = replace(op, **times, fused_into=host.name, device=host.device) if host else replace(op, **times)
    kernel_s = [(op.cpu_time_s or 0.0) + (op.accelerator_time_s or 0.0) for op in rows]
    unattributed_s = sum(spent for op, spent in zip(rows, kernel_s, strict=True) if op.kind == "unattributed")
    summary = Profile(
        run_s=tuple(run.duration / 1e6 for run in runs[skipped:]),
        kernels=dict(sorted(Counter(kind for _, kind in {(e.name, e.op_type) for e in first_run}).items())),
        glue=tuple(rows[len(counts.ops) :]),
        attributed=1 - unattributed_s / (sum(kernel_s) or 1),
        arena_peak_bytes=arena_peak(
            [event for run in runs for event in run.events if _device(event) == device.provider.name]
        ),
        steps=tuple(steps[skipped:]),
    )
    notes = _placement_notes(device.name, rows, queued and not has_device_times) if not device.is_cpu else []
    return replace(counts, ops=tuple(rows[: len(counts.ops)]), profile=summary, notes=(*counts.notes, *notes))


def _spans(run: TracedRun, rows: Sequence[int], has_device_times: bool) -> tuple[Span, ...]:
    spans, backlog = [], 0.0
    for event, row in zip(run.events, rows, strict=True):
        host = float(max(event.duration - event.nested, 0))
        if event.op_type == "MemcpyToHost":  # It waits for all the work queued so far, which is counted already.
            host, backlog = max(host - backlog, 0), 0
        backlog += event.device_time or 0
        on_device = (event.device_time or 0) / 1e6 if has_device_times else None
        spans.append(
            Span(row, (event.start - run.start) / 1e6, event.duration / 1e6, host / 1e6, on_device, event.thread)
        )
    return tuple(spans)


def _by_row(spans: Sequence[Span]) -> dict[int, _RowTime]:
    totals: dict[int, _RowTime] = {}
    for span in spans:
        so_far = totals.get(span.op, _RowTime(span.start_s))
        accelerator_s = so_far.accelerator_s + (span.accelerator_s or 0.0)
        totals[span.op] = _RowTime(so_far.start_s, so_far.cpu_s + span.cpu_s, accelerator_s)
    return totals


def _timed(op: Op, kernel: KernelEvent, runs: Sequence[_RowTime | None], skipped: int, unknown: bool) -> Op:
    """The op with its times set. `time_s` uses lower quartiles over runs, which noise moves less than the mean."""
    warm = [run or _RowTime() for run in runs[skipped:]]
    cpu_s = quantile((run.cpu_s for run in warm), 0.25)
    accelerator_s = quantile((run.accelerator_s for run in warm), 0.25)
    starts = [run.start_s for run in runs[skipped:] if run]
    op = replace(
        op, device=_device(kernel), kernel=kernel.op_type, start_s=statistics.fmean(starts) if starts else None
    )
    if unknown:
        return replace(op, cpu_time_s=None if kernel.op_type.startswith("Memcpy") else cpu_s)
    return replace(
        op,
        time_s=cpu_s + accelerator_s,
        cpu_time_s=cpu_s,
        accelerator_time_s=accelerator_s,
        mean_time_s=statistics.fmean(run.total_s for run in warm),
        first_time_s=runs[0].total_s if runs[0] else 0.0,
    )


def arena_peak(events: Sequence[KernelEvent]) -> int | None:
    """The most bytes in use in the runtime's arena, beyond what it held before the first op. From onnxruntime 1.28."""
    figures = [event.args for event in events if "mem_bytes_in_use" in event.args]
    if not figures:
        return None
    first = {key: int(value) for key, value in figures[0].items() if key.startswith("mem_")}
    base = first["mem_bytes_in_use"] - first["mem_in_use_delta"]
    in_use = max(int(each["mem_bytes_in_use"]) for each in figures)
    high_water = max(int(each["mem_in_use_peak"]) for each in figures)
    # The high-water mark includes scratch space, but may date from loading the weights. It does not if it rose after
    # the first op, or if it is above all that the arena held before that op.
    held_before = first["mem_arena_held"] - first["mem_arena_held_delta"]
    is_from_runs = high_water > min(first["mem_in_use_peak"], held_before)
    return (max(in_use, high_water) if is_from_runs else in_use) - base


def _placement_notes(device: str, rows: Sequence[Op], no_device_times: bool) -> list[str]:
    notes = []
    left = [op.name for op in rows if op.device == "cpu" and op.kernel and op.kind != "runtime"]
    if left:
        notes.append(f"{plural(len(left), 'op')} ran on the CPU, not on {device}: {some_of(left)}")
    if copies := [f"{op.calls} {op.op_type}" for op in rows if op.op_type.startswith("Memcpy")]:
        notes.append(f"Copies between host and device inside the graph: {', '.join(copies)}.")
    if no_device_times:
        notes.append(
            f"This onnxruntime build reports no device events for {device}, so accelerator time per op is unknown."
        )
    return notes
