"""`nnperf inspect`: what a model takes and holds, and a test for it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from ..core.errors import NnperfError, suggest
from ..core.units import format_bytes, format_count, format_shape
from ..subjects.onnx.model import dtypes, roles
from ..subjects.onnx.model.graph import Model, declared_dims
from ..subjects.onnx.model.inputs import axis_name, summed_axis
from ..subjects.onnx.model.weights import attribute_weights, find_weights
from .tables import Block, Column, Row, Table, Text


def _axes(model: Model, tensor: int) -> list[int | str] | None:
    dims = declared_dims(model.declared.get(tensor))
    name = model.names[tensor]
    return (
        None
        if dims is None
        else [dim if isinstance(dim, int) else axis_name(name, axis, dim) for axis, dim in enumerate(dims)]
    )


def _tensors(model: Model, kind: str, tensors: Sequence[int]) -> Table:
    rows: list[Row] = []
    for tensor in tensors:
        dtype = model.declared[tensor].tensor_type.elem_type if tensor in model.declared else 0
        axes = _axes(model, tensor)
        shape = " x ".join(map(str, axes)) if axes else format_shape(axes)
        rows.append({"name": model.names[tensor], "dtype": dtypes.NAMES.get(dtype), "shape": shape})
    return Table(
        f"{kind}s", "", [Column("name", kind), Column("dtype", "dtype"), Column("shape", "shape", narrow="wrap")], rows
    )


def _test(model: Model, path: str, sizes: Mapping[str, int], arguments: Mapping[str, object]) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", PurePath(path).stem.lower()).strip("_") or "model"
    rankless = {model.names[tensor]: [1] for tensor in model.required_inputs if _axes(model, tensor) is None}
    keywords = {"inputs": rankless, "dims": sizes} | dict(arguments)
    parts = [json.dumps(path)]
    for key, value in keywords.items():
        if value and key == "inputs" and isinstance(value, dict):
            parts.append("inputs={" + ", ".join(f"{json.dumps(k)}: {tuple(v)}" for k, v in value.items()) + "}")
        elif value:
            parts.append(f"{key}={json.dumps(value)}")
    call = f"    nnperf({', '.join(parts)})"
    if len(call) > 78:
        call = "    nnperf(\n" + "".join(f"        {part},\n" for part in parts) + "    )"
    return f"def test_{name}(nnperf):\n{call}"


def inspect(model: Model, path: str, dims: Mapping[str, int], arguments: Mapping[str, object]) -> list[Block]:
    """`arguments` are further keywords that the test must pass."""
    weights = [*find_weights(model, roles.shaping_tensors(model)).values(), *map(attribute_weights, model.nodes)]
    sizes: dict[str, int] = {}
    for tensor in model.required_inputs:
        for axis, dim in enumerate(_axes(model, tensor) or ()):
            if isinstance(dim, str):
                sizes.setdefault(dim, dims.get(dim, 64 if axis else 1))
    if any("past" in dim for dim in sizes):  # With a cache, the total length is the past one plus the new one.
        sizes |= {dim: 128 for dim in sizes if "total" in dim and dim not in dims}
    for dim in dims.keys() - sizes.keys():
        raise NnperfError(f"--dim: {model.name} has no dynamic axis {dim!r}. {suggest(dim, sizes)}")
    params = sum(weight.params for weight in weights)
    facts = {
        "opsets": ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opsets.items()),
        "IR version": str(model.ir_version),
        "dynamic axes": ", ".join(sizes) or "none",
        "nodes": f"{len(model.nodes):,}",
        "parameters": f"{params:,} ({format_count(params)})",
        "weights": format_bytes(sum(weight.bytes for weight in weights)),
    }
    kinds = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in model.nodes)
    free = {dim: size for dim, size in sizes.items() if summed_axis(dim, sizes) is None}
    given = {} if arguments.get("inputs") else free
    return [
        Text(model.name, "heading"),
        _tensors(model, "input", model.required_inputs),
        _tensors(model, "output", model.graph.outputs),
        Table(
            "facts",
            "",
            [Column("name", "model"), Column("value", "")],
            [{"name": k, "value": v} for k, v in facts.items()],
        ),
        Table(
            "op_counts",
            "",
            [Column("name", "op type"), Column("count", "count", numeric=True)],
            [{"name": k, "count": v} for k, v in kinds.most_common()],
        ),
        Text(
            _test(model, path, given, arguments),
            "code",
            "A test to paste" + ", with your own sizes" * bool(given) + ":",
        ),
    ]
