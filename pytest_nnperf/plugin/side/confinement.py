"""Keeping old code, and every process that it starts, from changing anything that the user keeps."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ...core import private_copies
from ...core.errors import NnperfError
from ...references.code import landlock
from ...subjects.runners import OldTree

_CACHE_VARIABLE = re.compile(
    r"(HF_|TORCH_|KERAS_|XDG_\w+_)?HOME|\w+_CACHE(_DIR|_PATH)?|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR"
)
"""The folders in which libraries and compilers keep what they build."""


def enforce(tree: OldTree, unreadable: Iterable[str]) -> None:
    """Gives the process private copies of the home and cache folders, and forbids it to write anywhere else.

    `unreadable` has the new versions of changed files, which a child process or native code could otherwise run.
    """
    private = Path(tree.top).parent.with_name("private")
    (private / "tmp").mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(private / "tmp")
    for name, folder in list(os.environ.items()) if os.name == "posix" else ():
        if _CACHE_VARIABLE.fullmatch(name) and os.path.isabs(folder) and not folder.startswith(str(private.parent)):
            private_copies.link_folder(Path(folder), private / name)
            os.environ[name] = str(private / name)
    if tree.writable is None:
        return
    try:
        landlock.restrict(map(Path, tree.writable), set(map(Path, unreadable)))
    except OSError as error:
        raise NnperfError(f"it could not be kept from writing to your files (Landlock: {error.strerror}).") from None
