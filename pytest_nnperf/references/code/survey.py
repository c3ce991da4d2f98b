"""What a test used, in terms of its project: for its baseline, and to tell whether an edit can have changed it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path, PurePosixPath

from ...core.files import last_change_ns
from ...subjects.call.sources import Owner, owner_of
from ...subjects.runners import Origin
from ...subjects.usage import Usage
from ..baseline.document import Code, Environment
from ..packages.installed import Installed
from . import private_paths
from .git import Repository
from .project import Project, is_of_a_baseline
from .tree import is_data, syntax_digest

_FOUND_BY_PYTEST = ("conftest.py", "__init__.py")
PROSE = (".md", ".rst")


class Difference(Enum):
    """How a file differs between two revisions."""

    COMMENTS = auto()
    """It is a module whose syntax tree is the same."""
    CONTENT = auto()
    EXISTENCE = auto()


def _source_of(path: str) -> str:
    """A module that is imported from its cache is the file that it was compiled from."""
    with contextlib.suppress(ValueError):
        return importlib.util.source_from_cache(path)
    return path


@dataclass(frozen=True)
class Survey:
    project: Project
    origin: Origin
    usage: Usage
    started_ns: int
    """A file that has changed since then was written by a test."""

    def _inside(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths that are the project's, from its top. One that is a link counts with its target."""
        top, found = self.project.top, set[str | None]()
        for path in (each for each in paths if owner_of(each) is Owner.PROJECT and "\0" not in each):
            as_given = Path(path).relative_to(top).as_posix() if Path(path).is_relative_to(top) else None
            found.add(self.project.relative(path) or as_given)
        return {path for path in found if path and path != "."}

    def _without_own_imports(self, paths: Iterable[str]) -> set[str]:
        """The system also reports the reads of the session's own imports, which `Usage.modules` covers."""
        return self._inside(x for x in map(_source_of, paths) if self.usage.has_children or not x.endswith(".py"))

    @cached_property
    def _read(self) -> set[str]:
        """The files that it read as data."""
        usage, config_file = self.usage, self.origin.spec.launch.config_file
        opened = self._inside([*usage.opened, *filter(None, [config_file])])
        return opened | self._without_own_imports(usage.read_natively)

    @cached_property
    def _modules(self) -> set[str]:
        return self._inside(self.usage.modules)

    @cached_property
    def _listed(self) -> set[str]:
        return set(filter(None, map(self.project.relative, self.usage.listed))) | self._inside(self.usage.listed)

    def edits_that_matter(self, edits: Mapping[str, Difference], recorded: Iterable[str]) -> list[str]:
        """Those that the test may meet. It has run, and up to the first of those, the old revision would run alike."""
        usage, top = self.usage, self.project.top
        data = self._read | self._without_own_imports(usage.of_earlier_tests)
        used = data | self._modules | self._inside(usage.looked_for) | set(recorded)
        folders = {str(folder) for path in used for folder in PurePosixPath(path).parents}
        names = {name for file in (*usage.modules, *usage.packages) for name in Path(file).with_suffix("").parts[-2:]}

        def matters(path: str, edit: Difference) -> bool:
            if edit is Difference.COMMENTS or (path.endswith(PROSE) and edit is Difference.CONTENT):
                return path in data
            if path in used or path in folders or (top / path).is_symlink():
                return True
            if usage.has_unseen_reads and not path.endswith(PROSE) and (usage.has_children or not path.endswith(".py")):
                return True
            if edit is not Difference.EXISTENCE:
                return False
            pure = PurePosixPath(path)
            is_sought = any(str(folder) in self._listed or str(folder) in used for folder in list(pure.parents)[:-1])
            was_imported = pure.suffix == ".py" and not (top / path).exists() and pure.stem in {"conftest", *names}
            could_be_sought = (usage.has_children or usage.has_native_code) and not path.endswith(PROSE)
            return is_sought or str(pure.parent) in self._listed or was_imported or could_be_sought

        return sorted(path for path, edit in edits.items() if matters(path, edit))

    def untracked_data(self, models: Iterable[Path]) -> list[str]:
        """What it reads that git does not hold, and no test has written. Outside the project, only `models` count."""
        project = self.project
        paths = {path for path in self._read | self._modules if is_data(project.top, path)}
        paths |= {project.relative(each) or str(each) for each in models}
        return sorted(x for x in paths - project.files if (project.top / x).is_file() and not self._is_written(x))

    def _is_written(self, entry: str) -> bool:
        with contextlib.suppress(OSError):
            return last_change_ns((self.project.top / entry).stat()) >= self.started_ns
        return False

    def _ignored(self, paths: set[str], listed: set[str]) -> dict[str, str]:
        """`paths` has what git does not hold, be it ignored or absent. Any listed folder may hold ignored files."""
        project = self.project
        if not isinstance(project.repository, Repository):
            return {}
        candidates = {path for path in paths | listed if is_data(project.top, path)}
        absent = {path for path in candidates if not os.path.exists(project.top / path)}
        found = (candidates - absent) | project.repository.would_ignore(absent)
        entries = {f"{path}/" for path in found & listed}
        entries |= {path for path in found - listed if not os.path.isdir(project.top / path)}
        return {x: project.tree.digest_of_ignored(x) for x in sorted(entries) if not self._is_written(x)}

    def public_words(self) -> frozenset[str]:
        """The names and numbers that are code, and not data: those of the project's modules that the test imports."""
        tree = self.project.tree
        names = (PurePosixPath(path).name for path in (*tree.folders, *_FOUND_BY_PYTEST, ".git", ".hg"))
        return private_paths.words_in(map(tree.source, self._modules)).union(names)

    def code(self) -> Code:
        """It has the real paths, so it must go through `private_paths.hidden` before it is stored."""
        project, usage, tree, listed = self.project, self.usage, self.project.tree, self._listed
        touched = (self._read | self._modules | self._inside(usage.looked_for)) - self._inside(usage.created)
        touched = {path for path in touched if not is_of_a_baseline(project.top / path)}
        used = touched & project.files
        entries = used | {f"{folder}/" for folder in listed & tree.folders}
        entries |= (touched & tree.folders) - {x.as_posix() for path in entries for x in PurePosixPath(path).parents}
        entries |= {path for path in project.files if (project.top / path).is_symlink()}
        outside = self._ignored(touched - project.files - tree.folders, listed - {"."})
        test = project.relative(os.path.join(self.origin.spec.launch.root, self.origin.test.partition("::")[0])) or ""
        sought = self._inside([*usage.looked_for, *usage.opened, *usage.listed])
        sought |= {(folder / name).as_posix() for folder in PurePosixPath(test).parents for name in _FOUND_BY_PYTEST}
        absent = {path for path in sought if not os.path.exists(project.top / path) and path not in outside}
        modules = sorted(path for path in self._modules & used - self._inside(usage.opened) if path.endswith(".py"))
        return Code(
            files={each: tree.digest(each) for each in sorted(entries)},
            modules={path: syntax_digest(tree.source(path)) for path in modules},
            absent=tuple(sorted(absent - self._inside(usage.created))),
            ignored=outside,
        )

    def environment(self, installed: Installed) -> Environment:
        project, usage, copies = self.project, self.usage, tuple(self.project.installed_copies)

        def of_packages(files: Iterable[str]) -> list[str]:
            """The files in site-packages, and those of editable installs outside the project."""
            others = (x for x in files if not x.startswith(copies))
            return [x for x in others if owner_of(x) is not Owner.PROJECT or project.relative(x) is None]

        used, named = (of_packages({*files, *usage.modules}) for files in (usage.packages, usage.named_packages))
        missing = (name for name in usage.failed_imports if "." not in name)
        return installed.environment_of_call(used, named, usage.libraries, missing)
