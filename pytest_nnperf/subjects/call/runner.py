"""The `Runner` of a call. This module is its `Program` in pytest's own process, and workers use the class too."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...core.metrics import METRICS
from ..base import DeviceMemory, Leak
from ..paths import portable_path
from ..runners import Output, Sample
from . import frameworks, leaks, repeatability, values
from .invocation import Invocation, wait_for
from .stopwatch import ProcessStopwatch
from .tracing import Tracer
from .walk import result_leaves
from .watching import Recorder

_MAX_COMPILING_CALLS = 10
"""How many calls may compile during warm-up. torch gives up on a function after eight compilations."""


@dataclass(frozen=True)
class CallSpec:
    """How to run a call."""

    runtime: str
    """Empty in another interpreter, which finds its own."""
    device: str
    threads: int
    devices: Mapping[str, Sequence[str]]
    """See `CallFacts.devices`."""
    seed: int = 0
    trace_file: str | None = None
    """Where to write the profile. None if the call is only timed."""
    inputs_file: str | None = None
    """Arguments that both sides share when their outputs are compared."""
    timed_modules: Sequence[str] = ()
    """Top-level modules of libraries whose functions are profiled as the project's are."""


def _compilations() -> int:
    return sum(framework.compilations() for framework in frameworks.loaded())


class CallRunner:
    def __init__(self, call: Invocation, recorder: Recorder, spec: CallSpec, opening: Sample) -> None:
        self._call, self._recorder, self._spec = call.on_device(spec.device), recorder, spec
        self.runtime, self.opening = spec.runtime or frameworks.versions(spec.devices), opening
        self._running = partial(self._call.running, spec.threads, recorder.root)
        self._tracer: Tracer | None = None
        self._clients: Any = None
        self._has_run, self._wait = False, self._waiter()
        self._call.read_inputs(recorder.root)
        frameworks.seed_everything(spec.seed)

    def _waiter(self) -> Callable[[Any], None]:
        """Waits for every device that has been started, since a captured graph or a Triton kernel runs no op."""
        waiters = (
            each.waiter([*self._spec.devices.get(each.name, ()), *each.started_devices()])
            for each in frameworks.loaded()
            if each.name in self._spec.devices or each.started_devices()
        )
        return partial(wait_for, list(filter(None, waiters)))

    def _once(self) -> Sample:
        """Times one call, which includes freeing its result."""
        self._call.prepare()
        self._wait(None)
        watch = ProcessStopwatch()
        self._wait(self._call())
        return watch.lap()

    def _first(self) -> Sample:
        """Times the first call, and then calls again, untimed, until a call has compiled nothing."""
        self._has_run, compiled = True, _compilations()
        sample = self._once()
        self._wait = self._waiter()
        for _ in range(_MAX_COMPILING_CALLS):
            if compiled != (compiled := _compilations()):
                self._once()
        return sample

    def _next(self) -> Sample:
        return self._once() if self._has_run else self._first()

    def _profiled(self) -> Sample:
        watch = ProcessStopwatch()
        if self._tracer is None:
            self._first()
            self._tracer = Tracer(self._call, self._recorder, self._spec.device, self._spec.timed_modules)
        self._tracer.add_batch(self._wait)
        return watch.lap()

    def run(self, calls: int, dropped: int = 0, with_copies: bool = False) -> list[Sample]:
        with self._running():
            if self._spec.trace_file:
                return [self._profiled() for _ in range(calls)]
            samples = [self._next() for _ in range(dropped + calls - 1)]
            was_empty = repeatability.emptied_input(self._call)
            samples.append(self._next())
            if was_empty and repeatability.emptied_input(self._call):
                raise repeatability.refusal(self._call, f"it has emptied its input {was_empty}")
            return samples[dropped:]

    def serve(self, count: int, is_profiled: bool, *window: Any) -> Any:
        """Puts the call under the load of `count` clients. See `Clients.window`."""
        from ..serving import sampler

        with self._running():
            if self._clients is None:
                self._next()
                self._clients = self._call.clients(count, self._wait)
            locate = partial(portable_path, root=self._recorder.root)
            return (
                sampler.profile(self._clients, *window, locate=locate) if is_profiled else self._clients.window(*window)
            )

    def _leaves(self, call: Invocation) -> list[tuple[str, Any]]:
        with self._running():
            return result_leaves(call.with_setup())

    def outputs(self) -> list[Output]:
        return [
            Output(name, values.describe(name, value, is_input=False).shape, values.is_finite(value))
            for name, value in self._leaves(self._call)
        ]

    def save_outputs(self, path: str) -> None:
        call = self._call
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

    def leak(self, steps: int, limit_s: float, finds_line: bool) -> Leak | None:
        def device_bytes() -> int:
            return sum(each.allocated_bytes(self._spec.device) for each in frameworks.loaded())

        with self._running():
            found = leaks.measure(self._next, device_bytes, steps, limit_s)
            if not (found and finds_line and found.bytes_per_call >= METRICS["leak_bytes"].floor):
                return found
            record = partial(self._recorder.record, self._call)
            return found._replace(source=leaks.allocating_line(found, self._next, record, self._recorder.root))

    def close(self) -> None:
        self._call.close()
        if self._clients:
            self._clients.close()
        for framework in () if self._spec.device == "cpu" else frameworks.loaded():
            framework.release_memory()


def open_runner(call: Invocation, recorder: Recorder, spec: CallSpec) -> CallRunner:
    return CallRunner(call, recorder, spec, Sample(0.0, 0.0))
