"""Sides in a project that has no repository. These need nothing of Linux, so `make test-windows` runs them."""

import json
import os

import filelock
import pytest

from pytest_nnperf.measure import worker
from tests.repos import FAKE_CLOCK, TEST_OF_WORK, TWO_ROUNDS, WORK

NO_MEMORY = "tolerance = { peak_rss_bytes = 'off' }"


@pytest.fixture
def work(project):
    (project.path / "fake_clock.py").write_text(FAKE_CLOCK)
    (project.path / "lib.py").write_text(WORK.format(1))
    project.test(TEST_OF_WORK)
    return project


def test_what_a_test_starts_ends_with_its_side(work, tmp_path):
    """The child holds a lock for as long as it lives."""
    lock = str(tmp_path / "lock")
    child = f"import filelock, time; (lock := filelock.FileLock({lock!r})).acquire(); print(flush=True); time.sleep(60)"
    work.test(f"""
        import lib, os, subprocess, sys
        def test_model(nnperf):
            if os.getpid() != {os.getpid()} and not os.path.exists({lock + ".started"!r}):
                assert subprocess.Popen([sys.executable, "-c", {child!r}], stdout=subprocess.PIPE).stdout.readline()
                open({lock + ".started"!r}, "w").close()
            nnperf(lib.work)
    """)
    work.record()
    assert os.path.exists(lock + ".started")
    with filelock.FileLock(lock, timeout=10) as held:
        assert held.is_locked


def test_each_way_to_look_for_a_file_is_recorded(work):
    """On Windows, some of these do not go through `os.stat`."""
    names = ["exists", "isdir", "isfile", "islink", "lexists"]
    work.test("import os\n" + "".join(f"os.path.{name}('{name}')\n" for name in names) + TEST_OF_WORK)
    work.record()
    assert set(names) <= set(json.loads(work.baseline.read_text())["code"]["absent"])


@pytest.mark.parametrize(
    ("call", "words"), [("os._exit(3)", "exit code 3"), ("time.sleep(600)", "did not finish")], ids=["crash", "hang"]
)
def test_a_call_that_crashes_or_hangs_fails_only_its_own_test(work, monkeypatch, call, words):
    monkeypatch.setattr(worker, "MIN_TIMEOUT_S", 5)
    work.test(f"import os, time\ndef test_bad(nnperf): nnperf(lambda: {call})\n{TEST_OF_WORK}")
    result = work.run("--nnperf-update", "--nnperf-max-time=0.1s")
    result.assert_outcomes(passed=1, failed=1)
    assert words in result.words


def test_an_unchanged_call_passes_and_an_edited_one_does_not(work):
    work.record()
    assert "lib.py" in json.loads(work.baseline.read_text())["code"]["modules"]
    result = work.check()
    assert result.ret == 0, result.text
    (work.path / "lib.py").write_text(WORK.format(2))
    result = work.check()
    assert (result.ret, result.verdicts["latency"]) == (1, "missing")


def test_a_budget_is_judged_in_a_side(work, sessions):
    work.test(TEST_OF_WORK.replace("def test", "@pytest.mark.latency_budget('0.5 ms')\ndef test"))
    result = work.check("--nnperf-baseline=false")
    assert [each["verdict"] for each in result.tests[0]["checks"] if each["kind"] == "budget"] == ["fail"]
    assert set(sessions) == {"new"}


def test_a_call_that_is_slower_than_its_reference_fails_and_its_function_is_named(project):
    project.configure(f"{TWO_ROUNDS}\n{NO_MEMORY}")
    project.test("""
        import time
        def tokenize():
            time.sleep(0.05)
        def test_model(nnperf):
            nnperf(lambda x: tokenize() or x, 1, reference=lambda x: time.sleep(0.001) or -x, parity={"atol": 1})
    """)
    result = project.check()
    assert (result.verdicts["latency"], result.verdicts["parity"]) == ("fail", "fail")
    assert result.tests[0]["op_diff"][0]["name"] == "tokenize (test_it.py:5)"
