"""A baseline's JSON: what it holds, and how it is written and read."""

from __future__ import annotations

import json
import textwrap
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from ...core import schemas
from ...core.errors import NnperfError
from ...core.metrics import COUNTS
from ...core.results import Op, Result
from ...core.serial import from_plain, parse_json, to_plain
from ...core.settings import Settings, TwinKind
from ...core.units import title_of

SCHEMA_VERSION = 3
MAX_OPS = 500_000
_IF_SET = ("code", "part", "relative_latency")
_OP_FIELDS = (
    "name", "op_type", "domain", "scope", "source", "attributes", "dtype", "input_shapes", "output_shapes", "macs",
    "elementwise_flops", "params", "weight_bytes", "output_bytes", "workspace_bytes", "calls", "parent",
    "depends_on_values", "uncounted", "trees", "host_syncs", "collective_bytes",
)  # fmt: skip
_DEFAULTS = {each.name: each.default for each in fields(Op)} | {"dtype": "float32"}
_FROM_FORMAT_2, _FROM_FORMAT_3 = {"since": 2}, {"since": 3}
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


class Module(NamedTuple):
    """A Python module as a test used it. Its digests leave out comments and layout."""

    syntax: str
    executed: str
    """The digest without the bodies of the functions that did not run."""
    functions: tuple[str, ...] | None
    """The qualified names of those that ran. None if any may have."""


@dataclass(frozen=True)
class Code:
    """What a call's test used of its project."""

    files: dict[str, str]
    """The start of each one's digest, by its path from the top of the repository."""
    is_complete: bool
    """False if native code or a child process may have read others."""
    counted_on: str = ""
    """The runtime and the kind of machine, which decide what kernels torch runs."""
    modules: dict[str, Module] = field(default_factory=dict, metadata=_FROM_FORMAT_3)
    """Those of `files` that it imported, and did not read in any other way."""
    absent: tuple[str, ...] = field(default=(), metadata=_FROM_FORMAT_3)
    """The paths that it looked for and did not find."""
    ignored: dict[str, str] = field(default_factory=dict, metadata=_FROM_FORMAT_3)
    """As `files`, for the paths that git ignores."""


@dataclass(frozen=True)
class Environment:
    """The packages that ran a subject. Each table has versions by the distributions' normalised names."""

    platform: str
    packages: dict[str, str]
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
    """Format 1 has it only where there is no twin."""
    unrepeatable: tuple[str, ...] = ()
    """Metrics that came out differently when counted twice."""
    times: dict[str, StoredTime] = field(default_factory=dict)
    schema_version: int = SCHEMA_VERSION

    project: str | None = field(default=None, metadata=_FROM_FORMAT_2)
    """See `naming.project_of`."""
    committed: dict[str, Any] | None = field(default=None, metadata=_FROM_FORMAT_2)
    """See `Settings.committed`."""
    inputs_sha256: str | None = field(default=None, metadata=_FROM_FORMAT_2)
    external_data: bool | None = field(default=None, metadata=_FROM_FORMAT_2)
    twin: TwinKind = field(default="weightless", metadata=_FROM_FORMAT_2)
    twin_proven: bool = field(default=True, metadata=_FROM_FORMAT_2)
    """Whether the twin was shown to run as fast as the model. There may have been too little time."""
    twin_factors: dict[str, float] = field(default_factory=dict, metadata=_FROM_FORMAT_2)
    """The model's start-up or memory over its twin's, where they differ. A twin has no metadata to read."""
    finite: dict[str, bool] | None = field(default=None, metadata=_FROM_FORMAT_2)
    """Whether each output was finite. None if the model was not run."""
    code: Code | None = field(default=None, metadata=_FROM_FORMAT_2)
    """The files that a call uses. Only the baseline of a call has this key."""
    part: str = field(default="", metadata=_FROM_FORMAT_2)
    """The label of its size or phase. The file is headed by the largest size, or the last phase."""
    parts: tuple[Baseline, ...] = field(default=(), metadata={"stored": False, **_FROM_FORMAT_2})
    """The others. In the file, each has its ops, and those keys in which it differs."""
    environment: Environment | None = field(default=None, metadata=_FROM_FORMAT_3)
    """None if it is unknown."""
    relative_latency: RelativeLatency | None = field(default=None, metadata=_FROM_FORMAT_3)
    """None until an update changes it."""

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


def _in_format(record: Baseline | Code, version: int) -> dict[str, Any]:
    own = (each.name for each in fields(record) if each.metadata.get("since", 1) <= version)
    return {name: to_plain(getattr(record, name)) for name in own if name not in ("counts", "parts")}


def _document(baseline: Baseline) -> dict[str, Any]:
    counts = baseline.counts
    data: dict[str, Any] = _in_format(baseline, baseline.schema_version) | {
        "code": baseline.code and _in_format(baseline.code, baseline.schema_version),
        "counts": {metric.name: value for metric in COUNTS if (value := metric.of(counts)) is not None},
        "inputs": to_plain(counts.inputs),
        "outputs": to_plain(counts.outputs),
        "ops": [op_entry(op) for op in counts.ops],
    }
    if counts.exported_params is not None:
        data["counts"]["exported_params"] = counts.exported_params
    if baseline.part:
        data["curves"] = to_plain(counts.curves)
    if data.get("committed") and not data["committed"].get("genai_config", True):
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
        is_long |= key == "committed" and bool(value) and "genai_config" in value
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
    version = data.get("schema_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise ValueError(
            f"it is in format version {version}, from a newer pytest-nnperf than this one, which reads up to "
            f"{SCHEMA_VERSION}; upgrade pytest-nnperf"
        )
    baseline, others = _baseline(data, known_ops), data.pop("parts", [])
    return replace(baseline, parts=tuple(_baseline(data | each, known_ops) for each in others))


def _baseline(data: Any, known_ops: dict[str, Op] | None) -> Baseline:
    entries = data.get("ops") if isinstance(data, dict) else None
    # Checking thousands of ops against the schema takes seconds. `_op` makes the same checks quickly.
    if problem := schemas.violation("baseline", data | {"ops": []} if isinstance(entries, list) else data):
        raise ValueError(f"it does not match the baseline schema ({problem})")
    if len(data["ops"]) > MAX_OPS:
        raise ValueError(f"it has more ops than the limit of {MAX_OPS:,}")
    # A count that the file lacks keeps its default, None, and is not compared.
    totals = {name: value for name, value in data["counts"].items() if name in _RESULT_FIELDS}
    counts: dict[str, Any] = totals | {"model": "baseline", "macs": data["counts"]["flops"] // 2, "ops": []}
    counts |= {key: data.get(key, []) for key in ("inputs", "outputs", "curves")}
    try:
        baseline = from_plain(Baseline, data | {"counts": counts})
        ops = tuple(_op(entry, index, known_ops) for index, entry in enumerate(data["ops"]))
        committed = baseline.committed and Settings().merged(baseline.committed, "committed").execution_settings()
    except (TypeError, NnperfError) as error:
        raise ValueError(f"it does not match the baseline schema ({error})") from None
    return replace(baseline, counts=replace(baseline.counts, ops=ops), committed=committed)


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
