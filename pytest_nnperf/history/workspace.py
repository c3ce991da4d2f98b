"""The project that a command is run in, found as pytest would find it, and the tests that it names."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import NnperfError, suggest
from ..core.files import relative_to
from ..core.pytest_config import addopts, find_config_file
from ..core.settings import Settings, project_settings
from ..references.baseline.store import BaselineHeader
from ..references.cache import ReferenceCache
from ..references.code.revisions import Revisions

if TYPE_CHECKING:
    from ..subjects.call.hosted import Origin


@dataclass(frozen=True)
class Workspace:
    root: Path
    config_file: Path | None
    settings: Settings
    flags: Sequence[str]
    """The command's settings, as pytest takes them."""
    test: str | None
    """A node id or the start of one, from the rootdir."""
    cache: ReferenceCache

    @property
    def revisions(self) -> Revisions:
        return self.cache.revisions(self.root)

    @classmethod
    def around(cls, test: str | None, flags: Mapping[str, Sequence[str]]) -> Workspace:
        """The workspace of a test, given as to pytest. `flags` has the uses of each setting's flag."""
        file, separator, rest = (test or ".").partition("::")
        path = Path(os.path.realpath(file))
        config_file = find_config_file(path if path.is_dir() else path.parent)
        root = config_file.parent if config_file else Path(os.path.realpath("."))
        inside = relative_to(path, root)
        settings = project_settings(root).with_flags(flags, lambda name: "--" + name.replace("_", "-"))
        words = [f"--nnperf-{name.replace('_', '-')}={text}" for name, uses in flags.items() for text in uses]
        chosen = None if test is None or inside == "." else inside + separator + rest
        return cls(root, config_file, settings, words, chosen, ReferenceCache())

    @property
    def folder(self) -> str:
        """The baseline folder, from the top of the repository."""
        inside = self.revisions.project.relative(self.root / self.settings.baseline_dir)
        if inside is None:
            raise NnperfError(
                f"The baselines in {self.settings.baseline_dir} are outside the repository, so git has none."
            )
        return inside

    def folder_at(self, commit: str) -> str:
        """The baseline folder in a commit's pyproject.toml. It is today's if a flag gives it, or the file does not."""
        import tomli

        then = partial(self.revisions.path_at, commit)
        as_today = then(self.root / self.settings.baseline_dir) or self.folder
        if any(flag.startswith("--nnperf-baseline-dir=") for flag in self.flags):
            return as_today
        paths = filter(None, (then(each / "pyproject.toml") for each in (self.root, *self.root.parents)))
        contents = self.revisions.repository("A revision").read([f"{commit}:{path}" for path in paths])
        with contextlib.suppress(StopIteration, ValueError, AttributeError, TypeError, RecursionError):
            tools = tomli.loads(next(each for each in contents if each is not None).decode("utf-8-sig")).get("tool", {})
            folder = tools.get("nnperf", {}).get("baseline_dir", Settings().baseline_dir)
            return then(self.root / folder) or as_today
        return as_today

    def selects(self, test: str) -> bool:
        return self.test in (None, test) or test.startswith(tuple(f"{self.test}{mark}" for mark in ("/", "::", "[")))

    def selected(self, baselines: Sequence[BaselineHeader]) -> list[BaselineHeader]:
        if not baselines:
            raise NnperfError(
                f"No baseline is committed in {self.folder}. Record with `pytest --nnperf-update`, and commit."
            )
        if found := [each for each in baselines if self.selects(each.test)]:
            return found
        raise NnperfError(
            f"No baseline is committed for {self.test}. {suggest(self.test, [each.test for each in baselines])}"
        )

    def origin(self, test: str, name: str | None) -> Origin:
        """The working directory is on its path, as it is under `python -m pytest`."""
        from ..subjects.call.hosted import PROGRAM, Origin, TestToRun
        from ..subjects.runners import Program

        given = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
        words = [*addopts(self.config_file), *given]
        kept = [
            word
            for before, word in zip(["", *words], words, strict=False)
            if word.startswith(("--import-mode", "-p")) or before in ("--import-mode", "-p")
        ]
        wanted = TestToRun(
            test=test,
            name=name,
            root=str(self.root),
            config_file=str(self.config_file) if self.config_file else None,
            folder=os.getcwd(),
            sys_path=[*map(os.path.abspath, sys.path), os.getcwd()],
            environment={key: text for key, text in os.environ.items() if key != "PYTEST_ADDOPTS"},
            options=["--nnperf", *kept, *self.flags],
            given=given,
        )
        return Origin(Program(PROGRAM, is_single_use=True), wanted)
