"""Which arrays of a JAX call are weights. JAX has no type for them, so this follows Flax's and Optax's conventions."""

from __future__ import annotations

import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ..call.recording import WeightSize

_LEARNED = re.compile(r"(?<![a-z])(params?|weights?|variables|model)(?![a-z])")
_BUFFERS = re.compile(r"batch_stats")
_STATE = re.compile(r"opt_state|optimizer|optimiser")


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


class Weights:
    """An argument's arrays go by its name and their path in it. Any other array of floats was there before the call."""

    def __init__(self, function: Any, arguments: Mapping[str, Any]) -> None:
        self.sizes: dict[Hashable, WeightSize] = {}
        self.state_bytes = 0
        self._known: dict[int, Any] = {}
        owner = getattr(function, "__self__", function)
        for name, value in {"model": owner, **arguments}.items():
            kinds = _kinds_of_nnx_variables(value)
            for path, leaf in jax.tree_util.tree_leaves_with_path(value):
                if isinstance(leaf, jax.Array | np.ndarray) and id(leaf) not in self._known:
                    self._classify(leaf, kinds.get(id(leaf)) or f"{name}{jax.tree_util.keystr(path)}".lower())

    def _classify(self, array: Any, path: str) -> None:
        self._known[id(array)] = array
        if _STATE.search(path):
            self.state_bytes += array.nbytes
        elif _BUFFERS.search(path) or _LEARNED.search(path):
            self.sizes["jax", id(array)] = WeightSize(0 if _BUFFERS.search(path) else array.size, array.nbytes)

    def note(self, array: Any) -> Hashable:
        """The key of an array that the call did not make, if it is a weight."""
        is_float = isinstance(array, jax.Array) and array.ndim and jax.numpy.issubdtype(array.dtype, jax.numpy.inexact)
        if is_float and id(array) not in self._known:
            self._classify(array, "params")
        return key if (key := ("jax", id(array))) in self.sizes else None
