"""`parity`: the outputs against the real old model's, and where the error enters."""

import json
import math

import numpy as np
import onnx
import pytest

from examples import networks
from pytest_nnperf import NnperfError, compare
from pytest_nnperf.measure import closeness
from tests import models
from tests.baseline.test_twins import save_quantised
from tests.models import make, node, rand

pytestmark = pytest.mark.usefixtures("clock")
DIMS = {"batch": 2, "sequence": 8}


def parity(old, new, inputs=None, dims=None, timing=False, **limits):
    found = compare(old, new, inputs, dims=dims, device="cpu", timing=timing, parity=limits)
    return found, next(check for check in found.checks if check.metric == "parity")


def test_each_figure_against_its_definition():
    old, new = np.float32([[3, 4], [1, 0]]), np.float32([[4, 3], [1, 0]])
    found = closeness.compare_arrays(old, new, rtol=0.25, atol=0.1)
    assert found == pytest.approx((25 / 26, 0.5, 10 * math.log10(26 / 2), (2 / 26) ** 0.5, 1, 4, 1))


@pytest.mark.parametrize(
    ("old", "new", "cosine"),
    [([1, -np.inf], [1, -np.inf], 1), ([1, 2], [1, np.nan], 0), ([0, 0], [0, 0], 1), ([0, 0], [1, 0], 0), ([], [], 1)],
)
def test_values_that_are_not_ordinary(old, new, cosine):
    assert closeness.compare_arrays(np.float32(old), np.float32(new)).cosine == cosine


def test_labels_agree_by_being_equal():
    assert closeness.compare_arrays(np.array([1, 7, 3, 3]), np.array([1, 9, 3, 3])).top1 == 0.75
    assert closeness.compare_arrays(np.array(["a", "b"]), np.array(["a", "c"])).top1 == 0.5


@pytest.mark.parametrize("limits", [{"cosine": 0.99}, {"top1": "90%"}, {"snr_db": 20}, {"rtol": 0.01, "atol": 1e-3}])
def test_each_limit_passes_the_same_model_and_fails_another(limits):
    assert parity(models.mlp(), models.mlp(), **limits)[1].verdict == "pass"
    found, check = parity(models.mlp(), models.mlp(seed=5), **limits)
    assert check.verdict == "fail" and not found.passed and check.note.startswith("Against the old model, y has")


def with_wrong_weights(name, strength):
    model = networks.transformer()
    weight = next(each.input[1] for each in model.graph.node if each.name == name)
    tensor = next(each for each in model.graph.initializer if each.name == weight)
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values + strength * values[::-1], weight))
    return model


@pytest.mark.parametrize("strength", [0.02, 2])
@pytest.mark.parametrize("name", ["block.0/attention/query/MatMul", "block.0/ffn/down/MatMul", "block.1/ffn/up/MatMul"])
def test_the_op_with_wrong_weights_is_named_first_and_alone(name, strength, monkeypatch):
    monkeypatch.setattr(closeness, "_BATCH_BYTES", 200_000)
    found, _ = parity(networks.transformer(), with_wrong_weights(name, strength), dims=DIMS, snr_db=80)
    assert [change.name for change in found.op_diff] == [name]
    assert found.op_diff[0].error_added == pytest.approx(strength, rel=0.5)


@pytest.mark.parametrize("static", [False, True])
def test_a_quantised_model_shows_the_error_of_each_layer_beside_the_time_saved(tmp_path, static):
    save_quantised(tmp_path / "int8.onnx", static)
    found, check = parity(models.mlp(), tmp_path / "int8.onnx", timing=True, snr_db=90)
    sources = [change for change in found.op_diff if change.error_added]
    assert check.verdict == "fail" and "net/layer.0/MatMul" in [change.old.name for change in sources]
    assert [each.error_added for each in sources] == sorted((each.error_added for each in sources), reverse=True)
    assert "error added time saved" in " ".join(found.view(width=200).split())
    assert json.loads(found.view(format="json"))["op_diff"][0]["error_added"] > 0


def test_an_output_of_another_shape_fails():
    _, check = parity(models.mlp((32, 16)), models.mlp((32, 8)), cosine=0.5)
    assert check.verdict == "fail" and "y was 4x16, and is now 4x8" in check.note


def test_outputs_are_matched_by_name_and_else_by_place():
    def heads(*names):
        nodes = [
            node("Neg", ["x"], ["a"]),
            node("Exp", ["x"], ["b"]),
            node("Neg", ["x"], ["c"]),
            node("Exp", ["x"], ["d"]),
        ]
        return make(nodes, {"x": [4]}, outputs=names)

    assert parity(heads("a", "b"), heads("b", "a"), atol=0)[1].verdict == "pass"
    assert parity(heads("a", "b"), heads("c", "d"), atol=0)[1].verdict == "pass"
    assert "b was 4, and is now gone" in parity(heads("a", "b"), heads("a"), atol=0)[1].note


def test_with_only_a_twin_it_says_what_to_pass_and_an_exact_twin_serves(project):
    project.configure("parity = { cosine = 0.99 }")
    project.record()
    result = project.check()
    assert (result.ret, result.verdicts["parity"]) == (1, "missing") and "reference=" in result.words
    assert "Record it with" not in result.words
    project.configure('parity = { cosine = 0.99 }\ntwin = "exact"')
    project.record()
    assert project.check().verdicts["parity"] == "pass"
    project.save(models.mlp(seed=5))
    assert project.check().verdicts["parity"] == "fail"


def test_the_command_takes_it(project, cli):
    project.save(models.mlp(seed=5), "new.onnx")
    np.savez("real.npz", x=rand(4, 32))
    code, out, _ = cli(
        "diff", "model.onnx", "new.onnx", "--inputs", "real.npz", "--parity", "cosine=0.99", "--no-timing"
    )
    assert code == 1 and "Where the error enters" in out


@pytest.mark.parametrize(("limits", "message"), [({"cos": 1}, "Did you mean 'cosine'"), ({"top1": 99}, "from 0 to 1")])
def test_a_wrong_limit(limits, message):
    with pytest.raises(NnperfError, match=message):
        parity(models.mlp(), models.mlp(), **limits)
