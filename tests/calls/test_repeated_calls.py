"""A call is timed many times, so each time must do all its work."""

import asyncio
import functools
import importlib
import io
import itertools
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from pytest_nnperf.subjects.call import completion, repeatability
from pytest_nnperf.subjects.call.invocation import Invocation
from tests import models, needs


def work(size=200_000):
    return sum(i * i for i in range(size))


def drain(jobs):
    while jobs:
        work(jobs.pop())


def mark(documents):
    for document in documents:
        if not document.is_done:
            document.is_done = work() > 0


def mark_in_a_dict(request):
    if "answer" not in request:
        request["answer"] = work()
    return request["answer"]


def closure_that_drains():
    jobs = [200_000]
    return lambda: drain(jobs)


def cached_by_hand():
    cache = {}
    return lambda text: cache[text] if text in cache else cache.setdefault(text, [work()])


ONLY_ONCE = {
    "empties its input": lambda: (drain, ([10, 10],)),
    "empties an inner list": lambda: (lambda request: drain(request["jobs"]), ({"jobs": [10]},)),
    "empties it in the end": lambda: (lambda jobs: jobs and jobs.pop(), ([1] * 30,)),
    "marks objects": lambda: (mark, ([types.SimpleNamespace(is_done=False) for _ in range(2)],)),
    "marks a dict": lambda: (mark_in_a_dict, ({"text": "hello"},)),
    "empties what it closes over": lambda: (closure_that_drains(), ()),
    "lru_cache": lambda: (functools.lru_cache(work), (200_000,)),
    "cached by hand": lambda: (cached_by_hand(), ("hello",)),
}


@pytest.mark.parametrize("name", ONLY_ONCE)
def test_a_call_that_works_only_once_is_not_timed(name):
    with pytest.raises(NnperfError, match="does its work only once.*setup="):
        profile(*ONLY_ONCE[name]())


def test_setup_or_an_earlier_call_says_what_is_meant():
    jobs, cached = [], functools.lru_cache(work)
    assert profile(drain, (jobs,), setup=lambda: jobs.append(10), runs=3).timing
    assert profile(cached, setup=cached.cache_clear, runs=3).timing.min_s > 1e-3
    assert profile(cached, runs=3).timing.min_s < 1e-3


def test_a_call_that_only_loads_something_the_first_time_is_timed():
    def predict(model, x):
        if not hasattr(model, "weights"):
            model.weights = np.ones((200, 200)) * work(500_000)
        return model.weights @ x

    assert profile(predict, (types.SimpleNamespace(), np.ones((200, 20))), runs=3).timing


def test_a_very_short_call_that_makes_a_new_object_is_timed_however_slow_its_first_run_was():
    sizes = [500_000]
    assert profile(lambda: [sizes and sum(range(sizes.pop()))], runs=2).timing


@pytest.mark.frameworks
@pytest.mark.parametrize("keeps_a_tensor", [True, False])
def test_a_memoised_model_is_counted_by_its_first_call_and_not_timed(keeps_a_tensor):
    needs.packages("torch")
    import torch

    def memoised():
        keep = (lambda y: y) if keeps_a_tensor else float
        return functools.lru_cache(lambda: keep(torch.ones(1, 8) @ torch.ones(8, 1)))

    assert analyze(memoised()).macs == 8
    with pytest.raises(NnperfError, match="later calls run none of the ops"):
        profile(memoised())


@pytest.mark.parametrize("library", ["torch", "jax", "onnxruntime"])
def test_a_cache_of_most_of_the_work_is_noticed_wherever_it_is_kept(library):
    needs.packages(library)
    module = importlib.import_module(library)
    if library == "onnxruntime":
        graph = models.make(
            [models.node("MatMul", ["x", "w"], ["y"], "product")], {"x": ["rows", 4]}, stored={"w": models.rand(4, 4)}
        )
        session = module.InferenceSession(graph.SerializeToString())

    def product(rows):
        if library == "onnxruntime":
            return session.run(None, {"x": np.ones((rows, 4), "f4")})[0].tolist()
        ones = getattr(module, "numpy", module).ones
        return (ones((rows, 4)) @ ones((4, 4))).tolist()

    cached = functools.lru_cache(product)
    result = analyze(lambda: (cached(9), product(2)))
    assert result.macs == 2 * 16 and "The first call does 352" in " ".join(result.notes)


class Stream:
    def __init__(self, step):
        self._steps = iter([step, step])

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._steps)()


async def after_a_moment(step):
    await asyncio.sleep(0)
    return step(), step()


LAZY = {
    "map": lambda step: map(lambda _: step(), "ab"),  # noqa: C417
    "chain": lambda step: itertools.chain(step() for _ in "ab"),
    "own class": Stream,
    "in a tuple": lambda step: ((step() for _ in "ab"), "info"),
    "in a dict": lambda step: {"segments": Stream(step)},
    "future": lambda step: ThreadPoolExecutor(1).submit(lambda: (work(), step(), step())),
    "coroutine in a list": lambda step: [after_a_moment(step)],
}


@pytest.mark.parametrize("name", LAZY)
def test_work_that_a_call_only_promises_is_done(name):
    steps = []
    analyze(lambda: LAZY[name](lambda: steps.append(1)))
    assert steps == [1, 1]


def test_a_file_and_an_input_that_is_handed_back_are_not_read():
    file, endless = io.StringIO("line"), itertools.count()
    analyze(lambda given: (file, given), (endless,))
    assert file.tell() == 0


def test_an_endless_result_is_refused(monkeypatch):
    monkeypatch.setattr(completion, "MAX_ITEMS", 10)
    with pytest.raises(NnperfError, match="more items than the limit of 10"):
        analyze(lambda: itertools.count())


def test_coroutines_share_one_event_loop_so_a_queue_and_its_consumer_last():
    requests, loops = asyncio.Queue(), set()

    async def serve():
        while True:
            (await requests.get()).set_result(1)

    async def ask():
        if not loops:
            ask.server = asyncio.ensure_future(serve())
        loops.add(asyncio.get_running_loop())
        await requests.put(answer := asyncio.get_running_loop().create_future())
        return await asyncio.wait_for(answer, 5)

    async def stop():
        ask.server.cancel()
        await asyncio.sleep(0)

    assert profile(ask, runs=3).timing.count == profile(ask, runs=3).timing.count == 3
    analyze(stop)
    assert len(loops) == 1


def test_a_short_call_with_a_slow_start_is_timed_however_slow_the_clock_is_to_read(monkeypatch):
    def timed(call):
        return (24e-6, call()) if call.function is time.perf_counter else (8e-6, None)

    monkeypatch.setattr(repeatability, "_timed", timed)
    first = repeatability.FirstCall(1.1e-3, analyze(bool), False, None, False)
    assert repeatability._evidence_without_ops(Invocation(time.perf_counter, (), {}), first) is None
