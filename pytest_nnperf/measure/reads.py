"""Which files any process reads or writes in some folders. Only Linux tells."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

# From inotify(7). A file that is only mapped into memory is never "accessed", but it is closed.
_ACCESS, _MODIFY, _CLOSE_NOWRITE, _MOVED_TO, _OVERFLOW, _IS_FOLDER = 0x1, 0x2, 0x10, 0x80, 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")


@dataclass
class Seen:
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    is_complete: bool = False


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    with contextlib.suppress(BlockingIOError):
        while data := os.read(descriptor, 1 << 16):
            while data:
                watch, mask, _, length = _HEADER.unpack_from(data)
                end = _HEADER.size + length
                yield watch, mask, os.fsdecode(data[_HEADER.size : end].rstrip(b"\0"))
                data = data[end:]


@contextlib.contextmanager
def watch_reads(folders: Iterable[Path]) -> Iterator[Seen]:
    """The result is filled in when the block ends."""
    seen = Seen()
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if libc else -1
    if libc is None or descriptor < 0:
        yield seen
        return
    try:
        watched, seen.is_complete = {}, True
        for folder in folders:
            watch = libc.inotify_add_watch(descriptor, bytes(folder), _ACCESS | _MODIFY | _CLOSE_NOWRITE | _MOVED_TO)
            watched[watch] = folder
            seen.is_complete &= watch >= 0 or ctypes.get_errno() == errno.ENOENT
        yield seen
        for watch, mask, name in _events(descriptor):
            if mask & _OVERFLOW:
                seen.is_complete = False
            elif name and not mask & _IS_FOLDER:
                (seen.written if mask & (_MODIFY | _MOVED_TO) else seen.read).add(str(watched[watch] / name))
    finally:
        os.close(descriptor)
