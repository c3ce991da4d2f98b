"""Loading and counting a subject. It is separate from the rest of the gate, which a worker need not import."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..core.scratch import explaining_a_full_disk
from ..core.settings import Settings
from ..measure.worker import start_worker
from ..subjects.base import SubjectGroup
from ..subjects.given import SubjectArguments
from ..subjects.loader import Loader
from ..subjects.loading import load


@contextlib.contextmanager
def open_group(given: SubjectArguments, settings: Settings, root: Path) -> Iterator[SubjectGroup]:
    with explaining_a_full_disk(), Loader(settings, root, start_worker) as loader:
        yield load(given, loader)
