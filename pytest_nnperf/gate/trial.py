"""Everything that is timed for one model: by itself, beside another model, and op by op."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.checks import INCONCLUSIVE, Check
from ..core.results import Measurement
from ..core.settings import Settings
from ..core.units import format_seconds, plural
from ..measure import timing
from ..measure.paired import Replay
from ..measure.timing import Progress, Samples
from ..subjects.onnx.model.graph import Model
from ..subjects.onnx.model.inputs import Feeds, find_file
from ..subjects.onnx.model.load import load
from ..subjects.onnx.runtime import devices, profiler
from ..subjects.onnx.runtime.observe import count_model
from ..subjects.onnx.runtime.stage import Stage
from . import statistics
from .counts import budget_check

_ATTEMPTS = 3


@dataclass(frozen=True)
class Subject:
    """A model with its inputs and its counts."""

    model: Model
    feeds: Feeds
    counts: Measurement
    settings: Settings
    root: Path


def prepare(source: Any, inputs: Any, dims: Any, settings: Settings, root: Path, *, is_old: bool = False) -> Subject:
    libraries = tuple(str(find_file(path, root, "custom-op library")) for path in settings.custom_op_libraries)
    settings = replace(settings, custom_op_libraries=libraries)
    model, feeds = load(source, inputs, dims, settings, root, is_old=is_old)
    return Subject(model, feeds, count_model(model, feeds, settings, root), settings, root)


class Trial(contextlib.ExitStack):
    """Holds the device and the staged models until it is closed."""

    def __init__(self, subject: Subject, progress: Progress = timing.quiet) -> None:
        super().__init__()
        self.subject, self.settings, self.progress = subject, subject.settings, progress
        self.device = devices.choose(self.settings.device)
        self._alone: Samples | None = None
        self._replay: Replay | None = None
        with contextlib.ExitStack() as setup:
            setup.enter_context(self.device.exclusive())
            self.stage = setup.enter_context(Stage(subject.model, subject.feeds, self.device, self.settings))
            self.enter_context(setup.pop_all())

    def stage_other(self, model: Model, feeds: Feeds, python: str | None = None) -> Stage:
        return self.enter_context(Stage(model, feeds, self.device, self.settings, python=python))

    def latency_check(self, old: Stage, tolerance: float) -> Check:
        with Replay(old, self.stage, self.settings.max_time) as replay:
            verdict, found = statistics.decide(replay, tolerance, self.progress)
            replay.time_transfers()
        self._replay = replay
        # The old time is derived from the paired ratio, so that the row agrees with itself.
        current = replay.new.timing().median_s
        note = ""
        if verdict == INCONCLUSIVE and found.rounds < statistics.MAX_ROUNDS:
            wanted = max(2 * self.settings.max_time, 60 * current)
            note = f"max_time allowed only {plural(found.rounds, 'round')}. Raise it to {format_seconds(wanted)}."
        elif verdict == INCONCLUSIVE:
            note = "The change is too near the tolerance for this noise. Try a quieter machine or a wider tolerance."
        if replay.old.runtime != replay.new.runtime:
            note += f" onnxruntime {replay.old.runtime} ran the old side, and {replay.new.runtime} the new."
        interval = (found.low, found.high) if math.isfinite(found.high) else None
        return Check(
            "latency",
            "baseline",
            verdict,
            current / found.ratio,
            current,
            found.ratio,
            tolerance,
            interval,
            note.strip(),
        )

    def samples(self) -> Samples:
        """A replay has timed the model already, unless the user has said how to."""
        settings = self.settings
        if self._alone is None and self._replay and settings.runs is None and not settings.delay:
            return self._replay.new
        return self._alone or self.measure_again()

    def measure_again(self) -> Samples:
        """Keeps the fastest measurement, since noise only ever adds time."""
        fresh = timing.measure(self.stage, self.progress)
        if self._alone is None or fresh.timing().median_s < self._alone.timing().median_s:
            self._alone = fresh
        return fresh

    def latency_budget(self, limit_s: float) -> Check:
        """Measures again, after a pause, before it fails."""
        deadline = time.perf_counter() + self.settings.max_time
        for attempt in range(_ATTEMPTS):
            time.sleep(0.1 * attempt)
            self.measure_again()
            if self.samples().timing().median_s <= limit_s or time.perf_counter() > deadline:
                break
        return budget_check("latency", limit_s, self.samples().timing().median_s)

    def results(self, old: tuple[Stage, Measurement] | None = None) -> list[Measurement]:
        """The model with its times, then the other one if it is given. Both are profiled in turn."""
        own = replace(self.subject.counts, timing=self.samples().timing())
        subjects = [(self.stage, own), old] if old else [(self.stage, own)]
        return profiler.profile(subjects, self.progress, thorough=old is not None)

    def with_replayed_timing(self, old: Measurement) -> Measurement:
        return replace(old, timing=self._replay.old.timing()) if self._replay else old
