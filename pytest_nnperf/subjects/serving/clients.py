"""The load generator. A graph's worker may run it in another interpreter, so it needs no other package."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import clocks

if TYPE_CHECKING:  # Importing it takes as long as a small model takes to open.
    import asyncio

CLIENT = "nnperf-client"
"""The start of the names of the clients' threads."""
_QUIET_S, _MAX_SPINNING_S = 4e-3, 0.5


class Answer(NamedTuple):
    """One request. Its times are in seconds from the start of the window."""

    number: int
    due_s: float
    start_s: float
    end_s: float


class Window(NamedTuple):
    """What one stretch of load showed."""

    answers: Sequence[Answer]
    elapsed_s: float
    cpu_s: float
    """Of all the process's threads."""
    waited_s: float
    """How long they were ready to run and had no core."""
    resident_bytes: int | None
    idle_s: float = 0.0
    """How long the cores that the process may use had nothing to do. It is 0 where that is unknown."""


class RequestError(Exception):
    """A request raised. The cause is the original exception."""

    def __init__(self, number: int, error: BaseException) -> None:
        super().__init__(f"requests[{number}] failed: {error}")
        self.number = number


def scheduled_s(thread: int | str) -> tuple[float, float] | None:
    """For how long a thread of this process has run, and has waited for a core. Only Linux tells."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
        running_ns, waiting_ns, _ = file.read().split()
        return int(running_ns) / 1e9, int(waiting_ns) / 1e9
    return None


def scheduled_by_thread() -> dict[int, tuple[float, float]]:
    threads = os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ()
    return {int(each): times for each in threads if (times := scheduled_s(each))}


def _resident_bytes() -> int | None:
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return None


def _idle_s() -> float:
    with contextlib.suppress(OSError), open("/proc/stat") as file:
        usable = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        return sum(int(row[4]) for row in map(str.split, file) if row[0] in usable) / os.sysconf("SC_CLK_TCK")
    return 0.0


def _cpu_s() -> float:
    """It includes the child processes that have ended."""
    return clocks.process_cpu_s() + sum(os.times()[2:4])


def _wait_until_idle() -> None:
    """Threads that still spin would slow the other side's window."""
    deadline, before = clocks.wall_s() + _MAX_SPINNING_S, -1.0
    while (now := clocks.process_cpu_s()) - before > _QUIET_S / 10 and clocks.wall_s() < deadline:
        before = now
        time.sleep(_QUIET_S)


class _Queue:
    """The requests of one window, which the clients take in order."""

    def __init__(self, numbers: Sequence[int], due_s: Sequence[float] | None, limit_s: float) -> None:
        self.answers: list[Answer] = []
        self.failure: tuple[int, BaseException] | None = None
        self._numbers, self._due_s, self._limit_s, self._next = numbers, due_s, limit_s, itertools.count()
        self._origin = clocks.wall_s()

    def now_s(self) -> float:
        return clocks.wall_s() - self._origin

    def take(self) -> tuple[int, float] | None:
        """The next request's number, and when it is due. None if there is none, or it is too late to send more."""
        at, now_s = next(self._next), self.now_s()
        if at >= len(self._numbers) or self.failure or (at and now_s > self._limit_s):
            return None
        return self._numbers[at], self._due_s[at] if self._due_s else now_s

    def send_all(self, send: Callable[[int], object]) -> None:
        while request := self.take():
            number, due_s = request
            if (early_s := due_s - self.now_s()) > 0:
                time.sleep(early_s)
            start_s = self.now_s()
            try:
                send(number)
            except BaseException as error:
                self.failure = self.failure or (number, error)
            self.answers.append(Answer(number, due_s, start_s, self.now_s()))

    async def await_all(self, send: Callable[[int], Awaitable[object]]) -> None:
        import asyncio

        while request := self.take():
            number, due_s = request
            await asyncio.sleep(max(due_s - self.now_s(), 0))  # Even at 0, the other clients get their turn.
            start_s = self.now_s()
            try:
                await send(number)
            except Exception as error:
                self.failure = self.failure or (number, error)
            self.answers.append(Answer(number, due_s, start_s, self.now_s()))


class Clients:
    """Threads that call `send` with the numbers of requests or, given an event loop, tasks that await it."""

    def __init__(self, send: Callable[[int], Any], count: int, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._send, self._count, self._loop = send, count, loop
        self._threads = ThreadPoolExecutor(count, CLIENT)
        self.tasks: list[asyncio.Task[None]] = []
        self.before_sending: Callable[[], object] = bool
        """Each thread that sends calls it at the start of a window."""

    def _send_all(self, queue: _Queue) -> None:
        self.before_sending()
        queue.send_all(self._send)

    async def _await_all(self, queue: _Queue) -> None:
        import asyncio

        self.before_sending()
        self.tasks = [asyncio.ensure_future(queue.await_all(self._send)) for _ in range(self._count)]
        await asyncio.gather(*self.tasks)

    def window(self, numbers: Sequence[int], due_s: Sequence[float] | None, limit_s: float) -> Window:
        """Sends each request when it is due, or with no `due_s` when a client is free. None starts after `limit_s`."""
        before, idle_s, cpu_s = scheduled_by_thread(), _idle_s(), _cpu_s()
        queue = _Queue(numbers, due_s, limit_s)
        if self._loop:
            self._loop.run_until_complete(self._await_all(queue))
        else:
            list(self._threads.map(self._send_all, [queue] * self._count))
        elapsed_s, cpu_s, idle_s = queue.now_s(), _cpu_s() - cpu_s, _idle_s() - idle_s
        waited_s = sum(now[1] - before.get(each, (0, 0))[1] for each, now in scheduled_by_thread().items())
        if queue.failure:
            raise RequestError(*queue.failure) from queue.failure[1]
        _wait_until_idle()
        return Window(queue.answers, elapsed_s, cpu_s, max(waited_s, 0.0), _resident_bytes(), idle_s)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
