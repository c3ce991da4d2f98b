"""A subject that is no ONNX model is recorded, gated and bisected with no change to the package."""

import sys

import pytest

from pytest_nnperf.subjects.loading import loaders

PROGRAM = """
class Runner:
    runtime, opening = "1.0", (0.001, 0.001)
    def __init__(self, steps): self.seconds = steps / 1000
    def run(self, calls, dropped, with_copies): return [(self.seconds, self.seconds)] * calls
    def outputs(self): return [("total", [], True)]
    def profile(self): return "none"
    def close(self): pass
def preload(): pass
def open_runner(steps): return Runner(steps)
"""
SUBJECT = """
import dataclasses, hashlib
from pytest_nnperf.core.results import Op, Result
from pytest_nnperf.subjects.base import Device, Identity, Subject, SubjectGroup
from pytest_nnperf.subjects.runners import Program, Recipe

class Cpu(Device):
    name, is_cpu = "cpu", True

@dataclasses.dataclass(frozen=True)
class Steps(Subject):
    '''Takes a millisecond for each step.'''
    steps: int
    settings: object
    name, runtime, device, program = "steps", "1.0", Cpu(), Program("steps_program")

    def count(self, case, start_worker):
        return Result(self.name, self.steps, 0, 0, 0, 0, (Op("loop", "Loop", macs=self.steps),))

    def identify(self, case):
        return Identity(*[hashlib.sha256(bytes(self.steps)).hexdigest()] * 2)

    def open(self, case, worker, *, seed=0, profiling=False):
        return worker.open(Recipe(self, {"steps": self.steps}, lambda failure, text: text, 0))

def load(given, loader):
    if isinstance(given.source, int):
        return SubjectGroup((loader.counted(Steps(given.source, loader.settings), None),))
"""
CONFTEST = "import steps\nfrom pytest_nnperf.subjects.loading import loaders\nloaders.LOADERS.append(steps.load)\n"
TEST = "def test_model(nnperf): nnperf({})"


@pytest.fixture
def steps(pytester, monkeypatch, tmp_path, request):
    """A repository that tests ten steps. The new kind of subject is an installed package."""
    (tmp_path / "steps_program.py").write_text(PROGRAM)
    (tmp_path / "steps.py").write_text(SUBJECT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loaders, "LOADERS", [])
    connect = sys.modules["pytest_nnperf.measure.worker"]._connect
    repo = request.getfixturevalue("repo")
    monkeypatch.setattr("pytest_nnperf.measure.worker._connect", connect)  # Its program runs in real workers.
    repo.write("conftest.py", CONFTEST)
    repo.project.configure("")
    repo.project.test(TEST.format(10))
    return repo


@pytest.mark.parametrize(("count", "failures"), [(10, []), (12, ["flops", "latency"])])
def test_it_is_timed_in_a_worker_against_a_reference(steps, count, failures):
    steps.project.test(TEST.format(f"{count}, reference=10"))
    assert [name for name, verdict in steps.check().verdicts.items() if verdict == "fail"] == failures
    assert "steps_program" not in sys.modules


def test_it_is_recorded_gated_and_bisected(steps, cli):
    good = steps.record()
    assert steps.check().ret == 0
    steps.commit()
    steps.project.test(TEST.format(20))
    assert steps.check().verdicts["flops"] == "fail"
    culprit = steps.commit()
    steps.commit()
    code, out, errors = cli("bisect", "test_it.py::test_model", "--good", good)
    assert code == 1 and culprit[:10] in out and "latency +100.0%" in out, errors
