"""Which cores a round's threads run on."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pytest_nnperf.core.cores import usable_cores
from pytest_nnperf.measure import paired, system, worker
from pytest_nnperf.subjects.runners import Sample

WITH_A_THREAD = "import threading; threading.Timer(60, print).start(); print(flush=True)"


@pytest.mark.skipif(sys.platform != "linux" or len(usable_cores()) < 2, reason="needs two cores of Linux")
@pytest.mark.parametrize("is_reserved", [False, True])
def test_a_reserved_core_has_only_the_main_thread_until_the_round_ends(is_reserved):
    every, core = set(usable_cores()), usable_cores()[0]
    with subprocess.Popen([sys.executable, "-c", WITH_A_THREAD], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            (other,) = set(system.threads(process.pid)) - {process.pid}
            with contextlib.ExitStack() as stack:
                worker.share_a_core([SimpleNamespace(pid=process.pid)], core, stack, is_reserved=is_reserved)
                assert os.sched_getaffinity(process.pid) == {core}
                assert os.sched_getaffinity(other) == (every - {core} if is_reserved else every)
            assert os.sched_getaffinity(process.pid) == os.sched_getaffinity(other) == every
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("wall_us", "own_us", "helpers_us", "hands_over"),
    [(120, 40, 80, True), (120, 120, 0, False), (120, 40, 200, False), (5000, 40, 4900, False)],
    ids=["one helper", "no helper", "helpers in parallel", "a long call"],
)
def test_only_a_short_call_with_one_helper_gets_a_core_to_itself(wall_us, own_us, helpers_us, hands_over):
    typical = Sample(wall_us / 1e6, own_us / 1e6, helpers_s=helpers_us / 1e6)
    assert paired._hands_over([Sample(1.0, 1.0), typical, typical]) == hands_over
