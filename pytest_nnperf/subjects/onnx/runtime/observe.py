"""Reading the value-dependent shapes, branches and trip counts from the profile of one unoptimised run."""

from __future__ import annotations

from typing import Any

from ....core.results import Shape
from ..counting.observed import Execution, Observed
from ..model import dtypes
from ..model.emit import ARGUMENT_TAG, NODE_TAG, SUBGRAPH_RUN_TAG
from .trace import TracedRun

_TYPES = {name: code for code, name in dtypes.NAMES.items()} | {"float": dtypes.FLOAT}
_TYPES["double"] = _TYPES["float64"]


def observations(run: TracedRun) -> Observed:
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
