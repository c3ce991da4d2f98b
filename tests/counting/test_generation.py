"""onnxruntime's generation ops run a decoder subgraph once for each token."""

import numpy as np
import pytest

from pytest_nnperf import analyze, profile
from tests.models import MICROSOFT, graph, info, make, node, rand

HIDDEN, HEADS, WORDS, PROMPT, LENGTH = 8, 2, 11, 3, 7


def generator(op_type, beams):
    steps = [
        node("Gather", ["table", "input_ids"], ["embedded"]),
        node(
            "Attention", ["embedded", "qkv", "bias", "attention_mask", "past_0"], ["mixed", "present_0"], "attend",
            domain=MICROSOFT, num_heads=HEADS, unidirectional=1,
        ),
        node("MatMul", ["mixed", "head"], ["logits"], "head"),
    ]  # fmt: skip
    inputs = [info(name, ["batch", "new"], "i4") for name in ("input_ids", "position_ids")]
    inputs += [info("attention_mask", ["batch", "all"], "i4"), info("past_0", [2, "batch", HEADS, "past", 4])]
    outputs = [info("logits", ["batch", "new", WORDS]), info("present_0", [2, "batch", HEADS, "all", 4])]
    weights = {"table": (WORDS, HIDDEN), "qkv": (HIDDEN, 3 * HIDDEN), "bias": (3 * HIDDEN,), "head": (HIDDEN, WORDS)}
    decoder = graph(steps, inputs, outputs, {name: rand(*shape) for name, shape in weights.items()})
    limits = {"longest": LENGTH, "shortest": LENGTH - 1} | (
        {"beams": beams, "returned": 1, "penalty": 1} if beams > 1 else {}
    )
    search = node(
        op_type,
        ["input_ids", *limits],
        ["y"],
        "search",
        domain=MICROSOFT,
        decoder=decoder,
        eos_token_id=0,
        pad_token_id=0,
    )
    stored = {name: np.array([value], "f4" if name == "penalty" else "i4") for name, value in limits.items()}
    return make([search], {"input_ids": info("input_ids", [1, PROMPT], "i4")}, stored, [info("y", None, "i4")])


@pytest.mark.parametrize(("op_type", "beams"), [("GreedySearch", 1), ("BeamSearch", 2)])
def test_the_decoder_is_counted_for_each_step_with_its_growing_cache(op_type, beams):
    steps = [(PROMPT, PROMPT), *((1, keys) for keys in range(PROMPT + 1, LENGTH))]
    macs = beams * sum(new * HIDDEN * (3 * HIDDEN + 2 * keys + WORDS) for new, keys in steps)
    result = analyze(generator(op_type, beams))
    assert (result.macs, result.uncounted, result.depends_on_values) == (macs, (), True)
    assert result.ops[0].elementwise_flops == 5 * beams * WORDS * len(steps)


def test_the_decoders_ops_are_timed_under_their_own_names():
    result = profile(generator("BeamSearch", 2), device="cpu", runs=2)
    assert all(op.kernel for op in result.ops) and result.profile.attributed == 1
