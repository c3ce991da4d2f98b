"""Liveness: which tensors are held while each op of a graph runs."""

from __future__ import annotations

from ..model.graph import Graph


def release_plan(graph: Graph) -> list[list[int]]:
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
    released = {tensor for tensors in release_plan(graph)[:position] for tensor in tensors}
    return [
        tensor for node in graph.nodes[: position + 1] for tensor in node.outputs if tensor and tensor not in released
    ]
