"""Whose code a file holds."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import sys
from enum import Enum, auto
from functools import cache, lru_cache

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = (os.path.dirname(ast.__file__) + os.sep, os.path.join(sys.base_exec_prefix, "DLLs", ""))
"""Where the standard library is imported from. Under Homebrew, `sysconfig` gives another path to it, through a link.

Windows keeps its native modules in the second folder.
"""
_INSTALLED = tuple(f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_FRAMEWORKS = tuple(
    f"{folder}{name}{os.sep}" for folder in _INSTALLED for name in ("torch", "onnxruntime", "jax", "jaxlib", "flax")
)


class Owner(Enum):
    PROJECT = auto()
    LIBRARY = auto()
    FRAMEWORK = auto()
    """torch, onnxruntime, JAX and Flax, whose work is reported by op."""
    PYTHON = auto()
    PLUGIN = auto()


@cache
def owner_of(file: str) -> Owner:
    if file.startswith(_OURS):
        return Owner.PLUGIN
    if any(part in file for part in _FRAMEWORKS):
        return Owner.FRAMEWORK
    if any(part in file for part in _INSTALLED):
        return Owner.LIBRARY
    return Owner.PYTHON if file.startswith((*_STANDARD, "<frozen")) else Owner.PROJECT


def module_files() -> dict[str, str]:
    """The file of each imported module. It does not wake a module that loads on first use."""
    return _module_files(len(sys.modules), next(reversed(sys.modules.copy())))


@lru_cache(maxsize=1)
def _module_files(count: int, last: str) -> dict[str, str]:
    """The arguments only renew the cache after an import."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def place_of(name: str) -> str | None:
    """Where importing a top-level module would lead, without importing it."""
    with contextlib.suppress(ImportError, ValueError):
        return getattr(importlib.util.find_spec(name), "origin", None)
    return None
