"""The metrics and budgets. An entry here drives storage, checks, settings and columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from . import units


@dataclass(frozen=True)
class Metric:
    name: str
    tolerance: float
    format: Callable[[float], str]
    op_field: str
    """The field of `Op` that explains a change in this metric."""


COUNTS = (
    Metric("flops", 0.01, units.format_count, "flops"),
    Metric("elementwise_flops", 0.01, units.format_count, "elementwise_flops"),
    Metric("params", 0.01, units.format_count, "params"),
    Metric("weight_bytes", 0.01, units.format_bytes, "weight_bytes"),
    Metric("peak_activation_bytes", 0.01, units.format_bytes, "activation_bytes"),
)
TIMES = (
    Metric("latency", 0.05, units.format_seconds, "time_s"),
    Metric("drift", 0.50, units.format_seconds, "time_s"),
)
TOLERATED = {metric.name: metric for metric in COUNTS + TIMES}
METRICS = TOLERATED | {"memory": Metric("memory", 0.0, units.format_bytes, "memory_bytes")}


@dataclass(frozen=True)
class Budget:
    metric: str
    parse: Callable[[object, str], float]
    help: str
    field: str | None
    """The field of the result that it limits. None for a time."""
    needs_all_ops: bool = False
    """Whether an uncounted op could hide a breach."""


BUDGETS = {
    "flops_budget": Budget("flops", units.parse_flops, "most FLOPs, such as '1.5 GFLOPs'", "flops", True),
    "params_budget": Budget("params", units.parse_params, "most parameters, such as '25M'", "params"),
    "memory_budget": Budget(
        "memory", units.parse_bytes, "most weights plus peak activations, such as '64 MiB'", "memory_bytes", True
    ),
    "latency_budget": Budget("latency", units.parse_latency, "most median wall time, such as '5 ms'", None),
}
