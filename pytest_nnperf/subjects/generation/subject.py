"""One phase of a generation by ONNX graphs, as a `Subject`."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import COPIED_CACHE, DECODE, SHARED_CACHE, Op, Profile, Result, Roofline
from ...core.settings import Settings
from ..base import Identity, Restore, Restoring, Subject
from ..onnx.model import decoder, digests
from ..onnx.model.build import MissingWeightsError
from ..onnx.model.inputs import Feeds
from ..onnx.runtime.devices import OnnxDevice
from ..onnx.runtime.files import Files, ModelFile
from ..onnx.subject import OnnxSubject, restored_graph, saved_graph
from ..runners import OURS, Failure, Interpreter, Program, Recipe, Runner, RunnerError, RunnerHost, Sample, StartWorker
from . import genai, loop
from .pipeline import GenerationCase, GraphRoles, GraphStep, Pipeline, ports_of

_SLOWEST_FLOPS_PER_S = 1e8
"""Decoding starts with a prefill, which may take this long before it is taken for a hang."""
_MAX_RESERVED_BYTES = 1 << 30
"""The largest cache that a timed run reserves. A config's default can be 100 GiB, and both sides run at once."""


@dataclass(frozen=True)
class Phase(Subject):
    name: str
    phase: str
    graphs: tuple[Files, ...]
    settings: Settings
    root: Path
    current_config: Mapping[str, Any] = field(default_factory=dict)
    """See `genai.write_folder`."""
    interpreter: Interpreter = OURS
    _pipelines: dict[GenerationCase, Pipeline] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def _roles(self) -> GraphRoles:
        return GraphRoles.of([OnnxSubject(files, self.settings, self.root, self.interpreter) for files in self.graphs])

    @property
    def _running(self) -> list[OnnxSubject]:
        """The graphs of this phase, in order."""
        roles = self._roles
        return [roles.later] if self.phase == DECODE else list(filter(None, (roles.encoder, roles.first)))

    @property
    def has_own_weights(self) -> bool:
        return self._roles.later != self._roles.first

    def saved_outputs(self, counts: Result) -> list[str]:
        return ["logits"]

    def source_files(self) -> list[Path]:
        return [files.model.file for files in self.graphs if files.model.file]

    def save(self, case: GenerationCase, folder: Path, tree: Path) -> Restore:
        paths = [saved_graph(files, folder, tree) for files in self.graphs]
        return partial(_restore, paths, self.phase, case, self.settings.custom_op_libraries)

    def with_interpreter(self, interpreter: Interpreter) -> Phase:
        return replace(self, interpreter=interpreter)

    def runtime_packages(self) -> tuple[str, ...]:
        return ("onnxruntime", "onnxruntime-genai") if self.settings.genai_config else ("onnxruntime",)

    def with_graphs(self, graphs: Sequence[Files], settings: Settings) -> Phase:
        """The same phase with a twin's graphs. Raises ValueError if they cannot stand in for its own."""
        other = replace(self, name=graphs[0].model.name, graphs=tuple(graphs), settings=settings)
        try:
            other.op_types()
        except NnperfError:
            raise ValueError("it is not a decoder") from None
        return other

    def op_types(self) -> list[str]:
        return [op_type for graph in self._running for op_type in graph.op_types()]

    def pipeline(self, case: GenerationCase, start_worker: StartWorker | None = None) -> Pipeline:
        def count(graph: OnnxSubject, feeds: Feeds) -> Result:
            return graph.count(feeds, start_worker) if start_worker else graph.count_without_running(feeds)

        if case not in self._pipelines:
            self._pipelines[case] = Pipeline(self._roles, case, count)
        return self._pipelines[case]

    def _steps(self, case: GenerationCase, start_worker: StartWorker | None = None) -> list[GraphStep]:
        pipeline = self.pipeline(case, start_worker)
        return [pipeline.decode(case.lengths.steps)] if self.phase == DECODE else pipeline.prefill

    def count(self, case: GenerationCase, start_worker: StartWorker | None) -> Result:
        steps = self._steps(case, start_worker)
        counts = self.pipeline(case).counts(steps, self.name)
        if (reserved := genai.reserved_tokens(self.settings.genai_config)) > (timed := self._max_length(case)):
            note = (
                f"The max_length in {genai.CONFIG} reserves a cache of {reserved:,} tokens, which kv_cache_bytes "
                f"counts. Times and measured memory are for {timed:,} tokens. If production sets another length, "
                'pass it: genai_config={"search.max_length": 2048}.'
            )
            counts = replace(counts, notes=(*counts.notes, note))
        return replace(counts, ops=tuple(map(self._with_its_cache, counts.ops)))

    def _max_length(self, case: GenerationCase) -> int:
        """The `max_length` that onnxruntime-genai is run with."""
        pipeline, reserved = self.pipeline(case), genai.reserved_tokens(self.settings.genai_config)
        fitting = reserved * _MAX_RESERVED_BYTES // (pipeline.cache_bytes(pipeline.prefill[-1], reserved) or 1)
        return max(min(reserved, fitting), case.lengths.prompt_tokens + case.lengths.new_tokens)

    def count_without_running(self, case: GenerationCase) -> Result:
        return self.count(case, None)

    def _with_its_cache(self, op: Op) -> Op:
        """Marks an attention op with the kind of cache that the config gives it, so that a diff shows a change."""
        if not (self.settings.genai_config and self.phase == DECODE and op.op_type == "GroupQueryAttention"):
            return op
        kind = SHARED_CACHE if self.settings.genai_config.get(genai.SHARES_BUFFER) else COPIED_CACHE
        return replace(op, attributes=f"{kind} {op.attributes}")

    def revisions(self) -> dict[str, int]:
        every = [graph.revisions() for graph in self._running]
        return {kind: max(each.get(kind, 0) for each in every) for found in every for kind in found}

    def identify(self, case: GenerationCase) -> Identity:
        weights = [files.weights_sha256 for files in self.graphs]
        return Identity(
            _digest(files.graph_sha256 for files in self.graphs),
            None if None in weights else _digest(weights),
            digests.arrays_digest(self.pipeline(case).prefill[0].feeds.given.values()),
            any(files.external_data for files in self.graphs),
        )

    @property
    def device(self) -> OnnxDevice:
        return self._roles.first.device

    @property
    def runtime(self) -> str:
        version = self._roles.first.runtime
        return f"{version} under genai {genai.version()}" if self.settings.genai_config else version

    @property
    def program(self) -> Program:
        return replace(self._roles.first.program, module=loop.__name__)

    def open(self, case: GenerationCase, worker: RunnerHost, *, seed: int = 0, profiling: bool = False) -> Runner:
        if profiling:
            return self._open_for_profiling(case, worker)
        pipeline, roles = self.pipeline(case), self._roles
        steps = case.lengths.steps if self.phase == DECODE else 0
        arguments = {"tokens": pipeline.start.tolist(), "steps": steps}
        arguments["runtime"] = self.runtime if self.interpreter == OURS else ""
        try:
            arguments |= self._genai_loop(case) if self.settings.genai_config else self._own_loop(pipeline)
        except MissingWeightsError as error:
            raise RunnerError(str(error), Failure.LOAD, self.name) from None
        start_s = sum(graph.start_s() for graph in roles if graph)
        start_s += sum(step.counts.flops for step in pipeline.prefill) / _SLOWEST_FLOPS_PER_S
        return worker.open(Recipe(self, arguments, self._explain, start_s))

    def _explain(self, failure: Failure, text: str) -> str:
        advice = "If the model has fewer positions than prompt_tokens and new_tokens need, lower them."
        return self._roles.first.explain(failure, text, advice)

    def _genai_loop(self, case: GenerationCase) -> dict[str, Any]:
        files = self._roles.first.files
        folder, model = files.new_path("genai"), files.standalone()
        with files.writing():
            genai.write_folder(folder, model, self.settings, self.current_config, self.name)
        return {"folder": str(folder), "max_length": self._max_length(case)}

    def _own_loop(self, pipeline: Pipeline) -> dict[str, Any]:
        def arguments(graph: OnnxSubject, feeds: Feeds) -> dict[str, Any]:
            return graph.arguments(ModelFile(graph.files.standalone()), feeds)

        *encoding, first = pipeline.prefill
        decoders = self._roles[1:] if self.has_own_weights else [first.graph]
        return {
            "encoder": arguments(*encoding[0][:2]) if encoding else None,
            "decoders": [
                {"session": arguments(each, first.feeds), "ports": asdict(ports_of(each))} for each in decoders if each
            ],
        }

    def _open_for_profiling(self, case: GenerationCase, worker: RunnerHost) -> Runner:
        """Opens each graph by itself, on a cache of the right size. Decoding repeats its last step."""
        if self.phase == DECODE and self.settings.genai_config.get(genai.SHARES_BUFFER):
            lengths, graph = case.lengths, self._roles.later
            ports = ports_of(graph)
            if all(decoder.attention_of(graph.model, name) for name in ports.past.values()):
                step = self.pipeline(case).decode(lengths.steps, buffer=self._max_length(case))
                in_place = {ports.present[key]: name for key, name in ports.past.items()}
                return _InTurn([graph.open(step.feeds, worker, profiling=True, in_place=in_place)], self.graphs[0])
        runners = [step.graph.open(step.feeds, worker, profiling=True) for step in self._steps(case)]
        return _InTurn(runners, self.graphs[0])

    def with_op_times(self, counts: Result, trace: Path) -> Result:
        ops, timed = counts.ops, list[Result]()
        for graph, file in zip(self._running, json.loads(trace.read_text()), strict=True):
            own, ops = ops[: len(graph.model.nodes)], ops[len(graph.model.nodes) :]
            timed.append(graph.with_op_times(replace(counts, ops=own), Path(file)))
        profiles = [each.profile for each in timed if each.profile]
        if len(profiles) < len(timed):
            return replace(counts, notes=tuple(dict.fromkeys(note for each in timed for note in each.notes)))
        ops = tuple(op for each in timed for op in each.ops)
        return replace(timed[-1], ops=ops, profile=profiles[0] if len(profiles) == 1 else _one_profile(profiles))

    def limits(self, start_worker: StartWorker) -> Roofline:
        return self._roles.first.limits(start_worker)

    def close(self) -> None:
        for files in self.graphs:
            files.close()


def _restore(
    paths: Sequence[Path], phase: str, case: GenerationCase, libraries: tuple[str, ...], context: Restoring
) -> tuple[Phase, GenerationCase]:
    graphs = tuple(restored_graph(path, context) for path in paths)
    settings = replace(context.settings, custom_op_libraries=libraries)
    root = Path(context.origin.spec.launch.root)
    return Phase(context.name, phase, graphs, settings, root, settings.genai_config), case


def _digest(parts: Iterable[str | None]) -> str:
    return hashlib.sha256(repr(sorted(map(str, parts))).encode()).hexdigest()


def _one_profile(profiles: Sequence[Profile]) -> Profile:
    peaks = [each.arena_peak_bytes for each in profiles]
    return Profile(
        run_s=tuple(map(sum, zip(*(each.run_s for each in profiles), strict=False))),
        kernels=dict(sum((Counter(each.kernels) for each in profiles), Counter())),
        glue=tuple(op for each in profiles for op in each.glue),
        attributed=min(each.attributed for each in profiles),
        arena_peak_bytes=None if None in peaks else sum(filter(None, peaks)),
    )


class _InTurn:
    """Several profiled runners as one. Its trace lists theirs, and its outputs are those of the last."""

    def __init__(self, runners: Sequence[Runner], files: Files) -> None:
        self._runners, self._files = runners, files
        self.runtime, self.opening = runners[0].runtime, runners[0].opening

    def run(self, calls: int, dropped: int = 0, *, with_copies: bool = False) -> list[Sample]:
        times = [runner.run(calls, dropped, with_copies=with_copies) for runner in self._runners]
        return [Sample(*map(sum, zip(*call, strict=True))) for call in zip(*times, strict=True)]

    def profile(self) -> Path:
        path = self._files.new_path("traces")
        path.write_text(json.dumps([str(runner.profile()) for runner in self._runners]))
        return path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runners[-1], name)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
