"""Giving a scratch copy the files that git does not hold, so that nothing done to them there changes the originals."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ...core.files import CACHES, is_environment, link_or_copy
from . import landlock

_MAX_COPIED_BYTES, _MAX_COPIED_FILES = 256 << 20, 5000
"""Where writes can be forbidden, the smallest files are copied up to these limits, and the rest are linked."""
_MAX_ENTRIES = 50_000
"""Beyond so many files and folders, a whole folder becomes one link."""
_FREE_SPACE_SHARE = 0.5
"""Where writes cannot be forbidden, nothing is linked, and copies may take this share of the free space."""


class Mirror:
    """Folders are made anew, so that removing or replacing a file in one harms nothing."""

    def __init__(self, working: Path, own: Path) -> None:
        """`working` is the top of the user's tree, and `own` that of the scratch copy."""
        self._working, self._own = working, own
        self._can_link = landlock.is_available()
        self.read_only = {working} if self._can_link else set()
        """What a process that runs in the copy must be kept from writing to: the user's tree, and what it links to."""
        self.left_out: list[Path] = []
        """The places of what could be neither linked nor copied."""

    def protect(self, path: Path) -> None:
        """Adds a file or a folder to `read_only`. A device, such as /dev/null, stays writable."""
        real = Path(os.path.realpath(path))
        if self._can_link and self.read_only.isdisjoint((real, *real.parents)) and _holds_data(real):
            self.read_only.add(real)

    def guard_link(self, place: Path) -> None:
        """If a file of the copy is a link that leaves it, what it leads to is protected, or else copied."""
        if place.is_symlink() and not (real := Path(os.path.realpath(place))).is_relative_to(self._own):
            if self._can_link:
                self.protect(real)
            elif _holds_data(real):
                place.unlink()
                self.add({place: real})

    def add(self, sources: Mapping[Path, Path]) -> None:
        """Puts each source, which is a file or a folder, in the place that is its key."""
        files = sorted(self._make_folders(sources), key=lambda each: each[0])
        spare_bytes = _MAX_COPIED_BYTES if self._can_link else _FREE_SPACE_SHARE * shutil.disk_usage(self._own).free
        for number, (size, source, place) in enumerate(files):
            spare_bytes -= size
            if spare_bytes < 0 or (self._can_link and number >= _MAX_COPIED_FILES):
                self._link(place, source)
            elif os.access(source, os.R_OK):
                shutil.copy2(source, place)

    def _make_folders(self, sources: Mapping[Path, Path]) -> list[tuple[int, Path, Path]]:
        """Returns the size, the source and the place of each file. The shallowest folders are made first."""
        pending = deque((source, place, place) for place, source in sources.items())
        files, spare_entries, entered = [], _MAX_ENTRIES, dict[Path, Path]()
        while pending:
            source, place, asked = pending.popleft()
            real = Path(os.path.realpath(source))
            place.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() or place == asked:
                self.protect(real)
            if source.is_symlink() and real.is_relative_to(self._working):
                link_or_copy(place, self._own / real.relative_to(self._working))
            elif real in entered:  # Links may lead in a circle.
                link_or_copy(place, entered[real])
            elif real.is_char_device():
                link_or_copy(place, real)
            elif os.path.isfile(real):
                files.append((real.stat().st_size, real, place))
            elif os.path.isdir(real) and os.access(real, os.R_OK | os.X_OK):
                names = [name for name in os.listdir(real) if name not in CACHES]
                if is_environment(real):
                    self._link(place, real, is_needed=False)
                elif len(names) > spare_entries or self._own.is_relative_to(real):
                    self._link(place, real)
                else:
                    place.mkdir(exist_ok=True)
                    entered[real], spare_entries = place, spare_entries - len(names)
                    pending += ((real / name, place / name, asked) for name in names)
        return files

    def _link(self, place: Path, target: Path, *, is_needed: bool = True) -> None:
        if self._can_link:
            place.symlink_to(target)
        elif is_needed:
            self.left_out.append(place)


def _holds_data(path: Path) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)
