"""Progress of a slow measurement, on a terminal or in a log."""

from __future__ import annotations

import time
from collections.abc import Callable

Progress = Callable[[str], None]
_FIRST_AFTER_S, _EVERY_S = 1.0, 0.25
_IN_A_LOG_EVERY_S = 30.0
_SAVE_CURSOR, _ERASE_TO_END, _RESTORE_CURSOR = "\x1b7", "\x1b[K", "\x1b8"


def quiet(message: str) -> None:
    """Shows no progress."""


class ProgressLine:
    """Shows progress after the line's existing text, and restores the cursor. It stays silent for the first second.

    A log gets a line of its own every 30 seconds instead.
    """

    def __init__(self, write: Callable[[str], object] | None, *, is_log: bool = False) -> None:
        self._write, self._is_log, self._started = write, is_log, time.monotonic()
        self._due, self._shown = self._started + (_IN_A_LOG_EVERY_S if is_log else _FIRST_AFTER_S), False

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if not self._write or now < self._due:
            return
        line = f"nnperf: {message} ({now - self._started:.0f} s)"
        self._write(f"\n{line}" if self._is_log else f"{_SAVE_CURSOR} {line}{_ERASE_TO_END}{_RESTORE_CURSOR}")
        self._due, self._shown = now + (_IN_A_LOG_EVERY_S if self._is_log else _EVERY_S), True

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._write and self._shown:
            self._write("\n" if self._is_log else _ERASE_TO_END)
