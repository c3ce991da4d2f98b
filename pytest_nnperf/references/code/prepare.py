"""Running the `prepare` command in a scratch copy of an old revision, and keeping the files that it makes."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from ...core import scratch
from ...core.errors import brief
from ...core.files import last_change_ns, walk
from ...measure.worker import StoppedError
from ..commands import run_command
from . import landlock
from .checkout import Checkout
from .git import without_git_variables

_SLOWEST_S = 3600


class PrepareError(Exception):
    """The message is a clause that says how the command failed."""


def _states(top: Path) -> dict[str, int]:
    return {path: last_change_ns(os.lstat(top / path)) for path in walk(top)}


def _variables(temporary: Path) -> dict[str, str]:
    """`python` means this interpreter, even if its environment is not activated."""
    programs = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))
    return without_git_variables(os.environ) | {"PATH": programs, "TMPDIR": str(temporary)}


def run(command: str, checkout: Checkout, root: str, outputs: Path) -> None:
    """Runs the command in the copy's rootdir, and moves each file that it wrote to `outputs`. Raises PrepareError.

    It can change neither the working tree nor the user's environment, where the system can forbid that.
    """
    before = _states(checkout.top)

    # It may fill the user's download caches, so only the project and the environment are closed to it.
    closed = {*checkout.read_only, *([Path(os.path.realpath(sys.prefix))] if sys.prefix != sys.base_prefix else [])}
    writable = [*landlock.all_but(closed), Path(scratch.root())] if landlock.is_available() else None
    try:
        with scratch.folder() as temporary:
            code, output = run_command(command, checkout.top / root, _variables(temporary), _SLOWEST_S, writable)
    except StoppedError:
        raise PrepareError(f"it did not finish in {_SLOWEST_S // 60} minutes") from None
    if code:
        last_words = "".join(output.strip().splitlines()[-1:])
        raise PrepareError(f"it ended with exit code {code}{f' ({brief(last_words)})' if last_words else ''}")
    for path in (path for path, state in _states(checkout.top).items() if before.get(path) != state):
        (outputs / path).parent.mkdir(parents=True, exist_ok=True)
        file = checkout.top / path
        if file.is_file() and file.resolve().is_relative_to(checkout.top):  # A link into the copy would not outlast it.
            shutil.copy2(file, outputs / path)
        else:
            shutil.copy2(file, outputs / path, follow_symlinks=False)
