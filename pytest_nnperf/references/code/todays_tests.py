"""Which files go with today's tests to an old commit, and which of their edits a test sees."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from ...subjects.runners import SideSpec
from .project import Project

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TEST_MODULE = re.compile(r"conftest\.py|test_.*\.py|.*_test\.py")
_TEST_FOLDER = re.compile(r"(\w+[-_])?(tests?|testing|bench|benchmarks?|perf|performance)([-_]\w+)?", re.IGNORECASE)
_RUN_BY_PYTEST = ("pytest_", "setup", "teardown", "setUp", "tearDown")


def among(paths: Iterable[str], project: Project, spec: SideSpec) -> frozenset[str]:
    """The test modules, each conftest.py, pytest's config file, and whatever lies in a folder that is for tests."""
    own = {project.relative(os.path.join(spec.launch.root, file)) or "" for file in spec.files}
    folders = {
        folder
        for file in own
        for folder in PurePosixPath(file).parents
        if _TEST_FOLDER.fullmatch(folder.name) and not (project.top / folder / "pyproject.toml").exists()
    }
    own.add(project.relative(spec.launch.config_file or os.devnull) or "")
    return frozenset(
        path
        for path in paths
        if path in own or _TEST_MODULE.fullmatch(Path(path).name) or not folders.isdisjoint(PurePosixPath(path).parents)
    )


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, DEFINITIONS):
        aliases = (each for top in statement.decorator_list for each in ast.walk(top) if isinstance(each, ast.keyword))
        return {statement.name, *(getattr(each.value, "value", "") for each in aliases if each.arg == "name")}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names}
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    return {each.id for each in targets if isinstance(each, ast.Name) and not isinstance(statement, ast.For)}


def _mentioned_by(statement: ast.AST) -> set[str]:
    """A fixture is asked for by an argument or by a string."""
    nodes = (each for each in ast.walk(statement) if not isinstance(getattr(each, "ctx", None), ast.Store))
    names = (getattr(each, "id", None) or getattr(each, "arg", None) or getattr(each, "value", None) for each in nodes)
    return {name for name in names if isinstance(name, str)}


def _split(statement: ast.stmt) -> Iterator[ast.stmt]:
    """Each name of an import stands by itself, and so does each test of a class. A docstring does nothing."""
    if isinstance(statement, ast.ImportFrom):
        yield from (ast.ImportFrom(statement.module, [each], statement.level) for each in statement.names)
    elif isinstance(statement, ast.Import):
        yield from (ast.Import([each]) for each in statement.names)
    elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
        if isinstance(statement, ast.ClassDef):
            tests = [each for each in statement.body if getattr(each, "name", "").startswith("test")]
            statement.body = [each for each in statement.body if each not in tests]
            yield from tests
        yield statement


@lru_cache(256)
def _statements(source: bytes) -> list[tuple[str, set[str], set[str]]]:
    """Each statement's code, the names that make it count, and those that it mentions. With none, it always counts."""
    statements = [each for top in ast.parse(source).body for each in _split(top)]
    mentions = list(map(_mentioned_by, statements))
    mentioned, found = set[str]().union(*mentions), []
    for statement, own in zip(statements, mentions, strict=True):
        names = _bound_by(statement)
        if isinstance(statement, DEFINITIONS):
            is_always_run = "autouse" in own or statement.name.startswith(_RUN_BY_PYTEST)
        else:
            is_always_run = names.isdisjoint(mentioned)  # It can only be there for its effect.
        found.append((ast.dump(statement), set() if is_always_run else names, own))
    return found


def _reached(source: bytes, names: Collection[str]) -> list[str]:
    statements, wanted, reached = _statements(source), set(names), set[int]()
    while new := [at for at, (_, own, _) in enumerate(statements) if at not in reached and (not own or own & wanted)]:
        reached.update(new)
        wanted.update(*(statements[at][2] for at in new))
    return [statements[at][0] for at in sorted(reached)]


def differs_for(names: Collection[str], old: bytes, new: bytes) -> bool:
    """Whether a test module or a conftest.py differs in what a test reaches. `names` are its own and its fixtures'."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return _reached(old, names) != _reached(new, names)
    return True


def differs_in_settings(old: bytes, new: bytes) -> bool:
    """Whether two versions of a config file differ for pytest or for this plugin."""
    import tomli

    with contextlib.suppress(ValueError, AttributeError):
        before, after = (tomli.loads(each.decode("utf-8-sig")) for each in (old, new))
        return any(
            before.get("tool", before).get(name) != after.get("tool", after).get(name) for name in ("pytest", "nnperf")
        )
    return True
