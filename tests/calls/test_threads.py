"""torch ops count on whichever thread they run."""

import _thread
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_nnperf import NnperfError, Op, analyze, profile
from pytest_nnperf.core.metrics import Budget
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.gate.checks.counts import against_budgets
from pytest_nnperf.subjects.call.invocation import Invocation
from pytest_nnperf.subjects.call.other_threads import OtherThreads
from pytest_nnperf.subjects.call.recorder import Recorder
from pytest_nnperf.subjects.call.recording import Recording
from tests import needs

needs.packages("torch")
import torch  # noqa: E402

W, X, MACS = torch.ones(8, 4), torch.ones(2, 8), 64


@pytest.fixture(params=[queue.Queue, queue.SimpleQueue])
def ask(request):
    """Sends a tensor to a thread that is already waiting. With a SimpleQueue, it waits in the line of its op."""
    asked, answered = request.param(), request.param()

    def serve():
        for _ in iter(lambda: is_open, False):
            answered.put((asked.get() @ W, torch._C._len_torch_dispatch_stack()))

    def ask():
        asked.put(X)
        return answered.get(timeout=30)

    is_open, server = True, threading.Thread(target=serve, daemon=True)
    server.start()
    ask()
    yield ask
    is_open = False
    asked.put(X)
    server.join()


def test_ops_on_a_thread_that_was_running_are_counted_and_it_is_left_as_it_was(ask):
    assert [analyze(ask).macs for _ in range(3)] == [MACS] * 3
    assert ask()[1] == 0
    assert profile(ask, runs=2).ops[0].time_s > 0


def test_ops_on_a_pool_and_on_a_new_thread_of_its_own_class_are_counted():
    class Helper(threading.Thread):
        def run(self):
            X @ W

    def both():
        (helper := Helper()).start()
        helper.join()
        pool.submit(torch.mm, X, W).result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert analyze(both).macs == 2 * MACS


def budget_verdict(result):
    return against_budgets(result, [Budget("flops_budget", 1e9)], Settings())[0].verdict


def test_where_running_threads_cannot_be_reached_the_count_is_unknown_and_a_budget_fails(ask, monkeypatch):
    assert budget_verdict(analyze(lambda: ask()[0] + 1)) == "pass"
    monkeypatch.setattr(OtherThreads, "request", lambda self: False)
    result = analyze(lambda: ask()[0] + 1)
    assert result.uncounted == ("OtherThread",) and budget_verdict(result) == "fail"


def test_a_module_on_a_thread_that_threading_does_not_know_is_unknown():
    model, done = torch.nn.Linear(8, 4), queue.SimpleQueue()

    def call():
        _thread.start_new_thread(lambda: done.put(model(X)), ())
        return done.get(timeout=30)

    assert analyze(call).uncounted == ("OtherThread",)


def test_an_error_in_our_bookkeeping_is_not_told_as_the_ops(monkeypatch):
    monkeypatch.setattr("pytest_nnperf.subjects.frameworks.torch.dispatch._attributes", None)
    with pytest.raises(NnperfError, match="^pytest-nnperf itself raised TypeError"):
        analyze(lambda: X @ W)


def test_a_thread_that_the_call_leaves_running_cannot_change_its_recording(tmp_path, monkeypatch):
    recordings, snapshot = [], Recording.snapshot
    monkeypatch.setattr(Recording, "snapshot", lambda self: recordings.append(self) or snapshot(self))
    kept = Recorder(Settings(), tmp_path).record(Invocation(bool, (), {}))
    recordings[0].run_op("torch", Op("late", "add"), bool)
    assert kept.events == [] != recordings[0].events
