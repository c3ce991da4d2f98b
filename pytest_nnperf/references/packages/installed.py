"""The distributions that an interpreter has, which of them a test has used, and how they differ from recorded ones."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib import metadata

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ...core.errors import NnperfError, brief
from ...core.files import digest, walk
from ..baseline.document import Environment
from ..code.project import installed_from
from ..reproduction import NOT_INSTALLED, Change

_BUILDS = ("gpu", "cuda", "directml", "openvino", "qnn", "webgpu", "rocm", "migraphx")
"""onnxruntime and its genai library come under several names, one for each kind of hardware."""
_RUNNER = re.compile(r"pytest($|-)")
_DESCRIBE = (
    "import json, sys, sysconfig;"
    "print(json.dumps(['%d.%d' % sys.version_info[:2], sysconfig.get_platform(), list(filter(None, sys.path))]))"
)
PYTHON = "Python"
_HARDWARE_LABEL = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)\b\S*")
"""As in torch 2.8.0+cpu. A laptop and a runner often have different builds of one release."""


def release_of(version: str) -> str:
    return _HARDWARE_LABEL.sub("", version)


def label_of(version: str) -> str:
    return label[0] if (label := _HARDWARE_LABEL.search(version)) else ""


def in_build_of(version: str, installed: str) -> str:
    """The same release, built for the hardware that the installed version is for."""
    release = release_of(version)
    return release if "+" in release or " " in release else release + label_of(installed)


def is_met(pin: str, installed: str) -> bool:
    """As for pip, 2.8 is met by 2.8.0+cpu. A pin to a URL is met by whatever came from one."""
    with contextlib.suppress(InvalidVersion):
        version = Version(installed.partition(" (")[0])
        return Version(pin) in (version, Version(version.public))
    return " (path" in pin and " (path" in installed


def package_key(name: str) -> str:
    """A distribution's name in a baseline and among the pins."""
    family, _, build = (normal := canonicalize_name(name)).rpartition("-")
    return family if family.startswith("onnxruntime") and build in _BUILDS else normal


@lru_cache(1024)
def _name(distribution: metadata.Distribution) -> str:
    return distribution.metadata["Name"] or ""


def _files(distribution: metadata.Distribution) -> list[str]:
    """Its files from the site folder, or its top-level modules if it has no list of files."""
    if record := distribution.read_text("RECORD"):
        return [line.rsplit(",", 2)[0].strip('"') for line in record.splitlines()]
    return (distribution.read_text("top_level.txt") or "").split()


def _version(distribution: metadata.Distribution) -> str:
    """Its version, with its source in brackets if that is no index. Such a version alone does not identify it."""
    if (distribution.read_text("INSTALLER") or "").strip() == "conda":
        return f"{distribution.version} (conda)"
    if not distribution.read_text("direct_url.json"):
        return distribution.version
    if source := installed_from(distribution, only_editable=True):
        contents = [digest(source / path) for path in sorted(walk(source)) if path.endswith(".py")]
    else:
        lines = (distribution.read_text("RECORD") or "").splitlines()
        contents = sorted(line for line in lines if not re.search(r"^\.\.|\.dist-info/|\.pyc,", line))
    return f"{distribution.version} (path or URL {hashlib.sha256(repr(contents).encode()).hexdigest()[:8]})"


@dataclass
class Installed:
    """What one interpreter can import."""

    executable: str
    python: str
    platform: str
    path: list[str]
    _versions: dict[str, str | None] = field(default_factory=dict)
    _required_by: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def here(cls) -> Installed:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return cls(sys.executable, version, sysconfig.get_platform(), list(sys.path))

    @classmethod
    def of(cls, python: str) -> Installed:
        """What the interpreter `baseline_python` has. Raises NnperfError if it does not run."""
        executable = os.path.abspath(shutil.which(python) or python)
        variables = {name: text for name, text in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        try:
            done = subprocess.run([executable, "-c", _DESCRIBE], env=variables, capture_output=True, text=True)
            return cls(executable, *json.loads(done.stdout.splitlines()[-1]))
        except (OSError, LookupError, ValueError, TypeError) as error:
            cause = error.strerror if isinstance(error, OSError) else brief(done.stderr or "it is not a Python")
        raise NnperfError(
            f"baseline_python {python!r} cannot be used: {cause}. Name the python of an environment with old packages."
        )

    def _find(self, name: str) -> metadata.Distribution | None:
        builds = (f"{name}-{build}" for build in _BUILDS if name.startswith("onnxruntime"))
        found = (
            each for alias in (*builds, name) if alias for each in metadata.distributions(name=alias, path=self.path)
        )
        return next(found, None)

    def version(self, name: str) -> str | None:
        if name not in self._versions:
            self._versions[name] = _version(found) if (found := self._find(name)) else None
        return self._versions[name]

    def name_on_the_index(self, name: str) -> str:
        """The name under which to install it: that of the build which is here."""
        return canonicalize_name(_name(found)) if (found := self._find(name)) else name

    def modules(self, name: str) -> set[str]:
        """The top-level modules of a distribution."""
        found = self._find(name)
        tops = {re.split(r"[/.]", path)[0] for path in (_files(found) if found else ())}
        return set(filter(str.isidentifier, tops)) - {"__pycache__"}

    def _of(self, names: Iterable[str]) -> dict[str, str]:
        return {name: version for name in sorted(names) if (version := self.version(name))}

    def environment_of_graph(self, names: Iterable[str]) -> Environment:
        return Environment(self.platform, self._of(names))

    @cached_property
    def _owners(self) -> dict[str, metadata.Distribution]:
        """The distribution of each installed file, and of each folder that stands for all files in it."""
        owners: dict[str, metadata.Distribution] = {}
        for each in reversed(list(metadata.distributions(path=self.path))):
            site = str(each.locate_file(""))
            sites, files = {site, os.path.realpath(site)}, [path.replace("/", os.sep) for path in _files(each)]
            owners |= {
                f"{folder}{os.sep}{path}": each for folder in sites for path in files if ".dist-info" not in path
            }
            if source := installed_from(each, only_editable=True):
                owners[str(source)] = each
        return owners

    def _owning(self, files: Iterable[str]) -> set[str]:
        def owner(path: str) -> metadata.Distribution | None:
            while not (found := self._owners.get(path) or self._owners.get(path.removesuffix(".py"))):
                path, name = os.path.split(path)
                if not name or name.endswith("-packages"):
                    break
            return found

        return {package_key(_name(each)) for each in set(filter(None, map(owner, files)))}

    def _requirements(self, name: str) -> Iterator[str]:
        from packaging.requirements import InvalidRequirement, Requirement

        for text in (found.requires if (found := self._find(name)) else None) or ():
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                continue
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                yield package_key(requirement.name)

    def _with_requirements(self, names: Collection[str], *, of_runner: bool = False) -> set[str]:
        found = [name for name in names if of_runner or not _RUNNER.match(name)]
        for name in found:
            if name not in self._required_by:
                self._required_by[name] = list(self._requirements(name))
            found += (x for x in self._required_by[name] if x not in found and (of_runner or not _RUNNER.match(x)))
        return set(found)

    @cached_property
    def _of_the_runner(self) -> set[str]:
        """What a worker imports whatever its test does: pytest, its plugins, and their requirements."""
        plugins = {package_key(_name(each.dist)) for each in metadata.entry_points(group="pytest11") if each.dist}
        return self._with_requirements({"pytest", "pytest-nnperf", *plugins}, of_runner=True)

    def environment_of_call(
        self, used: Iterable[str], imported: Iterable[str], libraries: Iterable[str], missing: Iterable[str]
    ) -> Environment:
        """`used` has the files of the packages that a test led to, and `imported` those that the project names.

        `libraries` are the shared ones of its whole session. Each counts if one of those packages requires it.
        """
        named = self._owning(imported)
        needed = self._with_requirements((self._owning(used) - self._of_the_runner) | named)
        loaded = self._owning([*used, *libraries]) | named
        packages, requirements = self._of(needed & loaded), self._of(needed - loaded)
        return Environment(self.platform, packages, self.python, requirements, tuple(sorted(missing)))


def _has_same_builds(recorded: Environment, installed: Installed) -> bool:
    """Whether it is the same kind of machine. Another kind needs other packages, so one that is absent is no change."""
    return recorded.platform == installed.platform and all(
        label_of(then) == label_of(installed.version(name) or then) for name, then in recorded.packages.items()
    )


def changes_among(versions: Mapping[str, str], recorded: Environment, installed: Installed) -> Iterator[Change]:
    for name, then in versions.items():
        now = installed.version(name)
        if release_of(then) != release_of(now) if now else _has_same_builds(recorded, installed):
            yield Change(name, in_build_of(then, now or then), now or NOT_INSTALLED)


def changes_since(recorded: Environment, installed: Installed) -> list[Change]:
    """Python first, then the packages that the test used, and last the modules that it once failed to import."""
    changes = [] if recorded.python in ("", installed.python) else [Change(PYTHON, recorded.python, installed.python)]
    changes += changes_among(recorded.packages, recorded, installed)
    sites = [folder for folder in installed.path if folder.endswith("-packages")]
    importable = (name for name in recorded.missing if importlib.machinery.PathFinder.find_spec(name, sites))
    return changes + [Change(name, NOT_INSTALLED, installed.version(name) or "installed") for name in importable]
