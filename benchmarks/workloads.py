"""Models for the verdict benchmark, and edits that add a chosen amount of real work to them."""

import statistics
import time

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from examples import networks

CULPRITS = {"matmul": "added/MatMul", "tan": "added/Tan", "exponent": "power/Pow"}
"""An added MatMul; an added op with no FLOPs; and an op that slows down with no change in any count."""


def mlp(seed):
    b, x = networks.Builder(seed), "x"
    for index in range(6):
        x = b.op("Relu", f"layer.{index}/Relu", b.linear(f"layer.{index}", x, 128, 128))
    return b.model("mlp", [48, 128], x)


def transformer(seed):
    model = networks.transformer(seed=seed)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (2, 64), strict=False):
        dim.dim_value = size
    return model


def convnet(seed):
    b, x, before = networks.Builder(seed), "x", 3
    for index, (after, stride) in enumerate([(32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]):
        weights = b.weight(after, before, 3, 3, fan_in=4.5 * before), b.weight(after)
        x = b.op("Conv", f"layer.{index}/Conv", x, *weights, strides=[stride] * 2, pads=[1] * 4)
        x, before = b.op("Relu", f"layer.{index}/Relu", x), after
    return b.model("convnet", [1, 3, 64, 64], b.op("GlobalAveragePool", "pool", x))


def resnet50(seed):
    """The published network, with drawn weights in place of its constant ones."""
    model, random = onnx.load(networks.published("resnet50")), np.random.default_rng(seed)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        values = random.standard_normal(shape, np.float32) * np.prod(shape[1:]) ** -0.5
        values = values if len(shape) > 1 else random.uniform(0.5, 1, shape)
        graph.initializer.append(numpy_helper.from_array(values.astype("f4"), node.output[0]))
        graph.node.remove(node)
    used = {name for node in graph.node for name in node.input}
    for group, keep in ((graph.input, lambda name: name not in shapes), (graph.initializer, used.__contains__)):
        for entry in [entry for entry in group if not keep(entry.name)]:
            group.remove(entry)
    model.ir_version = 9
    return onnx.version_converter.convert_version(model, 13)


MODELS = {"mlp": mlp, "transformer": transformer, "convnet": convnet, "resnet50": resnet50}


def with_branch(model, scope, op_type, rows, exponent=2.0):
    """A copy with one more output, computed from `rows` copies of a slice of the input."""
    b = networks.Builder()
    flat = b.op("Flatten", f"{scope}/Flatten", model.graph.input[0].name, axis=0)
    row = b.op("Slice", f"{scope}/Slice", flat, b.constant([0]), b.constant([128]), b.constant([1]))
    x = b.op("Expand", f"{scope}/Expand", row, b.constant([rows, 128]))
    operands = {"MatMul": lambda: [b.weight(128, 128)], "Pow": lambda: [b.constant(np.float32(exponent))], "Tan": list}
    output = b.op(op_type, f"{scope}/{op_type}", x, *operands[op_type]())
    for tensor in b.stored:
        tensor.name = f"{scope}/{tensor.name}"
    for node in b.nodes:
        node.input[:] = [f"{scope}/{name}" if name.startswith("stored") else name for name in node.input]
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    edited.graph.node.extend(b.nodes)
    edited.graph.initializer.extend(b.stored)
    edited.graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
    return edited


def runner(model):
    """A plain onnxruntime call on one thread. `model` is a path or bytes."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {each.name: np.random.default_rng(0).random(each.shape, np.float32) for each in session.get_inputs()}
    return lambda: session.run(None, feeds)


def true_change(old, new, seconds, pairs=0):
    """The slowdown and the old time, by a long interleaved measurement that uses none of the plugin's code."""
    contents, ratios, olds, end = [old.SerializeToString(), new.SerializeToString()], [], [], time.monotonic() + seconds
    while time.monotonic() < end or 2 * len(ratios) < pairs:
        started = time.monotonic()
        calls = list(map(runner, contents))
        stop = time.monotonic() + max(0.05, 3 * (time.monotonic() - started))
        for call in calls * 2:
            call()
        while time.monotonic() < stop:
            times = [0.0, 0.0]
            for side in (0, 1, 1, 0):
                if not olds or olds[-1] < 0.01:
                    calls[side]()
                began = time.thread_time()
                calls[side]()
                times[side] += time.thread_time() - began
            ratios.append(times[1] / times[0])
            olds.append(times[0] / 2)
    return statistics.median(ratios) - 1, statistics.median(olds)


def calibrate(pair, target):
    """The number of rows at which `pair(rows)` gives an old and a new model that differ by `target`."""
    _, latency = true_change(*pair(1), 0.01)
    probe = max(int(latency * 1e6), 8)  # Large enough to stand well clear of the noise.
    rows = max(round(probe * target / true_change(*pair(probe), 1)[0]), 1)
    for _ in range(5):
        change, _ = true_change(*pair(rows), 2, pairs=50)
        if abs(change / target - 1) < 0.05:
            break
        rows = max(round(rows * (target / max(change, target / 2)) ** 0.8), 1)
    return rows
