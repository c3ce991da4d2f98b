"""The com.microsoft ops: closed-form MACs, and shapes that are inferred without a run and equal to a run's."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from examples import networks
from pytest_nnperf import analyze
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.subjects.onnx.counting.count import count
from pytest_nnperf.subjects.onnx.model.inputs import resolve
from pytest_nnperf.subjects.onnx.model.load import open_model
from tests.models import MICROSOFT, make, node, rand, run

SCALE, ZERO = np.array(0.1, "f4"), np.array(0, "u1")
Q = [SCALE, ZERO]
VERSION = tuple(map(int, ort.__version__.split(".")[:2]))


def u8(*shape):
    return rand(*shape, dtype="u1")


def i32(*values):
    return np.array(values, "i4")


def attention_macs(batch, heads, queries, keys, sizes):
    return batch * heads * queries * keys * sizes


# Op type, inputs, number of outputs, attributes, MACs.
CASES = [
    ("FusedConv", [rand(1, 4, 8, 8), rand(6, 2, 3, 3)], 1, dict(group=2, activation="Relu"), 6 * 36 * 18),
    ("FusedGemm", [rand(7, 3), rand(5, 7), rand(5)], 1, dict(transA=1, transB=1, activation="Relu"), 105),
    ("FusedMatMul", [rand(2, 7, 3), rand(5, 7)], 1, dict(transA=1, transB=1), 210),
    ("FusedMatMul", [rand(3, 2, 7), rand(7, 2, 5)], 1, dict(transBatchA=1, transBatchB=1), 210),
    ("TransposeMatMul", [rand(3, 7), rand(5, 7)], 1, dict(transB=1), 105),
    ("DynamicQuantizeMatMul", [rand(2, 3, 7), u8(7, 5), *Q], 1, {}, 210),
    ("MatMulIntegerToFloat", [u8(3, 7), u8(7, 5), SCALE, SCALE], 1, {}, 105),
    ("MatMulInteger16", [rand(3, 7, dtype="i2"), rand(7, 5, dtype="i2")], 1, {}, 105),
    ("QGemm", [u8(3, 7), *Q, u8(5, 7), *Q, None, *Q], 1, dict(transB=1), 105),
    ("QGemm", [u8(3, 7), *Q, u8(7, 5), *Q], 1, {}, 105),
    ("MatMulNBits", [rand(2, 3, 64), u8(5, 2, 16), rand(10)], 1, dict(K=64, N=5, bits=4, block_size=32), 6 * 64 * 5),
    ("MatMulBnb4", [rand(3, 64), u8(160), rand(10)], 1, dict(K=64, N=5, block_size=32, quant_type=1), 3 * 64 * 5),
    ("QLinearConv", [u8(1, 8, 8, 4), *Q, u8(6, 4, 3, 3), *Q, *Q], 1, dict(channels_last=1), 6 * 36 * 36),
    ("ConvTransposeWithDynamicPads", [rand(1, 3, 4, 4), rand(3, 2, 3, 3), np.array([1, 0, 1, 0])], 1, {}, 16 * 54),
    (
        "DynamicQuantizeLSTM",
        [rand(5, 2, 3), u8(1, 3, 28), u8(1, 7, 28), *[None] * 5, rand(1), u8(1), rand(1), u8(1)],
        3, dict(hidden_size=7), 5 * 2 * 28 * 10,
    ),
    ("Attention", [rand(2, 5, 12), rand(12, 48), rand(48)], 1, dict(num_heads=4),
     10 * 12 * 48 + attention_macs(2, 4, 5, 5, 8)),
    (
        "Attention", [rand(2, 5, 12), rand(12, 40), rand(40)], 1, dict(num_heads=4, qkv_hidden_sizes=[16, 16, 8]),
        10 * 12 * 40 + attention_macs(2, 4, 5, 5, 6),
    ),
    (
        "Attention", [rand(2, 1, 16), rand(16, 48), rand(48), None, rand(2, 2, 4, 6, 4)], 2,
        dict(num_heads=4, unidirectional=1), 2 * 16 * 48 + attention_macs(2, 4, 1, 7, 8),
    ),
    ("QAttention", [u8(2, 5, 16), u8(16, 48), rand(48), SCALE, SCALE], 1, dict(num_heads=4),
     10 * 16 * 48 + attention_macs(2, 4, 5, 5, 8)),
    ("MultiHeadAttention", [rand(2, 3, 16), rand(2, 5, 16), rand(2, 5, 8)], 1, dict(num_heads=4),
     attention_macs(2, 4, 3, 5, 6)),
    ("MultiHeadAttention", [rand(2, 3, 16), rand(2, 4, 5, 4), rand(2, 4, 5, 4)], 1, dict(num_heads=4),
     attention_macs(2, 4, 3, 5, 8)),
    (
        "MultiHeadAttention", [*[rand(2, 1, 16)] * 3, None, None, None, rand(2, 4, 6, 4), rand(2, 4, 6, 4)], 3,
        dict(num_heads=4), attention_macs(2, 4, 1, 7, 8),
    ),
    (
        "GroupQueryAttention", [rand(1, 5, 64), rand(1, 5, 32), rand(1, 5, 32), None, None, i32(4), i32(5)], 3,
        dict(num_heads=4, kv_num_heads=2), attention_macs(1, 4, 5, 5, 32),
    ),
    (
        "GroupQueryAttention", [rand(2, 1, 128), None, None, *[rand(2, 2, 6, 16)] * 2, i32(6, 6), i32(7)], 3,
        dict(num_heads=4, kv_num_heads=2), attention_macs(2, 4, 1, 7, 32),
    ),
    (
        "GroupQueryAttention", [rand(1, 1, 64), *[rand(1, 1, 32)] * 2, *[rand(1, 2, 32, 16)] * 2, i32(6), i32(7)], 3,
        dict(num_heads=4, kv_num_heads=2), attention_macs(1, 4, 1, 7, 32),
    ),
    (
        "MoE", [rand(5, 8), rand(5, 4), rand(4, 16, 8), None, rand(4, 8, 16)], 1,
        dict(k=2, activation_type="relu"), 5 * 2 * 2 * 128,
    ),
    (
        "LinearAttention", [rand(2, 3, 16), rand(2, 3, 8), rand(2, 3, 12), None, rand(2, 3, 2), rand(2, 3, 2)], 2,
        dict(q_num_heads=4, kv_num_heads=2), 6 * 4 * 6 * (2 + 2 + 4),
    ),
    ("LinearAttentionGate", [rand(2, 3, 4), rand(4), rand(4), rand(2, 3, 4)], 2, {}, 0),
    ("CausalConvWithState", [rand(2, 6, 5), rand(6, 1, 4)], 2, dict(activation="silu"), 2 * 6 * 5 * 4),
    ("CDist", [rand(3, 7), rand(5, 7)], 1, dict(metric="euclidean"), 105),
    ("SkipLayerNormalization", [rand(2, 3, 8), rand(2, 3, 8), rand(8), rand(8)], 1, {}, 0),
    ("SkipSimplifiedLayerNormalization", [rand(2, 3, 8), rand(2, 3, 8), rand(8)], 1, {}, 0),
    ("EmbedLayerNormalization", [i32([1, 2, 3]), None, rand(9, 8), rand(9, 8), None, rand(8), rand(8), i32([1, 1, 1])],
     2, {}, 0),
    ("RotaryEmbedding", [rand(1, 3, 16), np.array([0]), rand(8, 4), rand(8, 4)], 1, {}, 0),
    ("GatherBlockQuantized", [u8(9, 16), np.array([[1, 2]]), rand(9, 1)], 1, dict(block_size=32), 0),
    *((name, [rand(2, 8)], 1, {}, 0) for name in ("Gelu", "FastGelu", "QuickGelu")),
    ("BiasGelu", [rand(2, 8), rand(8)], 1, {}, 0),
    *((name, [u8(2, 1, 4), *Q, u8(3, 1), *Q, *Q], 1, {}, 0) for name in ("QLinearAdd", "QLinearMul")),
    *((name, [u8(2, 4), *Q, *Q], 1, {}, 0) for name in ("QLinearSigmoid", "QLinearLeakyRelu")),
    ("QLinearSoftmax", [u8(2, 4), *Q, *Q], 1, dict(opset=13, axis=-1), 0),
    ("QLinearWhere", [np.ones((3, 1), "?"), u8(1, 4), *Q, u8(3, 4), *Q, *Q], 1, {}, 0),
    ("QLinearConcat", [*Q, u8(2, 4), *Q, u8(2, 3), *Q], 1, dict(axis=1), 0),
    ("QLinearAveragePool", [u8(1, 8, 8, 3), *Q, *Q], 1, dict(kernel_shape=[2, 2], strides=[2, 2], channels_last=1), 0),
    ("QLinearGlobalAveragePool", [u8(1, 3, 8, 8), *Q, *Q], 1, {}, 0),
    ("NhwcMaxPool", [u8(1, 8, 8, 3)], 1, dict(kernel_shape=[3, 3]), 0),
    ("QuantizeLinear", [rand(2, 4), *Q], 1, {}, 0),
    ("DequantizeLinear", [u8(2, 4), *Q], 1, {}, 0),
    ("Inverse", [np.eye(3, dtype="f4")], 1, {}, 0),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes", "macs"), CASES, ids=[case[0] for case in CASES])
def test_against_its_spec_and_a_run(op_type, inputs, outputs, attributes, macs):
    names, results = (
        ["" if value is None else f"x{i}" for i, value in enumerate(inputs)],
        [f"y{i}" for i in range(outputs)],
    )
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    model = make([node(op_type, names, results, domain=MICROSOFT, **attributes)], feeds, outputs=results)
    opened, _ = open_model(model, [feeds], Settings(), Path())
    result = count(opened, resolve(opened, feeds), "input", Path())
    assert (result.macs, result.uncounted) == (macs, ())
    try:
        real = run(model, feeds)
    except Exception:
        if VERSION < (1, 32):
            pytest.skip("this onnxruntime is too old to run the op in this form")
        raise
    assert [(each.dtype, each.shape) for each in result.outputs] == [(each.dtype.name, each.shape) for each in real]


@pytest.mark.skipif(VERSION < (1, 32), reason="its shapes come from a run")
def test_gated_delta_net():
    feeds = {"q": rand(5, 2, 4), "k": rand(5, 2, 4), "v": rand(5, 2, 6), "decay": rand(5, 2), "beta": rand(5, 2)}
    feeds["starts"] = i32(0, 5)
    net = node("GatedDeltaNet", ["q", "k", "v", "starts", "decay", "beta"], ["y"], domain=MICROSOFT)
    assert analyze(make([net], feeds), feeds).macs == 5 * 4 * 6 * (2 + 2 + 2)


def test_the_fused_projections_that_only_an_accelerator_runs():
    stored = {"norm": rand(64), "w": u8(5, 2, 16), "s": rand(10)}
    mlp = node("MatMulNBitsMlp", ["x", "", "norm", "w", "s", "", "w", "s"], ["y"], domain=MICROSOFT, K=64, N=5)
    result = analyze(make([mlp], {"x": [3, 64]}, stored))
    assert (result.macs, result.params, result.outputs[0].shape) == (3 * 64 * 10, 64 + 5 * 64, (3, 5))


@pytest.mark.parametrize(
    ("op_type", "stored", "attributes"),
    [
        ("MatMulBlockQuantizedFp4Weight", {"w": u8(5, 32), "s": u8(5, 4), "t": SCALE}, {}),
        ("MatMulBlockQuantizedFp8Weight", {"w": u8(5, 64), "s": rand(5, 1)}, {}),
        ("MatMulPacked", {"w": u8(5, 36)}, dict(K=64, N=5)),
    ],
)
def test_the_packed_products_that_only_an_accelerator_runs(op_type, stored, attributes):
    product = node(op_type, ["x", *stored], ["y"], domain=MICROSOFT, **attributes)
    result = analyze(make([product], {"x": [3, 64]}, stored))
    assert (result.macs, result.params, result.outputs[0].shape) == (3 * 64 * 5, 5 * 64, (3, 5))


def test_a_packed_embedding():
    lookup = node("GatherPacked", ["table", "x"], ["y"], domain=MICROSOFT, K=64)
    result = analyze(make([lookup], {"x": i32(1, 2, 3)}, {"table": u8(5, 36)}))
    assert (result.params, result.outputs[0][1:]) == (5 * 64, ("bfloat16", (3, 64)))


def test_paged_attention_needs_the_real_lengths():
    cache = rand(4, 16, 2, 4)
    feeds = dict(q=rand(5, 16), k=rand(5, 8), v=rand(5, 8), ks=cache, vs=cache, starts=i32(0, 2, 5), past=i32(7, 0))
    feeds["blocks"] = i32([0], [1])
    model = make([node("PagedAttention", feeds, ["y"], domain=MICROSOFT, num_heads=4, kv_num_heads=2)], feeds)
    assert analyze(model, feeds).macs == attention_macs(1, 4, 2, 9, 8) + attention_macs(1, 4, 3, 3, 8)
    assert analyze(model).uncounted == ("PagedAttention",)


@pytest.mark.parametrize("network", ["transformer", "lstm"])
@pytest.mark.parametrize("rewrite", ["fuse", "quantise", "both"])
def test_macs_are_the_same_after_fusion_and_quantisation(network, rewrite, tmp_path):
    from onnxruntime import quantization

    model, path = getattr(networks, network)(), tmp_path / "model.onnx"
    shape = (2, 8, 128) if network == "transformer" else (8, 2, 40)
    path.write_bytes(model.SerializeToString())
    if rewrite != "fuse":
        quantization.quantize_dynamic(path, path)
    if rewrite != "quantise":
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        ort.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    before, after = analyze(model, shape), analyze(path, shape)
    assert (after.macs, after.params, after.uncounted) == (before.macs, before.params, ())
