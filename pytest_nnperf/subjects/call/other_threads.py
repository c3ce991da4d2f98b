"""Watching a framework's ops on every thread. torch and JAX keep their hooks per thread, and a server has many.

As when a debugger attaches, a trace function is set on each thread. It is called before that thread's next instruction,
sets or removes the hooks there, and then removes itself.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

_POINTER = ctypes.c_void_p
_TRACE_FUNCTION = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)


Unhook = Callable[[], bool]
"""Removes a hook from the current thread. It returns False if that has to wait."""


@dataclass(eq=False)
class Watch:
    hook: Callable[[], Unhook | None]
    """Sets a framework's hook on the current thread. It returns None if that has to wait."""
    threads: set[int] = field(default_factory=lambda: {threading.get_ident()})
    """The ids of the threads that are watched."""
    is_incomplete: bool = False
    """Whether threads were running that could not be reached."""


class OtherThreads:
    """A thread can change only its own hooks, and does so when it next wakes. So this must outlive each recording."""

    def __init__(self) -> None:
        self._watches: tuple[Watch, ...] = ()
        self._own = threading.local()
        self._native_hook = _TRACE_FUNCTION(self._on_native_event)
        self._usual_trace: Any = None
        """What a thread is traced with otherwise, as by coverage.py."""

    @contextlib.contextmanager
    def watching(self, hook: Callable[[], Unhook | None]) -> Iterator[Watch]:
        """Inside the block, each thread but this one has the hook, also one that starts there."""
        watch, earlier, earlier_trace = Watch(hook), self._watches, threading.gettrace()
        self._watches, self._usual_trace = (*earlier, watch), self._usual_trace if earlier else earlier_trace
        threading.settrace(self._on_event)
        try:
            watch.is_incomplete = not self.request()
            yield watch
        finally:
            threading.settrace(earlier_trace)
            self._watches = earlier
            if len(watch.threads) > 1:
                self.request()

    def _update_this_thread(self) -> bool:
        """Makes its hooks those of the current watches. False if it must be tried again at the thread's next line."""
        watches, hooked = self._watches, vars(self._own).setdefault("hooked", {})
        for watch in [each for each in hooked if each not in watches]:
            if not hooked[watch]():
                return False
            del hooked[watch]
        for watch in watches:
            if watch not in hooked and (unhook := watch.hook()):
                hooked[watch] = unhook
                watch.threads.add(threading.get_ident())
        return len(hooked) == len(watches)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._update_this_thread():
            return self._on_event
        frame.f_trace, frame.f_trace_opcodes = None, False
        sys.settrace(self._usual_trace)
        return None

    def _on_native_event(self, *pointers: object) -> int:
        self._on_event(sys._getframe(1), "", None)
        return 0

    def request(self) -> bool:
        """Asks each other thread to update its hooks as soon as it wakes. False if this Python cannot do that."""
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


watching = OtherThreads().watching
