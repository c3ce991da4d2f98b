"""Limiting what a process, and all that it starts, can write to, with Linux's Landlock. It needs no privileges."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _RULE_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _READ_FILE, _TRUNCATE = 1 << 1, 1 << 2, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))
"""The rights to remove, make, link and rename entries."""
_MIN_VERSION = 3
"""That of Linux 6.2. Earlier ones cannot forbid `truncate`."""


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    typed = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    result: int = _libc().syscall(*typed)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def is_available() -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _MIN_VERSION
    return False


def all_but(paths: Collection[Path]) -> Iterator[Path]:
    """The fewest files and folders that cover everything outside `paths`: whatever lies beside the way to each."""
    ancestors = {parent for path in paths for parent in path.parents}
    excluded = {*map(str, ancestors), *map(str, paths)}
    for folder in ancestors:
        if not any(each in paths for each in (folder, *folder.parents)):
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                yield from (Path(each.path) for each in entries if each.path not in excluded)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    with contextlib.suppress(OSError):  # It has gone, or is a socket.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            rights &= -1 if stat.S_ISDIR(os.fstat(descriptor).st_mode) else ~_CHANGE_FOLDER
            _syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        finally:
            os.close(descriptor)


def restrict(writable: Iterable[Path], unreadable: Collection[Path] = ()) -> None:
    """From now on, this thread and its children can change nothing but what lies under `writable`.

    Nor can they read the files in `unreadable`. No path may hold a link. Raises OSError.
    """
    writing = _WRITE_FILE | _TRUNCATE | _CHANGE_FOLDER
    folders = {parent for path in unreadable for parent in path.parents}
    reading = _READ_FILE if folders and all(os.access(each, os.R_OK) for each in folders) else 0
    ruleset = _syscall(_CREATE_RULESET, struct.pack("Q", writing | reading), 8, 0)
    try:
        for path in writable:
            _allow(ruleset, path, writing)
        for path in all_but(unreadable) if reading else ():
            _allow(ruleset, path, reading)
        _libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
