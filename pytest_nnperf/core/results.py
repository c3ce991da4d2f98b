"""What was counted and timed for one model."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from .serial import to_plain
from .timings import Timing
from .units import bits_of, plural

Shape = tuple[int, ...]
RowKind = Literal["op", "runtime", "unattributed", "unused", "python", "kernel"]
"""One of the user's ops; a kernel that the runtime added; one that was not traced to an op; unread weights; the time
that a call spends at a line, outside any op; or a device's kernel that no op launched."""
WAITING, THREAD_POOL = "Waiting", "ThreadPool"
"""The types of a service's rows for the time that requests are blocked at a line, and for native threads' CPU time."""
GRAPH_BREAK, RECOMPILE = "GraphBreak", "Recompile"
"""The types of the ops that stand for those events in a compiled call."""
PREFILL, DECODE = "prefill", "decode"
TRAINING_PHASES = RECOMPUTE, BACKWARD, OPTIMISER = "recompute", "backward", "optimiser_step"
SHARED_CACHE, COPIED_CACHE = "cache=shared", "cache=copied"
"""Among the attributes of an attention op that onnxruntime-genai runs."""
NO_FORMULA, UNWATCHED = "no formula", "the call raises while its ops are watched"
"""Two of the reasons in `Op.uncounted`."""
_FRAMEWORKS = ("torch/", "onnxruntime/", "onnxscript/", "onnx_ir/", "jax/", "jaxlib/", "flax/", "pytest_nnperf/", "<")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str

    @property
    def in_framework(self) -> bool:
        """Whether this is torch's or the exporter's own code, as opposed to the model's."""
        return self.file.startswith(_FRAMEWORKS)


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: Shape | None


class LiveTensor(NamedTuple):
    name: str
    producer: str
    shape: Shape | None
    bytes: int


class Trees(NamedTuple):
    """The size of a tree ensemble."""

    trees: int
    nodes: int
    depth: int

    def __str__(self) -> str:
        return f"{plural(self.trees, 'tree')}, {plural(self.nodes, 'node')}, depth {self.depth}"


@dataclass(frozen=True, slots=True)
class Op:
    """One node of a graph, or one operator that a call runs. Costs are summed over its `calls`. None means unknown.

    Example: `max(result.ops, key=lambda op: op.flops or 0).name`
    """

    name: str
    op_type: str
    domain: str = ""
    scope: str = ""
    source: str | None = None
    stack: tuple[Frame, ...] = ()
    attributes: str = ""
    dtype: str = ""
    input_shapes: tuple[Shape | None, ...] = ()
    output_shapes: tuple[Shape | None, ...] = ()
    macs: int | None = 0
    elementwise_flops: int | None = 0
    params: int = 0
    weight_bytes: int = 0
    output_bytes: int | None = 0
    workspace_bytes: int = 0
    live_bytes: int = 0
    calls: int = 1
    parent: int | None = None
    producers: tuple[int, ...] = ()
    depends_on_values: bool = False
    uncounted: str | None = None

    time_s: float | None = None
    cpu_time_s: float | None = None
    accelerator_time_s: float | None = None
    mean_time_s: float | None = None
    first_time_s: float | None = None
    start_s: float | None = None
    device: str | None = None
    kernel: str | None = None
    fused_into: str | None = None
    kind: RowKind = "op"
    trees: Trees | None = None
    host_syncs: int = 0
    """How often it would make the host wait for an accelerator."""
    collective_bytes: int = 0
    """The size of the tensors that this rank gives to it, if it is a collective."""
    function_calls: int | None = None
    """For a line of Python: how often its function is called in one run."""
    page_faults: int | None = None
    collector_s: float | None = None
    """The garbage collector's time at a line of Python. This and `page_faults` are None if none were seen."""
    time_spread_s: float = field(default=0.0, metadata={"stored": False})
    """Where it was profiled several times: how much longer it took in the worst than `time_s`, which is the best."""

    @classmethod
    def extra_row(cls, kind: RowKind, name: str, op_type: str, **figures: Any) -> Op:
        """A row that is none of the user's ops. Released reports show its kind as its domain too."""
        return cls(name, op_type, domain=kind, kind=kind, calls=0, **figures)

    @property
    def flops(self) -> int | None:
        return None if self.macs is None else 2 * self.macs

    @property
    def activation_bytes(self) -> int | None:
        return None if self.output_bytes is None else self.output_bytes + self.workspace_bytes

    @property
    def memory_bytes(self) -> int | None:
        activations = self.activation_bytes
        return None if activations is None else activations + self.weight_bytes

    @property
    def folded_bytes(self) -> int:
        """The size of what it computes from weights alone. The runtime does that once, and keeps the result."""
        if self.output_bytes != 0 or not self.calls or self.op_type == "Constant":
            return 0
        return sum(prod(shape) for shape in self.output_shapes if shape is not None) * bits_of(self.dtype) // 8

    @property
    def resident_bytes(self) -> int | None:
        memory = self.memory_bytes
        return None if memory is None else memory + self.folded_bytes

    @property
    def graph_breaks(self) -> int:
        return int(self.op_type in (GRAPH_BREAK, RECOMPILE))

    @property
    def phase(self) -> str:
        """One of `TRAINING_PHASES`, which the name of a training step's op shows. Empty for any other op."""
        return next((each for each in TRAINING_PHASES if f".{each}.{self.op_type}" in f".{self.name}"), "")

    @property
    def label(self) -> str:
        """The name, with its scope in front where the name does not show it."""
        return self.name if self.scope in self.name else f"{self.scope}/{self.name}"

    def to_dict(self) -> dict[str, Any]:
        return {**to_plain(self), "flops": self.flops}


class Span(NamedTuple):
    """One execution of one kernel."""

    op: int
    """An index into `Result.rows`."""
    start_s: float
    duration_s: float
    cpu_s: float
    """The duration without nested kernels and without waiting for a device."""
    accelerator_s: float | None
    thread: int
    stream: int | None = None
    """Set if the span is the kernel itself, on that stream of the device."""


class Roofline(NamedTuple):
    """The best rates measured on the device."""

    flops_per_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Profile:
    """What the runtime's profiler saw, apart from the times that sit on each op."""

    run_s: tuple[float, ...]
    kernels: dict[str, int] = field(hash=False)
    glue: tuple[Op, ...] = ()
    """Kernels that the runtime added, such as layout changes and copies, by type."""
    attributed: float = 1.0
    """The share of kernel time that was traced to the user's nodes or to known glue."""
    arena_peak_bytes: int | None = None
    roofline: Roofline | None = None
    steps: tuple[tuple[Span, ...], ...] = field(default=(), repr=False, metadata={"stored": False})


@dataclass(frozen=True)
class Service:
    """The load that a subject is put under, and what that showed beyond its `Timing`."""

    clients: int
    rate: float | None
    """Arrivals per second. With None, each client sends its next request when the last is answered."""
    requests: int
    sizes: tuple[int, ...] = field(default=(), repr=False, metadata={"stored": False})
    """For each request, the elements and characters of its inputs."""
    cores: int | None = None
    """How many the machine lets it use."""
    resident_bytes: int | None = None
    """What the whole process held under load."""
    shortage: str = ""
    """A clause, if too few cores were free."""
    is_overloaded: bool = False
    """Whether it could not keep up with `rate`."""


class Curve(NamedTuple):
    """How a total grows with one axis of a sweep, at large sizes."""

    axis: str
    quantity: str
    """The field of `Op` that is summed."""
    coefficients: tuple[float, ...]
    """The coefficients of a polynomial, from its constant up. The last is not zero, unless it is the only one."""
    ops: tuple[str, ...] = ()
    """The costliest of those that have the highest power."""

    @property
    def power(self) -> int:
        return len(self.coefficients) - 1


@dataclass(frozen=True, repr=False)
class Result:
    """The counts of one model on one set of inputs, with its times if it was timed. Totals leave out `uncounted`.

    Example: `assert result.flops < 1e9`
    """

    model: str
    macs: int
    elementwise_flops: int
    params: int
    weight_bytes: int
    peak_activation_bytes: int
    ops: tuple[Op, ...]
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    peak_tensors: tuple[LiveTensor, ...] = ()
    notes: tuple[str, ...] = ()
    timing: Timing | None = None
    profile: Profile | None = None
    peak_rss_bytes: int | None = None
    """The most resident memory that opening and running it added to a new process."""
    exported_params: int | None = None
    """For a torch module, whose `params` are its own: the elements of its export's weights."""
    graph_breaks: int | None = None
    """The lines at which `torch.compile` breaks its graph or compiles again after warm-up. None if it is not used."""
    curves: tuple[Curve, ...] = ()
    """How its counts grow with each swept axis. Only the largest size of a sweep has them."""
    host_syncs: int | None = None
    """How often a torch call makes the host wait for a tensor's values. None if it runs no torch op."""
    state_bytes: int | None = None
    """The tensors that a call makes once and keeps, such as an optimiser's state. Gradients are not among them."""
    gradient_bytes: int | None = None
    """The gradients of a training step."""
    kept_gradient_bytes: int = 0
    """Those of the gradients that stay from call to call. The others are among the activations."""
    trainable_params: int | None = None
    collective_bytes: int | None = None
    """The bytes that this rank gives to collectives in one call. None if it runs no torch op and no `shard_map`."""
    peak_device_bytes: int | None = None
    """The most memory that a new process held on its accelerator, for the model and two calls."""
    device_tensors: tuple[LiveTensor, ...] = ()
    """The largest tensors that stay on the accelerator between calls."""

    service: Service | None = None
    """This and the next two are for `serve`. The counts are then the mean request's, and `timing` is under load."""
    requests_per_s: float | None = None
    cpu_s_per_request: float | None = None

    kv_cache_bytes: int | None = None
    """The keys and values held after the last step. This and those below are for a generation."""
    first_token_s: float | None = None
    per_token_s: float | None = None
    tokens_per_s: float | None = None
    """Over the whole batch, after the first token."""
    prefill: Result | None = field(default=None, metadata={"stored": False})
    decode: Result | None = field(default=None, metadata={"stored": False})
    """The last step. Its `timing` is over all the steps. None if only one token is made."""

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + (self.state_bytes or 0) + self.kept_gradient_bytes + self.peak_activation_bytes

    @property
    def shown_s(self) -> float | None:
        """The time that tables and charts show. It is a mean for decoding, whose steps differ in cost."""
        if self.timing is None:
            return None
        is_decoding = self.per_token_s and not self.first_token_s
        return statistics.fmean(self.timing.steady_samples_s) if is_decoding else self.timing.undisturbed_s

    @property
    def trees(self) -> Trees | None:
        """The size of all its tree ensembles together."""
        if not (ensembles := [op.trees for op in self.ops if op.trees]):
            return None
        trees, nodes, depths = zip(*ensembles, strict=True)
        return Trees(sum(trees), sum(nodes), max(depths))

    @cached_property
    def uncounted(self) -> tuple[str, ...]:
        """The types of the ops that have no formula or no knowable shape. `Op.uncounted` gives each reason."""
        return tuple(dict.fromkeys(op.op_type for op in self.ops if op.uncounted))

    @property
    def depends_on_values(self) -> bool:
        return any(op.depends_on_values for op in self.ops)

    @cached_property
    def rows(self) -> tuple[Op, ...]:
        """The ops, then rows for runtime glue and for weights that no op reads, so that rows add up to totals."""
        rows = self.ops + (self.profile.glue if self.profile else ())
        spare_bytes = self.weight_bytes - sum(op.weight_bytes for op in self.ops)
        spare = self.params - sum(op.params for op in self.ops)
        if spare_bytes or spare:
            rows += (Op.extra_row("unused", "(unused weights)", "(unused)", params=spare, weight_bytes=spare_bytes),)
        return rows

    def view(self, kind: str = "summary", *, format: str = "text", **options: Any) -> str:
        """Renders the view summary, op, scope, code or graph, as text, markdown, csv, json, html or trace.

        Example: `print(result.view("scope", depth=2, order_by="flops"))`
        """
        from ..report.render import view

        return view(self, kind, format, options)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data."""
        data: dict[str, Any] = to_plain(self)
        for entry, op in zip(data["ops"], self.ops, strict=True):
            entry["flops"] = op.flops
        derived = {"flops": self.flops, "uncounted": list(self.uncounted), "depends_on_values": self.depends_on_values}
        phases = {name: phase.to_dict() for name, phase in ((PREFILL, self.prefill), (DECODE, self.decode)) if phase}
        return data | derived | phases

    def __repr__(self) -> str:
        extra = f", uncounted={self.uncounted}" if self.uncounted else ""
        if self.timing:
            extra += f", median_s={self.timing.median_s:.3g}"
        return f"Result({self.model!r}, flops={self.flops:_}, params={self.params:_}, ops={len(self.ops)}{extra})"


def describe_runtime(runtime: str) -> str:
    """The runtime's name and version. A graph's is stored as onnxruntime's bare version."""
    return f"onnxruntime {runtime}" if runtime[:1].isdecimal() else runtime


def describe_tensors(tensors: Iterable[TensorInfo]) -> str:
    """A whole number, whose type holds its value as in "int=3", reads as `name=3`."""
    return ", ".join(
        f"{name}={dtype.partition('=')[2]}" if "=" in dtype else f"{name} {dtype}{list(shape) if shape else ''}"
        for name, dtype, shape in tensors
    )
