"""`nnperf.serve` under pytest, and `nnperf tune`."""

import json

import onnx
import pytest

from pytest_nnperf import cli
from pytest_nnperf.gate import tuning
from pytest_nnperf.measure.load import LoadSamples
from pytest_nnperf.measure.timing import Clock
from pytest_nnperf.subjects.serving.clients import Answer, Window
from tests import models
from tests.conftest import checks
from tests.serving.test_load import product

APP = """
import threading, time
LOCK = threading.Lock()
def answer(size):
    {}
        time.sleep(0.01)
"""


def test_a_lock_fails_with_the_line_that_waits(repo):
    repo.project.configure("max_time = 4")
    repo.project.test("import lib\ndef test_model(nnperf): nnperf.serve(lib.answer, [1, 2, 3], clients=8)")
    repo.write("lib.py", APP.format("if True:"))
    repo.record()
    unchanged = repo.check()
    assert unchanged.ret == 0 and "latency" not in unchanged.verdicts
    assert [checks(unchanged)[name]["ratio"] for name in ("throughput", "tail_latency", "cpu_per_request")] == [
        None
    ] * 3
    repo.write("lib.py", APP.format("with LOCK:"))
    result = repo.check()
    assert (result.verdicts["throughput"], result.verdicts["tail_latency"]) == ("fail", "fail")
    assert checks(result)["throughput"]["ratio"] < 0.5
    assert result.tests[0]["reference"]["requests_per_s"] == pytest.approx(checks(result)["throughput"]["baseline"])
    assert result.tests[0]["reference"]["timing"]["p99_s"] == checks(result)["tail_latency"]["baseline"]
    first = result.tests[0]["op_diff"][0]
    assert (first["op_type"], first["new"]["stack"][0]["text"]) == ("Waiting", "with LOCK:")
    assert "The time went to waiting" in result.words and "the changed line lib.py:5, `with LOCK:`" in result.words


def test_a_graph_is_gated_against_its_twin_and_a_lighter_load_fails(project):
    source = "def test_model(nnperf): nnperf.serve('model.onnx', [{{'rows': 200}}, {{'rows': {}}}], max_time=2)"
    project.test(source.format(400))
    onnx.save(product(), project.path / "model.onnx")
    project.record()
    onnx.save(product(4096), project.path / "model.onnx")
    result = project.check()
    assert [result.verdicts[name] for name in ("flops", "throughput", "cpu_per_request")] == ["fail"] * 3
    assert result.tests[0]["op_diff"][0]["name"] == "product"
    project.test(source.format(200))
    assert project.check().verdicts["inputs"] == "fail"


@pytest.mark.parametrize(
    ("marker", "options", "metric", "verdict"),
    [
        ("throughput_budget('10/s')", "", "throughput", "pass"),
        ("throughput_budget(1000)", "", "throughput", "fail"),
        ("latency_budget('5 ms', percentile=90)", "", "latency", "fail"),
        ("nnperf()", ", rate=5000", "throughput", "fail"),
    ],
)
def test_budgets_and_the_rate_apply_under_load(project, marker, options, metric, verdict):
    call = f"nnperf.serve(time.sleep, [0.01], baseline=False, max_time=1{options})"
    project.test(f"import time\n@pytest.mark.{marker}\ndef test_model(nnperf): {call}")
    result = project.check()
    assert (result.verdicts[metric], result.ret) == (verdict, int(verdict == "fail"))


def test_the_race_drops_losers_early_and_ranks_within_the_limit(monkeypatch):
    def measure(candidate):
        rate, latency_s = candidate.label["figures"]
        samples = LoadSamples("cpu", 1, Clock.WALL)
        jitter = 1 + 0.05 * ((len(candidate.rounds) + rate) % 3)
        samples.add(Window([Answer(0, 0, 0, latency_s)] * 100, 100 / rate * jitter, 0.1, 0, None))
        candidate.rounds.append(samples)

    monkeypatch.setattr(tuning, "_measure", measure)
    figures = [(100, 0.001), (1000, 0.005), (901, 0.005), (5000, 0.015)]
    candidates = [tuning.Candidate({"figures": each}, None, 1) for each in figures]
    tuning.race(candidates, 0.01, 60, lambda message: None)
    assert [each.label["figures"][0] for each in tuning.ranked(candidates, 0.01)] == [1000, 901, 100, 5000]
    assert len(candidates[0].rounds) == 1 and len(candidates[3].rounds) == 3 == len(candidates[1].rounds)
    near_tie = [tuning.Candidate({"figures": (rate, 0.005)}, None, 1) for rate in (1000, 1001)]
    tuning.race(near_tie, 0.01, 60, lambda message: None)
    assert all(len(each.rounds) > 3 for each in near_tie)


@pytest.mark.slow
def test_tune_ranks_items_and_leaves_out_a_model_that_is_too_far(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(tuning, "_WINDOW_S", 0.02)
    onnx.save(product(), "a.onnx")
    other = models.make([models.node("Neg", ["x"], ["y"])], {"x": ["rows", 16]})
    onnx.save(other, "b.onnx")
    command = "tune a.onnx b.onnx --threads 1 --clients 1 --dim rows=1,256 --parity cosine=0.99 --max-time 0.1"
    assert cli.main([*command.split(), "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)
    rows = found["tables"][0]["rows"]
    assert [(row["model"], row["dim_rows"]) for row in rows[:2]] == [("a.onnx", 256), ("a.onnx", 1)]
    assert all("parity" in row["note"] and row["items_per_s"] is None for row in rows[2:]) and len(rows) == 4
    assert "intra_op_num_threads = 1" in found["text"][0] and '{"rows": 256}' in found["text"][1]
    assert cli.main(["tune", "a.onnx", "--dim", "rows=1", "--threads", "1", "--clients", "1", "--p99", "1ns"]) == 1


def test_tune_refuses_too_many_combinations(capsys):
    many = ",".join(map(str, range(1, 18)))
    assert cli.main(["tune", "a.onnx", "--threads", many, "--clients", many]) == 2
    assert "289 combinations, and the limit is 256" in capsys.readouterr().err
