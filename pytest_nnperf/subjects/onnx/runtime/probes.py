"""Measuring a device's peak FLOP/s and bandwidth with a float32 matrix product and an Add over a large array."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import helper, numpy_helper

from ....core.results import Roofline
from ..model import dtypes
from ..model.build import build
from ..model.graph import Model

_MIN_PROBE_S = 5e-3
_FLOAT_BYTES = 4


def _probe(op_type: str, shape: list[int], weight: dtypes.Array) -> Model:
    ends = [helper.make_tensor_value_info(name, dtypes.FLOAT, shape) for name in "xy"]
    stored = [numpy_helper.from_array(weight, "w")]
    graph = helper.make_graph([helper.make_node(op_type, ["x", "w"], ["y"])], "roof", ends[:1], ends[1:], stored)
    return build(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "roofline")


def roofline(best_s: Callable[[Model], float], *, on_cpu: bool) -> Roofline:
    """Measures both peaks, timing models with `best_s`. A slow accelerator stops at a small size, to save minutes."""
    for side in (512,) if on_cpu else (128, 512, 2048):
        product_s = best_s(_probe("MatMul", [side, side], np.full((side, side), 0.5, "f4")))
        if product_s > _MIN_PROBE_S:
            break
    for elements in (1 << 24,) if on_cpu else (1 << 20, 1 << 24):
        pass_s = best_s(_probe("Add", [elements], np.array(0.5, "f4")))
        if pass_s > _MIN_PROBE_S:
            break
    return Roofline(flops_per_s=2 * side**3 / product_s, bytes_per_s=2 * _FLOAT_BYTES * elements / pass_s)
