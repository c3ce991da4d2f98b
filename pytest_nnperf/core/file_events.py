"""Which files any process reads or writes in some folders. Only Linux tells."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable

# From inotify(7). A file that is only mapped into memory is never "accessed", so opening counts too.
_READ, _WRITTEN, _OVERFLOW, _IS_FOLDER = 0x1 | 0x20, 0x2 | 0x100, 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")


class FileEvents:
    def __init__(self, folders: Iterable[str]) -> None:
        libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
        self.descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if libc else -1
        self.is_complete, self._folders = self.descriptor >= 0, dict[int, str]()
        for folder in folders if libc and self.is_complete else ():
            watch = libc.inotify_add_watch(self.descriptor, os.fsencode(folder), _READ | _WRITTEN)  # type: ignore[union-attr]
            self._folders[watch] = folder
            self.is_complete &= watch >= 0 or ctypes.get_errno() == errno.ENOENT

    def drain(self, read: set[str], written: set[str]) -> None:
        """Adds the files since the last call. The kernel keeps only 16,384 events, so call it often."""
        with contextlib.suppress(BlockingIOError):
            while self.descriptor >= 0 and (data := os.read(self.descriptor, 1 << 16)):
                start = 0
                while start < len(data):
                    watch, mask, _, length = _HEADER.unpack_from(data, start)
                    start += _HEADER.size + length
                    self.is_complete &= not mask & _OVERFLOW
                    if length and not mask & _IS_FOLDER:
                        name = os.fsdecode(data[start - length : start].rstrip(b"\0"))
                        (read if mask & _READ else written).add(os.path.join(self._folders[watch], name))

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1
