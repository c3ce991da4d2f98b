"""Real architectures that need no download: two built here, and the nine that ship in the onnx wheel."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PUBLISHED = [
    "bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "squeezenet", "vgg19",
    "zfnet512",
]  # fmt: skip


def published(name):
    return Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"


class Builder:
    """Writes an ONNX graph one op at a time. Each op's output is named after it."""

    def __init__(self, seed=0):
        self.nodes, self.stored, self.random = [], [], np.random.default_rng(seed)

    def constant(self, value):
        self.stored.append(numpy_helper.from_array(np.asarray(value), f"stored{len(self.stored)}"))
        return self.stored[-1].name

    def weight(self, *shape, fan_in=None):
        scale = np.float32((fan_in or shape[0]) ** -0.5)
        return self.constant(self.random.standard_normal(shape, np.float32) * scale)

    def op(self, op_type, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def linear(self, name, x, before, after):
        product = self.op("MatMul", f"{name}/MatMul", x, self.weight(before, after))
        return self.op("Add", f"{name}/Add", product, self.weight(after))

    def model(self, name, input_shape, output):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.stored)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])


def transformer(widths=(512, 512), hidden=128, heads=4, seed=0):
    """A pre-norm encoder with one block for each feed-forward width."""
    b, x = Builder(seed), "x"

    def norm(name, x):
        return b.op("LayerNormalization", name, x, b.weight(hidden, fan_in=1), b.weight(hidden))

    def in_heads(name, x, order):
        split = b.op("Reshape", f"{name}/Reshape", b.linear(name, x, hidden, hidden), b.constant([0, 0, heads, -1]))
        return b.op("Transpose", f"{name}/Transpose", split, perm=order)

    for index, width in enumerate(widths):
        at, ffn = f"block.{index}/attention", f"block.{index}/ffn"
        normed = norm(f"{at}/norm", x)
        query, value = (in_heads(f"{at}/{part}", normed, [0, 2, 1, 3]) for part in ("query", "value"))
        scores = b.op("MatMul", f"{at}/scores", query, in_heads(f"{at}/key", normed, [0, 2, 3, 1]))
        scores = b.op("Mul", f"{at}/scale", scores, b.constant(np.float32((hidden / heads) ** -0.5)))
        mixed = b.op("MatMul", f"{at}/mix", b.op("Softmax", f"{at}/Softmax", scores), value)
        mixed = b.op("Transpose", f"{at}/Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = b.op("Reshape", f"{at}/Reshape", mixed, b.constant([0, 0, -1]))
        x = b.op("Add", f"{at}/residual", x, b.linear(f"{at}/out", mixed, hidden, hidden))
        inner = b.op("Gelu", f"{ffn}/Gelu", b.linear(f"{ffn}/up", norm(f"{ffn}/norm", x), hidden, width))
        x = b.op("Add", f"{ffn}/residual", x, b.linear(f"{ffn}/down", inner, width, hidden))
    return b.model("transformer", ["batch", "sequence", hidden], x)


def lstm(features=40, hidden=128, classes=30, seed=0):
    """Two bidirectional layers under a classifier, as in a small acoustic model."""
    b, x = Builder(seed), "x"
    for index, size in enumerate((features, 2 * hidden)):
        weights = [b.weight(2, 4 * hidden, each, fan_in=each) for each in (size, hidden)]
        bias = b.weight(2, 8 * hidden, fan_in=hidden)
        x = b.op("LSTM", f"layer.{index}/LSTM", x, *weights, bias, hidden_size=hidden, direction="bidirectional")
        x = b.op("Transpose", f"layer.{index}/Transpose", x, perm=[0, 2, 1, 3])
        x = b.op("Reshape", f"layer.{index}/Reshape", x, b.constant([0, 0, -1]))
    scores = b.op("LogSoftmax", "head/LogSoftmax", b.linear("head", x, 2 * hidden, classes))
    return b.model("lstm", ["steps", "batch", features], scores)
