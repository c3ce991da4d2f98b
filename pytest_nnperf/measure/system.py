"""Memory and scheduler statistics from Linux. On other systems each function returns None, 0 or False."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from pathlib import Path

from ..core import cgroups

WATCHDOG = "nnperf-watchdog"
"""The name of the process that ends a worker when its owner has gone."""
_RESERVE_SHARE, _MAX_RESERVE_BYTES = 0.05, 512 << 20
"""How much memory a worker must leave for the rest of the machine."""
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""The limit file, the usage file and the `memory.stat` entry for reclaimable memory, in cgroup v2 and v1."""


def _table(path: Path) -> dict[str, int]:
    """The numbers in lines such as "VmRSS: 12 kB", with sizes in bytes."""
    rows = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) * (1024 if row[-1] == "kB" else 1) for row in rows if row[1:] and row[1].isdecimal()}


def resident_bytes(pid: int, *, peak: bool = False) -> int | None:
    with contextlib.suppress(OSError):
        return _table(Path(f"/proc/{pid}/status")).get("VmHWM" if peak else "VmRSS")
    return None


def memory_status() -> dict[str, int]:
    with contextlib.suppress(OSError):
        return _table(Path("/proc/self/status"))
    return {}


def reset_peak() -> bool:
    """Lowers this process's VmHWM to its resident memory. Returns whether the system allows that."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return True
    return False


def mapped_files() -> dict[str, int]:
    """How many bytes of each file this process has mapped."""
    sizes = Counter[str]()
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in (line for line in lines if "/" in line):
            start, end = (int(address, 16) for address in line.partition(" ")[0].split("-"))
            sizes[line[line.index("/") :].rstrip("\n")] += end - start
    return sizes


def open_files() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def threads(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def children(pid: int) -> list[int]:
    found: list[int] = []
    for thread in threads(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
            found += map(int, file.read().split())
    return found


def descendants(pid: int) -> list[int]:
    """The processes that a worker's subject has started."""
    family = [pid]
    for member in family:
        for child in children(member):
            with contextlib.suppress(OSError):
                family += [child] if Path(f"/proc/{child}/comm").read_text().strip() != WATCHDOG else []
    return family[1:]


def descendants_bytes(pid: int) -> int:
    """The memory that they hold, apart from what they share with the worker or with other programs."""
    total = 0
    for child in descendants(pid):
        with contextlib.suppress(OSError, KeyError):
            # Between vfork and exec, a child has its parent's memory.
            if Path(f"/proc/{child}/statm").read_text() != Path(f"/proc/{pid}/statm").read_text():
                total += _table(Path(f"/proc/{child}/smaps_rollup"))["Private_Dirty"]
    return total


def _limits() -> list[tuple[int, int]]:
    """The total and the available memory, for the machine and for each cgroup that this process is in."""
    found = []
    with contextlib.suppress(OSError, KeyError):
        machine = _table(Path("/proc/meminfo"))
        found.append((machine["MemTotal"], machine["MemAvailable"]))
    for folder, (limit_file, used_file, reclaimable) in itertools.product(cgroups.folders("memory"), _CGROUP_FILES):
        with contextlib.suppress(OSError, KeyError, ValueError):  # With no limit, it reads "max".
            limit, used = (int(Path(folder, name).read_text()) for name in (limit_file, used_file))
            found.append((limit, limit - used + _table(Path(folder, "memory.stat"))[reclaimable]))
    return found


def total_bytes() -> int:
    """The most memory that this process may use, or 0 if the system does not report it."""
    return min((total for total, _ in _limits()), default=0)


def is_exhausting_memory(pid: int) -> bool:
    """Whether memory is about to run out, and this process holds enough of it to be the cause."""
    for total, left in _limits():
        reserve = min(_RESERVE_SHARE * total, _MAX_RESERVE_BYTES)
        if left < reserve < (resident_bytes(pid) or 0):
            return True
    return False


def waited_s(pid: int) -> float | None:
    """How long the process's threads have been ready to run with no core free for them."""
    with contextlib.suppress(OSError):
        files = list(Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(file.read_text().split()[1]) for file in files) / 1e9 if files else None
    return None
