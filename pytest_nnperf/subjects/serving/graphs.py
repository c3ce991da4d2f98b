"""An ONNX model that serves a mix of requests from one session."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import Result, TensorInfo
from ..base import Identity, Restore, Restoring, Side
from ..onnx.model import digests
from ..onnx.model.inputs import Feeds
from ..onnx.subject import OnnxSubject, load_onnx
from ..runners import Runner, RunnerHost, StartWorker
from ..subject_arguments import Loader, SubjectArguments, is_integer
from .mix import Mix, of_request


@dataclass(eq=False)
class ServedFeeds(Feeds):
    """By itself, it is the inputs of the median request."""

    requests: Sequence[Feeds]
    mix: Mix

    @classmethod
    def of(cls, requests: Sequence[Feeds], clients: int, rate: float | None) -> ServedFeeds:
        sizes = tuple(sum(math.prod(shape) for _, shape in each.types.values()) for each in requests)
        mix = Mix(clients, rate, tuple(each.infos for each in requests), sizes)
        median = requests[mix.median]
        return cls(median.model, median.types, median.given, median.symbols, median.notes, requests, mix)

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        return (*super().infos, *self.mix.infos)


@dataclass(frozen=True)
class ServedGraph(OnnxSubject):
    def count(self, case: Any, start_worker: StartWorker, seed: int = 1) -> Result:
        def count(number: int) -> Result:
            return OnnxSubject.count(self, case.requests[number], start_worker, seed)

        try:
            median = count(case.mix.median)
        except NnperfError as error:
            raise of_request(case.mix.median, error) from None
        result: Result = case.mix.mean(median, count)
        return result

    def identify(self, case: Any) -> Identity:
        given = (array for request in case.requests for array in request.given.values())
        return replace(super().identify(case), inputs_sha256=digests.arrays_digest(given))

    def save(self, case: Any, folder: Path, tree: Path) -> Restore:
        requests = [{name: shape for name, (_, shape) in each.types.items()} | each.given for each in case.requests]
        return partial(_restore, super().save(case, folder, tree), requests, case.mix.clients, case.mix.rate)

    def open_for_load(self, case: Any, worker: RunnerHost, *, seed: int = 0) -> Runner:
        runner, distinct = self.open(case, worker, seed=seed, lets_threads_spin=True), dict.fromkeys(case.requests)
        files = {each: str(self.files.inputs(each)) for each in distinct}
        runner.ask("take_requests", [files[each] for each in case.requests])
        return runner


def _restore(restore: Restore, requests: Sequence[Any], clients: int, rate: float | None, context: Restoring) -> Any:
    plain: Any = restore(context)[0]
    subject = ServedGraph(plain.files, plain.settings, plain.root)
    return subject, ServedFeeds.of(list(map(subject.case, requests)), clients, rate)


def _is_dims(request: Any) -> bool:
    return isinstance(request, Mapping) and bool(request) and all(map(is_integer, request.values()))


def load(given: SubjectArguments, loader: Loader) -> Side:
    assert given.load
    requests = given.load.requests
    examples = [None if _is_dims(each) else each for each in requests]
    plain, inputs = load_onnx(given.source, examples, loader.settings, loader.root)
    subject = ServedGraph(plain.files, plain.settings, plain.root)
    loader.callback(subject.close)
    shared: dict[object, Feeds] = {}
    feeds = []
    for number, (request, example) in enumerate(zip(requests, inputs, strict=True)):
        dims = request if _is_dims(request) else None
        try:
            if (key := tuple(dims.items()) if dims else id(example)) not in shared:
                shared[key] = subject.case(example, dims, is_old=given.is_old)
        except NnperfError as error:
            raise of_request(number, error) from None
        feeds.append(shared[key])
        if list(feeds[-1].types) != list(feeds[0].types):
            raise NnperfError(f"requests[{number}] has other inputs than requests[0]. Give each the same ones.")
    case = ServedFeeds.of(feeds, given.load.clients, given.load.rate)
    return Side(subject, case, subject.count(case, loader.start_worker))
