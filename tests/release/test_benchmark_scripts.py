"""Each script in benchmarks/ still runs. Tiny models stand in for the real ones, so its figures mean nothing here."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from examples import networks
from tests import decoders, models, needs
from tests.serving.test_gate import APP

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")]
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted((ROOT / "benchmarks").glob("*.py"))}
SCRIPTS = [name for name, source in SOURCES.items() if f"-m benchmarks.{name}" in source]


def run(script, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{script}", *map(str, arguments)]
    environment = {name: text for name, text in os.environ.items() if "XDIST" not in name}  # It disables the peer.
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.frameworks
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_imports_and_the_manual_gives_its_command(script):
    needs.packages("transformers", "psutil")
    importlib.import_module(f"benchmarks.{script}")
    manual = "".join((ROOT / page).read_text("utf-8") for page in ("docs/figures.md", "CONTRIBUTING.md", "Makefile"))
    assert f"`{script}" in manual or f"benchmarks.{script}" in manual


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("plain_processes", "--cases 0.1 --repeats 1", "of 1 are within 15%"),
        ("blame", "--only sleep --condition quiet --cost", "| sleep | "),
        ("features", "--sizes small --only Inspect", "| Inspect a graph | command |"),
        ("calls", "--models plain --passes 1 --conditions quiet --harmless-only", "| plain | "),
        ("cost", "--models stack1 --repeats 1", "| 1 MiB of MatMuls | unchanged |"),
    ],
)
def test_a_small_part_of_it_runs(tmp_path, script, arguments, expected):
    needs.packages("pytest_benchmark", "huggingface_hub")
    assert expected in run(script, tmp_path, *arguments.split())


def test_existing_suite_and_suite_time_run(tmp_path, monkeypatch):
    needs.packages("pytest_benchmark", "huggingface_hub", "psutil")
    from benchmarks import suite_time

    library = "def build(number):\n    return lambda: sum(range({}))\n"
    tests = suite_time.TESTS.format(count=1, fixture="benchmark")
    suite_time.new_repository(repo := tmp_path / "repo", {"library": library.format(1000), "test_it": tests})
    suite_time.commit(repo, {"library": library.format(30_000)})
    assert "of that; 1 fail" in run("existing_suite", repo, "HEAD~", "HEAD", "--", "--benchmark-max-time=0.01")
    assert suite_time.run(repo, "--benchmark-disable")[0] > 0


def test_the_simulation_of_the_stopping_rule_runs():
    from benchmarks import stopping_rule

    assert [stopping_rule.fails(stopping_rule.ours, change, 0.01, seed=0) for change in (0, 0.5)] == [False, True]


def test_a_trial_of_verdicts_runs(project):
    from benchmarks import gating, workloads

    project.save(workloads.mlp(0))
    project.test("def test_model(nnperf): nnperf('model.onnx')")
    project.record()
    project.save(workloads.mlp(1))
    trial = gating.trial(project.path / "model.onnx", project.path, "test_it.py::test_model", {"latency": "5%"})
    assert math.isfinite(trial["ratio"]) and trial["rounds"]


@pytest.fixture
def main_of(monkeypatch, capsys):
    """Runs a script's `main` in this process, where its sizes can be patched, and returns what it printed."""

    def run_main(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script.__name__, *map(str, arguments)])
        script.main()
        return capsys.readouterr().out

    return run_main


@pytest.mark.frameworks
def test_pull_requests_runs(tmp_path, monkeypatch, main_of):
    needs.packages("transformers", "huggingface_hub")
    from benchmarks import pull_requests, truth

    monkeypatch.setattr(truth, "TIMING_S", 0.01), monkeypatch.setattr(truth, "MAX_ROUNDS", truth.ROUNDS)
    model = networks.transformer([64], 32)
    onnx.save(model, tmp_path / "minilm.published.onnx")
    np.savez(tmp_path / "minilm.npz", x=np.ones((1, 8, 32), "f4"))
    assert "Right: 1 of 1" in main_of(pull_requests, tmp_path, "--only=minilm-nan")


def test_weight_bound_runs(tmp_path, monkeypatch, main_of):
    from benchmarks import large, weight_bound

    monkeypatch.setitem(large.STACKS, "stack8", (128, 2))
    measure = weight_bound.true_change
    monkeypatch.setattr(weight_bound, "true_change", lambda *arguments: (0.1, measure(*arguments[:3], 1)[1]))
    output = main_of(weight_bound, tmp_path, "--models=stack8", "--conditions=quiet", "--passes=1")
    assert "| stack8 | " in output and (tmp_path / "trials.jsonl").read_text()


def test_history_runs(monkeypatch, main_of, tmp_path):
    from benchmarks import corpus, history, workloads

    onnx.save(workloads.convnet(0), tmp_path / "convnet.onnx")
    monkeypatch.setattr(corpus, "exported", lambda *arguments: tmp_path / "convnet.onnx")
    monkeypatch.setattr(workloads, "calibrate", lambda *arguments: 4000)
    monkeypatch.setattr(workloads, "true_change", lambda *arguments, **options: (9.0, 1e-3))
    monkeypatch.setattr(history, "COMMITS", 1), monkeypatch.setattr(history, "REVISIONS", (3,))
    assert "| quiet | 1 | yes |" in main_of(history, "bisect", "--tries=1", "--conditions=quiet")
    assert "| 3 | " in main_of(history, "log")


def test_service_runs(tmp_path, monkeypatch, capsys):
    needs.packages("huggingface_hub")
    from benchmarks import calls, service

    app = APP.format("if True:  # edit")
    test = "import app\ndef test_fastapi(nnperf): nnperf.serve(app.answer, [1], clients=8, max_time=2)"
    monkeypatch.setattr(service, "APP", app)
    monkeypatch.setattr(service, "REGRESSIONS", {"a lock": service.REGRESSIONS["a lock"]})
    (repo := tmp_path / "repo").mkdir()
    calls.git(repo, "init"), calls.commit(repo, {"app": app, "test_service": test})
    calls.pytest_in(repo, "--nnperf-update"), calls.commit(repo, {})
    service.regressions(repo, None)
    assert "| a lock | throughput" in capsys.readouterr().out and service.plain_load(str, [1], 2, 10)[0] > 0


def test_generation_runs(tmp_path, monkeypatch, capsys):
    needs.packages("onnxruntime_genai")
    from benchmarks import generation

    (
        monkeypatch.setattr(generation, "NEW", 2),
        monkeypatch.setattr(generation, "FAULTS", {generation.unshared_buffer: 4}),
    )
    generation.faults(decoders.genai_folder(tmp_path / "base"), tmp_path, ["unshared_buffer"])
    assert "| unshared_buffer | 4 | " in capsys.readouterr().out


def test_upgrade_runs(tmp_path, monkeypatch, capsys):
    from benchmarks import upgrade

    monkeypatch.setattr(upgrade, "environment", lambda folder, pin: sys.executable)
    (
        monkeypatch.setattr(upgrade, "TURNS", 1),
        monkeypatch.setattr(upgrade, "TRUTH", upgrade.TRUTH.replace("+ 1:", "+ 0.2:")),
    )
    upgrade.run_case(tmp_path, "sort", upgrade.SORT, "call", "old", "new")
    assert "| sort | old to new | " in capsys.readouterr().out


def test_counting_runs(tmp_path, monkeypatch, capsys):
    from benchmarks import counting

    monkeypatch.setattr(counting, "NODES", (400,))
    counting.growth(tmp_path)
    assert "| 400 | " in capsys.readouterr().out


def test_minilm_runs(tmp_path, monkeypatch, capsys):
    from benchmarks import corpus, minilm

    onnx.save(models.mlp(), tmp_path / "small.onnx")
    monkeypatch.setattr(corpus, "minilm", lambda: tmp_path / "small.onnx")
    monkeypatch.setattr(minilm, "TEST", "def test_minilm(nnperf): nnperf('minilm.onnx')")
    (folder := tmp_path / "project").mkdir()
    minilm.main(folder)
    assert "1 passed" in capsys.readouterr().out and (folder / "report.html").exists()


@pytest.mark.frameworks
def test_the_scripts_on_architectures_run(monkeypatch, main_of, exporter):
    needs.packages("transformers")
    from benchmarks import architectures, every_architecture, without_hardware

    monkeypatch.setattr(every_architecture.torch, "set_num_threads", bool)
    monkeypatch.setattr(every_architecture.transformers.logging, "set_verbosity", bool)
    monkeypatch.setattr(without_hardware, "LAYERS", 1)
    assert every_architecture.outcome(("AutoModelForCausalLM", "gpt2"))[0] == "equal"
    assert "| LSTM | 188,743,680 | 188,743,680 |" in main_of(architectures, "LSTM")
    assert "closed form" in main_of(without_hardware, "meta")
