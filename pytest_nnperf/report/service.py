"""What a service costs under its load."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..core.results import Result
from ..core.units import format_bytes, format_rate, format_seconds, plural
from .tables import Block, Column, Row, Table, Text


def _figures(result: Result) -> Iterator[tuple[str, float | None, Callable[[Any], str]]]:
    timing, cpu_s = result.timing, result.cpu_s_per_request
    assert timing and cpu_s and result.service
    yield "requests per second", result.requests_per_s, format_rate
    yield "latency, p50", timing.median_s, format_seconds
    yield "latency, p99", timing.p99_s, format_seconds
    yield "CPU time per request", cpu_s, format_seconds
    yield "requests per core", 1 / cpu_s, format_rate
    yield "resident memory of the process", result.service.resident_bytes, format_bytes


def cost(result: Result, old: Result | None = None) -> list[Block]:
    """A table and its notes, if the result is that of a service which was timed."""
    if not ((service := result.service) and result.timing and result.cpu_s_per_request):
        return []
    sides = {"old": old} if old and old.service and old.cpu_s_per_request else {}
    rows: dict[str, Any] = {}
    for key, side in (sides | {"value": result}).items():
        for name, value, formatter in _figures(side):
            row = rows.setdefault(name, {"name": name, "raw": {}})
            row[key], row["raw"][key] = "?" if value is None else formatter(value), value
    columns = [Column("name", "cost"), *(Column(key, key, numeric=True) for key in sides)]
    columns.append(Column("value", "new" if sides else "value", numeric=True))
    arrivals = f", arriving at {format_rate(service.rate)}" if service.rate else ""
    title = f"Under load: {plural(service.clients, 'client')}{arrivals}, on {plural(service.cores or 1, 'core')}"
    shown: list[Row] = list(rows.values())
    footnote = f"From {plural(result.timing.count, 'request')}. Counts are those of the mean request."
    notes = [f"Too few cores were free: {service.shortage}."] if service.shortage else []
    return [Table("service", title, columns, shown, None, footnote), *map(Text, notes)]
