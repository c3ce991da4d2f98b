"""Counting the primitives of a jaxpr, with their memory and their source lines."""

from __future__ import annotations

import contextlib
import itertools
import re
import weakref
from collections.abc import Hashable, Mapping, Sequence
from math import prod
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import partial_eval

from ....core.results import NO_FORMULA, Op, Shape
from ...call.recording import Buffer, CallSite, Event, Phase, Recording, StackFrame
from ...call.sources import Owner, owner_of
from .formulas import COLLECTIVES, VIEWS, Primitive, cost_of
from .weights import Weights

_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_CALLS = frozenset(
    ("jit", "pjit", "closed_call", "call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "composite",
     "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call", "custom_linear_solve",
     "xla_metadata_call")
)  # fmt: skip
_OPTIMISERS = re.compile(r"optax[/\\](transforms|_src)[/\\]")
BRANCHING = ("while", "cond")
_IN_PLACE = ("dynamic_update_slice", "scatter")
"""The starts of the names of the primitives that XLA runs in the memory of their first operand."""
_START_OF_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")
_REMAT_SCOPES = ("checkpoint", "rematted_computation")
_SHOWN_PARAMS = ("window_strides", "feature_group_count", "precision", "y")
Params = Mapping[str, Any]
Avals = tuple[list[Any], list[Any]]
"""The abstract values of a primitive's inputs, and those of its outputs."""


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


def traced_frames(source: Any) -> list[tuple[CodeType, int]]:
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
            for code, instruction in traced_frames(source)
            if owner_of(code.co_filename) in (Owner.PROJECT, Owner.LIBRARY)
        ]
        stack = source.name_stack.stack
        names = [each.name for each in stack]
        if "transpose" in names and "jvp" in names[(after := names.index("transpose") + 2) :]:
            stack = stack[: names.index("jvp", after)]  # The backward of a checkpoint repeats its scopes.
        return self._replace(frames=(*self.frames, *reversed(frames)), names=(*self.names, *stack))

    @property
    def scope(self) -> str:
        return "/".join(x.name for x in self.names if type(x).__name__ == "Scope" and x.name not in _REMAT_SCOPES)

    @property
    def phase(self) -> Phase:
        names = {each.name for each in self.names}
        if not names & {"jvp"} and any(_OPTIMISERS.search(frame.code.co_filename) for frame in self.frames):
            return "optimiser_step"
        return "recompute" if "rematted_computation" in names else "backward" if "transpose" in names else ""


def _shape(aval: Any) -> Shape:
    return tuple(map(int, getattr(aval, "shape", ())))


def _bytes(aval: Any) -> int:
    return prod(_shape(aval)) * int(getattr(getattr(aval, "dtype", None), "itemsize", 0))


def _body(name: str, params: Params) -> Any:
    if name == "custom_linear_solve":
        return params["jaxprs"].solve
    return params["call"] if "call" in params else next(params[key] for key in _BODIES if key in params)


def _scan_operands(params: Params) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried from step to step."""
    if "ft_in" in params:  # From JAX 0.11, one tree describes all operands.
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def depends_on_values(jaxpr: Any) -> bool:
    has_branch = any(equation.primitive.name in BRANCHING for equation in jaxpr.eqns)
    return has_branch or any(map(depends_on_values, core.subjaxprs(jaxpr)))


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

        for equation in jaxpr.eqns:
            avals = [var.aval for var in equation.invars], [var.aval for var in equation.outvars]
            operands, site = list(map(read, equation.invars)), place.inside(equation.source_info)
            made = self.apply(equation.primitive, equation.params, operands, avals, site, is_concrete)
            values |= {var: x for var, x in zip(equation.outvars, made, strict=True) if var in last_use or var in kept}
            del operands, made  # An array's memory is freed with its last `Operand`.
            for var in equation.invars:
                if not isinstance(var, core.Literal) and last_use[var] is equation and var not in kept:
                    values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def apply(
        self, primitive: Any, params: Params, given: list[Operand], avals: Avals, place: EquationSite, is_concrete: bool
    ) -> list[Operand]:
        """Records one primitive, and whatever runs inside it."""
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
        if name == "scan" and is_concrete and depends_on_values(params["jaxpr"].jaxpr):
            return self._scan_by_steps(params, given, avals[1], place)
        if name == "scan":
            helds = self._scan(params, given, avals[1], place)
        elif name in VIEWS:
            helds = [given[min(at, len(given) - 1)].held if given else Allocation() for at in range(len(avals[1]))]
        else:
            helds = self._record(name, params, given, avals, place)
        arrays: Any = [None] * len(helds)
        if is_concrete:
            arrays = primitive.bind(*(each.array for each in given), **params)
            arrays = arrays if primitive.multiple_results else [arrays]
        return list(map(Operand, helds, arrays))

    def _while(self, params: Params, given: list[Operand], place: EquationSite) -> list[Operand]:
        of_condition, of_body = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = given[of_body:]
        while True:
            (goes_on,) = self._jaxpr(params["cond_jaxpr"], given[:of_condition] + state, place, True)
            if not _on_every_device(goes_on.array.any()):
                return state
            state = self._jaxpr(params["body_jaxpr"], given[of_condition:of_body] + state, place, True)

    def _shard_map(self, params: Params, given: list[Operand], place: EquationSite, is_concrete: bool) -> list[Operand]:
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

    def _scan(self, params: Params, given: list[Operand], outputs: list[Any], place: EquationSite) -> list[Allocation]:
        """Every step does the same work, so one is counted, as many times as there are."""
        _, carried = _scan_operands(params)
        stacked = self._allocated("scan", outputs[carried:], place)
        last = self._jaxpr(params["jaxpr"], given, place._replace(calls=place.calls * params["length"]), False)
        return [*(each.held for each in last[:carried]), *stacked]

    def _scan_by_steps(
        self, params: Params, given: list[Operand], outputs: list[Any], place: EquationSite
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
        self, name: str, params: Params, given: list[Operand], avals: Avals, place: EquationSite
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
