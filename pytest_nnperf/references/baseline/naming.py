"""Where a test's baseline lives. Names are readable, and never collide on any file system."""

from __future__ import annotations

import hashlib
import json
import os
import re
import unicodedata
from pathlib import Path, PurePosixPath

_PLAIN_TEST = re.compile(r"[a-z0-9_]+(\[[a-z0-9_.=+-]*\])?")
_PLAIN_NAME = re.compile(r"[a-z0-9_-]+")
_RESERVED = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\.|$)", re.IGNORECASE)
_LONGEST = 64


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:10]


def _readable(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9_.=+@\[\]-]+", "_", ascii_text)[:_LONGEST].strip(".")
    return "_" + slug if _RESERVED.match(slug) else slug


def _folder(part: str) -> str:
    """The test file's own folders are kept as they are, if every file system can hold them."""
    unsafe = re.search(r'[<>:"|?*\\\x00-\x1f]|[. ]$', part) or _RESERVED.match(part)
    return f"{_readable(part)}~{_digest(part)}" if unsafe else part


def relative_path(test_id: str, name: str | None) -> PurePosixPath:
    """`tests/test_a.py::test_b[c]` becomes `tests/test_a/test_b[c].json`.

    Anything that is not short, plain and lower-case gets a digest of the exact text after a `~`.
    """
    file, _, test = test_id.partition("::")
    stem = test if name is None else f"{test}@{name}"
    plain = _PLAIN_TEST.fullmatch(test) and (name is None or _PLAIN_NAME.fullmatch(name))
    if not plain or len(stem) > _LONGEST or _RESERVED.match(stem):
        stem = f"{_readable(stem.replace('::', '.'))}~{_digest(test, name)}"
    folders = [_folder(part) for part in file.removesuffix(".py").split("/") if part]
    return PurePosixPath(*folders, stem + ".json")


def project_of(root: Path, folder: Path) -> str | None:
    """What tells a project's baselines from another's in a shared folder: its rootdir, as seen from that folder.

    None if the folder is inside the rootdir.
    """
    root, folder = Path(os.path.abspath(root)), Path(os.path.abspath(folder))
    if folder.is_relative_to(root):
        return None
    if folder.anchor != root.anchor or Path(os.path.commonpath([root, folder])) == Path(root.anchor):
        return root.name  # The way from one to the other would be a path of this machine.
    return Path(os.path.relpath(root, folder)).as_posix()


def shown(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
