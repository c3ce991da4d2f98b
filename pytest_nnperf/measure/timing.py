"""Timing one model by itself."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..core.results import Timing, quantile, summarize
from ..subjects.onnx.runtime.stage import Running, Stage

Progress = Callable[[str], None]
_TARGET_S = 0.25
_MIN_RUNS, _MAX_RUNS = 10, 2000
_MAX_WARMUP = 50


def quiet(message: str) -> None:
    """Shows no progress."""


def uses_cpu_clock(stage: Stage) -> bool:
    """One thread's CPU time ignores other processes, but says nothing of more threads or of an accelerator.

    Windows updates it only every 15.6 ms.
    """
    return stage.device.is_cpu and stage.settings.threads == 1 and sys.platform != "win32"


@dataclass
class Samples:
    """Everything timed for one model, over one session or several."""

    stage: Stage
    runtime: str = ""
    starts_s: list[float] = field(default_factory=list)
    first_runs_s: list[float] = field(default_factory=list)
    warmup_runs: int = 0
    wall_s: list[float] = field(default_factory=list)
    steady_s: list[float] = field(default_factory=list)
    """CPU time where that clock can be used, and wall time otherwise."""
    transfer_s: float | None = None

    def warm_up(self, session: Running, budget_s: float) -> float:
        """Runs until the times have settled. Returns the fastest."""
        fixed, on_cpu = self.stage.settings.warmup, self.stage.device.is_cpu
        self.runtime = session.version
        self.starts_s.append(session.start_s)
        if fixed == 0:
            return 0.0
        times = [session.measure(1, with_copies=True)[0][0]]
        self.first_runs_s.append(times[0])

        def settled() -> bool:
            if fixed is not None:
                return len(times) >= fixed
            if on_cpu:  # The second run still allocates: it is the first to use the memory plan.
                return sum(times) > budget_s or len(times) >= (2 if times[-1] > 1e-3 else 4)
            if len(times) < 4:  # Compilation and algorithm search can take several runs.
                return len(times) > 1 and sum(times[1:]) > budget_s
            still_falling = min(times[-3:]) < 0.9 * min(times[:-3])
            return not still_falling or len(times) >= _MAX_WARMUP or sum(times[1:]) > budget_s

        while not settled():
            times.append(session.measure(1)[0][0])
        self.warmup_runs = len(times)
        return min(times)

    def take(self, session: Running, calls: int, dropped: int = 0) -> float:
        """Times some calls. Returns their median on the steady clock."""
        samples = session.measure(calls, dropped)
        steady = [sample[uses_cpu_clock(self.stage)] for sample in samples]
        self.wall_s += [wall for wall, _ in samples]
        self.steady_s += steady
        return statistics.median(steady)

    def time_transfers(self, session: Running) -> None:
        """On an accelerator: how much longer a run takes when its inputs and outputs are copied."""
        if not self.stage.device.is_cpu and self.transfer_s is None:
            pairs = min(max(int(_TARGET_S / 2 / max(self.wall_s[-1], 1e-6)), 1), 50)
            extra = [session.measure(1, with_copies=True)[0][0] - session.measure(1)[0][0] for _ in range(pairs)]
            self.transfer_s = max(statistics.median(extra), 0.0)

    @property
    def undisturbed_s(self) -> float:
        """Noise only ever adds time, so a low quantile is what repeats from one day to the next."""
        return quantile(self.steady_s, 0.25)

    def timing(self) -> Timing:
        return Timing(
            device=self.stage.device.name,
            runtime=self.runtime,
            threads=self.stage.settings.threads,
            session_start_s=statistics.median(self.starts_s),
            first_run_s=statistics.median(self.first_runs_s or self.wall_s[:1]),
            warmup_runs=self.warmup_runs,
            transfer_s=self.transfer_s,
            **summarize(self.wall_s),
        )


def measure(stage: Stage, progress: Progress = quiet) -> Samples:
    """Warm-up, then `runs` runs, or else as many as a quarter of a second holds and at least ten."""
    settings, samples = stage.settings, Samples(stage)
    deadline = time.perf_counter() + settings.max_time
    with stage.open() as session:
        samples.warm_up(session, settings.max_time / 8)
        started = time.perf_counter()

        def enough() -> bool:
            count, now = len(samples.wall_s), time.perf_counter()
            if settings.runs is not None:
                return count >= settings.runs
            if count and now + samples.wall_s[-1] + settings.delay > deadline:
                return True
            return count >= _MAX_RUNS or (count >= _MIN_RUNS and now - started > _TARGET_S)

        while not enough():
            if settings.delay:
                time.sleep(settings.delay)
            progress(f"timing, run {len(samples.wall_s) + 1}")
            samples.take(session, 1)
        samples.time_transfers(session)
    return samples
