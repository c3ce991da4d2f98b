"""Which arrays of a JAX call are weights. JAX has no type for them, so this follows Flax's and Optax's conventions."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ...call.recording import Recording, WeightSize
from ...call.sources import Owner, owner_of
from .. import keras_state

_LEARNED = re.compile(r"(?<![a-z])(params?|weights?|variables|model)(?![a-z])")
_BUFFERS = re.compile(r"batch_stats")
_STATE = re.compile(r"opt_state|optimizer|optimiser")
_MAX_DEPTH, _MAX_ITEMS = 4, 64
"""How far the objects that a function holds are searched for state, and the longest dict that is."""
_MAX_TREE_DEPTH, _MAX_TREE_NODES = 64, 1_000_000


def is_pytree(value: Any) -> bool:
    """Whether JAX can flatten it. JAX follows every shared list, and a cycle leaves Python's recursion count broken."""
    level, nodes_left = [value], _MAX_TREE_NODES
    with contextlib.suppress(Exception):  # It may be any object of the user's, such as an unbound proxy.
        for _ in range(_MAX_TREE_DEPTH):
            containers = (node for node in level if not isinstance(node, jax.Array))
            flattened = filter(None, map(jax.tree_util.default_registry.flatten_one_level, containers))
            level = list(itertools.islice((child for children, _ in flattened for child in children), nodes_left))
            nodes_left -= len(level)
            if not (level and nodes_left):
                return nodes_left > 0
    return False


def _kinds_of_nnx_variables(value: Any) -> dict[int, str]:
    """Flax's NNX marks its arrays by the type of the variable that holds them."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return {}
    words = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.OptState: "opt_state"}
    variables = jax.tree.leaves(value, is_leaf=lambda each: isinstance(each, nnx.Variable))
    return {
        id(leaf): next((word for kind, word in words.items() if isinstance(each, kind)), "other")
        for each in variables
        if isinstance(each, nnx.Variable)
        for leaf in jax.tree.leaves(each)
    }


def _named_parts(value: Any) -> Mapping[str, Any]:
    """What an object holds by name. For a function of the project, that is its closure and its globals."""
    if inspect.ismethod(value):
        return {"self": value.__self__, "function": value.__func__}
    if inspect.isfunction(value) and owner_of(value.__code__.co_filename) is Owner.PROJECT:
        found = inspect.getclosurevars(value)
        return {**found.globals, **found.nonlocals}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if type(value) is dict:
        return value if len(value) <= _MAX_ITEMS else {}
    return {} if inspect.ismodule(value) or inspect.isclass(value) else getattr(value, "__dict__", {})


def _held_state(holders: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """The optimiser state and the buffers that these objects hold, each array with the name that marks it."""
    level, seen = {id(each): each for each in holders}, set[int]()
    for _ in range(_MAX_DEPTH):
        seen |= level.keys()
        holders, level = level.values(), {}
        for holder in holders:
            with contextlib.suppress(Exception):  # It may be any object of the user's, such as an unbound proxy.
                for name, part in list(_named_parts(holder).items()):
                    level |= {} if id(part) in seen else {id(part): part}
                    if isinstance(name, str) and (_STATE.search(name) or _BUFFERS.search(name)) and is_pytree(part):
                        yield from ((leaf, name) for leaf in jax.tree.leaves(part))


def _owner(array: Any) -> Any:
    """The array that owns its memory. JAX passes a numpy array on as a new view each time."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _key(array: Any) -> Hashable:
    return ("numpy", array.ctypes.data, array.size) if isinstance(array, np.ndarray) else ("jax", id(array))


class Weights:
    """An argument's arrays go by its name and their path in it. Any other array of floats is a weight, unless it is
    held under the name of an optimiser's state, or the call made it and let it go.
    """

    def __init__(self, function: Any, arguments: Mapping[str, Any], live_before: Container[int]) -> None:
        self._live_before = live_before
        self._paths: dict[Hashable, tuple[str, WeightSize]] = {}
        self._given: dict[int, Any] = {}
        self._maybe_temporary: dict[Hashable, weakref.ref[Any]] = {}
        for name, value in {"model": getattr(function, "__self__", function), **arguments}.items():
            with contextlib.suppress(Exception):  # As in `_held_state`.
                self._note_argument(name, value)
        held = _held_state((function, *arguments.values()))
        self._held = {_key(array): name for array, name in held if isinstance(array, jax.Array | np.ndarray)}
        self._held |= {_key(each): "opt_state" for each in keras_state.find().values()}

    def _note_argument(self, name: str, value: Any) -> None:
        if not is_pytree(value):
            return
        kinds = _kinds_of_nnx_variables(value)
        for path, leaf in jax.tree_util.tree_leaves_with_path(value):
            if isinstance(leaf, jax.Array | np.ndarray):
                self._given[id(_owner(leaf))] = leaf
                self._classify(leaf, kinds.get(id(leaf)) or f"{name}{jax.tree_util.keystr(path)}".lower())

    def _classify(self, array: Any, path: str) -> None:
        self._paths.setdefault(_key(array), (path, WeightSize(array.size, array.nbytes)))

    def note(self, array: Any, name: str) -> Hashable:
        """The key of an array that no primitive of the call made. `name` is its path as a jitted function's input."""
        if not isinstance(array, jax.Array | np.ndarray):
            return None
        if (key := _key(array)) not in self._paths and id(owner := _owner(array)) not in self._given:
            path = self._held.get(key) or name.lower()
            is_float = array.ndim and jax.numpy.issubdtype(array.dtype, jax.numpy.inexact)
            if is_float or _STATE.search(path):
                self._classify(array, f"params {path}")
                if isinstance(array, np.ndarray) or id(array) not in self._live_before:
                    self._maybe_temporary[key] = weakref.ref(owner)
        return key

    def add_to(self, recording: Recording) -> None:
        """Call it once the call's result has been let go."""
        for key, (path, size) in self._paths.items():
            if key in self._maybe_temporary and self._maybe_temporary[key]() is None:
                continue
            if _STATE.search(path):
                recording.state_bytes += size.bytes
            elif _BUFFERS.search(path) or _LEARNED.search(path):
                recording.weights[key] = size._replace(params=0) if _BUFFERS.search(path) else size
