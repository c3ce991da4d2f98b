"""A model's inputs, outputs, ops and weight totals as plain data, read without counting or running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....core.errors import NnperfError, suggest
from . import decoder, dtypes, roles
from .graph import Axis, Model
from .inputs import EXAMPLE_AXIS_SIZE, summed_axis
from .weights import attribute_weights, find_weights


@dataclass(frozen=True)
class DeclaredTensor:
    name: str
    dtype: str | None
    axes: Sequence[Axis] | None
    """None if the rank is not declared."""


@dataclass(frozen=True)
class Outline:
    name: str
    inputs: tuple[DeclaredTensor, ...]
    outputs: tuple[DeclaredTensor, ...]
    opsets: dict[str, int]
    ir_version: int
    dynamic_axes: tuple[str, ...]
    example_dims: dict[str, int]
    """A size for each dynamic axis that does not follow from others."""
    params: int
    weight_bytes: int
    op_counts: dict[str, int]
    """The number of nodes of each op type, the most common first."""


def outline(model: Model, dims: Mapping[str, int]) -> Outline:
    """Describes the model. `dims` replaces example sizes, and must name only its dynamic axes."""
    inputs = tuple(_declared(model, tensor) for tensor in model.required_inputs)
    sizes = _example_sizes(inputs, dims)
    for dim in dims:
        if dim not in sizes:
            raise NnperfError(f"--dim: {model.name} has no dynamic axis {dim!r}. {suggest(dim, sizes)}")
    weights = [*find_weights(model, roles.shaping_tensors(model)).values(), *map(attribute_weights, model.nodes)]
    op_types = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in model.nodes)
    derived = decoder.derived_axes(model) - set(dims)
    return Outline(
        name=model.name,
        inputs=inputs,
        outputs=tuple(_declared(model, tensor) for tensor in model.graph.outputs),
        opsets={domain or "ai.onnx": version for domain, version in model.opsets.items()},
        ir_version=model.ir_version,
        dynamic_axes=tuple(sizes),
        example_dims={
            dim: size for dim, size in sizes.items() if dim not in derived and summed_axis(dim, sizes) is None
        },
        params=sum(weight.params for weight in weights),
        weight_bytes=sum(weight.bytes for weight in weights),
        op_counts=dict(op_types.most_common()),
    )


def _declared(model: Model, tensor: int) -> DeclaredTensor:
    return DeclaredTensor(model.names[tensor], dtypes.NAMES.get(model.dtype(tensor)), model.axes(tensor))


def _example_sizes(inputs: Sequence[DeclaredTensor], dims: Mapping[str, int]) -> dict[str, int]:
    """A size for every dynamic axis. A leading axis is assumed to be the batch, and defaults to 1."""
    sizes: dict[str, int] = {}
    for tensor in inputs:
        for axis, dim in enumerate(tensor.axes or ()):
            if isinstance(dim, str):
                sizes.setdefault(dim, dims.get(dim, 1 if axis == 0 else EXAMPLE_AXIS_SIZE))
    if any("past" in dim for dim in sizes):  # With a cache, the total length is the past one plus the new one.
        sizes |= {dim: 2 * EXAMPLE_AXIS_SIZE for dim in sizes if "total" in dim and dim not in dims}
    return sizes
