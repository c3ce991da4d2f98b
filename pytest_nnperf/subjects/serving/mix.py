"""A mix of requests: their distinct shapes, the counts of the mean request, and how a baseline describes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...core.errors import NnperfError
from ...core.metrics import SERVICE_METRICS
from ...core.results import THREAD_POOL, WAITING, Op, Result, Service, TensorInfo
from ...core.settings import Settings
from ..grouping import Grouping

if TYPE_CHECKING:
    from .sampler import LoadProfile

_MAX_COUNTED = 256
_OP_TOTALS = ("macs", "elementwise_flops", "output_bytes", "host_syncs", "collective_bytes")
_TOTALS = ("macs", "elementwise_flops", "host_syncs", "collective_bytes")
_PEAKS = ("params", "weight_bytes", "peak_activation_bytes")
_MIN_SHARE = 0.01
LOAD = "(requests)"
NO_LIMIT = 1e6
"""The tolerance of `latency` where only the other checks of a service are wanted."""


@dataclass(frozen=True)
class Mix:
    clients: int
    rate: float | None
    keys: tuple[Hashable, ...]
    """For each request. Those with equal keys do the same work."""
    sizes: tuple[int, ...]

    @cached_property
    def _by_size(self) -> list[int]:
        return sorted(range(len(self.sizes)), key=self.sizes.__getitem__)

    @property
    def median(self) -> int:
        """The number of the request that stands for all where one call is made at a time."""
        return self._by_size[len(self.sizes) // 2]

    @cached_property
    def counted(self) -> Counter[int]:
        """For each request that is counted, how many it stands for. The median's comes first."""
        chosen = self._by_size
        if len(set(self.keys)) > _MAX_COUNTED:
            chosen = [chosen[(2 * at + 1) * len(chosen) // (2 * _MAX_COUNTED)] for at in range(_MAX_COUNTED)]
        firsts = {self.keys[each]: each for each in (*reversed(chosen), self.median)}
        found = Counter({self.median: 0})
        found.update(firsts[self.keys[each]] for each in chosen)
        return found

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        """The load, as further inputs. A lighter one then cannot hide a slower service."""
        rate = "" if self.rate is None else f", rate={self.rate:g}"
        load = f"clients={self.clients}{rate}, total size={sum(self.sizes)}"
        return (TensorInfo(LOAD, load, (len(self.sizes),)),)

    def mean(self, median: Result, count: Callable[[int], Result]) -> Result:
        """The counts of the mean request, with the shapes of the median one. A peak is the largest request's."""
        results = []
        for number in self.counted:
            try:
                results.append(median if number == self.median else count(number))
            except NnperfError as error:
                raise of_request(number, error) from None
        weights, notes = list(self.counted.values()), [note for each in results for note in each.notes]
        if len(set(self.keys)) > _MAX_COUNTED:
            notes.append(f"The counts are the mean of {_MAX_COUNTED} requests, evenly spaced by size.")
        largest = max(results, key=lambda each: each.peak_activation_bytes)
        figures: dict[str, Any] = {name: max(getattr(each, name) for each in results) for name in _PEAKS}
        return replace(
            median,
            **_means(results, weights, _TOTALS) | figures,
            ops=_mean_ops(results, weights),
            inputs=(*(each for each in median.inputs if each.name != LOAD), *self.infos),
            peak_tensors=largest.peak_tensors,
            notes=tuple(dict.fromkeys(notes)),
            service=Service(self.clients, self.rate, len(self.sizes), self.sizes),
        )


def of_request(number: int, error: NnperfError) -> NnperfError:
    return NnperfError(f"requests[{number}] failed: {error}")


def _means(records: Sequence[Any], weights: Sequence[int], names: Sequence[str]) -> dict[str, Any]:
    """A record that is None counts as 0, and an unknown value makes the mean unknown."""
    columns = {name: [0 if each is None else getattr(each, name) for each in records] for name in names}
    return {
        name: None if None in values else round(sum(map(int.__mul__, weights, values)) / sum(weights))
        for name, values in columns.items()
    }


def _mean_ops(results: Sequence[Result], weights: Sequence[int]) -> tuple[Op, ...]:
    def keyed(result: Result) -> dict[Hashable, Op]:
        seen, found = Counter[Hashable](), dict[Hashable, Op]()
        for op in result.ops:
            seen[op.name, op.op_type] += 1
            found[op.name, op.op_type, seen[op.name, op.op_type]] = op
        return found

    tables, ops = list(map(keyed, results)), []
    for key in {key: None for table in tables for key in table}:
        runs = [table.get(key) for table in tables]
        op = next(filter(None, runs))
        op = op if runs[0] else replace(op, parent=None, producers=())
        uncounted = next((each.uncounted for each in runs if each and each.uncounted), None)
        ops.append(replace(op, **_means(runs, weights, _OP_TOTALS), uncounted=uncounted))
    return tuple(ops)


def with_load_rows(result: Result, profile: LoadProfile) -> Result:
    """The profile with the lines and the threads that were sampled under load, in place of a single call's lines."""
    if not result.profile:
        return result
    with_ops = {op.source for op in result.ops}

    def row(name: str, kind: str, time_s: float, **where: Any) -> Op:
        times = {"time_s": time_s, "mean_time_s": time_s, "cpu_time_s": 0.0 if kind == WAITING else time_s}
        return replace(Op.extra_row("python", name, kind, **times, accelerator_time_s=0.0, **where), calls=1)

    rows = [row("native threads (a runtime's thread pool)", THREAD_POOL, profile.pool_cpu_s)]
    for frame, running_s, blocked_s in profile.lines:
        source = f"{frame.file}:{frame.line}"
        rows.append(row(f"waiting in {frame.function} ({source})", WAITING, blocked_s, source=source, stack=(frame,)))
        if source not in with_ops:  # Its ops have that time.
            rows.append(row(f"{frame.function} ({source})", "Python", running_s, source=source, stack=(frame,)))
    kept = [op for op in result.profile.glue if op.kind != "python"]
    least_s = _MIN_SHARE * sum(op.time_s or 0.0 for op in (*result.ops, *kept, *rows))
    glue = (*kept, *(op for op in rows if (op.time_s or 0.0) > least_s))
    return replace(result, profile=replace(result.profile, glue=glue, steps=()))


@dataclass(frozen=True)
class ServiceGrouping(Grouping):
    def settings_for(self, part: str, settings: Settings) -> Settings:
        """The gate decides a service's `throughput` as its `latency`, which is then the time per request."""
        tolerance = dict(settings.tolerance)
        for name in SERVICE_METRICS:  # As other times do, they follow `latency` unless they are named.
            if settings.names_tolerance("latency") and not settings.names_tolerance(name):
                given = settings.under({}).tolerance["latency"]
                tolerance[name] = given and max(
                    tolerance[name] or 0, given / (1 + given) if name == "throughput" else given
                )
        drop = tolerance["throughput"]
        limit = NO_LIMIT if any(tolerance[name] is not None for name in SERVICE_METRICS) else None
        tolerance["latency"] = limit if drop is None or drop >= 1 else drop / (1 - drop)
        return replace(settings, tolerance=tolerance | {"mean_latency": None})
