"""Tracing each executed kernel back to one of the user's nodes.

The runtime fuses, renames and inserts nodes. The tags that `model.emit` gave to nodes and tensors survive in some
kernel names and on some edges of the optimised graph; from those we walk the original graph to the node that a
kernel stands for. Each kernel gets one owner, so no time is counted twice.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ....core.results import Op
from ..model import roles
from ..model.emit import NODE_TAG, TENSOR_TAG
from ..model.graph import Model, Node
from .trace import KernelEvent

GLUE, UNATTRIBUTED = -1, -2  # Owners of a kernel that the runtime inserted, and of one that matches no node.
_ALWAYS_GLUE = ("Reorder", "Memcpy")
_MOVING_OPS = frozenset({"Transpose", "Reshape", "Cast", "Squeeze", "Unsqueeze", "Identity"})
_PRODUCT_OPS = re.compile("Conv|MatMul|Gemm|Attention|LSTM")
_MAX_SEARCHED_NODES = 64


class Attribution:
    """Maps kernels to nodes. `optimized` is the graph that ran, or None if a compiling provider cannot save it."""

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
