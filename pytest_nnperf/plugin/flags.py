"""Command-line flags, and the settings that hold for the whole run."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.errors import NnperfError
from ..core.settings import HELP, Settings, project_settings, settings_file
from ..references.baseline import naming

if TYPE_CHECKING:
    from ..measure.rounds import TimeBudget
    from ..references.reference_cache import ReferenceCache
    from ..subjects.runners import Launch

REPORT_FORMATS = {".json": "json", ".md": "markdown", ".html": "html"}


def _flag(name: str) -> str:
    return "--nnperf-" + name.replace("_", "-")


def command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("nnperf", "neural network performance (each setting can also go under [tool.nnperf])")
    group.addoption(
        "--nnperf",
        action="store_true",
        help="time the models that tests pass to the nnperf fixture, and fail those that are worse than their "
        "baselines. To check a pull request, with no baseline, use --nnperf-against=origin/main",
    )
    group.addoption(
        "--nnperf-update",
        action="store_true",
        help="record baselines, and so accept the current state. Commit the files that it writes. It implies --nnperf",
    )
    group.addoption(
        "--nnperf-accept",
        action="append",
        default=[],
        metavar="PATTERN",
        help="with --nnperf-against, accept the regressions of the tests whose node id contains the pattern. "
        "It takes *, and can be given several times",
    )
    group.addoption("--nnperf-prune", action="store_true", help="remove the baselines that no test uses")
    group.addoption(
        "--nnperf-report",
        action="append",
        default=[],
        metavar="PATH",
        help="write a report to a .json, .md or .html file. It can be given several times",
    )
    for name, summary in HELP.items():
        if name != "benchmarks":
            group.addoption(_flag(name), action="append", metavar="VALUE", help=summary)
    # Each form is a flag of its own, since an optional value would take the path that follows it.
    for suffix, value in (("", "true"), ("=true", "true"), ("=false", "false")):
        summary = argparse.SUPPRESS if suffix else HELP["benchmarks"]
        flag = _flag("benchmarks") + suffix
        group.addoption(flag, action="append_const", const=value, dest="nnperf_benchmarks", help=summary)


def gates_benchmarks(early_config: pytest.Config) -> bool:
    """The setting `benchmarks`. Every run asks, so pyproject.toml is parsed only if it may have that."""
    if given := early_config.known_args_namespace.nnperf_benchmarks:
        return bool(given[-1] == "true")
    with contextlib.suppress(NnperfError, OSError):  # A run that uses the settings will report it.
        if (file := settings_file(early_config.rootpath)) and re.search(rb"(?s)nnperf.*benchmarks", file.read_bytes()):
            return project_settings(early_config.rootpath).benchmarks
    return False


class Mode:
    """What this run was asked to do. Raises NnperfError for a wrong flag."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._root = config, config.rootpath
        self._flags: dict[str, list[str]] = {name: texts for name in HELP if (texts := config.getoption(_flag(name)))}
        self._trailers: dict[str | None, list[str]] = {}
        self.update: bool = config.getoption("--nnperf-update")
        self.prune: bool = config.getoption("--nnperf-prune")
        self.timed = bool(
            config.getoption("--nnperf") or self.update or {"baseline_python", "against"} & set(self._flags)
        )
        self.reports: list[Path] = [config.invocation_params.dir / path for path in config.getoption("--nnperf-report")]
        for path in self.reports:
            if path.suffix.lower() not in REPORT_FORMATS:
                raise NnperfError(f"--nnperf-report={path.name}: the name must end in {', '.join(REPORT_FORMATS)}.")
        if self.asked:
            _ = self.settings  # Refuse a wrong setting before any test runs.

    @property
    def asked(self) -> bool:
        return bool(self.timed or self.prune or self.reports or self._flags)

    @property
    def asks_to_fail_on_accepted(self) -> bool:
        """Whether a flag asks for that. In pyproject.toml, the setting may be meant for CI alone."""
        return "fail_on" in self._flags and "accepted" in Settings().with_flags(self._flags, _flag).fail_on

    @property
    def must_measure(self) -> bool:
        """Whether the command line asks for a gate. A flag in `addopts` is also there for runs of other tests."""
        words = (str(word).partition("=")[0] for word in self._config.invocation_params.args)
        return (
            not self.update
            and "unmeasured" in self.settings.failing
            and not {"--nnperf", _flag("against")}.isdisjoint(words)
        )

    def accepting_patterns(self, revision: str | None) -> list[str]:
        """Those of the flag, and of the trailers since the merge base with a revision."""
        from ..history.acceptance import trailers

        patterns, revisions = list(self._config.getoption("--nnperf-accept")), self.cache.revisions(self._root)
        if revision and revision not in self._trailers:
            self._trailers[revision] = trailers(revisions.repository("against"), revisions.merge_base(revision))
        return patterns + self._trailers.get(revision, [])

    @cached_property
    def settings(self) -> Settings:
        return project_settings(self._root).with_flags(self._flags, _flag)

    @cached_property
    def cache(self) -> ReferenceCache:
        from ..references.reference_cache import ReferenceCache

        cache = ReferenceCache()
        self._config.add_cleanup(cache.close)
        return cache

    @cached_property
    def _time_budget(self) -> TimeBudget:
        from ..measure.rounds import TimeBudget

        return TimeBudget(self.settings.time_budget)

    @contextlib.contextmanager
    def within_time_budget(self) -> Iterator[None]:
        from ..measure.rounds import time_budget

        token = time_budget.set(self._time_budget)
        try:
            yield
        finally:
            time_budget.reset(token)

    @cached_property
    def launch(self) -> Launch:
        config, state = self._config, startup_state(self._config)
        words = list(map(str, config.invocation_params.args))
        if config.pluginmanager.has_plugin(BENCHMARKS):  # An old commit may not have the setting.
            words.insert(0, _flag("benchmarks"))
        revisions = self.cache.revisions(self._root)
        return revisions.launch(config.inipath, config.invocation_params.dir, state.sys_path, state.environment, words)

    def setting_flags(self) -> list[str]:
        """The flags of this run that say how the new side runs."""
        return [
            f"{_flag(name)}={text}"
            for name, texts in self._flags.items()
            if name not in ("baseline_python", "against")
            for text in texts
        ]

    def update_command(self, target: str) -> str:
        """The command that records a test, with the flags of this run that decide what is recorded, and where."""
        return command_line("pytest", "--nnperf-update", *self.setting_flags(), target)

    def shown(self, path: Path) -> str:
        return naming.shown(path, self._root)


class StartupState:
    """The environment and the import path before any conftest.py changed them. Each side starts from these."""

    def __init__(self) -> None:
        self.environment, self.sys_path = dict(os.environ), list(sys.path)
        self.shared_file = ""
        """Under xdist: where the first worker leaves, for all, what it has measured before the tests."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """An xdist worker inherits whatever the controller's conftest.py files have changed."""
        if node.config.stash[MODE].timed:
            from ..core.scratch import root

            self.shared_file = self.shared_file or os.path.join(root(), os.urandom(6).hex())
            node.workerinput[START] = dict(vars(self))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        vars(self).update(getattr(session.config, "workerinput", {}).get(START, {}))


def startup_state(config: pytest.Config) -> StartupState:
    state = config.pluginmanager.get_plugin(START)
    assert isinstance(state, StartupState)
    return state


MODE = pytest.StashKey[Mode]()
START, COLLECTED, SIDE = "nnperf-start", "nnperf-collected", "nnperf-side"
"""The names of three plugins: the `StartupState`, the `Collected`, and the one that only a side's session has."""
RESULTS, BENCHMARKS = "nnperf-results", "nnperf-benchmarks"
"""The names of the `RunLog` and of the `BenchmarkSuite`."""
