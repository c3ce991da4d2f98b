"""Progress of a slow measurement, on a terminal."""

from __future__ import annotations

import time
from collections.abc import Callable

Progress = Callable[[str], None]
_FIRST_AFTER_S, _EVERY_S = 1.0, 0.25
_SAVE_CURSOR, _ERASE_TO_END, _RESTORE_CURSOR = "\x1b7", "\x1b[K", "\x1b8"


def quiet(message: str) -> None:
    """Shows no progress."""


class ProgressLine:
    """Shows progress after the line's existing text, and restores the cursor. It stays silent for the first second."""

    def __init__(self, write: Callable[[str], object] | None) -> None:
        self._write, self._started = write, time.monotonic()
        self._due, self._shown = self._started + _FIRST_AFTER_S, False

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if self._write and now >= self._due:
            self._write(
                f"{_SAVE_CURSOR} nnperf: {message} ({now - self._started:.0f} s){_ERASE_TO_END}{_RESTORE_CURSOR}"
            )
            self._due, self._shown = now + _EVERY_S, True

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._write and self._shown:
            self._write(_ERASE_TO_END)
