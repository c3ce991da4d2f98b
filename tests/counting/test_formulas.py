"""Closed-form counts."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from examples import networks
from pytest_nnperf import analyze
from tests.models import info, make, node, rand


def one(op_type, x, *weights, outputs=("y",), opset=20, settings=None, **attributes):
    stored = {f"w{index}": rand(*shape) for index, shape in enumerate(weights)}
    model = make([node(op_type, ["x", *stored], outputs, **attributes)], {"x": x}, stored, outputs, opset)
    return analyze(model, **settings or {})


def test_flops_are_twice_the_macs_and_a_bias_is_elementwise():
    result = one("Conv", [2, 3, 7, 9], (5, 3, 3, 3), (5,), pads=[1] * 4)
    assert (result.macs, result.flops) == (2 * 5 * 63 * 27, 2 * 2 * 5 * 63 * 27)
    assert (result.elementwise_flops, result.params, result.weight_bytes) == (2 * 5 * 63, 140, 560)


def test_gemm_with_both_transposes():
    assert one("Gemm", [7, 3], (5, 7), (5,), transA=1, transB=1, alpha=0.5).macs == 3 * 7 * 5


@pytest.mark.parametrize(("convention", "positions"), [("input", 4 * 5), ("output", 8 * 10)])
def test_both_conv_transpose_conventions(convention, positions):
    result = one(
        "ConvTranspose", [1, 6, 4, 5], (6, 2, 2, 2), strides=[2, 2], group=3, settings={"conv_transpose": convention}
    )
    assert result.macs == 2 * 2 * 6 * 2 * positions


def test_a_separable_convolution_is_depthwise_plus_pointwise():
    nodes = [node("Conv", ["x", "d"], ["t"], group=4), node("Conv", ["t", "p"], ["y"])]
    result = analyze(make(nodes, {"x": [1, 4, 9, 9]}, {"d": rand(8, 1, 3, 3), "p": rand(6, 8, 1, 1)}))
    assert result.macs == 3 * 3 * 49 * 2 * 4 + 2 * 4 * 49 * 6


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("layout", [0, 1])
def test_recurrent_layers(op_type, gates, layout):
    weights = (2, gates * 7, 3), (2, gates * 7, 7), (2, 2 * gates * 7)
    result = one(
        op_type, [2, 5, 3] if layout else [5, 2, 3], *weights, hidden_size=7, direction="bidirectional", layout=layout
    )
    assert (result.macs, result.params) == (5 * 2 * 2 * gates * 7 * 10, 2 * gates * 7 * 12)
    assert result.peak_activation_bytes == 4 * (5 * 2 * 2 * 7 + gates * 2 * 7)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="needs an onnx with Attention")
def test_attention_counts_cached_keys_for_each_query_head():
    shapes = {"q": [2, 3, 32], "k": [2, 3, 16], "v": [2, 3, 12], "pk": [2, 2, 5, 8], "pv": [2, 2, 5, 6]}
    attention = node(
        "Attention", ["q", "k", "v", "", "pk", "pv"], ["y", "ck", "cv"], q_num_heads=4, kv_num_heads=2, is_causal=1
    )
    assert analyze(make([attention], shapes, opset=23)).macs == 2 * 4 * 3 * 8 * (8 + 6)


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [
        ("Relu", {}, 128),
        ("Softmax", {}, 5 * 128),
        ("ReduceMean", {}, 128),
        ("MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}, 32 * 4),
        ("LRN", {"size": 5}, 9 * 128),
        ("Transpose", {}, 0),
    ],
)
def test_elementwise_conventions(op_type, attributes, expected):
    result = one(op_type, [1, 2, 8, 8], **attributes)
    assert (result.macs, result.elementwise_flops, result.uncounted) == (0, expected, ())


def test_a_dft_is_elementwise_work():
    assert one("DFT", [3, 16, 1]).elementwise_flops == 3 * 5 * 16 * 4


def test_counts_are_exact_above_64_bits():
    side = 3_000_001
    assert analyze(make([node("MatMul", ["x", "x"], ["y"])], {"x": [side, side]})).macs == side**3


def test_an_empty_batch_costs_nothing_and_is_not_unknown():
    result = one("MatMul", [0, 7], (7, 5))
    assert (result.macs, result.uncounted) == (0, ())


def test_a_computed_shape_follows_the_bound_axis_and_not_stale_value_info():
    nodes = [
        node("Shape", ["x"], ["s"], end=1),
        node("Concat", ["s", "rest"], ["to"], axis=0),
        node("Reshape", ["x", "to"], ["flat"]),
        node("MatMul", ["flat", "w"], ["y"]),
    ]
    model = make(nodes, {"x": ["N", 4, 5]}, {"rest": [-1], "w": rand(20, 7)}, value_info=[info("flat", [1, 20])])
    result = analyze(model, dims={"N": 3})
    assert (result.macs, result.params, result.depends_on_values) == (3 * 20 * 7, 140, False)


def test_a_function_is_counted_for_each_call_with_its_own_attributes():
    inner = node("Gemm", ["a", "b"], ["c"], "product")
    inner.attribute.add(name="transB", ref_attr_name="flip", type=onnx.AttributeProto.INT)
    layer = helper.make_function("local", "Layer", ["a", "b"], ["c"], [inner], [helper.make_opsetid("", 20)], ["flip"])
    calls = [
        node("Layer", ["x", "u"], ["t"], "first", domain="local"),
        node("Layer", ["t", "v"], ["y"], "second", domain="local", flip=1),
    ]
    result = analyze(make(calls, {"x": [2, 3]}, {"u": rand(3, 5), "v": rand(7, 5)}, functions=[layer]))
    assert [(op.name, op.macs) for op in result.ops] == [("first/product", 30), ("second/product", 70)]


def test_unsorted_and_nameless_nodes_are_all_counted():
    nodes = [node("MatMul", ["t", "w"], ["y"]), node("MatMul", ["x", "w"], ["t"])]
    result = analyze(make(nodes, {"x": [3, 5]}, {"w": rand(5, 5)}))
    assert (result.macs, result.params, len({op.name for op in result.ops})) == (150, 25, 2)


def test_only_what_the_chosen_outputs_need_is_counted():
    nodes = [node("MatMul", ["x", "u"], ["y"]), node("MatMul", ["x", "v"], ["z"])]
    result = analyze(make(nodes, {"x": [2, 3]}, {"u": rand(3, 5), "v": rand(3, 7)}, ["y", "z"]), outputs=["z"])
    assert (result.macs, result.params) == (42, 21)


def test_four_bit_weights_count_their_elements_and_their_scales_count_only_as_bytes():
    nodes = [node("DequantizeLinear", ["q", "scale"], ["w"], axis=1), node("MatMul", ["x", "w"], ["y"])]
    model = make(nodes, {"x": [3, 8]}, {"scale": rand(6)}, opset=21)
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [8, 6], [1] * 48))
    result = analyze(model)
    assert (result.params, result.weight_bytes, result.peak_activation_bytes) == (48, 24 + 24, 3 * 6 * 4)
    assert result.ops[1].params == 48


def test_an_integer_bias_is_a_weight():
    nodes = [node("MatMulInteger", ["x", "w"], ["t"]), node("Add", ["t", "b"], ["y"])]
    model = make(nodes, {"x": rand(3, 7, dtype="u1")}, {"w": rand(7, 5, dtype="i1"), "b": rand(5, dtype="i4")})
    assert analyze(model).params == 40


def test_scalars_and_shape_constants_are_not_parameters():
    nodes = [node("Resize", ["x", "", "scales"], ["t"]), node("Mul", ["t", "half"], ["y"])]
    assert (
        analyze(
            make(nodes, {"x": [1, 1, 4, 4]}, {"scales": np.array([1, 1, 2, 2], "f4"), "half": np.float32(0.5)})
        ).params
        == 0
    )


def test_weights_count_wherever_they_are_stored():
    nodes = [
        node("Constant", [], ["c"], value_floats=[1.0, 2.0, 3.0]),
        node("Add", ["x", "c"], ["t"]),
        node("MatMul", ["t", "s"], ["y"]),
    ]
    model = make(nodes, {"x": [2, 3]}, {"unused": rand(4)})
    values, indices = (onnx.numpy_helper.from_array(each, "s") for each in (rand(2), np.array([0, 7])))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 5]))
    result = analyze(model)
    assert (result.params, result.macs) == (3 + 2 + 4, 30)
    assert sum(row.params for row in result.rows) == result.params


def test_a_linear_model_keeps_its_parameters_in_attributes():
    regressor = node(
        "LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[1.0] * 6, intercepts=[0.0] * 2, targets=2
    )
    result = analyze(make([regressor], {"x": [5, 3]}))
    assert (result.macs, result.params, result.uncounted) == (30, 8, ())


@pytest.mark.parametrize(
    ("name", "params"),
    [("bvlc_alexnet", 60_965_224), ("vgg19", 143_667_240), ("squeezenet", 1_235_496), ("resnet50", 25_610_152)],
)
def test_published_networks_have_their_published_sizes(name, params):
    result = analyze(networks.published(name))
    assert (result.params, result.uncounted) == (params, ())
