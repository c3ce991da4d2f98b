"""Comparing what a test used with what one revision of its project holds."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from ...core.files import ABSENT, digest, short_digest
from ..baseline.document import Code
from . import ignored, syntax

FOLDER = "folder"
"""Stands for the digest of a folder that the test looked for."""
WRITTEN = "written"
"""Stands for the digest of an ignored file that the test itself changes. Format 2 has it for any written file."""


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
            return _of_names([name for name in untracked if ignored.is_data(self.top, entry + name)])
        return _of_names([])

    def source(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            return (self.top / path).read_bytes() if path in self.files else b""
        return b""

    def differences(self, code: Code) -> set[str]:
        """The paths that are not as the test found them, apart from the comments and the layout of modules."""

        def differs(entry: str, known: str) -> bool:
            if known in (WRITTEN, found := self.digest(entry)):
                return False
            module = code.modules.get(entry)
            return found == ABSENT or not module or syntax.digest(self.source(entry)) != module.syntax

        return {
            each for each, known in (code.files | dict.fromkeys(code.absent, ABSENT)).items() if differs(each, known)
        }

    def ignored_differences(self, code: Code) -> list[str]:
        return [each for each, known in code.ignored.items() if known not in (WRITTEN, self.digest_of_ignored(each))]


def _of_names(names: Collection[str]) -> str:
    return short_digest(json.dumps(sorted(names)).encode())
