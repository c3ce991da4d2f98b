"""What one unoptimised run showed, in the form that the counter takes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ....core.results import Shape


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
