"""The `Runner` of a call. This module is its `Program` in pytest's own process, and workers use the class too."""

from __future__ import annotations

import contextlib
import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...core import clocks
from ...core.metrics import METRICS
from ..base import DeviceMemory, Leak, LongRun
from ..runners import Output, Sample
from . import frameworks, leaks, repeatability, values
from .interface import CallSpec, LongRunLimits
from .invocation import Invocation, wait_for
from .recorder import Recorder
from .stopwatch import ProcessStopwatch
from .tracing import Tracer
from .values import result_leaves

_MAX_COMPILING_CALLS = 10
"""How many calls may compile during warm-up. torch gives up on a function after eight compilations."""
_SHORTEST_SAMPLE_S, _MAX_CALLS_IN_A_SAMPLE = 50e-6, 1000
LONG_RUN_CALLS, _SHORTEST_LONG_RUN_S, _LONG_RUNS_SAMPLE_S = 1000, 0.01, 300e-6
_CALLS_FOR_A_RARE_ONE, _FEWEST_CALLS = 40, 3
"""A long run goes on beyond its usual time until it can have met one slow call in twenty."""
_BUSY_FACTOR = 4
"""On a busy machine, it may last this many times its limit."""


def _compilations() -> int:
    return sum(framework.compilations() for framework in frameworks.loaded())


class CallRunner:
    """`tidy` is called between samples."""

    _compiled_s = 0.0
    """How long this process had compiled at the end of the last long run."""

    def __init__(
        self, call: Invocation, recorder: Recorder, spec: CallSpec, opening: Sample, tidy: Callable[[], object] = bool
    ) -> None:
        self.call, self._recorder, self._spec, self._tidy = call.on_device(spec.device), recorder, spec, tidy
        self.runtime, self.opening = spec.runtime or frameworks.versions(spec.devices), opening
        self._running = partial(self.call.running, recorder.root)
        self._tracer: Tracer | None = None
        self._clients: Any = None
        self._has_run, self._wait, self._watch = False, self._waiter(), ProcessStopwatch()
        self._fastest_s, self._is_bare = math.inf, cache(self.call.is_bare)
        self.held = contextlib.ExitStack()
        """What is undone when it closes."""
        self.call.read_inputs(recorder.root)
        frameworks.seed_everything(spec.seed)

    def _waiter(self) -> partial[None]:
        """Waits for every device that has been started, since a captured graph or a Triton kernel runs no op."""
        waiters = (
            each.waiter([*self._spec.devices.get(each.name, ()), *each.started_devices()])
            for each in frameworks.loaded()
            if each.name in self._spec.devices or each.started_devices()
        )
        return partial(wait_for, list(filter(None, waiters)))

    def _once(self) -> Sample:
        """Times one call, which includes freeing its result."""
        call, wait = self.call, self._wait
        call.prepare()
        wait(None)
        return self._watch.time((lambda: wait(call())) if wait.args[0] else call.__call__, 1)

    def _first(self) -> Sample:
        """Times the first call, and then calls again, untimed, until a call has compiled nothing."""
        self._has_run, compiled = True, _compilations()
        sample = self._once()
        self._wait = self._waiter()
        for _ in range(_MAX_COMPILING_CALLS):
            if compiled != (compiled := _compilations()):
                self._once()
        return sample

    def _next(self, most_calls: int = _MAX_CALLS_IN_A_SAMPLE, span_s: float = _SHORTEST_SAMPLE_S) -> Sample:
        """Times one call, or several together if they are short."""
        if self.call.only_sample:
            return self.call.only_sample
        calls = min(int(span_s / max(self._fastest_s, 1e-9)), most_calls, _MAX_CALLS_IN_A_SAMPLE)
        if calls > 1 and not self._wait.args[0] and self._is_bare():
            sample = self._watch.time(partial(self.call.repeat, calls), calls)
        else:
            sample = self._once() if self._has_run else self._first()
        self._fastest_s = min(self._fastest_s, sample.wall_s)
        self._tidy()
        return sample

    def _profiled(self) -> Sample:
        if self._tracer is None:
            self._first()
            self._tracer = Tracer(self.call, self._recorder, self._spec.device, self._spec.timed_modules)
        return self._watch.time(partial(self._tracer.add_batch, self._wait), 1)

    def run(self, calls: int, dropped: int = 0, with_copies: bool = False) -> list[Sample]:
        with self._running():
            if self._spec.trace_file:
                return [self._profiled() for _ in range(calls)]
            samples = [self._next() for _ in range(dropped + calls - 1)]
            was_empty = repeatability.emptied_input(self.call)
            samples.append(self._next())
            if was_empty and repeatability.emptied_input(self.call):
                raise repeatability.refusal(self.call, f"it has emptied its input {was_empty}")
            return samples[dropped:]

    def _until(self, steps: int, limits: LongRunLimits) -> list[Sample]:
        samples, calls, own_s, started, started_cpu_s = list[Sample](), 0, 0.0, clocks.wall_s(), clocks.thread_cpu_s()
        while True:
            samples.append(sample := self._next((limits.calls or sys.maxsize) - calls, _LONG_RUNS_SAMPLE_S))
            # By its own time or, with a setup, its CPU time, so that a busy machine makes as many calls as a quiet one.
            calls, own_s = calls + sample.calls, own_s + (sample.own_s or sample.wall_s) * sample.calls
            spent_s = max(own_s, clocks.thread_cpu_s() - started_cpu_s)
            if limits.calls:
                is_enough = calls >= limits.calls
            else:
                is_enough = spent_s > (limits.usual_s if calls >= _CALLS_FOR_A_RARE_ONE else limits.for_rare_calls_s)
                is_enough |= calls >= LONG_RUN_CALLS and spent_s > _SHORTEST_LONG_RUN_S
            is_late = max(spent_s, (clocks.wall_s() - started) / _BUSY_FACTOR) > limits.longest_s
            if (is_enough or is_late) and calls >= _FEWEST_CALLS and not calls % steps:
                return samples

    def long_run(self, steps: int, limits: LongRunLimits) -> LongRun:
        """If garbage piles up in reference cycles, it goes on until that has had time to reach its peak."""
        self.run(1)
        with self._running():
            growth = leaks.Growth(self._device_bytes)
            samples = self._until(steps, limits)
            calls = sum(each.calls for each in samples)
            has_garbage = growth.is_garbage()
            keeps_memory = not growth.is_steady(calls)
            if has_garbage and not limits.calls:
                more = self._until(steps, limits._replace(calls=LONG_RUN_CALLS))
                calls = max(calls, sum(each.calls for each in more))
        is_cached = any(each.has_cache_on_disk() for each in frameworks.loaded() if each.name in self._spec.devices)
        earlier_s, CallRunner._compiled_s = self._compiled_s, sum(each.compile_s() for each in frameworks.loaded())
        return LongRun(samples, calls, keeps_memory, None if is_cached else self._compiled_s - earlier_s)

    def serve(self, count: int, is_profiled: bool, *window: Any) -> Any:
        """Puts the call under the load of `count` clients. See `Clients.window`."""
        from ..serving import sampler

        with self._running():
            if self._clients is None:
                self._next()
                self._clients = self.call.clients(count, self._wait)
            if is_profiled:
                return sampler.profile(self._clients, *window, root=self._recorder.root)
            return self._clients.window(*window)

    def _leaves(self, call: Invocation) -> list[tuple[str, Any]]:
        with self._running():
            return result_leaves(call.with_setup())

    def outputs(self) -> list[Output]:
        return [
            Output(name, values.describe(name, value, is_input=False).shape, values.is_finite(value))
            for name, value in self._leaves(self.call)
        ]

    def save_outputs(self, path: str) -> None:
        call = self.call
        if self._spec.inputs_file:
            args, kwargs = pickle.loads(Path(self._spec.inputs_file).read_bytes())
            call = replace(call, args=args, kwargs=kwargs).on_device(self._spec.device)
        arrays = {str(position): values.as_array(value) for position, (_, value) in enumerate(self._leaves(call))}
        np.savez(path, **{key: array for key, array in arrays.items() if array is not None})

    def profile(self) -> str:
        path = self._spec.trace_file
        assert path and self._tracer
        Path(path).write_bytes(pickle.dumps(self._tracer.trace))
        self._spec = replace(self._spec, trace_file=None)
        return path

    def compile_s(self) -> float:
        with self._running():
            self._first()
        return sum(framework.compile_s() for framework in frameworks.loaded())

    def device_memory(self) -> DeviceMemory | None:
        found = (each.device_memory(self._spec.device) for each in frameworks.loaded() if self._spec.device != "cpu")
        return max(filter(None, found), default=None)

    def _device_bytes(self) -> int:
        return sum(each.allocated_bytes(self._spec.device) for each in frameworks.loaded())

    def leak(self, steps: int, limit_s: float, finds_line: bool) -> Leak:
        once = partial(self._next, 1)
        with self._running():
            leak = leaks.measure(once, self._device_bytes, steps, limit_s)
            if not finds_line or leak.bytes_per_call < METRICS["leak_bytes"].floor:
                return leak
            record = partial(self._recorder.record, self.call)
            return leak._replace(source=leaks.allocating_line(leak, once, record, self._recorder.root))

    def close(self) -> None:
        with self.held:
            self.call.close()
            if self._clients:
                self._clients.close()
            for framework in () if self._spec.device == "cpu" else frameworks.loaded():
                framework.release_memory()


def open_runner(call: Invocation, recorder: Recorder, spec: CallSpec) -> CallRunner:
    """A runner in this process. That has started already, so it cannot be given `threads` as a starting value."""
    runner = CallRunner(call, recorder, spec, Sample(0.0, 0.0))
    runner.held.enter_context(frameworks.using_threads(spec.threads))
    return runner
