"""If, Loop, Scan, SequenceMap and text generation: which subgraphs run, how often, and on what."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ....core.results import Shape
from ...arithmetic import PER_SOFTMAX_ELEMENT
from ..model import dtypes, roles
from ..model.graph import MICROSOFT, STANDARD, Graph
from .formulas.sequence import members, sequence_of
from .values import UNKNOWN, OpCall, UnknownError, Value

# A loop whose iterations differ is counted one iteration at a time, up to this many.
MAX_DISTINCT_TRIPS = 100_000


_MAX_TRIPS, _CONDITION, _FIRST_STATE = 0, 1, 2  # The inputs of a Loop.


@dataclass
class Execution:
    outputs: list[tuple[int, Shape]]
    """The type and shape of each output that is present and is a tensor."""
    subgraph_runs: Counter[str] = field(default_factory=Counter)
    """How often each of the node's subgraphs ran."""
    arguments: dict[int, list[tuple[int, Shape]]] = field(default_factory=dict)
    """The type and shape of each subgraph input in each run of the subgraph, where no rule gives them."""


Observed = dict[int, list[Execution]]
"""Each node's executions in order, by node number."""


@dataclass
class Flow:
    op: OpCall
    seen: Execution | None
    visit: Callable[[Graph, Sequence[Value], int, bool], tuple[list[Value], int]]
    """Counts so many runs of a subgraph on these inputs. Returns its outputs and its peak bytes."""
    may_repeat: Callable[[Graph], bool]
    """Whether all iterations of a graph that start from the same shapes cost the same."""
    varies: bool = False
    peak_bytes: int = 0
    elementwise_flops: int = 0

    def enter(self, graph: Graph, inputs: Sequence[Value], times: int = 1, held_bytes: int = 0) -> list[Value]:
        outputs, peak = self.visit(graph, inputs, times, self.varies)
        self.peak_bytes = max(self.peak_bytes, held_bytes + peak)
        return outputs

    def observed_subgraph_runs(self, key: str) -> int:
        if self.seen is None:
            raise UnknownError
        self.varies = True
        return self.seen.subgraph_runs[key]

    def decided_by(self, value: Value) -> int | None:
        if value.data is None:
            return None
        self.varies |= value.fed or value.varies
        return int(value.data.ravel()[0])


def _if(flow: Flow) -> list[Value]:
    graphs = flow.op.node.graphs
    taken = flow.decided_by(flow.op.input(0))
    if taken is None:
        taken = flow.observed_subgraph_runs("then_branch")
    return flow.enter(graphs["then_branch" if taken else "else_branch"], [])


def _stacked(value: Value, trips: int, axis: int = 0) -> Value:
    if value.shape is None:
        return Value(value.dtype)
    axis %= len(value.shape) + 1
    return Value(value.dtype, (*value.shape[:axis], trips, *value.shape[axis:]))


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes or 0 for value in values)


def _same(before: Sequence[Value], after: Sequence[Value]) -> bool:
    return all(
        old.items is None and old.shape == new.shape and np.array_equal(old.data, new.data)  # type: ignore[arg-type]
        for old, new in zip(before, after, strict=True)
    )


def _loop(flow: Flow) -> list[Value]:
    op, body = flow.op, flow.op.node.graphs["body"]
    state = [op.input(index) for index in range(_FIRST_STATE, len(op.inputs))]
    limit = flow.decided_by(op.input(_MAX_TRIPS)) if op.has(_MAX_TRIPS) else None
    condition = op.input(_CONDITION) if op.has(_CONDITION) else Value(dtypes.BOOL, (), np.array(True))
    # The trip count comes from known values where possible, so that a fixed count is not marked as varying.
    seen = None if flow.seen is None else flow.seen.subgraph_runs["body"]
    trips, scanned = 0, list[Value]()
    while limit is None or trips < limit:
        decision = flow.decided_by(condition)
        if decision is None or (op.has(_MAX_TRIPS) and limit is None):
            decision = trips < flow.observed_subgraph_runs("body")
        if not decision or trips == seen:
            break
        if trips >= MAX_DISTINCT_TRIPS and seen is None:
            raise UnknownError
        held = (_bytes(state) if trips else 0) + trips * _bytes(scanned)
        index = Value(dtypes.INT64, (), np.array(trips))
        results = flow.enter(body, [index, condition, *state], 1, held)
        before = [condition, *state]
        condition, state, scanned = results[0], results[1 : 1 + len(state)], results[1 + len(state) :]
        trips += 1
        repeats = flow.may_repeat(body) and _same(before, [condition, *state])
        if repeats and limit is None and seen is None:  # Nothing that is known here would ever end it.
            raise UnknownError
        if repeats and limit is not None and trips < limit:
            flow.enter(body, [index, condition, *state], limit - trips, _bytes(state) + (limit - 1) * _bytes(scanned))
            trips = limit
    empty = [Value(dtypes.FLOAT, (0,))] * (len(op.node.outputs) - len(state))
    return [*state, *([_stacked(value, trips) for value in scanned] or empty)]


def _scan(flow: Flow) -> list[Value]:
    op, body = flow.op, flow.op.node.graphs["body"]
    batched = op.node.opset < 9  # Everything then has a batch axis, and the first input is the optional lengths.
    first_state = 1 if batched else 0

    def unbatched(slot: int) -> Shape:
        return op.shape(slot)[1:] if batched else op.shape(slot)

    first_scanned = len(op.inputs) - op.attr("num_scan_inputs")
    state = [Value(op.dtype(slot), unbatched(slot)) for slot in range(first_state, first_scanned)]
    axes = op.attr("scan_input_axes") or [0] * op.attr("num_scan_inputs")
    slices, length = [], 0
    for slot, axis in enumerate(axes, first_scanned):
        shape = list(unbatched(slot))
        length = shape.pop(axis)
        slices.append(Value(op.dtype(slot), tuple(shape)))
    batch = op.shape(first_scanned)[0] if batched else 1
    trips = flow.observed_subgraph_runs("body") if batched and op.has(0) else batch * length
    passes = [trips] if flow.may_repeat(body) or not trips else [1] * trips
    for times in passes:
        results = flow.enter(body, [*state, *slices], times, _bytes(state))
    scanned = results[len(state) :]
    axes = op.attr("scan_output_axes") or [0] * len(scanned)
    outputs = [*state, *(_stacked(value, length, axis) for value, axis in zip(scanned, axes, strict=True))]
    flow.peak_bytes += _bytes(outputs[len(state) :]) * batch
    return [_stacked(value, batch) for value in outputs] if batched else outputs


def _sequence_map(flow: Flow) -> list[Value]:
    op, body = flow.op, flow.op.node.graphs["body"]
    count = len(members(op.input(0)))
    inputs = [op.input(slot) for slot in range(len(op.inputs))]
    columns = [[value] * count if value.shape is not None else members(value) for value in inputs]
    rows = [flow.enter(body, row) for row in zip(*columns, strict=True)]
    return [sequence_of(row[index] for row in rows) for index in range(len(op.node.outputs))]


def _generation(flow: Flow) -> list[Value]:
    """Counts the observed steps of a search op. Only a run shows what each step is fed and when it stops."""
    for key, graph in flow.op.node.graphs.items():
        for step in range(flow.observed_subgraph_runs(key)):
            assert flow.seen
            inputs = [Value(*flow.seen.arguments[tensor][step]) for tensor in graph.inputs]
            logits = flow.enter(graph, inputs, held_bytes=_bytes(inputs))[0].shape
            if logits and len(logits) == 3:
                batch, _, vocabulary = logits
                flow.elementwise_flops += PER_SOFTMAX_ELEMENT * batch * vocabulary
    return [UNKNOWN] * len(flow.op.node.outputs)


RULES: dict[tuple[str, str], Callable[[Flow], list[Value]]] = {
    (STANDARD, "If"): _if,
    (STANDARD, "Loop"): _loop,
    (STANDARD, "Scan"): _scan,
    (STANDARD, "SequenceMap"): _sequence_map,
    **{(MICROSOFT, op_type): _generation for op_type in roles.GENERATING},
}
