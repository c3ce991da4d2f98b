"""`nnperf inspect`: a model's inputs, outputs and contents, and a test for it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from ..core.units import format_bytes, format_count, format_shape, some_of
from ..subjects.onnx.model.graph import Model
from ..subjects.onnx.model.outline import DeclaredTensor, Outline, outline
from ..subjects.onnx.subject import working_sizes
from .tables import Block, Column, Row, Table, Text

_MAX_CALL_LENGTH = 78  # A longer call takes a line for each argument, to fit a terminal of 80 columns.


def _tensors(kind: str, tensors: Sequence[DeclaredTensor]) -> Table:
    rows: list[Row] = []
    for tensor in tensors:
        shape = " x ".join(map(str, tensor.axes or ())) or format_shape(tensor.axes)
        rows.append({"name": tensor.name, "dtype": tensor.dtype, "shape": shape})
    columns = [Column("name", kind), Column("dtype", "dtype"), Column("shape", "shape", narrow="wrap")]
    return Table(f"{kind}s", "", columns, rows)


def _facts(model: Outline) -> Table:
    facts = {
        "opsets": ", ".join(f"{domain} {version}" for domain, version in model.opsets.items()),
        "IR version": str(model.ir_version),
        "dynamic axes": ", ".join(model.dynamic_axes) or "none",
        "nodes": f"{sum(model.op_counts.values()):,}",
        "parameters": f"{model.params:,} ({format_count(model.params)})",
        "weights": format_bytes(model.weight_bytes),
    }
    rows: list[Row] = [{"name": name, "value": value} for name, value in facts.items()]
    return Table("facts", "", [Column("name", "model"), Column("value", "")], rows)


def _op_counts(model: Outline) -> Table:
    rows: list[Row] = [{"name": op_type, "count": count} for op_type, count in model.op_counts.items()]
    return Table("op_counts", "", [Column("name", "op type"), Column("count", "count", numeric=True)], rows)


def _test(model: Outline, path: str, arguments: Mapping[str, object]) -> Text:
    sizes = {} if arguments.get("inputs") else model.example_dims
    name = re.sub(r"[^a-z0-9]+", "_", PurePath(path).stem.lower()).strip("_") or "model"
    rankless = {tensor.name: [1] for tensor in model.inputs if tensor.axes is None}
    keywords = {"inputs": rankless, "dims": sizes} | dict(arguments)
    parts = [json.dumps(path)]
    for key, value in keywords.items():
        if value and key == "inputs" and isinstance(value, dict):
            parts.append("inputs={" + ", ".join(f"{json.dumps(k)}: {tuple(v)}" for k, v in value.items()) + "}")
        elif value:
            parts.append(f"{key}={json.dumps(value)}")
    call = f"    nnperf({', '.join(parts)})"
    if len(call) > _MAX_CALL_LENGTH:
        call = "    nnperf(\n" + "".join(f"        {part},\n" for part in parts) + "    )"
    has_guesses = not arguments.get("inputs") and (sizes or rankless)
    lead = "A test to paste, with your own sizes:" if has_guesses else "A test to paste:"
    return Text(f"def test_{name}(nnperf):\n{call}", "code", lead)


def inspect(model: Model, path: str, dims: Mapping[str, int], arguments: Mapping[str, object]) -> list[Block]:
    """The model's tables, then a test for it. `arguments` are further keywords that the test must pass."""
    described = outline(model, dims)
    free = {axis: size for axis, size in described.example_dims.items() if axis not in dims}
    working = working_sizes(model, None, described.example_dims, free, Path.cwd())
    described = replace(described, example_dims=working or described.example_dims)
    guessed = () if arguments.get("inputs") else [*free, *(x.name for x in described.inputs if x.axes is None)]
    warning = (
        "No sizes were found at which it works, so put in those that you use."
        if working is None and free
        else f"The sizes of {some_of(guessed)} below are guesses, which may cost far more or less than your real calls."
    )
    return [
        Text(described.name, "heading"),
        _tensors("input", described.inputs),
        _tensors("output", described.outputs),
        _facts(described),
        _op_counts(described),
        *([Text(warning)] if guessed else []),
        _test(described, path, arguments),
    ]
