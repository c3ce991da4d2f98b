"""What is known about a tensor, and about one call of an op, without running anything."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from ....core.results import Shape
from ..model import dtypes
from ..model.graph import Node


class UnknownError(Exception):
    """A shape or a value that is needed cannot be known without a run."""


class Value(NamedTuple):
    dtype: int = 0
    shape: Shape | None = None
    data: dtypes.Array | None = None
    """The values, where they are known and some shape needs them."""
    items: tuple[Value, ...] | None = None
    """The members of a sequence."""
    shuffled: bool = False
    """Whether this is a sequence whose total size is known, but not which member is where."""
    constant: bool = False
    """Whether it is a weight, or is computed from weights alone."""
    varies: bool = False
    """Whether its shape, or its `data` if there is any, depends on the values fed to the model."""
    fed: bool = False
    """Whether its `data` comes from the values fed to the model."""

    @property
    def nbytes(self) -> int | None:
        if self.items is None:
            return None if self.shape is None else dtypes.byte_size(self.dtype, self.shape)
        sizes = [item.nbytes for item in self.items]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def known(self) -> bool:
        return self.shape is not None or (self.items is not None and all(item.known for item in self.items))


UNKNOWN = Value()


class OpCall:
    """One call of an op, as a formula sees it. Asking for an unknown shape leaves the op uncounted.

    Example: `register_formula("Project", lambda op: op.output_size() * op.shape(0)[-1], domain="com.example")`
    """

    def __init__(self, node: Node, inputs: Sequence[Value | None], outputs: Sequence[Value] = ()) -> None:
        self.node, self.inputs, self.outputs = node, inputs, outputs
        self.op_type = node.op_type
        self.conv_transpose = "input"

    def attr(self, name: str, default: Any = None) -> Any:
        """The value of an attribute, or `default` if the node lacks it."""
        return self.node.attr(name, default)

    def has(self, index: int) -> bool:
        """Whether an optional input is present."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Value:
        value = self.inputs[index]
        if value is None:
            raise ValueError(f"input {index} is missing")
        return value

    def shape(self, index: int = 0) -> Shape:
        """The shape of an input."""
        return _known(self.input(index))

    def size(self, index: int = 0) -> int:
        """The number of elements of an input."""
        return prod(self.shape(index))

    def dtype(self, index: int = 0) -> int:
        return self.input(index).dtype

    def ints(self, index: int) -> list[int]:
        return [int(item) for item in self.data(index).ravel()]

    def data(self, index: int) -> dtypes.Array:
        data = self.input(index).data
        if data is None:
            raise UnknownError
        return data

    def output_shape(self, index: int = 0) -> Shape:
        return _known(self.outputs[index])

    def output_size(self, index: int = 0) -> int:
        """The number of elements of an output."""
        return prod(self.output_shape(index))

    def bytes_for(self, elements: int) -> int:
        """The size in bytes of `elements` values of the first input's type."""
        return dtypes.byte_size(self.dtype(), [elements])

    @property
    def input_shapes(self) -> list[Shape | None]:
        """The shape of each input, with None for an optional input that was left out."""
        return [None if value is None else _known(value) for value in self.inputs]

    @property
    def output_shapes(self) -> list[Shape | None]:
        return [
            _known(value) if tensor else None for tensor, value in zip(self.node.outputs, self.outputs, strict=True)
        ]


def _known(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownError
    return value.shape
