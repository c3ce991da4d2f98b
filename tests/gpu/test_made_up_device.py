"""The gate on a made-up asynchronous device, and on stand-ins for CUDA's driver and NVML."""

import itertools
import os
import tempfile
import time
from types import SimpleNamespace

import onnxruntime
import pynvml
import pytest

from pytest_nnperf import NnperfError, profile
from pytest_nnperf.subjects.call import frameworks
from pytest_nnperf.subjects.call.interface import CallDevice
from pytest_nnperf.subjects.devices import accelerator, cuda
from tests import models
from tests.conftest import checks
from tests.repos import TWO_ROUNDS

LIBRARY = """
'''Launches return at once, and run no op. Its memory is shared by all processes, through files in TOY_MEMORY.'''
import _thread, os, pathlib, time
__version__, queued_s, held = "1", 0.0, {}

def launch(seconds):
    global queued_s
    queued_s += seconds

def synchronize():
    global queued_s
    time.sleep(queued_s)
    queued_s = 0.0

def allocate(name, mebibytes):
    held[name] = mebibytes << 20
    folder = pathlib.Path(os.environ["TOY_MEMORY"])
    if os.getpid() != int(os.environ["TOY_OWNER"]):
        _thread.start_new_thread(time.sleep, (60,))  # A real driver has threads too.
        os.makedirs(folder / str(os.getpid()) / str(mebibytes), exist_ok=True)
        if sum(int(each.name) for each in folder.glob("*/*") if os.path.exists(f"/proc/{each.parent.name}")) > 1000:
            raise MemoryError("the toy device is out of memory")
"""
CONFTEST = """
import contextlib, sys
from pytest_nnperf.core.results import LiveTensor
from pytest_nnperf.subjects.base import DeviceMemory
from pytest_nnperf.subjects.call import frameworks
from pytest_nnperf.subjects.frameworks.interface import Framework

class Toy(Framework):
    name = "toy"
    def watching(self, recording, call):
        return contextlib.nullcontext()
    def started_devices(self):
        return ["toy"]
    def waiter(self, devices):
        return lambda result: sys.modules["toy"].synchronize()
    def device_memory(self, device):
        held = sys.modules["toy"].held
        return DeviceMemory(sum(held.values()), [LiveTensor(name, name, (size,), size) for name, size in held.items()])

frameworks.register(Toy())
"""
MODEL = "import toy\ntoy.allocate('cache', {})\ndef answer(): toy.launch({})\n"


@pytest.fixture
def toy(repo, monkeypatch):
    monkeypatch.setattr(frameworks, "REGISTRY", dict(frameworks.REGISTRY))
    if not os.path.isdir("/dev/shm"):
        pytest.skip("the toy keeps its memory under /dev, where any side may write to a device")
    memory = tempfile.TemporaryDirectory(dir="/dev/shm")
    monkeypatch.setenv("TOY_MEMORY", memory.name)
    monkeypatch.setenv("TOY_OWNER", str(os.getpid()))
    repo.write("toy.py", LIBRARY)
    repo.write("conftest.py", CONFTEST)
    repo.project.configure(f"{TWO_ROUNDS}\nwarmup = 1")
    with memory:
        yield repo


def test_work_that_no_op_launches_is_waited_for_and_sides_that_do_not_fit_together_run_in_turn(toy):
    toy.write("lib.py", MODEL.format(600, 0.001))
    toy.record()
    toy.write("lib.py", MODEL.format(600, 0.03))
    result = toy.check()
    assert (result.verdicts["latency"], result.verdicts["peak_device_bytes"]) == ("fail", "pass"), result.text
    timing = result.tests[0]["result"]["timing"]
    assert timing["device"] == "toy" and timing["min_s"] >= 0.03
    assert "do not fit on the device together" in result.words


def test_more_device_memory_fails_with_the_tensor_and_so_does_a_budget(toy):
    toy.project.configure("runs = 2\ntolerance = { latency = 'off' }")
    toy.write("lib.py", MODEL.format(100, 0))
    toy.record()
    toy.write("lib.py", MODEL.format(300, 0))
    result = toy.check()
    assert (result.verdicts["peak_device_bytes"], checks(result)["peak_device_bytes"]["ratio"]) == ("fail", 3)
    assert "cache 200 MiB" in result.words
    for limit, verdict in (("300 MiB", "pass"), ("299 MiB", "fail")):
        marker = f"@pytest.mark.device_memory_budget('{limit}')"
        toy.project.test(f"import lib\n{marker}\ndef test_model(nnperf): nnperf(lib.answer, baseline=False)")
        assert toy.check().verdicts["peak_device_bytes"] == verdict


def test_a_device_memory_budget_on_a_cpu_is_not_compared(project):
    project.test(
        "@pytest.mark.device_memory_budget('1 B')\ndef test_model(nnperf): nnperf('model.onnx', baseline=False)"
    )
    assert "no accelerator" in checks(project.check())["peak_device_bytes"]["unmeasured"]


@pytest.mark.parametrize(
    ("state", "answers", "verdict", "words"),
    [
        ("is_throttled", [True, True], "pass", "lowered its clock in 2 rounds"),
        ("is_throttled", [True] * 99, "inconclusive", "kept lowering its clock"),
        ("is_used_by_others", [False, True], "inconclusive", "another process was using the device"),
    ],
)
def test_throttled_rounds_are_left_out_and_a_shared_device_gives_no_verdict(
    project, monkeypatch, state, answers, verdict, words
):
    project.record_or_copy()
    project.save(models.mlp(seed=1))
    pending = iter(answers)
    monkeypatch.setattr(accelerator.Accelerator, state, lambda self: next(pending, False))
    result = project.check()
    assert result.verdicts["latency"] == verdict and words in result.words
    assert not checks(result)["latency"]["unmeasured"]


class Driver:
    """Two GPUs, of which the second has been started."""

    def __init__(self):
        self.queued_s, self.error, self.stack = 0.0, 0, []

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 2

    def cuDevicePrimaryCtxGetState(self, index, flags, is_active):
        is_active._obj.value = index == 1

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetUuid(self, found, device):
        found.raw = bytes([device.value]) * 16

    def cuCtxSynchronize(self):
        time.sleep(self.queued_s)
        self.queued_s = 0.0
        return self.error


@pytest.fixture
def driver(monkeypatch):
    found = Driver()
    monkeypatch.setattr(cuda, "_driver", lambda: found)
    monkeypatch.setattr(cuda, "is_loaded", lambda: True)
    monkeypatch.setattr(accelerator, "_nvml", lambda gpu: None)
    return found


def test_a_kernel_of_any_cuda_library_is_waited_for_and_its_failure_is_the_calls(driver):
    def launch():
        driver.queued_s += 0.01

    timing = profile(launch, runs=2).timing
    assert timing.device == "cuda:1" and timing.min_s >= 0.01
    driver.error = 700
    with pytest.raises(NnperfError, match="launch raised RuntimeError: a kernel failed with CUDA error 700"):
        profile(launch, runs=2)


def test_a_call_with_ops_on_the_cpu_stays_there_although_a_gpu_has_been_started(driver):
    graph = models.make([models.node("Relu", ["x"], ["y"], "relu")], {"x": [4]})
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    assert profile(lambda: session.run(None, {"x": models.rand(4)}), runs=2).timing.device == "cpu"


def test_the_lock_goes_by_the_devices_identity(monkeypatch, request):
    def identity(name, visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return CallDevice(name).identity()

    assert identity("xpu", "1") == identity("xpu:1", "0, 1") != identity("xpu", "0")
    request.getfixturevalue("driver")
    assert identity("cuda:1", "") == identity("tensorrt:1", "") == "GPU-01010101-0101-0101-0101-010101010101"


@pytest.mark.parametrize(
    ("reasons", "loads", "expected"),
    [
        (0, [99, 40, 0], (False, False)),
        (0x1, [0], (False, False)),
        (0x4, [0], (False, False)),
        (0x4, [80], (False, True)),
        (0x20, [0], (True, False)),
    ],
    ids=["our own work fades", "idle", "a steady power cap", "a neighbour that a container hides", "hot"],
)
def test_what_nvml_shows(driver, monkeypatch, reasons, loads, expected):
    answers = {
        "CurrentClocksThrottleReasons": reasons,
        "ClockInfo": 1000,
        "DefaultApplicationsClock": 1980,
        "ComputeRunningProcesses": [0],
        "MemoryInfo": SimpleNamespace(used=5),
    }
    readings = (SimpleNamespace(gpu=load) for load in itertools.chain(loads, itertools.repeat(loads[-1])))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda gpu: next(readings))
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(accelerator, "_nvml", lambda gpu: (pynvml, gpu))
    monkeypatch.setattr(accelerator, "_UTILISATION_LAG_S", 0 if loads[-1] else 60)
    device = CallDevice("cuda:1")
    assert (device.is_throttled(), device.is_used_by_others(), device.used_bytes()) == (*expected, 5)
