"""onnxruntime as a `Framework`: it records each run of a session inside a call."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

from ...core.clocks import epoch_ns
from ...core.results import Op
from ..call.recording import Activity, CallSite, Event, OpSpan, Recording
from .interface import Framework, Watched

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


def _local(is_wanted: Callable[[Any], bool], name: str) -> Any:
    """The variable of that name in a frame of onnxruntime's Python wrappers, which lie above ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename == __file__ or "onnxruntime" in frame.f_code.co_filename):
        if is_wanted(found := frame.f_locals.get(name)):
            return found
        frame = frame.f_back
    return None


def _inputs_by_outputs(session: Any, binding: Any) -> dict[str, tuple[int, ...]] | None:
    """The inputs' shapes, if the outputs of a finished run give a size to each of their open axes."""
    outputs = binding.get_outputs() if hasattr(binding, "get_outputs") else ()
    declared = [each.shape for each in session.get_outputs()]
    if not session.get_inputs() or len(outputs) != len(declared):
        return None
    sizes = {x: y for at, axes in enumerate(declared) for x, y in zip(axes, outputs[at].shape(), strict=False) if x}
    shapes = {
        each.name: tuple(x if type(x) is int else sizes.get(x, -1) for x in each.shape) for each in session.get_inputs()
    }
    return None if any(-1 in shape for shape in shapes.values()) else shapes


def _session_of(native: Any) -> Any:
    """The `InferenceSession` around a native one. It alone knows its model."""
    if found := _local(lambda each: getattr(each, "_sess", None) is native, "self"):
        return found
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

    def _inputs(self, session: Any, args: Sequence[Any]) -> Mapping[str, Any] | None:
        """The inputs of any of the native `run` methods. None if some were bound before the call, and not by numpy."""
        if found := next((each for each in args[:2] if isinstance(each, Mapping)), None):
            return found
        if type(args[1]) is list and len(args) > 2:  # Names, and then a vector of values.
            return {name: args[2][index] for index, name in enumerate(args[1])}
        wrapper = _local(lambda each: getattr(each, "_iobinding", None) is args[0], "iobinding")
        bound = {**getattr(wrapper, "_numpy_obj_references", {}), **self.bound.get(id(args[0]), {})}
        return bound if all(each.name in bound for each in session.get_inputs()) else None

    def watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(native: Any, *args: Any) -> Any:
            session, recording = _session_of(native), self._recording
            given = self._inputs(session, args)
            graph, site = given and self._described(session, given), CallSite(recording.places())
            result = method(native, *args)
            graph = graph or self._described(session, _inputs_by_outputs(session, args[0]))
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
    def watching(self, recording: Recording, call: Watched) -> Iterator[None]:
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
                start_ns, result = epoch_ns(), method(*args)
                activity.ops.append(OpSpan(_OP_TYPE, start_ns, epoch_ns(), events=0))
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
