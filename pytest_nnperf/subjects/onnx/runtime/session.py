"""One onnxruntime session, and the loop that times it.

This is the `Program` of an ONNX subject: a worker loads this file, perhaps in an interpreter that has another
onnxruntime and none of this package. So it imports only the standard library, numpy and onnxruntime.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import math
import os
import pkgutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"
FELL_BACK = "fell back to the CPU"
OPTIMIZED_FILE = "optimized.onnx"
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_NO_IDLE_SPINNING = {"session.intra_op.allow_spinning": "0", "session.force_spinning_stop": "1"}
"""Entries that keep idle threads off the CPU during the next session. The second applies if users allow spinning."""
_STRING, _FIRST_NON_NUMPY_TYPE = 8, 16  # From bfloat16 on, numpy has no such type.
_NON_NUMPY_NAMES = ("bfloat16", "float8", "float4", "int4", "int2")


@dataclass(frozen=True)
class SessionSpec:
    """How to set up a session."""

    model: str
    weights_folder: str | None = None
    """Where the paths of external data start, if that is not the model's own folder."""
    providers: list[str] = field(default_factory=lambda: [CPU_PROVIDER])
    provider_options: dict[str, str] = field(default_factory=dict)
    plugin_library: str | None = None
    """The library of a plugin provider. It is empty if the user has registered it, and None for a built-in one."""
    is_another_python: bool = False
    """Whether another interpreter runs it. That one finds the provider itself, as a plugin or built in."""
    device_index: int = 0
    device_memory: str | None = None
    """The kind of device memory in which to leave outputs, if the provider can hold them."""
    waits_by_reading: bool = False
    """Whether only reading an output back makes the host wait for the device."""
    threads: int = 1
    optimization: str = "all"
    session_options: dict[str, Any] = field(default_factory=dict)
    """Attributes of `SessionOptions`, and config entries, which have a dot in their names."""
    memory_pattern: bool = True
    libraries: list[str] = field(default_factory=list)
    preloads_cuda: bool = False
    seed: int = 0
    """The seed for random ops that have none of their own."""
    profile_folder: str | None = None
    saves_optimized: bool = False
    """Whether the graph that runs is saved in the profile's folder."""
    lets_threads_spin: bool = False
    """Whether idle threads spin as they do in production. They would slow a session that runs in turn with this one."""
    in_place: dict[str, str] = field(default_factory=dict)
    """Outputs that are written into the buffer of an input, as onnxruntime-genai does with a cache."""


@functools.lru_cache(None)
def plugin_libraries() -> dict[str, str]:
    """The library of each provider that comes in an `onnxruntime_ep_*` package."""
    found: dict[str, str] = {}
    for info in pkgutil.iter_modules():
        if info.name.startswith("onnxruntime_ep_"):
            with contextlib.suppress(ImportError, AttributeError, RuntimeError):
                module = importlib.import_module(info.name)
                found.update(dict.fromkeys(module.get_ep_names(), module.get_library_path()))
    return found


def plugin_devices(provider: str, library: str) -> list[Any]:
    import onnxruntime as ort

    def find() -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == provider]

    if library and not find():
        try:
            ort.register_execution_provider_library(provider, library)
        except Exception as error:
            if "already registered" not in str(error):
                raise
    return find()


def _options(ort: Any, spec: SessionSpec) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = spec.threads
    enums = {"execution_mode": ort.ExecutionMode, "execution_order": ort.ExecutionOrder}
    for name, value in {**({} if spec.lets_threads_spin else _NO_IDLE_SPINNING), **spec.session_options}.items():
        if "." in name:
            options.add_session_config_entry(name, value)
        else:
            setattr(options, name, getattr(enums[name], value) if name in enums else value)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{_LEVELS[spec.optimization]}")
    options.enable_mem_pattern &= spec.memory_pattern
    for library in spec.libraries:
        options.register_custom_ops_library(library)
    if spec.weights_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", spec.weights_folder)
    if spec.profile_folder:
        options.enable_profiling, options.profile_file_prefix = True, os.path.join(spec.profile_folder, "trace")
    if spec.profile_folder and spec.saves_optimized:
        options.optimized_model_filepath = os.path.join(spec.profile_folder, OPTIMIZED_FILE)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "discarded")
        if os.name == "posix":  # Only the graph is read back, so its weights need not reach the disk.
            os.symlink(os.devnull, os.path.join(spec.profile_folder, "discarded"))
    return options


def as_array(value: Any) -> Any:
    """An output as one array, with a sequence's or a map's values joined. None if numpy cannot hold it."""
    import numpy as np

    if isinstance(value, (list, dict)):
        parts = [as_array(item) for item in (value.values() if isinstance(value, dict) else value)]
        if any(part is None for part in parts):
            return None
        if len({part.shape for part in parts}) == 1:
            return np.stack(parts)
        return np.concatenate([part.ravel() for part in parts] or [[]])
    if hasattr(value, "data_type"):  # An OrtValue.
        if "bfloat16" in value.data_type():  # The top half of a float32.
            size = 2 * math.prod(value.shape())
            halves = np.frombuffer(ctypes.string_at(value.data_ptr(), size), np.uint16).reshape(value.shape())
            return (halves.astype(np.uint32) << 16).view(np.float32)
        is_plain = value.is_tensor() and not any(name in value.data_type() for name in _NON_NUMPY_NAMES)
        return as_array(value.numpy()) if is_plain else None
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object else array


def is_finite(array: Any) -> bool:
    """Whether no value is NaN or infinite. It makes no copy, which would add to the memory being measured."""
    if array is None or array.dtype.kind != "f" or not array.size:
        return True
    return math.isfinite(array.min()) and math.isfinite(array.max())


class Session:
    """An onnxruntime session with fixed inputs. `inputs` gives each input's array and ONNX element type."""

    def __init__(self, spec: SessionSpec, inputs: Mapping[str, tuple[Any, int]]) -> None:
        import onnxruntime as ort

        if spec.preloads_cuda and hasattr(ort, "preload_dlls"):
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()
        ort.set_seed(spec.seed)
        options, chosen = _options(ort, spec), {}
        library = plugin_libraries().get(spec.providers[0]) if spec.is_another_python else spec.plugin_library
        if library is None:
            on_the_device = {"device_id": str(spec.device_index)}
            others = [{} if name == CPU_PROVIDER else on_the_device for name in spec.providers[1:]]
            chosen = {"providers": spec.providers, "provider_options": [spec.provider_options, *others]}
        else:
            devices = plugin_devices(spec.providers[0], library)
            if spec.device_index >= len(devices):
                raise RuntimeError(f"the plugin found {len(devices)} devices")
            options.add_provider_for_devices([devices[spec.device_index]], spec.provider_options)
        model: str | bytes = spec.model
        if spec.weights_folder:  # The runtime takes that folder only for a model that it is given as bytes.
            with open(spec.model, "rb") as file:
                model = file.read()
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        with contextlib.redirect_stdout(io.StringIO()):
            self._session = ort.InferenceSession(model, options, enable_fallback=0, **chosen)
        self.opening = (time.perf_counter() - wall_start, time.thread_time() - cpu_start)
        self.runtime = str(ort.__version__)
        self._session.disable_fallback()
        if spec.providers[0] not in self._session.get_providers():
            raise RuntimeError(f"{spec.providers[0]} did not start, and onnxruntime {FELL_BACK}")
        self._ort, self._spec, self._inputs = ort, spec, inputs
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = 4
        self._with_copies = self._host_call(inputs)
        self._requests: list[Callable[[], Any]] = []
        self._clients: dict[int, Any] = {}
        self._call = self._with_copies
        # Only tensors of numbers can be bound. A run that returns anything else waits for the device by itself.
        kinds = [output.type for output in self._session.get_outputs()]
        can_bind = all(kind.startswith("tensor(") and "string" not in kind for kind in kinds)
        can_bind &= all(kind != _STRING for _, kind in inputs.values())
        self._bound = spec.providers[0] == CPU_PROVIDER or not can_bind
        self._memory_index = 0 if spec.device_memory == "dml" else spec.device_index  # DirectML numbers all as 0.

    def step(self, values: Mapping[str, Any], read: str | None = None) -> dict[str, Any]:
        """Runs once on arrays or `OrtValue`s, ignoring any that the model has no input for, and returns the outputs.

        Outputs stay on the device, except the one to `read`.
        """
        session, spec = self._session, self._spec
        binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
        for name in (each.name for each in session.get_inputs()):
            bind = binding.bind_ortvalue_input if hasattr(values[name], "data_type") else binding.bind_cpu_input
            bind(name, values[name])
        for name in names:
            if name in spec.in_place:
                binding.bind_ortvalue_output(name, values[spec.in_place[name]])
            elif spec.device_memory and name != read:
                binding.bind_output(name, spec.device_memory, self._memory_index)
            else:
                binding.bind_output(name)
        session.run_with_iobinding(binding, self._run_options)
        binding.synchronize_outputs()
        return dict(zip(names, binding.get_outputs()))  # noqa: B905

    def values(self, inputs: Mapping[str, tuple[Any, int]] | None = None) -> dict[str, Any]:
        wrap = self._ort.OrtValue
        return {
            name: wrap.ortvalue_from_numpy(array)
            if kind < _FIRST_NON_NUMPY_TYPE
            else wrap.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), kind)
            for name, (array, kind) in (inputs or self._inputs).items()
        }

    def _host_call(self, inputs: Mapping[str, tuple[Any, int]]) -> Callable[[], Any]:
        session, options = self._session, self._run_options
        outputs = session.get_outputs()
        names = [output.name for output in outputs]
        if self._spec.in_place:
            buffers = self.values()
            return lambda: list(self.step(buffers).values())
        has_non_numpy_input = any(kind >= _FIRST_NON_NUMPY_TYPE for _, kind in inputs.values())
        if has_non_numpy_input or any(name in output.type for output in outputs for name in _NON_NUMPY_NAMES):
            values = self.values(inputs)
            return lambda: session.run_with_ort_values(names, values, options)
        arrays = {name: array for name, (array, _) in inputs.items()}
        return lambda: session.run(names, arrays, options)

    def _device_call(self) -> Callable[[], Any]:
        """A call that runs on inputs copied to the device once, leaves outputs there, and waits for the device."""
        session, spec, options = self._session, self._spec, self._run_options
        names = [output.name for output in session.get_outputs()]
        sizes = [getattr(output, "nbytes", 0) for output in self._with_copies()]
        read_back = names[sizes.index(min(sizes))] if spec.waits_by_reading else None
        binding = session.io_binding()
        for name, value in self.values().items():
            binding.bind_ortvalue_input(name, value)  # Binding copies it to where its first reader runs.
        binding.synchronize_inputs()

        def call() -> None:
            for name in names:  # Bound afresh, or the last run's buffer would be reused whatever the new shape.
                if spec.device_memory and name != read_back:
                    binding.bind_output(name, spec.device_memory, self._memory_index)
                else:
                    binding.bind_output(name)
            session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()

        return call

    def run(self, calls: int, dropped: int = 0, with_copies: bool = False) -> list[tuple[float, float]]:
        """Wall seconds and this thread's CPU seconds for each call, after `dropped` untimed ones."""
        if not self._bound and not with_copies:
            self._call, self._bound = self._device_call(), True
        call = self._with_copies if with_copies else self._call
        wall, cpu, samples = time.perf_counter, time.thread_time, []
        for _ in range(dropped):
            call()
        for _ in range(calls):
            cpu_start, wall_start = cpu(), wall()
            call()
            wall_end, cpu_end = wall(), cpu()
            samples.append((wall_end - wall_start, cpu_end - cpu_start))
        return samples

    def take_requests(self, files: list[str]) -> None:
        """Reads the inputs of each request. They have the names and the types of this session's own."""
        types = {name: kind for name, (_, kind) in self._inputs.items()}
        calls = {file: self._host_call(_read_inputs(file, types)) for file in set(files)}
        self._requests = [calls[file] for file in files]

    def serve(self, count: int, is_profiled: bool, *window: Any) -> Any:
        """Puts the session under the load of `count` clients. See `Clients.window`."""
        from ...serving.clients import Clients

        if count not in self._clients:
            self._clients[count] = Clients(lambda number: self._requests[number](), count)
        if not is_profiled:
            return self._clients[count].window(*window)
        from ...serving import sampler

        return sampler.profile(self._clients[count], *window)

    def outputs(self) -> list[tuple[str, list[int] | None, bool]]:
        """Runs once. Returns each output's name and shape, and whether its values are finite."""
        described = []
        for output, value in zip(self._session.get_outputs(), self._with_copies()):  # noqa: B905
            shape = getattr(value, "shape", None)
            described.append(
                (output.name, list(shape) if isinstance(shape, tuple) else None, is_finite(as_array(value)))
            )
        return described

    def save_outputs(self, path: str) -> None:
        import numpy as np

        arrays = {str(position): as_array(value) for position, value in enumerate(self._with_copies())}
        np.savez(path, **{key: array for key, array in arrays.items() if array is not None})

    def profile(self) -> str:
        return str(self._session.end_profiling())

    def close(self) -> None:
        self._call = self._with_copies = list  # Freeing device buffers after their session crashes WebGPU.
        self._session, self._requests = None, []
        for each in self._clients.values():
            each.close()


def preload() -> None:
    import numpy  # noqa: F401
    import onnxruntime  # noqa: F401


def _read_inputs(path: str, types: Mapping[str, int]) -> dict[str, tuple[Any, int]]:
    import numpy as np

    with np.load(path) as file:
        arrays = [file[f"arr_{index}"] for index in range(len(types))]
    return {
        name: (array.astype(object) if kind == _STRING else array, kind)
        for (name, kind), array in zip(types.items(), arrays)  # noqa: B905  Another interpreter may be Python 3.9.
    }


def open_runner(spec: dict[str, Any], inputs_file: str, types: dict[str, int]) -> Session:
    """Opens a session in a worker. `inputs_file` holds the input arrays in the order of `types`."""
    return Session(SessionSpec(**spec), _read_inputs(inputs_file, types))
