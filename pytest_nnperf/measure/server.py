"""The inside of a worker process: it hosts runners, and answers one JSON request a line.

This file runs as a script, perhaps in an interpreter that lacks this package, so it imports only the standard library.
It is started in one of two roles. As a worker it serves its standard input. As a fork server it imports the program
once, and then forks a worker for each request. That is many times quicker than starting one, and safe, because it has
no thread and has opened nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES, _LARGEST_KEPT_BLOCK_BYTES, _MAX_KEPT_BYTES = 128 << 10, 32 << 20, (2 << 30) - 1
_LARGE_WEIGHT_BYTES = 8 << 20
_OWN_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
MESSAGE_BYTES = 256


def _tune_allocator(option: int, value: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).mallopt(option, value)


class Server:
    """Answers requests, each the name of a method with its arguments. Runners are known by their numbers."""

    def __init__(self, program: Any, requests: Iterable[str] = (), replies: TextIO | None = None) -> None:
        self._program, self._requests, self._replies = program, iter(requests), replies
        self._runners: list[Any] = []

    def serve(self) -> None:
        """Answers requests until it is asked to leave."""
        for request in map(json.loads, self._requests):
            if request["action"] == "leave":
                return
            self._reply(self.answer(request))

    def _reply(self, answer: dict[str, Any]) -> None:
        print(json.dumps(answer), file=self._replies, flush=True)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"result": getattr(self, request["action"])(*request["arguments"])}
        except Exception as error:  # A runtime's exceptions share no base class.
            return {"error": str(error) or type(error).__name__, "code": str(getattr(error, "error_code", ""))}

    def enter(self, folder: str, environment: dict[str, str] | None) -> None:
        """Takes on the owner's working directory and, in a forked worker, its environment. It is the first request."""
        os.chdir(folder)
        if environment is not None:
            os.environ.clear()
            os.environ.update(environment)

    def get_ready(self, returns_freed_memory: bool) -> None:
        """Prepares for measuring memory. Its answer also shows that the program has been imported."""
        if returns_freed_memory:
            _tune_allocator(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)

    def return_freed_weights(self) -> None:
        _tune_allocator(_M_MMAP_THRESHOLD, _LARGE_WEIGHT_BYTES)

    def keep_freed_memory(self) -> None:
        _tune_allocator(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK_BYTES)
        _tune_allocator(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)

    def open(self, arguments: dict[str, Any]) -> tuple[int, str, Sequence[float]] | None:
        """Opens a runner. A program with `host` serves requests from inside this call, which returns on "leave"."""
        if not hasattr(self._program, "host"):
            return self._add(self._program.open_runner(**arguments))
        self._program.host(self._serve_inside, **arguments)
        return None

    def _serve_inside(self, runner: Any) -> None:
        self._reply({"result": self._add(runner)})
        self.serve()

    def _add(self, runner: Any) -> tuple[int, str, Sequence[float]]:
        self._runners.append(runner)
        return len(self._runners) - 1, runner.runtime, runner.opening

    def call(self, number: int, method: str, arguments: list[Any]) -> Any:
        return getattr(self._runners[number], method)(*arguments)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()


def _children(pid: int) -> list[int]:
    """Only Linux lists them."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                found += map(int, file.read().split())
    return found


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
        family += _children(pid)
    for pid in family[1:]:
        send(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    send(worker, signal.SIGKILL)


def _serve(program: Any, requests: Iterable[str], replies: TextIO) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A daemon that it starts then stays its descendant.
        # If memory runs out, the kernel is to take this process and spare pytest.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Whatever reads its input must not get our requests.
    Server(program, requests, replies).serve()


def _work(program: Any, replies: TextIO) -> None:
    """Serves standard input. A thread reads it, so that the process ends with its owner even during a run."""
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    lines = os.fdopen(os.dup(0))

    def listen() -> None:
        for line in lines:
            requests.put(line)
        if sys.platform != "win32":
            kill_with_descendants(os.getpid())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    _serve(program, iter(requests.get, ""), replies)


def _start_watchdog() -> None:
    """Forks a process that ends this worker when its owner has gone, even if native code holds the GIL."""
    worker = os.getpid()
    if os.fork():
        return
    try:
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
        _serve(program, os.fdopen(channel), os.fdopen(os.dup(channel), "w"))
    finally:
        for child in _children(os.getpid()):  # Once this process has gone, nobody could find them.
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
        while len(os.listdir("/proc/self/task")) == 1:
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


class _OwnPackageFinder:
    """Finds this very copy of pytest-nnperf, since another interpreter may have another release of it, or none."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.util.spec_from_file_location(name, _OWN_PACKAGE) if name == "pytest_nnperf" else None


def _main(role: str, program_name: str, program_file: str, imports: str, *preloads: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The owner decides what an interrupt ends.
    if role == "worker" and sys.platform == "linux":
        _start_watchdog()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not land among the replies.
    paths, overlay, hidden = json.loads(imports)
    sys.path[:] = [*overlay, *(paths or sys.path)]
    sys.modules.update(dict.fromkeys(hidden))  # None makes an import fail.
    sys.meta_path.insert(0, _OwnPackageFinder)
    spec = importlib.util.spec_from_file_location(program_name, program_file)
    assert spec and spec.loader
    program = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(program)
    program.preload(*preloads)
    if role == "fork_server":
        _serve_forks(program)
    else:
        _work(program, replies)
        if sys.platform != "win32":
            kill_with_descendants(os.getpid())
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
