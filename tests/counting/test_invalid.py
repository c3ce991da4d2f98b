"""A graph that the runtime would refuse is never counted."""

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze
from tests import models
from tests.models import MICROSOFT, make, node, rand


def one(op_type, shape, *stored, **attributes):
    stored = {f"s{at}": rand(*each) if isinstance(each, tuple) else each for at, each in enumerate(stored)}
    return make([node(op_type, ["x", *stored], ["y"], **attributes)], {"x": shape}, stored)


INVALID = {
    "shorter than the kernel": one("Conv", [1, 1, 400], (4, 1, 512), strides=[160]),
    "shorter than the dilated kernel": one("Conv", [1, 1, 8], (4, 1, 3), dilations=[4], strides=[4]),
    "a bias of another size": one("Conv", [1, 2, 8], (4, 2, 3), (5,)),
    "filters that make no groups": one("Conv", [1, 4, 8], (3, 2, 3), group=2),
    "another kernel_shape": one("Conv", [1, 2, 8], (4, 2, 3), kernel_shape=[2]),
    "weights of another type": one("Conv", [1, 2, 8], rand(4, 2, 3, dtype="f2")),
    "transposed, of other channels": one("ConvTranspose", [1, 3, 8], (2, 4, 3)),
    "Gemm of other features": one("Gemm", [2, 3], (4, 5)),
    "Gemm with another bias": one("Gemm", [2, 4], (4, 5), (3,)),
    "MatMul of other features": one("MatMul", [2, 3], (4, 5)),
    "Einsum of other features": one("Einsum", [2, 3], (4, 5), equation="ij,jk->ik"),
    "a norm of other channels": one("BatchNormalization", [1, 3, 4], (2,), (2,), (2,), (2,)),
    "a norm of another width": one("LayerNormalization", [2, 6], (4,)),
    "an LSTM of another state": one("LSTM", [5, 2, 3], (1, 16, 3), (1, 16, 2), hidden_size=4),
    "a GRU with an LSTM's gates": one("GRU", [5, 2, 3], (1, 16, 3), (1, 16, 4), hidden_size=4),
    "Reshape to another size": one("Reshape", [2, 3], np.array([4, 2])),
    "a sum that does not broadcast": one("Add", [2, 3], (4,)),
    "a sum of two types": one("Add", [2, 3], np.ones(3, "i8")),
    "Concat of other sizes": one("Concat", [2, 3], (3, 4), axis=0),
    "packed, of other features": one(
        "MatMulNBits", [1, 48], np.ones((4, 1, 16), "u1"), (4,), domain=MICROSOFT, K=32, N=4, bits=4, block_size=32
    ),
}


@pytest.mark.parametrize("name", INVALID)
def test_it_is_refused_as_the_runtime_refuses_it(name, no_workers):
    model = INVALID[name]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        models.run(model, {"x": rand(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim))})
    with pytest.raises(NnperfError, match="does not fit its inputs"):
        analyze(model)


def audio(mels=None):
    if mels:
        nodes = [node("Conv", ["x", "w"], ["t"], strides=[2], pads=[1, 1]), node("Add", ["t", "positions"], ["y"])]
        return make(nodes, {"x": ["batch", "bands", "frames"]}, {"w": rand(4, mels, 3), "positions": rand(4, 1500)})
    nodes = [node("Conv", ["x", "w"], ["t"], strides=[160]), node("Conv", ["t", "v"], ["y"], strides=[2])]
    return make(nodes, {"x": ["batch", 1, "samples"]}, {"w": rand(4, 1, 400), "v": rand(4, 4, 9)})


def test_the_axis_that_is_too_small_is_named(no_workers):
    with pytest.raises(NnperfError, match="The axis 'samples' is too small at 1000. Try 16000."):
        analyze(audio(), dims={"samples": 1000})


@pytest.mark.parametrize("mels", [None, 80, 41])
def test_the_sizes_to_paste_work(project, cli, mels):
    project.save(audio(mels))
    out = cli("inspect", "model.onnx")[1]
    project.test(out[out.index("def test_") :])
    assert project.run().ret == 0
    with pytest.raises(NnperfError) as caught:
        analyze(audio(mels))
    assert analyze(audio(mels), dims=eval(str(caught.value).partition("dims=")[2].partition("\n")[0])).macs


def test_a_fused_convolution_in_nhwc_keeps_its_weights_channels_first():
    assert analyze(one("NhwcFusedConv", [1, 8, 8, 4], (6, 4, 3, 3), domain=MICROSOFT)).macs == 6 * 6 * 6 * 4 * 9


def test_each_layer_of_quantised_experts_has_its_own_bits():
    stored = {"fc1": np.ones((2, 16, 8), "u1"), "s1": rand(2, 16), "fc2": np.ones((2, 8, 4), "u1"), "s2": rand(2, 8)}
    inputs = ["x", "router", "fc1", "s1", "", "fc2", "s2"]
    experts = node("QMoE", inputs, ["y"], domain=MICROSOFT, k=1, fc1_expert_weight_bits=8, fc2_expert_weight_bits=2)
    result = analyze(make([experts], {"x": [3, 8], "router": [3, 2]}, stored))
    assert (result.macs, result.params) == (3 * 2 * 8 * 16, 2 * 2 * 8 * 16)


def test_an_axis_that_is_too_large_is_told_the_largest_size_that_works():
    nodes = [
        node("Shape", ["x"], ["length"], end=1),
        node("Slice", ["positions", "zero", "length"], ["own"]),
        node("Add", ["x", "own"], ["y"]),
    ]
    model = make(nodes, {"x": ["tokens", 4]}, {"positions": rand(77, 4), "zero": np.int64([0])})
    with pytest.raises(NnperfError, match="The axis 'tokens' is too large at 128. Try 77."):
        analyze(model, dims={"tokens": 128})
