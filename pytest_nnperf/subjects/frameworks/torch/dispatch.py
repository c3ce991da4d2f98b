"""Recording every op that torch executes."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ....core.errors import as_internal_error
from ....core.results import NO_FORMULA, Op
from ...arithmetic import Cost
from ...base import Untimeable
from ...call import other_threads
from ...call.recording import Buffer, CallSite, Event, Phase, Recording, StackFrame, WeightSize
from .. import keras_state
from . import formulas, shapes_only, syncs
from .costs import TorchCall, cost_of, find_rule, is_view
from .formulas import collectives
from .modules import Modules, memory_of, storage_keys
from .tensors import Packed, bytes_of, dtype_name, on_this_rank, shape_of, storages_of, tensors_in

_SHOWN_ARGUMENTS = ("approximate", "dilation", "exponent", "groups", "is_causal", "kernel_size", "stride")
"""The arguments that change an op's speed. Others, such as a learning rate, may differ from call to call."""
_UNRECORDED_DOMAINS = ("profiler", "prim")
_METADATA_OPS = frozenset((*formulas.movement.METADATA_OPS.split(), *collectives.WITHOUT_A_ROW))
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
_PLAIN_DISPATCH = torch._C._disabled_torch_dispatch_impl
_MAX_SHAPES = 8
"""The most shapes that are kept of an op's inputs or outputs. It may take a list of every parameter."""
_FP16_BYTES = 2


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


def _scan(step: Any, carried: Sequence[Any], sequences: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    rows: list[Sequence[Any]] = []
    for items in zip(*(each.unbind() for each in sequences), strict=True):
        made = step(*carried, *items, *fixed)
        carried, rows = made[: len(carried)], [*rows, made[len(carried) :]]
    return [*carried, *(None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True))]


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda step, sequences, fixed: _scan(step, (), sequences, fixed),
}
"""torch's higher-order ops for control flow as plain Python, so that the ops inside them are recorded."""


@cache
def _is_composite(op: Any) -> bool:
    """Autograd takes such an op apart, but `inference_mode` hands it over whole."""
    is_dispatched = hasattr(op, "_schema") and torch._C._dispatch_has_kernel(op.name())
    return bool(is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def _runs_whole(op: Any, tensor: Any) -> bool:
    """Whether a composite op has a kernel of its own for such a tensor, as `_fused_rms_norm` has on CUDA."""
    key = _BACKEND_KEYS.get(tensor.device.type)
    has_kernel = key and find_rule(op) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return bool(has_kernel or tensor.is_nested or tensor.is_quantized)


def _has_no_row(op: Any) -> bool:
    return is_view(op) or op.namespace in _UNRECORDED_DOMAINS or op.__name__.partition(".")[0] in _METADATA_OPS


def _is_recomputing(place: StackFrame) -> bool:
    """Activation checkpointing runs a part of the forward again, in the middle of the backward."""
    return place.code.co_filename.endswith("checkpoint.py") and place.code.co_name in ("recompute_fn", "backward")


def _is_an_optimisers(place: StackFrame) -> bool:
    """Whether it is the frame that torch puts around the step of every optimiser, or that of `zero_grad`."""
    return place.code.co_filename.endswith(f"torch{os.sep}optim{os.sep}optimizer.py")


def _reads_a_step_count(site: CallSite) -> bool:
    """torch's optimisers read their step counts, which they keep on the host."""
    return bool(site.places) and f"torch{os.sep}optim{os.sep}" in site.places[-1].code.co_filename


def _attributes(call: TorchCall) -> str:
    shown = {name: call[name] for name in _SHOWN_ARGUMENTS if isinstance(call[name], int | float | str | list)}
    texts = (",".join(map(str, value)) if isinstance(value, list) else value for value in shown.values())
    return " ".join(f"{name}={text}" for name, text in zip(shown, texts, strict=True))


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing compiles while we watch, and guarding against that would import the compiler, which is slow."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._watcher.is_watching or shapes_only.only_finds_shapes(op, args, kwargs):
            return op(*args, **kwargs)
        self._watcher.note_parameters(args)
        if FakeTensor in types:
            shapes_only.fake_mode_of(tensors_in(args))
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented  # The subclass goes first, and we see the plain ops that it turns into.
        if op.namespace == "higher_order" and op.__name__ in _CONTROL_FLOW:
            with self:
                return _CONTROL_FLOW[op.__name__](*args)
        if _is_composite(op) and not any(_runs_whole(op, each) for each in tensors_in(args)):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if _has_no_row(op):
            return op(*args, **kwargs)
        return self._watcher.run(op, args, kwargs)


if torch.__version__ < "2.9":  # There, a higher-order op refuses any mode that is not registered with it.
    for _op in torch._ops._higher_order_ops.values():
        _op.py_impl(_Mode)(lambda mode, *args, _op=_op, **kwargs: mode.__torch_dispatch__(_op, (), args, kwargs))


def _only_finds_shapes(site: CallSite) -> bool:
    """DTensor runs an op on fake tensors of the global shapes to learn those of its result."""
    return any(place.code.co_filename.endswith("_sharding_prop.py") for place in site.places)


def _untimeable(has_no_values: bool, has_collectives: bool) -> Untimeable | None:
    if has_no_values:
        return Untimeable("its tensors are fake or on the meta device")
    if has_collectives and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        reason = "it is one rank of a job of several processes, and timing those is not supported"
        return Untimeable(reason, is_intended=torch.distributed.get_backend() == "fake")
    return None


class Watcher:
    """Adds torch's ops, modules and weights to a recording."""

    def __init__(self, recording: Recording, subject: Any, inputs: Sequence[Any]) -> None:
        self.recording, self.is_watching = recording, False
        self._modules, self._packed = Modules(subject), Packed()
        self._inputs = {id(each) for each in inputs}
        self._loose: dict[int, Any] = {}
        self._forward_sites: dict[int, CallSite] = {}
        self._alive: dict[int, weakref.finalize[Any, Any]] = {}
        self._on_host: set[int] = set()
        """The storages that would be on the host even if the call ran on an accelerator, since it moved them there."""
        self._handling = threading.local()
        self._optimisers: dict[int, Any] = {}
        self._parameters: list[Any] = []
        self._keras_state: list[Any] = []
        self._lacks_values = self._has_collectives = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.is_watching = True
        try:
            with (
                self._modules.watching(),
                syncs.watching_moves(self._note_move),
                syncs.watching_waits(lambda: self._add_sync(Op("", "synchronize", "torch"))),
                shapes_only.fused_attention(),
                register_optimizer_step_post_hook(lambda each, *_: self._optimisers.update({id(each): each})),
                other_threads.watching(self._hook_this_thread) as watched,
                _Mode(self),
            ):
                yield
            if watched.is_incomplete or self._modules.threads - watched.threads:
                self._add_uncounted(None, "OtherThread", "its ops ran on a thread that cannot be watched")
        finally:
            self.is_watching = False
            for module, name in self._modules.unseen_ops():
                self._add_uncounted(module, name, "torch does not show its shapes")
            self._settle_syncs()
            self.recording.scopes |= self._modules.scopes()
            others, found = keras_state.find(), self._modules.parameters(self._loose.values())
            self._parameters = [each for each in found if id(each) not in others]
            made = [each for each in others.values() if torch.is_tensor(each) and memory_of(each)[0] in self._alive]
            self._keras_state = [*made, *(each for each in found if id(each) in others)]
            self.recording.weights |= self._modules.weights(self._parameters)
            self.recording.cannot_be_timed = _untimeable(self._lacks_values, self._has_collectives)

    def _hook_this_thread(self) -> other_threads.Unhook:
        torch._C._push_on_torch_dispatch_stack(mode := _Mode(self))

        def unhook() -> bool:
            """The mode is not on top while it handles an op, or lies under another."""
            if is_on_top := mode in _get_current_dispatch_mode_stack()[-1:]:
                torch._C._pop_torch_dispatch_stack(None)
            return is_on_top

        return unhook

    def finish(self) -> None:
        """Notes what has outlived the call. Call it once the call's result has been let go."""
        recording, trained = self.recording, [each for each in self._parameters if each.requires_grad]
        recording.made_lasting_state |= bool(self._alive)
        sizes = {memory_of(each): WeightSize(each.numel(), bytes_of(each)) for each in map(on_this_rank, trained)}
        recording.trainable = WeightSize(*(sum(size[at] for size in sizes.values()) for at in (0, 1)))
        states = [state for optimiser in self._optimisers.values() for state in optimiser.state.values()]
        tensors = tensors_in([*(list(state.values()) for state in states if type(state) is dict), self._keras_state])
        state = {key: tensor for tensor in map(on_this_rank, tensors) for key in storage_keys(tensor)}
        recording.state_bytes += sum(bytes_of(each) for each in state.values() if each.dim())
        gradients = {key: x.grad for x in trained if x.is_leaf and x.grad is not None for key in storage_keys(x.grad)}
        recording.kept_gradient_bytes = sum(bytes_of(each) for key, each in gradients.items() if key not in self._alive)
        counted = {*state, *gradients, *recording.weights}
        for key, finalizer in list(self._alive.items()):
            if (detached := finalizer.detach()) and key not in counted:
                recording.kept.append((weakref.ref(detached[0]), detached[0].nbytes()))
        self._parameters, self._keras_state = [], []

    def _note_move(self, method: str, tensor: Any, is_to_host: bool) -> None:
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # As under `vmap`.
            tensor = torch._C._functorch.get_unwrapped(tensor)
        keys = set(storage_keys(tensor))
        if not is_to_host:
            self._on_host -= keys
        elif not (keys <= self._on_host or getattr(self._handling, "op", None)):
            op = Op("", method, "Tensor", dtype=dtype_name(tensor), input_shapes=(shape_of(tensor),), device="cpu")
            self._add_sync(op)
            self._on_host |= keys if method in ("cpu", "to") else set()

    def _add_sync(self, op: Op) -> None:
        site = CallSite(self.recording.places(), self._modules.innermost(()))
        op = replace(op, host_syncs=1, live_bytes=self.recording.live_bytes)
        self.recording.events.append(Event("torch", site, op))

    def _settle_syncs(self) -> None:
        """If the call does use an accelerator, its CPU tensors are really on the host, and nothing waits for them."""
        events = self.recording.events
        own = [(at, each) for at, each in enumerate(events) if each.framework == "torch"]
        self.recording.ran_torch |= bool(own)
        self.recording.sees_collectives |= bool(own)
        if any(each.op.device not in (None, "cpu", "meta") for _, each in own):
            for at, each in ((at, each) for at, each in own if each.op.host_syncs and each.op.device == "cpu"):
                events[at] = each._replace(op=replace(each.op, host_syncs=0))

    def _add_uncounted(self, module: int | None, op_type: str, reason: str) -> None:
        op = Op("", op_type, "prim", macs=None, elementwise_flops=None, uncounted=reason)
        self.recording.events.append(Event("torch", CallSite((), module), op))

    def note_parameters(self, args: Sequence[Any]) -> None:
        """Notes the parameters among an op's arguments: what would be trained, unless the call got it or made it."""
        for given in tensors_in(args):
            # With gradients off, a slice of a parameter looks like a leaf.
            tensor = given._base if given._is_view() and given._base.requires_grad else given
            is_trained = isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
            if not is_trained or id(tensor) in self._inputs or self._modules.note_if_loaded(tensor):
                continue
            if self._alive.keys().isdisjoint(storage_keys(tensor)):
                self._loose.setdefault(id(tensor), tensor)

    def _site(self, reads: Sequence[Hashable]) -> CallSite:
        """Autograd numbers its nodes as the forward ops make them, which leads from a backward op to its forward."""
        node, places = torch._C._current_autograd_node(), self.recording.places()
        phase: Phase = ""
        if node is not None:
            if not (torch.is_grad_enabled() and any(map(_is_recomputing, places))):
                return self._forward_sites.get(node._sequence_nr(), CallSite(places))._replace(phase="backward")
            phase = "recompute"
        elif not torch.is_grad_enabled() and any(map(_is_an_optimisers, places)):  # A closure has gradients on.
            phase = "optimiser_step"
        site = CallSite(places, self._modules.innermost(reads), phase)
        self._forward_sites.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = {key for each in tensors_in((*args, *kwargs.values())) for key in storage_keys(each)}
        reads: list[Hashable] = [key for key in given if key not in self._alive]
        site = self._site(reads)
        if _only_finds_shapes(site):
            return op(*args, **kwargs)
        if (result := shapes_only.guess(op, args)) is None:
            result = collectives.completed(op, op(*args, **kwargs))
        else:
            self.recording.notes.append(shapes_only.GUESSED)
        self._handling.op = op
        try:
            with as_internal_error():
                call = TorchCall(op, args, kwargs, result, self._packed)
                call.conv_transpose = self.recording.conv_transpose
                self._note_allocations(call.outputs, given)
                is_on_host = bool(given) and given <= self._on_host
                made = {key for each in call.outputs for key in storage_keys(each)} - given
                self._on_host = self._on_host | made if is_on_host else self._on_host - made
                self._add(site, call, (*reads, *self._packed_weights(call)), is_on_host or _reads_a_step_count(site))
        finally:
            self._handling.op = None
        return result

    def _note_allocations(self, outputs: Sequence[Any], given: set[int]) -> None:
        for tensor in outputs:
            for storage in storages_of(tensor):
                key = storage._cdata
                if key not in given and key not in self._alive:
                    buffer = self.recording.allocate(shape_of(tensor), storage.nbytes())
                    self._alive[key] = weakref.finalize(storage, self._free, key, buffer)

    def _free(self, key: int, buffer: Buffer) -> None:
        del self._alive[key]
        self.recording.free(buffer)

    def _packed_weights(self, call: TorchCall) -> Iterator[Hashable]:
        listed = (each for value in call.args for each in (value if isinstance(value, list) else [value]))
        for packed in (each for each in listed if isinstance(each, torch.ScriptObject)):
            key, tensors = ("packed", hash(packed)), list(call.weights(packed))
            # Half-precision matrices are unpacked into single precision.
            sizes = (_FP16_BYTES * t.numel() if "fp16" in call.name and t.dim() > 1 else bytes_of(t) for t in tensors)
            self.recording.weights[key] = WeightSize(sum(each.numel() for each in tensors), sum(sizes))
            yield key

    def _add(self, site: CallSite, call: TorchCall, reads: tuple[Hashable, ...], is_on_host: bool) -> None:
        is_collective, shown = call.domain in collectives.DOMAINS, call.outputs or call.inputs
        cost = Cost() if is_collective else cost_of(call, find_rule(call.op))
        self._has_collectives |= is_collective
        self._lacks_values |= any(map(shapes_only.has_no_values, call.inputs))
        devices = [each.device for each in (*call.outputs, *call.inputs) if each.device.type != "cpu"]
        op = Op(
            name="",
            op_type=call.name,
            domain=call.domain,
            attributes=_attributes(call),
            dtype=dtype_name(shown[0]) if shown else "",
            input_shapes=tuple(map(shape_of, call.inputs[:_MAX_SHAPES])),
            output_shapes=tuple(map(shape_of, call.outputs[:_MAX_SHAPES])),
            macs=cost.macs if cost else None,
            elementwise_flops=cost.elementwise_flops if cost else None,
            output_bytes=sum(map(bytes_of, call.outputs)),
            live_bytes=self.recording.live_bytes,
            uncounted=None if cost else NO_FORMULA,
            host_syncs=int(syncs.is_sync(call) and bool(devices or not is_on_host)),
            collective_bytes=collectives.given_bytes(call),
            device=str(devices[0]).removesuffix(":0") if devices else "cpu",
        )
        self.recording.events.append(Event("torch", site, op, reads))
