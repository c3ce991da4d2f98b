"""Whether `parity` names the op that was given wrong weights, for MatMuls all through all-MiniLM-L6-v2.

python -m benchmarks.parity
"""

import onnx
from onnx import numpy_helper

from pytest_nnperf import compare

from . import corpus

LAYERS = {
    0: "attention/self/query",
    1: "attention/self/value",
    2: "intermediate/dense",
    3: "attention/self/key",
    4: "attention/output/dense",
    5: "output/dense",
}


def with_wrong_weights(name):
    """The rows of that op's matrix are in reverse order."""
    model = onnx.load(corpus.minilm())
    weight = next(node.input[1] for node in model.graph.node if node.name == name)
    tensor = next(each for each in model.graph.initializer if each.name == weight)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], weight))
    return model


if __name__ == "__main__":
    named = 0
    for layer, part in LAYERS.items():
        name = f"/encoder/layer.{layer}/{part}/MatMul"
        settings = {"dims": corpus.MINILM_DIMS, "device": "cpu", "timing": False, "parity": {"cosine": 0.999}}
        found = compare(corpus.minilm(), with_wrong_weights(name), **settings)
        named += not found.passed and found.op_diff[0].name == name
    print(found.view(width=110))
    print(f"Named first: {named} of {len(LAYERS)}")
