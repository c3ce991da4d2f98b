"""A made-up asynchronous framework is counted, waited for and gated with no change to the package."""

import pytest

from pytest_nnperf.subjects.call import frameworks
from tests.conftest import checks

LIBRARY = """
'''Its one op returns at once, and takes a millisecond for each row when it is waited for.'''
import time
__version__ = "1.2"

class Tensor:
    def __init__(self, rows):
        self.rows = rows
    def wait(self):
        time.sleep(self.rows / 1000)

def launch(rows):
    return Tensor(rows)
"""
CONFTEST = """
import sys
from unittest import mock
from pytest_nnperf import Op
from pytest_nnperf.subjects.call import frameworks
from pytest_nnperf.subjects.frameworks.interface import Framework

class Lazy(Framework):
    name = "lazy"

    def watching(self, recording, call):
        launch = sys.modules["lazy"].launch
        def watched(rows):
            return recording.run_op("lazy", Op("", "launch", macs=100 * rows), lambda: launch(rows))
        return mock.patch("lazy.launch", watched)

    def waiter(self, devices):
        return lambda result: result and result.wait()

    def describe(self, value):
        return ("float32", (value.rows,)) if isinstance(value, sys.modules["lazy"].Tensor) else None

    def to_numpy(self, tensor):
        return [1.0] * tensor.rows

frameworks.register(Lazy())
"""


def test_it_is_counted_waited_for_and_gated(repo, monkeypatch):
    monkeypatch.setattr(frameworks, "REGISTRY", dict(frameworks.REGISTRY))
    repo.write("lazy.py", LIBRARY)
    repo.write("conftest.py", CONFTEST)
    repo.write("lib.py", "import lazy\ndef answer():\n    return lazy.launch(2)\n")
    repo.project.configure("max_time = '0.1 s'")
    repo.record()
    repo.write("lib.py", "import lazy\ndef answer():\n    return lazy.launch(40)\n")
    result = repo.check()
    new = result.tests[0]["result"]
    assert (new["macs"], new["outputs"][0]["shape"], new["timing"]["runtime"]) == (4000, [40], "lazy 1.2")
    assert new["timing"]["min_s"] >= 0.04
    assert (checks(result)["flops"]["ratio"], result.verdicts["latency"]) == (pytest.approx(20), "fail")
