"""onnxruntime as a `Framework`: it records each run of a session inside a call."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

from ...core.results import Op
from .activity import Activity, OpSpan
from .framework import Framework
from .recording import CallSite, Event, Recording

_RUNS = ("run", "run_with_ort_values", "run_async", "run_with_iobinding", "run_with_ortvaluevector")
_OP_TYPE = "InferenceSession"
_CPU_PROVIDERS = ("dnnl", "xnnpack", "acl", "armnn")
_KEPT_BYTES = 1 << 20
"""The largest input that is kept after a session's first run. Otherwise a loop's every cache would be held."""
_MAX_REPEATED_BYTES = 64 << 20
"""The most bytes kept from runs that repeat a shape. Beyond it, such a run is taken to be like the first."""


class GraphRun(NamedTuple):
    session: Any
    inputs: Mapping[str, Any] | None
    """Arrays, or shapes. None if the session was run in a way that does not show them."""
    key: Hashable
    """The same for runs of one model on the same shapes."""
    values: Hashable = None
    """Tells such runs apart, for a graph whose work depends on values. None for the first."""


def native_module() -> Any:
    """onnxruntime's extension module, or None until the user's code has imported it."""
    return sys.modules.get("onnxruntime.capi._pybind_state")


def model_key(session: Any) -> Hashable:
    """A key that is the same for every session of one model."""
    return str(session._model_path) if session._model_path else session._model_bytes


def _shape(value: Any) -> tuple[int, ...]:
    if callable(getattr(value, "shape", None)):  # An OrtValue.
        return tuple(value.shape())
    return tuple(sys.modules["numpy"].shape(value))


def _flag(value: Any) -> Hashable:
    """The value of a single boolean, which may choose a branch. None for any other input."""
    return bool(value) if getattr(value, "dtype", None) == "bool" and value.size == 1 else None


def _session_of(native: Any) -> Any:
    """The `InferenceSession` around a native one. It alone knows its model."""
    frame: FrameType | None = sys._getframe(2)
    while frame and "onnxruntime" in frame.f_code.co_filename:
        if getattr(frame.f_locals.get("self"), "_sess", None) is native:
            return frame.f_locals["self"]
        frame = frame.f_back
    return next(each for each in gc.get_objects() if type(each).__name__ == "InferenceSession" and each._sess is native)


class _Sessions:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._runs: dict[Hashable, GraphRun] = {}
        self._models: set[Hashable] = set()
        self._spare_bytes = _MAX_REPEATED_BYTES
        self.bound: dict[int, dict[str, Any]] = {}
        """The inputs that were bound during the call, by the id of the binding."""

    def _described(self, session: Any, inputs: Mapping[str, Any] | None) -> GraphRun:
        model = model_key(session)
        shapes = {name: value if type(value) is tuple else _shape(value) for name, value in (inputs or {}).items()}
        key = model, tuple((name, shapes[name], _flag(inputs[name])) for name in sorted(shapes)) if inputs else None
        if key not in self._runs:
            most_bytes = _KEPT_BYTES if model in self._models else float("inf")
            kept = inputs and {name: _kept(value, shapes[name], most_bytes) for name, value in inputs.items()}
            self._runs[key] = GraphRun(session, kept, key)
            self._models.add(model)
        elif inputs and self._spare_bytes > 0:
            kept = {name: _kept(value, shapes[name], _KEPT_BYTES) for name, value in inputs.items()}
            values = tuple(each.tobytes() for _, each in sorted(kept.items()) if hasattr(each, "tobytes"))
            self._spare_bytes -= sum(map(len, values))
            return GraphRun(session, kept, key, hash(values))
        return self._runs[key]

    def watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(native: Any, *args: Any) -> Any:
            session, recording = _session_of(native), self._recording
            given = args[1] if isinstance(args[1], Mapping) else self.bound.get(id(args[0]))
            graph, site = self._described(session, given), CallSite(recording.places())
            result = method(native, *args)
            op = Op("", _OP_TYPE, "onnxruntime", live_bytes=recording.live_bytes)
            recording.events.append(Event(OnnxRuntime.name, site, op, graph=graph))
            return result

        return run

    def binding(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def bind(native: Any, name: str, *args: Any) -> Any:
            """Notes a bound input. `args` is a value, or else a device, a type, a shape and an address."""
            self.bound.setdefault(id(native), {})[name] = args[0] if len(args) == 1 else tuple(args[2])
            return method(native, name, *args)

        return bind


def _kept(value: Any, shape: tuple[int, ...], most_bytes: float) -> Any:
    if isinstance(value, list):
        return value
    return value.copy() if hasattr(value, "nbytes") and value.nbytes <= most_bytes else shape


class OnnxRuntime(Framework):
    name = "onnxruntime"

    @contextlib.contextmanager
    def watching(self, recording: Recording, function: Any, inputs: Sequence[Any]) -> Iterator[None]:
        """Wraps the native class, which a method that was bound before the call goes through too."""
        native, sessions = native_module(), _Sessions(recording)
        wrappers = [(native.InferenceSession, name, sessions.watched) for name in _RUNS]
        wrappers += [(native.SessionIOBinding, f"bind{kind}_input", sessions.binding) for kind in ("", "_ortvalue")]
        with contextlib.ExitStack() as stack:
            for owner, name, wrap in wrappers:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    @contextlib.contextmanager
    def timing_ops(self, op_types: Collection[str], device: str, activity: Activity) -> Iterator[None]:
        def timed(method: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                start_ns, result = time.time_ns(), method(*args)
                activity.ops.append(OpSpan(_OP_TYPE, start_ns, time.time_ns(), events=0))
                return result

            return run

        owner = native_module().InferenceSession
        methods: dict[str, Any] = {name: timed(getattr(owner, name)) for name in _RUNS}
        with mock.patch.multiple(owner, **methods):
            yield

    def device_of(self, event: Event) -> str:
        """The device of the session's first provider. Azure's only calls remote models, and runs no op."""
        provider = next(each for each in event.graph.session.get_providers() if each != "AzureExecutionProvider")
        name: str = provider.removesuffix("ExecutionProvider").lower()
        return "cpu" if name in _CPU_PROVIDERS else name
