"""Learned values stay out of a twin, whether or not they count as weights."""

import gzip

import numpy as np
import pytest

from tests.models import info, make, node, rand

DRAW = np.random.default_rng(0)
WIDE, MASK, ORDER = DRAW.integers(-900, 900, (64, 64)), DRAW.random((64, 64)) < 0.5, DRAW.permutation(64)


def upstream_of_a_shape():
    nodes = [node("Cast", ["x"], ["i"], to=7), node("MatMul", ["i", "s"], ["t"]), node("NonZero", ["t"], ["y"])]
    return make(nodes, {"x": [1, 64]}, {"s": WIDE}), WIDE[0].tobytes()


def a_pruning_mask():
    nodes = [node("Where", ["s", "w", "zero"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    return make(nodes, {"x": [1, 64]}, {"s": MASK, "w": rand(64, 64), "zero": np.float32(0)}), MASK[0].tobytes()


def a_selection_of_features():
    return make([node("Gather", ["x", "s"], ["y"], axis=1)], {"x": [1, 64]}, {"s": ORDER}), ORDER.tobytes()


def a_text():
    nodes = [node("StringConcat", ["s", "x"], ["y"])]
    return make(nodes, {"x": info("x", [1], object)}, {"s": np.array(["the hidden prompt"], object)}), b"hidden prompt"


def a_vocabulary():
    encoder = node(
        "LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_strings=["client-a", "b"], values_int64s=[1, 2]
    )
    model = make([encoder], {"x": info("x", [1], object)})
    model.opset_import[1].version = 2
    return model, b"client-a"


def a_list_of_names_as_a_pattern():
    match = node("RegexFullMatch", ["x"], ["y"], pattern="|".join(f"client-{each}" for each in range(99)))
    return make([match], {"x": info("x", [1], object)}, opset=20), b"client-17"


def codes_into_a_converted_codebook():
    nodes = [node("Cast", ["b"], ["c"], to=1), node("GatherND", ["c", "s"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    codes = WIDE[..., None] % 256
    return make(nodes, {"x": [1, 64]}, {"b": rand(256, dtype="f2"), "s": codes}), codes[0].tobytes()


def selecting(secret, *nodes, **stored):
    """The nodes make the mask "m" from the secret "s"."""
    picked = node("Compress", ["x", "m"], ["y"], axis=1)
    return make([*nodes, picked], {"x": [1, secret.size]}, {"s": secret, **stored}), secret.tobytes()


def gates_as_a_mask():
    return selecting(rand(64) * MASK[0], node("Cast", ["s"], ["m"], to=9))


def a_few_scores_over_a_threshold():
    return selecting(rand(8), node("Greater", ["s", "zero"], ["m"]), zero=np.float32(0))


def whole_scores_over_a_threshold():
    return selecting(WIDE[0], node("Greater", ["s", "zero"], ["m"]), zero=np.int64(0))


def a_negated_mask():
    return selecting(MASK[0], node("Not", ["s"], ["m"]))


def a_sliced_mask():
    return selecting(MASK[0], node("Slice", ["s", "start", "end"], ["m"]), start=[0], end=[64])


@pytest.mark.parametrize(
    "case",
    [
        upstream_of_a_shape,
        a_pruning_mask,
        a_selection_of_features,
        a_text,
        a_vocabulary,
        a_list_of_names_as_a_pattern,
        codes_into_a_converted_codebook,
        gates_as_a_mask,
        a_few_scores_over_a_threshold,
        whole_scores_over_a_threshold,
        a_negated_mask,
        a_sliced_mask,
    ],
)
def test_no_file_of_the_baseline_holds_it(project, case):
    model, secret = case()
    project.save(model)
    project.record()
    files = [gzip.decompress(each) if name.endswith(".twin") else each for name, each in project.files().items()]
    assert not any(secret in each for each in files) and project.check().ret == 0


def test_a_causal_mask_is_kept(project):
    causal = np.tril(np.ones((64, 64), bool))
    project.save(make([node("Where", ["s", "x", "low"], ["y"])], {"x": [64, 64]}, {"s": causal, "low": np.float32(-9)}))
    project.record()
    assert causal.tobytes() in gzip.decompress(project.twin.read_bytes())


@pytest.mark.parametrize("case", [gates_as_a_mask, a_negated_mask])
def test_a_hidden_mask_selects_as_many_so_the_twin_is_kept(project, case):
    project.save(case()[0])
    project.record()
    assert project.twin.exists()
