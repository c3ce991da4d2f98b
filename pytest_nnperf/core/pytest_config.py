"""pytest's configuration, read without pytest."""

from __future__ import annotations

import configparser
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SECTIONS = {"pytest.ini": "pytest", ".pytest.ini": "pytest", "tox.ini": "pytest", "setup.cfg": "tool:pytest"}
_CONFIG_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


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
    return next(configured, None) or next(
        (path for path in candidates if path.name == "pyproject.toml" and path.is_file()), None
    )
