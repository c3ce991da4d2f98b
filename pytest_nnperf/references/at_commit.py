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
from .code import capture, ignored, old_files
from .code.capture import CapturedGroup
from .code.git import SHORT
from .reference_cache import ReferenceCache
from .reproduction import Change, Reproduction


class OldCode(NamedTuple):
    commit: str
    has_todays_tests: bool = False
    packages: Reproduction | None = None
    """If they are known already."""
    is_call: bool = False
    """Whether its subject is known to be a call."""


class CapturedTest(NamedTuple):
    captured: CapturedGroup
    origin: Origin
    commit: str
    files: Reproduction
    packages: Reproduction
    shared: tuple[str, ...]
    """The ignored files that it took from the working tree."""

    def opened(
        self, settings: Settings, baseline: Baseline | None, cache: ReferenceCache
    ) -> tuple[SubjectGroup, Reproduction]:
        """The subject, as yet with this interpreter, and what it should run with."""
        revisions = cache.revisions(Path(self.origin.spec.launch.root))
        group, files = self.captured.restored(self.origin, revisions, self.commit[:SHORT], settings), self.files
        subject, recorded = group.main.subject, baseline and baseline.weights_sha256
        models = [path for path in self.shared if any(x.as_posix().endswith(path) for x in subject.source_files())]
        if models and recorded and recorded != (found := subject.identify(group.main.case).weights_sha256):
            revisions.discard_prepared(self.commit)
            lacking = (Change(models[0], recorded, found or "", True),)
            files = files.combined(Reproduction(changed=lacking, lacking=lacking, fix=old_files.SET_PREPARE))
        return group, self.packages.combined(files)


def take(
    version: OldCode,
    origin: Origin,
    baseline: Baseline | None,
    settings: Settings,
    cache: ReferenceCache,
    progress: Progress,
) -> CapturedTest:
    """Runs the test in a scratch copy. `baseline` is the commit's own. Raises RunnerError or GitError."""
    root, code = Path(origin.spec.launch.root), baseline.code if baseline else None
    revisions, commit, is_call = cache.revisions(root), version.commit, version.is_call or code
    checkout, files = old_files.checkout_of(revisions, commit, code, settings, progress, always=True)
    if version.has_todays_tests:
        tests = revisions.todays_tests(commit, origin.spec)
        checkout = revisions.checkout(commit, checkout.untracked._replace(todays_tests=tests))
    there = revisions.in_checkout(
        replace(origin, label=f"its subject at {commit[:SHORT]}"), checkout, code.ignored if code else ()
    )
    packages = version.packages or cache.packages_at(commit, origin, baseline, settings, progress)

    def taken(found: Reproduction) -> tuple[CapturedGroup, Origin, Reproduction]:
        """A graph is loaded and counted by this Python, and only run by another."""
        interpreter = found.interpreter if is_call else OURS if baseline else found.interpreter._replace(python=None)
        try:
            return *capture.take(there.with_spec(interpreter=interpreter), revisions), found
        except RunnerError as error:
            plainer = found.without_old_packages(str(error).splitlines()[0])
            if error.error_code or interpreter == OURS or not plainer:
                revisions.discard_prepared(commit)
                raise
            return taken(plainer)

    captured, there, packages = taken(packages)
    usage = captured.usage or Usage()
    used = [*map(Path, usage.opened | usage.modules), *captured.source_files]
    read = sorted(path.relative_to(checkout.top).as_posix() for path in used if path.is_relative_to(checkout.top))
    shared = tuple(
        path for path in dict.fromkeys(read) if checkout.is_shared(path) and ignored.is_data(checkout.top, path)
    )
    if not files.changed:  # A baseline hides the names of private files, so only running the test shows them.
        unmade = tuple(
            x for x in old_files.changed_since(code, revisions.project.tree, read).changed if x.name in shared
        )
        files = Reproduction(changed=unmade, lacking=unmade, fix=old_files.SET_PREPARE)
    files = replace(files, notes=(*checkout.notes, *files.notes, *old_files.shared_note(checkout, shared)))
    return CapturedTest(captured, there, commit, files, packages, shared)
