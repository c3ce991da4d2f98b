"""Batch-1 models that are bound by their weights, and an edit that makes each about a tenth slower.

The edit adds work of the model's own kind: more weights to read.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from examples import networks

from . import corpus

STACKS = {"stack8": (1024, 2), "stack16": (1024, 4), "stack32": (2048, 2), "stack96": (2048, 6), "stack400": (2048, 25)}
NAMES = [*STACKS, "embedding", "decode"]
CULPRIT = "added/MatMul"
ADDED_DEPTH = 1024


def stack(name, seed):
    width, layers = STACKS[name]
    b, x = networks.Builder(seed), "x"
    for index in range(layers):
        x = b.op("MatMul", f"layer.{index}/MatMul", x, b.weight(width, width))
    return b.model(name, [1, width], x)


def embedding(seed, rows=1 << 18, width=128, lookups=1 << 13):
    """A table of 128 MiB, of which each call reads 4 MiB. The rows are spread by multiplying the generated ids."""
    b = networks.Builder(seed)
    spread = b.op("Mul", "spread", "x", b.constant(np.random.default_rng(0).integers(0, rows, lookups)))
    found = b.op("Gather", "lookup", b.weight(rows, width), b.op("Mod", "wrap", spread, b.constant(np.int64(rows))))
    model = b.model("embedding", [lookups], b.op("ReduceMean", "pool", found, b.constant([0])))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    return model


def decode(seed, folder):
    """SmolLM2-135M in int4. Another seed gives other weights: the packed bytes of each matrix in another order."""
    model = onnx.load(corpus.smollm2_decode_step(folder))
    for tensor in model.graph.initializer if seed else ():
        if tensor.data_type == TensorProto.UINT8:
            tensor.raw_data = np.roll(np.frombuffer(tensor.raw_data, np.uint8), seed).tobytes()
    return model


def build(name, seed, folder):
    return stack(name, seed) if name in STACKS else embedding(seed) if name == "embedding" else decode(seed, folder)


def with_added_weights(model, columns):
    """A copy with one more output: a row that is made from the first output, times a matrix of so many columns."""
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    weight = np.random.default_rng(0).standard_normal((ADDED_DEPTH, columns), np.float32) / 32
    stored = {"added/weight": weight, "added/flat": [1, -1], "added/row": [1, ADDED_DEPTH]}
    stored |= {"added/start": [0, 0], "added/end": [1, 1]}
    edited.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in stored.items())
    steps = [("Reshape", ["flat"]), ("Slice", ["start", "end"]), ("Expand", ["row"]), ("MatMul", ["weight"])]
    x = model.graph.output[0].name
    for op_type, operands in steps:
        name = f"added/{op_type}"
        edited.graph.node.append(
            helper.make_node(op_type, [x, *(f"added/{each}" for each in operands)], [x := name], name)
        )
    edited.graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, None))
    return edited


def save(model, path):
    """The decoder keeps its weights as external data, as it is published."""
    data = path.with_suffix(".data")
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=path.name.startswith("decode"), location=data.name)
