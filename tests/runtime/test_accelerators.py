"""Real providers: WebGPU, on a software Vulkan driver if need be, and CUDA wherever there is a GPU."""

import json
import subprocess
import sys

import onnxruntime
import pytest

from pytest_nnperf import NnperfError, compare, profile
from pytest_nnperf.subjects.onnx.runtime import devices
from tests import models, needs
from tests.conftest import GIVEN_DEVICE_LIMITS
from tests.models import make, node, rand

pytestmark = pytest.mark.slow
GIVES_DEVICE_EVENTS = onnxruntime.package_name == "onnxruntime-webgpu"


@pytest.fixture(params=["webgpu", "cuda"])
def device(request):
    try:
        return devices.choose(request.param).name
    except NnperfError as error:
        (needs.lacking if request.param == "webgpu" else pytest.skip)(str(error))


def is_hardware(device):
    return device == "cuda" or bool(devices.choose(device).hardware())


def scale(device):
    """A matrix size that keeps the device busy for many times the cost of a call."""
    return 4096 if is_hardware(device) else 192


def test_the_whole_gate_with_a_baseline_recorded_on_the_cpu(project, device):
    """A software driver takes a second to compile each session, so it gets a slowdown that two rounds decide."""
    on_hardware = 4096, (2048,), (16384,), 45
    side, old_widths, new_widths, max_time = on_hardware if is_hardware(device) else (32, (8,), (640, 640), 1)
    project.save(models.mlp((side, *old_widths), side))
    project.record()
    project.test(GIVEN_DEVICE_LIMITS, "conftest.py")
    project.configure(f"tolerance = {{ latency = '60%' }}\nmax_time = {max_time}")
    for flag in ("--nnperf", "--nnperf-update"):
        result = project.check(flag, f"--nnperf-device={device}", in_subprocess=True)
        assert (result.ret, result.verdicts["latency"], result.tests[0]["result"]["timing"]["device"]) == (
            0,
            "pass",
            device,
        )
    assert len(json.loads(project.baseline.read_text())["times"]) == 1
    project.save(models.mlp((side, *new_widths), side))
    result = project.check(f"--nnperf-device={device}", in_subprocess=True)
    assert (result.ret, result.verdicts["latency"], result.tests[0]["op_diff"][0]["op_type"]) == (1, "fail", "MatMul")


def reduced_product(side):
    """Its output is one number, so that no copy can stand in for the wait."""
    nodes = [node("MatMul", ["x", "w"], ["t"], "product"), node("Slice", ["t", "zero", "one"], ["y"], "corner")]
    return make(nodes, {"x": [side, side]}, {"w": rand(side, side), "zero": [0, 0], "one": [1, 1]}, opset=17)


def test_a_slow_matmul_is_not_timed_as_a_fast_enqueue(device):
    fast, slow = (profile(reduced_product(side), device=device) for side in (8, scale(device)))
    assert slow.timing.median_s > 4 * fast.timing.median_s
    assert slow.timing.transfer_s is not None
    assert any("device memory" in note for note in slow.notes)
    product = slow.ops[0]
    assert product.device == device
    if device == "webgpu" and GIVES_DEVICE_EVENTS:
        assert product.accelerator_time_s > 0.25 * slow.timing.min_s > product.cpu_time_s
        assert product.time_s == product.accelerator_time_s + product.cpu_time_s
    elif product.accelerator_time_s is None:
        assert product.time_s is None and "accelerator time per op is unknown" in slow.view("op", width=200)
    else:
        assert product.accelerator_time_s > 0


def with_middle(op_type):
    nodes = [
        node("MatMul", ["x", "w"], ["t"], "first"),
        node(op_type, ["t"], ["m"], "middle"),
        node("Neg", ["m"], ["y"], "last"),
    ]
    return make(nodes, {"x": [2, 4, 8]}, {"w": rand(8, 4)})


def test_nodes_left_on_the_cpu_and_their_copies_are_listed_and_show_in_the_diff(device):
    found = compare(with_middle("Relu"), with_middle("Det"), device=device, tolerance={"latency": "off"})
    assert {op.name: op.device for op in found.new.ops} == {"first": device, "middle": "cpu", "last": device}
    assert {each.op_type for each in found.op_diff if each.change == "added"} >= {"Det", "MemcpyToHost"}
    assert f"1 op ran on the CPU, not on {device}: middle" in found.view()


def test_a_model_that_falls_back_to_the_cpu_entirely_is_an_error(device):
    with pytest.raises(NnperfError, match="fell back to the CPU"):
        profile(make([node("Det", ["x"], ["y"])], {"x": [4, 4]}), device=device)


def test_auto_never_takes_a_software_adapter(device, cli):
    assert devices.choose("auto").name != "webgpu" or devices.choose("webgpu").hardware()
    rows = json.loads(cli("devices", "--format", "json")[1])["tables"][0]["rows"]
    assert {row["name"]: row["works"] for row in rows}[device] == "yes"


def test_two_processes_do_not_hold_one_accelerator_at_once(device):
    attempt = (
        "import filelock, tempfile; filelock.FileLock(tempfile.gettempdir() + '/nnperf-accelerator-0.lock').acquire(0)"
    )
    with devices.choose(device).exclusive():
        assert b"Timeout" in subprocess.run([sys.executable, "-c", attempt], capture_output=True).stderr
