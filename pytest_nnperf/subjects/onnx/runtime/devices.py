"""Choosing a device, checking that a model really runs on it, and measuring its peak rates."""

from __future__ import annotations

import contextlib
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from ....core.errors import NnperfError, brief, suggest
from ....core.files import standard_error_to
from ....core.results import Roofline
from ....core.settings import Settings
from ...devices import cuda
from ...devices.accelerator import Accelerator
from ..model import dtypes
from ..model.build import build
from ..model.graph import Model
from . import providers
from .providers import CPU, ENGINE_CACHE, PROVIDERS, Provider
from .session import Session, SessionSpec, plugin_devices

_ALIASES = {"dml": "directml", "trt": "tensorrt"}
_PROBE_SHAPE = (1, 4, 4, 4)
_LOG_PREFIXES = re.compile(
    r"\x1b\[[0-9;]*m|[-0-9]{10} [.:0-9]+ \[[^]]*\] |\S+\.cc:[0-9]+ [^[]*\[ONNXRuntimeError\] : [0-9]+ : \w+ : "
)
_SOFTWARE_VENDORS = (0, 0x1414, 0x1AE0, 0x10005)  # None, Microsoft's WARP, SwiftShader, Mesa's lavapipe.

_TOOK_THE_CPU = 'device="auto" took the CPU'
_MIN_PROBE_S = 5e-3
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class OnnxDevice(Accelerator):
    provider: Provider
    index: int = 0
    plugin_library: str | None = None
    caveat: str = field(default="", compare=False)

    @property
    def name(self) -> str:
        return f"{self.provider.name}:{self.index}" if self.index else self.provider.name

    @property
    def is_cpu(self) -> bool:
        return self.provider == CPU

    @property
    def compiles(self) -> bool:
        """Whether it turns the model into an engine, which is slow, and leaves a graph that cannot be saved."""
        return ENGINE_CACHE in self.provider.options.values()

    @property
    def saves_graph(self) -> bool:
        return self.provider.saves_graph and not self.compiles

    def spec(self, model: Path, engines: Path, settings: Settings, **extra: Any) -> SessionSpec:
        """The session's spec. `engines` must be one model's own, as providers key engines by non-unique names."""
        provider = self.provider
        options = {key: str(engines) if value == ENGINE_CACHE else value for key, value in provider.options.items()}
        if options:
            engines.mkdir(exist_ok=True)
        if provider.index_option and self.plugin_library is None:
            options[provider.index_option] = str(self.index)
        if provider.threads_option:
            options[provider.threads_option] = str(settings.thread_count)
        fields: dict[str, Any] = {
            "providers": list(dict.fromkeys((provider.full_name, *provider.helpers, CPU.full_name))),
            "provider_options": options | dict(settings.provider_options),
            "plugin_library": self.plugin_library,
            "device_index": self.index,
            "device_memory": provider.device_memory,
            "waits_by_reading": provider.waits_by_reading,
            "threads": settings.thread_count,
            "session_options": dict(settings.session_options),
            "optimization": settings.optimization,
            "memory_pattern": provider.memory_pattern,
            "libraries": list(settings.custom_op_libraries),
            "preloads_cuda": self.is_nvidia,
        }
        return SessionSpec(str(model), **fields | extra)

    @property
    def is_nvidia(self) -> bool:
        return any(word in self.provider.full_name.lower() for word in ("cuda", "tensorrt"))

    def hardware(self) -> str | None:
        """The accelerator's name, or its "vendor:device" ids. None if no real one is behind the provider."""
        if self.is_nvidia and (name := cuda.gpu_name(self.index)):  # onnxruntime does not list these.
            return name
        if not hasattr(providers.import_onnxruntime(), "get_ep_devices"):
            return None
        found = [each.device for each in plugin_devices(self.provider.full_name, self.plugin_library or "")]
        real = [each for each in found if each.type.name != "CPU" and each.vendor_id not in _SOFTWARE_VENDORS]
        return f"{real[self.index].vendor_id:04x}:{real[self.index].device_id:04x}" if self.index < len(real) else None


def _known_providers() -> list[Provider]:
    """The providers in `PROVIDERS`, then any other that this onnxruntime or a plugin offers."""
    ort = providers.import_onnxruntime()
    registered = [each.ep_name for each in ort.get_ep_devices()] if hasattr(ort, "get_ep_devices") else []
    names = dict.fromkeys((*ort.get_available_providers(), *providers.plugin_libraries(), *registered))
    others = [name for name in names if name not in ("AzureExecutionProvider", *(each.full_name for each in PROVIDERS))]
    short = {name: name.removesuffix("ExecutionProvider").lower() for name in others}
    return [*PROVIDERS, *(Provider(short[name], name, "its package", waits_by_reading=True) for name in others)]


def _device(provider: Provider, index: int = 0) -> OnnxDevice:
    library = providers.plugin_libraries().get(provider.full_name)
    compiled_in = provider in PROVIDERS or provider.full_name in providers.import_onnxruntime().get_all_providers()
    return OnnxDevice(provider, index, library or (None if compiled_in else ""))


@cache
def problem(device: OnnxDevice) -> str | None:
    """Why the device cannot be used, or None if a small model ran on it."""
    ort, provider = providers.import_onnxruntime(), device.provider
    if device.index and device.plugin_library is None and not provider.index_option:
        return f"{provider.name} takes no device index. Write {provider.name!r}."
    if device.is_cpu:
        return None
    if device.plugin_library is None and provider.full_name not in ort.get_available_providers():
        return providers.overwritten_build() or f"This onnxruntime has no {provider.full_name}. {provider.remedy}"
    with tempfile.TemporaryDirectory(prefix="nnperf-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, log = Path(folder) / "probe.onnx", Path(folder) / "log"
        path.write_bytes(_probe())
        try:
            inputs = {"x": (np.ones(_PROBE_SHAPE, "f4"), dtypes.FLOAT)}
            spec = device.spec(path, path.parent / "engines", Settings())
            # Only on standard error does the runtime say why a provider's library failed.
            with standard_error_to(log), contextlib.closing(Session(spec, inputs)) as session:
                session.run(1)
        except Exception as error:
            logged = _LOG_PREFIXES.sub("", log.read_text(errors="replace").replace("\0", "")) if log.exists() else ""
            details = brief(logged, lines=2, width=500) if logged.strip() else ""
            cause = f"{brief(error, width=240).rstrip('.')}. {details}".strip().rstrip(".")
            return f"It did not start: {cause}. Check the driver and its libraries. {provider.remedy}"
    return None


def _small_model(nodes: Sequence[NodeProto], shape: Sequence[int], weight: dtypes.Array) -> ModelProto:
    """A model whose nodes compute y from x, which has the same shape, and from the weight w."""
    ends = [helper.make_tensor_value_info(name, dtypes.FLOAT, shape) for name in "xy"]
    graph = helper.make_graph(nodes, "probe", ends[:1], ends[1:], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _probe() -> bytes:
    """A test model with a MatMul and a Conv, each of which needs a different library."""
    nodes = [helper.make_node("MatMul", ["x", "x"], ["t"]), helper.make_node("Conv", ["t", "w"], ["y"], pads=[1] * 4)]
    return _small_model(nodes, _PROBE_SHAPE, np.ones((4, 4, 3, 3), "f4")).SerializeToString()


def _skipped_by_auto(device: OnnxDevice) -> str | None:
    if not device.provider.automatic:
        return "used only by name"
    if device.provider.name == "webgpu":
        try:
            return None if device.hardware() else "software adapter, used only by name"
        except Exception as error:
            return brief(error)
    return None


def _cpu_fallback_note() -> str:
    """A note on why "auto" chose the CPU. It is empty unless this onnxruntime was built for a GPU."""
    available = providers.import_onnxruntime().get_available_providers()
    for provider in (each for each in PROVIDERS if each.full_name in available):
        if provider.name == "migraphx":
            return f'{_TOOK_THE_CPU}. MIGraphX is installed, but compiles each model: set device="migraphx" to use it.'
        if provider.automatic and not _skipped_by_auto(device := _device(provider)):
            return f'{_TOOK_THE_CPU}, as {provider.name} cannot be used (device="cpu" accepts that). {problem(device)}'
    return ""


@cache
def choose(name: str) -> OnnxDevice:
    """The device for a `device` setting. If a named device cannot be used, it raises and never falls back."""
    wanted, _, index = name.strip().partition(":")
    if wanted.lower() == "auto" and not index:
        if clash := providers.overwritten_build():
            raise NnperfError(f"{clash}\nOr set device='cpu' to time on the CPU.")
        automatic = (_device(provider) for provider in PROVIDERS if provider.automatic)
        found = next((each for each in automatic if not _skipped_by_auto(each) and not problem(each)), None)
        return found or OnnxDevice(CPU, caveat=_cpu_fallback_note())
    known = {key.lower(): provider for provider in _known_providers() for key in (provider.name, provider.full_name)}
    provider = known.get(_ALIASES.get(wanted.lower(), wanted.lower()))
    if provider is None or (index and not index.isdecimal()):
        hint = suggest("cuda" if wanted.lower() == "gpu" else wanted, ["auto", *known])
        raise NnperfError(f"Unknown device {name!r}. {hint} `nnperf devices` lists those that work here.")
    device = _device(provider, int(index or 0))
    if reason := problem(device):
        raise NnperfError(f"The device {name!r} cannot be used. {reason}")
    return device


def survey() -> list[tuple[OnnxDevice, bool, str]]:
    """Each device, whether it works, and a remark."""
    rows = []
    for device in map(_device, _known_providers()):
        reason = problem(device)
        rows.append((device, reason is None, reason or ("" if device.is_cpu else _skipped_by_auto(device) or "")))
    return rows


def short_name(full_name: str) -> str:
    known = (provider.name for provider in PROVIDERS if provider.full_name == full_name)
    return next(known, full_name.removesuffix("ExecutionProvider").lower())


def roofline(best_s: Callable[[Model], float], *, on_cpu: bool) -> Roofline:
    """Measures peak FLOP/s and bandwidth with `best_s`. A slow accelerator stops at a small size, to save minutes."""

    def op_s(op_type: str, shape: list[int], weight: dtypes.Array) -> float:
        return best_s(build(_small_model([helper.make_node(op_type, ["x", "w"], ["y"])], shape, weight), "roofline"))

    for side in (512,) if on_cpu else (128, 512, 2048):
        product_s = op_s("MatMul", [side, side], np.full((side, side), 0.5, "f4"))
        if product_s > _MIN_PROBE_S:
            break
    for elements in (1 << 24,) if on_cpu else (1 << 20, 1 << 24):
        pass_s = op_s("Add", [elements], np.array(0.5, "f4"))
        if pass_s > _MIN_PROBE_S:
            break
    return Roofline(flops_per_s=2 * side**3 / product_s, bytes_per_s=2 * _FLOAT_BYTES * elements / pass_s)
