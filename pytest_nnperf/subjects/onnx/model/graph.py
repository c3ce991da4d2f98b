"""The graph that everything else works on: functions inlined, nodes sorted, tensors numbered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ....core.errors import NnperfError, brief, suggest
from ....core.results import Shape
from . import dtypes

ABSENT = 0
"""The number of an optional input or output that was left out."""
STANDARD = ""
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
Axis = int | str
"""An axis: its fixed size, or its key in `dims` if it is dynamic."""
_UNNAMED = ("?", "None", "-1")
_CHUNK_BYTES = 1 << 20


class FileRegion(NamedTuple):
    """The file and the offset of a tensor's raw bytes."""

    file: Path
    offset: int


class TensorSource(NamedTuple):
    """How to read a tensor: as a message or, to avoid loading a large one at once, as a file region or a stream."""

    load: Callable[[], TensorProto]
    locate: Callable[[], FileRegion] | None = None
    stream: Callable[[], Iterator[bytes]] | None = None
    is_external: bool = False


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that the model holds. Its values are read only on request."""

    dtype: int
    shape: Shape
    source: TensorSource
    stored_elements: int | None = None
    """The number of values that a sparse tensor stores, or None if it is dense. Both load as dense."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.shape)

    def load(self) -> TensorProto:
        return self.source.load()

    def chunks(self) -> Iterator[bytes]:
        """The values as `raw_data` holds them, in pieces."""
        if self.source.stream:
            yield from self.source.stream()
        elif self.source.locate:
            region = self.source.locate()
            with region.file.open("rb") as file:
                file.seek(region.offset)
                for start in range(0, self.nbytes, _CHUNK_BYTES):
                    yield file.read(min(_CHUNK_BYTES, self.nbytes - start))
        else:
            content = self.load().raw_data
            yield content if len(content) == self.nbytes else numpy_helper.from_array(self.array()).raw_data

    def array(self) -> dtypes.Array:
        if self.source.locate and self.dtype in dtypes.NATIVE and self.dtype != dtypes.STRING:
            file, offset = self.source.locate()
            return np.fromfile(file, dtypes.to_numpy(self.dtype), self.size, offset=offset).reshape(self.shape)
        tensor = self.load()
        try:
            if self.dtype == dtypes.INT64 and (content := tensor.raw_data):  # A fast path for the many shapes.
                return np.frombuffer(content, "<i8").reshape(self.shape)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise NnperfError(f"The tensor {tensor.name!r} is damaged ({brief(error)}). Export it again.") from None


@dataclass(slots=True, eq=False)
class Node:
    name: str
    op_type: str
    domain: str
    opset: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: dict[str, AttributeProto]
    graphs: dict[str, Graph]
    origin: NodeProto
    """The node whose metadata says where this one came from."""
    reads: tuple[int, ...]
    """The inputs that are present, and the outer tensors that its subgraphs use."""

    def attr(self, name: str, default: Any = None) -> Any:
        if name not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]
    initializers: list[int]

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by the nodes of its subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.graphs.values():
                yield from graph.walk()

    def captured(self) -> list[int]:
        own = {*self.inputs, *self.initializers, *(tensor for node in self.nodes for tensor in node.outputs)}
        used = [*(tensor for node in self.nodes for tensor in node.reads), *self.outputs]
        return [tensor for tensor in dict.fromkeys(used) if tensor not in own]


class Parameter(NamedTuple):
    modules: tuple[str, ...]
    """The names of the modules that hold it. A tied weight has several."""
    size: int
    is_of_a_batch_norm: bool = False


@dataclass(eq=False)
class Model:
    name: str
    graph: Graph
    ir_version: int
    opsets: dict[str, int]
    names: list[str]
    """Each tensor's name in the file, by number."""
    stored: dict[int, StoredTensor]
    declared: dict[int, TypeProto]
    """Types as the file states them. Their shapes may be stale."""
    file: Path | None = None
    """The file that holds just this model, if there is one."""
    own_params: tuple[Parameter, ...] | None = None
    """The parameters, in order, of the torch module that this model was exported from."""
    counting_seed: float = 1.0
    """The seed that random ops get when a run is needed to count them."""
    is_part: bool = False

    @cached_property
    def nodes(self) -> list[Node]:
        """All nodes. A node's position here is its number, and the position of its `Op` in a result."""
        return list(self.graph.walk())

    @cached_property
    def numbers(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @cached_property
    def producers(self) -> dict[int, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs if tensor}

    @cached_property
    def consumers(self) -> dict[int, list[tuple[Node, int]]]:
        """For each tensor, the nodes that take it as an input, and in which position."""
        found: dict[int, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for slot, tensor in enumerate(node.inputs):
                if tensor:
                    found.setdefault(tensor, []).append((node, slot))
        return found

    @property
    def required_inputs(self) -> list[int]:
        return [tensor for tensor in self.graph.inputs if tensor not in self.stored]

    def dtype(self, tensor: int) -> int:
        """The declared element type, or 0."""
        return self.declared[tensor].tensor_type.elem_type if tensor in self.declared else 0

    def axes(self, tensor: int) -> list[Axis] | None:
        """The declared axes, or None if the rank is not declared. An unnamed dynamic one has a key like "x[0]"."""
        dims = declared_dims(self.declared.get(tensor))
        if dims is None:
            return None
        name = self.names[tensor]
        return [f"{name}[{index}]" if dim is None or dim in _UNNAMED else dim for index, dim in enumerate(dims)]

    def with_outputs(self, names: Collection[str]) -> Model:
        """The model cut down to what computes the named tensors."""
        if not names:
            return self
        known = {self.names[tensor]: tensor for node in self.graph.nodes for tensor in node.outputs if tensor}
        declared = {self.names[tensor]: tensor for tensor in self.graph.outputs}
        known |= declared
        wanted = []
        for name in names:
            tensor = known.get(name) or known.get(f"{name}:0")
            if tensor is None:
                raise NnperfError(f"{self.name} has no output {name!r}. {suggest(name, declared)}")
            wanted.append(tensor)
        return self.computing(dict.fromkeys(wanted))

    def computing(self, outputs: Iterable[int]) -> Model:
        wanted = list(outputs)
        needed = set(wanted)
        kept = []
        for node in reversed(self.graph.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads)
        graph = Graph(
            kept[::-1],
            [tensor for tensor in self.graph.inputs if tensor in needed or tensor not in self.stored],
            wanted,
            [tensor for tensor in self.graph.initializers if tensor in needed],
        )
        for node in graph.walk():
            needed.update(node.outputs, *(inner.initializers for inner in node.graphs.values()))
        stored = {key: value for key, value in self.stored.items() if key in needed}
        return replace(self, graph=graph, stored=stored, file=None, is_part=True)


def declared_dims(declared: TypeProto | None) -> list[int | str | None] | None:
    """Each axis as a size, a symbol, or None if it is dynamic and has no name. None if the rank is not declared."""
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    ]
