"""The metrics and budgets. An entry here drives storage, checks, settings and columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from . import units

if TYPE_CHECKING:
    from .results import Result


@dataclass(frozen=True)
class Quantity:
    """Something that each op has an amount of."""

    op_field: str
    title: str
    format: Callable[[float], str]


FLOPS = Quantity("flops", "FLOPs", units.format_count)
ELEMENTWISE = Quantity("elementwise_flops", "elementwise", units.format_count)
PARAMS = Quantity("params", "params", units.format_count)
WEIGHTS = Quantity("weight_bytes", "weights", units.format_bytes)
ACTIVATIONS = Quantity("activation_bytes", "memory", units.format_bytes)
MEMORY = Quantity("memory_bytes", "memory", units.format_bytes)
RESIDENT = Quantity("resident_bytes", "resident", units.format_bytes)
CACHE = Quantity("activation_bytes", "cache", units.format_bytes)
BREAKS = Quantity("graph_breaks", "breaks", "{:.0f}".format)
SYNCS = Quantity("host_syncs", "syncs", "{:.0f}".format)
COLLECTIVES = Quantity("collective_bytes", "sent", units.format_bytes)
TIME = Quantity("time_s", "time", units.format_seconds)
RATE = Quantity("time_s", "time", units.format_rate)
STARTUP = Quantity("resident_bytes", "start-up", units.format_seconds)
"""Start-up time. No op has one, so it is explained by the bytes that must be loaded or computed beforehand."""
MEASURED_BYTES = Quantity("", "memory", units.format_bytes)
MEASURED_TIME = Quantity("", "time", units.format_seconds)
"""These two are for metrics that no field of `Op` explains."""


class Rule(Enum):
    """How a metric is compared with its reference."""

    EXACT = auto()
    """Two counts, the old one stored in the baseline."""
    PAIRED = auto()
    """Both sides are measured today, in turn."""
    STORED = auto()
    """Today's measurement against one that this machine made earlier."""
    MATCH = auto()
    """Two descriptions, which must be the same."""
    CLOSENESS = auto()
    """The two sides' outputs, within limits."""


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    rule: Rule
    quantity: Quantity | None = None
    """Its unit, and what explains a change in it."""
    tolerance: float | None = None
    """The default. A metric with none cannot be given one."""
    result_field: str = ""
    """The field of `Result` that holds it, where that is not its name."""
    floor: float = 0.0
    """The smallest absolute change that counts, whatever the tolerance."""
    higher_is_better: bool = False

    def of(self, result: Result) -> int | None:
        """The count. None if the result lacks it, as a baseline from before this metric does."""
        value: int | None = getattr(result, self.result_field or self.name)
        return value

    def format(self, value: float) -> str:
        return self.quantity.format(value) if self.quantity else f"{value:.6g}"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("flops", "FLOPs (2 x MACs)", Rule.EXACT, FLOPS, 0.01),
        Metric("elementwise_flops", "elementwise FLOPs", Rule.EXACT, ELEMENTWISE, 0.01),
        Metric("params", "parameters", Rule.EXACT, PARAMS, 0.01),
        Metric("weight_bytes", "weights", Rule.EXACT, WEIGHTS, 0.01),
        Metric("peak_activation_bytes", "peak activations", Rule.EXACT, ACTIVATIONS, 0.01),
        Metric("graph_breaks", "graph breaks", Rule.EXACT, BREAKS, 0.0),
        Metric("kv_cache_bytes", "KV cache", Rule.EXACT, CACHE, 0.01),
        Metric("host_syncs", "host syncs", Rule.EXACT, SYNCS, 0.0),
        Metric("state_bytes", "state", Rule.EXACT, MEASURED_BYTES, 0.01),
        Metric("collective_bytes", "bytes to collectives", Rule.EXACT, COLLECTIVES, 0.01),
        Metric("growth", "growth", Rule.MATCH, tolerance=0.0),
        Metric("memory", "weights, state and peak activations", Rule.EXACT, MEMORY, result_field="memory_bytes"),
        Metric("latency", "latency", Rule.PAIRED, TIME, 0.05),
        Metric("first_token", "first token", Rule.PAIRED, TIME, 0.05),
        Metric("per_token", "per token", Rule.PAIRED, TIME, 0.05),
        Metric("throughput", "throughput", Rule.PAIRED, RATE, 0.05, higher_is_better=True),
        Metric("tail_latency", "99th percentile of latency", Rule.PAIRED, TIME, 0.25),
        Metric("cpu_per_request", "CPU time per request", Rule.PAIRED, TIME, 0.25, floor=50e-6),
        Metric("drift", "drift", Rule.STORED, TIME, 0.50),
        Metric("mean_latency", "mean latency", Rule.PAIRED, TIME, 0.25),
        Metric("startup", "start-up", Rule.PAIRED, STARTUP, 0.50, floor=0.05),
        Metric("peak_rss_bytes", "peak resident memory", Rule.PAIRED, RESIDENT, 0.10, floor=8 << 20),
        Metric("peak_device_bytes", "peak device memory", Rule.PAIRED, MEASURED_BYTES, 0.05, floor=16 << 20),
        Metric("leak_bytes", "memory kept by each call", Rule.PAIRED, MEASURED_BYTES, 0.05, floor=4 << 10),
        Metric("compile_time", "compile time", Rule.PAIRED, MEASURED_TIME, 0.50, floor=1.0),
        Metric("finite", "finite outputs", Rule.MATCH, tolerance=0.0),
        Metric("parity", "parity", Rule.CLOSENESS),
        Metric("inputs", "inputs", Rule.MATCH),
        Metric("outputs", "outputs", Rule.MATCH),
        Metric("uncounted", "uncounted ops", Rule.MATCH),
    )
}
PHASE_METRICS = {"prefill": "first_token", "decode": "per_token"}
"""The name that `latency` takes in each phase of a generation."""
LATENCIES = ("latency", *PHASE_METRICS.values())
SERVICE_METRICS = ("throughput", "tail_latency", "cpu_per_request")
PROCESS_METRICS = ("startup", "peak_rss_bytes", "peak_device_bytes", "leak_bytes", "compile_time")
"""The metrics of a process as a whole. A generation measures them once, with its last phase."""
TOLERANCES = {name: metric.tolerance for name, metric in METRICS.items() if metric.tolerance is not None}
COUNTS = tuple(METRICS[name] for name in TOLERANCES if METRICS[name].rule is Rule.EXACT)
"""The counts that a baseline stores."""


@dataclass(frozen=True)
class BudgetMarker:
    metric: Metric
    parse: Callable[[object, str], float]
    help: str
    columns: tuple[str, ...]
    """The columns of the view that explains a breach. The first gives its order."""
    needs_all_ops: bool = False
    """Whether an uncounted op could hide a breach."""


BUDGETS = {
    "flops_budget": BudgetMarker(
        METRICS["flops"], units.parse_flops, "most FLOPs, such as '1.5 GFLOPs'", ("flops",), needs_all_ops=True
    ),
    "params_budget": BudgetMarker(METRICS["params"], units.parse_params, "most parameters, such as '25M'", ("params",)),
    "memory_budget": BudgetMarker(
        METRICS["memory"],
        units.parse_bytes,
        "most weights, state and peak activations, such as '64 MiB'",
        ("weight_bytes", "bytes"),
        needs_all_ops=True,
    ),
    "latency_budget": BudgetMarker(
        METRICS["latency"], units.parse_latency, "most median wall time, such as '5 ms'", ("time", "flops")
    ),
    "throughput_budget": BudgetMarker(
        METRICS["throughput"], units.parse_rate, "fewest requests per second, such as '200/s'", ("time", "flops")
    ),
    "rss_budget": BudgetMarker(
        METRICS["peak_rss_bytes"], units.parse_bytes, "most resident memory added, such as '400 MiB'", ("resident",)
    ),
    "device_memory_budget": BudgetMarker(
        METRICS["peak_device_bytes"],
        units.parse_bytes,
        "most memory on the accelerator, such as '20 GiB'",
        ("resident",),
    ),
}


@dataclass(frozen=True)
class Budget:
    """An absolute limit. It is inclusive."""

    marker: str
    limit: float
    percentile: float | None = None
    """The percentile that a latency budget limits, in place of the median."""

    @property
    def metric(self) -> Metric:
        return BUDGETS[self.marker].metric
