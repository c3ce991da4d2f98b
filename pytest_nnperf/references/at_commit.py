"""A test's subject, of any kind, as it was in a commit, with that commit's packages and ignored files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.progress import Progress
from ..core.settings import Settings
from ..subjects.base import SubjectGroup
from ..subjects.runners import OURS, Origin, RunnerError
from ..subjects.usage import Usage
from .baseline.document import Baseline
from .code import capture, ignored_files
from .code.capture import CapturedGroup
from .code.git import SHORT
from .code.revisions import Revisions
from .code.tree import is_data
from .reference_cache import ReferenceCache
from .reproduction import Change, Reproduction


class CapturedTest(NamedTuple):
    captured: CapturedGroup
    origin: Origin
    revisions: Revisions
    commit: str
    files: Reproduction
    packages: Reproduction
    shared: tuple[str, ...]
    """The ignored files that it took from the working tree."""

    def opened(self, settings: Settings, baseline: Baseline | None = None) -> tuple[SubjectGroup, Reproduction]:
        """The subject, as yet with this interpreter, and what it should run with."""
        group, files = self.captured.restored(self.origin, self.revisions, self.commit[:SHORT], settings), self.files
        subject, recorded = group.main.subject, baseline and baseline.weights_sha256
        models = [path for path in self.shared if any(x.as_posix().endswith(path) for x in subject.source_files())]
        if models and recorded and recorded != (weights := subject.identify(group.main.case).weights_sha256):
            self.revisions.discard_prepared(self.commit)
            files = files.combined(ignored_files.unmade([Change(models[0], recorded, weights or "", True)]))
        return group, self.packages.combined(files)


def take(
    commit: str,
    origin: Origin,
    settings: Settings,
    cache: ReferenceCache,
    progress: Progress,
    *,
    baseline: Baseline | None = None,
    packages: Reproduction | None = None,
    has_todays_tests: bool = False,
    is_call: bool = False,
) -> CapturedTest:
    """Runs the test in a scratch copy. Raises RunnerError or GitError.

    `baseline` is the commit's own. `packages` and `is_call` are given if they are known already.
    """
    revisions, code = cache.revisions(Path(origin.spec.launch.root)), baseline.code if baseline else None
    checkout, files = ignored_files.checkout_of(revisions, commit, code, settings, progress, always=True)
    if has_todays_tests:
        tests = revisions.todays_tests(commit, origin.spec)
        checkout = revisions.checkout(commit, checkout.untracked._replace(todays_tests=tests))
    labelled = replace(origin, label=f"its subject at {commit[:SHORT]}")
    there = revisions.in_checkout(labelled, checkout, code.ignored if code else ())
    packages = packages or cache.packages_at(commit, origin, baseline, settings, progress)
    while True:
        interpreter = packages.interpreter
        if not (is_call or code):  # A graph is loaded and counted by this Python, and only run by another.
            interpreter = OURS if baseline else interpreter._replace(python=None)
        try:
            captured, there = capture.take(there.with_spec(interpreter=interpreter), revisions)
            break
        except RunnerError as error:
            packages = packages.without_old_packages(str(error).splitlines()[0])
            if error.error_code or interpreter == OURS or not packages:
                revisions.discard_prepared(commit)
                raise
    usage, top = captured.usage or Usage(), checkout.top
    used = {*map(Path, usage.opened | usage.modules), *captured.source_files}
    read = sorted(path.relative_to(top).as_posix() for path in used if path.is_relative_to(top))
    shared = tuple(path for path in read if checkout.is_shared(path) and is_data(top, path))
    if not files.changed:  # A baseline hides the names of private files, so only running the test shows them.
        changes = ignored_files.changed_since(code, revisions.project.tree, read).changed
        files = ignored_files.unmade([change for change in changes if change.name in shared])
    files = replace(files, notes=(*checkout.notes, *files.notes, *ignored_files.shared_note(shared)))
    return CapturedTest(captured, there, revisions, commit, files, packages, shared)
