"""File helpers, chiefly atomic writes: a killed process or a full disk never leaves a partial file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from .errors import NnperfError

CACHES = frozenset(
    ("__pycache__", ".git", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".tox", ".nox", ".DS_Store", ".benchmarks",
     ".hypothesis", ".coverage")
)  # fmt: skip
ABSENT = "absent"
LFS_POINTER_START = b"version https://git-lfs"
_CACHE_MARK = ".nnperf-cache"
_CHUNK_BYTES, _SLOW_TO_DIGEST_BYTES = 1 << 20, 16 << 20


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
    import platformdirs

    return Path(os.path.abspath(setting or platformdirs.user_cache_dir("pytest-nnperf", appauthor=False)), purpose)


def relative_to(path: str | os.PathLike[str], start: str | os.PathLike[str]) -> str:
    """`path` relative to `start`, with forward slashes. It stays absolute if it is on another Windows drive."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return Path(path).as_posix()


@contextlib.contextmanager
def building(folder: Path, cache: Path) -> Iterator[Path | None]:
    """Gives an empty folder to fill, which then becomes `folder`, or None if that exists. Other processes wait.

    git is told to ignore `cache`, which may lie in the project. Raises OSError.
    """
    if folder.is_dir():
        yield None
        return
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    (cache / ".gitignore").write_text("*\n")
    (cache / _CACHE_MARK).touch()
    with FileLock(f"{folder}.lock"):
        if folder.is_dir():
            yield None
            return
        partial = Path(f"{folder}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def is_environment(folder: Path) -> bool:
    """Whether a folder holds installed packages, or is one of our caches."""
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta", _CACHE_MARK))


def walk(top: Path) -> set[str]:
    """The files under a folder, without caches and environments."""
    files = set()
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if name not in CACHES and not is_environment(Path(folder, name))]
        files |= {Path(folder, name).relative_to(top).as_posix() for name in names}
    return files


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.lru_cache(1024)
def slow_digest(text: str, salt: str) -> str:
    """A digest of what may be a short secret. It misses one change in a million.

    Testing one guess costs a run of scrypt with 16 MiB, and 20 bits cannot single out a longer secret.
    """
    content, prefix = (os.fsencode(each) for each in (text, f"pytest-nnperf {salt}"))
    return hashlib.scrypt(content, salt=prefix, n=1 << 14, r=8, p=1).hex()[:5]


def last_change_ns(status: os.stat_result) -> int:
    """The latest moment, by `clocks.epoch_ns`, at which a file may have been made or written.

    On Windows, st_ctime is the creation time, and file times come from a clock that ticks every 15.6 ms.
    """
    return max(status.st_ctime_ns, status.st_mtime_ns) + 16_000_000 if sys.platform == "win32" else status.st_ctime_ns


def digest(path: Path) -> str:
    """A short digest of a file, or ABSENT. That of a large file is cached, by its size and its times."""
    try:
        if not path.is_file():
            return ABSENT
        # On Windows, st_ctime is the creation time, so a rewrite that keeps st_mtime would go unseen.
        if (status := path.stat()).st_size < _SLOW_TO_DIGEST_BYTES or sys.platform == "win32":
            return _digest_of_content(path)
        state = os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        cached = cache_folder(None, "digests") / short_digest(repr(state).encode())
        with contextlib.suppress(OSError):
            return cached.read_text()
        result = _digest_of_content(path)
    except OSError:
        return ABSENT
    with contextlib.suppress(NnperfError):
        write_atomically(cached, result.encode())
    return result


def _digest_of_content(path: Path) -> str:
    """Line ends are left out of a text, since a checkout may convert them."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        is_text = b"\0" not in file.peek()
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk.replace(b"\r", b"") if is_text else chunk)
    return hasher.hexdigest()[:16]


@contextlib.contextmanager
def standard_error_to(path: str | Path) -> Iterator[None]:
    """Redirects the process's standard error, which native libraries write to as well."""
    before = os.dup(2)
    try:
        with open(path, "wb") as file:
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)
