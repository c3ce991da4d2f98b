"""Recording every primitive that JAX runs. A jitted function runs compiled, and is counted from its jaxpr."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import core, source_info_util, xla_bridge

from ....core.errors import as_internal_error
from ....core.results import Op
from ...call import other_threads
from ...call.recording import Buffer, CallSite, Event, Recording
from ..interface import Framework
from .jaxprs import BRANCHING, Allocation, EquationSite, JaxprWalker, Operand, depends_on_values, traced_frames
from .weights import Weights

_ON_ANOTHER_THREAD = "its ops ran on a thread that cannot be watched"


def device_name(device: Any) -> str:
    """As torch names it, so that one GPU has one lock."""
    kind = "cuda" if "cuda" in str(device).lower() else device.platform
    return "cpu" if kind == "cpu" else f"{kind}:{device.local_hardware_id or 0}".removesuffix(":0")


class _RecordingTrace(core.EvalTrace):  # type: ignore[misc]
    """Under any trace but JAX's own, a jitted function goes through Python, and arrives here as one primitive."""

    def __init__(self, recording: Recording, weights: Weights) -> None:
        super().__init__()
        self._recording, self._walker, self._lock = recording, JaxprWalker(recording, weights), threading.RLock()

    def hook_this_thread(self) -> other_threads.Unhook | None:
        def replaced(current: Any, wanted: Any) -> bool:
            """Inside JAX, the trace is about to be put back to what it was."""
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            if core.trace_ctx.trace is not current or any(name.startswith("jax.") for name in modules):
                return False
            core.trace_ctx.set_trace(wanted)
            return True

        return (lambda: replaced(self, core.eval_trace)) if replaced(core.eval_trace, self) else None

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any], /) -> Any:
        """Runs the primitive under JAX's own trace, so that what it runs inside is not recorded a second time."""
        with core.set_current_trace(core.eval_trace):
            donated = params.get("donated_invars") or [False] * len(args)
            kept = [
                each.copy() if gives and isinstance(each, jax.Array) else each
                for each, gives in zip(args, donated, strict=True)
            ]
            # JAX lets go of a numpy array at some later time, which would make a temporary one look like a weight.
            passed = [each.copy() if isinstance(each, np.ndarray) else each for each in args]
            result = core.eval_trace.process_primitive(primitive, passed, params)
            with as_internal_error(), self._lock:
                names = params["jaxpr"].jaxpr.debug_info.safe_arg_names(len(args)) if primitive.name == "jit" else ()
                helds = map(self._walker.allocation_of, args, names or [""] * len(args))
                given, arrays = list(map(Operand, helds, kept)), result if primitive.multiple_results else [result]
                start, made = len(self._recording.events), self._note(primitive, params, given, arrays)
                self._reuse(list(itertools.compress(given, donated)), made, start)
        return result

    def process_shard_map(self, primitive: Any, function: Any, args: Any, **params: Any) -> Any:
        """Outside `jit`, JAX would run the body under a trace of its own. Under `jit`, it arrives as a jaxpr."""
        traced = []

        def staged(*tracers: Any) -> list[Any]:
            traced.append(primitive.bind(*tracers, subfuns=(function,), **params))
            return list(traced[0])

        arrays = self._inside(jax.jit(staged), *args)
        return traced[0].update(arrays)

    def _note(
        self, primitive: Any, params: Mapping[str, Any], given: list[Operand], arrays: Sequence[Any]
    ) -> list[Operand]:
        on_devices = [each for each in arrays if isinstance(each, jax.Array)]
        self._walker.device = device_name(min(on_devices[0].devices(), key=str)) if on_devices else "cpu"
        avals = [jax.typeof(each.array) for each in given], list(map(jax.typeof, arrays))
        is_concrete = primitive.name in BRANCHING or any(map(depends_on_values, core.jaxprs_in_params(params)))
        place = EquationSite(self._recording.places(), source_info_util.current_name_stack().stack)
        helds = [each.held for each in self._walker.apply(primitive, params, given, avals, place, is_concrete)]
        for array, held in zip(arrays, helds, strict=True):
            if isinstance(array, jax.Array) and all(array is not each.array for each in given):
                self._walker.made[id(array)] = held
                weakref.finalize(array, self._walker.made.pop, id(array), None)
        return list(map(Operand, helds, arrays))

    def _reuse(self, donated: list[Operand], made: list[Operand], start: int) -> None:
        """As XLA does, gives each donated array's memory to the first free output of its shape and type."""
        donors, reused = defaultdict[Hashable, list[Allocation]](list), list[Buffer]()
        for held, array in donated:
            if isinstance(array, jax.Array):
                donors[array.shape, array.dtype].append(held)
        for held, array in made if donated else ():
            if isinstance(array, jax.Array) and (free := donors[array.shape, array.dtype]):
                donor = free.pop(0)
                if own := [each for each in held.buffers if each.born >= start]:
                    held.donor = donor
                    reused += own
        if reused:
            self._recording.discount(reused)

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        with core.set_current_trace(self):
            return function(*args)

    def process_call(self, primitive: Any, function: Any, args: Any, params: Any, /) -> Any:
        return self._inside(function.call_wrapped, *args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        return self._inside(function.call_wrapped, *args)

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, forward: Any, backward: Any, args: Any, /, **_: Any
    ) -> Any:
        return self._inside(function.call_wrapped, *args)


def _live_arrays() -> list[Any]:
    """Returns the arrays that exist. Asking JAX would start its backend, so without one there are none."""
    return jax.live_arrays() if xla_bridge.backends_are_initialized() else []


def _add_uncounted(recording: Recording, site: CallSite, op_type: str, reason: str, array: Any) -> None:
    """Records work whose primitives were not seen. It ran on the device of `array`, which it made."""
    device = device_name(min(array.devices(), key=str)) if isinstance(array, jax.Array) else "cpu"
    op = Op("", op_type, "jax", macs=None, elementwise_flops=None, uncounted=reason, device=device)
    recording.events.append(Event("jax", site, op))


@cache
def _counts_a_known_case() -> bool:
    """Whether the names that counting relies on, of frames and of transformations, are still JAX's."""

    def loss(w: Any) -> Any:
        with jax.named_scope("layer"):
            return jax.checkpoint(lambda w: jax.numpy.tanh(w @ w))(w).sum()

    with contextlib.suppress(Exception):
        step, w, recording = jax.jit(jax.value_and_grad(loss)), np.ones((2, 2), "float32"), Recording("input")
        with core.set_current_trace(_RecordingTrace(recording, Weights(None, {}, {}))):
            step(w)
        products = [(each.site.phase, each.op.macs) for each in recording.events if each.op.macs]
        functions = {code.co_name for x in step.trace(w).jaxpr.eqns for code, _ in traced_frames(x.source_info)}
        return (
            products == [("", 8), ("recompute", 8), ("backward", 8), ("backward", 8)]
            and "layer" in recording.scopes.values()
            and functions & {"loss", "_counts_a_known_case"} == {"loss"}
        )
    return False


@contextlib.contextmanager
def watching(recording: Recording, function: Any, arguments: Mapping[str, Any], framework: Framework) -> Iterator[None]:
    before = weakref.WeakValueDictionary({id(each): each for each in _live_arrays()})
    weights, run_compiled = Weights(function, arguments, before), jax.stages.Compiled.__call__
    trace = _RecordingTrace(recording, weights)

    def run_uncounted(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run_compiled(compiled, *args, **kwargs)
        site, first = CallSite(recording.places()), next(iter(jax.tree.leaves(result)), None)
        _add_uncounted(recording, site, "Compiled", "it was compiled ahead of time", first)
        return result

    def as_if_unwatched(state: Any, trace: Any) -> None:
        """Flax refuses to change a variable under any other trace than the one that made it."""
        state._trace_ref = core.eval_trace._weakref if isinstance(trace(), _RecordingTrace) else trace

    with (
        mock.patch.object(core.OpaqueTraceState, "__init__", as_if_unwatched),
        mock.patch.object(jax.stages.Compiled, "__call__", run_uncounted),
        other_threads.watching(trace.hook_this_thread) as watched,
        core.set_current_trace(trace),
    ):
        yield
    own = [(at, event) for at, event in enumerate(recording.events) if event.framework == "jax"]
    made = [] if own else [each for each in _live_arrays() if id(each) not in before]
    if made or (own and watched.is_incomplete):
        _add_uncounted(recording, CallSite(()), "OtherThread", _ON_ANOTHER_THREAD, next(iter(made), None))
    if own:
        recording.finalizers.append(lambda: weights.add_to(recording))
    if own and not (framework.is_tested() or _counts_a_known_case()):
        reason = f"JAX {jax.__version__} is not supported"
        for at, event in own:
            op = replace(event.op, macs=None, elementwise_flops=None, uncounted=reason)
            recording.events[at] = event._replace(op=op)
        fix = f"Use JAX {' or '.join(framework.tested_releases)}. For a newer one, upgrade pytest-nnperf."
        recording.notes.append(f"JAX's ops are uncounted: {reason}. {fix}")
