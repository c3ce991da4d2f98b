"""Writing files so that a kill or a full disk never leaves half of one."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

from .errors import NnperfError


def write_atomically(path: Path, content: bytes) -> None:
    # The name repeats, so that the next write clears away what a kill left.
    partial = path.parent / f".nnperf-{zlib.crc32(os.fsencode(path.name)):08x}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise NnperfError(
            f"Could not write {path}: {error.strerror or error}. Any earlier file there is unchanged. "
            "Free some space or fix the path and its permissions, then run again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def cache_folder(setting: str | None, purpose: str) -> Path:
    """Where to keep what is slow to make and safe to lose."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache")
    return (Path(setting) if setting else home / "pytest-nnperf") / purpose
