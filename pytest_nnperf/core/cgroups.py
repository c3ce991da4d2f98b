"""The control groups whose limits bind this process: a container's, a Slurm job's or a systemd unit's."""

from __future__ import annotations

import contextlib
from functools import cache
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


@cache
def folders(controller: str) -> tuple[Path, ...]:
    """Those of this process's group and of each above it, in version 1 and version 2. Empty outside Linux."""
    mounted: list[Path] = []
    with contextlib.suppress(OSError, ValueError):
        groups = [line.split(":", 2) for line in (_PROC / "cgroup").read_text().splitlines()]
        paths = {name: PurePosixPath(path) for _, names, path in groups for name in names.split(",")}
        for line in (_PROC / "mountinfo").read_text().splitlines():
            mount, _, source = line.partition(" - ")
            (_, _, _, root, point, *_), (kind, *_, options) = mount.split(), source.split()
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                path = paths.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
                inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                mounted += (Path(point, each) for each in (inside, *inside.parents))
    return tuple(mounted)
