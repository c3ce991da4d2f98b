"""Putting a subject under load. Requests sleep, so that the figures do not depend on the machine's speed."""

import asyncio
import sys
import threading
import time
from http import HTTPStatus
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_nnperf import NnperfError, serve
from pytest_nnperf.measure.load import Traffic
from pytest_nnperf.subjects.onnx.subject import OnnxSubject
from pytest_nnperf.subjects.serving import sampler
from pytest_nnperf.subjects.serving.clients import Clients
from tests import models

pytestmark = pytest.mark.slow
QUICK = {"max_time": 4}


def product(width=16):
    nodes = [models.node("MatMul", ["x", "w"], ["y"], "product")]
    return models.make(nodes, {"x": ["rows", 16]}, stored={"w": models.rand(16, width)})


def test_a_graph_is_counted_as_its_mean_request_and_each_shape_once(monkeypatch):
    counted, count = [], OnnxSubject.count
    monkeypatch.setattr(OnnxSubject, "count", lambda *args: counted.append(args[1].infos) or count(*args))
    result = serve(
        product(), [{"rows": 2}, {"x": np.ones((2, 16), "f4")}, {"rows": 8}, np.ones((12, 16), "f4")], **QUICK
    )
    assert result.macs == result.ops[0].macs == 6 * 16 * 16 and len(counted) == 3
    assert result.requests_per_s > 0 and result.cpu_s_per_request > 0 and result.timing.p99_s >= result.timing.median_s
    text = " ".join(result.view().split())
    for words in ("requests per second", "p50", "p99", "CPU time per request", "requests per core", "resident memory"):
        assert words in text


@pytest.mark.parametrize("kind", ["threads", "tasks"])
def test_so_many_requests_are_in_flight_as_there_are_clients(kind):
    active, peaks, threads = [], [], set()

    def enter():
        active.append(0), peaks.append(len(active)), threads.add(threading.get_ident())

    def blocking(seconds):
        enter(), time.sleep(seconds), active.pop()

    async def awaiting(seconds):
        enter(), await asyncio.sleep(seconds), active.pop()

    result = serve(blocking if kind == "threads" else awaiting, [0.01, 0.03], clients=3, **QUICK)
    assert max(peaks) == 3 and (len(threads) == 1) == (kind == "tasks")
    assert 50 < result.requests_per_s < 160 and result.timing.min_s >= 0.01


ITEMS = list(range(200_000))


def searching(number):
    is_there = -1 in ITEMS
    return str(is_there)


async def searching_in_a_task(number):
    return searching(number)


def searching_on_a_new_thread(number):
    (thread := threading.Thread(target=searching, args=[number])).start()
    thread.join()


@pytest.mark.parametrize("send", [searching, searching_in_a_task, searching_on_a_new_thread])
def test_an_operators_time_under_load_goes_to_its_own_line(send):
    loop = asyncio.new_event_loop()
    clients, traces = (
        Clients(send, 2, loop if send is searching_in_a_task else None),
        (sys.gettrace(), threading.gettrace()),
    )
    clients.window([0, 0], None, 10)
    lines = sampler.profile(clients, [0] * 100, None, 10).lines
    clients.close(), loop.close()
    assert max(lines, key=lambda line: line.running_s).frame.text == "is_there = -1 in ITEMS"
    assert (sys.gettrace(), threading.gettrace()) == traces


def test_latency_counts_from_when_a_request_was_due():
    clients = Clients(lambda number: time.sleep(0.2 * (number == 0)), 1)
    window = clients.window([0, 1, 1], [0.0, 0.01, 0.02], limit_s=10)
    assert all(each.end_s - each.due_s > 0.17 for each in window.answers)


def test_arrivals_are_poisson_and_the_same_each_time():
    class Subject:
        settings = type("Settings", (), {"max_time": 30})

    side = type("Side", (), {"subject": Subject, "counts": serve(time.sleep, [0, 0, 0], rate="100/s", **QUICK)})
    first, again = (Traffic(side).window(3000, 0.001) for _ in range(2))
    gaps = np.diff(first.due_s)
    assert first == again and sorted(first.numbers) == [0] * 1000 + [1] * 1000 + [2] * 1000
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.01, 0.01), rel=0.1)


def test_a_service_that_cannot_keep_up_ends_with_that_finding():
    slow = serve(time.sleep, [0.02], clients=1, rate=2000, **QUICK)
    assert "cannot keep up with rate=2000" in " ".join(slow.notes) and slow.requests_per_s < 51
    quick = serve(time.sleep, [0.001], rate=50, **QUICK)
    assert not quick.service.is_overloaded and quick.requests_per_s == pytest.approx(50, rel=0.2)


@pytest.mark.parametrize("only_under_load", [False, True])
def test_an_exception_names_its_request(only_under_load):
    def answer(text):
        if text == "bad" and (threading.current_thread() is not threading.main_thread() or not only_under_load):
            raise ValueError("no such word")

    with pytest.raises(
        NnperfError, match=r"(?s)requests\[2\] failed: answer raised ValueError: no such word.*raise Val"
    ):
        serve(answer, ["a", "bb", "bad", "four", "fives", "sixsix"], **QUICK)


@pytest.mark.parametrize(
    "response",
    [SimpleNamespace(status_code=422), [SimpleNamespace(status=HTTPStatus(422))], {"statusCode": 422}],
    ids=["httpx", "aiohttp, in a list", "a dict"],
)
@pytest.mark.parametrize("refused", ["a", "bb"], ids=["the shortest", "the median"])
def test_a_response_with_an_error_status_is_a_failed_request(response, refused):
    def answer(text):
        return response if text == refused else SimpleNamespace(status_code=200)

    with pytest.raises(NnperfError, match=rf"requests\[{len(refused) - 1}\] failed: .* 422.*expected_statuses=\[422"):
        serve(answer, ["a", "bb", "ccc"], expected_statuses=[404], **QUICK)


@pytest.mark.parametrize("kind", ["threads", "tasks"])
def test_shedding_load_is_no_throughput_unless_that_status_is_expected(kind):
    active = []

    async def awaiting(seconds):
        active.append(0), await asyncio.sleep(seconds)
        return SimpleNamespace(status_code=429 if len(active) > 1 else 200, body=active.pop())

    answer = awaiting if kind == "tasks" else lambda seconds: asyncio.run(awaiting(seconds))
    with pytest.raises(NnperfError, match="error status 429"):
        serve(answer, [0.005], **QUICK)
    assert serve(answer, [0.005], expected_statuses=[429], max_time=1).requests_per_s > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"requests": []}, "requests is empty"),
        ({"requests": {"rows": 2}}, "requests is a dict"),
        ({"clients": 0}, "clients is 0"),
        ({"rate": "fast"}, "rate: 'fast' is not a finite number"),
        ({"rate": 0}, "is zero"),
        ({"expected_statuses": "4xx"}, "expected_statuses is '4xx'"),
        ({"runs": 5}, "runs applies to single calls"),
        ({"requests": [{"rows": 2}, {"rwos": 2}]}, r"requests\[1\] failed"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(NnperfError, match=message):
        serve(product(), **{"requests": [{"rows": 2}]} | arguments)
