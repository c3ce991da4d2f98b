"""Describing a test so that a worker can run it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from ...subjects.call.hosted import PROGRAM, Origin, TestToRun
from ...subjects.call.sources import Owner, imported_names, module_files, owner_of
from ...subjects.runners import Program
from ..flags import MODE, START, StartupState
from ..outcome import identify

_OF_THIS_RUN = ("PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST", "COV_CORE_", "COVERAGE_PROCESS_", "GITHUB_STEP_SUMMARY")


def _options(config: pytest.Config) -> list[str]:
    options = [f"--import-mode={config.getoption('importmode')}", "--nnperf", *config.stash[MODE].setting_flags()]
    options += [word for plugin in config.getoption("plugins") for word in ("-p", plugin)]
    options += [word for setting in config.getoption("override_ini") or () for word in ("-o", setting)]
    return options


def _packages_used(starts: Iterable[str], files: Mapping[str, str]) -> set[str]:
    """The installed packages that these files import, directly or through others of the project."""
    pending, met, packages = list(starts), set[str](), set[str]()
    while pending:
        if names := imported_names(Path(pending.pop())) - met:
            met |= names
            inside = [(name.partition(".")[0], file) for name, file in files.items() if name.partition(".")[0] in names]
            pending += [file for _, file in inside if owner_of(file) is Owner.PROJECT and file.endswith(".py")]
            packages |= {name for name, file in inside if owner_of(file) in (Owner.LIBRARY, Owner.FRAMEWORK)}
    return packages


def _program(item: pytest.Item) -> Program:
    """The program of the test's workers, with the packages that the fork server imports once for all of them."""
    files, plugins = module_files(), item.config.pluginmanager
    conftests = (str(folder / "conftest.py") for folder in item.path.parents)
    packages = _packages_used([str(item.path), *conftests], files)
    of_plugins = (getattr(plugin, "__name__", "") for plugin, _ in plugins.list_plugin_distinfo())
    modules = [name for name in of_plugins if owner_of(files.get(name, __file__)) is Owner.LIBRARY]
    modules += [name for name in files if name.partition(".")[0] in packages]
    return Program(PROGRAM, is_single_use=True, packages=frozenset(packages), submodules=tuple(modules))


def origin_of(item: pytest.Item, name: str | None, timings: Mapping[str, Any], *, is_reference: bool) -> Origin:
    config, start = item.config, item.config.pluginmanager.get_plugin(START)
    assert isinstance(start, StartupState)
    extra = shlex.split(start.environment.get("PYTEST_ADDOPTS", ""))
    test = TestToRun(
        test=identify(item),
        name=name,
        is_reference=is_reference,
        root=str(config.rootpath),
        config_file=str(config.inipath) if config.inipath else None,
        folder=str(config.invocation_params.dir),
        sys_path=[os.path.join(config.invocation_params.dir, each) for each in start.sys_path],
        environment={key: text for key, text in start.environment.items() if not key.startswith(_OF_THIS_RUN)},
        options=_options(config),
        given=[*extra, *map(str, config.invocation_params.args)],
        timings=timings,
    )
    return Origin(_program(item), test)
