"""A subject that is no ONNX model goes through the gate with no change outside its own module."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from pytest_nnperf import compare
from pytest_nnperf.core.results import Op, Result
from pytest_nnperf.subjects import loading
from pytest_nnperf.subjects.base import Program, Recipe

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


class Steps:
    """Takes a millisecond for each step."""

    name, is_call, program = "steps", False, Program("steps_program")
    device = SimpleNamespace(caveat="", name="cpu", is_cpu=True, exclusive=contextlib.nullcontext)

    def __init__(self, steps, settings):
        self.steps, self.settings = steps, settings

    def in_subprocess(self):
        return self

    def check_repeatable(self):
        pass

    def calls_differ(self, counts):
        return False

    def count(self, case, start_worker):
        return Result(self.name, self.steps, 0, 0, 0, 0, (Op("loop", "Loop", macs=self.steps),))

    def open(self, case, worker, *, seed=0, profiling=False):
        return worker.open(Recipe(self, {"steps": self.steps}, lambda failure, text: text, 0))

    def with_op_times(self, counts, trace):
        return counts

    def limits(self, start_worker):
        return None

    def close(self):
        pass


@pytest.mark.parametrize(("steps", "failures"), [(10, []), (12, ["flops", "latency"])])
def test_it_is_counted_timed_in_a_worker_and_judged(tmp_path, monkeypatch, steps, failures):
    (tmp_path / "steps_program.py").write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        loading.Loader, "_graph", lambda self, given: self.counted(Steps(given.source, self.settings), None)
    )
    found = compare(10, steps)
    assert [check.metric for check in found.failures] == failures
    assert "steps_program" not in sys.modules
