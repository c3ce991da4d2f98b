"""Writing our graph back to ONNX, with a unique tag as the name of each node and inner tensor.

Tags survive inside the names that onnxruntime gives to fused kernels, which is how kernel time is attributed to the
user's nodes. They also remove missing, repeated and quoted names, each of which breaks the runtime's profile.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from . import dtypes
from .graph import STANDARD, Graph, Model, Node, StoredTensor
from .roles import RANDOM

NODE_TAG = re.compile(r"<n(\d+)>")
TENSOR_TAG = re.compile(r"<t(\d+)>")
SUBGRAPH_RUN_TAG = re.compile(r"<v(\d+):(\w+)>")
ARGUMENT_TAG = re.compile(r"<a(\d+):(\d+)>")

Fill = Callable[[int, StoredTensor, TensorProto], None]
"""Writes the data of a stored tensor, given by number, into an empty message."""


def tensor_names(model: Model) -> list[str]:
    """The emitted name of each tensor.

    The model's inputs and outputs keep their names, as do those of subgraphs that ops like BeamSearch feed by name.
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


def emit(model: Model, fill: Fill, *, seeded: bool = False, observing: bool = False) -> ModelProto:
    """The model without metadata or doc strings. `seeded` gives its random ops a fixed seed.

    `observing` drops declared shapes, which may be stale, and adds a node to each subgraph that marks each of its runs.
    Where no rule gives the shapes of a subgraph's inputs, it adds Identity nodes so that the profile records them.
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
        if seeded and node.op_type in RANDOM and node.domain == STANDARD and "seed" not in node.attributes:
            target.attribute.append(helper.make_attribute("seed", model.counting_seed))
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


def copy_values(stored: StoredTensor, target: TensorProto) -> None:
    target.CopyFrom(stored.load())
    target.ClearField("doc_string")
    target.ClearField("metadata_props")
