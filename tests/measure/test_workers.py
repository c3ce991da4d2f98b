"""Real worker processes: what ends one ends only its test, and none outlives pytest."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.measure import processes, system, worker
from pytest_nnperf.subjects.onnx.subject import load_onnx
from tests import models
from tests.models import make, node
from tests.plugin.test_endings import heed_interrupts, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at processes through /proc")


@pytest.fixture(params=["fork", "spawn"])
def started(request, monkeypatch):
    """The id of each worker that is started."""
    pids, real = [], processes.start

    def start(*arguments, **options):
        process = real(*arguments, **options)
        assert process.is_forked == (request.param == "fork")
        pids.append(process.pid)
        return process

    if request.param == "spawn":
        monkeypatch.setattr(processes, "can_fork", lambda program: False)
    monkeypatch.setattr(processes, "start", start)
    yield pids
    assert pids and not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def endless():
    body = models.loop_body([node("Relu", ["h"], ["next"])])
    return make([node("Loop", ["", "start", "x"], ["y"], body=body)], {"x": [4]}, {"start": np.array(True)})


def very_long():
    """Its trips are known, so counting runs nothing."""
    return models.looping(10**12)


@pytest.mark.quick
def test_a_model_is_timed_and_profiled_in_workers(started):
    result = profile(models.mlp(), device="cpu", runs=3)
    assert result.timing.count == 3 and result.ops[0].kernel


@pytest.mark.parametrize(("measure", "model"), [(analyze, endless), (profile, very_long)], ids=["counting", "timing"])
def test_a_hang_ends_in_a_message(started, monkeypatch, measure, model):
    monkeypatch.setattr(worker, "MIN_TIMEOUT_S", 1.5)
    with pytest.raises(NnperfError, match="did not finish in .* raise max_time"):
        measure(model(), device="cpu", max_time=1)


@pytest.mark.parametrize(
    ("name", "message"), [("SIGSEGV", r"crashed the runtime \(SIGSEGV"), ("SIGKILL", "out of memory")]
)
def test_a_crash_ends_in_a_message_and_the_next_model_runs(started, monkeypatch, name, message):
    real = worker._HostedRunner.run

    def crash(*arguments, **options):
        assert Path(f"/proc/{started[0]}/oom_score_adj").read_text() == "1000\n"
        os.kill(started[0], getattr(signal, name))
        return real(*arguments, **options)

    monkeypatch.setattr(worker._HostedRunner, "run", crash)
    with pytest.raises(NnperfError, match=message):
        profile(very_long(), device="cpu")
    monkeypatch.setattr(worker._HostedRunner, "run", real)
    assert profile(models.mlp(), device="cpu", runs=1).timing


def test_a_model_that_is_using_up_the_memory_is_stopped(started, monkeypatch):
    monkeypatch.setattr(system, "_limits", lambda: [(100 << 20, 1 << 20)])
    with pytest.raises(NnperfError, match="ran out of memory, and was stopped"):
        profile(very_long(), device="cpu")


@pytest.mark.parametrize(
    ("name", "is_short_of_memory", "message"),
    [
        ("SIGSTOP", True, "ran out of memory, and was stopped"),
        ("SIGSTOP", False, "did not finish in"),
        ("SIGKILL", False, "was killed"),
    ],
)
def test_what_stops_a_worker_before_it_opens_the_model_is_told(started, monkeypatch, name, is_short_of_memory, message):
    real = worker.Worker.watch_memory

    def watch_memory(self):
        real(self)  # It has started.
        os.kill(started[-1], getattr(signal, name))
        with monkeypatch.context() as patch:
            patch.setattr(worker, "MIN_TIMEOUT_S", 0.1 if message == "did not finish in" else 60)
            patch.setattr(system, "is_exhausting_memory", lambda pid: is_short_of_memory)
            added = real(self)
        if name == "SIGSTOP":
            os.kill(started[-1], signal.SIGCONT)  # Its late answer is not that of the next request.
        return added

    monkeypatch.setattr(worker.Worker, "watch_memory", watch_memory)
    with pytest.raises(NnperfError, match=message):
        profile(models.mlp(), device="cpu")


def test_an_allocation_that_is_refused_says_so():
    nodes = [node("Expand", ["x", "shape"], ["wide"]), node("ReduceMax", ["wide"], ["y"])]
    with pytest.raises(NnperfError, match="ran out of memory"):
        profile(make(nodes, {"x": [1]}, {"shape": np.array([1 << 24, 1 << 24])}), device="cpu")


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize("forks", [True, False])
def test_no_worker_outlives_pytest(project, name, forks):
    onnx.save(very_long(), "model.onnx")
    if not forks:
        project.test("from pytest_nnperf.measure import processes\nprocesses.can_fork = lambda _: False", "conftest.py")
    command = [sys.executable, "-m", "pytest", "--nnperf"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=heed_interrupts) as run:

        def is_worker(pid):
            return is_running(pid) and Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"

        wait_until(lambda: any(map(is_worker, descendants(run.pid))))
        family = descendants(run.pid)
        run.send_signal(getattr(signal, name))
    wait_until(lambda: not any(map(is_running, family)))


WITH_CHILDREN = """
import os, subprocess, time
def test_model(nnperf):
    if os.getpid() != int(open("first").read()):
        plain, apart = (subprocess.Popen(["sleep", "60"], start_new_session=each).pid for each in (False, True))
        daemon = subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True, text=True)
        open("children", "w").write(f"{plain} {apart} {daemon}")
        time.sleep(60)
    nnperf(int)
"""


@pytest.mark.parametrize("forks", [True, False])
def test_what_a_test_started_in_a_worker_ends_with_a_cancelled_job(project, forks):
    project.test(WITH_CHILDREN)
    if not forks:
        project.test("from pytest_nnperf.measure import processes\nprocesses.can_fork = lambda _: False", "conftest.py")
    command = ["sh", "-c", f"echo $$ > first; exec {sys.executable} -m pytest --nnperf-update"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as job:
        wait_until(lambda: Path("children").exists() and Path("children").read_text())
        os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, Path("children").read_text().split())))


def test_ops_that_may_be_written_in_python_stay_in_this_process(monkeypatch):
    settings = Settings(device="cpu", custom_op_libraries=(__file__,))
    subject, _ = load_onnx(models.mlp(), [None], settings, Path())
    assert not subject.program.in_this_process
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", sys)
    assert subject.program.in_this_process
