from pathlib import Path

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, profile
from pytest_nnperf.subjects.onnx.model.build import build
from pytest_nnperf.subjects.onnx.model.inputs import resolve
from tests.models import info, make, node, rand

IMAGE = make([node("Conv", ["image", "w"], ["y"], "stem")], {"image": ["batch", 3, 8, 8]}, {"w": rand(2, 3, 1, 1)})
TEXT = make(
    [
        node("Gather", ["table", "ids"], ["t"]),
        node("Gather", ["kinds", "token_type_ids"], ["k"]),
        node("Add", ["t", "k"], ["y"]),
    ],
    {name: info(name, ["batch", "sequence"], "i8") for name in ("ids", "token_type_ids", "attention_mask")},
    {"table": rand(30, 4), "kinds": rand(2, 4)},
)


@pytest.mark.parametrize(
    "inputs",
    [
        (2, 3, 8, 8),
        rand(2, 3, 8, 8),
        [rand(2, 3, 8, 8)],
        [(2, 3, 8, 8)],
        {"image": (2, 3, 8, 8)},
        {"image": rand(2, 3, 8, 8).tolist()},
    ],
)
def test_each_way_of_giving_inputs(inputs):
    assert analyze(IMAGE, inputs).macs == 2 * 2 * 64 * 3


def test_an_npz_file_by_name_or_by_order(tmp_path):
    np.savez(tmp_path / "named.npz", image=rand(2, 3, 8, 8))
    np.savez(tmp_path / "ordered.npz", rand(2, 3, 8, 8))
    assert analyze(IMAGE, tmp_path / "named.npz").macs == analyze(IMAGE, str(tmp_path / "ordered.npz")).macs == 768


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", image=np.array([{}], object))
    with pytest.raises(NnperfError, match="not an .npz file of plain arrays"):
        analyze(IMAGE, tmp_path / "objects.npz")


def test_an_unbound_leading_axis_is_one_and_the_output_says_so():
    result = analyze(IMAGE)
    assert result.inputs[0].shape == (1, 3, 8, 8)
    assert "'batch' was not given, so it is 1" in result.view("summary")


def test_any_other_unbound_axis_is_an_error_with_dims_to_paste():
    with pytest.raises(NnperfError) as caught:
        analyze(TEXT)
    assert 'dims={"batch": 1, "sequence": 64}' in str(caught.value)


def test_nameless_axes_and_sums_of_axes_can_be_bound():
    model = make([node("Concat", ["a", "b"], ["y"], axis=1)], {"a": [1, None], "b": [1, "past + 1"], "c": [1, "past"]})
    with pytest.raises(NnperfError, match=r'dims={"a\[1\]": 64, "past": 64}'):
        analyze(model)
    assert analyze(model, dims={"a[1]": 3, "past": 4}).outputs[0].shape == (1, 8)


def test_one_given_input_binds_the_axes_of_the_others():
    assert {each.shape for each in analyze(TEXT, {"ids": (2, 5)}).inputs} == {(2, 5)}


def test_generated_inputs_are_seeded_and_valid_as_indices_and_masks():
    first, second = (resolve(build(TEXT, "text"), None, {"batch": 4, "sequence": 50}).arrays for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert (first["ids"].max(), first["token_type_ids"].max(), first["attention_mask"].min()) == (29, 1, 1)


def test_generated_sequence_lengths_cover_the_whole_sequence():
    rnn = node("RNN", ["x", "w", "r", "", "n"], ["y"], hidden_size=2)
    model = make([rnn], {"x": [7, 3, 4], "n": info("n", [3], "i4")}, {"w": rand(1, 2, 4), "r": rand(1, 2, 2)})
    assert resolve(build(model, "rnn")).arrays["n"].tolist() == [7, 7, 7]


def test_a_generated_input_has_a_size_limit():
    with pytest.raises(NnperfError, match="over the limit of 16.0 GiB"):
        profile(IMAGE, dims={"batch": 10**9}, device="cpu")


@pytest.mark.parametrize(
    ("inputs", "dims", "message"),
    [
        ({"imgae": rand(1, 3, 8, 8)}, None, "no input 'imgae'.*Did you mean 'image'"),
        (rand(1, 3, 8, 8, dtype="f8"), None, r"dtype float64, but the model takes float32.*astype\('float32'\)"),
        (rand(3, 8, 8), None, r"rank is 3, not 4. Add the batch axis"),
        (rand(1, 8, 8, 3), None, r"layout differs.*transpose\(0, 3, 1, 2\)"),
        ((1, 3, 9, 9), None, "has shape 1x3x9x9, but the model takes batch x 3 x 8 x 8"),
        ((-1, 3, 8, 8), None, "Give each axis its real size"),
        ([1, 3, 8, 8], None, "Write a shape as a tuple"),
        (None, {"bacth": 2}, "no dynamic axis 'bacth'. Did you mean 'batch'"),
        (None, {"batch": 1.5}, "whole number"),
        ((3, 3, 8, 8), {"batch": 2}, "dims sets 'batch' to 2, but the input 'image' has 3"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_wrong_inputs_get_the_cause_and_the_fix(inputs, dims, message):
    with pytest.raises(NnperfError, match=message):
        analyze(IMAGE, inputs, dims=dims)


def test_a_wrong_layout_on_fully_dynamic_axes_is_caught_at_the_first_layer():
    model = make([node("Conv", ["x", "w"], ["y"], "stem")], {"x": list("nchw")}, {"w": rand(2, 3, 1, 1)})
    with pytest.raises(NnperfError, match="stem"):
        analyze(model, (1, 8, 8, 3))


def test_generated_segment_ids_fit_their_own_table():
    tables = {"word": rand(99, 8), "position": rand(512, 8), "segment": rand(2, 8), "gamma": rand(8), "beta": rand(8)}
    embed = node("EmbedLayerNormalization", ["ids", "types", *tables], ["y", "mask"], domain="com.microsoft")
    model = make([embed], dict.fromkeys(["ids", "types"], np.zeros((1, 16), "i4")), tables)
    assert set(resolve(build(model, "model")).arrays["types"].ravel()) == {0, 1}


def recurrent(*before):
    last = node("LSTM", ["r", "w", "v", "", "lens"], ["y"], hidden_size=2)
    return [*before, last], {"w": rand(1, 8, 8), "v": rand(1, 8, 2), "k": rand(8, 80, 3), "table": rand(9, 8)}


@pytest.mark.parametrize(
    ("graph", "data", "batch"),
    [
        (recurrent(node("Relu", ["x"], ["r"])), rand(20, 32, 8), 32),
        (
            recurrent(node("Conv", ["x", "k"], ["c"], pads=[1, 1]), node("Transpose", ["c"], ["r"], perm=[2, 0, 1])),
            rand(1, 80, 20),
            1,
        ),
        (recurrent(node("Gather", ["table", "x"], ["r"])), np.zeros((20, 32), "i8"), 32),
        (([node("Relu", ["x"], ["r"]), node("ReverseSequence", ["r", "lens"], ["y"])], {}), rand(20, 32, 8), 32),
    ],
    ids=["time first", "channels first", "embedded", "reversed"],
)
def test_generated_lengths_are_those_of_the_time_axis(graph, data, batch):
    model = build(make(graph[0], {"x": data, "lens": np.zeros(batch, "i4")}, graph[1]), "model")
    assert set(resolve(model, None, None, Path()).array("lens")) == {20}


def test_a_length_that_indexes_a_table_stays_inside_it():
    nodes = [node("Gather", ["table", "length"], ["row"]), node("Add", ["x", "row"], ["y"])]
    model = build(make(nodes, {"x": [1, 64, 8], "length": np.zeros(1, "i8")}, {"table": rand(4, 8)}), "model")
    assert resolve(model, None, None, Path()).array("length") == 3
