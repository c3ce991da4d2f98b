"""Stacks of batch-1 MatMuls: models that are bound by their weights, at any size."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 2048  # Each layer holds 16 MiB.


def write(path, seed, layers, external_data=False, width=WIDTH):
    """With `external_data`, the weights go to a file beside `path`, and only one layer is in memory at a time."""
    random, nodes, stored, x = np.random.default_rng(seed), [], [], "x"
    data = path.with_suffix(".data")
    data.unlink(missing_ok=True)
    for index in range(layers):
        values = random.standard_normal((width, width), np.float32) * np.float32(width**-0.5)
        name = f"layer.{index}/weight"
        stored.append(_appended(data, values, name) if external_data else numpy_helper.from_array(values, name))
        nodes.append(helper.make_node("MatMul", [x, name], [f"layer.{index}/output"], f"layer.{index}/MatMul"))
        x = nodes[-1].output[0]
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width])] for name in ("x", x))
    graph = helper.make_graph(nodes, "stack", inputs, outputs, stored)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path)


def _appended(data, values, name):
    """Appends the values to the data file. Returns a tensor that points at them."""
    tensor = TensorProto(name=name, dims=values.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    with data.open("ab") as file:
        for key, value in {"location": data.name, "offset": file.tell(), "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(values.tobytes())
    return tensor
