"""Running a call once, recording what it executes, and turning that into counts."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.garbage import collector_paused
from ...core.results import Frame, LiveTensor, Op, Result
from ...core.settings import Settings
from ..frameworks.onnx_sessions import model_key
from ..paths import source_of
from . import frameworks
from .invocation import Invocation
from .recording import CallSite, Event, Recording, enter
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from .session_graphs import SessionGraphs

_KEPT_BY_FIRST_CALLS: list[tuple[Callable[[], object], int]] = []
"""See `Recording.kept`."""
_SUMMED = ("macs", "elementwise_flops", "output_bytes", "calls", "host_syncs", "collective_bytes")
_WEIGHTS = ("params", "weight_bytes")
_LARGEST = ("workspace_bytes", "live_bytes")
_LOCATION = ("name", "scope", "source", "stack", "parent", "producers")


def _merged(executions: list[Op]) -> Op:
    """One row with the costs of all executions, the name of the first, and the shapes of the first that ran."""
    first = executions[0]
    if len(executions) == 1:
        return first
    figures: dict[str, Any] = {name: getattr(first, name) for name in _LOCATION}
    figures |= {name: max(getattr(op, name) for op in executions) for name in _LARGEST}
    for name in _SUMMED + _WEIGHTS:
        values = [getattr(op, name) for op in executions]
        figures[name] = None if None in values else sum(values)
    uncounted = next((op.uncounted for op in executions if op.uncounted), None)
    return replace(next((op for op in executions if op.calls), first), **figures, uncounted=uncounted)


class Rows:
    """The rows of a recording. All executions of an op at one call site form one row, with their costs summed."""

    def __init__(self, recording: Recording, graphs: SessionGraphs | None, root: Path) -> None:
        """`graphs` is needed if the call ran an onnxruntime session."""
        self._recording, self._root = recording, root
        self._first_rows: dict[Hashable, int] = {}
        self._executions: list[list[Op]] = []
        self._name_counts: Counter[str] = Counter()
        self._uncharged = dict(recording.weights)
        self._models: dict[Hashable, Result] = {}
        self.notes: list[str] = []
        self._counted = [graphs.count(event.graph) if graphs and event.graph else None for event in recording.events]
        self._has_several_graphs = len({model_key(each.graph.session) for each in recording.events if each.graph}) > 1
        self.of_events = [self._add(*pair) for pair in zip(recording.events, self._counted, strict=True)]
        """The index of each event's row. For a graph, it is the row of its first node."""
        self.ops = list(map(_merged, self._executions))

    def _stack(self, site: CallSite) -> tuple[Frame, ...]:
        return tuple(line.frame(self._root) for line in reversed(site.lines()))

    def _unique(self, name: str) -> str:
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}_{self._name_counts[name] - 1}"

    def _add(self, event: Event, graph: Result | str | None) -> int:
        if isinstance(graph, Result):
            return self._add_graph(event, graph)
        op, site = event.op, event.site
        if graph:
            self.notes.append(f"A session's graph could not be counted: {graph}")
            op = replace(op, macs=None, elementwise_flops=None, output_bytes=None, uncounted="its graph cannot be read")
        scope = self._recording.scopes.get(site.module or 0, "")
        key = scope, site.phase, op.domain, op.op_type, *((id(each.code), each.instruction) for each in site.places)
        if key not in self._first_rows:
            self._first_rows[key] = len(self._executions)
            name, stack = self._unique(".".join(filter(None, (scope, site.phase, op.op_type)))), self._stack(site)
            self._executions.append([])
            op = replace(op, name=name, scope=scope, source=source_of(stack), stack=stack)
        if owned := [self._uncharged.pop(each) for each in event.reads if each in self._uncharged]:
            op = replace(op, params=sum(each.params for each in owned), weight_bytes=sum(each.bytes for each in owned))
        self._executions[self._first_rows[key]].append(op)
        return self._first_rows[key]

    def _add_graph(self, event: Event, graph: Result) -> int:
        model = model_key(event.graph.session)
        is_first = model not in self._models
        if is_first:
            self._models[model], self._first_rows[model] = graph, len(self._executions)
            self._executions += [[] for _ in graph.ops]
            self.notes += graph.notes
        first, stack = self._first_rows[model], self._stack(event.site) if is_first else ()
        for index, op in enumerate(graph.ops):
            op = replace(op, live_bytes=op.live_bytes + event.op.live_bytes)
            if is_first:
                op = self._placed(op, graph.model, first, stack)
            elif op.params or op.weight_bytes:
                op = replace(op, params=0, weight_bytes=0)
            self._executions[first + index].append(op)
        return first

    def _placed(self, op: Op, model: str, first_row: int, stack: tuple[Frame, ...]) -> Op:
        """A graph's node as a row of the call. A node without a source line gets the line that ran its session."""
        name, scope = op.name, op.scope
        if self._has_several_graphs:
            name, scope = f"{model}/{name.lstrip('/')}", f"{model}/{scope}".rstrip("/")
        return replace(
            op,
            name=self._unique(name),
            scope=scope,
            source=op.source or source_of(stack),
            stack=stack + op.stack,
            parent=None if op.parent is None else first_row + op.parent,
            producers=tuple(first_row + each for each in op.producers),
        )

    def _alive_at(self, position: int) -> Iterator[LiveTensor]:
        for buffer in self._recording.buffers:
            if buffer.bytes and buffer.born <= position and (buffer.died is None or buffer.died > position):
                producer = self.ops[self.of_events[buffer.born]].name
                yield LiveTensor(producer, producer, buffer.shape, buffer.bytes)
        if isinstance(graph := self._counted[position], Result):
            yield from graph.peak_tensors

    def _of_torch(self) -> dict[str, Any]:
        recording = self._recording
        if not recording.ran_torch:
            return {}
        return {
            "host_syncs": sum(op.host_syncs for op in self.ops),
            "trainable_params": recording.trainable.params,
            "gradient_bytes": recording.trainable.bytes if recording.trains else None,
            "kept_gradient_bytes": recording.kept_gradient_bytes if recording.trains else 0,
        }

    def result(self, name: str) -> Result:
        peaks = [
            event.op.live_bytes + (graph.peak_activation_bytes if isinstance(graph, Result) else 0)
            for event, graph in zip(self._recording.events, self._counted, strict=True)
        ]
        alive = self._alive_at(peaks.index(max(peaks))) if peaks else ()
        weights, models = self._recording.weights.values(), self._models.values()
        return Result(
            model=name,
            macs=sum(op.macs or 0 for op in self.ops),
            elementwise_flops=sum(op.elementwise_flops or 0 for op in self.ops),
            params=sum(each.params for each in weights) + sum(each.params for each in models),
            weight_bytes=sum(each.bytes for each in weights) + sum(each.weight_bytes for each in models),
            peak_activation_bytes=max(peaks, default=0),
            **self._of_torch(),
            collective_bytes=sum(op.collective_bytes for op in self.ops) if self._recording.sees_collectives else None,
            state_bytes=self._recording.state_bytes if self.ops else None,
            ops=tuple(replace(op, device=None) for op in self.ops),
            peak_tensors=tuple(sorted(alive, key=lambda tensor: -tensor.bytes)),
            notes=tuple(dict.fromkeys((*self.notes, *self._recording.notes))),
        )


class Recorder:
    """Records calls, and keeps the ONNX graphs that they ran until it is closed."""

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings, self.root = settings, root
        self._has_recorded = False
        self.sees_ops = True
        """False once a benchmark has raised while its ops were watched. Its test has made that call with no error."""

    @cached_property
    def graphs(self) -> SessionGraphs:
        """The graphs of the call's sessions. This is made on first use, since importing onnx is slow."""
        from .session_graphs import SessionGraphs

        return SessionGraphs(self._settings, self.root)

    def record(self, call: Invocation, *, on_result: Callable[[Any], object] = id) -> Recording:
        """Runs the call once. A benchmark that raises while its ops are watched is run again, unwatched."""
        imported = frameworks.imported_modules()
        try:
            return self._record(call, on_result)
        except Exception:
            if not (call.is_as_written and self.sees_ops and imported == frameworks.imported_modules()):
                raise
        self.sees_ops = False
        return self._record(call, on_result)

    def _record(self, call: Invocation, on_result: Callable[[Any], object]) -> Recording:
        """The garbage collector is paused, so that tensors are always freed at one point."""
        recording = Recording(self._settings.conv_transpose)
        call.prepare(is_recorded=True)
        imported, watched = frameworks.imported_modules(), call.watched()
        with collector_paused():
            with contextlib.ExitStack() as stack:
                for framework in frameworks.loaded() if self.sees_ops else ():
                    stack.enter_context(framework.watching(recording, watched))
                modules, watch = len(sys.modules), Stopwatch()
                result = enter(call)
                recording.seconds, recording.has_imported = watch.lap_s(), len(sys.modules) > modules
            on_result(result)
            del result
            while recording.finalizers:
                recording.finalizers.pop()()
        recording = recording.snapshot()
        recording.made_lasting_state |= imported != frameworks.imported_modules()
        recording.state_bytes += self._state_bytes(recording)
        return recording

    def _state_bytes(self, recording: Recording) -> int:
        """What a first call has made and kept, and this one reads. What every call adds is a leak, and not state.

        The first call may have been another test's, so that the figure does not depend on which tests ran before.
        """
        if not self._has_recorded:
            self._has_recorded = True
            kept = (*_KEPT_BY_FIRST_CALLS, *recording.kept)
            _KEPT_BY_FIRST_CALLS[:] = [(alive, size) for alive, size in kept if alive() is not None]
        reads = {key for event in recording.events for key in event.reads} - recording.weights.keys()
        storages = ((getattr(alive(), "_cdata", None), size) for alive, size in _KEPT_BY_FIRST_CALLS)
        return sum(size for key, size in storages if key in reads)

    def rows(self, recording: Recording) -> Rows:
        return Rows(recording, self.graphs if any(each.graph for each in recording.events) else None, self.root)

    def count(self, call: Invocation) -> Result:
        """Runs the call once, and counts it."""
        with call.running(self.root):
            return self.rows(self.record(call)).result(call.name)

    def close(self) -> None:
        if "graphs" in vars(self):
            self.graphs.close()
