"""A real provider that compiles the model. It takes the place of onnxruntime, so `make test-openvino` runs these."""

import json

import onnxruntime
import pytest

from pytest_nnperf import compare, profile
from pytest_nnperf.subjects.onnx.runtime import devices
from tests import models

if "OpenVINOExecutionProvider" not in onnxruntime.get_available_providers():
    assert "openvino" not in onnxruntime.__file__, "another install has written over onnxruntime-openvino"
    pytest.skip("this environment has another onnxruntime", allow_module_level=True)

MODEL = models.mlp((256, 256, 256), batch=64)


def test_it_is_used_only_by_name():
    assert devices.choose("auto").is_cpu and devices.choose("openvino").compiles


def test_a_model_does_not_differ_from_itself():
    found = compare(MODEL, MODEL, device="openvino", tolerance={"latency": "off", "peak_rss_bytes": "off"})
    assert found.op_diff == () and found.old.profile.kernels == found.new.profile.kernels


def test_its_one_kernel_has_all_the_time():
    result = profile(MODEL, device="openvino")
    (kernel,) = (row for row in result.rows if row.kernel)
    assert kernel.time_s > 0 and all(op.time_s is None for op in result.ops)
    first = json.loads(result.view("op", format="json"))["tables"][0]["rows"][0]
    assert (first["name"], first["share"]) == (kernel.name, 1)


def test_threads_reach_it(no_workers, monkeypatch):
    options, real = [], onnxruntime.InferenceSession

    def opening(*arguments, **keywords):
        options.append(keywords["provider_options"][0])
        return real(*arguments, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", opening)
    profile(MODEL, device="openvino", threads=2)
    assert options[-1]["num_of_threads"] == "2"


def test_a_far_slower_model_fails():
    slower = models.mlp((256, 8192, 256), batch=64)
    found = compare(
        MODEL, slower, device="openvino", max_time=60, tolerance={"startup": "off", "peak_rss_bytes": "off"}
    )
    assert "latency" in [check.metric for check in found.failures] and found.op_diff[0].op_type == "MatMul"
