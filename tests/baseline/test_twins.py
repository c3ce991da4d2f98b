import contextlib
import gzip
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from examples import networks
from pytest_nnperf import NnperfError, analyze
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.references import twin
from pytest_nnperf.subjects.onnx.model.build import build
from pytest_nnperf.subjects.onnx.model.digests import graph_digest
from pytest_nnperf.subjects.onnx.runtime.files import Files
from pytest_nnperf.subjects.onnx.subject import OnnxSubject
from tests import models
from tests.models import make, node, rand

LIMIT = 1 << 30


def made(model, **settings):
    return twin.make(OnnxSubject(Files(build(model, "model")), Settings(**settings), Path()))


def unpacked(model):
    return gzip.decompress(made(model))


def test_a_twin_holds_no_weight_bias_name_or_metadata():
    model = models.mlp((32, 64, 3, 1), source="/home/me/secret.py")
    model.doc_string = model.graph.doc_string = model.graph.node[0].doc_string = "secret"
    model.metadata_props.add(key="secret", value="secret")
    content = unpacked(model)
    assert b"secret" not in content and b"layer" not in content
    assert not any(tensor.raw_data or tensor.float_data for tensor in onnx.load_from_string(content).graph.initializer)
    (drawn,) = twin.load(gzip.compress(content), LIMIT)
    for original, stored in zip(model.graph.initializer, drawn.stored.values(), strict=True):
        assert not np.isclose(numpy_helper.to_array(original), stored.array(), rtol=1e-3, atol=0).all()


def test_weights_in_constant_nodes_and_subgraphs_are_left_out_too():
    weight = rand(7, 5)
    constant = make(
        [node("Constant", [], ["w"], value=numpy_helper.from_array(weight)), node("MatMul", ["x", "w"], ["y"])],
        {"x": [3, 7]},
    )
    assert all(weight.tobytes()[:8] not in unpacked(each) for each in (constant, models.branching()))


def test_drawn_weights_have_the_recorded_spread():
    weight = np.random.default_rng(0).normal(3, 0.5, (300, 300)).astype("f4")
    model = make([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 300]}, {"w": weight})
    (drawn,) = (each.array() for each in twin.load(made(model), LIMIT)[0].stored.values())
    assert (drawn.mean(), drawn.std()) == pytest.approx((3, 0.5), rel=0.05)


def half_precision():
    return make([node("MatMul", ["x", "w"], ["y"])], {"x": rand(4, 64, dtype="f2")}, {"w": rand(64, 64, dtype="f2")})


def four_bit():
    product = node("MatMulNBits", ["x", "w", "s"], ["y"], domain=models.MICROSOFT, K=64, N=32, bits=4, block_size=32)
    return make([product], {"x": [4, 64]}, {"w": rand(32, 2, 16, dtype="u1"), "s": rand(64)})


def convs_with_biases():
    nodes = [node("Conv", ["x", "w", "b"], ["h"]), node("Conv", ["h", "v", "c"], ["y"])]
    spread = np.geomspace(0.1, 10, 32, dtype="f4").reshape(32, 1, 1, 1)
    weights = {"w": rand(32, 8, 3, 3) * spread, "b": rand(32), "v": rand(8, 32, 1, 1) * spread[::4], "c": rand(8)}
    return make(nodes, {"x": [1, 8, 12, 12]}, weights)


def save_quantised(path, static, model=None, shape=(4, 32)):
    from onnxruntime import quantization

    onnx.save(model or models.mlp(), path)
    if not static:
        return quantization.quantize_dynamic(path, path)
    batches = iter([{"x": rand(*shape)}])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    return quantization.quantize_static(path, path, reader, per_channel=True)


KINDS = {
    "fp16": lambda path: onnx.save(half_precision(), path),
    "four-bit": lambda path: onnx.save(four_bit(), path),
    "dynamic-int8": lambda path: save_quantised(path, static=False),
    "qdq": lambda path: save_quantised(path, static=True),
    "qdq-conv": lambda path: save_quantised(path, static=True, model=convs_with_biases(), shape=(1, 8, 12, 12)),
    "external": lambda path: onnx.save(
        models.mlp(), path, save_as_external_data=True, location="w.bin", size_threshold=0
    ),
    "if": lambda path: onnx.save(models.branching(), path),
    "loop": lambda path: onnx.save(models.looping(), path),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_gets_a_proven_twin_that_runs_the_same_kernels(project, clock, kind):
    clock.seconds = lambda spec: 1e-3
    KINDS[kind](project.path / "model.onnx")
    project.record()
    assert project.twin.exists()
    project.edit_baseline(lambda data: data.update(graph_sha256="0" * 64))  # So that the twin is profiled too.
    (test,) = project.check().tests
    assert {check["metric"]: check["verdict"] for check in test["checks"]}["latency"] == "pass"
    assert test["reference"]["profile"]["kernels"] == test["result"]["profile"]["kernels"]


def test_trained_values_in_attributes_mean_no_twin():
    regressor = node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[0.3, 0.7])
    with pytest.raises(twin.NoTwinError, match="attributes"):
        unpacked(make([regressor], {"x": [1, 2]}))


def test_the_graphs_digest_ignores_weights_but_not_structure():
    digests = [
        graph_digest(build(each, "m")) for each in (networks.lstm(), networks.lstm(seed=1), networks.lstm(classes=31))
    ]
    assert digests[0] == digests[1] != digests[2]
    assert graph_digest(build(models.looping(3), "m")) != graph_digest(build(models.looping(4), "m"))


def tampered(edit):
    proto = onnx.load_from_string(unpacked(models.mlp()))
    edit(proto, proto.graph.initializer[0])
    return gzip.compress(proto.SerializeToString())


def point_outside(proto, tensor):
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data[0].key, tensor.external_data[0].value = "location", "../../secret"


def nested(depth):
    def field(number, content):
        return (
            bytes([number << 3 | 2])
            + bytes([len(content) & 0x7F | 0x80, len(content) >> 7 & 0x7F | 0x80, len(content) >> 14])
            + content
        )

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return gzip.compress(field(7, graph))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda: gzip.compress(bytes(twin.MAX_UNPACKED_BYTES["weightless"] + 1), 1),
            "unpacks to more than the limit of 32.0 MiB",
        ),
        (lambda: tampered(lambda proto, tensor: tensor.dims.extend([10**6, 10**6])), "more than the limit of 1.00 GiB"),
        (lambda: tampered(point_outside), "refers to another file"),
        (lambda: tampered(lambda proto, tensor: proto.functions.add()), "holds functions"),
        (
            lambda: tampered(lambda proto, tensor: proto.graph.MergeFromString(b"\n\x00" * 500_001)),
            "more nodes than the limit",
        ),
        (lambda: tampered(lambda proto, tensor: setattr(tensor.external_data[0], "value", "nan,1,1,1")), "statistics"),
        (lambda: nested(500), "nested too deeply"),
        (lambda: tampered(lambda proto, tensor: None)[:-20], "truncated"),
        (lambda: b"\x80\x04cos\nsystem\n", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_strangers_twin_is_refused(content, message):
    with pytest.raises(ValueError, match=message):
        twin.load(content(), LIMIT)


def test_a_mutated_twin_loads_or_is_refused():
    rng, original, loaded = random.Random(0), unpacked(models.branching()), 0
    for _ in range(1000):
        content = bytearray(original)
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            (model,) = twin.load(gzip.compress(content), 1 << 24)
        except ValueError:
            continue
        loaded += 1
        with contextlib.suppress(NnperfError):
            assert all(each.array().shape == each.shape for each in model.stored.values())
    assert 0 < loaded < 1000


def test_a_packed_integer_weight_that_the_graph_unpacks_is_left_out():
    packed = rand(32, 32, dtype="i4")
    nodes = [node("Mod", ["w", "base"], ["q"]), node("Cast", ["q"], ["f"], to=1), node("MatMul", ["x", "f"], ["y"])]
    assert packed.tobytes() not in unpacked(make(nodes, {"x": [2, 32]}, {"w": packed, "base": np.int32(16)}))


def looked_up(table):
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("Cast", ["rows"], ["y"], to=1)]
    return make(nodes, {"ids": np.zeros(4, "i8")}, {"table": table})


def secret(*shape, dtype="i4"):
    return np.random.default_rng(0).integers(0, 2 if dtype == "?" else 900, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u4", "u8", "?"])
@pytest.mark.parametrize("shape", [(200, 64), (300,)])
def test_a_table_that_the_inputs_look_up_is_a_weight_whatever_its_type(dtype, shape):
    table = secret(*shape, dtype=dtype)
    assert table.tobytes()[:64] not in unpacked(looked_up(table))
    assert analyze(looked_up(table)).params == table.size


@pytest.mark.parametrize(
    ("nodes", "others"),
    [
        ([node("Cast", ["s"], ["f"], to=1), node("Mul", ["x", "f"], ["y"])], {}),
        ([node("Cast", ["x"], ["i"], to=7), node("Equal", ["i", "s"], ["y"])], {}),
        ([node("Gather", ["codebook", "s"], ["w"]), node("Mul", ["x", "w"], ["y"])], {"codebook": rand(900)}),
        ([node("Relu", ["x"], ["y"])], {}),
    ],
    ids=["scales", "thresholds", "codes", "unused"],
)
def test_a_constant_that_does_not_steer_the_graph_is_left_out_though_it_is_no_weight(nodes, others):
    values = secret(64, dtype="i8")
    assert values.tobytes()[:32] not in unpacked(make(nodes, {"x": [64]}, {"s": values} | others))


def test_a_vocabulary_is_left_out():
    words = np.array([f"customer{index}" for index in range(40)], object)
    model = make([node("Gather", ["words", "ids"], ["y"])], {"ids": np.zeros(4, "i8")}, {"words": words})
    assert b"customer" not in unpacked(model)


def test_regular_masks_and_positions_in_the_data_are_kept():
    mask, order = np.arange(64) < 40, np.roll(np.arange(64), 5)
    nodes = [node("Gather", ["x", "order"], ["g"]), node("Where", ["mask", "g", "x"], ["y"])]
    content = unpacked(make(nodes, {"x": [64]}, {"mask": mask, "order": order}))
    assert mask.tobytes() in content and order.tobytes() in content


def test_a_threshold_that_chooses_a_branch_is_kept():
    model = models.branching()
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([0.95]), "zero"))
    assert np.float32(0.95).tobytes() in unpacked(model)


def test_learned_exponents_are_left_out():
    exponents = rand(64) + 3
    assert exponents.tobytes()[:16] not in unpacked(
        make([node("Pow", ["x", "p"], ["y"])], {"x": [64]}, {"p": exponents})
    )


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Compress", ["x", "mask"], ["y"], axis=0)],
        [node("NonZero", ["mask"], ["kept"]), node("Gather", ["x", "kept"], ["y"])],
    ],
    ids=["compress", "nonzero"],
)
def test_a_pruning_mask_that_decides_a_shape_gives_only_its_count(nodes):
    mask = secret(64, dtype="?")
    (stored,) = twin.load(made(make(nodes, {"x": [64]}, {"mask": mask})), LIMIT)[0].stored.values()
    assert stored.array().sum() == mask.sum() and (stored.array() != mask).sum() > 16


def test_remarks_on_types_and_attributes_are_left_out():
    ones = numpy_helper.from_array(np.float32([1]), "secret")
    ones.doc_string = "secret"
    model = make([node("Shape", ["x"], ["s"]), node("ConstantOfShape", ["s"], ["y"], value=ones)], {"x": [2]})
    declared = model.graph.input[0].type
    declared.denotation = declared.tensor_type.shape.dim[0].denotation = "secret"
    assert b"secret" not in unpacked(model)
