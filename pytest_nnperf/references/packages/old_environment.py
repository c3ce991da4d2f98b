"""Choosing the interpreter, the packages and the variables of an old side, and saying what could not be had."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from ...core.files import cache_folder
from ...core.progress import Progress
from ...core.settings import Settings
from ...core.units import some_of
from ...subjects.runners import Interpreter
from ..baseline.document import Environment
from ..code.revisions import Revisions
from ..reproduction import NAME_A_PYTHON, NOT_INSTALLED, Change, Reproduction, listed
from . import toolchain, variables
from .installed import PYTHON, Installed, changes_among, changes_since, is_met
from .installer import InstallError, install
from .pins import Pins, changes_between, version_among

_TURN_ON = (
    "Set install_old_packages = true under [tool.nnperf], or name an interpreter that has the old versions with "
    "--nnperf-baseline-python."
)
_MAX_PROBLEMS = 3


def _with_installed(old: Reproduction, beside: Iterable[Change], install_one: Callable[[Change], str]) -> Reproduction:
    overlay, problems = list[str](), dict[Change, str]()
    for change in old.lacking:
        try:
            overlay.append(install_one(change))
        except InstallError as error:
            problems[change] = f"{change.name} {change.then} cannot be installed: {error}."
    for change in beside:
        with contextlib.suppress(InstallError):  # If it is needed, the old side will fail and say so.
            overlay.append(install_one(change))
    fix = " ".join([*list(problems.values())[:_MAX_PROBLEMS], NAME_A_PYTHON])
    interpreter = old.interpreter._replace(overlay=tuple(overlay))
    return replace(old, interpreter=interpreter, lacking=tuple(problems), fix=fix)


class PackageCache:
    """The interpreters and the revisions that a run has asked about, and the outcome of each install."""

    def __init__(self) -> None:
        self._other, self.pins, self._variables = cache(Installed.of), cache(Pins), cache(variables.since)
        self._toolchain = cache(toolchain.Toolchain)
        self._outcomes: dict[tuple[str, ...], str | InstallError] = {}

    @cached_property
    def today(self) -> Installed:
        return Installed.here()

    def _target(self, settings: Settings) -> Installed:
        """Raises NnperfError for a wrong baseline_python."""
        return self._other(settings.baseline_python) if settings.baseline_python else self.today

    def reproduce(
        self, revisions: Revisions, commit: str | None, recorded: Environment, settings: Settings, progress: Progress
    ) -> Reproduction:
        """The recorded versions, from the indexes that `commit` or else the working tree names."""
        target = self._target(settings)
        changed, wanted = (tuple(changes_since(recorded, installed)) for installed in (self.today, target))
        old = Reproduction(Interpreter(settings.baseline_python), changed, wanted, _TURN_ON)
        if wanted and wanted[0].name == PYTHON:
            return self._described(replace(old, fix=f"Run this job on Python {recorded.python}. {NAME_A_PYTHON}"))
        beside = list(changes_among(recorded.requirements, recorded, target)) if wanted else []
        return self._provided(old, beside, settings, partial(self._install, revisions, commit, settings, progress))

    def with_pins(self, revisions: Revisions, commit: str, recorded: Environment) -> Environment:
        """The environment with a commit's pins in place of the recorded versions."""

        def pinned(name: str, version: str) -> str:
            installed = self.today.version(name) or version
            then, now = (self.pins(revisions, each).of(name, installed) for each in (commit, None))
            if any(is_met(pin, installed) and (pin in now or " (" not in pin) for pin in then):
                return installed
            return version_among(then, installed) or version

        packages = {name: pinned(name, version) for name, version in recorded.packages.items()}
        requirements = {name: pinned(name, version) for name, version in recorded.requirements.items()}
        return replace(recorded, packages=packages, requirements=requirements)

    def of_commit(
        self, revisions: Revisions, commit: str, used: Environment, settings: Settings, progress: Progress
    ) -> Reproduction:
        """The packages and the variables that changed since a commit, for a test that today has `used`."""
        then, now, target = self.pins(revisions, commit), self.pins(revisions, None), self._target(settings)
        changed = list(changes_between(then, now, used.packages))
        unmet = tuple(each for each in changed if each.now != used.packages[each.name])
        # Today's run cannot show whether the old code imports a package that is gone, unless it tries that too.
        gone = [name for name in sorted(then.names - now.names) if used.python and not self.today.version(name)]
        removed = [Change(name, version_among(then.of(name, ""), ""), NOT_INSTALLED) for name in gone]
        changed += (each for each in removed if each.name.replace("-", "_") in used.missing)
        there = (each._replace(now=target.version(each.name) or NOT_INSTALLED) for each in changed if each not in unmet)
        wanted = tuple(x for x in there if x.then != x.now and (target is self.today or not is_met(x.then, x.now)))
        required = changes_between(then, now, used.requirements) if wanted else ()
        beside = [each for each in (*required, *removed) if each not in changed and each.then != NOT_INSTALLED]
        old = Reproduction(Interpreter(settings.baseline_python), tuple(changed), wanted, _TURN_ON, way_to_accept="")
        old = self._provided(old, beside, settings, partial(self._install, revisions, commit, settings, progress))
        if unmet:
            installed = some_of([f"{each.name} {used.packages[each.name]}" for each in unmet])
            fix = f"Install the versions that the project pins today, since this environment has {installed}."
            old = old.combined(Reproduction(lacking=unmet, fix=fix))
        for path, file in then.files.items():
            if file.is_main and not file.is_readable and revisions.text(commit, path) != revisions.text(None, path):
                fix = f"Its old versions are unknown. Repair {path} in a pull request of its own."
                old = old.combined(Reproduction(lacking=(Change(path, "unreadable", "edited"),), fix=fix))
        return old.combined(self._variables(revisions, commit))

    def of_toolchain(
        self, revisions: Revisions, commit: str, used: Environment, settings: Settings, *, is_call: bool
    ) -> Reproduction:
        """The changes to Python, the base image and conda's packages since a commit. Pins take precedence."""
        then, now = self.pins(revisions, commit), self.pins(revisions, None)
        pinned = {change.name for change in changes_between(then, now, used.packages)}
        pinned |= {name for name, version in used.packages.items() if then.has(name, version)}
        packages = {name: version for name, version in used.packages.items() if name not in pinned}
        today = toolchain.running(packages, revisions.environment, is_call=is_call)
        other = self._target(settings) if settings.baseline_python else None
        return self._toolchain(revisions, commit).changes(today, other)

    def unpinned_versions(self, revisions: Revisions, names: Iterable[str]) -> str | None:
        """A warning if any of these packages is installed in another version than the project pins."""
        unmet = []
        for name in sorted(names):
            version, pins = self.today.version(name) or "", self.pins(revisions, None)
            pinned = pins.of(name, version)
            if version and pinned and not pins.has(name, version):
                file = pins.deciding_file(name, version)
                unmet.append(f"{name} {version} ({file} has {' or '.join(sorted(pinned))})")
        if not unmet:
            return None
        return (
            f"The update ran with versions that the project does not pin: {some_of(unmet)}. "
            "Install the pinned versions and update again, or `pytest --nnperf` will find changed packages elsewhere."
        )

    def _provided(
        self, old: Reproduction, beside: Sequence[Change], settings: Settings, install_one: Callable[[Change], str]
    ) -> Reproduction:
        """Hides the packages that were absent, and installs the others if the settings allow it."""
        absent = [change.name for change in old.lacking if change.then == NOT_INSTALLED]
        hidden = tuple(module for name in absent for module in sorted(self.today.modules(name)) or [name])
        lacking = tuple(change for change in old.lacking if change.then != NOT_INSTALLED)
        old = replace(old, interpreter=old.interpreter._replace(hidden=hidden), lacking=lacking)
        return self._described(_with_installed(old, beside, install_one) if settings.install_old_packages else old)

    def _install(
        self, revisions: Revisions, commit: str | None, settings: Settings, progress: Progress, change: Change
    ) -> str:
        if source := change.then.partition(" (")[2]:
            raise InstallError(f"it came from {'conda' if source == 'conda)' else 'a path or a URL'}, and not an index")
        if " or " in change.then:
            raise InstallError("nothing tells which of those pins was in use")
        target, indexes = self._target(settings), self.pins(revisions, commit).index_options(change.name)
        name, version = target.name_on_the_index(change.name), change.then
        if (key := (target.executable, name, version, *indexes)) not in self._outcomes:
            progress(f"installing {name} {version} for the old side")
            folder, root = cache_folder(settings.cache_dir, "packages"), revisions.project.top / revisions.root
            try:
                self._outcomes[key] = install(target, name, version, folder, root, indexes)
            except InstallError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], InstallError):
            raise outcome
        return outcome

    def _described(self, old: Reproduction) -> Reproduction:
        """Adds the notes. baseline_python may have a version that is neither the old one nor today's."""
        others = tuple(change for change in old.lacking if change not in old.changed)
        lacking = tuple(change for change in old.lacking if change in old.changed)
        compared = tuple(change for change in old.changed if change not in lacking)
        notes = [f"baseline_python does not have the old versions: {listed(others)}."] if others else []
        modules = sorted({module for change in compared for module in self.today.modules(change.name)})
        return replace(old, lacking=lacking, modules=tuple(modules), notes=tuple(notes))
