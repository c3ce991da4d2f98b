"""Each script in benchmarks/ still runs. Its figures mean nothing here, so only the shape of its output is checked."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs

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
