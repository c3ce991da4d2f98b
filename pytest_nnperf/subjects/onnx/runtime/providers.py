"""What we need to know about each execution provider, and which are installed."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ....core.errors import NnperfError, brief
from .session import CPU_PROVIDER
from .session import plugin_libraries as plugin_libraries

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
    threads_option: str | None = None
    """The option that sets its number of threads, if it has a thread pool of its own."""
    saves_graph: bool = True
    """Whether saving the optimised graph leaves it as it would run."""
    helpers: tuple[str, ...] = ()
    """The providers that run the nodes which this one cannot, before the CPU does."""
    options: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def remedy(self) -> str:
        if self.package in _BUILDS:
            return install(self.package)
        return f"Run: pip install {self.package}" if "-ep-" in self.package else f"It comes with {self.package}."


CPU = Provider("cpu", CPU_PROVIDER, "onnxruntime", queues=False)
PROVIDERS = (
    Provider("cuda", "CUDAExecutionProvider", "onnxruntime-gpu", True, "device_id", "cuda"),
    Provider("rocm", "ROCMExecutionProvider", "onnxruntime-rocm", True, "device_id", "cuda"),
    Provider(
        "directml", "DmlExecutionProvider", "onnxruntime-directml", True, "device_id", "dml",
        waits_by_reading=True, memory_pattern=False, saves_graph=False,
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
        "openvino", "OpenVINOExecutionProvider", "onnxruntime-openvino", queues=False, threads_option="num_of_threads",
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
_FROM_AMD, _AMD_INSTRUCTIONS = ("onnxruntime-rocm", "onnxruntime-migraphx"), "https://rocm.docs.amd.com"
"""The builds that AMD publishes itself, and where. A package of such a name on PyPI may be anyone's."""


def install(package: str) -> str:
    """Instructions to install a build of onnxruntime. All builds write the same files, so it must be written last.

    The plain package is not uninstalled, or pip would find it missing and put it back at the next install.
    """
    if package in _FROM_AMD:
        return f"Install AMD's build as {_AMD_INSTRUCTIONS} says, with --force-reinstall --no-deps."
    overwrite = f"pip install --force-reinstall --no-deps {package}"
    requirement = f'"{package}[cuda,cudnn]"' if package == "onnxruntime-gpu" else package
    return f"Run: {overwrite}" if package == CPU.package else f"Run: pip install {requirement} && {overwrite}"


def import_onnxruntime() -> Any:
    try:
        module = importlib.import_module("onnxruntime")
        module.get_available_providers()
    except (ImportError, AttributeError) as error:
        package = next(iter(_installed_builds()), "onnxruntime")
        raise NnperfError(f"onnxruntime is missing or broken ({brief(error)}). {install(package)}") from None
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
            return f"{package} is installed, but the CPU wheel has overwritten it. {install(package)}"
    return None
