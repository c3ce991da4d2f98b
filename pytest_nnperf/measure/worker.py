"""A worker hosts runners in a process of its own, which is all that a crash, a hang or a lack of memory ends."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import queue
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from ..core import clocks
from ..core.cores import usable_core_count, usable_cores
from ..core.errors import NnperfError, brief
from ..core.scratch import full_disk_message
from ..core.units import format_seconds
from ..subjects.runners import OUT_OF_MEMORY, Failure, Output, Program, Recipe, Runner, RunnerError, Sample, Visit
from ..subjects.usage import Usage
from . import processes, protocol, system
from .protocol import EnterFolder, OpenRunner, Refusal, TuneAllocator, UseRunner
from .server import Server

T = TypeVar("T")

MIN_TIMEOUT_S = 5.0
"""However small `max_time` is, a busy machine may hold a healthy run up for this long."""
_WRITING_S = 120.0
"""The runtime's largest trace is over 500 MB."""
_STARTING_S = 60.0
_WATCH_EVERY_S = 0.02
_LARGE_BLOCK_BYTES = 128 << 10
_NO_MEMORY = re.compile("out of memory|OutOfMemory|Failed to allocate memory|RESOURCE_EXHAUSTED|STATUS_ALLOC_FAILED")
"""How torch, CuPy, onnxruntime, JAX and NVIDIA's libraries say that a device is full."""


class StoppedError(Exception):
    """The process has died, or was given up. The message is the rest of a sentence that starts with the subject."""


class _ThisProcess:
    pid = None

    def __init__(self, program: Program) -> None:
        self._server = Server(importlib.import_module(program.module).open_runner)

    def ask(self, request: object, limit_s: float) -> Any:
        return self._server.answer(request)

    def close(self) -> None:
        self._server.close()


class OtherProcess:
    """The connection to a worker's process. `start` starts that, with the file for its output."""

    def __init__(self, program: Program, start: Callable[[IO[bytes]], processes.Process], folder: str) -> None:
        self._program = program
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        try:
            self._process = start(self._log)
        except OSError as error:
            self._log.close()
            raise _unusable(program, error.strerror) from None
        self.pid = self._process.pid
        self.while_waiting: Callable[[], object] = bool
        self.stopped: StoppedError | NnperfError | None = None
        self._has_started, self._ending = False, threading.Lock()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.listener = threading.Thread(target=self._listen, name="nnperf-worker", daemon=True)
        self.listener.start()
        self.send(EnterFolder(folder, dict(os.environ) if self._process.is_forked else None))

    def _listen(self) -> None:
        """Moves the replies into a queue, which can be read with a timeout on every system."""
        with contextlib.suppress(OSError), self._process.replies as replies:
            self._has_started = protocol.receive(replies) is not None
            while (message := protocol.receive(replies)) is not None:
                self._replies.put(message)
        self._replies.put(None)

    def send(self, request: object) -> None:
        with contextlib.suppress(OSError, ValueError):  # If it has gone, the wait for its reply says why.
            protocol.send(request, self._process.requests)

    def ask(self, request: object, limit_s: float) -> Any:
        self.send(request)
        return self.receive(limit_s)

    def receive(self, limit_s: float) -> Any:
        """After one request goes unanswered, all fail, lest its late reply answer the next."""
        try:
            if not self.stopped:
                return self._next_message(limit_s)
        except (StoppedError, NnperfError) as error:
            self.stopped = error
        raise self.stopped

    def _next_message(self, limit_s: float) -> Any:
        asked = since = clocks.wall_s()
        while True:
            with contextlib.suppress(queue.Empty):
                message = self._replies.get(timeout=_WATCH_EVERY_S)
                break
            self.while_waiting()
            if system.is_exhausting_memory(self.pid):
                raise StoppedError(
                    "ran out of memory, and was stopped. Use smaller inputs, or a machine with more memory."
                )
            now = clocks.wall_s()
            if not self._has_started and now < asked + _STARTING_S:  # Importing is not the subject's time.
                since = now
            if now > since + limit_s:
                raise StoppedError(
                    f"did not finish in {format_seconds(limit_s)}, and was stopped. Look for a loop that never ends "
                    "on these inputs. If it is only slow, raise max_time (--nnperf-max-time)."
                )
        if message is None:
            raise self._death()
        return message

    def _death(self) -> Exception:
        code = self._end()
        self._log.seek(0)
        last_words = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])
        if not self._has_started and self._program.interpreter.overlay:
            return StoppedError(f"could not be started: {brief(last_words)}.")
        if not self._has_started:
            return _unusable(self._program, last_words or "it stopped without an answer")
        cause = signal.Signals(-code).name if code and code < 0 else f"exit code {code}"
        if cause == "SIGKILL":
            return StoppedError(
                "was killed, most likely because it ran out of memory. Use smaller inputs, or a machine with more."
            )
        details = f"{cause}: {brief(last_words, width=200)}" if last_words else cause
        return StoppedError(f"crashed the runtime ({details}). Check its inputs' values, and any custom op.")

    def _end(self) -> int | None:
        is_first = self._ending.acquire(blocking=False)
        return self._process.end() if is_first else None

    def close(self) -> None:
        self._end()
        with contextlib.suppress(OSError):
            self._process.requests.close()
        self._log.close()


_Channel = _ThisProcess | OtherProcess


def _unusable(program: Program, cause: object) -> NnperfError:
    if (python := program.interpreter.python) is None:
        return NnperfError(
            f"A worker process could not start: {brief(cause)}. Check that this Python can start itself."
        )
    needs = "pytest-nnperf and the old packages" if ".plugin." in program.module else "numpy and the old onnxruntime"
    return NnperfError(
        f"baseline_python {python!r} cannot be used: {brief(cause)}. Name the python of an environment with {needs}."
    )


def error_code(message: str, code: str) -> str:
    return OUT_OF_MEMORY if _NO_MEMORY.search(message) else code


def _request(channel: _Channel, request: object, recipe: Recipe, failure: Failure, extra_s: float) -> Any:
    """The value of the reply. Raises RunnerError, in the terms of the recipe's subject."""
    subject = recipe.subject
    try:
        reply = channel.ask(request, max(subject.settings.max_time, MIN_TIMEOUT_S) + extra_s)
    except StoppedError as error:
        raise RunnerError(f"{subject.name} {error}", Failure.STOP, subject.name) from None
    if not isinstance(reply, Refusal):
        return reply.value
    if os.strerror(errno.ENOSPC) in reply.message:
        raise NnperfError(full_disk_message())
    raise RunnerError(recipe.explain(failure, reply.message), failure, subject.name, error_code(*reply))


class _HostedRunner:
    """A `Runner` that lives in a worker."""

    def __init__(self, channel: _Channel, recipe: Recipe) -> None:
        self._channel, self._recipe, self._start_s = channel, recipe, recipe.start_s
        opened = _request(channel, OpenRunner(recipe.arguments), recipe, Failure.LOAD, recipe.start_s)
        self._number, self.runtime, self.opening = opened[0], opened[1], Sample(*opened[2])

    def ask(self, method: str, *arguments: object, extra_s: float = 0.0) -> Any:
        request = UseRunner(self._number, method, arguments)
        result = _request(self._channel, request, self._recipe, Failure.RUN, extra_s + self._start_s)
        self._start_s = 0.0
        return result

    def run(self, calls: int, dropped: int = 0, *, with_copies: bool = False) -> list[Sample]:
        return [Sample(*each) for each in self.ask("run", calls, dropped, with_copies)]

    def outputs(self) -> list[Output]:
        described = self.ask("outputs")
        return [Output(name, None if shape is None else tuple(shape), finite) for name, shape, finite in described]

    def save_outputs(self, path: Path) -> None:
        self.ask("save_outputs", str(path), extra_s=_WRITING_S)

    def profile(self) -> Path:
        return Path(self.ask("profile", extra_s=_WRITING_S))

    def close(self) -> None:
        self.ask("close")


class Worker:
    """A process that hosts runners. They are closed with it."""

    generation: int | None = None
    """See `Scheduler.generation`. Only a side's session has one."""

    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    @property
    def pid(self) -> int | None:
        """None if it is this process."""
        return self._channel.pid

    def open(self, recipe: Recipe) -> Runner:
        return _HostedRunner(self._channel, recipe)

    def ask(self, request: object, recipe: Recipe) -> Any:
        """Makes a request that is for no runner. It may take as long as opening one."""
        return _request(self._channel, request, recipe, Failure.LOAD, recipe.start_s)

    def tune_allocator(self, request: TuneAllocator) -> None:
        with contextlib.suppress(StoppedError):  # Opening a runner will say so.
            self._channel.ask(request if self.pid else TuneAllocator(), MIN_TIMEOUT_S)

    def watch_memory(self, *, needed_only: bool = False) -> Callable[[], int | None]:
        """Returns a function for the most resident memory that it has added since now. None is unknown.

        How much freed memory an allocator keeps varies, and can add half. With `needed_only`, it keeps none.
        """
        pid = self._channel.pid
        self.tune_allocator(TuneAllocator(_LARGE_BLOCK_BYTES if needed_only else None))  # This also awaits its imports.
        before = pid and system.resident_bytes(pid)

        def added() -> int | None:
            peak = pid and system.resident_bytes(pid, peak=True)
            return peak - before if peak and before else None

        return added

    def usage(self) -> Usage | None:
        """What its test has used, if it is a session that watches that."""
        return None

    def waited_s(self) -> float:
        """How long its threads have waited for a core, as far as the system tells."""
        return (self._channel.pid and system.waited_s(self._channel.pid)) or 0.0


def _connect(program: Program, huge_pages: bool) -> _Channel:
    if program.in_this_process:
        return _ThisProcess(program)
    return OtherProcess(program, partial(processes.start, program, huge_pages=huge_pages), os.getcwd())


@contextlib.contextmanager
def start_worker(program: Program, visit: Visit = Visit()) -> Iterator[Worker]:
    with contextlib.ExitStack() as stack:
        yield start_workers([program], stack, visit)[0]


def start_workers(
    programs: Sequence[Program],
    stack: contextlib.ExitStack,
    visit: Visit = Visit(),
    *,
    separate: bool = False,
    huge_pages: bool = False,
) -> list[Worker]:
    """A worker for each side of a comparison. Equal programs share one, unless they are `separate` or sessions."""
    origins = [program.origin for program in programs if program.origin]
    sessions = iter(stack.enter_context(origins[0].scheduler.visit(origins, visit)) if origins else ())
    shared, workers = dict[Program, Worker](), list[Worker]()
    for program in programs:
        if not program.origin and (separate or program not in shared):
            shared[program] = Worker(stack.enter_context(contextlib.closing(_connect(program, huge_pages))))
        workers.append(next(sessions) if program.origin else shared[program])
    return workers


def share_a_core(
    workers: Sequence[Worker], core: int, stack: contextlib.ExitStack, *, is_reserved: bool = False
) -> None:
    """Keeps their main threads on one core until the stack closes, since two cores differ by more than most edits.

    With `is_reserved`, their other threads are kept off that core.
    """

    def confine(main: Collection[int], others: Collection[int]) -> None:
        for pid in (worker.pid for worker in workers if worker.pid and hasattr(os, "sched_setaffinity")):
            for thread in system.threads(pid) if is_reserved else [pid]:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, main if thread == pid else others)

    confine([core], set(usable_cores()) - {core})
    stack.callback(confine, usable_cores(), usable_cores())


def together(
    jobs: Sequence[Callable[[], T]], workers: Sequence[Worker], on_cpu: bool, *, last_leads: bool = False
) -> list[T]:
    """Does one job for each worker, at the same time if each has a process and a core.

    That is quicker, and the processes then draw on the same free pages. Whichever leads can still get better ones.
    """
    order = sorted(range(len(jobs)), reverse=last_leads)
    if on_cpu and len(set(workers)) == len(jobs) <= usable_core_count() and all(each.pid for each in workers):
        threads = ThreadPoolExecutor(len(jobs), "nnperf-opening")
        try:
            futures = {index: threads.submit(jobs[index]) for index in order}
            results = {index: future.result() for index, future in futures.items()}
        finally:
            threads.shutdown(wait=False)  # A job that is still running ends with its worker.
    else:
        results = {index: jobs[index]() for index in order}
    return [results[index] for index in range(len(jobs))]
