"""Choosing devices, and the CUDA and TensorRT paths against a stand-in."""

import json
import os
import tempfile
import threading
from pathlib import Path

import onnxruntime
import pytest

from pytest_nnperf import NnperfError, NnperfWarning, compare, profile
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.measure.machine import machine_key
from pytest_nnperf.subjects.devices import cuda
from pytest_nnperf.subjects.devices.accelerator import accelerator_lock
from pytest_nnperf.subjects.onnx.runtime import devices, providers, session
from tests import models
from tests.runtime import stand_in

pytestmark = pytest.mark.usefixtures("fresh_devices")


@pytest.fixture
def gpu(monkeypatch, no_workers):
    return stand_in.Gpu(monkeypatch)


@pytest.fixture
def cpu_wheel(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [stand_in.CPU])
    monkeypatch.setattr(providers, "plugin_libraries", dict)
    monkeypatch.setattr(providers, "_installed_builds", list)


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("cuda", "--force-reinstall --no-deps onnxruntime-gpu"),
        ("CUDAExecutionProvider", '"onnxruntime-gpu.cuda,cudnn."'),
        ("dml", "onnxruntime-directml"),
        ("webgpu", "onnxruntime-ep-webgpu"),
    ],
)
def test_an_absent_device_names_the_package_to_install(cpu_wheel, name, package):
    with pytest.raises(NnperfError, match=f"pip install {package}"):
        profile(models.mlp(), device=name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cdua", "Did you mean 'cuda'"), ("cuda:x", "Unknown device"), ("cpu:1", "takes no device index")],
)
def test_a_misspelt_device(name, message):
    with pytest.raises(NnperfError, match=message):
        devices.choose(name)


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_build_overwritten_by_the_cpu_wheel(cpu_wheel, monkeypatch, name):
    monkeypatch.setattr(providers, "_installed_builds", lambda: ["onnxruntime-gpu"])
    with pytest.raises(
        NnperfError, match="overwritten it. Run: pip install .* && pip install --force-reinstall --no-deps"
    ):
        devices.choose(name)
    assert devices.choose("cpu").is_cpu


def test_auto_takes_cuda_and_not_the_provider_that_compiles(gpu):
    assert profile(models.mlp()).timing.device == "cuda"


def test_a_listed_device_that_does_not_start_is_passed_over_by_auto_and_is_an_error_by_name(gpu, monkeypatch, cli):
    monkeypatch.setattr(providers, "plugin_libraries", dict)
    gpu.starts = False
    with pytest.warns(NnperfWarning, match="took the CPU.*libcudnn.so.9: cannot open"):
        assert profile(models.mlp()).timing.device == "cpu"
    with pytest.raises(NnperfError, match="fell back to the CPU.*onnxruntime-gpu"):
        devices.choose("cuda")
    assert "fell back to the CPU" in " ".join(cli("devices")[1].split())


def test_timing_waits_for_the_device_after_warm_up_and_reports_transfers_apart(gpu):
    timing = profile(models.mlp(), device="cuda:1", provider_options={"use_tf32": False}).timing
    assert (timing.min_s, timing.max_s, timing.transfer_s) == pytest.approx(
        (stand_in.WORK_S, stand_in.WORK_S, stand_in.COPY_S)
    )
    assert timing.device == "cuda:1" and timing.first_run_s >= 1
    timed = gpu.sessions[1]
    assert (timed.options, timed.binding.outputs) == ({"device_id": "1", "use_tf32": "0"}, {"y": ("cuda", 1)})
    with pytest.raises(NnperfError, match="'cuda:2' cannot be used"):
        devices.choose("cuda:2")


def test_kernel_events_give_accelerator_time_per_op(gpu):
    gpu.has_cupti = True
    result = profile(models.mlp(), device="cuda", optimization="none")
    for op in result.ops:
        assert op.accelerator_time_s == pytest.approx(stand_in.KERNEL_US / 1e6)
        assert op.time_s == op.cpu_time_s + op.accelerator_time_s
    lanes = {
        each["args"]["name"] for each in json.loads(result.view(format="trace"))["traceEvents"] if each["ph"] == "M"
    }
    assert lanes >= {"model: cuda", "host thread 0", "device queue"}


def test_without_kernel_events_accelerator_time_is_unknown_and_not_zero(gpu):
    result = profile(models.mlp(), device="cuda")
    assert {(op.time_s, op.accelerator_time_s) for op in result.ops} == {(None, None)}
    assert json.loads(result.view("op", format="json"))["tables"][0]["total"]["accelerator_time"] is None


def test_ops_left_on_the_cpu_get_advice(gpu):
    gpu.has_cupti, gpu.on_cpu = True, {"Relu"}
    assert "2 ops left on the CPU (Relu)" in profile(models.mlp(), device="cuda", optimization="none").view()


def test_a_change_in_placement_alone_is_in_the_diff(gpu):
    before = profile(models.mlp(), device="cuda", optimization="none")
    gpu.on_cpu = {"Relu"}
    found = compare(before, profile(models.mlp(), device="cuda", optimization="none"))
    assert [each.op_type for each in found.op_diff] == ["Relu", "Relu"]
    assert "device cuda -> cpu" in found.view()


def test_engines_are_cached_between_rounds_and_never_shared_between_models(gpu):
    found = compare(models.mlp(), models.mlp(seed=1), device="tensorrt")
    folders = [each.options["trt_engine_cache_path"] for each in gpu.sessions[1:]]
    shared = [each for each in folders if each.endswith("engines")]  # `compile_time` starts with empty ones.
    assert found.passed and len(shared) >= 4 and len(set(shared)) == 2 and len(set(folders)) == 4
    assert {op.time_s for op in found.new.ops} == {None}


def test_pytest_warns_once_that_auto_took_the_cpu(project, gpu, monkeypatch):
    monkeypatch.setattr(providers, "plugin_libraries", dict)
    gpu.starts = False
    project.test("def test_a(nnperf): nnperf('model.onnx')\ndef test_b(nnperf): nnperf('model.onnx')")
    result = project.run("--nnperf", "--nnperf-device=auto", "--nnperf-baseline=false", "--nnperf-runs=2", "-Werror")
    assert (result.ret, result.words.count("libcudnn.so.9")) == (0, 1)


def test_auto_says_when_migraphx_is_there_and_amd_builds_come_from_amd(cpu_wheel, monkeypatch):
    with pytest.raises(NnperfError, match="rocm.docs.amd.com") as caught:
        devices.choose("rocm")
    assert "pip install" not in str(caught.value)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["MIGraphXExecutionProvider", stand_in.CPU])
    assert 'set device="migraphx"' in devices.choose("auto").caveat


def test_the_probe_needs_the_library_of_convolutions():
    assert b"Conv" in devices._probe()


def test_tensorrt_leaves_its_other_nodes_on_its_own_gpu(gpu):
    profile(models.mlp(), device="tensorrt:1")
    assert [each.get("device_id") for each in gpu.sessions[-1].every_option] == ["1", "1", None]


def test_a_sequence_is_not_bound_to_the_device(gpu):
    model = models.make([models.node("SplitToSequence", ["x"], ["y"])], {"x": [2, 3]})
    assert profile(model, device="cuda").timing.min_s == pytest.approx(stand_in.WORK_S + stand_in.COPY_S)


def test_directml_binds_to_its_one_number_and_keeps_its_fusion(gpu, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["DmlExecutionProvider", stand_in.CPU])
    two = models.make([models.node("Relu", ["x"], [name]) for name in "yz"], {"x": [2]}, outputs=["y", "z"])
    profile(two, device="dml:1")
    assert gpu.sessions[1].options == {"device_id": "1"} and gpu.sessions[1].binding.outputs["z"] == ("dml", 0)
    assert not devices.choose("dml:1").saves_graph


def test_the_machine_key_names_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "gpu_name", lambda index: f"Card {index}")
    assert "cuda:1 Card 1" in machine_key(devices.choose("cuda:1"), Settings())


def test_another_interpreter_is_not_given_our_plugin(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "plugin_libraries", dict)
    (tmp_path / "m.onnx").write_bytes(models.mlp().SerializeToString())
    spec = session.SessionSpec(
        str(tmp_path / "m.onnx"), providers=[stand_in.CUDA], plugin_library="ours.so", is_another_python=True
    )
    session.Session(spec, {})
    assert gpu.sessions[-1].providers == [stand_in.CUDA]


@pytest.mark.skipif(os.name != "posix", reason="each user has their own temporary folder")
def test_the_lock_needs_only_to_read_another_users_file_and_excludes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path(tmp_path, "nnperf-accelerator-0.lock").touch()
    real, order = os.open, []

    def as_another_user(path, flags, *more):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError(13, "Permission denied")
        return real(path, flags, *more)

    def second():
        with accelerator_lock("0"):
            order.append("second")

    monkeypatch.setattr(os, "open", as_another_user)
    with accelerator_lock("0"):
        (waiting := threading.Thread(target=second)).start()
        waiting.join(0.2)
        order.append("first")
    waiting.join()
    assert order == ["first", "second"]
