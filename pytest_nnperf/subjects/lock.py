"""A lock that lets one process at a time use an accelerator."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import NnperfError

_stacks, _holders = dict[object, contextlib.ExitStack](), Counter[object]()


@contextlib.contextmanager
def accelerator_lock(identity: str) -> Iterator[None]:
    """Keeps other processes on this host, such as xdist workers, from timing on the same accelerator.

    The tests that one thread measures together share the lock, and the last to finish releases it.
    """
    if (key := (identity, threading.get_ident())) not in _stacks:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_locked(identity))
            _stacks[key] = stack.pop_all()
    _holders[key] += 1
    try:
        yield
    finally:
        _holders[key] -= 1
        if not _holders[key]:
            _stacks.pop(key).close()


@contextlib.contextmanager
def _locked(identity: str) -> Iterator[None]:
    path = Path(tempfile.gettempdir()) / f"nnperf-accelerator-{identity}.lock"
    if sys.platform == "win32":
        import filelock

        with filelock.FileLock(path):
            yield
        return
    import fcntl

    with contextlib.suppress(OSError):  # It exists, or else opening it will say what is wrong.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        os.chmod(path, 0o666)
    try:  # The file may be another user's. Reading is enough to lock it, where filelock would need to write.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise NnperfError(f"The lock {path} cannot be opened: {error.strerror}. Remove it, or set TMPDIR.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
