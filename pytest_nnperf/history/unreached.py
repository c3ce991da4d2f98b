"""The functions that a pull request changed, and that no measured test ran. A green check says nothing about them."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence

from ..references.code.revisions import Revisions
from ..subjects.runners import SideSpec


def _functions(body: Sequence[ast.stmt], prefix: str = "") -> Iterator[tuple[str, int, str]]:
    """The name, the first line and the code of each function and method. One inside another is part of that."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
            yield prefix + node.name, min(each.lineno for each in (node, *node.decorator_list)), ast.dump(node)


def unreached_functions(revisions: Revisions, commit: str, spec: SideSpec) -> Iterator[str]:
    project, of_tests = revisions.project, revisions.todays_tests(commit, spec)
    ran = {(project.relative(file), line) for file, line in revisions.used.functions}
    for path in sorted(each for each in revisions.edits_since(commit) if each.endswith(".py") and each not in of_tests):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            before = {(name, code) for name, _, code in _functions(ast.parse(revisions.source_at(commit, path)).body)}
            for name, line, code in _functions(ast.parse(project.tree.source(path)).body):
                if (name, code) not in before and (path, line) not in ran:
                    yield f"{name} ({path}:{line})"
