"""Finishing the work that a call has only promised: that of a coroutine, a future or a lazy iterator."""

from __future__ import annotations

import atexit
import gc
import inspect
import io
import itertools
import os
from collections.abc import Collection
from concurrent.futures import Future
from functools import cache, lru_cache
from typing import Any

from ...core.errors import NnperfError

MAX_ITEMS = 1_000_000
"""Of an iterator that is no generator. A longer one is taken to be endless."""
_MAX_PARTS = 16
"""A longer tuple, list or dict is taken for data, and is not searched for pending work."""


@lru_cache(maxsize=256)
def _is_pending(kind: type) -> bool:
    if issubclass(kind, io.IOBase):  # A file is an iterator too.
        return False
    if hasattr(kind, "__next__") and hasattr(kind, "__add__"):  # A proxy has every method, whatever it stands for.
        return False
    return issubclass(kind, Future) or any(hasattr(kind, name) for name in ("__next__", "__await__", "__anext__"))


def completed(result: Any, inputs: Collection[int]) -> Any:
    """The result with its pending work done, also where that is one item of a short tuple, list or dict.

    `inputs` has the ids of the call's inputs. One that it only hands back is left alone.
    """
    kind: Any = type(result)
    if _is_pending(kind):
        return result if id(result) in inputs else completed(_finished(result), inputs)
    if kind in (tuple, list, dict) and len(result) <= _MAX_PARTS:
        parts: Any = result.values() if kind is dict else result
        if any(flags := list(map(_is_pending, map(type, parts)))):
            done = [completed(each, inputs) if flag else each for each, flag in zip(parts, flags, strict=True)]
            return dict(zip(result, done, strict=True)) if kind is dict else kind(done)
    return result


def _finished(pending: Any) -> Any:
    if inspect.isgenerator(pending):
        return list(pending)
    if isinstance(pending, Future):
        return pending.result()
    if not hasattr(pending, "__next__"):
        return _awaited(pending)
    items = list(itertools.islice(pending, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise NnperfError(
            f"The call returns a {type(pending).__name__} with more items than the limit of {MAX_ITEMS:,}. "
            "Take the items that you want timed inside the call, as with list(itertools.islice(...))."
        )
    return items


def event_loop(pid: int) -> Any:
    """The loop that coroutines run on. A semaphore, a queue or a client belongs to the loop that first used it.

    If a fixture has left a task on an idle loop, it is that one, since the task can answer only while its loop runs.
    """
    loop = _loop_with_tasks(pid)
    return _own_loop(pid) if loop is None or loop.is_closed() else loop


@cache
def _loop_with_tasks(pid: int) -> Any:
    import asyncio

    loops = (each for each in gc.get_objects() if issubclass(type(each), asyncio.AbstractEventLoop))
    idle = (loop for loop in loops if not (loop.is_closed() or loop.is_running() or loop is _own_loop(pid)))
    return next(filter(asyncio.all_tasks, idle), None)


look_for_a_loop_again = _loop_with_tasks.cache_clear
"""Each test has fixtures of its own."""


def has_looked_for_a_loop() -> bool:
    return bool(_loop_with_tasks.cache_info().currsize)


@cache
def _own_loop(pid: int) -> Any:
    import asyncio

    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


async def finished(pending: Any) -> Any:
    """The result of an awaitable, or the items of an asynchronous iterator."""
    return await pending if inspect.isawaitable(pending) else [item async for item in pending]


def _awaited(pending: Any) -> Any:
    import asyncio

    if asyncio._get_running_loop():
        getattr(pending, "close", bool)()
        raise NnperfError("A coroutine cannot be run inside a running event loop. Measure it from a plain `def` test.")
    return event_loop(os.getpid()).run_until_complete(finished(pending))
