"""Which of the files that git ignores can be a test's data."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...core.files import CACHES, is_environment
from .git import Repository

_OF_ONE_MACHINE = re.compile(r"\.py[co]$|\.(egg|dist)-info(/|$)|(^|/)(_version\.py|\.env(\.[^/]*)?|\.coverage\..*)$")
"""Files that differ between any two clones, and hold no model. A `.env` also holds secrets."""
_MAX_WATCHED_FOLDERS = 2000


def is_data(top: Path, path: str) -> bool:
    """Whether an ignored path may hold something that a test's speed depends on."""
    inside = PurePosixPath(path)
    if _OF_ONE_MACHINE.search(path) or not CACHES.isdisjoint(inside.parts):
        return False
    return not any(is_environment(top / folder) for folder in (inside, *list(inside.parents)[:-1]))


def folders(repository: Repository) -> Iterator[Path]:
    """The folders that hold ignored data, the shallowest first. Beyond the limit, only Python's reads are seen."""
    top = repository.top
    pending = [top / path for path in repository.ignored() if is_data(top, path)]
    yield from {each.parent for each in pending}
    pending = list(filter(os.path.isdir, pending))
    for number, folder in enumerate(pending):
        if number == _MAX_WATCHED_FOLDERS:
            return
        yield folder
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            inner = (Path(each.path) for each in entries if each.is_dir() and each.name not in CACHES)
            pending += (each for each in inner if len(pending) < _MAX_WATCHED_FOLDERS and not is_environment(each))
