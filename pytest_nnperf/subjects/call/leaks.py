"""Finding memory that every call keeps, and the line that allocates it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import math
import mmap
import operator
import sys
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ...core import clocks
from ...core.metrics import METRICS
from ..base import Leak
from .line_timer import Line, LineChooser
from .recording import Recording

_FLAT_BYTES = METRICS["leak_bytes"].floor / 2
"""Memory has stopped growing once it rises by less than this for each call."""
_FIRST_CALLS, _FIRST_WINDOW_S, _MIN_CALLS = 40, 0.05, 2
_MAX_CALLS, _MAX_GROWTH_BYTES = 50_000, 1 << 30
_SMALL_OBJECT_BYTES = 48
"""The typical size of an object in Python's own allocator, which tells only their number."""
_NOTABLE_PAGES_BYTES = 4 << 20
"""Resident memory covers allocators that bypass malloc. It moves in steps, so a smaller rise confirms no leak."""
_NOTABLE_GARBAGE_BYTES = 1 << 20
_TRACED_FRAMES = 40
_IS_LINUX = sys.platform == "linux"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h"))


@cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    """Only glibc 2.33 and later have it."""
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if _IS_LINUX else None
    if function:
        function.restype = _Mallinfo
    return function


def _heap_bytes() -> int:
    info = (_mallinfo() or _Mallinfo)()
    return int(info.in_use + info.mapped) + _SMALL_OBJECT_BYTES * sys.getallocatedblocks()


def _private_bytes() -> int:
    if _IS_LINUX:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * mmap.PAGESIZE
    import psutil

    memory = psutil.Process().memory_info()
    return int(getattr(memory, "private", memory.rss))  # Only Windows has the first.


class _Held(NamedTuple):
    heap: int
    private: int
    device: int

    @classmethod
    def now(cls, device_bytes: Callable[[], int]) -> _Held:
        private = _private_bytes()  # Its first call may import, which adds to the heap.
        return cls(_heap_bytes(), private, device_bytes())


class Growth:
    """How much memory the process has added since this was made."""

    def __init__(self, device_bytes: Callable[[], int]) -> None:
        self._held = partial(_Held.now, device_bytes)
        self._first = self._held()

    def is_steady(self, calls: int) -> bool:
        return all(now - first < _FLAT_BYTES * calls for now, first in zip(self._held(), self._first, strict=True))

    def is_garbage(self) -> bool:
        """Whether enough of it is garbage to add to the peak. Only a notable growth is worth a full collection."""
        if (before := _heap_bytes()) - self._first.heap <= _NOTABLE_GARBAGE_BYTES:
            return False
        gc.collect()
        return before - _heap_bytes() > _NOTABLE_GARBAGE_BYTES


class _Window(NamedTuple):
    calls: int
    rise: _Held

    def leak(self, *, with_pages: bool = True) -> Leak:
        host = max(self.rise.heap, self.rise.private if with_pages else 0, 0)
        return Leak(max(host, self.rise.device) // self.calls, self.calls, self.rise.device > host)


def _run(call: Callable[[], object], steps: int, fewest: int, wanted: int = 0) -> int:
    """Makes `fewest` calls, or up to `wanted` quick ones, as a multiple of `steps`. Returns their number.

    It goes by the fastest call, so that a busy machine makes as many calls as a quiet one.
    """
    calls, fastest_s = 0, math.inf
    while calls % steps or calls < fewest or (calls < wanted and (calls + 1) * fastest_s < _FIRST_WINDOW_S):
        began = clocks.wall_s()
        call()
        calls, fastest_s = calls + 1, min(fastest_s, clocks.wall_s() - began)
    return calls


@contextlib.contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """A full collection takes a quarter of a second beside torch. Nothing may be timed meanwhile."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():  # Unfreezing would undo the program's own freeze.
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def measure(call: Callable[[], object], device_bytes: Callable[[], int], steps: int, limit_s: float) -> Leak:
    """Calls in windows that double in length, until one adds nothing. A cache that has filled by then is no leak.

    A window is a multiple of `steps` calls. With a `limit_s` of 0 this is a first look, of two windows at most, which
    reports any rise.
    """
    with contextlib.nullcontext() if limit_s else _collecting_only_new_objects():
        return _in_windows(call, device_bytes, steps, limit_s)


def _in_windows(call: Callable[[], object], device_bytes: Callable[[], int], steps: int, limit_s: float) -> Leak:
    def held() -> _Held:
        gc.collect()
        return _Held.now(device_bytes)

    started, calls, windows = clocks.wall_s(), _run(call, steps, _MIN_CALLS), list[_Window]()
    first = before = held()
    while True:
        began = clocks.wall_s()
        count = _run(call, steps, 2 * windows[-1].calls if windows else _MIN_CALLS, _FIRST_CALLS)
        ended, now, calls = clocks.wall_s(), held(), calls + count
        windows.append(last := _Window(count, _Held(*map(operator.sub, now, before))))
        is_out_of_time = ended - started + 2 * (ended - began) > limit_s and len(windows) > 1
        is_too_large = max(map(operator.sub, now, first)) > _MAX_GROWTH_BYTES / 2
        if last.leak().bytes_per_call < _FLAT_BYTES or is_out_of_time or is_too_large or calls > _MAX_CALLS / 2:
            with_pages = not limit_s or last.rise.private > _NOTABLE_PAGES_BYTES
            return min(window.leak(with_pages=with_pages) for window in windows[-2:])._replace(calls=calls)
        before = now


def _by_tracemalloc(call: Callable[[], object], chooser: LineChooser) -> Counter[Line]:
    """Python's objects and numpy's arrays."""
    if tracemalloc.is_tracing():
        return Counter()
    tracemalloc.start(_TRACED_FRAMES)
    try:
        snapshots = []
        for _ in range(2):  # What the first replaces was allocated before tracing began.
            call()
            gc.collect()
            snapshots.append(tracemalloc.take_snapshot())
    finally:
        tracemalloc.stop()
    kept = Counter[Line]()
    for change in snapshots[1].compare_to(snapshots[0], "traceback"):
        frames = itertools.takewhile(lambda frame: frame.filename != __file__, reversed(change.traceback))
        if line := chooser.choose(Line(frame.filename, frame.lineno) for frame in frames):
            kept[line] += change.size_diff
    return kept


def _by_ops(recording: Recording, chooser: LineChooser) -> Counter[Line]:
    """The tensors that a call has made, and that are still alive."""
    kept = Counter[Line]()
    for buffer in recording.buffers:
        if buffer.died is None and (line := chooser.choose(recording.events[buffer.born].site.lines())):
            kept[Line(line.file, line.number)] += buffer.bytes
    return kept


def _by_tracing_lines(call: Callable[[], object], chooser: LineChooser) -> Counter[Line]:
    """Native memory: how much each line of the project adds to the process, whether or not another frees it later."""
    added, earlier = Counter[Line](), sys.gettrace()
    line, before = None, 0

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal line, before
        if chooser.rank(frame.f_code.co_filename) < 2:
            return None
        now = _heap_bytes()
        if line:
            added[line] += now - before
        current = frame.f_back if event == "return" else frame
        line, before = current and Line(current.f_code.co_filename, current.f_lineno), now
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return Counter({line: size for line, size in added.items() if chooser.rank(line.file)})


def allocating_line(leak: Leak, call: Callable[[], object], record: Callable[[], Recording], root: Path) -> str:
    """The line that allocates the most of what is kept, with its text. Empty if none is found."""
    chooser, wanted = LineChooser(), leak.bytes_per_call
    kept = _by_tracemalloc(call, chooser) + _by_ops(record(), chooser)
    if sum(kept.values()) > wanted / 2:
        blamed = max(kept, key=kept.__getitem__)
    elif near := {line: size for line, size in _by_tracing_lines(call, chooser).items() if size > wanted / 4}:
        blamed = min(near, key=lambda line: abs(near[line] - wanted))
    else:
        return ""
    frame = blamed.frame(root)
    return f"{frame.file}:{frame.line}: {frame.text}"
