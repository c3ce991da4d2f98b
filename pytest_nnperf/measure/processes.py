"""Starting and ending the processes that run `server.py`."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

from ..subjects.runners import Program
from . import server

# run_path keeps the script's own folder off sys.path.
_START = "import runpy, sys; del sys.argv[0], sys.path[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
# Either library would start threads as it is imported, and a process with threads cannot be forked safely.
_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_HUGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554431:glibc.malloc.trim_threshold=67108864"
"""The thresholds are those that glibc's own rise to. Starting there keeps weights in one heap, which opens sooner."""
_MAX_MISSING_MODULES = 20
"""A fork server is replaced if each worker would have to import more, as the first optimiser makes torch do."""
_MAX_PRELOADED_FORK_SERVERS = 3
"""The most fork servers with a test's packages imported that are kept. Each may take hundreds of megabytes."""


@dataclass(frozen=True)
class Process:
    pid: int
    requests: IO[bytes]
    replies: IO[bytes]
    end: Callable[[], int | None]
    """Kills it if need be, and returns its exit code. Call it once."""
    is_forked: bool = False


def _launch(program: Program, role: str, *, huge_pages: bool, **streams: Any) -> subprocess.Popen[bytes]:
    spec = importlib.util.find_spec(program.module)
    assert spec and spec.origin
    environment, paths = os.environ | _NO_THREADS, [str(path) for path in sys.path]
    python, overlay, hidden = program.interpreter
    if python not in (None, sys.executable):  # It must not find our packages.
        environment = {name: text for name, text in environment.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        paths = []
    if huge_pages:
        environment["GLIBC_TUNABLES"] = ":".join(filter(None, (_HUGE_PAGES, environment.get("GLIBC_TUNABLES"))))
    executable, imports = (shutil.which(python) or python) if python else sys.executable, [paths, overlay, hidden]
    command = [executable, "-c", _START, server.__file__, role, program.module, spec.origin, json.dumps(imports)]
    command += [*sorted(program.packages), *(program.submodules if role == "fork_server" else ())]
    # In a session of its own, it survives a signal to pytest's process group, and can end what the workers started.
    return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def _spawn(program: Program, log: IO[bytes], *, huge_pages: bool) -> Process:
    pipe = subprocess.PIPE
    child = _launch(program, "worker", huge_pages=huge_pages, stdin=pipe, stdout=pipe, stderr=log)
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
        self.submodules = set(program.submodules)
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._numbers, self._lock, self._owner = itertools.count(), threading.Lock(), os.getpid()
        with theirs:
            nowhere = subprocess.DEVNULL
            self._process = _launch(
                program, "fork_server", huge_pages=huge_pages, stdin=theirs, stdout=nowhere, stderr=nowhere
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
def _fork_servers(owner: int) -> dict[tuple[Program, bool], _ForkServer]:
    """The fork servers of the process `owner`, so that a forked copy of this process does not use its parent's."""
    return {}


def _fork_server(program: Program, huge_pages: bool) -> _ForkServer:
    fork_servers, key = _fork_servers(os.getpid()), (program, huge_pages)
    if key in fork_servers and len(set(program.submodules) - fork_servers[key].submodules) > _MAX_MISSING_MODULES:
        fork_servers.pop(key).close()
    fork_servers[key] = (
        fork_servers.pop(key) if key in fork_servers else _ForkServer(program, huge_pages)
    )  # Now the last.
    for idle in [each for each in fork_servers if each[0].packages][:-_MAX_PRELOADED_FORK_SERVERS]:
        fork_servers.pop(idle).close()
    return fork_servers[key]


def can_fork(program: Program) -> bool:
    """Whether its workers are forked. Outside Linux, system libraries start threads, which makes that unsafe."""
    return program.may_fork and sys.platform == "linux"


def get_ready(program: Program) -> None:
    """Starts a fork server now, so that it imports the program while we do other work."""
    if can_fork(program) and not program.in_this_process:
        _fork_server(program, False)


def start(program: Program, log: IO[bytes], *, huge_pages: bool) -> Process:
    """A new worker, whose output goes to `log`. Raises OSError if the interpreter cannot be started."""
    forked = _fork_server(program, huge_pages).fork(log) if can_fork(program) else None
    return forked or _spawn(program, log, huge_pages=huge_pages)
