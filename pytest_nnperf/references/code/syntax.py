"""The digest of a module's syntax tree, which no comment or layout changes."""

from __future__ import annotations

import ast
import warnings
from functools import lru_cache

from ...core.files import short_digest


@lru_cache(4096)
def digest(source: bytes) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return short_digest(ast.dump(ast.parse(source)).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return short_digest(source)
