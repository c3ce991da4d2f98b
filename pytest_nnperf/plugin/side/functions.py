"""Noting which of the project's functions a test runs, on any thread, with Python's own profiler."""

from __future__ import annotations

import contextlib
import cProfile
import sys
import threading
from typing import Any

from ...subjects.call.sources import Owner, owner_of


class RunFunctions:
    def __init__(self) -> None:
        self._profiles: list[cProfile.Profile] = []

    def _start_here(self, *event: Any) -> None:
        with contextlib.suppress(ValueError):  # Another profiler is in use.
            (profile := cProfile.Profile(subcalls=False, builtins=False)).enable()
            self._profiles.append(profile)

    def start(self) -> None:
        self._start_here()
        if sys.version_info < (3, 12):  # From then on, one profiler sees every thread.
            threading.setprofile(self._start_here)

    def stop(self) -> set[tuple[str, int]]:
        """The file and the first line of each function that has run since the start."""
        threading.setprofile(None)
        profiles, self._profiles = self._profiles, []
        for profile in profiles:
            profile.disable()
        codes: list[Any] = [each.code for profile in profiles for each in profile.getstats()]
        places = {(code.co_filename, code.co_firstlineno) for code in codes if not isinstance(code, str)}
        return {place for place in places if owner_of(place[0]) is Owner.PROJECT}
