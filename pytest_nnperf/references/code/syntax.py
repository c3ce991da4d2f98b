"""Digests of a module's syntax tree, which no comment or layout changes."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Collection, Iterator
from functools import lru_cache

from ...core.files import short_digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_UNPARSED = (SyntaxError, ValueError, RecursionError)


def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    """Each function with its qualified name, which several may share."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        if not isinstance(child, ast.expr):
            is_scope = isinstance(child, _Function | ast.ClassDef)
            yield from _functions(child, f"{prefix}{getattr(child, 'name', '')}." if is_scope else prefix)


def functions_at(source: bytes, lines: Collection[int]) -> tuple[str, ...] | None:
    """The names of the functions whose code starts at those lines. None if the source cannot be parsed."""
    try:
        found = _functions(_parse(source))
        return tuple(sorted({name for name, x in found if any(y.lineno in lines for y in (x, *x.decorator_list[:1]))}))
    except _UNPARSED:
        return None


@lru_cache(4096)
def digest(source: bytes, functions: tuple[str, ...] | None = None) -> str:
    """With `functions`, the bodies of all others are left out. Their decorators, defaults and docstrings stay."""
    try:
        module = _parse(source)
        for name, function in () if functions is None else list(_functions(module)):
            if name not in (functions or ()):
                function.body = function.body[:1] if ast.get_docstring(function) is not None else []
        return short_digest(ast.dump(module).encode(errors="backslashreplace"))
    except _UNPARSED:
        return short_digest(source)
