"""Making an untrained model convert to the same graph as a trained one.

Converters merge equal tensors, and drop a bias of zeros or a scale of ones. An untrained model has many of those, so
its counts would grow with training alone.
"""

from __future__ import annotations

import numpy as np

from . import dtypes

_SAMPLED_VALUES = 256  # Enough to distinguish trained weights without reading all of a large one.
_MAX_STEPS = 16  # The largest change, in epsilons: it makes weights differ but keeps their effect.
_MIN_STEP = 1e-6  # Added to each step, since a relative change would leave a zero as it is.


class WeightPerturber:
    """Perturbs the weights that a converter would merge or drop. Pass it each of a model's weights only once."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._random = np.random.default_rng(0)

    def perturbed(self, weight: dtypes.Array, epsilon: float) -> dtypes.Array | None:
        """The weight plus a few rounding errors, if it is constant or equals an earlier one. Otherwise None."""
        flat = weight.ravel()
        sample = flat[:: flat.size // _SAMPLED_VALUES + 1]
        key = weight.shape, sample.tobytes()
        if key not in self._seen and (sample != sample[:1]).any():
            self._seen.add(key)
            return None
        steps = self._random.uniform(1, _MAX_STEPS, weight.shape)
        return np.asarray(weight + (np.abs(weight) * epsilon + _MIN_STEP) * steps, weight.dtype)
