"""Comparing what a test used with what one revision of its project holds."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import posixpath
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from ...core.files import ABSENT, CACHES, digest, is_environment, short_digest
from ..baseline.document import Code
from . import private_paths

FOLDER = "folder"
"""Stands for the digest of a folder that the test looked for."""
_OF_ONE_MACHINE = re.compile(r"\.py[co]$|\.(egg|dist)-info(/|$)|(^|/)(_version\.py|\.env(\.[^/]*)?|\.coverage\..*)$")
"""Files that differ between any two clones, and hold no model. A `.env` also holds secrets."""


def is_data(top: Path, path: str) -> bool:
    """Whether an ignored path may hold something that a test's speed depends on."""
    inside = PurePosixPath(path)
    if _OF_ONE_MACHINE.search(path) or not CACHES.isdisjoint(inside.parts):
        return False
    return not any(is_environment(top / folder) for folder in (inside, *list(inside.parents)[:-1]))


@lru_cache(4096)
def syntax_digest(source: bytes) -> str:
    """The digest of a module's syntax tree, which no comment or layout changes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return short_digest(ast.dump(ast.parse(source)).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return short_digest(source)


@dataclass(frozen=True)
class Tree:
    """The working tree or a scratch copy. An entry that ends in a slash is a folder that the test lists."""

    top: Path
    files: Collection[str]
    """Those that git does not ignore."""

    @cached_property
    def folders(self) -> set[str]:
        return {folder.as_posix() for path in self.files for folder in PurePosixPath(path).parents}

    def digest(self, entry: str) -> str:
        """It reads only the tree's own files, since a stranger's baseline may name any path."""
        if entry.endswith("/"):
            prefix = entry.removeprefix("./")
            return _of_names({x.removeprefix(prefix).partition("/")[0] for x in self.files if x.startswith(prefix)})
        if entry not in self.files:
            return FOLDER if entry in self.folders else ABSENT
        path = self.top / entry
        return short_digest(os.fsencode(os.readlink(path))) if path.is_symlink() else digest(path)

    def digest_of_ignored(self, entry: str) -> str:
        path = self.top / entry
        if os.path.isabs(entry) or ".." in path.parts[len(self.top.parts) :]:
            return ABSENT
        if not entry.endswith("/"):
            return FOLDER if os.path.isdir(path) else digest(path)
        with contextlib.suppress(OSError, ValueError):
            untracked = (x for x in os.listdir(path) if entry + x not in self.files and entry + x not in self.folders)
            return _of_names([name for name in untracked if is_data(self.top, entry + name)])
        return _of_names([])

    def source(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            return (self.top / path).read_bytes() if path in self.files else b""
        return b""

    def differences(self, code: Code, used: Collection[str] = ()) -> set[str]:
        """The paths that are not as the test found them, apart from the comments and the layout of modules.

        `used` has the files that the test uses today. One of them may have been absent under a hidden name.
        """

        def differs(entry: str, known: str) -> bool:
            if known == (found := self.digest(entry)):
                return False
            module = code.modules.get(entry)
            return found == ABSENT or not module or syntax_digest(self.source(entry)) != module

        absent = private_paths.matching(code.absent, set(used) - set(code.files))
        recorded = code.files | {path: ABSENT for paths in absent.values() for path in paths}
        return {entry for entry, known in recorded.items() if differs(entry, known)}

    def ignored_differences(self, code: Code, read: Collection[str] | None = None) -> dict[str, str]:
        """The stored digest of each ignored path that has changed. Files that share a digest go by their folder.

        `read` has the ignored paths that the test reads today. Without it, hidden names cannot be checked.
        """
        changed = {}
        for pattern, paths in private_paths.matching(code.ignored, read or ()).items():
            digests, stored = {path: self.digest_of_ignored(path) for path in paths}, code.ignored[pattern]
            if (paths or read is not None) and not private_paths.is_recorded(pattern, stored, digests):
                folder = posixpath.commonpath(paths) if paths else ""
                changed[paths[0] if len(paths) == 1 else f"{folder}/" if folder else pattern] = stored
        return changed


def _of_names(names: Collection[str]) -> str:
    return short_digest(json.dumps(sorted(names)).encode())
