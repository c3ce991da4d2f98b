"""Asking git about a repository. Nothing here writes to its tree, index, refs or stash."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...core.errors import NnperfError, brief
from ...core.scratch import full_disk_message

_OF_ANOTHER_COMMAND = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
"""Variables that git sets for a hook. If that runs pytest, they would redirect our own commands."""
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
_SUBMODULE_MODE = "160000"
_COMMIT_FORMAT = "%H%n%P%n%cs%n%s"
_PLAIN_LOG = ("-c", "log.follow=false", "-c", "diff.relative=false")
_NO_HOOKS = f"core.hooksPath={os.devnull}"
_OBJECT = re.compile(r"\b[0-9a-f]{40,64}\b")
_SHA1_DIGITS = 40
LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid sha256:([0-9a-f]{64})\r?\nsize (\d+)\s*")
SHORT = 10
FETCH_IN_CI = "In CI, set `fetch-depth: 0` on GitHub, or `GIT_DEPTH: 0` on GitLab."
FETCH = f"Fetch the history with `git fetch --unshallow`. {FETCH_IN_CI}"


class GitError(Exception):
    """The message is git's own first line."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix
        """A sentence with the command that git itself advises, if it advises one."""


def without_git_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environment.items() if name not in _OF_ANOTHER_COMMAND}


def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None, given: bytes = b"") -> bytes:
    environment = without_git_variables(os.environ) | _QUIET | dict(variables or {})
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, input=given, capture_output=True)
    except OSError:
        raise GitError("git is not installed") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace")
        if "No space left on device" in message:
            raise NnperfError(full_disk_message())
        advised = re.search(r"^\s+(git .+)", message, re.M)
        raise GitError(brief(message, lines=1).removeprefix("fatal: "), f"Run: {advised[1]}" if advised else "")
    return done.stdout


class Commit(NamedTuple):
    id: str
    parents: tuple[str, ...]
    date: str
    subject: str

    @classmethod
    def parse(cls, record: str) -> Commit:
        name, parents, date, subject = record.split("\n", 3)
        return cls(name, tuple(parents.split()), date, subject.strip())

    @property
    def short(self) -> str:
        return self.id[:SHORT]


class FileChange(NamedTuple):
    commit: Commit
    path: str
    before: str | None
    after: str | None
    """Objects. For a merge, the first is its first parent's."""
    renamed_from: str | None = None


class TreeEntry(NamedTuple):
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

    def relative(self, path: Path) -> str:
        return path.relative_to(self.top).as_posix()

    def files(self) -> set[str]:
        """The files that are tracked, here or in a submodule, and those that could be added."""
        return {*self._list("ls-files", "--recurse-submodules"), *self._list("ls-files", "-o", "--exclude-standard")}

    def ignored(self) -> list[str]:
        """The paths that git ignores. A folder stands for all that is in it."""
        return [path.rstrip("/") for path in self._list("ls-files", "-o", "-i", "--exclude-standard", "--directory")]

    def would_ignore(self, paths: Collection[str]) -> set[str]:
        """Those of the paths, which need not exist, that git's rules ignore."""
        given = os.fsencode("".join(f"./{path}\0" for path in paths))
        with contextlib.suppress(GitError):  # It fails if there are none.
            options, variables = ("--no-index", "-z", "--stdin"), {"GIT_LITERAL_PATHSPECS": "0"}
            found = git(self.top, "check-ignore", *options, variables=variables, given=given) if paths else b""
            return {path.removeprefix("./") for path in os.fsdecode(found).split("\0")[:-1]}
        return set()

    def changed_since(self, commit: str) -> set[str]:
        """The paths in which the working tree may differ from a commit, without those that git ignores."""
        options = ("--name-only", "--no-renames", "--no-relative", "--no-ext-diff", "--ignore-submodules=none")
        with tempfile.TemporaryDirectory() as folder:  # `git diff` refreshes the index, so it gets a copy.
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(self.top / self._text("rev-parse", "--git-path", "index"), f"{folder}/index")
            quiet = ("-c", _NO_HOOKS, "-c", "core.splitIndex=false")
            variables = {"GIT_INDEX_FILE": f"{folder}/index"}
            output = git(self.top, *quiet, "diff", "-z", *options, commit, "--", variables=variables)
        changed = os.fsdecode(output).split("\0")[:-1]
        return {*changed, *self._list("ls-files", "-o", "--exclude-standard")}

    def entries(self, commit: str) -> list[TreeEntry]:
        rows = (line.split("\t", 1) for line in self._list("ls-tree", "-r", commit))
        return [TreeEntry(path, about.split()[2], about.startswith(_SUBMODULE_MODE)) for about, path in rows]

    def remotes(self) -> list[str]:
        return self._text("remote").split()

    def head(self) -> str | None:
        """The commit of HEAD. None before the first commit."""
        return self._text("rev-list", "--ignore-missing", "-1", "HEAD", "--") or None

    def resolve(self, revision: str) -> str | None:
        """The commit of any name. Only what this returns is handed to git, so no name is taken for an option."""
        with contextlib.suppress(GitError, ValueError):
            named = self._text("rev-parse", "--verify", "--quiet", "--end-of-options", revision)
            if not revision.startswith(("-", "^")):
                return self._text("rev-parse", "--verify", "--quiet", f"{named}^{{commit}}")
        return None

    def merge_base(self, one: str, other: str) -> str | None:
        with contextlib.suppress(GitError):
            return self._text("merge-base", one, other)
        return None

    def commits(self, *selection: str) -> list[Commit]:
        """Newest first."""
        records = self._list("log", "--no-show-signature", f"--format={_COMMIT_FORMAT}", *selection, "--")
        return [Commit.parse(record) for record in records]

    def commit(self, name: str) -> Commit:
        return self.commits("-1", name)[0]

    def messages(self, start: str, since: str) -> str:
        return self._text("log", "--no-show-signature", "--format=%B", start, f"^{since}", "--")

    def changes_to(self, path: str, start: str, since: str | None = None) -> list[FileChange]:
        """Newest first. A merge is among them only if its file is neither parent's."""
        options = ["--no-show-signature", "--topo-order", "--no-renames", "--raw", "--no-abbrev", "--root", "-c"]
        selection = [start, *([f"^{since}"] if since else []), "--", path]
        output = git(self.top, *_PLAIN_LOG, "log", "-z", f"--format={_COMMIT_FORMAT}", *options, *selection)
        # A subject may hold any character but NUL. A raw line starts with a colon, and its path follows it.
        fields, changes, commit = iter(os.fsdecode(output).split("\0")), list[FileChange](), None
        for field in (each.lstrip("\n") for each in fields):
            if not field.startswith(":"):
                commit = Commit.parse(field) if field else commit
                continue
            next(fields)
            blobs = [None if set(each) == {"0"} else each for each in _OBJECT.findall(field)]
            assert commit
            changes.append(FileChange(commit, path, blobs[0], blobs[-1]))
        return changes

    def removed_by(self, commit: Commit) -> dict[str, str]:
        """The object of each file that its first parent had, and it lacks."""
        fields = self._list("diff-tree", "-r", "--no-renames", "--diff-filter=D", commit.parents[0], commit.id)
        return {path: about.split()[2] for about, path in zip(fields[::2], fields[1::2], strict=True)}

    def read(self, objects: Sequence[str]) -> list[bytes | None]:
        """The content of each blob, which is given by its name or as `commit:path`. None for one that is absent."""
        names = os.fsencode("".join(f"{name}\n" for name in objects))
        output, blobs = io.BytesIO(git(self.top, "cat-file", "--batch", given=names)), list[bytes | None]()
        for _ in objects:
            *_, kind, size = output.readline().split()
            content = output.read(int(size) + 1)[:-1] if size.isdigit() else None
            blobs.append(content if kind == b"blob" else None)
        return blobs

    def last_to_change(self, path: str) -> tuple[str, str] | None:
        """The commit, and the file's path in it. One that only moved the file did not change it."""
        start, found = self.head(), None
        while start and (last := self._text("rev-list", "-1", start, "--", path)):
            commit, found, start = self.commit(last), (last, path), None
            blob = self.object_at(last, path)
            if commit.parents and blob and not self.object_at(commit.parents[0], path):
                sources = [each for each, removed in self.removed_by(commit).items() if removed == blob]
                start, path = (commit.parents[0], sources[0]) if sources else (None, path)
        return found

    def object_at(self, commit: str, path: str) -> str | None:
        listed = self._text("ls-tree", commit, "--", path).split()
        return listed[2] if listed else None

    def object_of(self, path: str) -> str:
        """What a file in the working tree would be if it were committed."""
        return self._text("hash-object", "--", path)

    @property
    def is_shallow(self) -> bool:
        return self.own_file("shallow").is_file()

    def is_where_history_is_cut(self, commit: str) -> bool:
        """Whether a shallow clone lacks the commit's parents. It then seems to have added every file."""
        shallow = self.own_file("shallow")
        return shallow.is_file() and commit in shallow.read_text().split()

    def own_file(self, name: str) -> Path:
        return self.top / self._text("rev-parse", "--git-common-dir") / name

    def lfs_file(self, sha256: str) -> Path:
        return self.own_file(f"lfs/objects/{sha256[:2]}/{sha256[2:4]}/{sha256}")

    def without_lfs(self, content: bytes) -> bytes:
        """What a pointer stands for, if that can be had. Anything else is returned as it is."""
        if pointer := LFS_POINTER.fullmatch(content):
            with contextlib.suppress(OSError):
                return self.lfs_file(pointer[1].decode()).read_bytes()
            with contextlib.suppress(GitError):
                return git(self.top, "lfs", "smudge", given=content)
        return content

    def export(self, commit: str, folder: Path, index: Path) -> None:
        """Writes the commit's files as a checkout would, through an index of our own. LFS files stay pointers."""
        options = ["core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"]
        options += ["filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false", _NO_HOOKS]
        options += ["checkout.workers=0", "checkout.thresholdForParallelism=2"]  # A large model is slow to unpack.
        configured = [word for option in options for word in ("-c", option)]
        for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={folder.as_posix()}/"]):
            git(self.top, *configured, *command, variables={"GIT_INDEX_FILE": str(index)})

    def share_history(self, folder: Path, commit: str) -> None:
        """Makes `folder` a repository at `commit` that reads this one's objects, so that its code can ask git."""
        object_format = ["--object-format=sha256"] if len(commit) > _SHA1_DIGITS else []
        git(folder, "init", "--quiet", "--template=", *object_format)
        own, tags = folder / ".git", git(self.top, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
        (own / "objects/info/alternates").write_bytes(os.fsencode(self.own_file("objects").resolve()) + b"\n")
        (own / "packed-refs").write_bytes(tags)
        if self.is_shallow:
            (own / "shallow").write_bytes(self.own_file("shallow").read_bytes())
        (own / "HEAD").write_text(f"{commit}\n")
        git(folder, "-c", _NO_HOOKS, "read-tree", commit)
