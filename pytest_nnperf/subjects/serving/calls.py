"""A call that serves a mix of requests."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import Result, TensorInfo
from ..call import values
from ..call.completion import event_loop, finished
from ..call.invocation import Invocation
from ..call.values import ContainerWalk, is_scalar
from ..frameworks.interface import Wait
from ..subject_arguments import Load
from .clients import Clients, RequestError
from .mix import Mix, of_request

_STATUS_NAMES = ("status_code", "status", "statusCode")
_MAX_RESPONSES = 16
"""A longer tuple or list is taken for data, and is not searched for responses."""


class _ErrorResponse(Exception):
    """A request was answered with an error status, which is the exception's argument."""


def _error_statuses(result: Any) -> Iterator[int]:
    """The HTTP statuses from 400 to 599 of a response, a dict that stands for one, or a few of those."""
    for response in result if type(result) in (tuple, list) and len(result) <= _MAX_RESPONSES else (result,):
        for name in _STATUS_NAMES:
            status = response.get(name) if type(response) is dict else getattr(response, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                yield int(status)


@dataclass(frozen=True, eq=False)
class _Request(Invocation):
    """One request. A response with an error status fails it, as an exception does."""

    expected_statuses: tuple[int, ...] = ()

    def __call__(self) -> Any:
        return self.checked(super().__call__())

    def checked(self, result: Any) -> Any:
        for status in _error_statuses(result):
            if status not in self.expected_statuses:
                raise _ErrorResponse(status)
        return result

    def failure(self, error: BaseException, root: Path) -> NnperfError:
        if not isinstance(error, _ErrorResponse):
            return super().failure(error, root)
        return NnperfError(
            f"{self.name} answered with the error status {error}, so its time is not that of the work. Correct the "
            f"request or lower the load. If that answer is intended, pass expected_statuses=[{error}]."
        )


def _size(value: Any) -> int:
    """The elements of a tensor, the length of a text, or a whole number itself, which may be a size."""
    if isinstance(value, str | bytes):
        return 1 if os.path.isabs(value) else len(value)
    if isinstance(value, numbers.Integral):
        return abs(int(value))
    if isinstance(value, list | tuple):
        return sum(_size(each) if isinstance(each, str | bytes) else 1 for each in ContainerWalk().flat(value))
    return math.prod(values.describe("", value, is_input=True).shape or ())


def _key(request: Invocation) -> Hashable:
    """A tensor goes by its shape. A text goes by its content, since that decides how many tokens it has."""

    def content(value: Any) -> Hashable:
        if is_scalar(value) or isinstance(value, list | tuple):
            return repr(value)
        return None if value is None or hasattr(value, "shape") else id(value)

    return request.infos, tuple(content(value) for _, value in request.inputs)


@dataclass(frozen=True, eq=False)
class ServedCall(_Request):
    """Called by itself, it answers its median request."""

    requests: Sequence[_Request] = ()
    mix: Mix = None  # type: ignore[assignment]

    @classmethod
    def of(cls, load: Load, invocation: Callable[[Any], Invocation]) -> ServedCall:
        requests = [
            _Request(each.function, each.args, each.kwargs, None, each.is_module, load.expected_statuses)
            for each in map(invocation, load.requests)
        ]
        sizes = tuple(sum(_size(value) for _, value in each.inputs) for each in requests)
        mix = Mix(load.clients, load.rate, tuple(map(_key, requests)), sizes)
        median = requests[mix.median]
        return cls(
            median.function, median.args, median.kwargs, None, median.is_module, load.expected_statuses, requests, mix
        )

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        return (*self.requests[self.mix.median].infos, *self.mix.infos)

    def completed(self, counts: Result, count: Callable[[Invocation], Result]) -> Result:
        return self.mix.mean(counts, lambda number: count(self.requests[number]))

    def failure(self, error: BaseException, root: Path) -> NnperfError:
        number = self.mix.median
        if isinstance(error, RequestError):
            number, error = error.number, error.__cause__ or error
        return of_request(number, self.requests[number].failure(error, root))

    def on_device(self, device: str) -> Invocation:
        moved = super().on_device(device)
        if moved is self:
            return self
        requests = [replace(each, function=moved.function).on_device(device) for each in self.requests]
        return replace(moved, requests=requests)  # type: ignore[call-arg]

    def clients(self, count: int, wait: Wait) -> Clients:
        def send(number: int) -> None:
            wait(self.requests[number]())

        def without_gradients(number: int) -> None:
            with sys.modules["torch"].no_grad():  # Each thread has its own mode.
                send(number)

        async def send_awaiting(number: int) -> None:
            request = self.requests[number]
            wait(request.checked(await finished(request.function(*request.args, **request.kwargs))))

        first = self.function(*self.args, **self.kwargs)
        if inspect.isawaitable(first) or inspect.isasyncgen(first):
            (loop := event_loop(os.getpid())).run_until_complete(finished(first))
            return Clients(send_awaiting, count, loop)
        return Clients(without_gradients if self.is_module else send, count)
