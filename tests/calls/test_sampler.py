"""The time of each line of Python. Each slow line here takes many times as long as all the others together."""

import functools
import gc
import mmap
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_nnperf import NnperfError, profile
from pytest_nnperf.core import clocks
from pytest_nnperf.subjects.call import line_timer, profiler
from pytest_nnperf.subjects.call.tracing import ProfiledCall

MATRIX, ROWS, ITEMS = np.ones((300, 300)), np.arange(100_000) % 300, list(range(100_000))


def an_operator():
    product = MATRIX @ MATRIX  # slow
    corner = product[0, 0]
    return float(corner)


def a_subscript():
    gathered = MATRIX[ROWS, ROWS]  # slow
    return len(gathered)


def a_membership_test():
    is_there = -1 in ITEMS  # slow
    return bool(is_there)


def a_call_of_microseconds():
    start = 1
    total = sum(range(start, 1000))  # slow
    return abs(total)


def items():
    yield 1
    yield -1 in ITEMS  # slow


def a_generator():
    return sum(items())


def score(size):
    return sum(range(size))  # slow


def a_loop():
    return [score(20_000) for _ in range(9)]


def nap():
    time.sleep(0.05)  # slow


def another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(nap).result()


def slowest(call):
    return max(profile(call, runs=3).rows, key=lambda row: row.time_s)


@pytest.mark.parametrize(
    "call", [an_operator, a_subscript, a_membership_test, a_call_of_microseconds, a_generator, another_thread]
)
def test_time_goes_to_the_line_that_takes_it(call):
    assert slowest(call).stack[-1].text.endswith("# slow")


def test_a_line_knows_its_callers_and_how_often_its_function_is_called():
    row = slowest(a_loop)
    assert ([frame.function for frame in row.stack], row.function_calls) == (["a_loop", "score"], 9)


def test_the_rest_of_a_long_call_is_sampled_and_its_calls_are_unknown(monkeypatch):
    def long_call():
        for _ in range(100):
            score(1)
        return nap()

    monkeypatch.setattr(line_timer, "_MAX_TRACED_STEPS", 50)
    row = slowest(long_call)
    assert (row.stack[0].text, row.stack[-1].function, row.function_calls) == ("return nap()", "nap", None)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count page faults in other ways")
def test_page_faults_and_collections_are_charged_to_their_lines():
    def call():
        with mmap.mmap(-1, 4 << 20) as pages:
            pages[::4096] = bytes(1024)
        kept = [[] for _ in range(600)]
        gc.collect(0)
        return kept

    rows = [row for row in profile(call, runs=2).rows if row.stack]
    assert max(rows, key=lambda row: row.page_faults or 0).stack[-1].text == "pages[::4096] = bytes(1024)"
    assert max(rows, key=lambda row: row.collector_s or 0).stack[-1].text == "gc.collect(0)"


def test_profiles_have_a_fine_clock_where_the_systems_is_coarse(monkeypatch):
    monkeypatch.setattr(clocks, "_HAS_FINE_SYSTEM_CLOCK", False)
    monkeypatch.setattr(clocks, "_system_ns", iter([0, 0, 15_600_000]).__next__)
    monkeypatch.setattr(clocks, "wall_ns", iter([500, 600, 700]).__next__)
    monkeypatch.setattr(clocks, "_epoch_offset_ns", functools.cache(clocks._epoch_offset_ns.__wrapped__))
    assert [clocks.epoch_ns(), clocks.epoch_ns()] == [15_600_100, 15_600_200]


def test_the_cost_of_tracing_comes_off_the_many_short_steps():
    times = profiler.without_tracing({"loop": 10.0, "operator": 3.0}, {"loop": 10.0, "operator": 0.0}, total_s=4.0)
    assert times == {"loop": pytest.approx(1.0), "operator": 3.0}


def test_a_short_line_that_stalls_once_keeps_its_usual_time():
    runs = [ProfiledCall(100.0, {"loop": 90.0, "short": stall}) for stall in (1.0, 1.0, 9.0, 1.0, 1.0)]
    assert profiler._host_times(runs, None, profiler._USUAL_SHARE) == {"loop": 90.0, "short": 1.0}


@pytest.mark.parametrize("raises", [False, True])
def test_profiling_leaves_the_interpreter_as_it_was(raises):
    def call():
        threading.Event().wait(0)  # It starts the sampling thread.
        if raises and isinstance(getattr(sys.gettrace(), "__self__", None), line_timer.LineTimer):
            raise ValueError("only while traced")

    def own_trace(*event):
        return None

    before, switch_s, callbacks = sys.gettrace(), sys.getswitchinterval(), list(gc.callbacks)
    sys.settrace(own_trace)
    try:
        if raises:
            with pytest.raises(NnperfError, match="only while traced"):
                profile(call, runs=2)
        else:
            profile(call, runs=2)
        assert (sys.gettrace(), sys.getswitchinterval(), gc.callbacks) == (own_trace, switch_s, callbacks)
    finally:
        sys.settrace(before)
