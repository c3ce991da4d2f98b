"""The summary view: totals, latency, the costliest ops, and advice that the figures support."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..core.checks import Comparison
from ..core.metrics import COUNTS, METRICS
from ..core.results import Op, Result, describe_runtime, describe_tensors
from ..core.timings import summarize
from ..core.units import (
    format_bytes,
    format_change,
    format_count,
    format_rough_seconds,
    format_seconds,
    plural,
    some_of,
)
from ..gate.checks.counts import ratio
from . import op_groups, subject_tables
from .options import FIGURES, Options
from .phrases import clock_note, has_counts, time_text
from .tables import Block, Column, Row, Table, Text
from .views import View, caveats, has_times

_STATISTICS = ("min_s", "median_s", "mean_s", "p95_s", "p99_s", "max_s", "stdev_s")
_LAYOUT_OPS = ("Transpose", "Cast", "Concat", "Split", "Slice", "Pad", "Reshape", "Expand", "Tile")
# An op type gets advice if it takes at least 20% of the time, and its share of the FLOPs is under a quarter of that.
_NOTABLE_SHARE, _WORK_PER_TIME = 0.2, 0.25
_NOTABLE_LAYOUT_SHARE, _NOTABLE_IDLE_SHARE = 0.15, 0.3
_INPUTS_IN_HEADLINE = 4
_TOP_OPS, _TOP_TYPES = 10, 4
_HIDDEN_IF_ZERO = ("host_syncs", "state_bytes", "collective_bytes")


def _facts(result: Result) -> Iterator[tuple[str, float, Callable[[Any], str]]]:
    if has_counts(result):
        yield "MACs", result.macs, format_count
    for metric in COUNTS if has_counts(result) else ():
        if (value := metric.of(result)) is not None and (value or metric.name not in _HIDDEN_IF_ZERO):
            yield metric.label, value, metric.format
    if result.gradient_bytes:
        yield "trainable parameters", result.trainable_params or 0, format_count
        name = "gradients" if result.kept_gradient_bytes else "gradients (among activations)"
        yield name, result.gradient_bytes, format_bytes
    if result.gradient_bytes or result.state_bytes:
        yield "memory in all", result.memory_bytes, format_bytes
    if result.profile and result.profile.arena_peak_bytes is not None:
        yield "runtime's arena peak", result.profile.arena_peak_bytes, format_bytes
    for metric in (METRICS["peak_rss_bytes"], METRICS["peak_device_bytes"]):
        if (value := metric.of(result)) is not None:
            yield metric.label, value, metric.format
    if trees := result.trees:
        for name, value in zip(("trees", "nodes of trees", "depth of trees"), trees, strict=True):
            yield name, value, "{:,}".format
    if result.ops:
        yield "nodes", len(result.ops), "{:,}".format
    if result.ops and result.profile:
        yield "nodes executed, after fusion", sum(result.profile.kernels.values()), "{:,}".format
    if timing := result.timing:
        yield "session start", timing.session_start_s, format_rough_seconds
        yield "first run", timing.first_run_s, format_rough_seconds
        yield "warm-up runs", timing.warmup_runs, str
        if timing.device_s is not None:
            yield "device busy", timing.device_s, format_seconds
        if timing.transfer_s is not None:
            yield "input and output transfers", timing.transfer_s, format_seconds
        if result.flops:
            yield "achieved FLOP/s", result.flops * (result.requests_per_s or 1 / (result.shown_s or 1)), format_count


def totals(result: Result, old: Result | None) -> Table:
    before = {name: value for name, value, _ in _facts(old)} if old else {}
    rows: list[Row] = []
    for name, value, formatter in _facts(result):
        row: dict[str, Any] = {"name": name, "value": formatter(value), "raw": {"value": value}}
        if name in before:
            change = ratio(value, before[name])
            is_precise = change and formatter is not format_rough_seconds
            row |= {"old": formatter(before[name]), "change": format_change(change or 1) if is_precise else ""}
            row["raw"] |= {"old": before[name], "change": None if change is None else change - 1}
        rows.append(row)
    columns = [Column("name", "total"), Column("value", "new" if old else "value", numeric=True)]
    if old:
        columns[1:] = [Column("old", "old", numeric=True), columns[1], Column("change", "change", numeric=True)]
    return Table("totals", "", columns, rows)


def _latency(result: Result, old: Result | None) -> Table:
    rows: list[Row] = []
    for prefix, side in (("old", old), ("new" if old else "", result)):
        if side and side.timing:
            rows.append(vars(side.timing) | {"name": prefix or "profiler off"})
        if side and side.profile and side.profile.run_s:
            rows.append(summarize(side.profile.run_s) | {"name": f"{prefix}, profiler on".lstrip(", ")})
    footnote = f"{time_text(result)} a run. {clock_note(result)}" if result.timing else ""
    if result.timing and result.timing.p99_s is None:
        footnote += " For p99, set runs to 100 or more: --runs, or --nnperf-runs under pytest."
    formatter = format_rough_seconds if result.timing and result.timing.count == 1 else format_seconds
    columns = [
        Column(key, key.removesuffix("_s"), formatter, True, "drop" if key in ("mean_s", "stdev_s") else "keep")
        for key in _STATISTICS
        if any(row[key] is not None for row in rows)
    ]
    leading = [Column("name", ""), Column("count", "runs", numeric=True)]
    return Table("latency", "Latency, by the wall clock", leading + columns, rows, footnote=footnote)


def _advice(result: Result) -> Iterator[str]:
    total_s = sum(op.time_s or 0.0 for op in result.rows)
    has_untimed_kernel = any(op.kernel and op.time_s is None for op in result.rows)
    if has_untimed_kernel or not (total_s and result.timing and result.profile):
        return

    def share_of(ops: Sequence[Op]) -> float:
        return sum(op.time_s or 0.0 for op in ops) / total_s

    groups = op_groups.tree(((None, op) for op in result.ops), lambda op: [(op.kernel or op.op_type, "", "")]).children
    for kind, group in groups.items():
        if not result.flops or kind in _LAYOUT_OPS or any(op.uncounted for op in group.new):
            continue
        share, work = share_of(group.new), sum(op.flops or 0 for op in group.new) / result.flops
        if share >= _NOTABLE_SHARE and work < share * _WORK_PER_TIME:
            yield (
                f"{kind} takes {share:.0%} of the time for {work:.0%} of the FLOPs. Fewer FLOPs elsewhere will not "
                "help it: try a smaller input to it, a form that the runtime fuses, or another op."
            )
    moving = [op for op in result.rows if op.time_s and (op.kind == "runtime" or op.kernel in _LAYOUT_OPS)]
    if (share := share_of(moving)) >= _NOTABLE_LAYOUT_SHARE:
        kinds = ", ".join(dict.fromkeys(op.op_type for op in sorted(moving, key=lambda op: -(op.time_s or 0))[:3]))
        yield (
            f"Layout changes and copies ({kinds}) take {share:.0%} of the time. "
            "Keep one layout and one type between layers."
        )
    on_cpu = [op for op in result.ops if op.kernel and op.device == "cpu"]
    if on_cpu and result.timing.device != "cpu":
        kinds, share = ", ".join(list(dict.fromkeys(op.op_type for op in on_cpu))[:5]), share_of(on_cpu)
        yield f"{plural(len(on_cpu), 'op')} left on the CPU ({kinds}): {share:.0%} of the time, plus their copies."
    device_s = result.timing.device_s
    if device_s is not None and (idle := 1 - device_s / result.timing.undisturbed_s) >= _NOTABLE_IDLE_SHARE:
        yield (
            f"The device is idle {idle:.0%} of the time, while it waits for the host. Faster kernels will not help: "
            "try a larger batch, fewer host syncs, torch.compile or CUDA graphs."
        )
    # The profiler's cost has been taken off the rows of a call, which then add up to less than a profiled run.
    if min(statistics.median(result.profile.run_s), 2 * total_s) > 2 * result.timing.median_s:
        yield "The profiler more than doubles this model's time, so the times of its small ops are mostly overhead."


def advice(result: Result) -> list[Block]:
    return [Text(f"Advice: {line}") for line in _advice(result)]


def headline(result: Result, *, is_sweep: bool = False) -> str:
    """What ran, where, and on which inputs. A sweep has no one set of inputs."""
    inputs = "" if is_sweep else some_of([describe_tensors([each]) for each in result.inputs], _INPUTS_IN_HEADLINE)
    if load := result.service:
        inputs = f"{plural(load.requests, 'example request')}, {plural(load.clients, 'client')}"
    timing = result.timing
    where = ""
    if timing:
        where = f" on {timing.device}, {plural(timing.threads, 'thread')}, {describe_runtime(timing.runtime)}"
    return f"{result.model}{where} ({inputs})" if inputs else f"{result.model}{where}"


def summary(result: Result, old: Result | None, options: Options) -> list[Block]:
    pairs, top = op_groups.accounted_pairs(result, old, options), _TOP_OPS if options.top is None else options.top

    def top_ops(key: str, name: str) -> Table:
        chosen = replace(options, select=options.select or ("type", key), order_by=key, top=top)
        table = View("graph", result, old, chosen, pairs).table()
        return replace(table, name=name, title=f"Top ops by {FIGURES[key].title}", footnote="")

    key = "time" if has_times(result, old) else "flops"
    blocks: list[Block] = [
        Text(headline(result), "heading"),
        *subject_tables.service_cost(result, old),
        totals(result, old),
    ]
    if result.timing and not result.service:
        blocks.append(_latency(result, old))
    blocks += [
        *subject_tables.training_totals(result, old),
        top_ops(key, f"top_{key}"),
        *([top_ops("bytes", "top_memory")] if has_counts(result) else []),
        View("op", result, old, options, pairs).table(),
    ]
    return [*blocks, *caveats(result), *advice(result)]


def summary_of_parts(comparison: Comparison, options: Options) -> list[Block]:
    result = comparison.result
    blocks: list[Block] = [Text(headline(result, is_sweep=comparison.is_sweep), "heading")]
    if comparison.is_sweep:
        blocks += [
            subject_tables.sizes_table(comparison),
            subject_tables.growth_line(comparison),
            *map(Text, comparison.notes),
        ]
        return [*blocks, *caveats(result)]
    blocks += [subject_tables.phases_table(comparison), *map(Text, subject_tables.phase_rates(comparison))]
    for part in comparison.parts:
        new, old = part.comparison.result, part.comparison.reference
        columns = ("time", "flops", "occurrences") if has_times(new, old) else ("flops", "weight_bytes", "occurrences")
        chosen = replace(options, select=options.select or columns, top=options.top or _TOP_TYPES)
        table = View("op", new, old, chosen).table()
        blocks.append(replace(table, name=f"op_{part.label}", title=f"Op types in {part.label}"))
    return [*blocks, *caveats(result), *subject_tables.generation_advice(comparison)]
