"""What we need to know about each execution provider, and which are installed."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

from ....core.errors import NnperfError, brief
from .session import CPU_PROVIDER

ENGINE_CACHE = "{engine_cache}"


@dataclass(frozen=True)
class Provider:
    name: str
    """What users write for `device`."""
    full_name: str
    package: str
    automatic: bool = False
    """Whether "auto" may choose it. Providers that compile the model are slow to start and hide its ops."""
    index_option: str | None = None
    device_memory: str | None = None
    waits_by_reading: bool = False
    queues: bool = True
    """Whether a kernel's host time is only the time taken to queue it."""
    memory_pattern: bool = True
    helpers: tuple[str, ...] = ()
    """Providers that take the nodes which this one cannot, before the CPU does."""
    options: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def remedy(self) -> str:
        if self.package in _BUILDS:
            return f"Run: {reinstall(self.package)}"
        return f"Run: pip install {self.package}" if "-ep-" in self.package else f"It comes with {self.package}."


CPU = Provider("cpu", CPU_PROVIDER, "onnxruntime", queues=False)
PROVIDERS = (
    Provider("cuda", "CUDAExecutionProvider", "onnxruntime-gpu", True, "device_id", "cuda"),
    Provider("rocm", "ROCMExecutionProvider", "onnxruntime-rocm", True, "device_id", "cuda"),
    Provider(
        "directml", "DmlExecutionProvider", "onnxruntime-directml", True, "device_id", "dml",
        waits_by_reading=True, memory_pattern=False,
    ),
    Provider("webgpu", "WebGpuExecutionProvider", "onnxruntime-ep-webgpu", True, waits_by_reading=True),
    Provider(
        "tensorrt", "TensorrtExecutionProvider", "onnxruntime-gpu", False, "device_id", "cuda",
        helpers=("CUDAExecutionProvider",),
        options={"trt_engine_cache_enable": "True", "trt_engine_cache_path": ENGINE_CACHE},
    ),
    Provider(
        "migraphx", "MIGraphXExecutionProvider", "onnxruntime-migraphx", False, "device_id",
        waits_by_reading=True, options={"migraphx_model_cache_dir": ENGINE_CACHE},
    ),
    Provider(
        "coreml", "CoreMLExecutionProvider", "onnxruntime for macOS", queues=False,
        options={"ModelCacheDirectory": ENGINE_CACHE},
    ),
    Provider(
        "openvino", "OpenVINOExecutionProvider", "onnxruntime-openvino", queues=False,
        options={"cache_dir": ENGINE_CACHE},
    ),
    CPU,
)  # fmt: skip
_BUILDS = {
    "onnxruntime-gpu": "CUDAExecutionProvider",
    "onnxruntime-rocm": "ROCMExecutionProvider",
    "onnxruntime-migraphx": "MIGraphXExecutionProvider",
    "onnxruntime-directml": "DmlExecutionProvider",
    "onnxruntime-openvino": "OpenVINOExecutionProvider",
    "onnxruntime-webgpu": "WebGpuExecutionProvider",
}
"""The packages that take the place of onnxruntime, and the provider that each is sure to have."""


def reinstall(package: str) -> str:
    """Every build of onnxruntime installs the same files, so one must go before another comes."""
    return f"pip uninstall -y {' '.join(dict.fromkeys(('onnxruntime', package)))} && pip install {package}"


def import_onnxruntime() -> Any:
    try:
        module = importlib.import_module("onnxruntime")
        module.get_available_providers()
    except (ImportError, AttributeError) as error:
        package = next(iter(_installed_builds()), "onnxruntime")
        raise NnperfError(f"onnxruntime is missing or broken ({brief(error)}). Run: {reinstall(package)}") from None
    return module


def _installed_builds() -> list[str]:
    found = []
    for package in _BUILDS:
        try:
            metadata.distribution(package)
        except metadata.PackageNotFoundError:
            continue
        found.append(package)
    return found


def overwritten_build() -> str | None:
    """What is wrong, if a GPU build is installed but its provider is gone."""
    available = import_onnxruntime().get_available_providers()
    for package in _installed_builds():
        if _BUILDS[package] not in available:
            return f"{package} is installed, but the CPU wheel has overwritten it. Run: {reinstall(package)}"
    return None


@cache
def plugin_libraries() -> dict[str, str]:
    """The library of each provider that comes in an `onnxruntime_ep_*` package."""
    found: dict[str, str] = {}
    for info in pkgutil.iter_modules():
        if info.name.startswith("onnxruntime_ep_"):
            try:
                module = importlib.import_module(info.name)
                found.update(dict.fromkeys(module.get_ep_names(), module.get_library_path()))
            except (ImportError, AttributeError, RuntimeError):
                continue
    return found
