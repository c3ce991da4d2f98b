"""Clocks, warm-up, and timing one subject by itself."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ..core.clocks import has_fine_cpu_clock
from ..core.progress import Progress
from ..core.results import Result
from ..core.timings import Timing, quantile, summarize
from ..subjects.base import Side, Subject
from ..subjects.policy import MeasurementPolicy
from ..subjects.runners import Output, Runner, Sample
from .rounds import now_s
from .worker import start_worker

_TARGET_S, _BRIEF_S = 0.25, 0.1
_BATCH_S = 10e-3
"""Calls are asked for in batches, since a worker that waits between calls starts each of them cold."""
FEWEST_RUNS, _MAX_RUNS = 10, 2000
_MIN_PASSES, _STEPS_ENOUGH = 3, 100
"""Decoding is timed an entire generation at a time: so many generations, or so many steps."""
_WARMUP_SHARE = 1 / 8
"""The share of `max_time` that warm-up may take."""
_QUICK_CALL_S = 1e-3
"""A call quicker than this gets more warm-up runs. It takes more to settle, and they cost little."""
_WARMUP_RUNS, _QUICK_WARMUP_RUNS, _MAX_WARMUP_RUNS = 2, 4, 50
_SETTLING_RUNS, _STILL_FALLING = 3, 0.9
"""An accelerator is warm when so many runs in a row are not below this share of the best before them."""
_MAX_TRANSFER_PAIRS = 50
NOTABLE_SHARE = 0.02
"""A smaller share of a call's CPU time is not worth a remark or a correction."""
SHORTEST_S = 1e-9
"""Stands in for a time of zero, which a coarse clock can give."""


class Clock(Enum):
    WALL = auto()
    CPU = auto()
    """The thread's CPU time. For a call, it includes sleep, I/O and the work of other threads and processes."""

    def read(self, sample: Sample) -> float:
        return sample.own_s if self is Clock.CPU else sample.wall_s


def has_helpers(sample: Sample) -> bool:
    """Whether other threads or processes did a notable part of its work."""
    return sample.helpers_s > NOTABLE_SHARE * sample.cpu_s


def clock_for(*policies: MeasurementPolicy) -> Clock:
    """The CPU clock where it applies. It ignores other processes, but misses further threads and accelerators."""
    return Clock.CPU if all(each.on_one_thread for each in policies) and has_fine_cpu_clock() else Clock.WALL


@dataclass
class Samples:
    """Everything timed for one subject, over one runner or several."""

    device: str
    threads: int
    clock: Clock
    runtime: str = ""
    openings: list[Sample] = field(default_factory=list)
    first_runs: list[Sample] = field(default_factory=list)
    warmup_runs: int = 0
    runs: list[Sample] = field(default_factory=list)
    has_helpers: bool = False
    """Whether other threads or processes did a notable part of its work as it warmed up."""
    transfer_s: float | None = None
    peak_rss_bytes: int | None = None
    outputs: list[Output] | None = None
    """The outputs. They and the memory are known only for a subject that was timed by itself."""

    @classmethod
    def of(cls, side: Side) -> Samples:
        return cls(side.subject.device.name, side.subject.settings.thread_count, clock_for(side.policy))

    @classmethod
    def of_lone_run(cls, side: Side) -> Samples | None:
        """They serve unless the user has said how to time the side."""
        start, settings = side.lone_run, side.subject.settings
        if not (start and start.long_run) or settings.runs or settings.delay or settings.warmup or side.counts.service:
            return None
        runs = list(start.long_run.samples)
        return replace(
            cls.of(side),
            runtime=start.runtime,
            openings=[start.opening],
            first_runs=[start.first_run],
            warmup_runs=2,
            runs=runs,
        )

    @property
    def undisturbed_s(self) -> float:
        """The lower quartile. Noise only ever adds time, so this repeats from one day to the next."""
        return quantile(map(self.clock.read, self.runs), 0.25)

    def percentile_s(self, percentile: float | None) -> float:
        """That percentile of the wall times. None stands for the median."""
        return quantile((run.wall_s for run in self.runs), (percentile or 50) / 100)

    @property
    def median_s(self) -> float:
        return _median_wall_s(self.runs)

    @property
    def requests_per_s(self) -> float:
        return 1 / max(statistics.fmean(run.wall_s for run in self.runs), SHORTEST_S)

    def applied_to(self, counts: Result) -> Result:
        return replace(counts, timing=self.timing())

    def timing(self) -> Timing:
        return Timing(
            device=self.device,
            runtime=self.runtime,
            threads=self.threads,
            session_start_s=_median_wall_s(self.openings),
            first_run_s=_median_wall_s(self.first_runs or self.runs[:1]),
            warmup_runs=self.warmup_runs,
            transfer_s=self.transfer_s,
            own_samples_s=summarize([run.own_s for run in self.runs])["samples_s"] if self.clock is Clock.CPU else (),
            **summarize([run.wall_s for run in self.runs]),
        )


def _median_wall_s(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.wall_s for sample in samples)


def _is_warm(subject: Subject, times: Sequence[float], budget_s: float) -> bool:
    if subject.settings.warmup is not None:
        return len(times) >= subject.settings.warmup
    if subject.device.is_cpu:  # The second run still allocates: it is the first to use the memory plan.
        return sum(times) > budget_s or len(times) >= (
            _WARMUP_RUNS if times[-1] > _QUICK_CALL_S else _QUICK_WARMUP_RUNS
        )
    # Compilation and algorithm search can take several runs, and the first is no guide to the others.
    if len(times) > 1 and sum(times[1:]) > budget_s:
        return True
    if len(times) <= _SETTLING_RUNS:
        return False
    still_falling = min(times[-_SETTLING_RUNS:]) < _STILL_FALLING * min(times[:-_SETTLING_RUNS])
    return not still_falling or len(times) >= _MAX_WARMUP_RUNS


def warm_up(subject: Subject, runner: Runner, samples: Samples, budget_s: float) -> float | None:
    """Runs a new runner until its times have settled. Returns a sample's length, or None if no warm-up is wanted."""
    samples.runtime = runner.runtime
    samples.openings.append(runner.opening)
    if subject.settings.warmup == 0:
        return None
    runs = runner.run(1, with_copies=True)
    samples.first_runs.append(runs[0])
    while not _is_warm(subject, [run.wall_s for run in runs], budget_s):
        runs += runner.run(1)
    samples.warmup_runs = len(runs)
    samples.has_helpers |= has_helpers(runs[-1])
    return samples.clock.read(best := min(runs, key=samples.clock.read)) * max(best.calls, runs[-1].calls)


def time_transfers(subject: Subject, runner: Runner, samples: Samples) -> None:
    """Measures how much longer a run on an accelerator takes when its inputs and outputs are copied."""
    if subject.device.is_cpu or samples.transfer_s is not None:
        return
    pair_s = 2 * max(samples.runs[-1].wall_s, SHORTEST_S)
    pairs = min(max(int(_TARGET_S / pair_s), 1), _MAX_TRANSFER_PAIRS)
    extra = [runner.run(1, with_copies=True)[0].wall_s - runner.run(1)[0].wall_s for _ in range(pairs)]
    samples.transfer_s = max(statistics.median(extra), 0.0)


def time_alone(
    side: Side, fewest_runs: int, progress: Progress, *, reads_outputs: bool = False, is_brief: bool = False
) -> Samples:
    """Warm-up, then `runs` runs, or else as many as a quarter of a second holds and at least `fewest_runs`.

    With `is_brief`, for a time that is neither stored nor compared, a tenth of a second is enough.
    """
    target_s = _BRIEF_S if is_brief else _TARGET_S
    subject, settings = side.subject, side.subject.settings
    samples, deadline = Samples.of(side), now_s() + settings.max_time
    fewest_runs = max(fewest_runs, min(_MIN_PASSES * side.steps, _STEPS_ENOUGH)) if side.steps > 1 else fewest_runs
    with start_worker(subject.program) as worker:
        added_memory = worker.watch_memory()
        runner = subject.open(side.case, worker)
        warm_up(subject, runner, samples, settings.max_time * _WARMUP_SHARE)
        started = now_s()

        def runs_left() -> int:
            count, now = len(samples.runs), now_s()
            if settings.runs is not None:
                return settings.runs * side.steps - count
            if count % side.steps:
                return -count % side.steps
            if count and now + samples.runs[-1].wall_s + settings.delay > deadline:
                return 0
            return (fewest_runs if now - started > target_s else max(_MAX_RUNS, fewest_runs)) - count

        while (left := runs_left()) > 0:
            progress(f"timing, run {len(samples.runs) + 1}")
            if settings.delay:
                time.sleep(settings.delay)
                samples.runs += runner.run(1)
            elif side.steps > 1:
                samples.runs += runner.run(side.steps)
            else:
                samples.runs += runner.run(
                    min(calls_in(_BATCH_S, samples.runs[-1].span_s), left) if samples.runs else 1
                )
        time_transfers(subject, runner, samples)
        samples.peak_rss_bytes = added_memory()
        samples.outputs = runner.outputs() if reads_outputs else None
    return samples


def calls_in(span_s: float, call_s: float) -> int:
    """How many calls fill a span of time. At least one."""
    return math.ceil(span_s / max(call_s, 1e-6))
