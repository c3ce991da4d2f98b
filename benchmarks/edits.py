"""Changes that a pull request might make to an ONNX model. Each takes a model that it may alter, and returns one."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from examples.networks import Builder

HIDDEN = 384  # MiniLM's width. The edits that add ops of this width are for MiniLM.


def retrained(model):
    random = np.random.default_rng(1)
    return _with_weights(model, lambda old: old * (1 + 0.02 * random.standard_normal(old.shape, np.float32)))


def diverged(model):
    return _with_weights(model, lambda old: np.full_like(old, np.nan))


def half_precision(model):
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(model)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converted.topological_sort()
    return converted.model


def transformer_optimised(model):
    """Fused by onnxruntime's transformer optimiser, with the inputs' types kept."""
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    fused = optimizer.optimize_by_fusion(model, "bert", num_heads=12, hidden_size=HIDDEN, optimization_options=options)
    fused.topological_sort()
    return fused.model


def dynamic_int8(model):
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as scratch:
        quantization.quantize_dynamic(model, Path(scratch, "int8.onnx"), op_types_to_quantize=["MatMul"])
        return onnx.load(Path(scratch, "int8.onnx"))


def static_qdq(model, samples):
    """Int8 by QuantizeLinear and DequantizeLinear pairs, calibrated on `samples`, a list of feeds."""
    from onnxruntime import quantization

    remaining = iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "float.onnx"), Path(scratch, "qdq.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source, target, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
        return onnx.load(target)


def with_cancelling_transposes(model):
    """Goes to channels-last and straight back after every Relu. The runtime can remove such a pair."""
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "Relu":
            result, node.output[0] = node.output[0], f"{node.name}/result"
            nodes.append(_transpose(f"{node.name}/last", node.output[0], f"{node.name}/last", [0, 2, 3, 1]))
            nodes.append(_transpose(f"{node.name}/first", f"{node.name}/last", result, [0, 3, 1, 2]))
    return _with_nodes(model, nodes)


def with_transposed_convolutions(model):
    """Swaps height and width around every 1x1 Conv. The result is the same, but the runtime cannot know that."""
    nodes, swap = [], [0, 1, 3, 2]
    for node in model.graph.node:
        if node.op_type != "Conv" or helper.get_node_attr_value(node, "kernel_shape") != [1, 1]:
            nodes.append(node)
            continue
        before = _transpose(f"{node.name}/before", node.input[0], f"{node.name}/input", swap)
        after = _transpose(f"{node.name}/after", f"{node.name}/result", node.output[0], swap)
        node.input[0], node.output[0] = before.output[0], after.input[0]
        nodes += [before, node, after]
    return _with_nodes(model, nodes)


def with_expanded_table(model):
    """Adds a lookup in a table of 256 MiB, which is 64 stored rows repeated."""
    b, repeats = Builder(), (256 << 20) // (64 * HIDDEN * 4)
    table = b.op("Tile", "table/Tile", b.weight(64, HIDDEN), b.constant([repeats, 1]))
    rows = b.op("Gather", "table/Gather", table, "input_ids")
    return _extended(model, b, {_output(model): b.op("Add", "table/Add", _detach_output(model), rows)})


def with_rare_refinement(model, steps=2000):
    """In one call of twenty, multiplies the output by one small matrix many times over.

    High draws take the slow path. With a small seed the first draw is near zero, so low ones would show it at once.
    """
    b, name, hidden = Builder(), _output(model), _detach_output(model)
    rotation = np.linalg.qr(b.random.standard_normal((HIDDEN, HIDDEN)))[0].astype("f4")  # Keeps values finite.
    b.stored.append(numpy_helper.from_array(rotation, "refine/rotation"))
    b.stored.append(numpy_helper.from_array(np.array(steps), "refine/steps"))
    step = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["go_on"], "refine/go_on"),
            helper.make_node("MatMul", ["state", "refine/rotation"], ["next"], "refine/MatMul"),
        ],
        "step",
        [_value("index", TensorProto.INT64, []), _value("go", TensorProto.BOOL, []), _value("state")],
        [_value("go_on", TensorProto.BOOL, []), _value("next")],
    )
    loop = helper.make_node("Loop", ["refine/steps", "", hidden], ["refined"], "refine/Loop", body=step)
    skip = helper.make_node("Identity", [hidden], ["kept"], "refine/skip")
    drawn = b.op("RandomUniform", "refine/RandomUniform", shape=[1])
    chosen = b.op(
        "If",
        "refine/If",
        b.op("Greater", "refine/Greater", drawn, b.constant(np.float32(1 - 1 / 20))),
        then_branch=helper.make_graph([loop], "refine", [], [_value("refined")]),
        else_branch=helper.make_graph([skip], "skip", [], [_value("kept")]),
    )
    return _extended(model, b, {name: chosen})


def with_heads(model, widths, keep_output=False):
    """Adds a two-layer token classifier for each name in `widths`, as an output of that name."""
    b, hidden, results = Builder(), _output(model), {}
    for name, width in widths.items():
        inner = b.op("Relu", f"{name}/Relu", b.linear(f"{name}/up", hidden, HIDDEN, width))
        results[name] = b.linear(f"{name}/down", inner, width, 16)
    if not keep_output:
        del model.graph.output[:]
    model.graph.output.extend(_value(name, shape=["batch_size", "sequence_length", 16]) for name in widths)
    return _extended(model, b, results)


def _with_weights(model, change):
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > 1:
            tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    return model


def _with_nodes(model, nodes):
    replacement = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(replacement.node)
    return model


def _transpose(name, source, target, order):
    return helper.make_node("Transpose", [source], [target], name, perm=order)


def _value(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def _output(model):
    return model.graph.output[0].name


def _detach_output(model):
    """Renames the tensor behind the model's output, so that new ops can go in between. Returns its new name."""
    (node,) = (node for node in model.graph.node if _output(model) in node.output)
    node.output[0] = f"{node.name}/result"
    return node.output[0]


def _extended(model, builder, outputs):
    """Appends a builder's ops and weights. `outputs` maps the model's outputs to the tensors that now give them."""
    model.graph.node.extend(builder.nodes)
    model.graph.initializer.extend(builder.stored)
    model.graph.node.extend(helper.make_node("Identity", [tensor], [name], name) for name, tensor in outputs.items())
    return model
