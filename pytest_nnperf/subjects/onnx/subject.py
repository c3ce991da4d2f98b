"""An ONNX model as a `Subject`."""

from __future__ import annotations

import contextlib
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError, brief, suggest
from ...core.results import Result, Roofline
from ...core.session_options import entry_names
from ...core.settings import Settings
from ..base import Identity, Restore, Restoring, Subject
from ..paths import find_file
from ..policy import MeasurementPolicy
from ..runners import (
    OURS,
    SLOWEST_COMPILATION_S,
    Failure,
    Interpreter,
    Program,
    Recipe,
    Runner,
    RunnerError,
    RunnerHost,
    StartWorker,
)
from .counting import sizes
from .counting.control import Observed
from .counting.count import count, revisions
from .model import digests, roles
from .model.build import MissingWeightsError
from .model.emit import untag
from .model.graph import Model
from .model.inputs import Feeds, UnsizedAxesError, resolve
from .model.load import open_model, read_file
from .model.write import write_copy
from .runtime import devices, profiler, session, trace
from .runtime.devices import OnnxDevice
from .runtime.files import Files, ModelFile, Purpose
from .runtime.providers import import_onnxruntime

# How long starting may take before it is taken for a hang.
_SLOWEST_LOADING_BYTES_PER_S = 10e6
_SLOWEST_LOADING_NODES_PER_S = 200
_SLOWEST_ACCELERATOR_START_S = 120.0
_PROBE_RUNS = _DRAWS = 8
_CHECK_THE_INPUTS = "Check the inputs' shapes and values. If they were generated, pass real ones with inputs=."
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Status Message: |"
    r"\S*onnxruntime\S*\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^]]*\])?|\w+) "
)
# The runtime has one type of exception for all of these, so only its words tell them apart.
_TOO_NEW = re.compile("IR version|official support for domain|under development")
_UNKNOWN_OP = re.compile("not a registered function/op")
_NO_MEMORY = re.compile("bad_alloc|bad allocation|Failed to allocate memory|out of memory|Unable to allocate")
_CHECKED_PREFIXES = ("session.", "optimization.", "mlas.")
_ALWAYS_KNOWN = "session.intra_op.allow_spinning"


@dataclass(frozen=True)
class OnnxSubject(Subject):
    files: Files
    settings: Settings
    root: Path
    interpreter: Interpreter = OURS

    @property
    def model(self) -> Model:
        return self.files.model

    @property
    def name(self) -> str:
        return self.model.name

    def with_interpreter(self, interpreter: Interpreter) -> OnnxSubject:
        return replace(self, interpreter=interpreter)

    def runtime_packages(self) -> tuple[str, ...]:
        return ("onnxruntime",)

    def source_files(self) -> list[Path]:
        return [self.model.file] if self.model.file else []

    def save(self, case: Feeds, folder: Path, tree: Path) -> Restore:
        inputs = {name: shape for name, (_, shape) in case.types.items()} | case.given
        return partial(_restore, saved_graph(self.files, folder, tree), inputs, self.settings.custom_op_libraries)

    @property
    def graphs(self) -> tuple[Files, ...]:
        return (self.files,)

    def with_graphs(self, graphs: Sequence[Files], settings: Settings) -> OnnxSubject:
        """The same subject with a twin's graphs. Raises ValueError if they cannot stand in for its own."""
        if len(graphs) > 1:
            raise ValueError("it is a generation, and the test no longer measures one")
        return replace(self, files=graphs[0], settings=settings)

    def op_types(self) -> list[str]:
        return [node.op_type for node in self.model.nodes]

    def case(self, inputs: Any, dims: Any = None, *, is_old: bool = False) -> Feeds:
        try:
            return resolve(self.model, inputs, dims, self.root, is_old=is_old)
        except UnsizedAxesError as error:
            open_axes = {axis: size for axis, size in error.example.items() if axis not in (dims or ())}
            found = working_sizes(self.model, inputs, error.example, open_axes, self.root) or error.example
            raise NnperfError(str(UnsizedAxesError(self.name, error.axes, found))) from None

    def count_without_running(self, case: Feeds) -> Result:
        """The counts from shapes alone. An op whose shapes only a run could show is left uncounted."""
        return count(self.model, case, self.settings.conv_transpose, self.root)

    def other_draws(self, case: Feeds, start_worker: StartWorker) -> list[Result]:
        seeds = map(_spread, range(_DRAWS)) if self.is_random else ()
        return [self.count(case, start_worker, seed) for seed in seeds]

    def count(self, case: Feeds, start_worker: StartWorker, seed: int = 1) -> Result:
        observe = partial(self._observe, case=case, start_worker=start_worker, seed=seed)
        return count(self.model, case, self.settings.conv_transpose, self.root, observe)

    def _observe(self, model: Model, case: Feeds, start_worker: StartWorker, seed: int) -> Observed | str:
        """Runs a model, or a part of it, once. Always on the CPU, so that counts do not depend on the device."""
        plain = Settings(
            device="cpu",
            optimization="none",
            max_time=self.settings.max_time,
            custom_op_libraries=self.settings.custom_op_libraries,
        )
        subject = OnnxSubject(Files(replace(model, counting_seed=float(seed))), plain, self.root)
        try:
            with contextlib.closing(subject), start_worker(subject.program) as worker:
                runner = subject._open(case, worker, Purpose.OBSERVING, memory_pattern=False)
                runner.run(1)
                runs = trace.read(runner.profile())
        except RunnerError as error:
            if error.failure is not Failure.LOAD:
                raise
            return str(error).replace("\n", " ")
        if not runs:
            return "it executes more than the million ops that the runtime's profiler can record."
        return trace.observations(runs[0])

    def revisions(self) -> dict[str, int]:
        return revisions(self.model)

    def identify(self, case: Feeds) -> Identity:
        inputs = digests.arrays_digest(case.given.values())  # The others follow from their shapes.
        return Identity(self.files.graph_sha256, self.files.weights_sha256, inputs, self.files.external_data)

    @property
    def device(self) -> OnnxDevice:
        return devices.choose(self.settings.device)

    @property
    def runtime(self) -> str:
        return str(import_onnxruntime().__version__)

    @property
    def program(self) -> Program:
        device = self.device
        # A plugin that the user's code registered exists only in this process, and so do ops written in Python.
        may_have_python_ops = bool(self.settings.custom_op_libraries) and "onnxruntime_extensions" in sys.modules
        is_registered_here = self.interpreter == OURS and (device.plugin_library == "" or may_have_python_ops)
        return Program(session.__name__, self.interpreter, may_fork=device.is_cpu, in_this_process=is_registered_here)

    @property
    def is_random(self) -> bool:
        return any(node.op_type in roles.RANDOM for node in self.model.nodes)

    def policy(self, counts: Result) -> MeasurementPolicy:
        calls_differ = self.is_random and counts.depends_on_values
        policy = replace(super().policy(counts), calls_differ=calls_differ, compiles=self.device.compiles)
        spinning = self.settings.session_options.get("session.intra_op.allow_spinning")
        return replace(policy, stops_spinning=policy.on_cpu and self.settings.thread_count > 1 and spinning != "0")

    def compile_s(self, case: Feeds, worker: RunnerHost) -> float:
        """Some providers compile when the session opens, and others in its first run."""
        runner = self.open(case, worker, engines=self.files.new_path("engines"))
        first, second = runner.run(2, with_copies=True)
        return max(runner.opening.wall_s + first.wall_s - second.wall_s, 0.0)

    def open(self, case: Feeds, worker: RunnerHost, *, seed: int = 0, profiling: bool = False, **spec: Any) -> Runner:
        """Opens a session in a worker. `spec` has further fields of `SessionSpec`."""
        spec["seed"] = _spread(seed)
        if not profiling:
            return self._open(case, worker, Purpose.TIMING, **spec)
        try:
            return self._open(case, worker, Purpose.PROFILING, saves_optimized=self.device.saves_graph, **spec)
        except RunnerError as error:
            if error.failure is not Failure.LOAD:
                raise
        return self._open(case, worker, Purpose.PROFILING, **spec)  # A graph with compiled nodes cannot be saved.

    def _open(self, case: Feeds, worker: RunnerHost, purpose: Purpose, **spec: Any) -> Runner:
        """Tries each form of the model in turn. If none opens, the first refusal is the one to act on."""
        refusals = []
        try:
            for form in self.files.forms(purpose):
                if purpose in (Purpose.PROFILING, Purpose.OBSERVING):
                    folder = self.files.new_path("profile")
                    folder.mkdir()
                    spec["profile_folder"] = str(folder)
                arguments = self.arguments(self.files.get(form, purpose), case, **spec)
                try:
                    return worker.open(Recipe(self, arguments, self.explain, self.start_s()))
                except RunnerError as error:
                    if error.failure is not Failure.LOAD:
                        raise
                    refusals.append(str(error))
        except MissingWeightsError as error:
            refusals.append(str(error))
        raise RunnerError(refusals[0], Failure.LOAD, self.name)

    def arguments(self, file: ModelFile, case: Feeds, **spec: Any) -> dict[str, Any]:
        """The arguments of `session.open_runner`."""
        spec["is_another_python"] = self.interpreter.python is not None
        spec["weights_folder"] = file.weights_folder and str(file.weights_folder)
        engines = spec.pop("engines", self.files.folder / "engines")
        return {
            "spec": asdict(self.device.spec(file.path, engines, self.settings, **spec)),
            "inputs_file": str(self.files.inputs(case)),
            "types": {name: dtype for name, (dtype, _) in case.types.items()},
        }

    def explain(self, failure: Failure, text: str, advice: str = _CHECK_THE_INPUTS) -> str:
        """The runtime's error in the user's terms. `advice` is for a failure at run time."""
        cause = brief(untag(self.model, _NOISE.sub("", text)))
        if _NO_MEMORY.search(text):
            return f"{self.name} ran out of memory: {cause}\nUse smaller inputs, or a machine with more memory."
        if failure is Failure.RUN:
            return f"{self.name} failed at run time: {cause}\n{advice}"
        runtime = f"onnxruntime {self.runtime}"
        if self.interpreter != OURS:
            runtime = "baseline_python's onnxruntime" if self.interpreter.python else "The recorded onnxruntime"
        if _TOO_NEW.search(text):
            return (
                f"{self.name} (opset {self.model.opsets.get('', '?')}, IR version {self.model.ir_version}) "
                f"is newer than {runtime} supports. Upgrade onnxruntime, or export with an older opset and IR version."
            )
        if _UNKNOWN_OP.search(text):
            fix = "Name the op's library in the custom_op_libraries setting."
        elif any(library in text for library in self.settings.custom_op_libraries):
            fix = "Each of custom_op_libraries must be a shared library that was built for this onnxruntime."
        elif session.FELL_BACK in text:
            fix = f"Check provider_options, and that {self.device.provider.package} is installed."
        else:
            fix = "Check that the model runs in onnxruntime by itself."
        return f"{runtime} could not load {self.name} on {self.device.name}: {cause}\n{fix}"

    def start_s(self) -> float:
        if self.device.compiles:
            return SLOWEST_COMPILATION_S
        loading_s = sum(each.nbytes for each in self.model.stored.values()) / _SLOWEST_LOADING_BYTES_PER_S
        loading_s += len(self.model.nodes) / _SLOWEST_LOADING_NODES_PER_S
        return loading_s if self.device.is_cpu else loading_s + _SLOWEST_ACCELERATOR_START_S

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        if self.device.is_cpu and self.settings.provider_options:
            note = "provider_options had no effect: the CPU's provider takes none. A session's go in session_options."
            counts = replace(counts, notes=(*counts.notes, note))
        timed = profiler.with_op_times(self.model, self.device, counts, trace)
        kernels = [op.accelerator_time_s for op in timed.rows if op.kernel and op.device != "cpu"]
        if timed.timing and kernels and None not in kernels:
            return replace(timed, timing=replace(timed.timing, device_s=sum(filter(None, kernels))))
        return timed

    def observe_ops(self, case: Feeds, worker: RunnerHost, ops: Sequence[int]) -> Runner:
        part = self.files.part([self.model.nodes[number].outputs[0] for number in ops])
        plain = replace(self.settings, optimization="none", session_options={})
        return replace(self, files=part, settings=plain)._open(case, worker, Purpose.READING, seed=_spread(0))

    def weights_by_op(self) -> list[str]:
        stored = self.model.stored
        return [
            digests.tensors_digest(stored[tensor] for tensor in node.inputs if tensor in stored)
            for node in self.model.nodes
        ]

    def limits(self, start_worker: StartWorker) -> Roofline:
        return device_limits(self.device.name, self.settings.thread_count, start_worker)

    def close(self) -> None:
        self.files.close()


def saved_graph(files: Files, folder: Path, tree: Path) -> Path:
    """A file of the graph that outlasts this worker. One outside `tree` may be a fixture's, so it is copied."""
    if files.model.file and files.model.file.is_relative_to(tree):
        return files.model.file
    if not (path := folder / f"{id(files)}.onnx").exists():
        write_copy(files.model, path, external_data=files.external_data)
    return path


def restored_graph(path: Path, context: Restoring) -> Files:
    if path not in context.opened:
        context.opened[path] = Files(replace(read_file(path), name=context.name))
        context.files.callback(context.opened[path].close)
    files: Files = context.opened[path]
    return files


def _restore(path: Path, inputs: Any, libraries: tuple[str, ...], context: Restoring) -> tuple[OnnxSubject, Feeds]:
    settings = replace(context.settings, custom_op_libraries=libraries)
    subject = OnnxSubject(restored_graph(path, context), settings, Path(context.origin.spec.launch.root))
    return subject, subject.case(inputs)


def working_sizes(
    model: Model, inputs: Any, example: Mapping[str, int], free: Mapping[str, int], root: Path
) -> dict[str, int] | None:
    """`example`, with the axes in `free` changed if it would not work as it is. None if no such change is found."""
    found = sizes.find_working_sizes(
        model, lambda tried: resolve(model, inputs, {**example, **tried}, root, is_old=True), free
    )
    return None if found is None else {**example, **found}


def _spread(seed: int) -> int:
    """A large seed for a small one, from which the runtime's first draws would all be near 0."""
    return zlib.crc32(f"seed {seed}".encode())


@cache
def device_limits(device: str, threads: int, start_worker: StartWorker) -> Roofline:
    """The device's best rates, which are measured once in each process."""
    settings = Settings(device=device, threads=threads)

    def best_s(model: Model) -> float:
        probe = OnnxSubject(Files(model), settings, Path())
        with contextlib.closing(probe), start_worker(probe.program) as worker:
            return min(sample.wall_s for sample in probe.open(resolve(model), worker).run(_PROBE_RUNS))

    return devices.roofline(best_s, on_cpu=devices.choose(device).is_cpu)


def _model_and_settings(opened: Any) -> tuple[str | bytes, dict[str, Any]]:
    """The model and the settings that would open the user's `InferenceSession` again."""
    model = getattr(opened, "_model_path", None) or getattr(opened, "_model_bytes", None)
    if not model:
        raise NnperfError("This InferenceSession does not keep its model. Pass the model's path, and session_options=.")
    provider = opened.get_providers()[0]
    options = dict(opened.get_provider_options().get(provider, {}))
    index = int(options.pop("device_id", 0))
    device = f"{devices.short_name(provider)}:{index}" if index else devices.short_name(provider)
    return model, {"device": device, "provider_options": options, "session_options": opened.get_session_options()}


def _check_entry_names(settings: Settings) -> None:
    """Raises NnperfError for an unknown config entry, which onnxruntime would silently ignore."""
    given = [name for name in settings.session_options if name.startswith(_CHECKED_PREFIXES)]
    known = entry_names(import_onnxruntime().SessionOptions.__module__) if given else frozenset()
    for name in given if _ALWAYS_KNOWN in known else ():
        if name not in known:
            raise NnperfError(
                f"session_options: this onnxruntime has no entry {name!r}. {suggest(name, sorted(known))}"
            )


def load_onnx(source: Any, examples: Sequence[Any], settings: Settings, root: Path) -> tuple[OnnxSubject, list[Any]]:
    """The subject, and `examples`, which are the inputs of each size, in the form that the graph takes."""
    if hasattr(source, "get_session_options") and hasattr(source, "get_providers"):
        source, own = _model_and_settings(source)
        settings = settings.with_subjects_own(own, "the InferenceSession")
    _check_entry_names(settings)
    libraries = tuple(str(find_file(path, root, "custom-op library")) for path in settings.custom_op_libraries)
    settings = replace(settings, custom_op_libraries=libraries)
    model, inputs = open_model(source, examples, settings, root)
    return OnnxSubject(Files(model), settings, root), inputs
