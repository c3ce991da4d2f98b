"""pytest's entry point. It loads in every run, so it imports only pytest and the standard library."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, cast

import pytest

from ..core.errors import NnperfError
from ..core.garbage import collector_paused
from . import flags, markers
from .collected import Collected
from .outcome import MEASURED, STATE, TestState
from .run_log import RunLog

if TYPE_CHECKING:
    from .fixture_interface import Fixture

__all__ = ["nnperf", "nnperf_device", "nnperf_side"]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest would parse and rewrite each of this package's modules, which takes seconds after every new install.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("pytest_nnperf")
    pluginmanager.register(flags.StartupState(), flags.START)
    flags.add_to(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """The `benchmark` fixture is registered before any conftest.py, which may then override or wrap it."""
    if not flags.gates_benchmarks(early_config):
        return (yield)
    from .benchmark.suite import BenchmarkSuite

    early_config.pluginmanager.register(suite := BenchmarkSuite(early_config, args), flags.BENCHMARKS)
    yield
    suite.add_missing_flags(parser)


def pytest_configure(config: pytest.Config) -> None:
    markers.register(config)
    try:
        config.stash[flags.MODE] = mode = flags.Mode(config)
    except NnperfError as error:
        raise pytest.UsageError(str(error)) from None
    if config.pluginmanager.has_plugin(flags.SIDE):
        return
    collected = Collected(config)
    config.pluginmanager.register(collected, flags.COLLECTED)
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller writes.
        config.pluginmanager.register(RunLog(config, mode, collected), flags.RESULTS)


@pytest.fixture
def nnperf(request: pytest.FixtureRequest) -> Fixture:
    """Measures a model or a function, and fails the test if it is worse than its baseline or over a budget.

    Example: `nnperf("models/encoder.onnx", dims={"batch": 1, "sequence": 16})`

    `nnperf.sweep` measures several sizes, `nnperf.generate` a language model, and `nnperf.serve` a service under load.
    Budgets and baselines are enforced when the test's body ends, so that one failure lists every violated check.
    """
    if side := request.config.pluginmanager.get_plugin(flags.SIDE):
        return cast("Fixture", side.fixture(request))
    from .fixture import Gate

    return Gate(request.node)


@pytest.fixture
def nnperf_device(request: pytest.FixtureRequest) -> str:
    """The name of the device that this test's models are timed on, such as "cpu" or "cuda:1".

    Example: `batch = 1 if nnperf_device == "cpu" else 32`
    """
    from ..subjects.onnx.runtime.devices import choose

    return choose(markers.settings_for(request.node).device).name


@pytest.fixture(scope="session")
def nnperf_side(request: pytest.FixtureRequest) -> str:
    """A short name that differs between the sessions that run at the same time, such as "side1", "main" or "gw0".

    Give each its own database or queue with it, and the two sides of a comparison need not take turns.

    Example: `database = f"test_{nnperf_side}"`
    """
    side = request.config.pluginmanager.get_plugin(flags.SIDE)
    return str(side.name if side else getattr(request.config, "workerinput", {}).get("workerid", "main"))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, Any, Any]:
    """Calls are measured in sessions of their own, before any fixture of this one is set up."""
    config, items = session.config, [item for item in session.items if "nnperf" in getattr(item, "fixturenames", ())]
    if suite := config.pluginmanager.get_plugin(flags.BENCHMARKS):
        items = list(filter(suite.needs_measuring, items))
    runs_tests = not any(config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan"))
    runs_tests &= not session.testsfailed or config.getoption("continue_on_collection_errors")
    if items and runs_tests and config.stash[flags.MODE].timed and not config.pluginmanager.has_plugin(flags.SIDE):
        with collector_paused():  # Importing makes no garbage, and would set off several full collections.
            from . import in_advance

        config.stash[MEASURED] = in_advance.measure_once(config, items)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    item.stash[STATE] = state = TestState(item)
    with state.explaining_errors():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    state = item.stash.setdefault(STATE, TestState(item))
    with state.explaining_errors():
        try:
            yield
        finally:
            state.ended = True
        if not item.config.pluginmanager.has_plugin(flags.SIDE):
            state.enforce()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
    report = yield
    if STATE in item.stash:
        item.stash[STATE].attach_to(report)
        if call.when == "teardown":
            del item.stash[STATE]
    return report
