"""Which files any process reads in some folders. Only Linux tells."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

# From inotify(7). A file that is only mapped into memory is never "accessed", but it is closed.
_ACCESS, _CLOSE_NOWRITE, _OVERFLOW, _IS_FOLDER = 0x1, 0x10, 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")
_DRAIN_EVERY_S = 0.01
"""The kernel keeps only 16,384 events, which a call that reads many small files soon exceeds."""


@dataclass
class Reads:
    paths: set[str] = field(default_factory=set)
    is_complete: bool = False


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    with contextlib.suppress(BlockingIOError):
        while data := os.read(descriptor, 1 << 16):
            start = 0
            while start < len(data):
                watch, mask, _, length = _HEADER.unpack_from(data, start)
                start += _HEADER.size + length
                yield watch, mask, os.fsdecode(data[start - length : start].rstrip(b"\0"))


@contextlib.contextmanager
def watch_reads(folders: Iterable[Path]) -> Iterator[Reads]:
    """The result is filled in when the block ends."""
    reads = Reads()
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if libc else -1
    if libc is None or descriptor < 0:
        yield reads
        return
    watched, events, ended = {}, set[tuple[int, int, str]](), threading.Event()

    def drain() -> None:
        while not ended.wait(_DRAIN_EVERY_S):
            events.update(_events(descriptor))
        events.update(_events(descriptor))

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        reads.is_complete = True
        for folder in folders:
            watched[watch := libc.inotify_add_watch(descriptor, bytes(folder), _ACCESS | _CLOSE_NOWRITE)] = folder
            reads.is_complete &= watch >= 0 or ctypes.get_errno() == errno.ENOENT
        (thread := threading.Thread(target=drain, name="nnperf-reads", daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(ended.set)
        yield reads
    reads.is_complete &= not any(mask & _OVERFLOW for _, mask, _ in events)
    reads.paths = {str(watched[watch] / name) for watch, mask, name in events if name and not mask & _IS_FOLDER}
