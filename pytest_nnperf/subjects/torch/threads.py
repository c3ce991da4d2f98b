"""Putting a dispatch mode on every thread. torch keeps its modes per thread, and a server runs its model on its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..call.other_threads import OtherThreads


@dataclass
class WatchedThreads:
    make_mode: Callable[[], Any]
    threads: set[int] = field(default_factory=lambda: {threading.get_ident()})
    """The ids of those that have a mode."""
    is_incomplete: bool = False
    """Whether threads were running that could not be reached."""


class ModesOnThreads:
    """A thread can change only its own modes, and does so when it next wakes. So this must outlive each recording."""

    def __init__(self) -> None:
        self._current: WatchedThreads | None = None
        self._own = threading.local()
        self._others = OtherThreads(self._update_this_thread)

    def _update_this_thread(self) -> bool:
        current, (owner, mode) = self._current, getattr(self._own, "pushed", (None, None))
        if owner is current:
            return True
        if mode is not None:
            if mode not in _get_current_dispatch_mode_stack()[-1:]:  # It is handling an op, or lies under another.
                return False
            torch._C._pop_torch_dispatch_stack(None)
        self._own.pushed = current, current and current.make_mode()
        if current:
            torch._C._push_on_torch_dispatch_stack(self._own.pushed[1])
            current.threads.add(threading.get_ident())
        return True

    @contextlib.contextmanager
    def watching(self, make_mode: Callable[[], Any]) -> Iterator[WatchedThreads]:
        """Inside the block, each thread but this one runs its ops under a mode of its own."""
        self._current = watched = WatchedThreads(make_mode)
        try:
            with self._others.at_start():
                watched.is_incomplete = not self._others.request()
                yield watched
        finally:
            self._current = None
            if len(watched.threads) > 1:
                self._others.request()
