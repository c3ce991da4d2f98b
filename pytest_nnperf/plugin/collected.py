"""Which tests exist, as far as this run can tell. A baseline is stale only if the run shows that nothing uses it."""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..references.baseline.naming import relative_path
from .flags import MODE
from .outcome import identify, relative_file

ORDINARY_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_SELECTION_OPTIONS = (
    "keyword",
    "markexpr",
    "deselect",
    "lf",
    "stepwise",
    "stepwise_skip",
    "collectonly",
    "setuponly",
    "setupplan",
)


class Collected:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._enabled = config, config.stash[MODE].asked
        self._tests: set[str] = set()
        self._files: set[str] = set()
        self._uncollected: set[str] = set()
        """Files, classes and functions that were skipped or that failed, so that their tests are unknown."""
        self._partial, self.deselected = False, list[str]()
        self._defined: set[str] = set()
        """Every test, class and file found, selected or not. An entry ends in "::" if its members were collected."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if self._enabled:
            self._partial |= report.failed
            file = relative_file(self._config, collector.path)
            if report.passed and not isinstance(collector, pytest.Session | pytest.Directory):
                self._defined |= {f"{identify(collector)}::", *map(identify, report.result)}
            if not report.passed:
                self._uncollected.add(file)
            elif isinstance(collector, pytest.Module) and not isinstance(collector, pytest.Package):
                self._files.add(file)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._enabled:
            test = identify(item)
            self._tests.add(test)
            # An empty list of parameters, as when model files are absent, leaves one skipped test in place of all.
            if any("empty parameter set" in str(mark.kwargs.get("reason")) for mark in item.own_markers):
                self._uncollected.add(test.partition("[")[0])

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._partial |= bool(items)
        self.deselected += [item.nodeid for item in items] if self._enabled else []

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workeroutput") and self._enabled:
            sets = [sorted(each) for each in (self._tests, self._files, self._uncollected, self._defined)]
            self._config.workeroutput["nnperf"] = [*sets, self._partial]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        tests, files, uncollected, defined, partial = getattr(node, "workeroutput", {}).get(
            "nnperf", [(), (), (), (), True]
        )
        self._tests.update(tests)
        self._files.update(files)
        self._uncollected.update(uncollected)
        self._defined.update(defined)
        self._partial |= partial or bool(error)

    def is_partial(self, session: pytest.Session, exitstatus: int) -> bool:
        config = self._config
        selecting = any(config.getoption(name, None) for name in _SELECTION_OPTIONS) or any(
            "::" in each for each in config.args
        )
        finished = exitstatus in ORDINARY_ENDS
        stopped = (
            session.shouldstop or session.shouldfail or 0 < (config.getoption("maxfail") or 0) <= session.testsfailed
        )
        return bool(self._partial or selecting or not finished or stopped)

    def owner(self, path: str, test: str, name: str | None) -> str:
        """The test that would use a baseline: the one that the baseline names, unless its file was renamed."""
        if f"/{path}".endswith(f"/{relative_path(test, name)}"):
            return test
        folder, _, file = path.removesuffix(".json").rpartition("/")
        users = (each for each in self._tests if f"/{path}".endswith(f"/{relative_path(each, name)}"))
        return next(users, f"{folder}.py::{file}")

    def is_gone(self, test: str) -> bool:
        """Whether the project is known to have no such test. This is valid even in a run of only some tests."""
        file, *names = test.partition("[")[0].split("::")
        if test in self._defined or file in self._uncollected or test.partition("[")[0] in self._uncollected:
            return False
        if "::".join([file, *names[:-1], ""]) in self._defined:
            return True
        try:
            source = (self._config.rootpath / file).read_text("utf-8", "replace")
        except (OSError, ValueError):
            return not self._is_in_inner_project(file)
        # A method may be inherited, so only the outermost name must appear in the file.
        return bool(names) and not re.search(rf"\b{re.escape(names[0])}\b", source)

    def is_stale(self, test: str, name: str | None, used_by_passed: Mapping[str, Sequence[str | None]]) -> bool:
        if test in self._tests:
            return test in used_by_passed and name not in used_by_passed[test]
        file = test.partition("::")[0]
        if file in self._uncollected or test.partition("[")[0] in self._uncollected:
            return False
        if file in self._files:
            return True
        path = self._config.rootpath / file
        folders = (Path(self._config.invocation_params.dir, argument).resolve() for argument in self._config.args)
        try:
            was_searched = any(folder.is_dir() and path.resolve().is_relative_to(folder) for folder in folders)
            return was_searched and not path.exists() and not self._is_in_inner_project(file)
        except (OSError, ValueError):
            return False

    def _is_in_inner_project(self, file: str) -> bool:
        """Whether a project below the rootdir has such a test file. Its baselines may not name their project."""
        root = self._config.rootpath
        inner = (config.parent for pattern in ("*", "*/*") for config in root.glob(f"{pattern}/pyproject.toml"))
        return any((folder / file).exists() for folder in inner)
