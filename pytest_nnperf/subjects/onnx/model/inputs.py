"""Resolving the type and shape of each input from what the user gave and what the model declares."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import NnperfError, brief, nearest, suggest
from ....core.results import Shape, TensorInfo
from ....core.units import format_shape
from ...paths import read_npy, read_npz
from ...subject_arguments import is_integer
from . import decoder, dtypes
from .generate import generate
from .graph import Axis, Model, declared_dims

Dims = Sequence[int | str | None]
EXAMPLE_AXIS_SIZE = 64
"""The placeholder size of a dynamic axis in code that the user is asked to paste and edit."""


class UnsizedAxesError(NnperfError):
    def __init__(self, name: str, axes: list[str], example: dict[str, int]) -> None:
        self.axes, self.example = axes, example
        text = ", ".join(f'"{dim}": {size}' for dim, size in example.items())
        super().__init__(
            f"{name} has dynamic axes with no size: {', '.join(axes)}. Paste this, with your own sizes:\n"
            f"    dims={{{text}}}\n(on the command line: --dim NAME=SIZE)"
        )


@dataclass(eq=False)
class Feeds:
    """The inputs of one run. Values that were not given are generated when first needed."""

    model: Model
    types: dict[str, tuple[int, Shape]]
    given: dict[str, dtypes.Array]
    symbols: dict[str, int]
    notes: list[str]

    def array(self, name: str) -> dtypes.Array:
        return self.given[name] if name in self.given else generate(self.model, name, self.types)

    @cached_property
    def arrays(self) -> dict[str, dtypes.Array]:
        return {name: self.array(name) for name in self.types}

    def resized(self, sizes: Mapping[str, int]) -> Feeds:
        """New feeds for the same model, with these axis sizes and generated values."""
        return resolve(self.model, None, sizes, is_old=True)

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(name, dtypes.NAMES[dtype], shape) for name, (dtype, shape) in self.types.items())


def is_shape(value: object) -> bool:
    return isinstance(value, tuple) and all(is_integer(item) for item in value)


def by_name(model: Model, inputs: Any, root: Path) -> dict[str, Any]:
    required = [model.names[tensor] for tensor in model.required_inputs]
    if isinstance(inputs, str | os.PathLike) and not os.fspath(inputs).endswith(".npy"):
        inputs = read_npz(inputs, root)
        if list(inputs) == [f"arr_{index}" for index in range(len(inputs))] and "arr_0" not in required:
            inputs = list(inputs.values())
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping):
        items = inputs if isinstance(inputs, list | tuple) and not (inputs and is_shape(inputs)) else [inputs]
        if len(items) > len(required):
            raise NnperfError(
                f"{len(items)} inputs were given, but {model.name} takes {len(required)}: {', '.join(required)}. "
                "Write a shape as a tuple and values as a numpy array."
            )
        inputs = dict(zip(required, items, strict=False))
    known = {model.names[tensor] for tensor in model.graph.inputs}
    named = {}
    for key, value in inputs.items():
        name = key if key in known else f"{key}:0"  # TensorFlow's name for a node's first output.
        if name not in known:
            message = f"{model.name} has no input {key!r}. Its inputs are: {', '.join(required)}."
            if (meant := nearest(key, required)) is not None:
                message += f" Did you mean {meant!r}?"
            raise NnperfError(message)
        is_file = isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".npy"))
        if value is not None:
            named[name] = read_npy(value, root) if is_file else value
    return named


def _as_array(name: str, value: Any, dtype: int) -> dtypes.Array:
    if isinstance(value, str) and dtype != dtypes.STRING:
        raise NnperfError(
            f"The input {name!r} is the text {value!r}. Pass an array, a shape, or the path of an .npy file."
        )
    expected = dtypes.to_numpy(dtype)
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float().numpy().astype(expected) if "bfloat16" in str(value.dtype) else value.numpy()
        array = np.asarray(value)
        if not hasattr(value, "dtype"):  # Python numbers have no width of their own.
            same_kind = array.dtype.kind in "iu" and expected.kind in "iu"
            if same_kind or np.can_cast(array.dtype, expected, "same_kind"):
                array = np.asarray(value, expected)
    except (ValueError, TypeError, OverflowError) as error:
        raise NnperfError(f"The input {name!r} is not an array ({brief(error)}). Pass an array or a shape.") from None
    if array.dtype != expected and dtypes.from_numpy(array.dtype) != dtype:  # Old onnx holds bfloat16 as float32.
        raise NnperfError(
            f"The input {name!r} has dtype {array.dtype}, but the model takes {dtypes.NAMES[dtype]}. "
            f"Convert it with .astype({expected.name!r})."
        )
    return np.asarray(array, expected, order="C")


def _check_shape(name: str, shape: Shape, dims: Dims | None) -> None:
    def fits(candidate: Iterable[int]) -> bool:
        return all(not isinstance(dim, int) or dim == size for dim, size in zip(dims or (), candidate, strict=True))

    if min(shape, default=0) < 0:
        raise NnperfError(f"The input {name!r} has the shape {shape}. Give each axis its real size.")
    if dims is None or (len(shape) == len(dims) and fits(shape)):
        return
    wanted = format_shape(["?" if dim is None else dim for dim in dims])
    problem = f"The input {name!r} has shape {format_shape(shape)}, but the model takes {wanted}."
    if len(shape) != len(dims):
        batch = len(shape) + 1 == len(dims) and fits((dims[0] if isinstance(dims[0], int) else 1, *shape))
        fix = "Add the batch axis: x[None]." if batch else "Reshape it."
        raise NnperfError(f"{problem} Its rank is {len(shape)}, not {len(dims)}. {fix}")
    last = len(shape) - 1
    if last > 1:
        channels_first, channels_last = (0, last, *range(1, last)), (0, *range(2, last + 1), 1)
        for order in (channels_first, channels_last):
            if fits(shape[axis] for axis in order):
                raise NnperfError(f"{problem} The layout differs (NCHW against NHWC): use x.transpose{order}.")
    raise NnperfError(f"{problem} Pass that shape, or export the model with a dynamic axis there.")


def _may_be_a_shape(value: object, dims: Dims | None) -> bool:
    """Whether a list, which means values, looks like a shape that should have been written as a tuple."""
    if not (isinstance(value, list) and value and all(is_integer(each) and each > 0 for each in value)):
        return False
    return dims is None or (len(value) == len(dims) and list(dims) != [len(value)])


def _check_dims(dims: Any, symbols: Collection[str]) -> dict[str, int]:
    if not isinstance(dims, Mapping):
        raise NnperfError(f"dims={dims!r} is not a dict. Write dims={{'batch': 2}}.")
    for symbol, size in dims.items():
        if not is_integer(size) or size < 0:
            fix = " For several sizes, use nnperf.sweep." if isinstance(size, list | tuple | range) else ""
            raise NnperfError(f"dims: {symbol!r} is {size!r}. Give a whole number, 0 or more.{fix}")
    return {symbol: int(size) for symbol, size in dims.items() if symbol in symbols}


def _check_unknown_dims(
    model: Model, dims: Mapping[str, int], axes: Collection[str], sized: Collection[str]
) -> list[str]:
    """Notes on names in `dims` that only other files have. Raises if an axis has no size, or no name matches."""
    unknown = [symbol for symbol in dims if symbol not in axes]
    unsized = [axis for axis in axes if axis not in sized and summed_axis(axis, dict.fromkeys(sized, 0)) is None]
    if unknown and (unsized or len(unknown) == len(dims)):
        raise NnperfError(f"dims: {model.name} has no dynamic axis {unknown[0]!r}. {suggest(unknown[0], axes)}")
    return [f"dims has axes that {model.name} lacks, and so ignores: {', '.join(unknown)}."] if unknown else []


def summed_axis(symbol: str, symbols: Mapping[str, int]) -> int | None:
    """The size of an axis with a name like "past + 1", whose parts are known."""
    parts = [part.strip() for part in symbol.split("+")]
    if len(parts) > 1 and all(part in symbols or part.isdecimal() for part in parts):
        return sum(symbols[part] if part in symbols else int(part) for part in parts)
    return None


def resolve(model: Model, inputs: Any = None, dims: Any = None, root: Path = Path(), *, is_old: bool = False) -> Feeds:
    """The feeds for `inputs` and `dims`. `is_old` allows unknown axes, since `dims` is written for the new model."""
    named = by_name(model, inputs, root)
    tensors = {model.names[t]: t for t in model.graph.inputs if t not in model.stored or model.names[t] in named}
    axes = {name: model.axes(tensor) for name, tensor in tensors.items()}
    open_axes = dict.fromkeys(axis for listed in axes.values() for axis in listed or () if isinstance(axis, str))
    symbols = _check_dims({} if dims is None else dims, open_axes)
    from_dims = dict(symbols)
    kinds, shapes, given, notes = {}, {}, {}, list[str]()
    for name, tensor in tensors.items():
        kinds[name] = model.dtype(tensor)
        if not dtypes.BITS.get(kinds[name]):
            raise NnperfError(
                f"The input {name!r} of {model.name} is not a plain tensor. Export it with tensor inputs."
            )
        if name not in named:
            continue
        value, declared = named[name], declared_dims(model.declared.get(tensor))
        if isinstance(value, tuple) and any(size is None for size in value):
            raise NnperfError(f"The input {name!r} has the shape {value}. Give each axis its real size.")
        if is_shape(value):
            shapes[name] = tuple(map(int, value))
        else:
            given[name] = _as_array(name, value, kinds[name])
            shapes[name] = given[name].shape
        if is_likely_shape := _may_be_a_shape(value, declared):
            notes.append(f"{name}={value} was taken for values. For a shape, write {tuple(value)}.")
        try:
            _check_shape(name, shapes[name], declared)
        except NnperfError as error:
            raise NnperfError(f"{error} {notes[-1]}" if is_likely_shape else str(error)) from None
        for axis, size in zip(axes[name] or (), shapes[name], strict=False):
            if isinstance(axis, str):
                if from_dims.get(axis, size) != size:
                    raise NnperfError(
                        f"dims sets {axis!r} to {from_dims[axis]}, but the input {name!r} has {size} there. "
                        "Make them agree, or drop it from dims."
                    )
                symbols.setdefault(axis, size)
    symbols = decoder.derive(model, symbols, from_dims) | symbols
    notes += _check_unknown_dims(model, dims, open_axes, symbols) if dims and not is_old else []
    notes += _fill_in_shapes(model, axes, symbols, shapes)
    return Feeds(model, {name: (kinds[name], shapes[name]) for name in tensors}, given, symbols, notes)


def _fill_in_shapes(
    model: Model, declared: Mapping[str, list[Axis] | None], symbols: dict[str, int], shapes: dict[str, Shape]
) -> list[str]:
    """Fills in `shapes` for the inputs that the user left out. Returns notes on what was assumed."""
    axes = {name: dims or [] for name, dims in declared.items() if name not in shapes}
    if name := next((name for name in axes if declared[name] is None), None):
        raise NnperfError(f"{model.name} does not declare the rank of {name!r}. Pass inputs={{{name!r}: (1, ...)}}.")
    chosen = dict(symbols)
    leading = dict.fromkeys(dims[0] for dims in axes.values() if dims and isinstance(dims[0], str))
    assumed = [symbol for symbol in leading if symbol not in symbols and summed_axis(symbol, symbols) is None]
    symbols.update(dict.fromkeys(assumed, 1))
    unbound = {}
    for dim in (dim for dims in axes.values() for dim in dims if isinstance(dim, str) and dim not in symbols):
        size = summed_axis(dim, symbols)
        if size is None:
            unbound[dim] = EXAMPLE_AXIS_SIZE
        else:
            symbols[dim] = size
    if unbound:
        example = chosen | dict.fromkeys(assumed, 1) | unbound
        derived = decoder.derived_axes(model) | {dim for dim in unbound if summed_axis(dim, example) is not None}
        suggested = {dim: size for dim, size in example.items() if dim not in derived}
        raise UnsizedAxesError(model.name, list(unbound), suggested)
    for name, sizes in axes.items():
        shapes[name] = tuple(symbols[dim] if isinstance(dim, str) else dim for dim in sizes)
    return [f"The leading axis {symbol!r} was not given, so it is 1. Set it with dims." for symbol in assumed]
