"""Tiny models, built in code with opset and IR versions that every supported onnxruntime loads."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

node = helper.make_node
MICROSOFT = "com.microsoft"


def rand(*shape, dtype="f4", seed=0):
    random = np.random.default_rng([seed, len(shape), *shape])
    if np.dtype(dtype).kind in "iu":
        return random.integers(1, 9, shape).astype(dtype)
    return np.asarray(random.uniform(-0.5, 0.5, shape)).astype(dtype)


def info(name, shape=None, dtype="f4"):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def graph(nodes, inputs=(), outputs=("y",), stored=None, **extra):
    """An output given by name alone has no declared type."""
    outputs = [helper.make_empty_tensor_value_info(each) if isinstance(each, str) else each for each in outputs]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (stored or {}).items()]
    return helper.make_graph(nodes, "model", inputs, outputs, tensors, **extra)


def make(nodes, inputs, stored=None, outputs=("y",), opset=20, functions=(), **extra):
    """`inputs` gives each input as a declared shape, a value info, or an array to take type and shape from."""

    def declare(name, value):
        if isinstance(value, np.ndarray):
            return info(name, value.shape, value.dtype)
        return value if isinstance(value, onnx.ValueInfoProto) else info(name, value)

    main = graph(nodes, [declare(*each) for each in inputs.items()], outputs, stored, **extra)
    domains = sorted({each.domain for each in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(main, ir_version=10, opset_imports=opsets, functions=functions)


def mlp(widths=(32, 64, 16), batch=4, seed=0, source=None):
    """MatMul, Add and Relu for each step between widths. `source` is a file for the nodes' stack traces to name."""
    nodes, stored, x = [], {}, "x"
    for index in range(len(widths) - 1):
        stored[f"w{index}"] = rand(widths[index], widths[index + 1], seed=seed + index) / widths[index] ** 0.5
        stored[f"b{index}"] = rand(widths[index + 1], seed=seed + index)
        for op_type, operands in (("MatMul", [f"w{index}"]), ("Add", [f"b{index}"]), ("Relu", [])):
            name = f"net/layer.{index}/{op_type}"
            nodes.append(node(op_type, [x, *operands], [x := f"{name}:0"], name))
            if source:
                trace = (
                    f'File "{source}", line 5, in forward\n    return self.body(x)\n'
                    f'  File "{source}", line {10 + index}, in body\n    x = self.layer{index}(x)\n'
                    '  File "/env/site-packages/torch/nn/modules/linear.py", line 134, in forward\n'
                    "    return F.linear(x)"
                )
                nodes[-1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    nodes[-1].output[0] = "y"
    return make(nodes, {"x": [batch, widths[0]]}, stored)


def mlp_macs(widths=(32, 64, 16), batch=4):
    return batch * sum(widths[index] * widths[index + 1] for index in range(len(widths) - 1))


def power(exponent):
    """An exponent of 2 is a multiply, and 2.5 is many times slower. No count tells them apart."""
    nodes = [node("MatMul", ["x", "w"], ["t"], "project"), node("Abs", ["t"], ["a"], "abs")]
    nodes.append(node("Pow", ["a", "e"], ["y"], "power"))
    return make(nodes, {"x": [128, 8]}, {"w": rand(8, 256), "e": np.float32(exponent)})


def branching(else_width=11):
    """Takes the first branch when the input's sum is positive, as that of generated inputs is."""
    cheap = graph([node("MatMul", ["x", "a"], ["p"], "cheap")], outputs=[info("p")], stored={"a": rand(7, 5)})
    steps = [node("MatMul", ["x", "b"], ["t"], "costly.0"), node("MatMul", ["t", "c"], ["q"], "costly.1")]
    costly = graph(steps, outputs=[info("q")], stored={"b": rand(7, else_width), "c": rand(else_width, 5)})
    nodes = [node("ReduceSum", ["x"], ["sum"], keepdims=0), node("Greater", ["sum", "zero"], ["flag"])]
    nodes.append(node("If", ["flag"], ["y"], "choose", then_branch=cheap, else_branch=costly))
    return make(nodes, {"x": [3, 7]}, {"zero": np.float32(0)})


def loop_body(nodes, outputs=("next",), condition=None):
    going = condition or [node("Identity", ["go"], ["again"])]
    inputs = [info("i", [], "i8"), info("go", [], "?"), info("h")]
    return graph([*nodes, *going], inputs, [info("again", [], "?"), *map(info, outputs)])


def looping(trips=6):
    body = loop_body([node("MatMul", ["h", "w"], ["next"], "step")])
    stored = {"trips": np.int64(trips), "start": np.array(True), "w": rand(5, 5)}
    return make([node("Loop", ["trips", "start", "x"], ["y"], "loop", body=body)], {"x": [3, 5]}, stored)


def weight_shaped(seed=0):
    """The size of its output follows from the values of its weights, as a speech synthesiser's does."""
    weights = np.abs(rand(64, 512, seed=seed)) * np.where(np.arange(512) < 40, 20, -1).astype("f4")
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Relu", ["t"], ["r"]), node("NonZero", ["r"], ["y"])]
    return make(nodes, {"x": [4, 64]}, {"w": weights})


def with_unknown_op(**extra):
    nodes = [
        node("MatMul", ["x", "w"], ["t"], "before"),
        node("Mystery", ["t"], ["m"], "odd", domain="com.example"),
        node("MatMul", ["m", "w"], ["y"], "after"),
    ]
    return make(nodes, {"x": extra.pop("shape", [3, 5])}, {"w": rand(5, 5)}, **extra)


def run(model, feeds):
    """What onnxruntime itself gives, unoptimised."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"]).run(None, feeds)
