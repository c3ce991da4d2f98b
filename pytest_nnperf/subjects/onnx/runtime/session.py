"""One onnxruntime session, and the loop that times it.

This file also runs as a script in another interpreter, to time a model on that interpreter's onnxruntime. So it
imports nothing from the package: only the standard library, numpy and onnxruntime.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_STRING, _FIRST_EXOTIC_TYPE = 8, 16  # From bfloat16 on, numpy has no such type.
_EXOTIC_NAMES = ("bfloat16", "float8", "float4", "int4", "int2")


@dataclass(frozen=True)
class Spec:
    """How to set up a session."""

    model: str
    providers: list[str] = field(default_factory=lambda: [CPU_PROVIDER])
    provider_options: dict[str, str] = field(default_factory=dict)
    plugin_library: str | None = None
    """Set for a plugin provider; empty if the user has registered it."""
    device_index: int = 0
    device_memory: str | None = None
    """Where to leave outputs, if the provider can hold them."""
    waits_by_reading: bool = False
    """Whether only reading an output back makes the host wait for the device."""
    threads: int = 1
    optimization: str = "all"
    memory_pattern: bool = True
    libraries: list[str] = field(default_factory=list)
    profile_prefix: str | None = None
    optimized_path: str | None = None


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


def _options(ort: Any, spec: Spec) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads, options.inter_op_num_threads = spec.threads, 1
    # A worker that spins after its run steals the CPU from the session timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{_LEVELS[spec.optimization]}")
    options.enable_mem_pattern = spec.memory_pattern
    for library in spec.libraries:
        options.register_custom_ops_library(library)
    if spec.profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, spec.profile_prefix
    if spec.optimized_path:
        options.optimized_model_filepath = spec.optimized_path
        weights = os.path.basename(spec.optimized_path) + ".data"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", weights)
    return options


class Session:
    """`inputs` gives each input's array and ONNX element type."""

    def __init__(self, spec: Spec, inputs: Mapping[str, tuple[Any, int]]) -> None:
        import onnxruntime as ort

        options, chosen = _options(ort, spec), {}
        if spec.plugin_library is None:
            others: list[dict[str, str]] = [{} for _ in spec.providers[1:]]
            chosen = {"providers": spec.providers, "provider_options": [spec.provider_options, *others]}
        else:
            devices = plugin_devices(spec.providers[0], spec.plugin_library)
            if spec.device_index >= len(devices):
                raise RuntimeError(f"the plugin found {len(devices)} devices")
            options.add_provider_for_devices([devices[spec.device_index]], spec.provider_options)
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            self._session = ort.InferenceSession(spec.model, options, enable_fallback=0, **chosen)
        self.start_s = time.perf_counter() - started
        self.version = str(ort.__version__)
        self._session.disable_fallback()
        if spec.providers[0] not in self._session.get_providers():
            raise RuntimeError(f"{spec.providers[0]} did not start, and onnxruntime fell back to the CPU")
        self._ort, self._spec, self._inputs = ort, spec, inputs
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = 4
        self._with_copies = self._host_call()
        self._call = self._with_copies
        self._bound = spec.providers[0] == CPU_PROVIDER or any(kind == _STRING for _, kind in inputs.values())

    def _values(self) -> dict[str, Any]:
        wrap = self._ort.OrtValue
        return {
            name: wrap.ortvalue_from_numpy(array)
            if kind < _FIRST_EXOTIC_TYPE
            else wrap.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), kind)
            for name, (array, kind) in self._inputs.items()
        }

    def _host_call(self) -> Callable[[], Any]:
        session, options = self._session, self._run_options
        outputs = session.get_outputs()
        names = [output.name for output in outputs]
        exotic = any(kind >= _FIRST_EXOTIC_TYPE for _, kind in self._inputs.values())
        if exotic or any(name in output.type for output in outputs for name in _EXOTIC_NAMES):
            values = self._values()
            return lambda: session.run_with_ort_values(names, values, options)
        arrays = {name: array for name, (array, _) in self._inputs.items()}
        return lambda: session.run(names, arrays, options)

    def _device_call(self) -> Callable[[], Any]:
        """Inputs go to the device once. Outputs stay there, and the call returns when the device has finished."""
        session, spec, options = self._session, self._spec, self._run_options
        names = [output.name for output in session.get_outputs()]
        sizes = [getattr(output, "nbytes", 0) for output in self._with_copies()]
        read_back = names[sizes.index(min(sizes))] if spec.waits_by_reading else None
        binding = session.io_binding()
        for name, value in self._values().items():
            binding.bind_ortvalue_input(name, value)  # Binding copies it to where its first reader runs.
        binding.synchronize_inputs()

        def call() -> None:
            for name in names:  # Bound afresh, or the last run's buffer would be reused whatever the new shape.
                if spec.device_memory and name != read_back:
                    binding.bind_output(name, spec.device_memory, spec.device_index)
                else:
                    binding.bind_output(name)
            session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()

        return call

    def measure(self, calls: int, dropped: int = 0, with_copies: bool = False) -> list[tuple[float, float]]:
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

    def outputs(self) -> list[tuple[list[int] | None, bool]]:
        """Runs once. Returns each output's shape, and whether its values are finite."""
        import numpy as np

        described: list[tuple[list[int] | None, bool]] = []
        for output in self._with_copies():
            if isinstance(output, np.ndarray):
                described.append((list(output.shape), output.dtype.kind != "f" or bool(np.isfinite(output).all())))
            else:
                described.append((None, True))
        return described

    def end_profiling(self) -> str:
        return str(self._session.end_profiling())

    def close(self) -> None:
        self._call = self._with_copies = list  # Freeing device buffers after their session crashes WebGPU.
        self._session = None


def serve(inputs_path: str) -> None:
    """Answers one JSON request a line: a method of `Session`, or "open", with its arguments."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not land among the replies.
    sessions: dict[int, Session] = {}
    for line in sys.stdin:
        number, method, arguments = json.loads(line)
        try:
            if method == "open":
                import numpy as np

                with np.load(inputs_path) as arrays:
                    inputs = {name: (arrays[f"arr_{i}"], kind) for i, (name, kind) in enumerate(arguments[1])}
                sessions[number] = session = Session(Spec(**arguments[0]), inputs)
                reply: dict[str, Any] = {"result": [session.start_s, session.version]}
            else:
                reply = {"result": getattr(sessions[number], method)(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
