"""A baseline's JSON: what it holds, and how it is written and read."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ...core import schemas
from ...core.metrics import COUNTS
from ...core.results import Measurement, Op, TensorInfo
from ...core.serial import from_plain, parse_json, to_plain
from ...subjects.onnx.model.build import MAX_NODES

SCHEMA_VERSION = 1
_OP_FIELDS = (
    "name", "op_type", "domain", "scope", "source", "attributes", "dtype", "input_shapes", "output_shapes", "macs",
    "elementwise_flops", "params", "weight_bytes", "output_bytes", "workspace_bytes", "calls", "parent",
    "depends_on_values", "uncounted",
)  # fmt: skip
_DEFAULTS = {each.name: each.default for each in fields(Op)} | {"dtype": "float32"}


@dataclass(frozen=True)
class StoredTime:
    """What one machine measured."""

    runtime: str
    median_s: float
    undisturbed_s: float
    """The lower quartile, on the CPU clock where that applies. `drift` compares this."""
    kernels: dict[str, int] = field(default_factory=dict)
    op_times_us: tuple[float | None, ...] = ()


@dataclass(frozen=True)
class Baseline:
    test: str
    name: str | None
    counts: Measurement
    settings: dict[str, Any]
    """The settings that counts depend on."""
    revisions: dict[str, int]
    graph_sha256: str
    runtime: str
    twin_sha256: str | None = None
    no_twin_reason: str | None = None
    weights_sha256: str | None = None
    """Only where there is no twin: it tells whether the model is the very one recorded."""
    unrepeatable: tuple[str, ...] = ()
    """Metrics that came out differently when counted twice."""
    times: dict[str, StoredTime] = field(default_factory=dict)
    project: str | None = None
    """See `naming.project_of`."""


_AS_THEY_ARE = (
    "test", "name", "settings", "revisions", "graph_sha256", "runtime", "twin_sha256", "no_twin_reason",
    "weights_sha256",
)  # fmt: skip


def op_entry(op: Op) -> dict[str, Any]:
    """Fields that hold their default are left out."""
    return {name: to_plain(value) for name in _OP_FIELDS if (value := getattr(op, name)) != _DEFAULTS[name]}


def dump(baseline: Baseline) -> bytes:
    """Sorted keys and one op per line, for reading in review."""
    counts = baseline.counts
    header = {name: getattr(baseline, name) for name in _AS_THEY_ARE} | {
        "schema_version": SCHEMA_VERSION,
        "counts": {metric.name: getattr(counts, metric.name) for metric in COUNTS},
        "inputs": to_plain(counts.inputs),
        "outputs": to_plain(counts.outputs),
        "unrepeatable": list(baseline.unrepeatable),
        "times": to_plain(baseline.times),
        "ops": [op_entry(op) for op in counts.ops],
    }
    if baseline.project is not None:
        header["project"] = baseline.project

    def line(value: object) -> str:
        return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)

    def entry(key: str, value: Any) -> str:
        if value and key in ("inputs", "outputs", "ops"):
            return f'  "{key}": [\n' + ",\n".join(f"    {line(item)}" for item in value) + "\n  ]"
        if value and key in ("counts", "times"):
            return f'  "{key}": {{\n' + ",\n".join(f"    {line(k)}: {line(value[k])}" for k in sorted(value)) + "\n  }"
        return f'  "{key}": {line(value)}'

    return ("{\n" + ",\n".join(entry(key, header[key]) for key in sorted(header)) + "\n}\n").encode()


def parse(content: bytes) -> Baseline:
    """Raises ValueError with the cause."""
    data = parse_json(content)
    version = data.get("schema_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise ValueError(
            f"it is in format version {version}, from a newer pytest-nnperf than this one, which reads up to "
            f"{SCHEMA_VERSION}; upgrade pytest-nnperf"
        )
    entries = data.get("ops") if isinstance(data, dict) else None
    # Checking thousands of ops against the schema takes seconds. `_op` makes the same checks quickly.
    if problem := schemas.violation("baseline", data | {"ops": []} if isinstance(entries, list) else data):
        raise ValueError(f"it does not match the baseline schema ({problem})")
    if len(data["ops"]) > MAX_NODES:
        raise ValueError(f"it has more ops than the limit of {MAX_NODES:,}")
    try:
        totals = {metric.name: data["counts"][metric.name] for metric in COUNTS}
        described = {"model": "baseline", "macs": totals.pop("flops") // 2, "ops": [], **totals}
        counts = from_plain(Measurement, described | {key: data[key] for key in ("inputs", "outputs")})
        ops = tuple(_op(entry, index) for index, entry in enumerate(data["ops"]))
        times = {key: from_plain(StoredTime, entry) for key, entry in data["times"].items()}
    except TypeError as error:
        raise ValueError(f"it does not match the baseline schema ({error})") from None
    plain = {name: data[name] for name in _AS_THEY_ARE} | {"project": data.get("project")}
    return Baseline(counts=replace(counts, ops=ops), unrepeatable=tuple(data["unrepeatable"]), times=times, **plain)


def _op(entry: Any, index: int) -> Op:
    if not isinstance(entry, dict) or not {"name", "op_type"} <= set(entry) <= set(_OP_FIELDS):
        raise TypeError(f"op {index} has missing or unknown fields")
    op = from_plain(Op, {"dtype": _DEFAULTS["dtype"]} | entry)
    if any(type(value) is int and value < 0 for value in entry.values()) or (op.parent or -1) >= index:
        raise TypeError(f"op {index} has a number out of range")
    return op


def describe_inputs(inputs: tuple[TensorInfo, ...]) -> str:
    return ", ".join(
        f"{name} {dtype}{list(shape or ())}" for name, dtype, shape in sorted(inputs, key=lambda each: each.name)
    )
