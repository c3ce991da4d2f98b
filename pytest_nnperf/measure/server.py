"""The inside of a worker process: it hosts runners, and answers one request at a time.

It may run in an interpreter that lacks this package's requirements, so it imports only the standard library. It is
started in one of two roles. As a worker it serves its standard input. As a fork server it imports the program once, and
then forks a worker for each request. That is many times quicker than starting one, and safe, because it has no thread
and has opened nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

from . import protocol, system
from .protocol import EnterFolder, OpenRunner, Refusal, Reply, TuneAllocator, UseRunner

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
MESSAGE_BYTES = 256


def _enter_folder(folder: str, environment: dict[str, str] | None) -> None:
    os.chdir(folder)
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)


def _tune_allocator(*values: int | None) -> None:
    for option, value in zip((_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_MMAP_MAX), values):  # noqa: B905
        if value is not None and sys.platform == "linux":
            with contextlib.suppress(AttributeError):  # Only glibc has it.
                ctypes.CDLL(None).mallopt(option, value)


class Server:
    """Answers requests. Runners are known by their numbers."""

    def __init__(self, open_runner: Callable[..., Any], receive: Callable[[], Any] = bool, send: Any = None) -> None:
        self.open_runner, self.receive, self.send = open_runner, receive, send
        self._runners: list[Any] = []
        self.handlers: dict[type, Callable[..., Any]] = {
            EnterFolder: _enter_folder,
            TuneAllocator: _tune_allocator,
            OpenRunner: self._open,
            UseRunner: lambda number, method, arguments: getattr(self._runners[number], method)(*arguments),
        }

    def serve(self) -> Any:
        """Answers requests until one comes that it has no handler for, and returns that. None if its owner has gone."""
        while type(request := self.receive()) in self.handlers:
            self.send(self.answer(request))
        return request

    def answer(self, request: Any) -> Reply | Refusal:
        try:
            return Reply(self.handlers[type(request)](*request))
        except Exception as error:  # A runtime's exceptions share no base class.
            return Refusal(str(error) or type(error).__name__, str(getattr(error, "error_code", "")))

    def _open(self, arguments: dict[str, Any]) -> tuple[int, str, Sequence[float]]:
        self._runners.append(runner := self.open_runner(**arguments))
        return len(self._runners) - 1, runner.runtime, runner.opening

    def close(self) -> None:
        while self._runners:
            self._runners.pop().close()


def kill_with_descendants(worker: int, *, pauses_worker: bool = True) -> None:
    """Kills a worker's process group, and those of its descendants that have left that group, as daemons do."""

    def send(pid: int, number: int) -> None:
        if pid != os.getpid():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    family = [worker]
    for pid in family:
        if pauses_worker or pid != worker:
            send(pid, signal.SIGSTOP)  # It must start no more.
        family += system.children(pid)
    for pid in family[1:]:
        send(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    send(worker, signal.SIGKILL)


def _tie_descendants() -> None:
    """Windows has no process groups. It ends a job's processes when its last handle closes, which this one holds."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_JOB_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))


def _serve(program: Any, receive: Callable[[], Any], replies: IO[bytes]) -> None:
    """A program that hosts no runners has `run`, which is given the first request that the server does not know."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A daemon that it starts then stays its descendant.
        # If memory runs out, the kernel is to take this process and spare pytest.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Whatever reads its input must not get our requests.
    server = Server(getattr(program, "open_runner", bool), receive, partial(protocol.send, stream=replies))
    if (request := server.serve()) is not None:
        program.run(server, request)


def _listening(requests: IO[bytes]) -> Callable[[], Any]:
    """With no watchdog, a thread reads the requests, so that the process ends with its owner even during a run."""
    received: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        while (request := protocol.receive(requests)) is not None:
            received.put(request)
        if sys.platform != "win32":
            kill_with_descendants(os.getpid())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return received.get


def _start_watchdog() -> None:
    """Forks a process that ends this worker when its owner has gone, even if native code holds the GIL."""
    worker = os.getpid()
    if os.fork():
        return
    try:
        ctypes.CDLL(None).prctl(_PR_SET_NAME, system.WATCHDOG.encode())
        os.close(1)  # The owner learns of a crash from the end of that pipe.
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)
        hang_up.poll()
        kill_with_descendants(worker, pauses_worker=False)  # It may be pausing this process, and one must go on.
    finally:
        os._exit(0)


def _fork(program: Any, control: socket.socket, channel: int, log: int) -> int:
    pid = os.fork()
    if pid:
        os.setpgid(pid, pid)  # So that the processes that it starts can be ended with it.
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        control.detach()  # `_serve` replaces it.
        os.dup2(log, 1)
        os.dup2(log, 2)
        _serve(program, partial(protocol.receive, os.fdopen(channel, "rb")), os.fdopen(os.dup(channel), "wb"))
    finally:
        for child in system.children(os.getpid()):  # Once this process has gone, nobody could find them.
            kill_with_descendants(child)
        os._exit(1)


def _end(pid: int) -> int:
    """Kills a forked worker, and returns its exit code. One that has ended already keeps its own."""
    kill_with_descendants(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve_forks(program: Any) -> None:
    """Runs the fork server. A message with two descriptors asks for a worker, and one with a process id ends it."""
    control, children = socket.socket(fileno=0), set()
    try:
        while len(system.threads(os.getpid())) == 1:
            message, descriptors, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2)
            if not message:
                break
            number, pid = json.loads(message)
            if descriptors:
                reply = _fork(program, control, *descriptors)
                children.add(reply)
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                children.remove(pid)
                reply = _end(pid)
            control.send(json.dumps([number, reply]).encode())
    finally:
        for pid in children:
            _end(pid)


def main(role: str, program_name: str, imports: str) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The owner decides what an interrupt ends.
    has_watchdog = role == "worker" and sys.platform == "linux"
    if has_watchdog:
        _start_watchdog()
    _tie_descendants()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the replies.
    paths, overlay, hidden = json.loads(imports)
    sys.path[:] = [*overlay, *(paths or sys.path)]
    sys.modules.update(dict.fromkeys(hidden))  # None makes an import fail.
    program = importlib.import_module(program_name)
    getattr(program, "preload", bool)()
    if role == "fork_server":
        _serve_forks(program)
    else:
        requests = os.fdopen(os.dup(0), "rb")
        _serve(program, partial(protocol.receive, requests) if has_watchdog else _listening(requests), replies)
        if sys.platform != "win32":
            kill_with_descendants(os.getpid())
    os._exit(0)
