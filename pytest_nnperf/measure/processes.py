"""Starting and ending the processes that run `server.py`."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

from ..subjects.runners import Program
from . import server

# Another interpreter may have another release of this package, or none, so this very copy is loaded by its path.
_START = """
import importlib.util, sys
del sys.path[0]
spec = importlib.util.spec_from_file_location("pytest_nnperf", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
importlib.import_module("pytest_nnperf.measure.server").main(*sys.argv[2:])
"""
_OWN_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
# Either library would start threads as it is imported, and a process with threads cannot be forked safely.
_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_HUGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554431:glibc.malloc.trim_threshold=67108864"
"""The thresholds are those that glibc's own rise to. Starting there keeps weights in one heap, which opens sooner."""


@dataclass(frozen=True)
class Process:
    pid: int
    requests: IO[bytes]
    replies: IO[bytes]
    end: Callable[[], int | None]
    """Kills it if need be, and returns its exit code. Call it once."""
    is_forked: bool = False


def _launch(program: Program, role: str, variables: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    paths, (python, overlay, hidden, _) = list(map(str, sys.path)), program.interpreter
    if python not in (None, sys.executable):  # It must not find our packages.
        variables = {name: text for name, text in variables.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        paths = []
    executable, imports = (shutil.which(python) or python) if python else sys.executable, [paths, overlay, hidden]
    command = [executable, "-c", _START, _OWN_PACKAGE, role, program.module, json.dumps(imports)]
    # In a session of its own, it survives a signal to pytest's process group, and can end what the workers started.
    return subprocess.Popen(command, env=variables, start_new_session=True, **streams)


def _variables(program: Program, huge_pages: bool) -> dict[str, str]:
    environment = program.interpreter.environment(os.environ)
    tunables = ":".join(filter(None, (_HUGE_PAGES, environment.get("GLIBC_TUNABLES"))))
    return environment | _NO_THREADS | ({"GLIBC_TUNABLES": tunables} if huge_pages else {})


def spawn(program: Program, log: IO[bytes], variables: Mapping[str, str]) -> Process:
    child = _launch(program, "worker", variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
    assert child.stdin and child.stdout

    def end() -> int:
        if sys.platform != "win32":
            server.kill_with_descendants(child.pid)
        child.kill()
        return child.wait()

    return Process(child.pid, child.stdin, child.stdout, end)


class _ForkServer:
    """A process that forks workers. It ends them, and then itself, when our end of its socket closes."""

    def __init__(self, program: Program, huge_pages: bool) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._numbers, self._lock, self._owner = itertools.count(), threading.Lock(), os.getpid()
        with theirs:
            nowhere = subprocess.DEVNULL
            self._process = _launch(
                program, "fork_server", _variables(program, huge_pages), stdin=theirs, stdout=nowhere, stderr=nowhere
            )
        atexit.register(self.close)

    def _ask(self, pid: int | None, descriptors: list[int]) -> int | None:
        """The server's reply. None if it has exited, as it does when an import failed or started a thread."""
        with self._lock, contextlib.suppress(OSError):
            number = next(self._numbers)
            socket.send_fds(self._control, [json.dumps([number, pid]).encode()], descriptors)
            while message := self._control.recv(server.MESSAGE_BYTES):
                answered, reply = json.loads(message)
                if answered == number:  # An interrupt may have left an earlier reply unread.
                    return int(reply)
        return None

    def fork(self, log: IO[bytes]) -> Process | None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = self._ask(None, [theirs.fileno(), log.fileno()])
            if pid is None:
                return None
            return Process(pid, ours.makefile("wb"), ours.makefile("rb"), lambda: self._ask(pid, []), is_forked=True)

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked child inherits its parent's exit handlers.
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            self._control.close()
            self._process.wait()


@cache
def _fork_server(program: Program, huge_pages: bool, owner: int) -> _ForkServer:
    """`owner` is this process, so that a forked copy of it does not use its parent's."""
    return _ForkServer(program, huge_pages)


def can_fork(program: Program) -> bool:
    """Whether its workers are forked. Outside Linux, system libraries start threads, which makes that unsafe."""
    return program.may_fork and sys.platform == "linux"


def get_ready(program: Program) -> None:
    """Starts a fork server now, so that it imports the program while we do other work."""
    if can_fork(program) and not (program.in_this_process or program.origin):
        _fork_server(program, False, os.getpid())


def start(program: Program, log: IO[bytes], *, huge_pages: bool) -> Process:
    """A new worker, whose output goes to `log`. Raises OSError if the interpreter cannot be started."""
    forked = _fork_server(program, huge_pages, os.getpid()).fork(log) if can_fork(program) else None
    return forked or spawn(program, log, _variables(program, huge_pages))
