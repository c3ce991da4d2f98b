"""The JSON that trackers of benchmarks take. A figure that is unknown is left out."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from ...core.metrics import COUNTS
from ...core.results import Result, quantile
from ..run import Run

_NANOSECONDS = 1e9
"""The unit of Bencher's own measure of latency."""


class _Figure(NamedTuple):
    name: str
    unit: str
    value: float
    bounds: tuple[float, float] | None = None


def _figures(result: Result) -> Iterator[_Figure]:
    """A latency's bounds are the quartiles of its runs."""
    if timing := result.timing:
        low, high = (quantile(timing.samples_s or [timing.median_s], share) * _NANOSECONDS for share in (0.25, 0.75))
        median = timing.median_s * _NANOSECONDS
        yield _Figure("latency", "ns", median, (min(low, median), max(high, median)))
    values = {metric.name: metric.of(result) for metric in COUNTS} | {"peak_rss_bytes": result.peak_rss_bytes}
    for name, value in values.items():
        if value is not None:
            yield _Figure(
                name, "bytes" if name.endswith("bytes") else "FLOPs" if name.endswith("flops") else "count", value
            )


def _named(run: Run) -> dict[str, Result]:
    """A test that merged reports hold for several devices has the device in its name."""
    titles = [record.title for record in run.records]
    named = {}
    for record in sorted(run.records, key=lambda each: each.title):
        for title, result in record.results().items():
            has_namesake = titles.count(record.title) > 1
            named[f"{title} on {result.timing.device}" if has_namesake and result.timing else title] = result
    return named


def bencher(run: Run) -> str:
    """The Bencher Metric Format, for its `json` adapter."""

    def metric(figure: _Figure) -> dict[str, float]:
        return {"value": figure.value, **dict(zip(("lower_value", "upper_value"), figure.bounds or (), strict=False))}

    data = {
        name: {each.name.replace("_", "-"): metric(each) for each in _figures(result)}
        for name, result in _named(run).items()
    }
    return json.dumps(data, indent=1) + "\n"


def github_action_benchmark(run: Run) -> str:
    """For its tool `customSmallerIsBetter`. Its `range` is one number, so that is half the interquartile range."""
    entries = []
    for name, result in _named(run).items():
        for figure in _figures(result):
            entries.append({"name": f"{name} {figure.name}", "unit": figure.unit, "value": figure.value})
            if figure.bounds:
                low, high = figure.bounds
                entries[-1] |= {"range": f"± {(high - low) / 2:.0f}", "extra": f"quartiles: {low:.0f} to {high:.0f} ns"}
    return json.dumps(entries, indent=1) + "\n"


RENDERERS = {"bencher": bencher, "github-action-benchmark": github_action_benchmark}
