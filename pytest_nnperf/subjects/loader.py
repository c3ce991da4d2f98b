"""What loading any kind of subject needs."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..core.settings import Settings
from .base import Case, Side, Subject
from .runners import StartWorker


class Loader(contextlib.ExitStack):
    """The settings that subjects are loaded with. Closing it closes the subjects that it has counted."""

    def __init__(self, settings: Settings, root: Path, start_worker: StartWorker) -> None:
        super().__init__()
        self.settings, self.root, self.start_worker = settings, root, start_worker

    def counted(self, subject: Subject, case: Case) -> Side:
        self.callback(subject.close)
        return Side(subject, case, subject.count(case, self.start_worker))
