"""Which module is running, what it is called, and what weights it has."""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module as hooks

from ...call.recording import WeightSize
from .tensors import bytes_of, on_this_rank, storages_of

_COMPILED = "_orig_mod"
_NOT_WEIGHTS = (torch.bool, torch.int64, torch.int32)
"""The types of buffers that hold masks, positions and counters, and so are not weights."""
_UNDISPATCHED_OP = re.compile(r"= prim::(mkldnn\w+)", re.I)


class _Running(threading.local):
    def __init__(self) -> None:
        self.called: list[Any] = []
        self.modules: list[Any] = []
        """For each of `called`, the module that its ops are named after."""


class Modules:
    def __init__(self, subject: Any) -> None:
        self.threads: set[int] = set()
        """The ids of the threads on which a module ran."""
        self._running = _Running()
        self._outermost: dict[int, Any] = {id(subject): subject} if isinstance(subject, torch.nn.Module) else {}
        self._parts: set[int] = {id(part) for each in self._outermost.values() for part in each.modules()}
        self._as_run: dict[int, list[Any]] = {}
        """The parameters of each outermost module as it ran, which under `functional_call` are not its own."""
        self._placeholders: dict[tuple[int, str], Any] = {}
        """Each parameter on the meta device, by its module's id and its name."""
        self._loaded: dict[int, tuple[Any, tuple[int, tuple[int, int]]]] = {}
        """For a placeholder, the memory of what was loaded in its place. A weak reference keeps that key unique."""
        self._scripts: dict[int, Any] = {}
        self._script_owners: dict[int, int] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Tracks the running module with global hooks. Hooks on the modules would disable torch's fused kernels."""
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*global hooks")
            yield

    def _enter(self, module: Any, arguments: Any) -> None:
        self.threads.add(threading.get_ident())
        running = self._running.modules
        self._running.called.append(module)
        if not running or module not in running[-1]._modules.values():
            if running and id(module) not in self._parts and _is_a_plain_function(module):
                running.append(running[-1])
                return
            self._outermost.setdefault(id(module), module)
            if id(module) not in self._as_run:
                self._parts.update(map(id, module.modules()))
                self._as_run[id(module)] = list(module.parameters())
                self._placeholders = {key: x for key, x in _own_parameters(module) if x.is_meta} | self._placeholders
        if isinstance(module, torch.jit.ScriptModule):
            self._scripts[id(module)] = module
            for part in module.modules():
                for parameter in part.parameters(recurse=False):
                    self._script_owners.update(dict.fromkeys(storage_keys(parameter), id(part)))
        running.append(module)

    def _leave(self, module: Any, arguments: Any, result: Any) -> None:
        if self._running.called and self._running.called[-1] is module:
            self._running.called.pop()
            self._running.modules.pop()

    def note_if_loaded(self, tensor: Any) -> bool:
        """Whether it has taken a placeholder's place in the running module, as offloaded weights do for a forward."""
        if not (self._placeholders and self._running.modules) or tensor.is_meta:
            return False
        for key, each in _own_parameters(self._running.modules[-1]):
            if each is tensor and key in self._placeholders:
                found = [*map(StorageWeakRef, storages_of(tensor))], memory_of(tensor)
                self._loaded.setdefault(id(self._placeholders[key]), found)
                return True
        return False

    def innermost(self, reads: Iterable[Hashable]) -> int | None:
        """The running module's id. In TorchScript, where no hook fires, that of the module whose weights are read."""
        if not self._running.modules:
            return None
        module = self._running.modules[-1]
        owners = (self._script_owners.get(key) for key in reads if isinstance(key, int))
        return next(filter(None, owners), id(module)) if isinstance(module, torch.jit.ScriptModule) else id(module)

    def unseen_ops(self) -> Iterator[tuple[int, str]]:
        """Module id and name of each oneDNN op from `optimize_for_inference`, which bypasses the dispatcher."""
        for module in self._scripts.values():
            if module._c._has_method("forward"):
                yield from ((id(module), name) for name in _UNDISPATCHED_OP.findall(str(module.inlined_graph)))

    def _roots(self) -> list[Any]:
        inner = {id(part) for module in self._outermost.values() for part in module.modules() if part is not module}
        return [module for key, module in self._outermost.items() if key not in inner]

    def scopes(self) -> dict[int, str]:
        """Module names by id. The first model's match its export, and the others' start with their class name."""
        names: dict[int, str] = {}
        seen: Counter[str] = Counter()
        roots = self._roots()
        main = next((root for root in roots if any(True for _ in root.children())), None)
        for root in roots:
            kind = type(getattr(root, _COMPILED, root)).__name__
            prefix = "" if root is main else f"{kind}_{seen[kind]}" if seen[kind] else kind
            seen[kind] += 1
            for name, part in root.named_modules(prefix=prefix):
                names.setdefault(id(part), ".".join(step for step in name.split(".") if step != _COMPILED))
        return names

    def parameters(self, loose: Iterable[Any]) -> list[Any]:
        """Each parameter as this rank holds it. `loose` are those that ops received, in a module or not."""
        roots, found = self._roots(), list[Any]()
        for root in roots:
            as_run = self._as_run.get(id(root))
            found += root.parameters() if as_run is None or any(map(torch.nn.parameter.is_lazy, as_run)) else as_run
        shards = {id(whole): shard for root in roots for whole, shard in _fsdp_parameters(root)}
        return [shards.get(id(each), each) for each in (*found, *loose) if not torch.nn.parameter.is_lazy(each)]

    def weights(self, parameters: Iterable[Any]) -> dict[Hashable, WeightSize]:
        """The sizes of these parameters and of the modules' buffers, by storage."""
        roots = self._roots()
        buffers = [each for root in roots for each in root.buffers()]
        found: dict[Hashable, dict[Hashable, WeightSize]] = {}
        for tensor, is_learned in (*((each, True) for each in parameters), *((each, False) for each in buffers)):
            if torch.nn.parameter.is_lazy(tensor) or not (is_learned or _is_weight(tensor)):
                continue
            tensor = on_this_rank(tensor)
            key, region = self._loaded[id(tensor)][1] if id(tensor) in self._loaded else memory_of(tensor)
            size = WeightSize(tensor.numel() if is_learned else 0, bytes_of(tensor))
            found.setdefault(key, {}).setdefault(region, size)
        return {key: WeightSize(*map(sum, zip(*regions.values(), strict=True))) for key, regions in found.items()}


def _own_parameters(root: Any) -> Iterator[tuple[tuple[int, str], Any]]:
    for part in root.modules():
        yield from (((id(part), name), each) for name, each in part._parameters.items() if each is not None)


def _is_a_plain_function(module: Any) -> bool:
    """Whether it has no parts or weights. If no model owns it either, its ops belong to the module that calls it."""
    return not (module._modules or module._parameters or module._buffers or hasattr(module, "_packed_params"))


def _fsdp_parameters(root: Any) -> Iterator[tuple[Any, Any]]:
    """Each whole parameter that FSDP2 gathers for a forward, with the shard that this rank keeps."""
    for state in (each._get_fsdp_state() for each in root.modules() if hasattr(each, "_get_fsdp_state")):
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            yield from (
                (x._unsharded_param, x.sharded_param) for x in group.fsdp_params if hasattr(x, "_unsharded_param")
            )


def _is_weight(buffer: Any) -> bool:
    return bool(buffer.dim()) and buffer.dtype not in _NOT_WEIGHTS


def memory_of(tensor: Any) -> tuple[int, tuple[int, int]]:
    """A tensor's storage key and its region there. Tied weights share these, even if saving made two objects."""
    offset = tensor.storage_offset() if tensor.layout == torch.strided else 0
    return next(iter(storage_keys(tensor)), id(tensor)), (offset, tensor.numel())


def storage_keys(tensor: Any) -> list[int]:
    """The ids of a tensor's storages, which all its views share."""
    return [storage._cdata for storage in storages_of(tensor)]
