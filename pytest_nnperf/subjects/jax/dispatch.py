"""Recording every primitive that JAX runs. A jitted function runs compiled, and is counted from its jaxpr."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import core, source_info_util, xla_bridge
from jax._src.interpreters import partial_eval

from ...core.errors import as_internal_error
from ...core.results import NO_FORMULA, Op, Shape
from ..call import other_threads
from ..call.recording import Buffer, CallSite, Event, Phase, Recording, StackFrame
from ..call.sources import Owner, owner_of
from .formulas import COLLECTIVES, VIEWS, Primitive, cost_of
from .weights import Weights

_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_CALLS = frozenset(
    ("jit", "pjit", "closed_call", "call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "composite",
     "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call", "custom_linear_solve",
     "xla_metadata_call")
)  # fmt: skip
_OPTIMISERS = re.compile(r"optax[/\\](transforms|_src)[/\\]")
_BRANCHING = ("while", "cond")
_IN_PLACE = ("dynamic_update_slice", "scatter")
"""The starts of the names of the primitives that XLA runs in the memory of their first operand."""
_ON_ANOTHER_THREAD = "its ops ran on a thread that cannot be watched"
_START_OF_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")
_SHOWN_PARAMS = ("window_strides", "feature_group_count", "precision", "y")


class Allocation:
    """One array. The memory of one that the call made is freed with this object."""

    def __init__(self, producer: str = "", weight: Hashable = None) -> None:
        self.producer, self.weight = producer, weight
        self.buffers: list[Buffer] = []
        """Its own memory, and that of the earlier versions which were updated to make it."""
        self.donor: Allocation | None = None
        """The donated array whose memory it has taken over."""


class Operand(NamedTuple):
    held: Allocation
    array: Any = None
    """None where only shapes are followed."""


def _traced_frames(source: Any) -> list[tuple[CodeType, int]]:
    """The code and the instruction of each frame that made an equation, innermost first.

    The frames above the start of tracing are left out, since they are those of whichever call traced it first.
    """
    frames = zip(*source.traceback.raw_frames(), strict=True) if source.traceback else ()
    return list(itertools.takewhile(lambda frame: frame[0].co_name not in _START_OF_TRACING, frames))


class EquationSite(NamedTuple):
    """Where an equation stands: under which frames and names, and how many times it runs."""

    frames: tuple[StackFrame, ...]
    names: tuple[Any, ...]
    calls: int = 1
    devices: int = 1
    """How many devices run it at once, each on its own shard."""

    def inside(self, source: Any) -> EquationSite:
        frames = [
            StackFrame(code, instruction, source.traceback.code_addr2line(code, instruction))
            for code, instruction in _traced_frames(source)
            if owner_of(code.co_filename) in (Owner.PROJECT, Owner.LIBRARY)
        ]
        stack = source.name_stack.stack
        names = [each.name for each in stack]
        if "transpose" in names and "jvp" in names[(after := names.index("transpose") + 2) :]:
            stack = stack[: names.index("jvp", after)]  # The backward of a checkpoint repeats its scopes.
        return self._replace(frames=(*self.frames, *reversed(frames)), names=(*self.names, *stack))

    @property
    def scope(self) -> str:
        return "/".join(x.name for x in self.names if type(x).__name__ == "Scope" and not _is_of_remat(x.name))

    @property
    def phase(self) -> Phase:
        names = {each.name for each in self.names}
        if not names & {"jvp"} and any(_OPTIMISERS.search(frame.code.co_filename) for frame in self.frames):
            return "optimiser_step"
        return "recompute" if "rematted_computation" in names else "backward" if "transpose" in names else ""


def _is_of_remat(name: str) -> bool:
    return name in ("checkpoint", "rematted_computation")


def _shape(aval: Any) -> Shape:
    return tuple(map(int, getattr(aval, "shape", ())))


def _bytes(aval: Any) -> int:
    return prod(_shape(aval)) * int(getattr(getattr(aval, "dtype", None), "itemsize", 0))


def _body(name: str, params: Mapping[str, Any]) -> Any:
    if name == "custom_linear_solve":
        return params["jaxprs"].solve
    return params["call"] if "call" in params else next(params[key] for key in _BODIES if key in params)


def _scan_operands(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried from step to step."""
    if "ft_in" in params:  # From JAX 0.11, one tree describes all operands.
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def _depends_on_values(jaxpr: Any) -> bool:
    return any(each.primitive.name in _BRANCHING for each in jaxpr.eqns) or any(
        map(_depends_on_values, core.subjaxprs(jaxpr))
    )


class _DevicesDisagreeError(Exception):
    """The devices of a `shard_map` take different branches."""


def _on_every_device(scalar: Any) -> int:
    """The value that chooses a branch. Under `shard_map`, it is a tracer that holds one for each device."""
    first, *others = np.unique(np.asarray(scalar.val if isinstance(scalar, core.Tracer) else scalar))
    if others:
        raise _DevicesDisagreeError
    return int(first)


class JaxprWalker:
    """Follows shapes through a jaxpr. If a loop or a branch depends on values, it also computes those, op by op."""

    def __init__(self, recording: Recording, weights: Weights) -> None:
        self._recording, self._weights, self.device = recording, weights, "cpu"
        self.made: dict[int, Allocation] = {}
        """The arrays that the call has made and still holds, by id."""

    def allocation_of(self, array: Any, name: str = "") -> Allocation:
        """`name` is that of the jitted function's argument, if it is one."""
        return self.made.get(id(array)) or Allocation(weight=self._weights.note(array, name))

    def _jaxpr(self, closed: Any, given: Sequence[Operand], place: EquationSite, is_concrete: bool) -> list[Operand]:
        if closed.is_high:  # It has primitives that JAX expands into others before it compiles.
            closed = partial_eval.lower_jaxpr2(closed)
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        jaxpr, _ = partial_eval.dce_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr), True, instantiate=True)
        constants = [Operand(self.allocation_of(each), each) for each in consts]
        values = dict(zip(jaxpr.invars, (*constants, *given), strict=True))
        last_use = {var: each for each in jaxpr.eqns for var in each.invars if not isinstance(var, core.Literal)}
        kept = {var for var in jaxpr.outvars if not isinstance(var, core.Literal)}

        def read(var: Any) -> Operand:
            return Operand(Allocation(), var.val) if isinstance(var, core.Literal) else values[var]

        for each in jaxpr.eqns:
            avals = [var.aval for var in each.invars], [var.aval for var in each.outvars]
            made = self.apply(
                each.primitive,
                each.params,
                list(map(read, each.invars)),
                avals,
                place.inside(each.source_info),
                is_concrete,
            )
            values |= {
                var: value for var, value in zip(each.outvars, made, strict=True) if var in last_use or var in kept
            }
            del made
            for var in (
                x for x in each.invars if not isinstance(x, core.Literal) and last_use[x] is each and x not in kept
            ):
                values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def apply(
        self,
        primitive: Any,
        params: Mapping[str, Any],
        given: list[Operand],
        avals: tuple[list[Any], list[Any]],
        place: EquationSite,
        is_concrete: bool,
    ) -> list[Operand]:
        """Records one primitive, and whatever runs inside it. `avals` describes its inputs and its outputs."""
        name = primitive.name
        with contextlib.suppress(_DevicesDisagreeError):  # It is then recorded whole, and has no formula.
            if name == "cond":
                return self._jaxpr(params["branches"][_on_every_device(given[0].array)], given[1:], place, True)
            if name == "while":
                return self._while(params, given, place)
        if name == "shard_map":
            return self._shard_map(params, given, place, is_concrete)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            given = given[start : start + lengths.solve] + given[sum(lengths) :]
        if name in _CALLS:
            return self._jaxpr(_body(name, params), given, place, is_concrete)
        if name == "scan" and is_concrete and _depends_on_values(params["jaxpr"].jaxpr):
            return self._scan_by_steps(params, given, avals[1], place)
        if name == "scan":
            helds = self._scan(params, given, avals[1], place)
        elif name in VIEWS:
            helds = [
                given[min(index, len(given) - 1)].held if given else Allocation() for index in range(len(avals[1]))
            ]
        else:
            helds = self._record(name, params, given, avals, place)
        arrays: Any = [None] * len(helds)
        if is_concrete:
            arrays = primitive.bind(*(each.array for each in given), **params)
            arrays = arrays if primitive.multiple_results else [arrays]
        return list(map(Operand, helds, arrays))

    def _while(self, params: Mapping[str, Any], given: list[Operand], place: EquationSite) -> list[Operand]:
        of_condition, of_body = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = given[of_body:]
        while True:
            (goes_on,) = self._jaxpr(params["cond_jaxpr"], given[:of_condition] + state, place, True)
            if not _on_every_device(goes_on.array.any()):
                return state
            state = self._jaxpr(params["body_jaxpr"], given[of_condition:of_body] + state, place, True)

    def _shard_map(
        self, params: Mapping[str, Any], given: list[Operand], place: EquationSite, is_concrete: bool
    ) -> list[Operand]:
        """Counts the body once for each device. `pmap` is built on this."""
        axes = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
        devices, made = prod(params["mesh"].shape[axis] for axis in axes), list[Operand]()
        place = place._replace(calls=place.calls * devices, devices=place.devices * devices)
        self._recording.sees_collectives = True
        if not is_concrete:
            return self._jaxpr(params["jaxpr"], given, place, False)

        def body(*shards: Any) -> tuple[Any, ...]:
            made[:] = self._jaxpr(params["jaxpr"], list(map(Operand, (x.held for x in given), shards)), place, True)
            return tuple(jax.numpy.asarray(each.array) for each in made)

        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        arrays = jax.shard_map(body, axis_names=axes, **options)(*(each.array for each in given))
        return list(map(Operand, (each.held for each in made), arrays))

    def _scan(
        self, params: Mapping[str, Any], given: list[Operand], outputs: list[Any], place: EquationSite
    ) -> list[Allocation]:
        """Every step does the same work, so one is counted, as many times as there are."""
        _, carried = _scan_operands(params)
        stacked = self._allocated("scan", outputs[carried:], place)
        last = self._jaxpr(params["jaxpr"], given, place._replace(calls=place.calls * params["length"]), False)
        return [*(each.held for each in last[:carried]), *stacked]

    def _scan_by_steps(
        self, params: Mapping[str, Any], given: list[Operand], outputs: list[Any], place: EquationSite
    ) -> list[Operand]:
        fixed, carried = _scan_operands(params)
        state, rows, helds = given[fixed : fixed + carried], [], self._allocated("scan", outputs[carried:], place)
        order = slice(None, None, -1 if params["reverse"] else 1)
        for step in range(params["length"])[order]:
            sliced = [Operand(each.held, each.array[step]) for each in given[fixed + carried :]]
            made = self._jaxpr(params["jaxpr"], given[:fixed] + state + sliced, place, True)
            state = made[:carried]
            rows.append([each.array for each in made[carried:]])
        return [*state, *map(Operand, helds, map(jax.numpy.stack, zip(*rows[order], strict=True)))]

    def _allocated(self, producer: str, avals: Sequence[Any], place: EquationSite) -> list[Allocation]:
        helds = [Allocation(producer) for _ in avals]
        for held, aval in zip(helds, avals, strict=True):
            held.buffers.append(self._recording.allocate(_shape(aval), _bytes(aval) * place.devices))
            weakref.finalize(held, self._recording.free, held.buffers[0])
        return helds

    def _record(
        self,
        name: str,
        params: Mapping[str, Any],
        given: list[Operand],
        avals: tuple[list[Any], list[Any]],
        place: EquationSite,
    ) -> list[Allocation]:
        inputs, outputs = (tuple(map(_shape, side)) for side in avals)
        is_complex = any(str(getattr(each, "dtype", "")).startswith("complex") for each in avals[0])
        producers = [each.held.producer for each in given]
        cost = cost_of(Primitive(name, params, inputs, outputs, place.phase == "backward", producers, is_complex))
        is_broadcast = name == "broadcast_in_dim"  # XLA fuses it into whatever reads it.
        helds = [Allocation(name)] if is_broadcast else self._allocated(name, avals[1], place)
        if name.startswith(_IN_PLACE):
            helds[0].buffers += given[0].held.buffers
        shown = (f"{key}={params[key]}".replace(" ", "") for key in _SHOWN_PARAMS if params.get(key) is not None)
        op = Op(
            name="",
            op_type=name,
            domain="jax",
            attributes=" ".join(shown),
            dtype=str(getattr((*avals[1], *avals[0], None)[0], "dtype", "")),
            input_shapes=inputs,
            output_shapes=outputs,
            macs=cost.macs * place.calls if cost else None,
            elementwise_flops=cost.elementwise_flops * place.calls if cost else None,
            output_bytes=0 if is_broadcast else sum(map(_bytes, avals[1])) * place.calls,
            live_bytes=self._recording.live_bytes,
            calls=place.calls,
            uncounted=None if cost else NO_FORMULA,
            collective_bytes=sum(map(_bytes, avals[0])) * place.calls if name in COLLECTIVES.split() else 0,
            device=self.device,
        )
        self._recording.scopes[hash(place.scope)] = place.scope
        site, reads = CallSite(place.frames, hash(place.scope), place.phase), (each.held.weight for each in given)
        self._recording.events.append(Event("jax", site, op, tuple(filter(None, reads))))
        return helds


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
        is_concrete = primitive.name in _BRANCHING or any(map(_depends_on_values, core.jaxprs_in_params(params)))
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
        functions = {code.co_name for x in step.trace(w).jaxpr.eqns for code, _ in _traced_frames(x.source_info)}
        return (
            products == [("", 8), ("recompute", 8), ("backward", 8), ("backward", 8)]
            and "layer" in recording.scopes.values()
            and functions & {"loss", "_counts_a_known_case"} == {"loss"}
        )
    return False


@contextlib.contextmanager
def watching(recording: Recording, function: Any, arguments: Mapping[str, Any], *, is_tested: bool) -> Iterator[None]:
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
    if own and not (is_tested or _counts_a_known_case()):
        reason = f"JAX {jax.__version__} is not supported"
        for at, event in own:
            op = replace(event.op, macs=None, elementwise_flops=None, uncounted=reason)
            recording.events[at] = event._replace(op=op)
        recording.notes.append(f"JAX's ops are uncounted: {reason}. Upgrade pytest-nnperf, or use an older JAX.")
