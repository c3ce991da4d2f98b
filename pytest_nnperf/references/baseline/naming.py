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
_MAX_LENGTH = 64


def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:10]


def _slug(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9_.=+@\[\]-]+", "_", ascii_text)[:_MAX_LENGTH].strip(".")
    return "_" + slug if _RESERVED.match(slug) else slug


def _folder(part: str) -> str:
    """A folder's name, unchanged if every file system allows it, or else a slug and a digest."""
    unsafe = re.search(r'[<>:"|?*\\\x00-\x1f]|[. ]$', part) or _RESERVED.match(part)
    return f"{_slug(part)}~{_digest(part)}" if unsafe else part


def relative_path(test_id: str, name: str | None) -> PurePosixPath:
    """The path of a test's baseline: `tests/test_a.py::test_b[c]` becomes `tests/test_a/test_b[c].json`.

    A name that is not short, plain and lower-case gets a digest of the exact text after a `~`.
    """
    file, _, test = test_id.partition("::")
    stem = test if name is None else f"{test}@{name}"
    plain = _PLAIN_TEST.fullmatch(test) and (name is None or _PLAIN_NAME.fullmatch(name))
    if not plain or len(stem) > _MAX_LENGTH or _RESERVED.match(stem):
        stem = f"{_slug(stem.replace('::', '.'))}~{_digest(test, name)}"
    folders = [_folder(part) for part in file.removesuffix(".py").split("/") if part]
    return PurePosixPath(*folders, stem + ".json")


def project_of(root: Path, folder: Path) -> str | None:
    """The id of a project in a shared baseline folder: its rootdir relative to that folder.

    Returns None if the folder is inside the rootdir.
    """
    root, folder = Path(os.path.abspath(root)), Path(os.path.abspath(folder))
    if folder.is_relative_to(root):
        return None
    if folder.anchor != root.anchor or Path(os.path.commonpath([root, folder])) == Path(root.anchor):
        return root.name  # The relative path would be specific to this machine.
    return Path(os.path.relpath(root, folder)).as_posix()


def shown(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
