"""Building our graph from an ONNX message."""

from __future__ import annotations

import heapq
import os
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
    numpy_helper,
)

from ....core.errors import NnperfError
from ....core.files import LFS_POINTER_START
from ....core.garbage import collector_paused
from . import dtypes
from .graph import ABSENT, STANDARD, FileRegion, Graph, Model, Node, StoredTensor, TensorSource
from .roles import WITH_SUBGRAPHS
from .skim import DEFERRED, MAX_NESTING

MAX_NODES = 500_000
_GRAPH, _TENSOR, _EXTERNAL = AttributeProto.GRAPH, AttributeProto.TENSOR, TensorProto.EXTERNAL  # Slow to look up.
_LITERALS = {"float": dtypes.FLOAT, "int": dtypes.INT64, "string": dtypes.STRING}


class MissingWeightsError(NnperfError):
    """External data is absent. Counting can go on without it; running cannot."""


def _locate_external(tensor: TensorProto, folder: Path | None) -> FileRegion:
    entry = {item.key: item.value for item in tensor.external_data}
    location = entry.get("location", "")
    if folder is None:
        raise MissingWeightsError(
            f"The weights are external data in {location!r}, and a model given in memory has no folder to look in. "
            "Pass the model's path instead."
        )
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise MissingWeightsError(f"The external data {location!r} is outside the model's folder. Save it inside.")
    try:
        with (folder / location).open("rb") as file:
            is_pointer = file.read(len(LFS_POINTER_START)) == LFS_POINTER_START
            offset = file.seek(int(entry.get("offset") or 0))
            end = file.seek(0, os.SEEK_END)
    except (OSError, ValueError):
        raise MissingWeightsError(
            f"The model's external data file {location!r} is missing from {folder}. Put it beside the model."
        ) from None
    if is_pointer:
        raise MissingWeightsError(f"The external data {location!r} is a Git LFS pointer. Run `git lfs pull`.")
    if end - offset < dtypes.byte_size(tensor.data_type, tensor.dims):
        raise MissingWeightsError(f"The external data {location!r} is truncated. Download or export it again.")
    return FileRegion(folder / location, offset)


def _external(tensor: TensorProto, folder: Path | None) -> TensorSource:
    def load() -> TensorProto:
        region = _locate_external(tensor, folder)
        with region.file.open("rb") as file:
            file.seek(region.offset)
            data = file.read(dtypes.byte_size(tensor.data_type, tensor.dims))
        return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)

    return TensorSource(load, partial(_locate_external, tensor, folder), is_external=True)


def _opsets(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {STANDARD if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


@dataclass(frozen=True)
class _Context:
    """What a node inherits from the function call and the graphs around it."""

    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    caller: NodeProto | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)


class _Builder:
    def __init__(self, proto: ModelProto, name: str, sources: Sequence[TensorSource], folder: Path | None) -> None:
        self.name, self.sources, self.folder = name, sources, folder
        self.opsets = _opsets(proto.opset_import)
        self.functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
        self.names = [""]
        self.stored: dict[int, StoredTensor] = {}
        self.declared: dict[int, TypeProto] = {}
        self.literals: dict[tuple[object, ...], StoredTensor] = {}
        self.count = 0

    def invalid(self, problem: str) -> NnperfError:
        return NnperfError(f"{self.name} is not a valid ONNX model: {problem}. Export it again.")

    def define(self, name: str, scope: MutableMapping[str, int]) -> int:
        if not name:
            return ABSENT
        scope[name] = number = len(self.names)
        self.names.append(name)
        return number

    def tensor(self, proto: TensorProto) -> StoredTensor:
        shape = tuple(proto.dims[:])
        if min(shape, default=0) < 0 or not dtypes.BITS.get(proto.data_type):
            raise self.invalid(f"the tensor {proto.name!r} has a negative size or an unknown type")
        entries = proto.external_data
        if entries and entries[-1].key == DEFERRED:
            index = entries[-1].value
            if not index.isdecimal() or int(index) >= len(self.sources):
                raise self.invalid(f"the tensor {proto.name!r} has no data")
            return StoredTensor(proto.data_type, shape, self.sources[int(index)])
        if proto.data_location == _EXTERNAL:
            return StoredTensor(proto.data_type, shape, _external(proto, self.folder))
        return StoredTensor(proto.data_type, shape, TensorSource(lambda: proto))

    def sparse(self, proto: SparseTensorProto) -> StoredTensor:
        values, indices, shape = self.tensor(proto.values), self.tensor(proto.indices), tuple(proto.dims)

        def densify() -> TensorProto:
            dense, where = np.zeros(shape, dtypes.to_numpy(values.dtype)), indices.array()
            dense[tuple(where.T) if where.ndim == 2 else np.unravel_index(where, shape)] = values.array()
            return numpy_helper.from_array(dense)

        return StoredTensor(values.dtype, shape, TensorSource(densify), values.size)

    def constant(self, attribute: AttributeProto) -> StoredTensor:
        if attribute.name == "value":
            return self.tensor(attribute.t)
        if attribute.name == "sparse_value":
            return self.sparse(attribute.sparse_tensor)
        dtype = _LITERALS.get(attribute.name.removeprefix("value_").removesuffix("s"))
        if dtype is None:
            raise self.invalid(f"a Constant has the attribute {attribute.name!r}")
        value = helper.get_attribute_value(attribute)
        items, shape = (value, [len(value)]) if isinstance(value, list) else ([value], [])
        return self.tensor(helper.make_tensor("", dtype, shape, items))

    def graph(self, proto: GraphProto, outer: Mapping[str, int], context: _Context) -> Graph:
        scope: MutableMapping[str, int] = ChainMap({}, outer) if outer else {}  # type: ignore[arg-type]
        inputs = {info.name: self.define(info.name, scope) for info in proto.input}
        held = [(each.name, self.tensor(each)) for each in proto.initializer]
        held += [(each.values.name, self.sparse(each)) for each in proto.sparse_initializer]
        initializers = []
        for name, stored in dict(held).items():
            initializers.append(inputs.get(name) or self.define(name, scope))
            self.stored[initializers[-1]] = stored
        first_own = min([len(self.names), *inputs.values(), *initializers])
        nodes = self.nodes(proto.node, scope, context)
        for info in (*proto.value_info, *proto.output, *proto.input):
            number = scope.get(info.name)
            if number and number >= first_own and info.HasField("type"):
                self.declared[number] = info.type
        outputs = [self.find(info.name, scope) for info in proto.output]
        return Graph(nodes, list(inputs.values()), outputs, initializers)

    def find(self, name: str, scope: Mapping[str, int]) -> int:
        if name not in scope:
            raise self.invalid(f"nothing produces the tensor {name!r}, or it depends on itself")
        return scope[name]

    def nodes(self, protos: Sequence[NodeProto], scope: MutableMapping[str, int], context: _Context) -> list[Node]:
        if context.depth > MAX_NESTING:
            raise self.invalid(f"its graphs and functions are nested deeper than the limit of {MAX_NESTING}")
        self.count += len(protos)
        if self.count > MAX_NODES:
            raise NnperfError(f"{self.name} has more nodes than the limit of {MAX_NODES:,}.")
        nodes: list[Node] = []
        for position, proto in _sorted(protos):
            op_type, domain = proto.op_type, STANDARD if proto.domain == "ai.onnx" else proto.domain
            name = context.prefix + (proto.name or f"{op_type}_{position}")
            inputs = tuple([self.find(each, scope) if each else ABSENT for each in proto.input[:]])
            attributes = self.attributes(proto, context)
            function = self.functions.get((proto.domain, op_type, proto.overload)) if self.functions else None
            if function is not None:
                nodes += self.inline(function, proto, inputs, attributes, scope, replace(context, prefix=name + "/"))
                continue
            graphs = {}
            for key in [key for key, attribute in attributes.items() if attribute.type == _GRAPH]:
                graphs[key] = self.graph(attributes.pop(key).g, scope, replace(context, depth=context.depth + 1))
            outputs = tuple([self.define(each, scope) for each in proto.output[:]])
            if op_type == "Constant" and domain == STANDARD:
                if len(attributes) != 1 or len(outputs) != 1:
                    raise self.invalid(f"the Constant {name!r} does not hold exactly one value")
                self.stored[outputs[0]] = self.literal(attributes.popitem()[1], context)
            for key, attribute in attributes.items():
                if attribute.type == _TENSOR and attribute.t.external_data:
                    attributes[key] = helper.make_attribute(key, self.tensor(attribute.t).load())
            reads = tuple(filter(None, inputs)) + tuple(each for inner in graphs.values() for each in inner.captured())
            origin = proto if context.caller is None or proto.metadata_props else context.caller
            opset = context.opsets.get(domain, 1)
            nodes.append(Node(name, op_type, domain, opset, inputs, outputs, attributes, graphs, origin, reads))
        return nodes

    def literal(self, attribute: AttributeProto, context: _Context) -> StoredTensor:
        """The tensor of a Constant. One in a function is stored once, however often the function is called."""
        if context.caller is None:
            return self.constant(attribute)
        key = (context.caller.domain, context.caller.op_type, attribute.SerializeToString())
        return self.literals.setdefault(key, self.constant(attribute))

    @staticmethod
    def attributes(proto: NodeProto, context: _Context) -> dict[str, AttributeProto]:
        found = {}
        for attribute in proto.attribute[:]:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif attribute.ref_attr_name in context.arguments:
                found[attribute.name] = bound = AttributeProto()
                bound.CopyFrom(context.arguments[attribute.ref_attr_name])
                bound.name = attribute.name
        return found

    def inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: tuple[int, ...],
        attributes: Mapping[str, AttributeProto],
        scope: MutableMapping[str, int],
        context: _Context,
    ) -> list[Node]:
        opsets = _opsets(function.opset_import)
        self.opsets = opsets | self.opsets
        local = dict.fromkeys(function.input, ABSENT) | dict(zip(function.input, inputs, strict=False))
        arguments = {each.name: each for each in function.attribute_proto} | dict(attributes)
        first_own = len(self.names)
        inner = _Context({**context.opsets, **opsets}, context.depth + 1, context.prefix, call, arguments)
        nodes = self.nodes(function.node, local, inner)
        for number in range(first_own, len(self.names)):
            self.names[number] = context.prefix + self.names[number].rpartition("/")[2]
        for outer_name, formal in zip(call.output, function.output, strict=False):
            if outer_name:
                source = self.find(formal, local)
                if source >= first_own:
                    scope[outer_name], self.names[source] = source, outer_name
                else:
                    outputs = (self.define(outer_name, scope),)
                    name, opset = context.prefix + "Identity", self.opsets.get(STANDARD, 1)
                    nodes.append(Node(name, "Identity", STANDARD, opset, (source,), outputs, {}, {}, call, (source,)))
        return nodes


def _names_read(proto: NodeProto) -> list[str]:
    names = proto.input[:]
    for attribute in proto.attribute if proto.domain or proto.op_type in WITH_SUBGRAPHS else ():
        if attribute.type == _GRAPH:
            inner = attribute.g
            own = {each.name for each in inner.input} | {each.name for each in inner.initializer}
            own.update(name for node in inner.node for name in node.output)
            names += [name for node in inner.node for name in _names_read(node) if name not in own]
    return names


def _sorted(protos: Sequence[NodeProto]) -> list[tuple[int, NodeProto]]:
    """The nodes and their positions, reordered only to put producers first: onnxruntime accepts unsorted files."""
    nodes = list(protos)
    producer = {name: position for position, node in enumerate(nodes) for name in node.output[:] if name}
    if all(producer.get(name, -1) < position for position, node in enumerate(nodes) for name in _names_read(node)):
        return list(enumerate(nodes))
    waits = [{producer[name] for name in _names_read(node) if name in producer} for node in nodes]
    readers: dict[int, list[int]] = {}
    for position, wait in enumerate(waits):
        for earlier in wait:
            readers.setdefault(earlier, []).append(position)
    ready, order = [position for position, wait in enumerate(waits) if not wait], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers.get(order[-1], ()):
            waits[reader].remove(order[-1])
            if not waits[reader]:
                heapq.heappush(ready, reader)
    order += [position for position, wait in enumerate(waits) if wait]  # A cycle, which the builder reports.
    return [(position, nodes[position]) for position in order]


@collector_paused()
def build(proto: ModelProto, name: str, sources: Sequence[TensorSource] = (), folder: Path | None = None) -> Model:
    """Builds the graph. `sources` holds the tensors that `skim` left out, and `folder` any external data."""
    builder = _Builder(proto, name, sources, folder)
    if not builder.opsets:
        raise builder.invalid("it names no opset, so it may be truncated")
    try:
        graph = builder.graph(proto.graph, {}, _Context(builder.opsets))
        "".join([*builder.names, *builder.opsets, *(node.op_type + node.domain for node in graph.walk())])
    except (TypeError, ValueError) as error:  # protobuf returns non-UTF-8 text as bytes, so the join fails.
        raise builder.invalid(f"a name or a constant is damaged ({error})") from None
    return Model(name, graph, proto.ir_version, builder.opsets, builder.names, builder.stored, builder.declared)
