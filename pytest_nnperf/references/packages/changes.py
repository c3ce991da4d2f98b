"""How an interpreter's packages differ from the recorded ones."""

from __future__ import annotations

import importlib.machinery
import re
from collections.abc import Iterator, Mapping

from ..baseline.document import Environment
from ..reproduction import Change
from .installed import Installed

PYTHON, NOT_INSTALLED = "Python", "not installed"
_HARDWARE_LABEL = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)\b\S*")
"""As in torch 2.8.0+cpu. A laptop and a runner often have different builds of one release."""


def release_of(version: str) -> str:
    return _HARDWARE_LABEL.sub("", version)


def _has_same_builds(recorded: Environment, installed: Installed) -> bool:
    """Whether it is the same kind of machine. Another kind needs other packages, so one that is absent is no change."""
    return recorded.platform == installed.platform and all(
        _HARDWARE_LABEL.findall(then) == _HARDWARE_LABEL.findall(installed.version(name) or then)
        for name, then in recorded.packages.items()
    )


def among(versions: Mapping[str, str], recorded: Environment, installed: Installed) -> Iterator[Change]:
    for name, then in versions.items():
        now = installed.version(name)
        if release_of(then) != release_of(now) if now else _has_same_builds(recorded, installed):
            yield Change(name, then, now or NOT_INSTALLED)


def since(recorded: Environment, installed: Installed) -> list[Change]:
    """Python first, then the packages that the test used, and last the modules that it once failed to import."""
    changes = (
        [Change(PYTHON, recorded.python, installed.python)] if recorded.python not in ("", installed.python) else []
    )
    changes += among(recorded.packages, recorded, installed)
    sites = [folder for folder in installed.path if folder.endswith("-packages")]
    found = (name for name in recorded.missing if importlib.machinery.PathFinder.find_spec(name, sites))
    return changes + [Change(name, NOT_INSTALLED, installed.version(name) or "installed") for name in found]
