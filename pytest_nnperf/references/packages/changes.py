"""How an interpreter's packages differ from the recorded ones."""

from __future__ import annotations

import contextlib
import importlib.machinery
import re
from collections.abc import Iterator, Mapping

from packaging.version import InvalidVersion, Version

from ..baseline.document import Environment
from ..reproduction import NOT_INSTALLED, Change
from .installed import Installed

PYTHON = "Python"
_HARDWARE_LABEL = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)\b\S*")
"""As in torch 2.8.0+cpu. A laptop and a runner often have different builds of one release."""


def release_of(version: str) -> str:
    return _HARDWARE_LABEL.sub("", version)


def label_of(version: str) -> str:
    return found[0] if (found := _HARDWARE_LABEL.search(version)) else ""


def in_build_of(version: str, installed: str) -> str:
    """The same release, built for the hardware that the installed version is for."""
    release = release_of(version)
    return release if "+" in release or " " in release else release + label_of(installed)


def is_met(pin: str, installed: str) -> bool:
    """As for pip, 2.8 is met by 2.8.0+cpu. A pin to a URL is met by whatever came from one."""
    with contextlib.suppress(InvalidVersion):
        found = Version(installed.partition(" (")[0])
        return Version(pin) in (found, Version(found.public))
    return " (path" in pin and " (path" in installed


def _has_same_builds(recorded: Environment, installed: Installed) -> bool:
    """Whether it is the same kind of machine. Another kind needs other packages, so one that is absent is no change."""
    return recorded.platform == installed.platform and all(
        label_of(then) == label_of(installed.version(name) or then) for name, then in recorded.packages.items()
    )


def among(versions: Mapping[str, str], recorded: Environment, installed: Installed) -> Iterator[Change]:
    for name, then in versions.items():
        now = installed.version(name)
        if release_of(then) != release_of(now) if now else _has_same_builds(recorded, installed):
            yield Change(name, in_build_of(then, now or then), now or NOT_INSTALLED)


def since(recorded: Environment, installed: Installed) -> list[Change]:
    """Python first, then the packages that the test used, and last the modules that it once failed to import."""
    changes = (
        [Change(PYTHON, recorded.python, installed.python)] if recorded.python not in ("", installed.python) else []
    )
    changes += among(recorded.packages, recorded, installed)
    sites = [folder for folder in installed.path if folder.endswith("-packages")]
    found = (name for name in recorded.missing if importlib.machinery.PathFinder.find_spec(name, sites))
    return changes + [Change(name, NOT_INSTALLED, installed.version(name) or "installed") for name in found]
