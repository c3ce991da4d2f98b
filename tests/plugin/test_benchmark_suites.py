"""Suites that were written for pytest-benchmark or pytest-codspeed."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_nnperf.core.settings import Settings
from pytest_nnperf.gate.checks import counts
from pytest_nnperf.subjects.call import counting
from pytest_nnperf.subjects.call.benchmark import BenchmarkCall
from pytest_nnperf.subjects.call.recorder import Recorder
from tests import needs
from tests.repos import TWO_ROUNDS

APP = "def total(size, threads=1):\n    return sum(range(size))\n"
SUITE = """
import app
@pytest.mark.benchmark(group="sums", min_rounds=3)
def test_call(benchmark):
    assert benchmark(app.total, 5000, threads="many") >= 12_497_500
    benchmark.extra_info["rows"] = 5000
    assert 0 < benchmark.stats.stats.min <= benchmark.stats["median"]
def test_pedantic(benchmark):
    benchmark.pedantic(lambda jobs: app.total(jobs.pop()), setup=lambda: (([5000],), {}))
def test_single_call(benchmark):
    jobs = [50_000]
    benchmark.pedantic(lambda: app.total(jobs.pop()))
@pytest.mark.benchmark
def test_whole(tmp_path):
    app.total(5000)
def test_other():
    pass
"""
INTERFACE = """
def test_decorator(codspeed_benchmark):
    @codspeed_benchmark
    def result():
        return 7
    assert result == 7
def test_exception(benchmark):
    with pytest.raises(ZeroDivisionError):
        benchmark(divmod, 1, 0)
@pytest.mark.benchmark
def test_whole():
    pass
def test_other():
    pass
"""
COUNTS_ONLY = "benchmarks = true\nbaseline = false\nmax_time = 0.1\nruns = 4"


def test_a_slowdown_fails_each_form_of_benchmark_and_is_told_once(repo):
    repo.write("app.py", APP)
    repo.project.test(SUITE)
    repo.project.configure(TWO_ROUNDS)
    repo.commit()
    repo.write("app.py", APP.replace("range(size)", "range(size * 30)"))
    result = repo.check("--nnperf-against=main", "--nnperf-benchmarks", "test_it.py", "--benchmark-json", "times.json")
    result.assert_outcomes(failed=4, passed=1)
    latencies = [check["verdict"] for test in result.tests for check in test["checks"] if check["metric"] == "latency"]
    assert latencies == ["fail"] * 4 and not any(test["own_failure"] for test in result.tests)
    assert result.text.count("regressed against") == 1 and "3 more tests failed for the same cause" in result.text
    assert not any(check["metric"] == "peak_rss_bytes" for test in result.tests for check in test["checks"])
    assert [test["group"] for test in result.tests] == ["sums", "", "", ""]
    call = json.loads((repo.path / "times.json").read_text())["benchmarks"][0]
    assert (call["fullname"], call["group"], call["extra_info"]) == ("test_it.py::test_call", "sums", {"rows": 5000})
    assert 1e-4 < call["stats"]["median"] < 1


def test_cached_and_consuming_calls_pass_with_a_note_and_their_plugin_reads_the_json(project):
    needs.packages("pytest_benchmark")
    project.configure(COUNTS_ONLY)
    project.test("""
        import functools, itertools
        def test_cached(benchmark):
            benchmark(functools.cache(lambda: sum(range(3_000_000))))
        def test_consuming(benchmark):
            benchmark(list.clear, [1])
        def test_endless_result(benchmark):
            assert next(benchmark(itertools.count)) == 0
        def test_teardown(benchmark):
            held = []
            def setup():
                assert not held
                held.append(1)
                return (held,), {}
            assert benchmark.pedantic(len, setup=setup, teardown=list.pop, rounds=2) == 1 and not held
    """)
    result = project.check("--benchmark-json=times.json", "--benchmark-sort=mean", keep=["pytest_benchmark.plugin"])
    result.assert_outcomes(passed=4)
    noted = [any("later calls are timed" in note for note in test["result"]["notes"]) for test in result.tests]
    assert noted == [True, True, False, False]
    assert result.words.count("have no effect: --benchmark-sort.") == 1
    table = subprocess.check_output([sys.executable, "-m", "pytest_benchmark", "compare", "times.json"], text=True)
    assert "benchmark: 4 tests" in table


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [
        ("", {"passed": 4}),
        ("--benchmark-only", {"passed": 3, "skipped": 1}),
        ("--benchmark-skip --nnperf", {"passed": 1, "skipped": 3}),
        ("--codspeed", {"passed": 3, "deselected": 1}),
        ("--benchmark-disable --nnperf --benchmark-warmup on --benchmark-autosave test_it.py", {"passed": 4}),
        ("--nnperf-benchmarks=false -W ignore", {"passed": 2, "errors": 2}),
    ],
)
def test_their_flags_work_without_their_plugins(project, sessions, flags, outcomes):
    project.configure(COUNTS_ONLY)
    project.test(INTERFACE)
    project.run(*flags.split()).assert_outcomes(**outcomes)
    assert not sessions


def test_without_the_setting_pytest_benchmark_is_left_alone(project):
    needs.packages("pytest_benchmark")
    project.test("def test_it(benchmark):\n    assert type(benchmark).__name__ == 'BenchmarkFixture'")
    project.run("--nnperf", keep=["pytest_benchmark.plugin"]).assert_outcomes(passed=1)


@pytest.mark.frameworks
def test_a_benchmark_that_counting_would_break_is_only_timed(tmp_path):
    torch = pytest.importorskip("torch")

    def call():
        assert not torch._C._len_torch_dispatch_stack()

    found, _ = counting.count(BenchmarkCall(call, (), {}), Recorder(Settings(), tmp_path))
    assert found.counts.uncounted and found.counts.ops[0].flops is None
    counted = replace(found.counts, ops=(), macs=1 << 30)
    assert counts.against_reference(found.counts, counted, Settings(), {}) == []


@pytest.mark.frameworks
def test_a_call_that_makes_tensors_on_the_meta_device_runs_on_the_cpu(tmp_path):
    torch = pytest.importorskip("torch")
    call = BenchmarkCall(lambda weight: torch.empty_like(weight + 1, device="meta").shape, (torch.ones(4),), {})
    assert counting.count(call, Recorder(Settings(), tmp_path))[0].device == "cpu"


def test_a_budget_holds_for_a_benchmark(project):
    project.configure(COUNTS_ONLY)
    project.test("""
        import time
        @pytest.mark.latency_budget("1 ms")
        def test_it(benchmark):
            benchmark(time.sleep, 0.01)
    """)
    result = project.check()
    assert result.ret == 1 and "over budget" in result.words
