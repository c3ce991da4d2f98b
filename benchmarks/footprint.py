"""The peak memory and temporary files of a command and of every process that it starts. Sampled from Linux's /proc."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

INTERVAL_S = 0.005


class Footprint(NamedTuple):
    pss_bytes: int  # A page that several processes share counts once.
    rss_bytes: int  # It counts once for each of them.
    temporary_bytes: int


def measure(command, folder, environment):
    """Runs the command with a TMPDIR of its own. Returns its exit status, and the peak of each figure."""
    peak = Footprint(0, 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        private = os.path.realpath(scratch)
        environment = environment | {"TMPDIR": private}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
            family = {process.pid}
            while process.poll() is None:
                family = _with_children(family)
                sample = Footprint(*_memory(family), _temporary_bytes(private, family))
                peak = Footprint(*map(max, peak, sample))
                time.sleep(INTERVAL_S)
    return process.returncode, peak


def _with_children(known):
    """The known processes that still live, and their descendants."""
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # Here and below: a process or a file may go at any moment.
            _state, parent, *_ = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
            parents[int(pid)] = int(parent)
    family = known & parents.keys()
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def _memory(pids):
    totals = {"Pss:": 0, "Rss:": 0}
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                name, kibibytes, *_ = line.split()
                if name in totals:
                    totals[name] += int(kibibytes) * 1024
    return totals["Pss:"], totals["Rss:"]


def _temporary_bytes(folder, pids):
    """The files under the folder, with those that are open but have no name: deleted, or made in memory."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor).startswith((folder + "/", "/memfd:")):
                        paths.append(descriptor)
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            # A link to a file elsewhere is no copy of it.
            status = path.lstat() if path.is_relative_to(folder) else path.stat()
            sizes[status.st_dev, status.st_ino] = min(status.st_blocks * 512, status.st_size)  # Some are reserved.
    return sum(sizes.values())
