"""Finding the baseline that a moved or renamed test had."""

from __future__ import annotations

import ast
import contextlib
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.key_names import named_like
from .baseline.storage import BaselineHeader
from .code.git import GitError, Repository
from .code.revisions import Revisions
from .code.todays_tests import DEFINITIONS

_MIN_SIMILARITY = 0.5
"""The fraction of its lines that a file must keep to count as renamed, as in git."""


def _file(header: BaselineHeader) -> str:
    return header.test.partition("::")[0]


def _within_file(header: BaselineHeader) -> tuple[str, str | None]:
    return header.test.partition("::")[2], header.name


def likeliest_predecessors(
    wanted: BaselineHeader, orphans: Iterable[BaselineHeader], sources: Sources
) -> list[BaselineHeader]:
    """The `orphans` (baselines whose tests are gone) that `wanted` most likely was. A tie returns several."""

    def is_renamed(old: BaselineHeader) -> bool:
        return (_file(old), old.name) == (_file(wanted), wanted.name) and sources.is_same_code(old.test, wanted.test)

    def is_moved(old: BaselineHeader) -> bool:
        return _within_file(old) == _within_file(wanted) and sources.is_same_file(old.test, wanted.test)

    def is_same_model(old: BaselineHeader) -> bool:
        if old.graph_sha256 != wanted.graph_sha256 or named_like(old.inputs, wanted.inputs) != wanted.inputs:
            return False
        # All calls that run no op have one graph, so they must also share their name or their code.
        return wanted.has_ops or _within_file(old) == _within_file(wanted) or is_renamed(old)

    candidates = [old for old in orphans if old.project == wanted.project]
    for rule in (is_moved, is_same_model, is_renamed):  # Its name and its model may have changed at once.
        if matches := list(filter(rule, candidates)):
            break
    return _narrowed(matches, wanted, _within_file, lambda old: old.weights_sha256, _file, lambda old: old.name)


def predecessor(wanted: BaselineHeader, orphans: Iterable[BaselineHeader], sources: Sources) -> BaselineHeader | None:
    """As `likeliest_predecessors`, with None for a tie."""
    candidates = likeliest_predecessors(wanted, orphans, sources)
    return candidates[0] if len(candidates) == 1 else None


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


@dataclass(frozen=True)
class Sources:
    """Compares the code of an old test and a new one. By default, the new one is the working tree's."""

    revisions: Revisions
    old: str | None = None
    """With None, it is the last commit that had the old test."""
    new: str | None = None

    def of(self, test: str) -> bytes:
        """The new version of a test's file."""
        return self.revisions.source_at(self.new, self.revisions.file_of(test))

    def is_same_file(self, old: str, new: str) -> bool:
        """Whether the old test's file was renamed to the new test's. Without git, their file names must be equal."""
        revisions, path = self.revisions, self.revisions.file_of(old)
        before, after = (revisions.rootdir / test.partition("::")[0] for test in (old, new))
        if not self.new and before.exists():
            return False
        if isinstance(repository := revisions.project.repository, Repository) and path:
            with contextlib.suppress(GitError):
                last = None if self.old else repository.last_to_change(path)
                commits = [self.old or "HEAD", *([f"{last[0]}^"] if last else [])]
                if source := next(filter(None, repository.read([f"{commit}:{path}" for commit in commits])), None):
                    lines = source.splitlines(), self.of(new).splitlines()
                    return difflib.SequenceMatcher(None, *lines, autojunk=False).ratio() >= _MIN_SIMILARITY
        return not self.new and before.name == after.name

    def is_same_code(self, old: str, new: str) -> bool:
        """Whether two tests of one file differ only in name. The old one may be long gone, so git is searched back."""
        repository, now = self.revisions.project.repository, _Definition.of(new, self.of(new))
        if not (now and isinstance(repository, Repository)):
            return False
        with contextlib.suppress(GitError):
            changes = repository.changes_to(self.revisions.file_of(new), self.old or "HEAD")
            for version in repository.read([change.after for change in changes if change.after]):
                was = _Definition.of(old, version)
                # Under the same `ids`, another id stands for other parameters.
                if was and (was.parameters == now.parameters or (was.code, was.ids) != (now.code, now.ids)):
                    return was.code == now.code
        return False
