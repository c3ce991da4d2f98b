"""Taking turns on an accelerator."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def accelerator_lock(index: int) -> Iterator[None]:
    """Keeps other processes on this host, such as xdist workers, from timing on the same accelerator.

    It is keyed by index alone: cuda:0 and tensorrt:0 are one GPU.
    """
    import filelock

    with filelock.FileLock(Path(tempfile.gettempdir()) / f"nnperf-accelerator-{index}.lock", mode=0o666):
        yield
