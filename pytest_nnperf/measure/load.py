"""Timing services under load. Both sides get the same requests at the same moments, in alternating windows."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import random
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from ..core import clocks
from ..core.cores import usable_core_count, usable_cores
from ..core.progress import Progress
from ..core.results import Result
from ..core.timings import quantile
from ..core.units import plural
from ..subjects.base import Side
from ..subjects.runners import Runner, Sample
from ..subjects.serving.clients import Answer, Window
from ..subjects.serving.mix import with_load_rows
from .paired import Method, PairSampler, Replay, Round
from .timing import SHORTEST_S, Clock, Samples, time_alone
from .worker import Worker, start_worker, start_workers, together

_log = logging.getLogger(__name__)
TAIL, TAIL_REQUESTS = 0.99, 100
_WINDOWS = 4
"""For each side of a round."""
_ROUND_S, _ALONE_S, _WARM_UP_S = 0.6, 1.0, 0.15
_REQUESTS_PER_CLIENT = 8
"""In a window. Its end, when clients run out of requests, is then a small part of it."""
_MAX_WINDOW_REQUESTS = 2000
_ROUND_SHARE = 1 / 16
"""The most of `max_time` that one side of a round should take."""
_STALL_PROBE_S, _BUSY_WITH_OTHERS = 2e-3, 0.25
"""Stalls count only if other programs used this much of a core. Otherwise the service itself has caused them."""
_KEEPS_UP, _SATURATED = 0.93, 0.8
_GOT_ITS_CORES = 0.75
"""A service lacks cores if less than this share of those that it could use were free."""
_BUSY_CORES = 0.75
"""A service that wants fewer cores than this mostly waits, so other programs matter little to it."""
_CROWDING_FACTOR = 2
"""The ratio of a round that lacked cores is divided by this before it counts as a large slowdown."""


@dataclass
class LoadSamples(Samples):
    """`runs` has each request's latency, from when it was due."""

    windows: list[Window] = field(default_factory=list)
    clients: int = 1
    rate: float | None = None
    stalls_s: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, side: Side) -> LoadSamples:
        return cls(side.subject.device.name, side.subject.settings.thread_count, Clock.WALL)

    def add(self, window: Window) -> None:
        self.windows.append(window)
        self.runs += (Sample(each.end_s - each.due_s, 0.0) for each in window.answers)

    @property
    def answers(self) -> list[Answer]:
        return [answer for window in self.windows for answer in window.answers]

    def _span_s(self, window: Window) -> float:
        """With a rate, a service that keeps up has started every request by the end of their schedule."""
        if not self.rate:
            return window.elapsed_s
        return max(len(window.answers) / self.rate, *(each.start_s for each in window.answers))

    @property
    def requests_per_s(self) -> float:
        return len(self.runs) / max(sum(map(self._span_s, self.windows)), SHORTEST_S)

    @property
    def cpu_s_per_request(self) -> float:
        return max(sum(each.cpu_s for each in self.windows) / len(self.runs), SHORTEST_S)

    @property
    def tail_s(self) -> float:
        return max(quantile((run.wall_s for run in self.runs), TAIL), SHORTEST_S)

    @property
    def stall_s(self) -> float:
        """How long other programs hold up one request in a hundred."""
        elapsed_s, accounted_s = (
            sum(figure) for figure in zip(*((x.elapsed_s, x.cpu_s + x.idle_s) for x in self.windows), strict=True)
        )
        is_busy = len(usable_cores()) - accounted_s / elapsed_s > _BUSY_WITH_OTHERS
        return quantile(self.stalls_s, TAIL) if self.stalls_s and is_busy else 0.0

    @property
    def is_overloaded(self) -> bool:
        """Whether it fell behind its rate, with its clients busy nearly all the time."""
        busy_s = sum(each.end_s - each.start_s for each in self.answers) / self.clients
        is_saturated = busy_s > _SATURATED * sum(map(self._span_s, self.windows))
        return bool(self.rate and self.requests_per_s < _KEEPS_UP * self.rate and is_saturated)

    @property
    def shortage(self) -> str:
        """A clause, if the machine gave it too few cores to show how it behaves under this load."""
        elapsed_s, cores = sum(each.elapsed_s for each in self.windows), usable_core_count()
        got = sum(each.cpu_s for each in self.windows) / elapsed_s
        wanted = got + sum(each.waited_s for each in self.windows) / elapsed_s
        if self.device == "cpu" and self.threads > cores:
            return f"it has {self.threads} threads, and the machine has {plural(cores, 'core')}"
        if cores == 1 and self.clients > 1 and got > 1 - _GOT_ITS_CORES:
            return f"it has {self.clients} clients, and the machine has 1 core"
        free = got + sum(each.idle_s for each in self.windows) / elapsed_s
        if wanted > _BUSY_CORES and free < _GOT_ITS_CORES * min(wanted, cores):
            return f"it could use {min(wanted, cores):.1f} cores, and other programs left it {free:.1f}"
        return ""

    def applied_to(self, counts: Result) -> Result:
        timed = super().applied_to(counts)
        service = counts.service and replace(
            counts.service,
            cores=usable_core_count(),
            resident_bytes=self.windows[-1].resident_bytes,
            shortage=self.shortage,
            is_overloaded=self.is_overloaded,
        )
        figures: dict[str, Any] = {"requests_per_s": self.requests_per_s, "cpu_s_per_request": self.cpu_s_per_request}
        return replace(timed, service=service, **figures)


class Schedule(NamedTuple):
    """The arguments of `Clients.window`."""

    numbers: list[int]
    due_s: list[float] | None
    limit_s: float


class Traffic:
    """The requests in a seeded order. Each comes once before any comes again."""

    def __init__(self, side: Side) -> None:
        assert side.counts.service
        self.service, self._max_time = side.counts.service, side.subject.settings.max_time
        self._random = random.Random(0)
        self._numbers = self._endless()

    def _endless(self) -> Iterator[int]:
        while True:
            yield from self._random.sample(range(self.service.requests), self.service.requests)

    def warm_up(self) -> Schedule:
        """The largest request first, since it sizes the runtime's buffers."""
        sizes = self.service.sizes
        others = random.Random(1).choices(range(len(sizes)), k=_MAX_WINDOW_REQUESTS // 4)
        return Schedule([sizes.index(max(sizes)), *others], None, _WARM_UP_S)

    def requests_for(self, request_s: float, windows: int, span_s: float, fewest: int = TAIL_REQUESTS) -> int:
        """How many requests each window gets, if one takes `request_s` at full load."""
        request_s = 1 / self.service.rate if self.service.rate else request_s
        wanted = max(span_s / request_s, fewest, windows * _REQUESTS_PER_CLIENT * self.service.clients)
        affordable = max(self._max_time * _ROUND_SHARE, span_s / 2) * max(fewest / TAIL_REQUESTS, 1) / request_s
        return min(max(math.ceil(min(wanted, affordable) / windows), 2 * self.service.clients), _MAX_WINDOW_REQUESTS)

    def window(self, count: int, request_s: float) -> Schedule:
        """Poisson arrivals in a span that holds `count` of them are uniform in it."""
        numbers, rate = list(itertools.islice(self._numbers, count)), self.service.rate
        if rate is None:
            return Schedule(numbers, None, 4 * count * request_s + 1)
        return Schedule(numbers, sorted(self._random.uniform(0, count / rate) for _ in numbers), 2 * count / rate + 0.5)


class OpenService:
    """A warm runner."""

    def __init__(self, side: Side, worker: Worker, traffic: Traffic, samples: LoadSamples, seed: int = 0) -> None:
        self.runner: Runner = side.subject.open_for_load(side.case, worker, seed=seed)
        self._clients = samples.clients = traffic.service.clients
        samples.rate, samples.runtime = traffic.service.rate, self.runner.runtime
        samples.openings.append(self.runner.opening)
        samples.first_runs += self.runner.run(1, with_copies=True)
        warm = self.window(traffic.warm_up())
        samples.warmup_runs, self.request_s = len(warm.answers), warm.elapsed_s / len(warm.answers)

    def ask(self, schedule: Schedule, *, is_profiled: bool = False) -> Any:
        return self.runner.ask("serve", self._clients, is_profiled, *schedule, extra_s=schedule.limit_s)

    def window(self, schedule: Schedule) -> Window:
        answers, *totals = self.ask(schedule)
        return Window(list(map(Answer._make, answers)), *totals)


def time_by_itself(
    side: Side, fewest_runs: int, progress: Progress, *, reads_outputs: bool = False, is_brief: bool = False
) -> Samples:
    """As `time_alone`, which it calls for any subject but a service."""
    if not side.counts.service:
        return time_alone(side, fewest_runs, progress, reads_outputs=reads_outputs, is_brief=is_brief)
    traffic, samples = Traffic(side), LoadSamples.of(side)
    with start_worker(side.subject.program) as worker:
        added_memory = worker.watch_memory()
        opened = OpenService(side, worker, traffic, samples)
        fewest, span_s = (1, _ALONE_S / 4) if is_brief else (max(fewest_runs, 2 * TAIL_REQUESTS), _ALONE_S)
        count = traffic.requests_for(opened.request_s, 1, span_s, fewest)
        progress("serving")
        samples.add(opened.window(traffic.window(count, opened.request_s)))
        samples.peak_rss_bytes = added_memory()
        samples.outputs = opened.runner.outputs() if reads_outputs else None
    return samples


def _open_all(
    sides: Sequence[Side], workers: Sequence[Worker], traffic: Traffic, samples: Sequence[LoadSamples], seed: int
) -> list[OpenService]:
    jobs = [partial(OpenService, side, workers[at], traffic, samples[at], seed) for at, side in enumerate(sides)]
    return together(jobs, workers, sides[-1].subject.device.is_cpu, last_leads=seed % 2 == 1)


class LoadSampler(PairSampler):
    """Its rounds put each side under load in turn, in new processes."""

    def __init__(self, old: Side, new: Side, method: Method = Method()) -> None:  # noqa: B008
        self._samples = LoadSamples.of(old), LoadSamples.of(new)
        shares_a_process = any(side.subject.program.in_this_process for side in (old, new))
        super().__init__(
            old, new, Replay(*self._samples, clock=Clock.WALL, shares_a_process=shares_a_process, method=method)
        )
        self._traffic, self._request_s = Traffic(new), 0.0
        self._schedules: list[Schedule] = []

    def _serve(self, positions: Sequence[int], own: Sequence[LoadSamples], number: int) -> None:
        """Opens those sides, and gives each every window of the round."""
        sides, samples = [self.sides[at] for at in positions], [self._samples[at] for at in positions]
        with contextlib.ExitStack() as stack:
            with self.opening():
                opened = _open_all(sides, self.workers(sides, stack, separate=True), self._traffic, samples, number)
            if not self._schedules:
                shared_s = max(service.request_s for service in opened) / len(opened)  # They shared cores.
                request_s = self._request_s or shared_s
                windows = 2 if self._traffic.service.rate else _WINDOWS  # A queue needs time to build up.
                count = self._traffic.requests_for(request_s, windows, _ROUND_S)
                self._schedules = [self._traffic.window(count, request_s) for _ in range(windows)]
            for pair, schedule in enumerate(self._schedules):
                for at, service in list(zip(positions, opened, strict=True))[:: 1 if (pair + number // 2) % 2 else -1]:
                    with _noting_stalls(self._samples[at].stalls_s):
                        own[at].add(window := service.window(schedule))
                    self._samples[at].add(window)

    def sample(self, number: int) -> Round:
        old, new = own = [replace(each, runs=[], windows=[]) for each in self._samples]
        self._schedules = []
        for positions in ([number % 2], [1 - number % 2]) if self.replay.method.in_turn else ([0, 1],):
            self._serve(positions, own, number)
        self._request_s = fmean(1 / each.requests_per_s for each in own)
        ratios = [old.requests_per_s / new.requests_per_s, new.tail_s / old.tail_s]
        ratios.append(new.cpu_s_per_request / old.cpu_s_per_request)
        time_ratio, tail, cpu = map(math.log, ratios)
        _log.debug(
            "%s, round %d: %d requests; ratios of time per request %.4f, of p99 %.4f, and of CPU time %.4f. %s",
            self.sides[1].subject.name, number + 1, len(new.runs), *ratios, new.shortage,
        )  # fmt: skip
        allowance = math.log(_CROWDING_FACTOR) if old.shortage and new.shortage else 0.0
        return Round(time_ratio, noise_allowance=allowance, tail_log_ratio=tail, cpu_log_ratio=cpu)


@contextlib.contextmanager
def _noting_stalls(stalls_s: list[float]) -> Iterator[None]:
    """Adds how late a thread of this process, which has nothing else to do, wakes from each of many short sleeps."""
    is_done = threading.Event()

    def sleep() -> None:
        while (due_s := clocks.wall_s() + _STALL_PROBE_S) and not is_done.wait(_STALL_PROBE_S):
            stalls_s.append(clocks.wall_s() - due_s)

    with ThreadPoolExecutor(1, "nnperf-stalls") as thread:
        thread.submit(sleep)
        try:
            yield
        finally:
            is_done.set()


def with_profiles(
    sides: Sequence[Side], results: Sequence[Result], progress: Progress, *, in_turn: bool
) -> list[Result]:
    """Adds to each result the rows that sampling its side under load gives. The first side has the traffic."""
    progress("profiling under load")
    traffic, schedule, found = Traffic(sides[0]), None, list[Any]()
    for chosen in [[side] for side in sides] if in_turn else [sides]:
        with contextlib.ExitStack() as stack:
            workers = start_workers([side.subject.program for side in chosen], stack, separate=True)
            opened = _open_all(chosen, workers, traffic, [LoadSamples.of(side) for side in chosen], 0)
            request_s = max(each.request_s for each in opened) / len(chosen)
            count = traffic.requests_for(request_s, 1, _ROUND_S, TAIL_REQUESTS * len(sides))
            schedule = schedule or traffic.window(count, request_s)
            found += (each.ask(schedule, is_profiled=True) for each in opened)
    return list(map(with_load_rows, results, found))
