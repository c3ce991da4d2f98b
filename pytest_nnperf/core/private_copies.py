"""Folders of links to the user's files. A link becomes a real folder or a copy just before it is written to."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path


def link_folder(source: Path, place: Path) -> None:
    """Makes `place` a folder with a link to each entry of `source`, unless it exists."""
    with contextlib.suppress(OSError):
        place.mkdir(parents=True)
        for name in os.listdir(source):
            (place / name).symlink_to(source / name)


def make_private(path: str, scratch: str, *, keeps_content: bool = True) -> None:
    """Replaces each link on the way to `path`, which lies under `scratch`, if it leads out of `scratch`."""
    place = Path(scratch)
    for name in Path(path).relative_to(scratch).parts:
        place /= name
        if place.is_symlink() and not (source := place.resolve()).is_relative_to(scratch):
            if source.is_dir():
                place.unlink()
                link_folder(source, place)
            elif source.is_file() or not source.exists():  # A device, such as /dev/null, stays as it is.
                place.unlink()
                if source.exists():
                    shutil.copy2(source, place) if keeps_content else place.touch()
