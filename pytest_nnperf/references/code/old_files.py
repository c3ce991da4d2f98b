"""A scratch copy of a commit with the ignored files that its test read, as far as they can be had."""

from __future__ import annotations

import importlib.machinery
from collections.abc import Collection, Iterable, Sequence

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
from .tree import Tree

SET_PREPARE = (
    "Set prepare to a command that fetches or builds it in a checkout of an old commit, or keep it in Git LFS."
)
COMPILED = (*importlib.machinery.EXTENSION_SUFFIXES, ".dylib", ".dll")


def changed_since(code: Code | None, tree: Tree, read: Collection[str] | None = None) -> Reproduction:
    """The ignored files that are not the recorded ones, all of which the old side so far lacks."""
    stored = tree.ignored_differences(code, read) if code else {}
    changed = tuple(Change(path, then, tree.digest_of_ignored(path), True) for path, then in stored.items())
    return Reproduction(changed=changed, lacking=changed, fix=SET_PREPARE)


def shared_note(checkout: Checkout, read: Iterable[str]) -> tuple[str, ...]:
    return shared_files_note(sorted(filter(checkout.is_shared, read)))


def shared_files_note(shared: Sequence[str]) -> tuple[str, ...]:
    return (f"Both sides read the same copy of these files, which git ignores: {some_of(shared)}.",) if shared else ()


def _is_rebuilt(change: Change, checkout: Checkout) -> bool:
    """A build need not repeat bit for bit. But a command that gives today's file may not follow its commit."""
    found = checkout.tree.digest_of_ignored(change.name)
    is_made = any(path == change.name or path.startswith(change.name.rstrip("/") + "/") for path in checkout.prepared)
    return is_made and found != ABSENT and (found != change.now or change.name.endswith(COMPILED))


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
    found = changed_since(code, revisions.project.tree, read)
    if not (settings.prepare and (found.changed or always)):
        return revisions.checkout(commit), found
    try:
        prepared = revisions.prepared(commit, settings, progress)
    except PrepareError as error:
        lacking = found.changed or (Change("", commit, "", True),)
        fix = f"Correct the prepare command: at {commit[:SHORT]}, {error}."
        return revisions.checkout(commit), Reproduction(changed=lacking, lacking=lacking, fix=fix)
    checkout = revisions.checkout(commit, Untracked(prepared, frozenset(x.name.rstrip("/") for x in found.changed)))
    differing = {each.name for each in changed_since(code, checkout.tree, read).changed}
    if lacking := tuple(x for x in found.changed if x.name in differing and not _is_rebuilt(x, checkout)):
        revisions.discard_prepared(commit)
        fix = f"prepare did not make the recorded file at {commit[:SHORT]}. Have it fetch what that commit pins."
        checkout = revisions.checkout(commit, Untracked(prepared))
        return checkout, Reproduction(changed=found.changed, lacking=lacking, fix=fix)
    return checkout, Reproduction(changed=found.changed)
