"""The versions that a change gives its own job, and that no installer of ours can put back.

They are those of Python, of the base image and of conda packages. Nothing says which files set up the running job. So
a line counts only if today's value matches its new version, and does not match the version that it replaced.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping

from ..code.revisions import Revisions
from ..reproduction import NAME_A_PYTHON, Change, Reproduction
from .installed import PYTHON, Installed, package_key
from .variables import is_of_this_workflow

_FILES = re.compile(
    r"(^|/)((Docker|Container)file[^/]*|\.python-version|(pixi|conda-[^/]*)\.lock)$|\.(dockerfile|ya?ml)$", re.I
)
_PYTHON_LINE = re.compile(r"""(?:python-version|PYTHON_VERSION)["']? *[:=](.*(?:\n *- *["']?\d.*)*)""")
_IMAGE = re.compile(r"""(?:^ *FROM +(?:--\S+ +)*|\b(?:image|container): *["']?)([^\s@]+)""", re.M | re.I)
_SYSTEM = re.compile(r"(?:alpine|debian|ubuntu)[:-]?[\d.]*|buster|bullseye|bookworm|trixie|jammy|noble")
_CONDA_SPEC = re.compile(r"""^ *- *["']?(?:\S+::)?([\w.-]+)(?:\[.*\])?(?: *==? *| +)(\d[\w.]*)""", re.M)
_CONDA_SYSTEM = {"darwin": "osx", "win32": "win"}.get(sys.platform, sys.platform)
_CONDA_URL = re.compile(rf"/(?:noarch|{_CONDA_SYSTEM}-\w+)/([\w.-]+)-([\w.]+)-\w+\.(?:conda|tar\.bz2)")
_WHEEL_URL = re.compile(r"(?:pypi|url): \S+/([\w.]+)-([\w.]+)\S*\.whl")
_NAMES = {"python": PYTHON, "pytorch": "torch", "pytorch-cpu": "torch", "pytorch-gpu": "torch"}
_SYSTEM_NAME = "the base image"
_ON_ITS_OWN = "No old side can have the old image. To measure the rest, change it in a pull request of its own."


def _name(written: str) -> str:
    return _NAMES.get(written) or package_key(written)


def _versions(path: str, text: str, *, has_conda: bool) -> Iterator[tuple[str, str, int]]:
    """The name, the version and the offset of each thing that a file declares."""
    if path.endswith(".python-version"):
        yield from ((PYTHON, match[0], match.start()) for match in re.finditer(r"\d+\.[\d.]+", text))
    for line in _PYTHON_LINE.finditer(text):
        yield from ((PYTHON, version, line.start()) for version in re.findall(r"\d+\.[\d.]+", line[1]))
    for image in _IMAGE.finditer(text):
        yield from ((_SYSTEM_NAME, system, image.start()) for system in _SYSTEM.findall(image[1]))
        for name, version in re.findall(r"([a-z]+):?(\d+\.[\d.]+)", image[1]):
            yield _name(name), version, image.start()
    is_environment_file = re.search("^dependencies:", text, re.M)
    for pattern in ((_CONDA_SPEC,) if is_environment_file else (_CONDA_URL, _WHEEL_URL)) if has_conda else ():
        yield from ((_name(match[1]), match[2], match.start()) for match in pattern.finditer(text))


def _of_this_job(path: str, text: str, environment: Mapping[str, str]) -> str:
    """The text without comments, a workflow's other jobs or pixi's other environments. Lines keep their numbers."""
    if not is_of_this_workflow(path, text, environment):
        return ""
    text = re.sub(r"(?m)(^|[ \t])#.*", "", text)
    key, variable = ("environments", "PIXI_ENVIRONMENT_NAME") if path.endswith("pixi.lock") else ("jobs", "GITHUB_JOB")
    head, heading, jobs = text.partition(f"\n{key}:")
    job = re.search(rf"^( +){re.escape(environment.get(variable, ''))}:.*(\n\1 .*|\n *$)*", jobs, re.M)
    return head + heading + "\n" * jobs.count("\n", 0, job.start()) + job[0] if job else text


def _matches(written: str, *values: str) -> bool:
    """Whether a version agrees with one of the values as far as both go, as 3.12 does with 3.12.4."""
    parts, *others = (re.findall(r"[a-z]+|\d+", text) for text in (written, *filter(None, values)))
    return any(parts[: len(other)] == other[: len(parts)] for other in others)


def running(packages: Mapping[str, str], environment: Mapping[str, str], *, is_call: bool) -> dict[str, list[str]]:
    """Today's values of each name that a test depends on. A graph's speed does not depend on Python."""
    values = {name: [version] for name, version in packages.items()}
    values |= {PYTHON: [platform.python_version()] * is_call, "cuda": [environment.get("CUDA_VERSION", "")]}
    with contextlib.suppress(OSError, KeyError):
        system = platform.freedesktop_os_release()
        values[_SYSTEM_NAME] = [system["ID"] + system["VERSION_ID"], system.get("VERSION_CODENAME", "")]
    return values


class Toolchain:
    """The declared versions that have changed since a commit."""

    def __init__(self, revisions: Revisions, commit: str) -> None:
        paths = sorted(filter(_FILES.search, revisions.edits_since(commit)))
        has_conda = os.path.isdir(os.path.join(sys.base_prefix, "conda-meta"))
        before, after = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._lines: dict[tuple[str, str], tuple[str, int]] = {}
        for path in paths:
            old, new = (_of_this_job(path, revisions.text(at, path), revisions.environment) for at in (commit, None))
            before.update((name, version) for name, version, _ in _versions(path, old, has_conda=has_conda))
            for name, version, offset in _versions(path, new, has_conda=has_conda):
                after[name, version] += 1
                self._lines.setdefault((name, version), (path, 1 + new.count("\n", 0, offset)))
        self._removed, self._added = before - after, after - before

    def changes(self, today: Mapping[str, list[str]], other: Installed | None) -> Reproduction:
        """`today` is what `running` gives, and `other` is the interpreter `baseline_python`."""
        changed, lacking, fixes = list[Change](), list[Change](), list[str]()
        for name, values in today.items():
            olds = [version for declared, version in self._removed if declared == name]
            news = [version for declared, version in self._added if declared == name and _matches(version, *values)]
            if not (olds and news) or any(_matches(old, *values) for old in olds):
                continue
            path, line = self._lines[name, news[0]]
            changed.append(Change(name, " or ".join(olds), f"{news[0]} ({path}:{line})"))
            there = other and (other.python if name == PYTHON else other.version(name))
            if not any(_matches(old, there or "") for old in olds):
                lacking.append(changed[-1])
                fixes.append(_ON_ITS_OWN if name in (_SYSTEM_NAME, "cuda") else NAME_A_PYTHON)
        return Reproduction(changed=tuple(changed), lacking=tuple(lacking), fix=" ".join(dict.fromkeys(fixes)))
