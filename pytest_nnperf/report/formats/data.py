"""Formats for programs, with raw numbers: CSV, JSON and those of benchmark trackers, which omit unknown values."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...core.metrics import COUNTS
from ...core.results import Result
from ...core.timings import quantile
from ..tables import Block, Row, Table, Text, printable
from ..whole_run import Run

_NS_PER_S = 1e9
"""Nanoseconds per second. Bencher's built-in latency measure is in nanoseconds."""


class _Figure(NamedTuple):
    name: str
    unit: str
    value: float
    bounds: tuple[float, float] | None = None


def _figures(result: Result) -> Iterator[_Figure]:
    """The latency, with the quartiles of its runs as bounds, then the counts and the peak resident memory."""
    if timing := result.timing:
        low, high = (quantile(timing.samples_s or [timing.median_s], share) * _NS_PER_S for share in (0.25, 0.75))
        median = timing.median_s * _NS_PER_S
        yield _Figure("latency", "ns", median, (min(low, median), max(high, median)))
    values = {metric.name: metric.of(result) for metric in COUNTS} | {"peak_rss_bytes": result.peak_rss_bytes}
    for name, value in values.items():
        if value is not None:
            unit = "bytes" if name.endswith("bytes") else "FLOPs" if name.endswith("flops") else "count"
            yield _Figure(name, unit, value)


def _results_by_name(run: Run) -> dict[str, Result]:
    """The run's results by title. If merged reports hold a test for several devices, its title names the device."""
    titles = [record.title for record in run.records]
    named = {}
    for record in sorted(run.records, key=lambda each: each.title):
        for title, result in record.results().items():
            is_duplicate = titles.count(record.title) > 1
            named[f"{title} on {result.timing.device}" if is_duplicate and result.timing else title] = result
    return named


def bencher(run: Run) -> str:
    """The run in the Bencher Metric Format, for Bencher's `json` adapter."""

    def metric(figure: _Figure) -> dict[str, float]:
        return {"value": figure.value, **dict(zip(("lower_value", "upper_value"), figure.bounds or (), strict=False))}

    data = {
        name: {each.name.replace("_", "-"): metric(each) for each in _figures(result)}
        for name, result in _results_by_name(run).items()
    }
    return json.dumps(data, indent=1) + "\n"


def github_action_benchmark(run: Run) -> str:
    """The run in the `customSmallerIsBetter` format. Its `range` is one number: half the interquartile range."""
    entries = []
    for name, result in _results_by_name(run).items():
        for figure in _figures(result):
            entries.append({"name": f"{name} {figure.name}", "unit": figure.unit, "value": figure.value})
            if figure.bounds:
                low, high = figure.bounds
                entries[-1] |= {"range": f"± {(high - low) / 2:.0f}", "extra": f"quartiles: {low:.0f} to {high:.0f} ns"}
    return json.dumps(entries, indent=1) + "\n"


TRACKERS = {"bencher": bencher, "github-action-benchmark": github_action_benchmark}


def _keys(table: Table) -> list[str]:
    keys = [column.key for column in table.columns]
    if any("depth" in row for row in table.rows):
        keys.append("depth")
    return keys


def _raw(row: Row, key: str) -> Any:
    return row.get("raw", {}).get(key, row.get(key))


def _csv_cell(value: object) -> object:
    """Escapes a cell. Text that starts like a formula gets a leading apostrophe, so a spreadsheet does not run it."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_csv(blocks: Sequence[Block]) -> str:
    """The tables as CSV, without total rows and with an empty line between them. An unknown value is an empty cell."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    tables = [block for block in blocks if isinstance(block, Table)]
    for table in tables:
        keys = _keys(table)
        if table is not tables[0]:
            writer.writerow([])
        writer.writerow(keys)
        writer.writerows([_csv_cell(_raw(row, key)) for key in keys] for row in table.rows)
    if not tables:
        writer.writerows([["note"], *([_csv_cell(block.text)] for block in blocks if isinstance(block, Text))])
    return out.getvalue()


def as_data(blocks: Sequence[Block]) -> dict[str, Any]:
    tables = []
    for table in (block for block in blocks if isinstance(block, Table)):
        keys = _keys(table)
        rows = [{key: _raw(row, key) for key in keys} for row in table.all_rows]
        total = rows.pop() if table.total else None
        tables.append({"name": table.name, "rows": rows, "total": total})
    return {"tables": tables, "text": [block.text for block in blocks if isinstance(block, Text)]}
