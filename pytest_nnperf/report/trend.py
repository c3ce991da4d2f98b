"""A test's baseline over its commits, as tables and as a page."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.checks import FAIL, IMPROVED, Check, Comparison
from ..core.metrics import FLOPS, MEMORY, PARAMS, Quantity
from ..core.results import Result
from ..core.units import format_change
from ..gate.checks.counts import ratio
from ..gate.statistics import Estimate
from ..references.code.git import SHORT
from .charts import Axis, Chart
from .headline import lead
from .phrases import check_name, ratio_text, work, work_text
from .tables import Block, Column, Row, Table, Text
from .verdict import verdict_blocks

_DIFF_ROWS = 25
_FIGURES: dict[str, tuple[Quantity, Callable[[Result], int]]] = {
    "flops": (FLOPS, lambda counts: counts.flops),
    "params": (PARAMS, lambda counts: counts.params),
    "memory": (MEMORY, lambda counts: counts.memory_bytes),
}


@dataclass(frozen=True)
class Point:
    commit: str
    date: str
    subject: str
    counts: Result | None = None
    change: Comparison | None = None
    latency: Estimate | None = None
    """The ratio of this version's time to the newest version's."""
    note: str = ""

    def with_note(self, note: str) -> Point:
        return replace(self, note="; ".join(filter(None, (self.note, note))))

    @property
    def title(self) -> str:
        return f"{self.commit[:SHORT]} {self.subject}"

    @property
    def checks(self) -> Sequence[Check]:
        return self.change.checks if self.change else ()

    @property
    def moved(self) -> str:
        """A list of every count that changed at all, since small changes add up."""
        changed = (check for check in self.checks if check.ratio != 1)
        return ", ".join(f"{each.metric} {format_change(each.ratio) if each.ratio else 'changed'}" for each in changed)

    @property
    def latency_ratio(self) -> float | None:
        """The ratio of its time to that of the version before."""
        return next((check.ratio for check in self.checks if check.is_latency), None)

    def style(self, *, of_latency: bool = False) -> str:
        verdicts = {check.verdict for check in self.checks if check.is_latency or not of_latency}
        return "worse" if FAIL in verdicts else "better" if IMPROVED in verdicts else "old"


@dataclass(frozen=True)
class Trend:
    title: str
    points: Sequence[Point]
    """The versions, newest first."""
    note: str = ""


def _costliest(points: Sequence[Point]) -> tuple[Point | None, str]:
    """The commit that added the most latency or, if none added any, the most FLOPs, and words for that rise."""
    rises = [(check, point) for point in points for check in point.checks if check.ratio and check.verdict == FAIL]
    rises = [rise for rise in rises if rise[0].is_latency] or [rise for rise in rises if rise[0].metric == "flops"]
    if not rises:
        return None, ""
    check, point = max(rises, key=lambda rise: rise[0].ratio or 0)
    return point, f"{check_name(check)} {ratio_text(check)}"


def _multiple(ratio: float) -> str:
    """A time over today's. As a percentage, that of a quicker past would read as a gain."""
    return f"{ratio:.2f}x"


def _latency_text(estimate: Estimate) -> str:
    if not estimate.rounds:
        return "today"
    interval = f" ({estimate.low:.2f}..{estimate.high:.2f})" if math.isfinite(estimate.high) else ""
    return _multiple(estimate.ratio) + interval


def _row(trend: Trend, point: Point) -> Row:
    row: dict[str, Any] = {"test": trend.title, "name": point.commit, "label": point.commit[:SHORT], "date": point.date}
    row |= {"subject": point.subject, "change": point.moved, "note": point.note, "cause": "", "source": ""}
    row |= {"edit": "", "raw": {}}
    for key, (_, figure) in _FIGURES.items():
        row[key] = point.counts and figure(point.counts)
        grown = ratio(row[key], figure(point.change.old)) if point.change else None
        row[f"{key}_change"] = grown and grown - 1
    if point.counts:
        row["flops"], row["raw"]["flops"] = work(point.counts), point.counts.flops
    if point.change and point.change.op_diff:
        cause = point.change.op_diff[0]
        row |= {"cause": f"{cause.op.label} ({cause.op_type})", "source": cause.op.source or ""}
        row["edit"] = row["cause"] if cause.edit == cause.op.label else cause.edit
    row["latency_change"] = point.latency_ratio and point.latency_ratio - 1
    if estimate := point.latency:
        low, high = (estimate.low, estimate.high) if math.isfinite(estimate.high) else (None, None)
        row |= {"latency": _latency_text(estimate), "latency_low": low, "latency_high": high}
        row["raw"]["latency"] = estimate.ratio
    return row


def _columns(trends: Sequence[Trend]) -> list[Column]:
    points = [point for trend in trends for point in trend.points]
    columns = [Column("name", "commit"), Column("date", "date", narrow="drop")]
    columns.append(Column("flops", FLOPS.title, work_text, True))
    for key, quantity in (("params", PARAMS), ("memory", MEMORY)):
        columns.append(Column(key, quantity.title, quantity.format, True, "drop"))
    if any(point.latency for point in points):
        columns.append(Column("latency", "latency / today's", numeric=True))
    prose = {"subject": "subject", "change": "change", "edit": "main edit", "note": ""}
    return columns + [Column(key, title, narrow="wrap") for key, title in prose.items()]


def as_one_table(trends: Sequence[Trend]) -> list[Block]:
    """All trends in one table, for programs. A change is a fraction, a latency a ratio, a cause the edit's main op."""
    keys = ["test", *("cause" if each.key == "edit" else each.key for each in _columns(trends))]
    keys += ["source", *(f"{key}_change" for key in _FIGURES)]
    keys += ["latency_low", "latency_high", "edit"] if "latency" in keys else ["edit"]
    keys.append("latency_change")
    rows = [{**_row(trend, point), "commit": point.commit} for trend in trends for point in trend.points]
    columns = [Column("commit" if key == "name" else key, key) for key in keys]
    return [Table("log", "", columns, rows), *(Text(trend.note) for trend in trends if trend.note)]


def as_blocks(trends: Sequence[Trend]) -> list[Block]:
    blocks: list[Block] = [] if trends else [Text("No baseline changed in these commits.")]
    for trend in trends:
        rows = [_row(trend, point) for point in trend.points]
        blocks += [Text(trend.title, "heading"), Table("log", "", _columns([trend]), rows)]
        blocks += [Text(trend.note)] if trend.note else []
    return blocks


def _styles(values: dict[int, float]) -> dict[int, str]:
    """Styles each point as worse or better than the one before it, which follows it in `values`."""
    styles = dict.fromkeys(values, "old")
    for (index, value), (_, was) in itertools.pairwise(values.items()):
        styles[index] = "worse" if value > was else "better" if value < was else "old"
    return styles


def _chart(
    title: str, values: dict[int, float], styles: dict[int, str], y: Axis, trend: Trend, links: Sequence[str]
) -> Chart:
    """A line chart of one quantity, oldest on the left. `values` and `styles` are keyed by position in the trend."""
    last, costliest = len(trend.points) - 1, _costliest(trend.points)[0]
    x = Axis("commits that changed the baseline", 0, max(last, 1), lambda at: trend.points[last - round(at)].commit[:7])
    x.fixed_ticks = sorted({round(last * step / 3) for step in range(4)})
    chart = Chart(title, x, y, "A point opens its commit's diff.")
    chart.add("line", "", [(last - index, value) for index, value in values.items()])
    for index, value in values.items():
        point = trend.points[index]
        style = "much-worse" if point is costliest and styles[index] == "worse" else styles[index]
        chart.add("dot", style, [(last - index, value)], f"{point.title}: {y.format(value)}", links[index])
    legend = {"much-worse": "costliest commit", "worse": "rose", "better": "fell", "old": "no change seen"}
    chart.legend = {style: words for style, words in legend.items() if any(x.style == style for x in chart.marks)}
    return chart


def _latencies(points: Sequence[Point]) -> dict[int, Estimate]:
    """Each version's time over the newest's: as replayed, or else as far back as updates have measured it."""
    if replayed := {index: point.latency for index, point in enumerate(points) if point.latency}:
        return replayed
    steps = itertools.takewhile(bool, (point.latency_ratio or 0.0 for point in points))
    ratios = list(itertools.accumulate(steps, operator.truediv, initial=1.0))[: len(points)]
    return {index: Estimate(each, each, each, 0) for index, each in enumerate(ratios)} if ratios[1:] else {}


def _charts(trend: Trend, links: Sequence[str]) -> Iterator[Chart]:
    timed = _latencies(trend.points)
    if timed:
        bounded = {index: each for index, each in timed.items() if math.isfinite(each.high)}
        ends = [*(each.ratio for each in timed.values()), *(end for each in bounded.values() for end in each[1:3])]
        y = Axis("", min(ends) - 0.01, max(ends) + 0.01, _multiple)
        ratios = {index: each.ratio for index, each in timed.items()}
        styles = {index: trend.points[index].style(of_latency=True) for index in timed}
        chart = _chart("Latency, as a multiple of today's", ratios, styles, y, trend, links)
        for index, each in bounded.items():
            at = len(trend.points) - 1 - index
            chart.add("line", "interval", [(at, each.low), (at, each.high)])
        yield chart
    for quantity, figure in _FIGURES.values():
        values = {index: float(figure(point.counts)) for index, point in enumerate(trend.points) if point.counts}
        if any(values.values()):
            low, high = min(values.values()), max(values.values())
            margin = 0.1 * (high - low) or 0.05 * high
            y = Axis("", max(low - margin, 0), high + margin, quantity.format)
            styles = _styles(values)
            yield _chart(quantity.title[0].upper() + quantity.title[1:], values, styles, y, trend, links)


def _section(trend: Trend, point: Point) -> dict[str, Any]:
    sentence = point.change and lead(point.change)
    return {
        "title": point.title,
        "style": {"worse": "fail", "better": "pass"}.get(point.style(), "plain"),
        "lead": sentence and f"{sentence}.",
        "headline": ", ".join(filter(None, (trend.title, point.date, point.note))),
        "blocks": verdict_blocks(point.change, _DIFF_ROWS) if point.change else [],
    }


def as_page_parts(trends: Sequence[Trend]) -> tuple[list[Any], list[dict[str, Any]]]:
    """The blocks for the top of the page, and a section for each commit of each test."""
    top: list[Any] = [] if trends else as_blocks(trends)
    sections: list[dict[str, Any]] = []
    for trend in trends:
        links = [f"#model-{len(sections) + index + 1}" for index in range(len(trend.points))]
        heading, table, *notes = as_blocks([trend])
        assert isinstance(table, Table)
        costliest, rise = _costliest(trend.points)
        rows = [
            {**row, "link": link, "outcome": "costliest" if point is costliest else ""}
            for row, link, point in zip(table.rows, links, trend.points, strict=True)
        ]
        columns = [column for column in table.columns if any(row.get(column.key) for row in rows)]
        charts = list(_charts(trend, links)) if len(trend.points) > 1 else []
        top += [heading, *([Text(f"The costliest commit, with {rise}, is {costliest.title}.")] if costliest else [])]
        top += [charts, replace(table, rows=rows, columns=columns), *notes]
        sections += [_section(trend, point) for point in trend.points]
    return top, sections
