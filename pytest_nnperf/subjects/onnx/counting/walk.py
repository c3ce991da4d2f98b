"""Following a graph op by op, with shapes in place of tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ....core.errors import NnperfError, brief
from ....core.results import NO_FORMULA
from ....core.units import format_shape
from ...arithmetic import Cost
from ..model import dtypes, roles
from ..model.graph import STANDARD, Graph, Model, Node, declared_dims
from ..model.inputs import Feeds
from ..model.weights import find_weights
from . import control, folding, validity
from .control import Execution, Observed
from .inference import INVALID_CALL, from_type, infer
from .registry import find_formula
from .values import UNKNOWN, OpCall, UnknownError, Value

NO_SHAPE = "a shape is unknown"
NO_TRIPS = "how often it runs is unknown"
_FREE = Cost()
_PRODUCTS = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN")
_MAX_SHAPING_WEIGHT = 64
"""The largest weight that is read to compute a shape. A larger one is part of the computation, not a setting."""
_CARRIES_DATA = frozenset({"Identity", "Optional", "OptionalGetElement"})


@dataclass(slots=True)
class Tally:
    """One node's running totals. Shapes are those of its first call."""

    calls: int = 0
    macs: int = 0
    elementwise_flops: int = 0
    output_bytes: int | None = 0
    workspace_bytes: int = 0
    live_bytes: int = 0
    inputs: Sequence[Value | None] | None = None
    outputs: Sequence[Value] = ()
    varies: bool = False
    uncounted: str | None = None
    executions: int = 0


class Problem(NamedTuple):
    node: Node
    text: str


class GraphWalk:
    """One pass over a model. `observed` fills in what inference cannot know.

    With `trust_declared`, the outputs of an op with no formula take the shapes that the file declares.
    """

    def __init__(
        self,
        model: Model,
        feeds: Feeds,
        conv_transpose: str,
        observed: Observed | None,
        *,
        trust_declared: bool = False,
    ) -> None:
        self.model, self.feeds, self.conv_transpose = model, feeds, conv_transpose
        self.observed, self.trust_declared = observed or {}, trust_declared
        self.shaping = roles.shaping_tensors(model)
        self.indexing = folding.index_sources(model)
        self.weights = find_weights(model, self.shaping)
        self.tallies = {node: Tally() for node in model.nodes}
        self.values: dict[int, Value] = {}
        self.problems: list[Problem] = []
        self.used_declared = False
        self._release_plans: dict[Graph, list[list[int]]] = {}
        self._cache: dict[object, tuple[Sequence[Value], Cost | None]] = {}
        for tensor, stored in model.stored.items():
            self.values[tensor] = Value(stored.dtype, stored.shape, self._stored_data(tensor), constant=True)
        inputs = [self._input(tensor) for tensor in model.graph.inputs]
        self.outputs, self.peak_bytes = self._graph(model.graph, inputs, 1, False, 0)
        self._describe_unvisited()

    def empty_products(self) -> list[Problem]:
        """Products of an empty tensor. They are valid, but seldom intended except in experts that get no token."""
        problems, has_work = [], any(tally.macs for tally in self.tallies.values())
        for node, tally in self.tallies.items():
            is_idle = tally.calls and not (tally.macs or tally.uncounted or (tally.varies and has_work))
            if is_idle and _PRODUCTS.search(node.op_type):
                shapes = [value.shape for value in tally.inputs or () if value and 0 in (value.shape or ())]
                if shapes:
                    text = f"{node.op_type} {node.name!r} gets an empty tensor, {format_shape(shapes[0])}"
                    problems.append(Problem(node, text))
        return problems

    def _stored_data(self, tensor: int) -> dtypes.Array | None:
        stored = self.model.stored[tensor]
        is_weight = tensor in self.weights and stored.size > _MAX_SHAPING_WEIGHT
        is_needed = tensor in self.shaping or (tensor in self.indexing and stored.dtype in folding.INDEX_TYPES)
        if not is_needed or stored.size > folding.MAX_ELEMENTS or is_weight:
            return None
        try:
            return stored.array()
        except NnperfError:
            return None

    def _input(self, tensor: int) -> Value:
        name = self.model.names[tensor]
        if name not in self.feeds.types:
            return self.values[tensor]
        dtype, shape = self.feeds.types[name]
        if tensor in self.shaping and prod(shape) <= folding.MAX_ELEMENTS and dtype != dtypes.STRING:
            return Value(dtype, shape, self.feeds.array(name), fed=True)
        return Value(dtype, shape)

    def _describe_unvisited(self) -> None:
        """Infers the shapes in subgraphs that never ran. They cost nothing, but an edit to them must show."""
        for node in self.model.nodes:
            for graph in node.graphs.values():
                if graph.nodes and self.tallies[graph.nodes[0]].inputs is None:
                    inputs = [from_type(self.model.declared.get(tensor)) for tensor in graph.inputs]
                    self._graph(graph, inputs, 0, self.tallies[node].varies, 0)
                if self.tallies[node].uncounted:
                    for inner in graph.nodes:
                        self.tallies[inner].uncounted = NO_TRIPS

    def _graph(
        self, graph: Graph, inputs: Sequence[Value], times: int, varies: bool, outer_bytes: int
    ) -> tuple[list[Value], int]:
        values = self.values
        values.update(zip(graph.inputs, inputs, strict=True))
        if graph not in self._release_plans:
            self._release_plans[graph] = _release_plan(graph)
        held: dict[int, int] = {}
        live = peak = 0
        for node, released in zip(graph.nodes, self._release_plans[graph], strict=True):
            tally = self.tallies[node]
            arguments = [values[tensor] if tensor else None for tensor in node.inputs]
            outputs, cost, node_varies = self._node(node, arguments, tally, times, varies, outer_bytes + live)
            produced, sizes_known = 0, True
            for tensor, value in zip(node.outputs, outputs, strict=True):
                if tensor:
                    values[tensor] = value
                    size = value.nbytes
                    sizes_known &= size is not None
                    if size and not value.constant:
                        held[tensor] = size
                        produced += size
            workspace = cost.workspace_bytes if cost else 0
            if node.graphs:  # Its outputs are the last things alive in its subgraph, so they are not added twice.
                workspace = max(workspace - produced, 0)
            live += produced
            peak = max(peak, live + workspace)
            if tally.inputs is None or (times and not tally.calls):
                tally.inputs, tally.outputs = arguments, outputs
            if times:
                tally.calls += times
                tally.varies |= node_varies
                tally.live_bytes = max(tally.live_bytes, outer_bytes + live + workspace)
                tally.workspace_bytes = max(tally.workspace_bytes, workspace)
                if tally.output_bytes is not None:
                    tally.output_bytes = max(tally.output_bytes, produced) if sizes_known else None
                if cost is None or not sizes_known:
                    tally.uncounted = tally.uncounted or (NO_SHAPE if find_formula(node) else NO_FORMULA)
                else:
                    tally.macs += times * cost.macs
                    tally.elementwise_flops += times * cost.elementwise_flops
            for tensor in released:
                live -= held.pop(tensor, 0)
        return [values[tensor] for tensor in graph.outputs], peak

    def _node(
        self, node: Node, inputs: list[Value | None], tally: Tally, times: int, varies: bool, live_bytes: int
    ) -> tuple[Sequence[Value], Cost | None, bool]:
        """The outputs, the cost of one call, and whether either depends on the values fed to the model."""
        if node.outputs and node.outputs[0] in self.model.stored:
            return [self.values[node.outputs[0]]], _FREE, varies
        seen = self._next_execution(node, tally) if times else None
        op = OpCall(node, inputs)
        op.conv_transpose = self.conv_transpose
        shaping_slots = roles.SHAPING.get(node.op_type, ())
        constant = not node.graphs and node.op_type not in roles.RANDOM and bool(node.reads)
        shape_varies = False
        for slot, value in enumerate(inputs):
            if value is not None:
                constant &= value.constant
                shape_varies |= value.varies or (value.fed and slot in shaping_slots)
        try:
            if node.graphs:
                cost, decided_by_values = self._control(op, seen, times, varies, live_bytes)
                shape_varies |= decided_by_values
            else:
                cost = self._plain(op, shaping_slots)
                if times:
                    validity.check_indices(op)
        except INVALID_CALL as error:
            op.outputs, cost = [UNKNOWN] * len(node.outputs), None
            if times and all(value is None or value.known for value in inputs):
                shapes = ", ".join(format_shape(value.shape) for value in inputs if value is not None)
                reason = "an input or an axis is missing" if isinstance(error, IndexError) else brief(error, width=200)
                self.problems.append(Problem(node, f"{node.op_type} {node.name!r} does not accept {shapes}: {reason}"))
        if (seen or self.trust_declared) and self._complete(op, seen):
            # An op with a formula needed a run because values decide its shape. Others are assumed not to vary.
            shape_varies |= node.domain == STANDARD and find_formula(node) is not None
            cost = cost if node.graphs else self._cost(op)
        is_needed = not self.shaping.isdisjoint(node.outputs) or (
            not self.indexing.isdisjoint(node.outputs) and op.outputs[0].dtype in folding.INDEX_TYPES
        )
        if is_needed and not node.graphs and node.op_type not in _CARRIES_DATA:
            op.outputs = folding.fold(op)
            shape_varies |= node.op_type == "NonZero" and op.outputs[0].fed
        outputs = [
            value
            if value.constant == constant and (value.varies or not shape_varies)
            else value._replace(constant=constant, varies=shape_varies or value.varies)
            for value in op.outputs
        ]
        return outputs, cost, varies or shape_varies

    def _next_execution(self, node: Node, tally: Tally) -> Execution | None:
        if not self.observed:
            return None
        executions = self.observed.get(self.model.numbers[node], ())
        tally.executions += 1
        return executions[tally.executions - 1] if tally.executions <= len(executions) else None

    def _plain(self, op: OpCall, shaping_slots: Sequence[int]) -> Cost | None:
        """Sets the outputs and returns the cost. Most calls repeat an earlier one, so both are cached."""
        node = op.node
        key: list[object] = [node.domain, node.op_type, node.opset, *map(bool, node.outputs)]
        key += [attribute.SerializeToString() for attribute in node.attributes.values()]
        reusable = node.op_type not in _CARRIES_DATA and not node.op_type.startswith("Sequence")
        visible: list[Value | None] = []
        for slot, value in enumerate(op.inputs):
            if value is not None and reusable:
                reusable = value.items is None
                if value.data is not None and slot not in shaping_slots:
                    value = Value(value.dtype, value.shape)
                key.append((value.dtype, value.shape, None if value.data is None else value.data.tobytes()))
            else:
                key.append(None)
            visible.append(value)
        signature = tuple(key)
        if not reusable or signature not in self._cache:
            op.outputs = infer(OpCall(node, visible))
            if not reusable:
                return self._cost(op)
            self._cache[signature] = op.outputs, self._cost(op)
        op.outputs, cost = self._cache[signature]
        return cost

    @staticmethod
    def _cost(op: OpCall) -> Cost | None:
        formula = find_formula(op.node)
        try:
            cost = formula.cost(op) if formula else None
        except (UnknownError, *INVALID_CALL):
            return None
        return Cost(cost) if isinstance(cost, int) else cost

    def _control(
        self, op: OpCall, seen: Execution | None, times: int, outer_varies: bool, live_bytes: int
    ) -> tuple[Cost | None, bool]:
        outer_times = times

        def visit(graph: Graph, inputs: Sequence[Value], times: int, varies: bool) -> tuple[list[Value], int]:
            return self._graph(graph, inputs, outer_times * times, outer_varies or varies, live_bytes)

        def may_repeat(graph: Graph) -> bool:
            counts_trips = op.op_type == "Loop" and graph.inputs[0] in self.shaping
            return not self.observed and not counts_trips

        flow = control.Flow(op, seen, visit, may_repeat)
        op.outputs = [UNKNOWN] * len(op.node.outputs)
        rule = control.RULES.get((op.node.domain, op.op_type))
        if rule is None or not times:
            return None, False
        try:
            outputs = rule(flow)
        except UnknownError:
            self.tallies[op.node].uncounted = NO_TRIPS
            return None, True
        op.outputs = [
            outputs[index]._replace(fed=outputs[index].fed or flow.varies) for index in range(len(op.outputs))
        ]
        return Cost(0, flow.elementwise_flops, flow.peak_bytes), flow.varies

    def _complete(self, op: OpCall, seen: Execution | None) -> bool:
        """Replaces outputs with what a run showed, or with declared shapes. Returns whether any changed."""
        present = [index for index, tensor in enumerate(op.node.outputs) if tensor and op.outputs[index].items is None]
        outputs = list(op.outputs)
        if seen and len(seen.outputs) == len(present):
            for index, (dtype, shape) in zip(present, seen.outputs, strict=True):
                if outputs[index].shape != shape:
                    outputs[index] = Value(outputs[index].dtype or dtype, shape)
        elif self.trust_declared and find_formula(op.node) is None:
            for index in present:
                outputs[index] = self._declared(op, op.node.outputs[index])
        changed = any(new is not old for new, old in zip(outputs, op.outputs, strict=True))
        op.outputs = outputs
        return changed

    def _declared(self, op: OpCall, tensor: int) -> Value:
        """The declared value. A fixed shape in a model with dynamic inputs is likely stale, so it is ignored."""
        declared = self.model.declared.get(tensor)
        value = from_type(declared, self.feeds.symbols)
        fixed = all(isinstance(dim, int) for dim in declared_dims(declared) or ())
        shape = None if fixed and self.feeds.symbols else value.shape
        self.used_declared |= shape is not None
        return Value(value.dtype or (op.dtype() if op.has(0) else 0), shape)

    def has_stale_declarations(self) -> bool:
        for tensor, declared in self.model.declared.items():
            stated, found = from_type(declared, self.feeds.symbols).shape, self.values.get(tensor, UNKNOWN).shape
            if stated is not None and found is not None and stated != found:
                return True
        return False


def _release_plan(graph: Graph) -> list[list[int]]:
    """For each node, the tensors that nothing needs once it has run. The graph's outputs are never released."""
    last_use: dict[int, int] = {}
    for position, node in enumerate(graph.nodes):
        for tensor in node.reads:
            if tensor in last_use:
                last_use[tensor] = position
        last_use.update(dict.fromkeys(node.outputs, position))
    for tensor in graph.outputs:
        last_use.pop(tensor, None)
    plan: list[list[int]] = [[] for _ in graph.nodes]
    for tensor, position in last_use.items():
        plan[position].append(tensor)
    return plan


def alive_at(graph: Graph, position: int) -> list[int]:
    """The tensors held while the node at `position` runs, its own outputs included."""
    released = {tensor for tensors in _release_plan(graph)[:position] for tensor in tensors}
    return [
        tensor for node in graph.nodes[: position + 1] for tensor in node.outputs if tensor and tensor not in released
    ]
