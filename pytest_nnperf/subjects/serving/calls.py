"""A call that serves a mix of requests."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.results import Result, TensorInfo
from ..call import values
from ..call.completion import event_loop, finished
from ..call.framework import Wait
from ..call.invocation import Invocation
from ..call.walk import ContainerWalk, is_scalar
from ..given import Load
from .clients import Clients
from .mix import Mix, of_request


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
class ServedCall(Invocation):
    """Called by itself, it answers its median request."""

    requests: Sequence[Invocation] = ()
    mix: Mix = None  # type: ignore[assignment]

    @classmethod
    def of(cls, load: Load, invocation: Callable[[Any], Invocation]) -> ServedCall:
        requests = list(map(invocation, load.requests))
        sizes = tuple(sum(_size(value) for _, value in each.inputs) for each in requests)
        mix = Mix(load.clients, load.rate, tuple(map(_key, requests)), sizes)
        median = requests[mix.median]
        return cls(median.function, median.args, median.kwargs, None, median.is_module, requests, mix)

    @property
    def infos(self) -> tuple[TensorInfo, ...]:
        return (*self.requests[self.mix.median].infos, *self.mix.infos)

    def completed(self, counts: Result, count: Callable[[Invocation], Result]) -> Result:
        return self.mix.mean(counts, lambda number: count(self.requests[number]))

    def failure(self, error: BaseException, root: Path) -> NnperfError:
        number, cause = getattr(error, "number", self.mix.median), error.__cause__
        return of_request(
            number, self.requests[number].failure(cause if hasattr(error, "number") and cause else error, root)
        )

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
            wait(await finished(request.function(*request.args, **request.kwargs)))

        first = self.function(*self.args, **self.kwargs)
        if inspect.isawaitable(first) or inspect.isasyncgen(first):
            (loop := event_loop(os.getpid())).run_until_complete(finished(first))
            return Clients(send_awaiting, count, loop)
        return Clients(without_gradients if self.is_module else send, count)
