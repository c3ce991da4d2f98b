"""Timing services under load. Both sides get the same requests at the same moments, in alternating windows."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from ..core.cores import usable_core_count
from ..core.progress import Progress
from ..core.results import Result
from ..core.timings import quantile
from ..core.units import plural
from ..subjects.base import Side
from ..subjects.runners import Runner, Sample
from ..subjects.serving.clients import Answer, Window
from ..subjects.serving.mix import with_load_rows
from .paired import Replay, Round
from .timing import SHORTEST_S, Clock, Samples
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
_UNCHARGED_OPENINGS = 8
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


def time_alone(
    side: Side, fewest_runs: int, progress: Progress, *, reads_outputs: bool = False, is_brief: bool = False
) -> LoadSamples:
    """As `timing.time_alone`, under load."""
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


def _open_both(
    sides: Sequence[Side], traffic: Traffic, samples: Sequence[LoadSamples], seed: int, stack: contextlib.ExitStack
) -> list[OpenService]:
    workers = start_workers([side.subject.program for side in sides], stack, separate=True)
    jobs = [
        partial(OpenService, side, worker, traffic, own, seed)
        for side, worker, own in zip(sides, workers, samples, strict=True)
    ]
    return together(jobs, workers, sides[-1].subject.device.is_cpu, last_leads=seed % 2 == 1)


class _LoadRounds:
    def __init__(self, old: Side, new: Side) -> None:
        self._sides, self._traffic = (old, new), Traffic(new)
        self._samples = LoadSamples.of(old), LoadSamples.of(new)
        shares_a_process = any(side.subject.program.in_this_process for side in self._sides)
        self.replay = Replay(*self._samples, clock=Clock.WALL, shares_a_process=shares_a_process)
        self._request_s = 0.0

    def add(self) -> float:
        """Runs one round in new processes. Returns how long they took to open."""
        number, started = len(self.replay.rounds), time.perf_counter()
        with contextlib.ExitStack() as stack:
            opened = _open_both(self._sides, self._traffic, self._samples, number, stack)
            opening_s = time.perf_counter() - started
            request_s = self._request_s or max(each.request_s for each in opened) / 2  # They warmed up side by side.
            windows = 2 if self._traffic.service.rate else _WINDOWS  # A queue needs time to build up.
            count = self._traffic.requests_for(request_s, windows, _ROUND_S)
            own = [replace(each, runs=[], windows=[]) for each in self._samples]
            for pair in range(windows):
                schedule = self._traffic.window(count, request_s)
                for at in (0, 1) if (pair + number // 2) % 2 else (1, 0):
                    own[at].add(window := opened[at].window(schedule))
                    self._samples[at].add(window)
        old, new = own
        self._request_s = fmean(1 / each.requests_per_s for each in own)
        ratios = [old.requests_per_s / new.requests_per_s, new.tail_s / old.tail_s]
        ratios.append(new.cpu_s_per_request / old.cpu_s_per_request)
        time_ratio, tail, cpu = map(math.log, ratios)
        allowance = math.log(_CROWDING_FACTOR) if old.shortage and new.shortage else 0.0
        self.replay.rounds.append(Round(time_ratio, noise_allowance=allowance, tail_log_ratio=tail, cpu_log_ratio=cpu))
        _log.debug(
            "%s, round %d: %d requests; ratios of time per request %.4f, of p99 %.4f, and of CPU time %.4f. %s",
            self._sides[1].subject.name, number + 1, len(new.runs), *ratios, new.shortage,
        )  # fmt: skip
        return opening_s


def replay(
    old: Side, new: Side, is_settled: Callable[[Replay], bool], progress: Progress, large_ratio: float
) -> Replay:
    """As `paired.replay`, under load."""
    rounds, deadline = _LoadRounds(old, new), time.perf_counter() + new.subject.settings.max_time
    found, was_shared = rounds.replay, new.subject.device.is_used_by_others()
    while True:
        progress(f"serving, round {len(found.rounds) + 1}")
        started, opening_s = time.perf_counter(), rounds.add()
        deadline += opening_s if len(found.rounds) <= _UNCHARGED_OPENINGS else 0
        now, is_large = time.perf_counter(), max(found.lowest_log_ratios) > math.log(large_ratio)
        assert isinstance(found.new, LoadSamples)
        if len(found.rounds) < 2 and (is_large or found.new.is_overloaded):
            continue
        if is_settled(found) or found.new.is_overloaded or now + (now - started - opening_s) > deadline:
            break
    if was_shared or new.subject.device.is_used_by_others():
        found.disturbance = "another process was using the device"
    return found


def with_profiles(sides: Sequence[Side], results: Sequence[Result], progress: Progress) -> list[Result]:
    """Adds to each result the rows that sampling its side under load gives. The first side has the traffic."""
    progress("profiling under load")
    traffic = Traffic(sides[0])
    with contextlib.ExitStack() as stack:
        opened = _open_both(sides, traffic, [LoadSamples.of(side) for side in sides], 0, stack)
        request_s = max(each.request_s for each in opened) / len(sides)
        schedule = traffic.window(traffic.requests_for(request_s, 1, _ROUND_S, TAIL_REQUESTS * len(sides)), request_s)
        found = [each.ask(schedule, is_profiled=True) for each in opened]
    return list(map(with_load_rows, results, found))
