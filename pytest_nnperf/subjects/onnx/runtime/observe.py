"""Counting, with one unoptimised run for the shapes, branches and trips that only values decide."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from ....core.results import Measurement, Shape
from ....core.settings import Settings
from ..counting.count import count
from ..counting.observed import Execution, Observed
from ..model import dtypes
from ..model.build import MissingWeightsError
from ..model.emit import ARGUMENT_TAG, NODE_TAG, VISIT_TAG
from ..model.graph import Model
from ..model.inputs import Feeds

_TYPES = {name: code for code, name in dtypes.NAMES.items()} | {"float": dtypes.FLOAT}
_TYPES["double"] = _TYPES["float64"]


def count_model(model: Model, feeds: Feeds, settings: Settings, root: Path) -> Measurement:
    return count(model, feeds, settings.conv_transpose, root, lambda part: observe(part, feeds, settings))


def observe(model: Model, feeds: Feeds, settings: Settings) -> Observed | str:
    """Always on the CPU, so that counts do not depend on the device."""
    from . import trace
    from .devices import Device
    from .providers import CPU
    from .stage import LoadError, Stage

    plain = replace(settings, optimization="none", threads=1, provider_options={})
    try:
        with (
            Stage(model, feeds, Device(CPU), plain, observing=True) as stage,
            stage.open(profile_prefix=stage.scratch("observed"), memory_pattern=False) as session,
        ):
            session.measure(1)
            runs = trace.read(session.end_profiling())
    except (LoadError, MissingWeightsError) as error:
        return str(error).replace("\n", " ")
    if not runs:
        return "it executes more than the million ops that the runtime's profiler can record."
    observed: Observed = {}
    for event in runs[0].events:
        if visit := VISIT_TAG.fullmatch(event.name):
            observed[int(visit[1])][-1].visits[visit[2]] += 1
        elif tag := ARGUMENT_TAG.fullmatch(event.name):
            observed[int(tag[1])][-1].arguments.setdefault(int(tag[2]), []).extend(_outputs(event.args))
        elif tag := NODE_TAG.fullmatch(event.name):
            observed.setdefault(int(tag[1]), []).append(Execution(_outputs(event.args)))
    return observed


def _outputs(details: dict[str, Any]) -> list[tuple[int, Shape]]:
    listed = details.get("output_type_shape", ())
    return [(_TYPES.get(kind.lower(), 0), tuple(shape)) for each in listed for kind, shape in each.items()]
