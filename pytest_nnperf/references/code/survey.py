"""Running a test in a worker, to learn which files, functions and packages it uses."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ...measure.reads import Reads, watch_reads
from ...measure.timing import calls_in
from ...measure.worker import start_worker
from ...subjects.base import Side
from ...subjects.call.hosted import HostedCall
from ...subjects.call.sources import Owner, imported_names, owner_of
from ...subjects.runners import RunnerError
from ..baseline.document import Code, Environment, Module
from ..packages.installed import Installed
from . import ignored, syntax
from .git import Repository
from .project import Project, is_of_a_baseline
from .tree import WRITTEN
from .usage import Usage

_MAX_CALLS, _TIME_SHARE = 100, 1 / 20
"""A call may read other files each time, as one that walks through shards does."""
_SERVING_S = 3600.0
_FOUND_BY_PYTEST = ("conftest.py", "__init__.py")


def _source_of(path: str) -> str:
    """A module that is imported from its cache is the file that it was compiled from."""
    with contextlib.suppress(ValueError):
        return importlib.util.source_from_cache(path)
    return path


def _run(side: Side, folders: Iterable[Path]) -> tuple[Usage, Reads]:
    subject = side.subject.in_subprocess()
    assert isinstance(subject, HostedCall)
    report = Path(subject.files.new_path())
    subject = replace(subject, report_file=str(report))
    with watch_reads(folders) as reads, start_worker(subject.program) as worker:
        runner = subject.open(side.case, worker)
        call_s = runner.run(2)[-1].wall_s
        runner.run(min(calls_in(subject.settings.max_time * _TIME_SHARE, call_s), _MAX_CALLS))
        if service := side.counts.service:  # Each request may use other code.
            runner.ask(
                "serve", service.clients, False, [*range(service.requests)], None, _SERVING_S, extra_s=_SERVING_S
            )
    if not report.exists():
        raise RunnerError(f"The test of {subject.name} did not end in a worker. Check its fixtures' teardown.")
    return pickle.loads(report.read_bytes()), reads


@dataclass(frozen=True)
class Survey:
    """The worker tells what Python did. Only the system can tell what native code and child processes read."""

    project: Project
    test_file: str
    usage: Usage
    reads: Reads
    started_ns: int

    @classmethod
    def of(cls, side: Side, project: Project, *, for_baseline: bool) -> Survey:
        """Runs the test up to its call, and through it. Raises RunnerError if that fails.

        Only a survey `for_baseline` watches the folders that git ignores.
        """
        subject, started_ns = side.subject.in_subprocess(), time.time_ns()
        assert isinstance(subject, HostedCall)
        folders = [project.top / folder / each for folder in project.tree.folders for each in ("", "__pycache__")]
        if for_baseline and isinstance(project.repository, Repository):
            folders += ignored.folders(project.repository)
        usage, reads = _run(side, folders)
        if for_baseline and "PYTEST_XDIST_WORKER" in os.environ and set(map(_source_of, reads.paths)) - usage.files:
            reads.paths &= _run(side, folders)[1].paths  # The system also reports the reads of other xdist workers.
        return cls(project, subject.origin.test.file, usage, reads, started_ns)

    @property
    def sees_every_lookup(self) -> bool:
        """False if a child process or the project's native code may have asked whether a file exists."""
        return not (self.usage.has_children or self.usage.has_native_code)

    def _inside(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths that are the project's, from its top. One that is a link counts with its target."""
        top, found = self.project.top, set[str | None]()
        for path in (each for each in paths if owner_of(each) is Owner.PROJECT and "\0" not in each):
            as_given = Path(path).relative_to(top).as_posix() if Path(path).is_relative_to(top) else None
            found.add(self.project.relative(path) or as_given)
        return {path for path in found if path and path != "."}

    def _modules(self, used: set[str], as_data: set[str]) -> dict[str, Module]:
        usage, tree, lines = self.usage, self.project.tree, defaultdict[str | None, set[int]](set)
        for file, line in usage.ran or ():
            lines[self.project.relative(file)].add(line)
        as_source, modules = self._inside(usage.read_as_source), {}
        for path in sorted(self._inside(usage.modules.values()) & used - as_data):
            source, is_known = tree.source(path), usage.ran is not None and path not in as_source
            functions = syntax.functions_at(source, lines[path]) if is_known else None
            modules[path] = Module(syntax.digest(source), syntax.digest(source, functions), functions)
        return {path: module for path, module in modules.items() if path.endswith(".py")}

    def _is_written(self, entry: str) -> bool:
        with contextlib.suppress(OSError):
            return (self.project.top / entry).stat().st_ctime_ns >= self.started_ns
        return False

    def _ignored(self, paths: set[str], listed: set[str]) -> dict[str, str]:
        """`paths` has what git does not hold, be it ignored or absent. Any listed folder may hold ignored files."""
        project = self.project
        if not isinstance(project.repository, Repository):
            return {}
        candidates = {path for path in paths | listed if ignored.is_data(project.top, path)}
        absent = {path for path in candidates if not os.path.exists(project.top / path)}
        found = (candidates - absent) | project.repository.would_ignore(absent)
        entries = {f"{path}/" for path in found & listed}
        entries |= {path for path in found - listed if not os.path.isdir(project.top / path)}
        return {x: WRITTEN if self._is_written(x) else project.tree.digest_of_ignored(x) for x in sorted(entries)}

    def code(self) -> Code:
        project, usage, tree = self.project, self.usage, self.project.tree
        natively = (x for x in map(_source_of, self.reads.paths) if usage.has_children or not x.endswith(".py"))
        touched = self._inside([*usage.files, *natively, *usage.looked_for]) - self._inside(usage.created)
        touched = {path for path in touched if not is_of_a_baseline(project.top / path)}
        listed = {path for path in map(project.relative, usage.listed) if path} | self._inside(usage.listed)
        used = touched & project.files
        entries = used | {f"{folder}/" for folder in listed & tree.folders}
        entries |= (touched & tree.folders) - {x.as_posix() for path in entries for x in PurePosixPath(path).parents}
        entries |= {path for path in project.files if (project.top / path).is_symlink()}
        outside = self._ignored(touched - project.files - tree.folders, listed - {"."})
        test = project.relative(self.test_file) or ""
        sought = self._inside([*usage.looked_for, *usage.opened, *usage.listed])
        sought |= {(folder / name).as_posix() for folder in PurePosixPath(test).parents for name in _FOUND_BY_PYTEST}
        absent = {path for path in sought if not os.path.exists(project.top / path) and path not in outside}
        return Code(
            files={each: tree.digest(each) for each in sorted(entries)},
            is_complete=self.reads.is_complete and test in project.files,
            modules=self._modules(used, self._inside(usage.opened)),
            absent=tuple(sorted(absent - self._inside(usage.created))),
            ignored=outside,
        )

    def environment(self, installed: Installed) -> Environment:
        project, usage = self.project, self.usage
        copies = tuple(project.installed_copies)

        def of_packages(files: Iterable[str]) -> list[str]:
            """The files in site-packages, and those of editable installs outside the project."""
            others = (x for x in files if owner_of(x) not in (Owner.PLUGIN, Owner.PYTHON) and not x.startswith(copies))
            return [x for x in others if owner_of(x) is not Owner.PROJECT or project.relative(x) is None]

        own = [Path(file) for file in usage.modules.values() if file.endswith(".py") and self._inside([file])]
        named = {name for file in own for name in imported_names(file)}
        imported = (file for name, file in usage.modules.items() if name.partition(".")[0] in named)
        missing = (name for name in usage.failed_imports if "." not in name)
        used = of_packages(usage.files - usage.at_startup)
        return installed.environment_of_call(used, of_packages(imported), missing)
