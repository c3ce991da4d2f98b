"""Scratch folders that do not outlive this process, whatever ends it. They may hold a copy of a model's weights."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from .errors import NnperfError

# No handler runs on SIGKILL, so another process does the removing. Its input closes when this process has gone.
# A worker that is still being stopped may add a file, so it tries for a while.
_CLEANER = """
import os, sys, time
os.read(0, 1)
import shutil
for _ in range(50):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@cache
def _root(parent: str) -> str:
    root = tempfile.mkdtemp(prefix="nnperf-", dir=parent)
    cleaner = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CLEANER, root],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to our process group must not reach it.
    )
    atexit.register(_finish, root, cleaner, os.getpid())
    return root


def _finish(root: str, cleaner: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits its parent's exit handlers.
        shutil.rmtree(root, ignore_errors=True)
        cleaner.kill()
        cleaner.communicate()


def root() -> str:
    """The folder under TMPDIR that holds all of this process's scratch folders."""
    return _root(tempfile.gettempdir())


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Turns a lack of space into a message with the fix. Baselines and reports have messages of their own."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise NnperfError(full_disk_message()) from None


def full_disk_message() -> str:
    return (
        f"There is no space left for working files under {tempfile.gettempdir()}. "
        "Free some, or point TMPDIR at a folder that has it."
    )


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A new empty folder under TMPDIR, which only this user can read."""
    os.makedirs(root(), mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root(), ignore_cleanup_errors=True) as path:
        yield Path(path)


class ScratchFiles(contextlib.ExitStack):
    """Paths in a folder that is made when the first is asked for, and removed when this is closed."""

    @cached_property
    def _folder(self) -> Path:
        return self.enter_context(folder())

    def new_path(self) -> str:
        return str(self._folder / os.urandom(6).hex())
