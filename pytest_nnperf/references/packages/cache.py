"""Choosing the interpreter and the packages that an old side runs with, and saying what could not be had."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from ...core.files import cache_folder
from ...core.progress import Progress
from ...core.settings import Settings
from ...subjects.runners import Interpreter
from ..baseline.document import Baseline, Environment
from ..reproduction import NAME_A_PYTHON, Change, Reproduction, listed
from . import changes
from .changes import NOT_INSTALLED, PYTHON
from .installed import Installed
from .installer import InstallError, install

_TURN_ON = (
    "Set install_old_packages = true under [tool.nnperf], or name an interpreter that has the old versions with "
    "--nnperf-baseline-python."
)
_MAX_PROBLEMS = 3


def _with_installed(
    found: Reproduction, requirements: Iterable[Change], install_one: Callable[[Change], str]
) -> Reproduction:
    overlay, problems = list[str](), dict[Change, str]()
    for change in (each for each in found.lacking if each.then != NOT_INSTALLED):
        try:
            overlay.append(install_one(change))
        except InstallError as error:
            problems[change] = f"{change.name} {change.then} cannot be installed: {error}."
    for change in requirements if overlay else ():
        with contextlib.suppress(InstallError):  # If it is needed, the old side will fail and say so.
            overlay.append(install_one(change))
    hidden = tuple(each.name for each in found.lacking if each.then == NOT_INSTALLED)
    interpreter = Interpreter(found.interpreter.python, tuple(overlay), hidden)
    fix = " ".join([*list(problems.values())[:_MAX_PROBLEMS], NAME_A_PYTHON])
    return replace(found, interpreter=interpreter, lacking=tuple(problems), fix=fix)


class PackageCache:
    """The interpreters that a run has asked about, and the outcome of each install."""

    def __init__(self) -> None:
        self._others: dict[str, Installed] = {}
        self._outcomes: dict[tuple[str, str, str], str | InstallError] = {}

    @cached_property
    def today(self) -> Installed:
        return Installed.here()

    def _installed(self, python: str | None) -> Installed:
        if python and python not in self._others:
            self._others[python] = Installed.of(python)
        return self._others[python] if python else self.today

    def changed_since(self, baseline: Baseline | None) -> tuple[Change, ...]:
        recorded = baseline and baseline.environment
        return tuple(changes.since(recorded, self.today)) if recorded else ()

    def of_commit(
        self, revisions: object, commit: str, used: Environment, settings: Settings, progress: Progress
    ) -> Reproduction:
        return Reproduction(Interpreter(settings.baseline_python))

    def reproduce(self, baseline: Baseline | None, settings: Settings, root: Path, progress: Progress) -> Reproduction:
        """Installs the recorded versions if the settings allow it. Raises NnperfError for a wrong baseline_python."""
        python, recorded = settings.baseline_python, baseline and baseline.environment
        target = self._installed(python)
        if not recorded:
            return Reproduction(Interpreter(python))
        wanted = tuple(changes.since(recorded, target))
        found = Reproduction(Interpreter(python), self.changed_since(baseline), wanted, _TURN_ON)
        if wanted and wanted[0].name == PYTHON:
            found = replace(found, fix=f"Run this job on Python {recorded.python}. {NAME_A_PYTHON}")
        elif wanted and settings.install_old_packages:
            install_one = partial(self._install, target, cache_folder(settings.cache_dir, "packages"), root, progress)
            found = _with_installed(found, changes.among(recorded.requirements, recorded, target), install_one)
        return self._described(found)

    def _install(self, target: Installed, cache: Path, root: Path, progress: Progress, change: Change) -> str:
        if source := change.then.partition(" (")[2]:
            raise InstallError(f"it came from {'conda' if source == 'conda)' else 'a path or a URL'}, and not an index")
        name, version = target.name_on_the_index(change.name), changes.release_of(change.then)
        if (key := (target.executable, name, version)) not in self._outcomes:
            progress(f"installing {name} {version} for the old side")
            try:
                self._outcomes[key] = install(target, name, version, cache, root)
            except InstallError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], InstallError):
            raise outcome
        return outcome

    def _described(self, found: Reproduction) -> Reproduction:
        """Adds the notes. baseline_python may have a version that is neither the recorded one nor today's."""
        others = tuple(each for each in found.lacking if each not in found.changed)
        lacking = tuple(each for each in found.lacking if each in found.changed)
        compared = tuple(each for each in found.changed if each not in lacking)
        notes = [f"baseline_python does not have the recorded versions: {listed(others)}."] if others else []
        modules = sorted({module for each in compared for module in self.today.modules(each.name)})
        return replace(found, lacking=lacking, modules=tuple(modules), notes=tuple(notes))
