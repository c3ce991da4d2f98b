"""Range checks for indices that follow from shapes and stored integers alone, such as token positions."""

from __future__ import annotations

from ..model import dtypes, roles
from ..model.graph import STANDARD, Model, Node
from . import folding
from .values import OpCall

TYPES = frozenset({dtypes.INT32, dtypes.INT64, dtypes.BOOL})
"""The types of index arithmetic. Floats are excluded: they may be weights, and the runtime may round differently."""
BEYOND_TABLE = "its table takes"
"""The start of the message for an index past the end of a table, which only a smaller axis size can fix."""


def _looks_up(node: Node) -> bool:
    return node.domain == STANDARD and node.op_type in ("Gather", "GatherElements") and len(node.inputs) == 2


def sources(model: Model) -> set[int]:
    """Every tensor whose values lead to indices through ops that are quick to compute.

    Tensors made in a loop are left out: their values would make each iteration differ, so each would need a walk.
    """
    bodies = [graph for node in model.nodes if node.op_type == "Loop" for graph in node.graphs.values()]
    looping = {node for body in bodies for node in body.walk()}
    pending = [node.inputs[1] for node in model.nodes if _looks_up(node)]
    found: set[int] = set()
    while pending:
        tensor = pending.pop()
        producer = model.producers.get(tensor)
        if not tensor or tensor in found:
            continue
        if tensor in model.stored:
            found.add(tensor)
        elif producer and producer not in looping and folding.is_quick(producer.op_type):
            found.add(tensor)
            pending += () if producer.op_type in roles.SHAPE_ONLY_OPS else producer.inputs
    return found


def check(op: OpCall) -> None:
    """Raises ValueError for an index out of range. Unknown indices, and those from input values, are skipped."""
    if not _looks_up(op.node):
        return
    table, indices = op.input(0), op.input(1)
    if indices.data is None or indices.fed or not indices.data.size or not table.shape or 0 in table.shape:
        return
    size = table.shape[op.attr("axis", 0)]
    needed = max(int(indices.data.max()) + 1, -int(indices.data.min()))
    if needed > size:
        raise ValueError(
            f"{BEYOND_TABLE} {size} positions, not {needed}"
            if table.constant
            else f"its indices need a length of {needed}, and it gets {size}"
        )
