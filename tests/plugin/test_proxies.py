"""A proxy yields to the measurement."""

import numpy as np
import onnxruntime as ort
import pytest

from pytest_nnperf import profile
from tests.baseline.test_twins import save_quantised
from tests.conftest import checks
from tests.models import make, node, rand


def test_a_quantised_model_that_is_no_slower_passes_though_it_has_more_elementwise_work(project):
    project.record_or_copy()
    save_quantised(project.path / "model.onnx", static=True)
    result = project.check("--nnperf-tolerance=peak_activation_bytes=off")
    assert result.ret == 0 and checks(result)["elementwise_flops"]["ratio"] > 2
    assert "more elementwise FLOPs, but the model is no slower" in result.words


@pytest.mark.parametrize(
    ("slowdown", "flags"),
    [(2, []), (1, ["--nnperf-tolerance=elementwise_flops=1%"]), (1, ["--nnperf-tolerance=latency=off"])],
)
def test_elementwise_work_fails_if_it_is_slower_or_named_or_not_timed(project, clock, slowdown, flags):
    project.record_or_copy()
    save_quantised(project.path / "model.onnx", static=True)
    clock.seconds = lambda spec: 1e-3 * (slowdown if spec.model == str(project.path / "model.onnx") else 1)
    assert project.check(*flags).verdicts["elementwise_flops"] == "fail"


def gelu(written_out):
    """The runtime fuses the written-out form into the other."""
    nodes = [node("Gelu", ["x"], ["y"])]
    if written_out:
        nodes = [node("Div", ["x", "root"], ["d"]), node("Erf", ["d"], ["e"]), node("Add", ["e", "one"], ["a"])]
        nodes += [node("Mul", ["x", "a"], ["m"]), node("Mul", ["m", "half"], ["y"])]
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    return make(nodes, {"x": [64, 256]}, constants if written_out else {})


def reports_its_arena():
    return tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 28)


@pytest.mark.skipif(not reports_its_arena(), reason="the arena's peak came with onnxruntime 1.28")
def test_counted_activations_yield_to_the_runtimes_own_peak(project):
    project.save(gelu(False))
    project.record()
    project.save(gelu(True))
    result = project.check()
    assert result.ret == 0 and checks(result)["peak_activation_bytes"]["ratio"] == 2
    assert project.check("--nnperf-tolerance=peak_activation_bytes=1%").ret == 1
    project.save(make([node("Sin", ["x"], ["s"]), node("Tile", ["s", "n"], ["y"])], {"x": [64, 256]}, {"n": [4, 1]}))
    assert project.check().verdicts["peak_activation_bytes"] == "fail"


@pytest.mark.skipif(not reports_its_arena(), reason="the arena's peak came with onnxruntime 1.28")
def test_the_arenas_peak_includes_the_first_ops_scratch(clock):
    up = node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2], pads=[3] * 4)
    result = profile(make([up], {"x": [1, 16, 32, 32]}, {"w": rand(16, 16, 8, 8)}), device="cpu", runs=1)
    assert result.profile.arena_peak_bytes > 16 * 8 * 8 * 32 * 32 * 4
