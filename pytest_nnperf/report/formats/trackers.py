"""The JSON formats of benchmark trackers. An unknown value is left out."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from ...core.metrics import COUNTS
from ...core.results import Result
from ...core.timings import quantile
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
            yield _Figure(
                name, "bytes" if name.endswith("bytes") else "FLOPs" if name.endswith("flops") else "count", value
            )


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


RENDERERS = {"bencher": bencher, "github-action-benchmark": github_action_benchmark}
