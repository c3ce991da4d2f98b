"""Running the `prepare` command in a scratch copy of an old revision, and keeping the files that it makes."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core import scratch
from ...core.errors import brief
from ...core.files import walk
from . import landlock
from .checkout import Checkout
from .git import without_git_variables

_SLOWEST_S = 3600


class PrepareError(Exception):
    """The message is a clause that says how the command failed."""


def _states(top: Path) -> dict[str, int]:
    return {path: os.lstat(top / path).st_ctime_ns for path in walk(top)}


def _variables(temporary: Path) -> dict[str, str]:
    """`python` means this interpreter, even if its environment is not activated."""
    programs = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))
    return without_git_variables(os.environ) | {"PATH": programs, "TMPDIR": str(temporary)}


def run(command: str, checkout: Checkout, root: str, outputs: Path) -> None:
    """Runs the command in the copy's rootdir, and moves each file that it wrote to `outputs`. Raises PrepareError.

    It can change neither the working tree nor the user's environment, where the system can forbid that.
    """
    before = _states(checkout.top)

    def confined(temporary: Path) -> subprocess.CompletedProcess[str]:
        if checkout.read_only:  # Landlock binds only this thread, which then ends, and its children.
            environment = [Path(os.path.realpath(sys.prefix))] if sys.prefix != sys.base_prefix else []
            landlock.restrict({*checkout.read_only, *environment}, [Path(os.path.realpath(scratch.root()))])
        return subprocess.run(
            command,
            shell=True,
            cwd=checkout.top / root,
            env=_variables(temporary),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_SLOWEST_S,
        )

    try:
        with scratch.folder() as temporary, ThreadPoolExecutor(1) as thread:
            done = thread.submit(confined, temporary).result()
    except subprocess.TimeoutExpired:
        raise PrepareError(f"it did not finish in {_SLOWEST_S // 60} minutes") from None
    if done.returncode:
        last_words = "".join(done.stdout.strip().splitlines()[-1:])
        raise PrepareError(
            f"it ended with exit code {done.returncode}{f' ({brief(last_words)})' if last_words else ''}"
        )
    for path in (path for path, state in _states(checkout.top).items() if before.get(path) != state):
        (outputs / path).parent.mkdir(parents=True, exist_ok=True)
        file = checkout.top / path
        if file.is_file() and file.resolve().is_relative_to(checkout.top):  # A link into the copy would not outlast it.
            shutil.copy2(file, outputs / path)
        else:
            shutil.copy2(file, outputs / path, follow_symlinks=False)
