"""Asking git about a repository. Nothing here writes to its tree, index, refs or stash."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...core.errors import brief

_OF_ANOTHER_COMMAND = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
"""A hook that runs pytest has these set."""
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
_SUBMODULE_MODE = "160000"


class GitError(Exception):
    """The message is git's own."""


def without_git_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environment.items() if name not in _OF_ANOTHER_COMMAND}


def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None, given: bytes = b"") -> bytes:
    environment = without_git_variables(os.environ) | _QUIET | dict(variables or {})
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, input=given, capture_output=True)
    except OSError:
        raise GitError("git is not installed") from None
    if done.returncode:
        raise GitError(brief(done.stderr.decode(errors="replace"), lines=1).removeprefix("fatal: "))
    return done.stdout


class Entry(NamedTuple):
    path: str
    object: str
    is_submodule: bool


@dataclass(frozen=True)
class Repository:
    """Paths are relative to `top`, with forward slashes."""

    top: Path

    @classmethod
    def around(cls, folder: Path) -> Repository:
        return cls(Path(os.path.realpath(cls(folder)._text("rev-parse", "--show-toplevel"))))

    def _text(self, *arguments: str) -> str:
        return os.fsdecode(git(self.top, *arguments)).strip()

    def _list(self, command: str, *arguments: str) -> list[str]:
        return os.fsdecode(git(self.top, command, "-z", *arguments)).split("\0")[:-1]

    def files(self) -> set[str]:
        """Those that are tracked, here or in a submodule, and those that could be added."""
        return {*self._list("ls-files", "--recurse-submodules"), *self._list("ls-files", "-o", "--exclude-standard")}

    def ignored(self) -> list[str]:
        """A folder stands for all that is in it."""
        return [path.rstrip("/") for path in self._list("ls-files", "-o", "-i", "--exclude-standard", "--directory")]

    def entries(self, commit: str) -> list[Entry]:
        rows = (line.split("\t", 1) for line in self._list("ls-tree", "-r", commit))
        return [Entry(path, about.split()[2], about.startswith(_SUBMODULE_MODE)) for about, path in rows]

    def head(self) -> str | None:
        """None before the first commit."""
        return self._text("rev-list", "--ignore-missing", "-1", "HEAD", "--") or None

    def last_to_change(self, path: str) -> str | None:
        return self.head() and (self._text("rev-list", "-1", "HEAD", "--", path) or None)

    def holds_as_it_is(self, commit: str, path: str) -> bool:
        """Whether the file in the working tree is the one in the commit."""
        listed = self._text("ls-tree", commit, "--", path).split()
        return bool(listed) and listed[2] == self._text("hash-object", "--", path)

    def is_where_history_is_cut(self, commit: str) -> bool:
        """In a shallow clone, such a commit seems to have added every file."""
        shallow = self.own_file("shallow")
        return shallow.is_file() and commit in shallow.read_text().split()

    def own_file(self, name: str) -> Path:
        return self.top / self._text("rev-parse", "--git-common-dir") / name

    def export(self, commit: str, folder: Path, index: Path) -> None:
        """Writes the commit's files as a checkout would, through an index of our own. LFS files stay pointers."""
        options = ["core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"]
        options += [
            f"core.hooksPath={os.devnull}",
            "filter.lfs.smudge=",
            "filter.lfs.process=",
            "filter.lfs.required=false",
        ]
        configured = [word for option in options for word in ("-c", option)]
        for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={folder.as_posix()}/"]):
            git(self.top, *configured, *command, variables={"GIT_INDEX_FILE": str(index)})
