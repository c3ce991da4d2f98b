"""File helpers, chiefly atomic writes: a killed process or a full disk never leaves a partial file."""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib
from pathlib import Path

from .errors import NnperfError


def write_atomically(path: Path, content: bytes) -> None:
    # The temporary name is deterministic, so the next write removes any file that a killed process left.
    partial = path.parent / f".nnperf-{zlib.crc32(os.fsencode(path.name)):08x}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not path.is_symlink():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    except OSError as error:
        raise NnperfError(
            f"Could not write {path}: {error.strerror or error}. Any earlier file there is unchanged. "
            "Free some space or fix the path and its permissions, then run again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_output(path: Path, text: str) -> None:
    """Writes to a path that the user named. A pipe, a device or a link there is written to, and not replaced."""
    content = text.encode(errors="backslashreplace")
    if path.is_file() or not path.exists():
        write_atomically(Path(os.path.realpath(path)), content)
        return
    try:
        path.write_bytes(content)
    except OSError as error:
        raise NnperfError(f"Could not write {path}: {error.strerror}. Name a file that can be written.") from None


def link_or_copy(link: Path, target: Path) -> None:
    """Makes `link` a symbolic link to a file or folder, or a copy where links are not allowed (often on Windows)."""

    def ancestors_of_link(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if link.is_relative_to(Path(folder, name))]

    try:
        link.symlink_to(target, target_is_directory=target.is_dir())
    except OSError:
        if target.is_dir():
            shutil.copytree(target, link, ignore=ancestors_of_link)
        elif target.exists():
            shutil.copy2(target, link)


def cache_folder(setting: str | None, purpose: str) -> Path:
    """The cache folder for `purpose`. What it holds is slow to rebuild but safe to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache")
    return (Path(setting) if setting else home / "pytest-nnperf") / purpose


def relative_to(path: str | os.PathLike[str], start: str | os.PathLike[str]) -> str:
    """`path` relative to `start`, with forward slashes. It stays absolute if it is on another Windows drive."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return Path(path).as_posix()
