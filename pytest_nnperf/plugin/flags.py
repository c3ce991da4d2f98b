"""Command-line flags, and the settings that hold for the whole run."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..core.errors import NnperfError
from ..core.settings import HELP, Settings, project_settings
from ..references.baseline import naming

if TYPE_CHECKING:
    from ..references.cache import ReferenceCache

REPORT_FORMATS = {".json": "json", ".md": "markdown", ".html": "html"}


def _flag(name: str) -> str:
    return "--nnperf-" + name.replace("_", "-")


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("nnperf", "neural network performance (each setting can also go under [tool.nnperf])")
    group.addoption(
        "--nnperf",
        action="store_true",
        help="time the models that tests pass to the nnperf fixture, and fail those that are worse than their "
        "baselines. Example: pytest --nnperf --nnperf-against=origin/main --nnperf-fail-on=unmeasured",
    )
    group.addoption(
        "--nnperf-update",
        action="store_true",
        help="record baselines, and so accept the current state. Commit the files that it writes. It implies --nnperf",
    )
    group.addoption("--nnperf-prune", action="store_true", help="remove the baselines that no test uses")
    group.addoption(
        "--nnperf-report",
        action="append",
        default=[],
        metavar="PATH",
        help="write a report to a .json, .md or .html file. It can be given several times",
    )
    for name, summary in HELP.items():
        group.addoption(_flag(name), action="append", metavar="VALUE", help=summary)


class Mode:
    """What this run was asked to do. Raises NnperfError for a wrong flag."""

    def __init__(self, config: pytest.Config) -> None:
        self._root, self._add_cleanup = config.rootpath, config.add_cleanup
        self._flags: dict[str, list[str]] = {name: texts for name in HELP if (texts := config.getoption(_flag(name)))}
        self.update: bool = config.getoption("--nnperf-update")
        self.prune: bool = config.getoption("--nnperf-prune")
        self.timed = bool(
            config.getoption("--nnperf") or self.update or {"baseline_python", "against"} & set(self._flags)
        )
        self.reports: list[Path] = [config.invocation_params.dir / path for path in config.getoption("--nnperf-report")]
        for path in self.reports:
            if path.suffix.lower() not in REPORT_FORMATS:
                raise NnperfError(f"--nnperf-report={path.name}: the name must end in {', '.join(REPORT_FORMATS)}.")
        if self.asked:
            _ = self.settings  # Refuse a wrong setting before any test runs.

    @property
    def asked(self) -> bool:
        return bool(self.timed or self.prune or self.reports or self._flags)

    @property
    def asks_to_fail_on_accepted(self) -> bool:
        """Whether a flag asks for that. In pyproject.toml, the setting may be meant for CI alone."""
        return "fail_on" in self._flags and "accepted" in Settings().with_flags(self._flags, _flag).fail_on

    @cached_property
    def settings(self) -> Settings:
        return project_settings(self._root).with_flags(self._flags, _flag)

    @cached_property
    def cache(self) -> ReferenceCache:
        from ..references.cache import ReferenceCache

        cache = ReferenceCache()
        self._add_cleanup(cache.close)
        return cache

    def setting_flags(self) -> list[str]:
        """The flags of this run that say how the new side runs."""
        return [
            f"{_flag(name)}={text}"
            for name, texts in self._flags.items()
            if name not in ("baseline_python", "against")
            for text in texts
        ]

    def update_command(self, target: str) -> str:
        """The command that records a test, with the flags of this run that decide what is recorded, and where."""
        words = ["pytest", "--nnperf-update", *self.setting_flags(), target]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

    def shown(self, path: Path) -> str:
        return naming.shown(path, self._root)


class StartupState:
    """The environment and the import path before any conftest.py changed them. A worker starts from these."""

    def __init__(self) -> None:
        self.environment, self.sys_path = dict(os.environ), list(sys.path)


MODE = pytest.StashKey[Mode]()
START, COLLECTED, HOST = "nnperf-start", "nnperf-collected", "nnperf-host"
"""The names of three plugins: the `StartupState`, the `Collected`, and the one that only a worker has."""
