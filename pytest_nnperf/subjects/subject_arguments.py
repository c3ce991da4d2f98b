"""What a subject is loaded from: the arguments with which the user describes it, and the `Loader` with its settings."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import NnperfError, brief
from ..core.settings import Settings
from ..core.units import parse_rate
from .base import Case, Side, Subject
from .runners import StartWorker

MAX_SIZES, MAX_REQUESTS, MAX_CLIENTS = 256, 100_000, 1024
TENSORFLOW_PACKAGES = frozenset(("tensorflow", "keras", "tf_keras"))


class Loader(contextlib.ExitStack):
    """The settings that subjects are loaded with. Closing it closes the subjects that it has counted."""

    def __init__(self, settings: Settings, root: Path, start_worker: StartWorker) -> None:
        super().__init__()
        self.settings, self.root, self.start_worker = settings, root, start_worker

    def counted(self, subject: Subject, case: Case) -> Side:
        self.callback(subject.close)
        return Side(subject, case, subject.count(case, self.start_worker))


def packages_of(source: object) -> set[str]:
    """The packages that an object's classes come from. This avoids importing a framework to ask it."""
    return {kind.__module__.partition(".")[0] for kind in type(source).__mro__}


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Lengths:
    """The token counts and the batch size of a generation."""

    prompt_tokens: int = 128
    new_tokens: int = 32
    batch: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not is_integer(value) or value < 1:
                raise NnperfError(f"{name} is {value!r}. Give a whole number, 1 or more.")
            object.__setattr__(self, name, int(value))

    @property
    def steps(self) -> int:
        """The number of decoding steps. Prefill produces the first token."""
        return self.new_tokens - 1


@dataclass(frozen=True)
class Load:
    """The requests of `serve`, and how they are sent."""

    requests: tuple[Any, ...]
    clients: int
    rate: float | None
    expected_statuses: tuple[int, ...] = ()
    """The HTTP error statuses that count as answers."""

    @classmethod
    def of(cls, requests: Any, clients: Any, rate: Any, expected_statuses: Any = ()) -> Load:
        if isinstance(requests, Mapping | str | bytes) or not isinstance(requests, Iterable):
            raise NnperfError(
                f"requests is a {type(requests).__name__}. Give a list with the inputs of each request, such as "
                "[(text,) for text in texts], or for a graph [{'sequence': 16}, {'sequence': 128}]."
            )
        if not 0 < len(listed := tuple(itertools.islice(requests, MAX_REQUESTS + 1))) <= MAX_REQUESTS:
            raise NnperfError(f"requests is {'too long' if listed else 'empty'}. Give from 1 to {MAX_REQUESTS:,}.")
        if not is_integer(clients) or not 1 <= clients <= MAX_CLIENTS:
            raise NnperfError(f"clients is {clients!r}. Give a whole number from 1 to {MAX_CLIENTS:,}.")
        statuses = tuple(expected_statuses) if isinstance(expected_statuses, Iterable) else (expected_statuses,)
        if not all(is_integer(each) and 100 <= each < 600 for each in statuses):
            raise NnperfError(f"expected_statuses is {expected_statuses!r}. Give HTTP statuses, such as [404, 422].")
        return cls(listed, int(clients), None if rate is None else parse_rate(rate, "rate"), statuses)


def _sizes(axis: str, given: Iterable[Any]) -> list[int]:
    sizes = list(itertools.islice(given, MAX_SIZES + 1))
    if not sizes or not all(is_integer(size) and size >= 0 for size in sizes):
        raise NnperfError(f"dims: {axis!r} is {given!r}. Give a list of whole numbers, such as [32, 128, 512].")
    if len(set(sizes)) < len(sizes):
        raise NnperfError(f"dims: {axis!r} has a size twice. Give each once.")
    return list(map(int, sizes))


def label_of(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items())


def sizes_in(label: str) -> dict[str, int]:
    """Parses a label from `label_of` back into sizes. The label of a phase gives an empty dict."""
    return {axis: int(size) for axis, size in re.findall(r"(.+?)=([0-9]+)(?:, |$)", label)}


@dataclass(frozen=True)
class SubjectArguments:
    source: Any
    inputs: Any = None
    dims: Any = None
    setup: Any = None
    is_old: bool = False
    """Whether this is the old side of a pair, which may ignore inputs and dims that only the new side uses."""
    lengths: Lengths | None = None
    load: Load | None = None
    sizes: tuple[dict[str, int], ...] = ()
    """Each combination of a sweep's axes. `dims` then has the axes that stay fixed."""
    is_in_a_side: bool = False
    """Whether it is counted in a side's session, where only the state that training changes must be put back."""
    is_benchmark: bool = False
    """Whether `source` is a `BenchmarkCall`, which has its arguments, and which its test has made once."""

    @classmethod
    def sweep(cls, source: Any, inputs: Any, dims: Any, setup: Any = None) -> SubjectArguments:
        given = dims if isinstance(dims, Mapping) else {}
        lists = {
            axis: _sizes(axis, value)
            for axis, value in given.items()
            if isinstance(value, Iterable) and not isinstance(value, str)
        }
        if not lists:
            raise NnperfError(f"dims={dims!r} sweeps nothing. Give an axis a list: dims={{'sequence': [32, 128]}}.")
        if math.prod(map(len, lists.values())) > MAX_SIZES:
            raise NnperfError(f"dims has more than {MAX_SIZES} combinations of sizes. Sweep fewer.")
        axes = [axis for axis in given if axis in lists]
        combinations = itertools.product(*(lists[axis] for axis in axes))
        sizes = tuple(dict(sorted(zip(axes, each, strict=True))) for each in combinations)
        return cls(source, inputs, {axis: given[axis] for axis in given if axis not in lists}, setup, sizes=sizes)

    def at(self, sizes: Mapping[str, int]) -> SubjectArguments:
        """The arguments for one size of a sweep. If `inputs` is a function, its result replaces it and the dims."""
        dims = {**self.dims, **sizes}
        if callable(self.inputs):
            return replace(self, inputs=_call_with(self.inputs, dims), dims=None, sizes=())
        return replace(self, dims=dims, sizes=())


def _call_with(function: Any, dims: dict[str, int]) -> Any:
    """Calls `function` with the dims as keywords, or as one dict if its only parameter is not named after an axis."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise NnperfError(f"The function in inputs names no parameters. Pass lambda {', '.join(dims)}: ...") from None
    names = list(signature.parameters)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if len(names) == 1 and names[0] not in dims and not takes_any:
        try:
            return function(dict(dims))
        except (TypeError, KeyError, AttributeError) as error:
            raise NnperfError(
                f"The function in inputs got the dict {dims} as {names[0]}, and raised {type(error).__name__}: "
                f"{brief(error)}. Name its parameters after the axes: lambda {', '.join(dims)}: ..."
            ) from error
    try:
        signature.bind(**dims)
    except TypeError as error:
        raise NnperfError(f"The function in inputs must take the axes {', '.join(dims)} by name: {error}.") from None
    return function(**dims)
