"""The project that a command is run in, found as pytest would find it, and the tests that it names."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ..core.config_files import find_config_file
from ..core.errors import NnperfError, suggest
from ..core.files import relative_to
from ..core.settings import Settings, project_settings
from ..references.baseline.storage import BaselineHeader, listed_in
from ..references.code.revisions import Revisions
from ..references.reference_cache import ReferenceCache
from ..subjects.runners import Launch, Origin, SideSpec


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

    def _folder_at(self, commit: str) -> str:
        """The baseline folder in a commit's pyproject.toml. It is today's if a flag gives it, or the file does not."""
        import tomli

        then = partial(self.revisions.path_at, commit)
        as_today = then(self.root / self.settings.baseline_dir) or self.folder
        if any(flag.startswith("--nnperf-baseline-dir=") for flag in self.flags):
            return as_today
        paths = filter(None, (then(each / "pyproject.toml") for each in (self.root, *self.root.parents)))
        contents = self.revisions.repository().read([f"{commit}:{path}" for path in paths])
        with contextlib.suppress(StopIteration, ValueError, AttributeError, TypeError, RecursionError):
            tools = tomli.loads(next(each for each in contents if each is not None).decode("utf-8-sig")).get("tool", {})
            folder = tools.get("nnperf", {}).get("baseline_dir", Settings().baseline_dir)
            return then(self.root / folder) or as_today
        return as_today

    def baselines_at(self, commit: str) -> dict[Path, BaselineHeader]:
        """A commit's baselines, by their paths within the baseline folder, which may have moved."""
        repository = self.revisions.repository()
        for folder in (self._folder_at(commit), self.folder):
            if headers := listed_in(repository, commit, folder):
                break
        return {header.path.relative_to(repository.top / folder): header for header in headers}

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

    @cached_property
    def _launch(self) -> Launch:
        """The working directory is on its path, as it is under `python -m pytest`."""
        return self.revisions.launch(self.config_file, Path.cwd(), [*sys.path, ""], os.environ, self.flags)

    def has_other_tests(self, test: str, *commits: str) -> bool:
        """Whether the working tree has the test's file, and the tests of one of the commits differ from its own."""
        spec = self.origin(test, None).spec
        return (self.root / spec.files[0]).is_file() and any(self.revisions.todays_tests(x, spec) for x in commits)

    def origin(self, test: str, name: str | None) -> Origin:
        spec = SideSpec(self._launch, (test.partition("::")[0],), self.settings.thread_count)
        return Origin(self.revisions.scheduler, spec, test, name)
