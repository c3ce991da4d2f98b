"""Having threads that are already running call a function, as a debugger does when it attaches.

A trace function is set on each thread. It is called before that thread's next instruction, and then removes itself.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_POINTER = ctypes.c_void_p
_TRACE_FUNCTION = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)


class OtherThreads:
    """Calls `action` on other threads. While that returns False, it is called again at the thread's next line."""

    def __init__(self, action: Callable[[], bool]) -> None:
        self._action = action
        self._native_hook = _TRACE_FUNCTION(self._on_native_event)
        self._usual_trace: Any = None
        """What a thread is traced with otherwise, as by coverage.py."""

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """Each thread that starts inside the block runs the action first."""
        self._usual_trace = threading.gettrace()
        threading.settrace(self._on_event)
        try:
            yield
        finally:
            threading.settrace(self._usual_trace)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._action():
            return self._on_event
        frame.f_trace, frame.f_trace_opcodes = None, False
        sys.settrace(self._usual_trace)
        return None

    def _on_native_event(self, *pointers: object) -> int:
        self._on_event(sys._getframe(1), "", None)
        return 0

    def request(self) -> bool:
        """Asks each other thread to run the action as soon as it wakes. False if this Python cannot do that."""
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        if not frames:
            return True
        for frame in frames:  # A thread that waits in native code may run an op later in the same line.
            frame.f_trace, frame.f_trace_opcodes = self._on_event, True
        if hasattr(sys, "_settraceallthreads"):  # Python 3.12.
            own = sys.gettrace()
            sys._settraceallthreads(self._on_event)
            sys.settrace(own)
            return True
        return self._request_natively()

    def _request_natively(self) -> bool:
        try:
            current, interpreter, first, following, set_trace = (
                ctypes.PYFUNCTYPE(_POINTER, *arguments)((name, ctypes.pythonapi))
                for name, *arguments in (
                    ("PyThreadState_Get",),
                    ("PyInterpreterState_Get",),
                    ("PyInterpreterState_ThreadHead", _POINTER),
                    ("PyThreadState_Next", _POINTER, _POINTER),
                    ("_PyEval_SetTrace", _POINTER, _TRACE_FUNCTION, _POINTER),
                )
            )
        except AttributeError:
            return False
        # No bytecode runs in this loop, so no thread can end, and free its state, in the middle of it.
        starts = itertools.chain(map(first, [interpreter()]), itertools.repeat(None))
        others = filter(current().__ne__, itertools.takewhile(bool, itertools.accumulate(starts, following)))
        collections.deque(map(set_trace, others, itertools.repeat(self._native_hook), itertools.repeat(None)), 0)
        return True
