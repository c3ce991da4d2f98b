"""Loading and counting a subject. It is apart from the rest of the gate, which a worker need not import."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..core.settings import Settings
from ..measure.worker import start_worker
from ..subjects import loading
from ..subjects.base import Side
from ..subjects.loading import Given


@contextlib.contextmanager
def open_side(given: Given, settings: Settings, root: Path) -> Iterator[Side]:
    subject, case = loading.load(given, settings, root)
    with contextlib.closing(subject):
        yield Side(subject, case, subject.count(case, start_worker))
