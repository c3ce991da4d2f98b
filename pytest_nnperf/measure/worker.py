"""A worker hosts runners in a process of its own, which is all that a crash, a hang or a lack of memory ends."""

from __future__ import annotations

import contextlib
import errno
import importlib
import json
import os
import queue
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..core.cores import usable_core_count
from ..core.errors import NnperfError, brief
from ..core.scratch import full_disk_message
from ..core.units import format_seconds
from ..subjects.runners import OUT_OF_MEMORY, Failure, Output, Program, Recipe, Runner, RunnerError, Sample
from . import processes, system
from .server import Server

T = TypeVar("T")

MIN_TIMEOUT_S = 5.0
"""However small `max_time` is, a busy machine may hold a healthy run up for this long."""
_WRITING_S = 120.0
"""The runtime's largest trace is over 500 MB."""
_STARTING_S = 60.0
_LEAVING_S = 30.0
_WATCH_EVERY_S = 0.05
_NO_MEMORY = re.compile("out of memory|OutOfMemory|Failed to allocate memory|RESOURCE_EXHAUSTED|STATUS_ALLOC_FAILED")
"""How torch, CuPy, onnxruntime, JAX and NVIDIA's libraries say that a device is full."""


class _StoppedError(Exception):
    """The process has died, or was given up. The message is the rest of a sentence that starts with the subject."""


class _Channel(Protocol):
    @property
    def pid(self) -> int | None: ...

    def ask(self, request: dict[str, Any], limit_s: float) -> dict[str, Any]: ...

    def start_leaving(self) -> None: ...

    def close(self) -> None: ...


class _ThisProcess:
    pid = None

    def __init__(self, program: Program) -> None:
        self._server = Server(importlib.import_module(program.module))

    def ask(self, request: dict[str, Any], limit_s: float) -> dict[str, Any]:
        return self._server.answer(request)

    def start_leaving(self) -> None:
        pass

    def close(self) -> None:
        self._server.close()


class _OtherProcess:
    def __init__(self, program: Program, huge_pages: bool) -> None:
        self._program = program
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        try:
            self._process = processes.start(program, self._log, huge_pages=huge_pages)
        except OSError as error:
            self._log.close()
            raise _unusable(program, error.strerror) from None
        self.pid: int = self._process.pid
        self._has_started = self._is_busy = self._is_leaving = False
        self._stopped: _StoppedError | NnperfError | None = None
        self._ending = threading.Lock()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="nnperf-worker", daemon=True).start()
        self._send(
            {"action": "enter", "arguments": [os.getcwd(), dict(os.environ) if self._process.is_forked else None]}
        )

    def _listen(self) -> None:
        """Moves the replies into a queue, which can be read with a timeout on every system."""
        with contextlib.suppress(OSError), self._process.replies as replies:
            lines = iter(replies)
            self._has_started = next(lines, None) is not None  # The answer to "enter".
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    def _send(self, request: dict[str, Any]) -> None:
        with contextlib.suppress(OSError, ValueError):  # If it has gone, the wait for its reply says why.
            self._process.requests.write(json.dumps(request).encode() + b"\n")
            self._process.requests.flush()

    def ask(self, request: dict[str, Any], limit_s: float) -> dict[str, Any]:
        """Sends a request and waits. After one goes unanswered, all fail, lest its late reply answer the next."""
        if self._stopped:
            raise self._stopped
        self._is_busy = True
        self._send(request)
        try:
            reply = self._reply(limit_s)
        except (_StoppedError, NnperfError) as error:
            self._stopped = error
            raise
        self._is_busy = False
        return reply

    def _reply(self, limit_s: float) -> dict[str, Any]:
        asked = since = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                line = self._replies.get(timeout=_WATCH_EVERY_S)
                break
            if system.is_exhausting_memory(self.pid):
                raise _StoppedError(
                    "ran out of memory, and was stopped. Use smaller inputs, or a machine with more memory."
                )
            now = time.monotonic()
            if not self._has_started and now < asked + _STARTING_S:  # Importing is not the subject's time.
                since = now
            if now > since + limit_s:
                raise _StoppedError(
                    f"did not finish in {format_seconds(limit_s)}, and was stopped. Look for a loop that never ends "
                    "on these inputs. If it is only slow, raise max_time."
                )
        if not line.endswith(b"\n"):
            raise self._death()
        reply: dict[str, Any] = json.loads(line)
        return reply

    def _death(self) -> Exception:
        code = self._end()
        self._log.seek(0)
        last_words = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])
        if not self._has_started and self._program.interpreter.overlay:
            return _StoppedError(f"could not be started: {brief(last_words)}.")
        if not self._has_started:
            return _unusable(self._program, last_words or "it stopped without an answer")
        cause = signal.Signals(-code).name if code and code < 0 else f"exit code {code}"
        if cause == "SIGKILL":
            return _StoppedError(
                "was killed, most likely because it ran out of memory. Use smaller inputs, or a machine with more."
            )
        details = f"{cause}: {brief(last_words, width=200)}" if last_words else cause
        return _StoppedError(f"crashed the runtime ({details}). Check its inputs' values, and any custom op.")

    def _end(self) -> int | None:
        is_first = self._ending.acquire(blocking=False)
        return self._process.end() if is_first else None

    def start_leaving(self) -> None:
        if self._program.is_single_use and not (self._is_busy or self._is_leaving or self._stopped):
            self._is_leaving = True
            self._send({"action": "leave"})

    def close(self) -> None:
        try:
            self.start_leaving()
            if self._is_leaving:
                with contextlib.suppress(_StoppedError, NnperfError):
                    self._reply(_LEAVING_S)
        finally:
            self._end()
        with contextlib.suppress(OSError):
            self._process.requests.close()
        self._log.close()


def _unusable(program: Program, cause: object) -> NnperfError:
    if (python := program.interpreter.python) is None:
        return NnperfError(
            f"A worker process could not start: {brief(cause)}. Check that this Python can start itself."
        )
    needs = "pytest-nnperf and the old packages" if program.is_single_use else "numpy and the old onnxruntime"
    return NnperfError(
        f"baseline_python {python!r} cannot be used: {brief(cause)}. Name the python of an environment with {needs}."
    )


class _HostedRunner:
    """A `Runner` that lives in a worker."""

    def __init__(self, channel: _Channel, recipe: Recipe) -> None:
        self._channel, self._recipe = channel, recipe
        self._has_run = False
        self._number, self.runtime, opening = self._ask(Failure.LOAD, "open", recipe.arguments)
        self.opening = Sample(*opening)

    def _ask(self, failure: Failure, action: str, *arguments: object, extra_s: float = 0.0) -> Any:
        subject = self._recipe.subject
        limit_s = max(subject.settings.max_time, MIN_TIMEOUT_S) + extra_s
        if not self._has_run:
            limit_s += self._recipe.start_s
        try:
            reply = self._channel.ask({"action": action, "arguments": arguments}, limit_s)
        except _StoppedError as error:
            raise RunnerError(f"{subject.name} {error}", Failure.STOP, subject.name) from None
        if os.strerror(errno.ENOSPC) in reply.get("error", ""):
            raise NnperfError(full_disk_message())
        if "error" in reply:
            code = OUT_OF_MEMORY if _NO_MEMORY.search(reply["error"]) else reply["code"]
            raise RunnerError(self._recipe.explain(failure, reply["error"]), failure, subject.name, code)
        return reply["result"]

    def ask(self, method: str, *arguments: object, extra_s: float = 0.0) -> Any:
        result = self._ask(Failure.RUN, "call", self._number, method, arguments, extra_s=extra_s)
        self._has_run = True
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

    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    @property
    def has_own_process(self) -> bool:
        return self._channel.pid is not None

    def open(self, recipe: Recipe) -> Runner:
        return _HostedRunner(self._channel, recipe)

    def watch_memory(self, *, needed_only: bool = False) -> Callable[[], int | None]:
        """Returns a function for the most resident memory that it has added since now. None is unknown.

        How much freed memory an allocator keeps varies, and can add half. With `needed_only`, it keeps none.
        """
        pid = self._channel.pid
        with contextlib.suppress(_StoppedError):  # Opening a runner will say so.
            self._channel.ask({"action": "get_ready", "arguments": [needed_only and pid is not None]}, MIN_TIMEOUT_S)
        before = pid and system.resident_bytes(pid)

        def added() -> int | None:
            peak = pid and system.resident_bytes(pid, peak=True)
            return peak - before if peak and before else None

        return added

    def return_freed_weights(self) -> None:
        """Has the allocator return large blocks. Weights that were freed after packing can add half a model's size."""
        with contextlib.suppress(_StoppedError):  # Opening a runner will say so.
            self._channel.ask({"action": "return_freed_weights", "arguments": []}, MIN_TIMEOUT_S)

    def keep_freed_memory(self) -> None:
        """Has the allocator keep all freed memory. See `MeasurementPolicy.keeps_freed_memory`."""
        with contextlib.suppress(_StoppedError):  # Opening a runner will say so.
            self._channel.ask({"action": "keep_freed_memory", "arguments": []}, MIN_TIMEOUT_S)

    def start_leaving(self) -> None:
        """Lets it tidy up while another worker does. It takes no more requests."""
        self._channel.start_leaving()

    def confine(self, core: int) -> None:
        """Keeps it on one core, where the system allows that."""
        if self._channel.pid and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._channel.pid, {core})

    def waited_s(self) -> float:
        """How long its threads have waited for a core, as far as the system tells."""
        return (self._channel.pid and system.waited_s(self._channel.pid)) or 0.0


def _connect(program: Program, huge_pages: bool) -> _Channel:
    return _ThisProcess(program) if program.in_this_process else _OtherProcess(program, huge_pages)


@contextlib.contextmanager
def start_worker(program: Program, *, huge_pages: bool = False) -> Iterator[Worker]:
    with contextlib.closing(_connect(program, huge_pages)) as channel:
        yield Worker(channel)


def start_workers(
    programs: Sequence[Program], stack: contextlib.ExitStack, *, separate: bool = False, huge_pages: bool = False
) -> list[Worker]:
    """A worker for each side of a comparison. Equal programs share one, unless they are `separate` or single-use."""
    shared: dict[Program, Worker] = {}
    workers = []
    for program in programs:
        if separate or program.is_single_use or program not in shared:
            shared[program] = stack.enter_context(start_worker(program, huge_pages=huge_pages))
        workers.append(shared[program])
    for program, worker in zip(programs, workers, strict=True):
        if program.is_single_use:
            worker.keep_freed_memory()
            stack.callback(worker.start_leaving)
    return workers


def together(
    jobs: Sequence[Callable[[], T]], workers: Sequence[Worker], on_cpu: bool, *, last_leads: bool = False
) -> list[T]:
    """Does one job for each worker, at the same time if each has a process and a core.

    That is quicker, and the processes then draw on the same free pages. Whichever leads can still get better ones.
    """
    order = sorted(range(len(jobs)), reverse=last_leads)
    if (
        on_cpu
        and len(set(workers)) == len(jobs) <= usable_core_count()
        and all(each.has_own_process for each in workers)
    ):
        threads = ThreadPoolExecutor(len(jobs), "nnperf-opening")
        try:
            futures = {index: threads.submit(jobs[index]) for index in order}
            results = {index: future.result() for index, future in futures.items()}
        finally:
            threads.shutdown(wait=False)  # A job that is still running ends with its worker.
    else:
        results = {index: jobs[index]() for index in order}
    return [results[index] for index in range(len(jobs))]
