"""The geometry of the page's charts. The template turns it into SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.checks import Comparison
from ..core.results import Op, Result
from ..core.timings import quantile
from ..core.units import bits_of, format_bytes, format_change, format_count, format_seconds, plural
from ..gate.diff.align import Pair, either
from . import op_groups
from .op_groups import Group
from .options import FIGURES, shapes_text
from .phrases import clock_note, shown_figures
from .tables import percent, printable
from .views import has_times

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 420, 230, 62, 392, 12, 190
_BINS = 32
_MIN_RATED_S = 5e-6
"""A profiler counts whole microseconds, so the rate of a shorter op may be far too high."""


class Mark(NamedTuple):
    kind: str
    """One of "area", "line" and "dot". The page shows the tip of the dot that is nearest to the pointer."""
    style: str
    points: Sequence[tuple[float, float]]
    tip: str = ""
    link: str = ""


@dataclass
class Axis:
    title: str
    low: float
    high: float
    format: Callable[[float], str]
    logarithmic: bool = False
    fixed_ticks: Sequence[float] = ()

    def share(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low) or 1)

    def ticks(self) -> list[float]:
        if self.fixed_ticks:
            return list(self.fixed_ticks)
        if not self.logarithmic:
            return [self.low + (self.high - self.low) * step / 4 for step in range(5)]
        powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        return [10.0**power for power in powers[:: len(powers) // 6 + 1]]


def _counting_axis(title: str, high: int) -> Axis:
    """An axis from 0 to `high`, with ticks at integers only."""
    axis = Axis(title, 0, high, "{:.0f}".format)
    return replace(axis, fixed_ticks=sorted(set(map(round, axis.ticks()))))


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    caption: str = ""
    marks: list[Mark] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)

    def at(self, x: float, y: float) -> tuple[float, float]:
        return round(LEFT + self.x.share(x) * (RIGHT - LEFT), 1), round(BOTTOM - self.y.share(y) * (BOTTOM - TOP), 1)

    def add(self, kind: str, style: str, points: Sequence[tuple[float, float]], tip: str = "", link: str = "") -> None:
        self.marks.append(Mark(kind, style, [self.at(*point) for point in points], printable(tip), link))

    def add_steps(self, style: str, edges: Sequence[float], heights: Sequence[float]) -> None:
        corners = [(edges[index + side], height) for index, height in enumerate(heights) for side in (0, 1)]
        self.add("area", style, [(edges[0], 0), *corners, (edges[-1], 0)])


def described(op: Op) -> str:
    """An op's name and type. With no scope, its name says little, and its shapes are given too."""
    return f"{op.label} ({op.op_type}{'' if op.scope or not op.output_shapes else ' ' + shapes_text(op)})"


def latency(comparison: Comparison) -> Chart | None:
    """A histogram of each side's run times, on the clock that the verdict used and with its values in the legend."""
    result, old = comparison.result, comparison.reference
    timings = {name: side.timing for name, side in (("old", old), ("new", result)) if side and side.timing}
    sides = {name: timing.steady_samples_s for name, timing in timings.items()}
    if not result.timing:
        return None
    typical = {name: side.shown_s or 0.0 for name, side in (("old", old), ("new", result)) if side}
    for check in comparison.checks:
        if check.is_latency and check.ratio:
            typical = dict(zip(("old", "new"), map(float, filter(None, shown_figures(check, result))), strict=False))
    low = 0.98 * min(map(min, sides.values()))
    shown = 0.995 if result.service else 0.97
    high = 1.02 * max(quantile(samples, shown) for samples in sides.values())
    clock, noun = "CPU" if result.timing.own_samples_s else "wall", "request" if result.service else "run"
    x, shares = Axis(f"{clock} time of one {noun}", low, high, format_seconds), {}
    for name, samples in sides.items():
        bins = [min(int(x.share(sample) * _BINS), _BINS - 1) for sample in samples]
        shares[name] = [bins.count(index) / len(bins) for index in range(_BINS)]
    y = Axis(f"share of {noun}s", 0, max(map(max, shares.values())), "{:.0%}".format)
    chart = Chart("Latency", x, y, f"{clock_note(result)} The slowest {100 * (1 - shown):.2g}% are in the last bin.")
    for name, timing in timings.items():
        chart.add_steps(name, [low + (high - low) * index / _BINS for index in range(_BINS + 1)], shares[name])
        figure = format_seconds(typical.get(name, 0))
        if result.service:
            p99 = format_seconds(timing.p99_s) if timing.p99_s else "?"
            figure = f"p50 {format_seconds(timing.median_s)}, p99 {p99}"
        chart.legend[name] = f"{name + ': ' if len(sides) > 1 else ''}{figure}, {plural(timing.count, noun)}"
    return chart


def memory(result: Result, old: Result | None, max_points: int) -> Chart | None:
    """A chart of live activation bytes over the run. With more ops than points, a point is the maximum of its range."""
    sides = {name: [op for op in side.ops if op.calls] for name, side in (("old", old), ("new", result)) if side}
    sides = {name: ops for name, ops in sides.items() if any(op.live_bytes for op in ops)}
    if not sides:
        return None
    peaks = {name: max(op.live_bytes for op in ops) for name, ops in sides.items()}
    x = _counting_axis("ops, in stored order", max(map(len, sides.values())))
    y = Axis("", 0, max(peaks.values()), format_bytes)
    chart = Chart("Memory over the run", x, y, "Activations alive while each op runs, without weights.")
    for name, ops in sides.items():
        edges = [*range(0, len(ops), math.ceil(len(ops) / max_points)), len(ops)]
        highest = {span: max(ops[slice(*span)], key=lambda op: op.live_bytes) for span in itertools.pairwise(edges)}
        chart.add_steps(name, edges, [op.live_bytes for op in highest.values()])
        side = f"{name}: " if len(sides) > 1 else ""
        for span, op in highest.items():
            tip = f"{side}{described(op)}: {format_bytes(op.live_bytes)} alive"
            chart.add("dot", f"{name} faint", [(sum(span) / 2, op.live_bytes)], tip)
        at_peak = max(ops, key=lambda op: op.live_bytes)
        chart.legend[name] = printable(f"{side}peak {format_bytes(peaks[name])}, at {described(at_peak)}")
    return chart


def _traffic_bytes(op: Op) -> float:
    """The bytes that an op moves: inputs, weights and outputs, once each. Inputs are assumed to have its dtype."""
    elements = sum(math.prod(shape) for shape in op.input_shapes if shape is not None)
    data = max(elements - op.params, 0) * (bits_of(op.dtype) or 32) / 8
    return op.calls * (data + op.weight_bytes + (op.output_bytes or 0))


def _is_in_float32(op: Op) -> bool:
    return op.dtype == "float32" and op.weight_bytes >= 4 * op.params


def roofline(result: Result, changed: set[str], max_points: int) -> Chart | None:
    limits = result.profile and result.profile.roofline
    timed = sorted((op for op in result.ops if op.time_s and op.time_s > 0), key=lambda op: -(op.time_s or 0))
    work = [(op, (op.flops or 0) + (op.elementwise_flops or 0), _traffic_bytes(op)) for op in timed[:max_points]]
    points = [(op, flops / moved, flops / (op.time_s or 1)) for op, flops, moved in work if flops > 0 and moved > 0]
    if not limits or min(limits) <= 0:
        return None
    points = [(op, x, rate) for op, x, rate in points if (op.time_s or 0) >= _MIN_RATED_S or rate <= limits.flops_per_s]
    if not points:
        return None
    # The machine may have been busy while its peak was measured. It can do at least what a float32 op did.
    peak = max([limits.flops_per_s, *(rate for op, _, rate in points if _is_in_float32(op))])
    bandwidth = limits.bytes_per_s
    ridge = peak / bandwidth
    intensities, rates = [point[1] for point in points], [point[2] for point in points]
    x = Axis("FLOPs per byte", min(*intensities, ridge / 10) / 2, max(*intensities, ridge * 4) * 2, "{:g}".format, True)
    lowest = min(max(min(rates), peak / 1e4), x.low * bandwidth)
    y = Axis("FLOP/s", lowest / 2, max(*rates, peak) * 2, format_count, True)
    caption = (
        f"Measured here: {format_count(peak)}FLOP/s in float32 and {format_bytes(bandwidth)}/s. "
        "Ops that work in cache or in integers can beat it."
    )
    chart = Chart("Roofline", x, y, caption)
    chart.add("line", "roof", [(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)])
    for op, intensity, rate in sorted(points, key=lambda point: point[0].name in changed):
        rates_text = f"{format_count(rate)}FLOP/s, {intensity:.3g} FLOPs per byte"
        tip = f"{described(op)}: {format_seconds(op.time_s or 0)}, {rates_text}"
        style, words = ("worse", "changed op") if op.name in changed else ("new", "op")
        chart.add("dot", style, [(intensity, rate)], tip)
        chart.legend[style] = words
    return chart


class Bar(NamedTuple):
    label: str
    tip: str
    depth: int
    left: float
    width: float
    style: str


def _colour(growth: float, noise: float) -> str:
    if growth > 1 + noise:
        return "much-worse" if growth > 1.5 else "worse"
    return "better" if growth < 1 - noise else "same"


def flame(
    result: Result, old: Result | None, pairs: Sequence[Pair], changed: set[str], max_bars: int
) -> tuple[str, list[Bar]]:
    """The quantity's name, and the bars of a flame graph of scopes. Width shows the share, and colour the change."""
    root = op_groups.tree(pairs, op_groups.scope_path)
    timed = has_times(result, old) and FIGURES["time"].of(root.new)
    figure = FIGURES["time" if timed else "flops" if result.macs else "elementwise_flops"]
    total = figure.of(root.new)

    def bars(group: Group, depth: int, left: float) -> Iterator[Bar]:
        value, before = figure.of(group.new) or 0, figure.of(group.old)
        style, tip = "plain", f"{group.name}: {figure.format(value)} ({percent(value / total)})"
        if old and before is not None:
            growth = value / before if before else math.inf
            tip += f", {format_change(growth)}" if before else ", new"
            is_blamed = any(either(pair).name in changed for pair in group.pairs)  # Noise gets no colour.
            style = _colour(growth, 0.1 if timed else 0.0) if is_blamed else "same"
        if value / total >= 1 / max_bars:
            yield Bar(printable(group.label), printable(tip), depth, left, value / total, style)
            for child in group.children.values():
                yield from bars(child, depth + 1, left)
                left += (figure.of(child.new) or 0) / total

    widest = sorted(bars(root, 0, 0.0) if total else (), key=lambda bar: (-bar.width, bar.depth))[:max_bars]
    time_name = "time per request" if result.service else "undisturbed time"
    return time_name if timed else figure.title, sorted(widest, key=lambda bar: (bar.depth, bar.left))


def against_size(comparison: Comparison) -> list[Chart]:
    """Charts of FLOPs and latency, old and new, along each axis of a sweep, with the other axes at their largest."""
    top = {axis: max(part.sizes[axis] for part in comparison.parts) for axis in comparison.parts[0].sizes}

    def flops(each: Comparison) -> tuple[float | None, float | None]:
        return each.reference.flops if each.reference else None, each.result.flops

    def seconds(each: Comparison) -> tuple[Any, Any]:
        paired = (shown_figures(check, each.result) for check in each.checks if check.is_latency and check.ratio)
        return next(paired, (None, each.result.timing and each.result.timing.undisturbed_s))

    drawn = []
    for axis in top:
        line = {each.sizes[axis]: each for each in comparison.parts if each.sizes | {axis: top[axis]} == top}
        for title, of, formatter in (("FLOPs", flops, format_count), ("Latency", seconds, format_seconds)):
            sides = {
                name: [(size, value) for size in sorted(line) if (value := of(line[size].comparison)[index])]
                for index, name in enumerate(("old", "new"))
            }
            if sides["new"]:
                drawn.append(_size_chart(f"{title} against {axis}", axis, formatter, sides))
    return drawn


def _size_chart(
    title: str, axis: str, formatter: Callable[[float], str], sides: dict[str, list[tuple[int, float]]]
) -> Chart:
    sizes, values = zip(*sides["old"], *sides["new"], strict=True)
    x = _counting_axis(axis, max(sizes))
    chart = Chart(title, x, Axis("", 0, 1.05 * max(values), formatter))
    for name, points in sides.items():
        if points:
            chart.add("line", f"side {name}", points)
            chart.legend[name] = name
        for size, value in points:
            chart.add("dot", name, [(size, value)], f"{name}, {axis}={size}: {formatter(value)}")
    chart.legend = chart.legend if sides["old"] else {}
    return chart
