"""From our graph back to ONNX, with a unique tag for each node and inner tensor.

Tags survive inside the names that onnxruntime gives to fused kernels, which is how time finds its way back to the
user's nodes. They also remove missing, repeated and quoted names, each of which breaks the runtime's profile.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from . import dtypes
from .graph import STANDARD, Graph, Model, Node, Stored
from .roles import RANDOM

NODE_TAG = re.compile(r"<n(\d+)>")
TENSOR_TAG = re.compile(r"<t(\d+)>")
VISIT_TAG = re.compile(r"<v(\d+):(\w+)>")
ARGUMENT_TAG = re.compile(r"<a(\d+):(\d+)>")

_INLINE_LIMIT_BYTES = 1 << 30
_PAGE_BYTES = 1 << 16
Fill = Callable[[int, Stored, TensorProto], None]
"""Writes the data of a stored tensor, given by number, into an empty message."""


def tensor_names(model: Model) -> list[str]:
    """The emitted name of each tensor.

    The model's own inputs and outputs keep theirs. So do those of subgraphs that BeamSearch and its kin feed by name.
    """
    names = ["", *(f"<t{number}>" for number in range(1, len(model.names)))]
    for graph in (model.graph, *(graph for node in model.nodes if node.domain for graph in node.graphs.values())):
        for number in (*graph.inputs, *graph.outputs):
            names[number] = model.names[number]
    return names


def untag(model: Model, message: str) -> str:
    """A runtime's message with the user's names in place of tags."""
    message = NODE_TAG.sub(lambda tag: model.nodes[int(tag[1])].name, message)
    return TENSOR_TAG.sub(lambda tag: model.names[int(tag[1])], message)


def emit(model: Model, fill: Fill, *, observing: bool = False) -> ModelProto:
    """The model without metadata or doc strings, and with its random ops seeded.

    `observing` drops declared shapes, which may be stale, and gives each subgraph a node that marks a visit to it.
    Where no rule gives the shapes of a subgraph's inputs, it adds nodes that show them.
    """
    names = tensor_names(model)

    def describe(number: int, info: ValueInfoProto, *, keep_shape: bool) -> None:
        info.name = names[number]
        if number in model.declared:
            info.type.CopyFrom(model.declared[number])
            if not keep_shape and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")

    def write_node(node: Node, target: NodeProto) -> None:
        number = model.numbers[node]
        target.name, target.op_type = f"<n{number}>", node.op_type
        if node.domain:
            target.domain = node.domain
        target.input.extend(names[each] for each in node.inputs)
        target.output.extend(names[each] for each in node.outputs)
        for attribute in node.attributes.values():
            target.attribute.append(attribute)
            target.attribute[-1].ClearField("doc_string")
        if node.outputs and node.outputs[0] in model.stored:
            value = target.attribute.add(name="value", type="TENSOR").t
            fill(node.outputs[0], model.stored[node.outputs[0]], value)
            value.ClearField("name")
        if node.op_type in RANDOM and node.domain == STANDARD and "seed" not in node.attributes:
            target.attribute.append(helper.make_attribute("seed", 1.0))
        for key, graph in node.graphs.items():
            inner = target.attribute.add(name=key, type="GRAPH").g
            write_graph(graph, inner)
            if observing:
                tag = f"<v{number}:{key}>"
                inner.node.append(helper.make_node("Constant", [], [tag + "in"], value=_ZERO))
                inner.node.append(helper.make_node("Identity", [tag + "in"], [tag + "out"], name=tag))
                for tensor in graph.inputs if node.domain else ():
                    tag = f"<a{number}:{tensor}>"
                    inner.node.append(helper.make_node("Identity", [names[tensor]], [tag + "out"], name=tag))

    def write_graph(graph: Graph, target: GraphProto) -> None:
        target.name = "graph"
        for number in graph.inputs:
            describe(number, target.input.add(), keep_shape=True)
        for number in graph.outputs:
            describe(number, target.output.add(), keep_shape=not observing or graph is not model.graph)
        for number in graph.initializers:
            tensor = target.initializer.add()
            fill(number, model.stored[number], tensor)
            tensor.name = names[number]
        outputs = set(graph.outputs)
        for node in graph.nodes:
            write_node(node, target.node.add())
            for number in node.outputs:
                if number in model.declared and number not in outputs:
                    describe(number, target.value_info.add(), keep_shape=not observing)

    proto = ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in model.opsets.items())
    write_graph(model.graph, proto.graph)
    return proto


_ZERO = helper.make_tensor("", dtypes.FLOAT, [1], [0.0])


def copy_values(stored: Stored, target: TensorProto) -> None:
    target.CopyFrom(stored.load())
    target.ClearField("doc_string")
    target.ClearField("metadata_props")


def write(model: Model, path: Path, *, observing: bool = False) -> None:
    """Saves a runnable copy. Weights that would not fit in one protobuf message go in a file beside it."""
    inline = sum(stored.nbytes for stored in model.stored.values()) < _INLINE_LIMIT_BYTES
    data_path = path.with_suffix(".data")

    def fill(number: int, stored: Stored, target: TensorProto) -> None:
        if inline or stored.nbytes < _PAGE_BYTES or stored.dtype == dtypes.STRING:
            copy_values(stored, target)
            return
        content = stored.load().raw_data or numpy_helper.from_array(stored.array()).raw_data
        with data_path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            place = {"location": data_path.name, "offset": file.tell(), "length": len(content)}
            file.write(content)
        target.MergeFrom(TensorProto(dims=stored.shape, data_type=stored.dtype, data_location=TensorProto.EXTERNAL))
        for key, value in place.items():
            target.external_data.add(key=key, value=str(value))

    # Protobuf merges messages that follow each other, so large weights are appended one at a time and never all held.
    large = {number for number in model.graph.initializers if model.stored[number].nbytes >= _PAGE_BYTES}
    rest = replace(model.graph, initializers=[number for number in model.graph.initializers if number not in large])
    names = tensor_names(model)
    with path.open("wb") as file:
        file.write(emit(replace(model, graph=rest), fill, observing=observing).SerializeToString())
        for number in sorted(large):
            part = ModelProto()
            fill(number, model.stored[number], part.graph.initializer.add())
            part.graph.initializer[0].name = names[number]
            file.write(part.SerializeToString())
