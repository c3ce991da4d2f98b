"""Keeping old code, and every process that it starts, from changing the user's files."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.errors import NnperfError
from ...core.files import cache_folder
from ...references.code import landlock


def enforce(paths: Sequence[str], own: str, scratch: str, unreadable: Sequence[str]) -> None:
    """Makes `paths` read-only for this worker. `own` is its copy of the project, which lies in `scratch`.

    `unreadable` has the new versions of changed files, which a child process or native code could otherwise run.
    """
    read_only = set(map(Path, paths))
    with contextlib.suppress(OSError):  # Folders above the project will take no new entry, and this may be wanted.
        cache_folder(None, "").parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(os.path.realpath(tempfile.gettempdir()))
    if any(path.is_relative_to(temporary) or temporary.is_relative_to(path) for path in read_only):
        os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=os.path.dirname(own))
    try:
        landlock.restrict(read_only, [Path(os.path.realpath(scratch))], set(map(Path, unreadable)))
    except OSError as error:
        raise NnperfError(f"it could not be kept from writing to your files (Landlock: {error.strerror}).") from None

    def copy_on_write(event: str, arguments: tuple[Any, ...]) -> None:
        """A large file is a link. When Python opens it for writing, it becomes a private copy."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
            folder, name = os.path.split(os.path.abspath(os.fsdecode(arguments[0])))
            link = Path(os.path.realpath(folder), name)
            if link.is_relative_to(own) and link.is_file() and not (target := link.resolve()).is_relative_to(own):
                link.unlink()
                shutil.copyfile(os.devnull if arguments[2] & os.O_TRUNC else target, link)

    sys.addaudithook(copy_on_write)
