"""Memory that every call keeps fails, with the line that allocates it. A cache that fills and stops does not."""

import ctypes
import functools
import itertools
import mmap
import sys
import time

import numpy as np
import pytest

from pytest_nnperf import compare
from pytest_nnperf.subjects.call import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sizes are those that glibc tells")
ONLY_LEAKS = {"leak_bytes": "5%", "latency": "off", "peak_rss_bytes": "off", "finite": "off"}
KEPT, NUMBERS = [], itertools.count()


@pytest.fixture(autouse=True)
def emptied():
    yield
    KEPT.clear()
    cached.cache_clear()


def nothing():
    return len(bytes(100_000))


def of_bytes():
    row = bytes(40_000) + b"x"
    KEPT.append(row)


def of_small_objects():
    KEPT.append([{"id": float(each)} for each in range(200)])


def of_numpy():
    scratch = np.ones(100_000)
    KEPT.append(scratch[:5000].copy())


def of_malloc():
    scratch = np.ones(100_000)
    ctypes.CDLL(None).malloc(20_000 + 0 * len(scratch))


def of_pages():
    KEPT.append(mmap.mmap(-1, 40_000, flags=mmap.MAP_PRIVATE))
    KEPT[-1].write(bytes(40_000))


def now_and_then():
    if next(NUMBERS) % 10 == 0:
        KEPT.append(bytes(400_000) + b"x")


@functools.lru_cache(maxsize=300)
def cached(key):
    return bytes(50_000) + b"x"


def leak_check(old, new):
    checks = compare(old, new, tolerance=ONLY_LEAKS, runs=1).checks
    return next(check for check in checks if check.metric == "leak_bytes")


@pytest.mark.parametrize(
    ("call", "size", "line"),
    [
        (of_bytes, 40_000, "row = bytes"),
        (of_small_objects, 30_000, "for each in range(200)"),
        (of_numpy, 40_000, ".copy()"),
        (of_malloc, 20_000, ".malloc("),
        (of_pages, 40_000, ""),
        (now_and_then, 40_000, ""),
    ],
)
def test_each_kind_of_leak(monkeypatch, call, size, line):
    monkeypatch.setattr("pytest_nnperf.subjects.call.leaks._MAX_CALLS", 300)
    check = leak_check(nothing, call)
    assert check.verdict == "fail" and 0.6 * size < check.current < 2 * size and line in check.note


@pytest.mark.parametrize(("call", "verdict"), [(nothing, "pass"), (of_small_objects, "fail"), (of_pages, "fail")])
def test_other_systems_find_a_leak_without_glibc_and_proc(monkeypatch, call, verdict):
    monkeypatch.setattr(leaks, "_IS_LINUX", False)
    monkeypatch.setattr(leaks, "_mallinfo", lambda: None)
    monkeypatch.setattr(leaks, "_MAX_CALLS", 600)
    assert leak_check(nothing, call).verdict == verdict


def test_calls_that_were_held_up_do_not_shorten_the_first_look():
    numbers = itertools.count(1)

    def call():
        if (number := next(numbers)) <= 3:
            time.sleep(0.03)
        if number % 10 == 0:
            KEPT.append(bytes(400_000) + b"x")

    assert leaks.measure(call, int, 1, 0.0).bytes_per_call > 20_000


def test_a_cache_that_fills_is_no_leak_and_nor_is_one_that_the_old_side_had(monkeypatch):
    assert leak_check(nothing, lambda: len(cached(next(NUMBERS)))).verdict == "pass"
    monkeypatch.setattr("pytest_nnperf.subjects.call.leaks._MAX_CALLS", 300)
    assert leak_check(of_bytes, of_bytes).verdict == "pass"


def test_the_gate_fails_a_leak_by_default(repo):
    repo.project.configure("runs = 2\nmax_time = 0.5\ntolerance = { latency = 'off' }")
    source = "KEPT = []\ndef answer():\n    row = bytes(50_000) + b'x'\n    {}\n"
    repo.write("lib.py", source.format("pass"))
    repo.record()
    repo.write("lib.py", source.format("KEPT.append(row)"))
    result = repo.check()
    assert result.verdicts["leak_bytes"] == "fail" and "allocated at lib.py:3: row = bytes" in result.words
    assert "leak_bytes from 0 to 4" in result.words
