"""Giving a scratch copy the files that git does not hold, so that nothing done to them there changes the originals."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ...core.files import CACHES, is_environment, link_or_copy
from . import landlock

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
        self.left_out: list[Path] = []
        """The places of what could be neither linked nor copied."""

    def guard_link(self, place: Path) -> None:
        """Where writes cannot be forbidden, a link that leads out of the copy is replaced by what it leads to."""
        real = Path(os.path.realpath(place)) if not self._can_link and place.is_symlink() else self._own
        if not real.is_relative_to(self._own) and (os.path.isfile(real) or os.path.isdir(real)):
            place.unlink()
            self.add({place: real})

    def add(self, sources: Mapping[Path, Path]) -> None:
        """Puts each source, which is a file or a folder, in the place that is its key."""
        spare_bytes = 0 if self._can_link else _FREE_SPACE_SHARE * shutil.disk_usage(self._own).free
        for size, source, place in sorted(self._make_folders(sources)):
            spare_bytes -= size
            if self._can_link or spare_bytes < 0:
                self._link(place, source)
            elif os.access(source, os.R_OK):
                shutil.copy2(source, place)

    def _make_folders(self, sources: Mapping[Path, Path]) -> list[tuple[int, Path, Path]]:
        """Returns the size, the source and the place of each file. The shallowest folders are made first."""
        pending = deque((source, place) for place, source in sources.items())
        files, spare_entries, entered = [], _MAX_ENTRIES, dict[Path, Path]()
        while pending:
            source, place = pending.popleft()
            real = Path(os.path.realpath(source))
            place.parent.mkdir(parents=True, exist_ok=True)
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
                    pending += ((real / name, place / name) for name in names)
        return files

    def _link(self, place: Path, target: Path, *, is_needed: bool = True) -> None:
        if self._can_link:
            place.symlink_to(target)
        elif is_needed:
            self.left_out.append(place)
