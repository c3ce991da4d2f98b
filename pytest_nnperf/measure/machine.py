"""This machine: the key for times that hold only here, and its measured limits."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from ..core.results import Measurement, Roofline
from ..core.settings import Settings
from ..subjects.onnx.model import dtypes
from ..subjects.onnx.model.build import build
from ..subjects.onnx.model.inputs import resolve
from ..subjects.onnx.runtime.devices import Device, choose
from ..subjects.onnx.runtime.stage import Stage
from .timing import measure

_LONG_ENOUGH_S = 5e-3


@cache
def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        # Virtual machines often give one name to several generations, so the model numbers are part of it.
        numbers = "/".join(info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info)
        return " ".join(f"{info.get('model name', '')} {numbers}".split())
    return platform.processor()


def machine_key(device: Device, settings: Settings) -> str:
    """Hardware and runtime settings. It holds no host name, and not the runtime's version."""
    hardware = f"{platform.system()} {platform.machine()}, {_processor()}, {os.cpu_count()} cores"
    accelerator = None if device.is_cpu or settings.machine else device.hardware()
    parts = [settings.machine or hardware, f"{device.name} {accelerator or ''}".strip()]
    parts += [f"threads={settings.threads}", f"optimization={settings.optimization}"]
    if settings.provider_options:  # They may hold paths.
        parts.append(
            "options=" + hashlib.sha256(repr(sorted(settings.provider_options.items())).encode()).hexdigest()[:8]
        )
    return ", ".join(parts)


@cache
def _roofline(device: Device, threads: int) -> Roofline:
    """The best rates that the runtime reaches here: a float32 matrix product, and a pass over 64 MiB.

    A slow device gets smaller sizes, or the measurement would take minutes.
    """
    settings = replace(Settings(), threads=threads, max_time=2.0)

    def best_s(op_type: str, shape: list[int], weight: dtypes.Array) -> float:
        ends = [helper.make_tensor_value_info(name, dtypes.FLOAT, shape) for name in "xy"]
        stored = [numpy_helper.from_array(weight, "w")]
        graph = helper.make_graph([helper.make_node(op_type, ["x", "w"], ["y"])], "roof", ends[:1], ends[1:], stored)
        model = build(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "roofline")
        with device.exclusive(), Stage(model, resolve(model), device, settings) as stage:
            return min(measure(stage).wall_s)

    for side in (512,) if device.is_cpu else (128, 512, 2048):
        product_s = best_s("MatMul", [side, side], np.full((side, side), 0.5, "f4"))
        if product_s > _LONG_ENOUGH_S:
            break
    for elements in (1 << 24,) if device.is_cpu else (1 << 20, 1 << 24):
        pass_s = best_s("Add", [elements], np.array(0.5, "f4"))
        if pass_s > _LONG_ENOUGH_S:
            break
    return Roofline(flops_per_s=2 * side**3 / product_s, bytes_per_s=2 * 4 * elements / pass_s)


def with_roofline(result: Measurement) -> Measurement:
    """The result with the limits of the device that timed it, if one did. They are measured once per process."""
    if not result.timing or not result.profile:
        return result
    limits = _roofline(choose(result.timing.device), result.timing.threads)
    return replace(result, profile=replace(result.profile, roofline=limits))
