"""A graph that the runtime would refuse is never counted."""

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze
from pytest_nnperf.subjects.onnx.subject import OnnxSubject
from tests import models, needs
from tests.models import MICROSOFT, make, node, rand


def one(op_type, shape, *stored, opset=20, **attributes):
    stored = {f"s{at}": rand(*each) if isinstance(each, tuple) else each for at, each in enumerate(stored)}
    return make([node(op_type, ["x", *stored], ["y"], **attributes)], {"x": shape}, stored, opset=opset)


def zeros(*shape):
    return np.zeros(shape, "i8")


def applied_to_itself(op_type, shape, times, *stored, **attributes):
    model = one(op_type, shape, *stored, domain=MICROSOFT, **attributes)
    names = model.graph.node[0].input
    names[:] = ["x"] * times + names[1:]
    return model


def embedding(tokens):
    stored = {"ids": np.zeros((1, tokens), "i4"), "words": rand(9, 8), "positions": rand(4, 8), "gain": rand(8)}
    inputs = ["ids", "", "words", "positions", "", "gain", "x"]
    return make([node("EmbedLayerNormalization", inputs, ["y", "mask"], domain=MICROSOFT)], {"x": [8]}, stored, ["y"])


def feeds(model):
    return {"x": rand(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim))}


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
    "an index past the end": one("Gather", [2, 4], np.array([2])),
    "an index before the start": one("Gather", [2, 4], np.array(-5), axis=1),
    "an element past the end": one("GatherElements", [2, 4], zeros(2, 1) + 4, axis=1),
    "more rows of indices than of data": one("GatherElements", [2, 4], zeros(3, 2), axis=1),
    "updates of another shape": one("ScatterND", [2, 4], zeros(1, 1), (1, 5)),
    "space that makes no blocks": one("SpaceToDepth", [1, 1, 4, 5], blocksize=2),
    "depth that makes no blocks": one("DepthToSpace", [1, 6, 2, 2], blocksize=2),
    "channels that make no groups": one("GroupNormalization", [1, 4, 6], (4,), (4,), num_groups=3, opset=21),
    "a slope of other channels": one("PRelu", [2, 4], (3,)),
    "scales of other channels": one("QuantizeLinear", [2, 4], (3,)),
    "a skip norm of another width": applied_to_itself("SkipLayerNormalization", [1, 3, 8], 2, (5,)),
    "features that make no heads": applied_to_itself("MultiHeadAttention", [1, 3, 10], 3, num_heads=4),
    "fused attention of other features": one("Attention", [1, 4, 6], (8, 24), (24,), domain=MICROSOFT, num_heads=2),
    "a fused bias of another size": one("BiasGelu", [1, 4, 6], (8,), domain=MICROSOFT),
    "more tokens than rotations": one("RotaryEmbedding", [1, 2, 5, 8], zeros(1), (4, 4), (4, 4), domain=MICROSOFT),
    "more tokens than fused positions": embedding(5),
    "too short to reflect": one("Pad", [2, 4], np.array([0, 4, 0, 0]), mode="reflect"),
    "a misspelt attribute": one("Conv", [1, 2, 8], (4, 2, 3), stride=[2]),
    "an attribute of an earlier opset": one("ReduceMean", [2, 4], axes=[1], opset=18),
    "an op of a later opset": one("Gelu", [2, 4], opset=17),
    "a bias of another type": one("Conv", [1, 2, 8], (4, 2, 3), rand(4, dtype="f2")),
    "an unknown auto_pad": one("Conv", [1, 2, 8], (4, 2, 3), auto_pad="same"),
}
NEAR_MISSES = {
    "the first and the last index": one("Gather", [2, 4], np.array([-4, 3]), axis=-1),
    "no indices": one("Gather", [2, 4], zeros(0)),
    "more indices than elements along the axis": one("GatherElements", [2, 4], zeros(1, 9), axis=-1),
    "updates of whole rows": one("ScatterND", [2, 4], zeros(1, 1), (1, 4)),
    "space in blocks": one("SpaceToDepth", [1, 1, 4, 6], blocksize=2),
    "depth in blocks": one("DepthToSpace", [1, 8, 3, 3], blocksize=2),
    "channels in groups": one("GroupNormalization", [1, 4, 5], (4,), (4,), num_groups=2, opset=21),
    "a slope wider than the input": one("PRelu", [2, 1], (3,)),
    "one scale in a list": one("QuantizeLinear", [2, 4], (1,)),
    "a scale for each block": one("QuantizeLinear", [8], (2,), axis=0, block_size=4, opset=21),
    "a skip norm": applied_to_itself("SkipLayerNormalization", [1, 3, 8], 2, (8,)),
    "features in heads": applied_to_itself("MultiHeadAttention", [1, 3, 12], 3, num_heads=4),
    "fused attention": one("Attention", [1, 4, 8], (8, 24), (24,), domain=MICROSOFT, num_heads=2),
    "a fused bias": one("BiasGelu", [1, 4, 6], (6,), domain=MICROSOFT),
    "as many tokens as rotations": one("RotaryEmbedding", [1, 2, 4, 8], zeros(1), (4, 4), (4, 4), domain=MICROSOFT),
    "as many tokens as fused positions": embedding(4),
    "the longest reflection": one("Pad", [2, 4], np.array([0, 3, 1, 3]), mode="reflect"),
    "a reflection of one axis": one("Pad", [2, 4], np.array([3, 3]), np.array(0, "f"), np.array([-1]), mode="reflect"),
    "an attribute in its last opset": one("ReduceMean", [2, 4], axes=[1], opset=17),
    "a tool's own attribute": one("Relu", [2, 4], __origin="export"),
    "an op that the runtime had early": one("LayerNormalization", [2, 4], (4,), opset=13),
    "an op that takes any attribute": one("LayerNormalization", [2, 4], (4,), origin="export"),
    "a power of another type": one("Pow", [2, 4], np.array(2)),
    "an empty auto_pad": one("Conv", [1, 2, 8], (4, 2, 3), auto_pad=""),
}


@pytest.mark.parametrize("name", INVALID)
def test_it_is_refused_as_the_runtime_refuses_it(name, no_workers):
    if name in ("a bias of another size", "an LSTM of another state", "too short to reflect"):
        needs.release("onnxruntime", "1.32", "the runtime may not check this")
    model = INVALID[name]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        models.run(model, feeds(model))
    with pytest.raises(NnperfError, match="does not fit its inputs"):
        analyze(model)


@pytest.fixture
def no_runs(monkeypatch):
    monkeypatch.setattr(OnnxSubject, "_observe", lambda *_, **__: pytest.fail("it was run"))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_the_runtime_accepts_is_counted_without_a_run(name, no_runs):
    model = NEAR_MISSES[name]
    models.run(model, feeds(model))
    assert not analyze(model).uncounted


def positions(offset=0, is_relative=False):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Range", ["zero", "length", "one"], ["steps"]),
        node("Unsqueeze", ["steps", "last"], ["column"]),
        node("Sub", ["column", "steps"] if is_relative else ["steps", "shift"], ["indices"]),
        node("Gather", ["table", "indices"], ["y"]),
    ]
    stored = {"zero": np.array(0), "one": np.array(1), "last": np.array([1]), "shift": np.array(-offset)}
    return make(nodes, {"x": ["batch", "seq"]}, {"table": rand(16, 4), **stored})


@pytest.mark.parametrize(("model", "most"), [(positions(), 16), (positions(2), 14), (positions(is_relative=True), 16)])
def test_positions_past_the_table_name_the_axis(model, most, no_workers):
    assert not analyze(model, dims={"seq": most}).depends_on_values
    with pytest.raises(NnperfError, match=f"The axis 'seq' is too large at 64. Try {most}."):
        analyze(model, dims={"seq": 64})
    with pytest.raises(NnperfError) as caught:
        analyze(model)
    assert 1 < eval(str(caught.value).partition("dims=")[2].partition("\n")[0])["seq"] <= most


def test_an_index_out_of_range_in_a_branch_that_is_not_taken_is_harmless(no_runs):
    branches = {
        "then_branch": models.graph([node("Gather", ["x", "near"], ["a"])], [], ["a"]),
        "else_branch": models.graph([node("Gather", ["x", "far"], ["b"])], [], ["b"]),
    }
    stored = {"taken": np.array(True), "near": np.array([1]), "far": np.array([7])}
    assert not analyze(make([node("If", ["taken"], ["y"], **branches)], {"x": [2, 4]}, stored)).uncounted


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


def test_the_axis_is_named_even_if_no_size_is_found(no_workers):
    nodes = [node("Conv", ["x", "w"], ["t"], strides=[7]), node("MatMul", ["t", "v"], ["y"])]
    model = make(nodes, {"x": ["batch", 1, "samples"]}, {"w": rand(2, 1, 7), "v": rand(999, 2)})
    with pytest.raises(NnperfError, match="That follows from the axis 'samples', which is 64") as caught:
        analyze(model, dims={"samples": 64})
    assert "'batch'" not in str(caught.value)


def test_a_missing_axis_is_told_in_words(no_workers):
    needs.release("onnxruntime", "1.32", "the runtime may abort on this")
    with pytest.raises(NnperfError, match="an input or an axis is missing"):
        analyze(make([node("Conv", ["x", "w"], ["y"])], {"x": None}, {"w": rand(2, 1, 4)}), {"x": (1,)})


def test_a_product_of_an_empty_tensor_is_named_and_its_size_is_never_offered():
    nodes = [node("Slice", ["x", "start", "end"], ["t"]), node("MatMul", ["t", "w"], ["y"], "head")]
    model = make(nodes, {"x": ["frames", "bands"]}, {"start": [100], "end": [2**62], "w": rand(64, 8)})
    assert "MatMul 'head' gets an empty tensor, 0x64" in str(analyze(model, dims={"frames": 64, "bands": 64}).notes)
    with pytest.raises(NnperfError) as caught:
        analyze(model)
    offered = analyze(model, dims=eval(str(caught.value).partition("dims=")[2].partition("\n")[0]))
    assert offered.macs and not offered.notes
