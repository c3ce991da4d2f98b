"""Which of the project's files a test uses, and whether any has changed since."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...measure.reads import watch_reads
from ...measure.timing import calls_in
from ...measure.worker import start_worker
from ...subjects.base import Side
from ...subjects.call.hosted import HostedCall
from ...subjects.call.sources import Owner, imported_names, module_files, owner_of
from ..baseline.document import Code
from .project import ABSENT, Project, digest

WRITTEN = "written"
"""Stands for the digest of a file that the test itself writes."""
_PROSE = (".md", ".rst")
_SOURCES = (".py", ".toml", ".ini", ".cfg")
_MAX_CALLS, _TIME_SHARE = 100, 1 / 20
"""A call may read other files each time, as one that walks through shards does."""


def _source_of(path: str) -> str:
    """A module that is imported from its cache is the file that it was compiled from."""
    with contextlib.suppress(ValueError):
        return importlib.util.source_from_cache(path)
    return path


def _digest(top: Path, files: Collection[str], entry: str) -> str:
    """An entry that ends in a slash is a folder that the test lists."""
    if not entry.endswith("/"):
        return digest(top / entry) if entry in files else ABSENT  # A stranger's baseline may name any path.
    prefix = entry.removeprefix("./")
    names = {path.removeprefix(prefix).partition("/")[0] for path in files if path.startswith(prefix)}
    return hashlib.sha256(json.dumps(sorted(names)).encode()).hexdigest()[:16]


def survey(side: Side, project: Project) -> Code:
    """Runs the test in a new worker, up to its call and through it. Raises RunnerError if that fails.

    The worker tells what Python opened. Only the system can tell what native code and child processes did.
    """
    subject = side.subject.in_subprocess()
    assert isinstance(subject, HostedCall)
    report = Path(subject.files.new_path())
    subject = replace(subject, report_file=str(report))
    folders = {(project.top / path).parent for path in project.files}
    caches = [each / "__pycache__" for each in folders]
    with watch_reads([*folders, *caches]) as seen, start_worker(subject.program) as worker:
        runner = subject.open(side.case, worker)
        call_s = runner.run(2)[-1].wall_s
        runner.run(min(calls_in(subject.settings.max_time * _TIME_SHARE, call_s), _MAX_CALLS))
    told = json.loads(report.read_text())
    natively = (path for path in map(_source_of, seen.read) if told["has_children"] or not path.endswith(".py"))
    opened = {project.relative(path) for path in (*told["opened"], *natively) if owner_of(path) is not Owner.PLUGIN}
    # Whatever else runs at the time, such as an xdist worker, is seen too.
    used = {path for path in project.files & opened if not is_of_a_baseline(project.top / path)}
    links = {path for path in project.files if (project.top / path).is_symlink()}
    inhabited = {folder.as_posix() for path in project.files for folder in PurePosixPath(path).parents}
    listed = {f"{folder}/" for folder in map(project.relative, told["listed"]) if folder in inhabited}
    test = project.relative(subject.origin.test.file)
    files = {each: _digest(project.top, project.files, each) for each in used | links | listed}
    written = (path for path in map(project.relative, seen.written) if path in project.files)
    return Code(
        dict(sorted((files | dict.fromkeys(written, WRITTEN)).items())), seen.is_complete and test in project.files
    )


def matches_recorded_files(code: Code, top: Path, files: Collection[str]) -> bool:
    """Whether a tree has the very files that the test used when it was recorded."""
    return code.is_complete and all(known in (WRITTEN, _digest(top, files, each)) for each, known in code.files.items())


def edited(code: Code, top: Path, files: Collection[str]) -> list[str]:
    """The files that the test used, and that a tree holds in another form."""
    known = {each: found for each, found in code.files.items() if each in files and found != WRITTEN}
    return [each for each in known if known[each] != digest(top / each)]


def uses_any_added(code: Code, project: Project, added: Iterable[str]) -> bool:
    """Code that is unchanged can still find a new file: by looking for it, or since pytest does."""
    sources = [path for path in code.files if path.endswith(_SOURCES)]
    of_data = {PurePosixPath(path).parent for path in code.files if not path.endswith((*_SOURCES, "/"))}
    of_data.discard(PurePosixPath())
    folders = {folder for path in sources for folder in PurePosixPath(path).parents}
    text = "\n".join((project.top / path).read_text("utf-8", "replace") for path in sources if path in project.files)

    def may_be_composed(path: PurePosixPath) -> bool:
        """As `conf/prod.json` is, from `f"{stage}.json"`, or from "prod" or "conf" and whatever else."""
        parts = "|".join(re.escape(part) for part in (path.stem, path.suffix, path.parent.name) if part)
        return path.suffix not in _PROSE and bool(re.search(rf"[\"'/}}]({parts})[\"'/.]", text))

    def is_found(path: PurePosixPath) -> bool:
        if path.name in ("conftest.py", "__init__.py") and path.parent in folders:
            return True
        if path.suffix != ".py":
            is_among_its_data = f"{path.parent}/" in code.files or path.parent in of_data
            return path.name in text or is_among_its_data or may_be_composed(path)
        name = path.parent.name if path.stem == "__init__" else path.stem
        return any(name in imported_names(project.top / each, every_part=True) for each in sources)

    return any(is_found(PurePosixPath(path)) for path in added if path not in code.files)


def may_use_any(code: Code, project: Project, changed: Iterable[str]) -> bool:
    """For when the recorded files are no sure guide: anything counts, but prose and modules that are not imported."""
    imported = {project.relative(file) for file in module_files().values() if owner_of(file) is Owner.PROJECT}

    def may_be_used(path: str) -> bool:
        if path in code.files:
            return code.files[path] != WRITTEN
        return path in imported if path.endswith(".py") else not path.endswith(_PROSE)

    return any(map(may_be_used, changed))


def is_of_a_baseline(*versions: Path) -> bool:
    """By the first of a file's versions that exists."""
    for path in versions:
        with contextlib.suppress(OSError), path.open("rb") as file:
            return path.suffix == ".twin" or (path.suffix == ".json" and b'"graph_sha256"' in file.read(1 << 16))
    return False
