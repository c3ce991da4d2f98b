"""Settings that were written where they are not read."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .files import relative_to
from .settings import settings_file

_FILES = ("pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg")
_SECTION = re.compile(r"^[ \t]*(\[(?:[\w.:\"-]*[.:_-])?\"?n+[-_]?perf\"?)(?:\.[^]\n]*)?\]", re.M | re.I)


def _up_to_the_repository(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def unread_settings(root: Path, test_folders: Iterable[Path] = ()) -> Iterator[str]:
    """A warning for each section of ours, around the rootdir or the tests, that has no effect."""
    read = settings_file(root)
    folders = dict.fromkeys(folder for start in (root, *test_folders) for folder in _up_to_the_repository(start))
    for path in itertools.starmap(Path, itertools.product(folders, _FILES)):
        with contextlib.suppress(OSError):
            text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
            for section in dict.fromkeys(f"{start}]" for start in _SECTION.findall(text)):
                if (path, section.replace('"', "")) != (read, "[tool.nnperf]"):
                    home = relative_to(read, root) if read else "a pyproject.toml in the rootdir"
                    yield f"{section} in {relative_to(path, root)} is not read. Settings go in [tool.nnperf] of {home}."
