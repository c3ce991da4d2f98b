"""pytest's configuration, read without pytest."""

from __future__ import annotations

import configparser
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .files import relative_to
from .settings import settings_file

_SECTIONS = {"pytest.ini": "pytest", ".pytest.ini": "pytest", "tox.ini": "pytest", "setup.cfg": "tool:pytest"}
_CONFIG_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_OWN_FILES = ("nnperf.toml", ".nnperf.toml")
_NAME = r'"?n+[-_]?p(?:er|re)f"?'
_SECTION = re.compile(rf'^[ \t]*\[[ \t]*((?:[\w.:"-]*[.:_-])?{_NAME})(?:\.[^]\n]*)?[ \t]*\]', re.M | re.I)
_DOTTED = re.compile(r"^[ \t]*(?:tool\.)?nnperf(?:\.[\w.]+[ \t]*=|[ \t]*=[ \t]*\{(?!\s*(?:version|git|path)))", re.M)
"""Matches the table written as dotted keys or inline, but not a dependency called nnperf in the same syntax."""


def _up_to_the_repository(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def _sections(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return []
    if text and path.name in _OWN_FILES:
        return ["A setting"]
    dotted = ["tool.nnperf"] if path.suffix == ".toml" and _DOTTED.search(text) else []
    return [f"[{name}]" for name in dict.fromkeys([*_SECTION.findall(text), *dotted])]


def unread_settings(root: Path, test_folders: Iterable[Path] = (), config_file: Path | None = None) -> Iterator[str]:
    """A warning for each ignored nnperf section in `config_file`, or at or above the rootdir and the test folders."""
    used_file = settings_file(root)
    home = relative_to(used_file, root) if used_file else "a pyproject.toml in the rootdir"
    folders = dict.fromkeys(folder for start in (root, *test_folders) for folder in _up_to_the_repository(start))
    paths = [folder / name for folder in folders for name in (*_CONFIG_FILES, *_OWN_FILES)]
    for path in dict.fromkeys([*paths, config_file] if config_file else paths):
        for section in _sections(path):
            if (path, section.replace('"', "")) != (used_file, "[tool.nnperf]"):
                yield f"{section} in {relative_to(path, root)} is not read. Settings go in [tool.nnperf] of {home}."


def _pytest_options(path: Path) -> Mapping[str, Any] | None:
    """The pytest options in a file, or None if the file does not configure pytest."""
    with contextlib.suppress(OSError, ValueError, KeyError, configparser.Error):
        if path.suffix == ".toml":
            import tomli

            data = tomli.loads(path.read_text("utf-8-sig"))
            table = data.get("pytest", {}) if path.name.endswith("pytest.toml") else data["tool"]["pytest"]
            return dict(table.get("ini_options", table))
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(path.read_text("utf-8-sig"))
        return {} if path.name.endswith("pytest.ini") and not parser.sections() else dict(parser[_SECTIONS[path.name]])
    return None


def find_config_file(start: Path) -> Path | None:
    candidates = [folder / name for folder in (start, *start.parents) for name in _CONFIG_FILES]
    configured = (path for path in candidates if _pytest_options(path) is not None)
    return next(configured, None) or settings_file(start)
