"""The ignored files that a test reads: whether they have changed, and a scratch copy of a commit with the old ones."""

from __future__ import annotations

import importlib.machinery
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ...core.files import ABSENT
from ...core.progress import Progress
from ...core.settings import Settings
from ...core.units import some_of
from ..baseline.document import Code
from ..reproduction import Change, Reproduction
from .checkout import Checkout, Untracked
from .git import SHORT
from .prepare import PrepareError
from .revisions import Revisions
from .survey import PROSE, Difference, Survey
from .tree import Tree

SET_PREPARE = (
    "Set prepare to a command that fetches or builds it in a checkout of an old commit, or keep it in Git LFS."
)
_COMPILED = (*importlib.machinery.EXTENSION_SUFFIXES, ".dylib", ".dll")
_NATIVE_SOURCE = re.compile(
    r"\.(c|cc|cpp|cxx|h|hpp|cu|cuh|pyx|pxd|rs|f90)$|(^|/)(CMakeLists\.txt|meson\.build|setup\.py)$"
)
_LARGEST_SCRIPT_BYTES = 1 << 20


def unmade(changes: Sequence[Change], fix: str = SET_PREPARE) -> Reproduction:
    return Reproduction(changed=tuple(changes), lacking=tuple(changes), fix=fix)


def changed_since(code: Code | None, tree: Tree, read: Collection[str] | None = None) -> Reproduction:
    """The ignored files that are not the recorded ones, all of which the old side so far lacks."""
    stored = tree.ignored_differences(code, read) if code else {}
    return unmade([Change(path, then, tree.digest_of_ignored(path), True) for path, then in stored.items()])


def shared_note(shared: Sequence[str]) -> tuple[str, ...]:
    return (f"Both sides read the same copy of these files, which git ignores: {some_of(shared)}.",) if shared else ()


def _is_rebuilt(change: Change, checkout: Checkout) -> bool:
    """A build need not repeat bit for bit. But a command that gives today's file may not follow its commit."""
    digest = checkout.tree.digest_of_ignored(change.name)
    is_made = any(path == change.name or path.startswith(change.name.rstrip("/") + "/") for path in checkout.prepared)
    return is_made and digest != ABSENT and (digest != change.now or change.name.endswith(_COMPILED))


def checkout_of(
    revisions: Revisions,
    commit: str,
    code: Code | None,
    settings: Settings,
    progress: Progress,
    *,
    always: bool = False,
    read: Collection[str] | None = None,
) -> tuple[Checkout, Reproduction]:
    """It runs `prepare` if a recorded file has changed, or `always`. See `Tree` for `read`. Raises GitError."""
    files = changed_since(code, revisions.project.tree, read)
    if not (settings.prepare and (files.changed or always)):
        return revisions.checkout(commit), files
    try:
        prepared = revisions.prepared(commit, settings, progress)
    except PrepareError as error:
        fix = f"Correct the prepare command: at {commit[:SHORT]}, {error}."
        return revisions.checkout(commit), unmade(files.changed or [Change("", commit, "", True)], fix)
    checkout = revisions.checkout(commit, Untracked(prepared, frozenset(x.name.rstrip("/") for x in files.changed)))
    differing = {change.name for change in changed_since(code, checkout.tree, read).changed}
    if lacking := tuple(x for x in files.changed if x.name in differing and not _is_rebuilt(x, checkout)):
        revisions.discard_prepared(commit)
        fix = f"prepare did not make the recorded file at {commit[:SHORT]}. Have it fetch what that commit pins."
        checkout = revisions.checkout(commit, Untracked(prepared))
        return checkout, Reproduction(changed=files.changed, lacking=lacking, fix=fix)
    return checkout, Reproduction(changed=files.changed)


class IgnoredData(NamedTuple):
    """A test's files outside git, at a merge base. It is empty if no edit since could have changed them."""

    rebuilt: Sequence[str] = ()
    """Those that `prepare` makes differently there."""
    shared: Sequence[str] = ()
    """Those that it does not make, so that both sides get today's."""
    suspect: Sequence[str] = ()
    """Those of `shared` that are models, or for which there is a sign that the pull request changed them."""


def data_at(
    revisions: Revisions,
    commit: str,
    survey: Survey,
    recorded: Code | None,
    models: Sequence[Path],
    used_edits: Collection[str],
    settings: Settings,
    progress: Progress,
) -> IgnoredData:
    """`recorded` is from the commit's baseline, and `used_edits` are the edits that the test itself meets."""
    project, of_tests = revisions.project, revisions.todays_tests(commit, survey.origin.spec)
    edits = (path for path, edit in revisions.edits_since(commit).items() if edit is not Difference.COMMENTS)
    builders = {path for path in edits if path not in of_tests and not path.endswith(PROSE)}  # They may fetch or build.
    if not (builders and (shared := survey.untracked_data(models))):
        return IgnoredData()
    rebuilt = []
    if settings.prepare:
        checkout, _ = checkout_of(revisions, commit, None, settings, progress, always=True)
        rebuilt = [file for file in shared if file in checkout.changed]
        shared = [file for file in shared if file not in checkout.prepared]
    changed = tuple(project.tree.ignored_differences(recorded, survey.code().ignored)) if recorded and shared else ()

    def may_have_changed(file: str) -> bool:
        if recorded:
            return file.startswith(changed)
        name = Path(file).name
        for path in builders.difference(used_edits):
            is_script = (script := project.top / path).is_file() and script.stat().st_size < _LARGEST_SCRIPT_BYTES
            if name in path or (is_script and name.encode() in script.read_bytes()):
                return True
        return name.endswith(_COMPILED) and any(map(_NATIVE_SOURCE.search, builders))

    model_files = {project.relative(model) or str(model) for model in models}
    return IgnoredData(rebuilt, shared, [file for file in shared if file in model_files or may_have_changed(file)])
