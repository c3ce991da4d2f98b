"""The plugin that takes the place of pytest-benchmark and pytest-codspeed: their fixtures, markers and flags."""

from __future__ import annotations

import inspect
import json
from collections.abc import Generator, Sequence
from functools import partial, wraps
from typing import Any

import pytest

from ...core.errors import NnperfError
from ...core.files import write_output
from ..fixture_interface import Fixture
from ..flags import MODE, RESULTS, SIDE
from ..markers import budgets_for
from . import results_file
from .fixture import Benchmark

_THEIR_PLUGINS = ("pytest_benchmark.plugin", "pytest_codspeed.plugin")
_NAMES = ("benchmark", "codspeed_benchmark")
"""Those of the fixtures, and of the markers."""
_JSON = "--benchmark-json"
_SWITCHES = ("--benchmark-only", "--benchmark-skip", "--benchmark-disable", "--benchmark-enable", "--codspeed")
_IGNORED_SWITCHES = tuple(f"--benchmark-{x}" for x in ("disable-gc", "autosave", "save-data", "verbose", "quiet"))
_ENTRY = "nnperf_benchmark"
"""The attribute of a test's report that carries its entry of the JSON file, under xdist too."""
_BENCHMARK, _IS_TIMED_WHOLE = pytest.StashKey[Benchmark](), pytest.StashKey[bool]()


def _is_benchmark(item: pytest.Item) -> bool:
    return any(name in getattr(item, "fixturenames", ()) for name in _NAMES)


class BenchmarkSuite:
    def __init__(self, config: pytest.Config, arguments: Sequence[str]) -> None:
        self._config, self._entries = config, dict[str, Any]()
        flags = dict.fromkeys(each.partition("=")[0] for each in arguments)
        theirs = (flag for flag in flags if flag.startswith(("--benchmark-", "--codspeed-")))
        self._ignored = [flag for flag in theirs if flag not in (*_SWITCHES, _JSON)]
        for plugin in config.pluginmanager.get_plugins():
            if getattr(plugin, "__name__", None) in _THEIR_PLUGINS:
                config.pluginmanager.unregister(plugin)

    def add_missing_flags(self, parser: pytest.Parser) -> None:
        """Adds those that neither an installed plugin nor a conftest.py has added."""
        known = {name for group in (parser._anonymous, *parser._groups) for x in group.options for name in x.names()}
        for flag in (*_SWITCHES, _JSON, *self._ignored):
            form: dict[str, Any] = (
                {"action": "store_true"} if flag in (*_SWITCHES, *_IGNORED_SWITCHES) else {"nargs": "?"}
            )
            if flag not in known:
                parser.getgroup("nnperf").addoption(flag, help="as in pytest-benchmark or pytest-codspeed", **form)

    def _has(self, flag: str) -> bool:
        """Whether the flag was given. A side ignores them all: it measures the tests that it is asked for."""
        return bool(self._config.getoption(flag, False)) and not self._config.pluginmanager.has_plugin(SIDE)

    @property
    def _is_disabled(self) -> bool:
        return self._has("--benchmark-disable") and not (self._has("--benchmark-enable") or self._has("--codspeed"))

    def needs_measuring(self, item: pytest.Item) -> bool:
        return not (self._is_skipped(item) or (self._is_disabled and _is_benchmark(item)))

    def _is_skipped(self, item: pytest.Item) -> bool:
        if self._has("--benchmark-only"):
            return not _is_benchmark(item)
        return self._has("--benchmark-skip") and _is_benchmark(item)

    def pytest_configure(self, config: pytest.Config) -> None:
        for name in _NAMES:
            config.addinivalue_line("markers", f"{name}(group=None): gate the benchmark fixture, or the whole test")

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest, nnperf: Fixture) -> Benchmark:
        """pytest-benchmark's fixture, gated by nnperf. Example: `result = benchmark(sorted, [3, 1, 2])`"""
        item = request.node
        is_measured = not self._is_disabled and bool(self._config.stash[MODE].timed or budgets_for(item))
        groups = (mark.kwargs.get("group") for name in _NAMES for mark in item.iter_markers(name))
        item.stash[_BENCHMARK] = fixture = Benchmark(item, nnperf, next(filter(None, groups), None), is_measured)
        return fixture

    @pytest.fixture
    def codspeed_benchmark(self, benchmark: Benchmark) -> Benchmark:
        """pytest-codspeed's other name for the `benchmark` fixture."""
        return benchmark

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            is_marked = any(map(item.get_closest_marker, _NAMES))
            if is_marked and isinstance(item, pytest.Function) and "nnperf" not in item.fixturenames:
                item.fixturenames = [*item.fixturenames, "nnperf", "benchmark"]
                item.stash[_IS_TIMED_WHOLE] = True
            if self._is_skipped(item):
                flag = "--benchmark-skip" if _is_benchmark(item) else "--benchmark-only"
                item.add_marker(pytest.mark.skip(reason=f"{flag} was given"))
        if self._has("--codspeed"):
            self._config.hook.pytest_deselected(items=[item for item in items if not _is_benchmark(item)])
            items[:] = filter(_is_benchmark, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        """Times a test that has only the marker. If pytest itself calls its function, pytest's hooks are left out."""
        if _IS_TIMED_WHOLE not in item.stash:
            return (yield)
        attribute = "obj" if type(item) is pytest.Function and not inspect.iscoroutinefunction(item.obj) else "runtest"
        test = getattr(item, attribute)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                item, attribute, wraps(test)(lambda **fixtures: item.stash[_BENCHMARK](partial(test, **fixtures)))
            )
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (fixture := item.stash.get(_BENCHMARK, None)):
            del item.stash[_BENCHMARK]
            if not self._config.pluginmanager.has_plugin(SIDE):
                fixture.note_group()
            if self._has(_JSON) and fixture.stats:
                setattr(report, _ENTRY, results_file.entry(fixture))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := getattr(report, _ENTRY, None):
            self._entries[report.nodeid] = json.loads(entry)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        config = self._config
        if not (log := config.pluginmanager.get_plugin(RESULTS)) or config.getoption("collectonly"):
            return
        if config.stash[MODE].timed and self._is_disabled:
            log.warnings.append(
                "--benchmark-disable is on, so no benchmark was gated. Add --benchmark-enable to gate them."
            )
        if self._ignored:
            log.warnings.append(
                f"nnperf times the benchmarks, so these options have no effect: {', '.join(self._ignored)}."
            )
        if self._has(_JSON) and not self._entries:
            log.warnings.append(
                f"No benchmark was timed, so {_JSON} wrote nothing. Timing needs --nnperf or --nnperf-against."
            )
        elif self._has(_JSON):
            path = config.getoption(_JSON)  # Some releases of pytest-benchmark have opened the file already.
            path = config.invocation_params.dir / (path.name if hasattr(path, "write") else path)
            try:
                write_output(path, results_file.document(self._entries.values(), config.rootpath))
            except NnperfError as error:
                raise pytest.exit.Exception(str(error), pytest.ExitCode.USAGE_ERROR) from None
