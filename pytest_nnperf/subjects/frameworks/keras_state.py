"""Keras on JAX or torch keeps all its variables alike. This finds those that are no weights of a model."""

from __future__ import annotations

import gc
import sys
from typing import Any


def find() -> dict[int, Any]:
    """The tensors of every optimiser, metric and seed generator, by id. Nothing tells which a call will use."""
    keras = sys.modules.get("keras")
    if not hasattr(keras, "Variable") or keras is None or keras.backend.backend() == "tensorflow":
        return {}
    kinds = keras.optimizers.Optimizer, keras.metrics.Metric, keras.random.SeedGenerator
    owners = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    held = (getattr(each, "variables", None) or [getattr(each, "state", None)] for each in owners)
    return {id(each.value): each.value for variables in held for each in variables if isinstance(each, keras.Variable)}
