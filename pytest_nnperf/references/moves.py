"""Finding the baseline that a moved or renamed test had."""

from __future__ import annotations

import ast
import contextlib
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from ..core.key_names import named_like
from .baseline.storage import BaselineHeader
from .code.git import GitError, Repository
from .code.project import Project

_MIN_SIMILARITY = 0.5
"""The fraction of its lines that a file must keep to count as renamed, as in git."""
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _file(each: BaselineHeader) -> str:
    return each.test.partition("::")[0]


def _within_file(each: BaselineHeader) -> tuple[str, str | None]:
    return each.test.partition("::")[2], each.name


class Sources(Protocol):
    """Compares the source files of an old test and a new one."""

    def is_same_file(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        """Whether the old test's file was renamed to the new test's."""

    def is_same_code(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        """Whether two tests of one file differ only in name."""


def likeliest_predecessors(
    wanted: BaselineHeader, orphans: Iterable[BaselineHeader], sources: Sources
) -> list[BaselineHeader]:
    """The `orphans` (baselines whose tests are gone) that `wanted` most likely was. A tie returns several."""

    def is_same_model(each: BaselineHeader) -> bool:
        if each.graph_sha256 != wanted.graph_sha256 or named_like(each.inputs, wanted.inputs) != wanted.inputs:
            return False
        # All calls that run no op have one graph, so they must also share their name or their code.
        if wanted.has_ops or _within_file(each) == _within_file(wanted):
            return True
        return (_file(each), each.name) == (_file(wanted), wanted.name) and sources.is_same_code(each, wanted)

    candidates = [each for each in orphans if each.project == wanted.project]
    same_name = (each for each in candidates if _within_file(each) == _within_file(wanted))
    found = [each for each in same_name if sources.is_same_file(each, wanted)]
    found = found or list(filter(is_same_model, candidates))
    if not found:  # Its name and its model may have changed at once.
        neighbours = (each for each in candidates if (_file(each), each.name) == (_file(wanted), wanted.name))
        found = [each for each in neighbours if sources.is_same_code(each, wanted)]
    return _narrowed(found, wanted, _within_file, lambda each: each.weights_sha256, _file, lambda each: each.name)


def only_model(
    wanted: BaselineHeader, olds: Iterable[BaselineHeader], news: Iterable[BaselineHeader]
) -> BaselineHeader | None:
    """The baseline of the test's only old model, if that model is gone and `wanted` has replaced it."""
    before, after = ([each for each in side if each.test == wanted.test] for side in (olds, news))
    if len(before) != 1 or any(each.name == before[0].name for each in after):
        return None
    successors = _narrowed(after, before[0], lambda each: each.graph_sha256, lambda each: each.inputs)
    return before[0] if wanted in successors else None


def note(revision: str, title: str) -> str:
    return f"At {revision} it was {title}, and it is judged against that."


def _narrowed(
    found: list[BaselineHeader], like: BaselineHeader, *keys: Callable[[BaselineHeader], object]
) -> list[BaselineHeader]:
    for key in keys:
        found = [each for each in found if key(each) == key(like)] or found
    return found


def _are_similar(old: bytes | None, new: bytes | None) -> bool:
    if old is None or new is None:
        return False
    return difflib.SequenceMatcher(None, old.splitlines(), new.splitlines(), autojunk=False).ratio() >= _MIN_SIMILARITY


@dataclass(frozen=True)
class _Definition:
    """A test's code, without its name."""

    code: str
    """The dump of its syntax tree, without the `id` and `ids` arguments of its decorators."""
    ids: list[str]
    parameters: str
    """The parameter id of this test."""

    @classmethod
    def of(cls, test: str, source: bytes | None) -> _Definition | None:
        """Finds the test's definition in `source`. For an inherited method, it takes the class's definition."""
        path, _, parameters = test.partition("::")[2].partition("[")
        names, node = path.split("::"), None
        try:
            body = ast.parse(source or b"").body
        except (SyntaxError, ValueError, RecursionError):
            return None
        while names and (named := [each for each in body if isinstance(each, DEFINITIONS) and each.name == names[0]]):
            node, body, names = named[-1], named[-1].body, names[1:]
        if node is None:
            return None
        node.name, ids = "::".join(names), []
        for call in (each for top in node.decorator_list for each in ast.walk(top) if isinstance(each, ast.Call)):
            ids += [ast.dump(each) for each in call.keywords if each.arg in ("id", "ids")]
            call.keywords = [each for each in call.keywords if each.arg not in ("id", "ids")]
        return cls(ast.dump(node), ids, parameters)


def is_defined(test: str, source: bytes | None) -> bool:
    """Whether a test file has the function of this test."""
    return _Definition.of(test, source) is not None


def earlier_names(test: str, old_source: bytes | None, new_source: bytes | None) -> list[str]:
    """The tests that only the old version of a file has, and that differ from `test` in nothing but their name."""
    head, bracket, parameters = test.partition("[")
    prefix, now = head.rpartition("::")[0], _Definition.of(test, new_source)
    functions = dict.fromkeys(re.findall(rb"\bdef +(\w+)", old_source or b""))
    tests = (f"{prefix}::{function.decode()}{bracket}{parameters}" for function in functions)
    gone = (each for each in tests if not is_defined(each, new_source))
    return [each for each in gone if now and (was := _Definition.of(each, old_source)) and was.code == now.code]


def _has_same_code(
    old: BaselineHeader, new: BaselineHeader, source: bytes | None, repository: Repository, path: str, start: str
) -> bool:
    """Whether two tests have the same code. The old one may be long gone, so git is searched back from `start`."""
    if (now := _Definition.of(new.test, source)) is None:
        return False
    for version in repository.read([each.after for each in repository.changes_to(path, start) if each.after]):
        was = _Definition.of(old.test, version)
        # Under the same `ids`, another id stands for other parameters.
        if was and (was.parameters == now.parameters or (was.code, was.ids) != (now.code, now.ids)):
            return was.code == now.code
    return False


@dataclass(frozen=True)
class TwoCommits:
    repository: Repository
    root: str
    """The rootdir, relative to the top of the repository."""
    old: str
    new: str

    def _path(self, each: BaselineHeader) -> str:
        return str(PurePosixPath(self.root, _file(each)))

    def is_same_file(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        return _are_similar(*self.repository.read([f"{self.old}:{self._path(old)}", f"{self.new}:{self._path(new)}"]))

    def is_same_code(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        (source,) = self.repository.read([f"{self.new}:{self._path(new)}"])
        return _has_same_code(old, new, source, self.repository, self._path(new), self.old)


@dataclass(frozen=True)
class WorkingTree:
    """Reads the new test from the working tree, and the old one from `commit` or else the last commit that had it."""

    project: Project
    root: Path
    commit: str | None = None

    def is_same_file(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        """Whether the old file is gone and the new one is similar. Without git, their file names must be equal."""
        repository, old_path = self.project.repository, self.project.relative(self.root / _file(old))
        if (self.root / _file(old)).exists():
            return False
        if isinstance(repository, Repository) and old_path:
            with contextlib.suppress(GitError, OSError):
                last = repository.last_to_change(old_path)
                places = [self.commit] if self.commit else ["HEAD", *([f"{last[0]}^"] if last else [])]
                if source := next(filter(None, repository.read([f"{each}:{old_path}" for each in places])), None):
                    return _are_similar(source, (self.root / _file(new)).read_bytes())
        return PurePosixPath(_file(old)).name == PurePosixPath(_file(new)).name

    def is_same_code(self, old: BaselineHeader, new: BaselineHeader) -> bool:
        repository, file = self.project.repository, self.root / _file(new)
        if isinstance(repository, Repository) and (path := self.project.relative(file)):
            with contextlib.suppress(GitError, OSError):
                return _has_same_code(old, new, file.read_bytes(), repository, path, self.commit or "HEAD")
        return False
