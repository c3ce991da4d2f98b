"""A baseline's JSON: what it holds, and how it is written and read."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ...core.errors import NnperfError
from ...core.metrics import COUNTS
from ...core.results import Op, Result
from ...core.serial import from_plain, parse_json, to_plain
from ...core.settings import Settings, TwinKind
from ...core.units import title_of
from .migration import SCHEMA_VERSION, migrated

MAX_OPS, _MAX_PARTS, _MAX_COEFFICIENTS = 500_000, 256, 64
SHORTEST_STORED_S = 1e-9
_IF_SET = ("code", "part", "relative_latency", "is_migrated")
_OP_FIELDS = (
    "name", "op_type", "domain", "scope", "source", "attributes", "dtype", "input_shapes", "output_shapes", "macs",
    "elementwise_flops", "params", "weight_bytes", "output_bytes", "workspace_bytes", "calls", "parent",
    "depends_on_values", "uncounted", "trees", "host_syncs", "collective_bytes",
)  # fmt: skip
_DEFAULTS = {each.name: each.default for each in fields(Op)} | {"dtype": "float32"}
_RESULT_FIELDS = {each.name for each in fields(Result)}


@dataclass(frozen=True)
class StoredTime:
    """What one machine measured."""

    runtime: str
    median_s: float
    undisturbed_s: float
    """The lower quartile, on the CPU clock where that applies. `drift` compares this."""
    kernels: dict[str, int] = field(default_factory=dict)
    op_times_us: tuple[float | None, ...] = ()

    def applied_to(self, counts: Result) -> Result:
        """The counts with these times on their ops."""
        if len(self.op_times_us) != len(counts.ops):
            return counts
        times = (None if time is None else time / 1e6 for time in self.op_times_us)
        return replace(counts, ops=tuple(replace(op, time_s=x) for op, x in zip(counts.ops, times, strict=True)))


@dataclass(frozen=True)
class CountingSettings:
    """The settings that counts depend on."""

    conv_transpose: str
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Code:
    """What a call's test used of its project."""

    files: dict[str, str]
    """The start of each one's digest, by its path from the top of the repository."""
    counted_on: str = ""
    """The runtime and the kind of machine, which decide what kernels torch runs."""
    modules: dict[str, str] = field(default_factory=dict)
    """For those of `files` that it only imported, a digest that leaves out comments and layout."""
    absent: tuple[str, ...] = ()
    """The paths that it looked for and did not find."""
    ignored: dict[str, str] = field(default_factory=dict)
    """As `files`, for the paths that git ignores. `private_paths` says how these and `absent` are stored."""


@dataclass(frozen=True)
class Environment:
    """The packages that ran a subject. Each table has versions by the distributions' normalised names."""

    platform: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    python: str = ""
    """Its major and minor version. It is empty for a graph, whose speed does not depend on it."""
    requirements: dict[str, str] = field(default_factory=dict)
    """What `packages` require and the test did not import. An old package may refuse to run without them."""
    missing: tuple[str, ...] = ()
    """The modules that the project tried and failed to import."""


@dataclass(frozen=True)
class RelativeLatency:
    """The product of the paired latency ratios that updates have accepted. Two versions divide to give their ratio."""

    ratio: float = 1.0
    series: int = 0
    """It is raised by an update that could not compare latency. Only versions of one series can be divided."""


@dataclass(frozen=True)
class Baseline:
    """The file has a key for each field, except that `counts` is spread over counts, inputs, outputs and ops."""

    test: str
    name: str | None
    counts: Result
    settings: CountingSettings
    revisions: dict[str, int]
    graph_sha256: str
    runtime: str
    twin_sha256: str | None = None
    no_twin_reason: str | None = None
    weights_sha256: str | None = None
    unrepeatable: tuple[str, ...] = ()
    """Metrics that came out differently when counted twice."""
    times: dict[str, StoredTime] = field(default_factory=dict)
    project: str | None = None
    """See `naming.project_of`."""
    committed: dict[str, Any] = field(default_factory=dict)
    """See `Settings.committed`. The old side has today's value of any setting that is not here."""
    inputs_digest: str | None = None
    """A `slow_digest` of `Identity.inputs_sha256`."""
    external_data: bool | None = None
    twin: TwinKind = "weightless"
    twin_proven: bool = True
    """Whether the twin was shown to run as fast as the model. There may have been too little time."""
    twin_factors: dict[str, float] = field(default_factory=dict)
    """The model's start-up or memory over its twin's, where they differ. A twin has no metadata to read."""
    finite: dict[str, bool] | None = None
    """Whether each output was finite. None if the model was not run."""
    code: Code | None = None
    """The files that a call uses. Only the baseline of a call has this key."""
    part: str = ""
    """The label of its size or phase. The file is headed by the largest size, or the last phase."""
    parts: tuple[Baseline, ...] = field(default=(), metadata={"stored": False})
    """The others. In the file, each has its ops, and those keys in which it differs."""
    environment: Environment = field(default_factory=Environment)
    relative_latency: RelativeLatency | None = None
    """None until an update changes it."""
    is_migrated: bool = False
    """Whether it came from a file in an earlier format, which an update replaces. No check depends on that."""

    @property
    def title(self) -> str:
        return title_of(self.test, self.name)

    @property
    def has_real_weights(self) -> bool:
        """Whether its old side computes the recorded model's values."""
        return bool(self.code) or self.twin == "exact"

    @property
    def every_part(self) -> tuple[Baseline, ...]:
        """A baseline for each size or phase. The one that heads the file comes last."""
        return (*self.parts, replace(self, parts=()))


def op_entry(op: Op) -> dict[str, Any]:
    """Fields that hold their default are left out."""
    return {name: to_plain(value) for name in _OP_FIELDS if (value := getattr(op, name)) != _DEFAULTS[name]}


def _document(baseline: Baseline) -> dict[str, Any]:
    counts = baseline.counts
    data: dict[str, Any] = to_plain(replace(baseline, counts=replace(counts, ops=()))) | {
        "schema_version": SCHEMA_VERSION,
        "counts": {metric.name: value for metric in COUNTS if (value := metric.of(counts)) is not None},
        "inputs": to_plain(counts.inputs),
        "outputs": to_plain(counts.outputs),
        "ops": [op_entry(op) for op in counts.ops],
    }
    if counts.exported_params is not None:
        data["counts"]["exported_params"] = counts.exported_params
    if baseline.part:
        data["curves"] = to_plain(counts.curves)
    if not data["committed"].get("genai_config", True):
        del data["committed"]["genai_config"]
    return {key: value for key, value in data.items() if value or key not in _IF_SET}


def _line(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _text(data: dict[str, Any]) -> str:
    def entry(key: str, value: Any) -> str:
        if value and key in ("inputs", "outputs", "ops", "curves", "parts"):
            items = map(_text if key == "parts" else _line, value)
            return "[\n" + textwrap.indent(",\n".join(items), "  ") + "\n]"
        if value and key in ("counts", "times", "modules"):
            return "{\n" + ",\n".join(f"  {_line(name)}: {_line(value[name])}" for name in sorted(value)) + "\n}"
        if value and key == "code" and value.get("modules"):
            return _text(value)
        is_long = key in ("code", "environment", "files", "ignored")
        is_long |= key == "committed" and "genai_config" in value
        return json.dumps(value, sort_keys=True, indent=2) if is_long else _line(value)

    return (
        "{\n" + textwrap.indent(",\n".join(f'"{key}": {entry(key, data[key])}' for key in sorted(data)), "  ") + "\n}"
    )


def dump(baseline: Baseline) -> bytes:
    """Sorted keys and one op per line, for reading in review."""
    data, unset = _document(baseline), {"relative_latency": None}
    others = [
        {key: value for key, value in (unset | _document(part)).items() if key == "ops" or value != data.get(key)}
        for part in baseline.parts
    ]
    return (_text(data | ({"parts": others} if others else {})) + "\n").encode()


def parse(content: bytes, known_ops: dict[str, Op] | None = None) -> Baseline:
    """Reads a baseline, or raises ValueError. Versions that are given one `known_ops` share their equal ops."""
    data = parse_json(content)
    try:
        baseline, others = _baseline(data, known_ops), data.pop("parts", [])
        _require(len(others) <= _MAX_PARTS, "parts")
        return replace(baseline, parts=tuple(_baseline(data | part, known_ops) for part in others))
    except (TypeError, KeyError, AttributeError, NnperfError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"it does not match the baseline schema ({problem})") from None


def _baseline(stored: Any, known_ops: dict[str, Op] | None) -> Baseline:
    """Building each record checks its types, so the published schema, which is slow to apply, is not needed."""
    data = migrated(stored)
    if len(data["ops"]) > MAX_OPS:
        raise ValueError(f"it has more ops than the limit of {MAX_OPS:,}")
    for name, count in data["counts"].items():
        _require(type(count) is int and count >= 0, f"counts.{name}")
    # A count that the file lacks keeps its default, None, and is not compared.
    totals = {name: value for name, value in data["counts"].items() if name in _RESULT_FIELDS}
    counts: dict[str, Any] = totals | {"model": "baseline", "macs": data["counts"]["flops"] // 2, "ops": []}
    counts |= {"inputs": data["inputs"], "outputs": data["outputs"], "curves": data.get("curves", [])}
    baseline = from_plain(Baseline, data | {"counts": counts})
    _check_values(baseline)
    ops = tuple(_op(entry, index, known_ops) for index, entry in enumerate(data["ops"]))
    committed = baseline.committed and Settings().merged(baseline.committed, "committed").execution_settings()
    return replace(baseline, counts=replace(baseline.counts, ops=ops), committed=committed)


def _require(is_valid: object, key: str) -> None:
    if not is_valid:
        raise TypeError(f"{key} has a value that is not allowed")


def _check_values(baseline: Baseline) -> None:
    """The limits that types do not express."""
    for name in ("graph_sha256", "twin_sha256", "weights_sha256"):
        _require((digest := getattr(baseline, name)) is None or re.fullmatch("[0-9a-f]{64}", digest), name)
    counts, times = baseline.counts, baseline.times.values()
    _require(all(size >= 0 for tensor in (*counts.inputs, *counts.outputs) for size in tensor.shape or ()), "shape")
    _require(all(0 < len(curve.coefficients) <= _MAX_COEFFICIENTS for curve in counts.curves), "curves")
    _require(all(min(time.median_s, time.undisturbed_s) >= SHORTEST_STORED_S for time in times), "times")
    _require(baseline.settings.conv_transpose in ("input", "output"), "conv_transpose")
    _require(all(factor > 0 for factor in baseline.twin_factors.values()), "twin_factors")
    _require(not baseline.relative_latency or baseline.relative_latency.ratio > 0, "relative_latency")


def _op(entry: Any, index: int, known: dict[str, Op] | None = None) -> Op:
    if known is not None:
        key = repr(entry)
        return known.get(key) or known.setdefault(key, _op(entry, index))
    if not isinstance(entry, dict) or not {"name", "op_type"} <= set(entry) <= set(_OP_FIELDS):
        raise TypeError(f"op {index} has missing or unknown fields")
    op = from_plain(Op, {"dtype": _DEFAULTS["dtype"]} | entry)
    if any(type(value) is int and value < 0 for value in entry.values()) or (op.parent or -1) >= index:
        raise TypeError(f"op {index} has a number out of range")
    return op
