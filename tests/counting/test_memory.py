import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from examples import networks
from pytest_nnperf import analyze, profile
from tests import models
from tests.models import make, node, rand

HAS_ARENA_FIGURES = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 28)
needs_arena = pytest.mark.skipif(not HAS_ARENA_FIGURES, reason="onnxruntime reports arena use from 1.28")


def test_a_tensor_lives_from_its_producer_to_its_last_reader():
    nodes = [
        node("Relu", ["x"], ["skip"]),
        node("MatMul", ["skip", "up"], ["wide"]),
        node("Relu", ["wide"], ["active"]),
    ]
    nodes += [node("MatMul", ["active", "down"], ["narrow"]), node("Add", ["narrow", "skip"], ["y"])]
    result = analyze(make(nodes, {"x": [1, 10]}, {"up": rand(10, 100), "down": rand(100, 10)}))
    assert [op.live_bytes // 4 for op in result.ops] == [10, 110, 210, 120, 30]
    assert result.peak_activation_bytes == 840
    assert [(each.name, each.bytes) for each in result.peak_tensors] == [("wide", 400), ("active", 400), ("skip", 40)]


def test_outputs_stay_alive_and_what_comes_from_weights_alone_is_left_out():
    nodes = [node("Relu", ["x"], ["early"]), node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    assert analyze(make(nodes, {"x": [1, 10]}, {"w": rand(20, 10)}, ["early", "y"])).peak_activation_bytes == 120


def test_a_subgraph_keeps_outer_tensors_alive_and_adds_its_own():
    result = analyze(models.branching(), -np.ones((3, 7), "f4"))
    assert result.peak_activation_bytes == 1 + 4 * 3 * (11 + 5)


@needs_arena
@pytest.mark.parametrize(
    ("model", "shape"), [(networks.transformer(), (2, 32, 128)), (models.mlp((64, 512, 128, 8), 16), (16, 64))]
)
def test_liveness_over_the_executed_graph_equals_the_runtimes_own_peak(model, shape, tmp_path):
    options = ort.SessionOptions()
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "ran.onnx"), 3
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    session.run(None, {"x": rand(*shape)})
    events = [
        each for each in json.loads(Path(session.end_profiling()).read_text()) if each["name"].endswith("_kernel_time")
    ]
    used = [int(each["args"]["mem_bytes_requested_in_use"]) for each in events]
    measured = max(used) - (used[0] - int(events[0]["args"]["mem_requested_in_use_delta"]))
    ran = onnx.load(tmp_path / "ran.onnx")
    order = [each["name"].removesuffix("_kernel_time") for each in events]
    ran.graph.node.sort(key=lambda each: order.index(each.name))
    assert analyze(ran, shape).peak_activation_bytes == measured


@needs_arena
def test_the_arena_peak_is_shown_when_timed():
    result = profile(models.mlp(), device="cpu", runs=3)
    assert result.profile.arena_peak_bytes >= 4 * 64 * 4
    assert "arena peak" in result.view("summary")
