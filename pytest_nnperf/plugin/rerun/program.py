"""The `Program` of a call in a worker: it runs the call's test, and serves the call from inside it.

So the call has all that it has in pytest's own process: its fixtures, its parameters, and the `with` blocks around it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import random
import shlex
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from ...core.checks import Comparison
from ...core.errors import NnperfError
from ...core.pytest_config import addopts
from ...core.serial import from_plain
from ...core.settings import Settings
from ...core.timings import Timing
from ...gate.parts import combined
from ...gate.sides import open_group
from ...references.code import capture
from ...subjects import loading
from ...subjects.call.frameworks import REGISTRY, seed_everything, using_threads
from ...subjects.call.hosted import FIRST_CALL, NO_SUCH_CALL, NO_SUCH_TEST, TestToRun
from ...subjects.call.runner import CallRunner, CallSpec
from ...subjects.call.watching import Recorder
from ...subjects.given import SubjectArguments
from ...subjects.runners import Interpreter, RunnerError, Sample
from .. import markers
from ..flags import HOST
from ..outcome import failure_line, identify
from ..surface import Fixture
from .trees import RevisionGuard
from .usage import UsageWatcher

Serve = Callable[[Any], None]
_FIXED_OPTIONS = (
    "-q -s --assert=plain --tb=line -p no:randomly -p no:rerunfailures -p no:faulthandler -o addopts= -o log_file= "
    "-o required_plugins= -o strict=false -o strict_config=false -o strict_markers=false "
    "-W ignore::pytest.PytestConfigWarning -W ignore::pytest.PytestUnknownMarkWarning"
)
_UNUSED_PLUGINS = ("pastebin", "stepwise", "setuponly", "setupplan", "threadexception", "unraisableexception")
_NEEDED_BY_EVERY_WORKER = (
    *(f"_pytest.{name}" for name in ("_argcomplete", "helpconfig", "junitxml", "skipping", "unittest", "warnings")),
    *("pdb", "tomli", "numpy.random", "encodings.utf_8_sig", "encodings.unicode_escape"),
    *(f"pytest_nnperf.subjects.{name}" for name in ("call.subject", "paths")),
)
"""Each would otherwise import these for itself, which is much of the time that a small test takes to start."""
_NO_SUCH_TEST = "it has no such test"
_NOT_STARTED = "pytest did not start there; check its configuration"
_SHUFFLED_BLOCKS, _LARGEST_SHUFFLED_POWER = 2000, 17


def preload(*names: str) -> None:
    for name in (*_NEEDED_BY_EVERY_WORKER, *names):
        with contextlib.suppress(Exception, SystemExit):  # The test will import it, and say what is wrong.
            importlib.import_module(name)
    # This only warns of misplaced decorators, and takes an eighth of the time in which a small test starts.
    fixtures = sys.modules["_pytest.fixtures"]
    fixtures.FixtureManager._check_for_wrapped_fixture = lambda *_: None
    gc.freeze()


def _shuffle_heap() -> list[bytes]:
    """Blocks of random sizes to hold. Without them, every fork would lay out its objects alike, and be biased alike."""
    draw = random.Random(os.urandom(8))
    blocks = [bytes(int(2 ** draw.uniform(3, 9))) for _ in range(_SHUFFLED_BLOCKS)]
    blocks += [bytes(int(2 ** draw.uniform(9, _LARGEST_SHUFFLED_POWER))) for _ in range(_SHUFFLED_BLOCKS // 50)]
    return [block for block in blocks if draw.random() < 0.5]


class _CheckedRunner(CallRunner):
    """A runner that checks again what came from the wrong tree, since a call may import or read more when it runs."""

    def __init__(self, trees: RevisionGuard, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trees = trees

    def _first(self) -> Sample:
        try:
            return super()._first()
        finally:
            self._trees.check()

    def save_outputs(self, path: str) -> None:
        try:
            super().save_outputs(path)
        finally:
            self._trees.check()


class _Host:
    """The plugin of a worker's pytest."""

    __name__ = HOST

    def __init__(self, test: TestToRun, take: Callable[[SubjectArguments, Settings, Path], None]) -> None:
        self._test, self._take = test, take
        self._project_options: dict[str, Any] = {}
        self.has_served = False
        self.problem, self.error_code = _NOT_STARTED, ""
        self.refusal: NnperfError | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser
    ) -> Generator[None, None, None]:
        before = vars(parser.parse_known_args([]))
        try:
            yield
        except Exception as error:
            self.problem = f"a conftest.py failed: {getattr(error, 'cause', error)!r}"
            raise
        overrides = dict(
            each.partition("=")[::2] for each in parser.parse_known_args(self._test.given).override_ini or ()
        )
        configured = shlex.split(overrides["addopts"]) if "addopts" in overrides else addopts(early_config.inipath)
        given = vars(parser.parse_known_args([*configured, *self._test.given]))
        self._project_options = {name: value for name, value in given.items() if name not in before}

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        vars(config.option).update(self._project_options)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if identify(item) == self._test.test][:1]
        if self.problem == _NOT_STARTED:
            self.problem, self.error_code = _NO_SUCH_TEST, NO_SUCH_TEST

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self.problem, self.error_code = "the test ended without that call", NO_SUCH_CALL
        seed_everything(0, is_worker=True)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if not report.passed:
            self.problem = f"it failed: {failure_line(report)}" if report.failed else "it was skipped"
            self.error_code = ""

    pytest_runtest_logreport = pytest_collectreport

    def gate(self, item: pytest.Item) -> Fixture:
        return _StandIn(item, self._test, self._serve)

    def _serve(self, given: SubjectArguments, settings: Settings, root: Path) -> None:
        try:
            self._take(given, settings, root)
            self.has_served = True
        except NnperfError as error:
            self.refusal = error


class _StandIn(Fixture):
    """The fixture inside a worker. It serves the wanted call, and only counts the test's earlier ones."""

    def __init__(
        self, item: pytest.Item, test: TestToRun, serve: Callable[[SubjectArguments, Settings, Path], None]
    ) -> None:
        self._item, self._test, self._serve = item, test, serve

    def _measure(
        self, given: SubjectArguments, name: str | None, reference: Any, settings: dict[str, Any]
    ) -> Comparison:
        chosen, root = markers.chosen_in_call(self._item, settings), self._item.config.rootpath
        if self._test.name in (name, FIRST_CALL):
            self._serve(replace(given, source=reference) if self._test.is_reference else given, chosen, root)
            pytest.skip("its call has been measured")
        with open_group(given, chosen, root) as group:
            timings = {
                label: each and from_plain(Timing, each)
                for label, each in self._test.timings.get(name or "", {}).items()
            }
            results = {side.part: replace(side.counts, timing=timings.get(side.part)) for side in group.parts}
            return combined(group.grouping, {label: Comparison(each) for label, each in results.items()}, chosen)


def _serve_call(
    serve: Serve,
    trees: RevisionGuard,
    spec: CallSpec,
    part: str,
    started: Sample,
    given: SubjectArguments,
    settings: Settings,
    root: Path,
) -> None:
    opening = Sample(time.perf_counter() - started.wall_s, time.thread_time() - started.cpu_s)
    if not loading.is_call(given, settings):
        raise NnperfError("it measures no call there.")
    call = loading.invocation_of(given, part, root)
    trees.check()
    call.evaluate()
    gc.freeze()  # Otherwise one full collection, of all that the test has built, lands on the same call each round.
    with contextlib.closing(Recorder(settings, root)) as recorder, using_threads(spec.threads):
        serve(_CheckedRunner(trees, call, recorder, spec, opening))


def _capture(
    serve: Serve, trees: RevisionGuard, folder: str, given: SubjectArguments, settings: Settings, root: Path
) -> None:
    with open_group(given, settings, root) as group:
        trees.check(also=[str(file) for file in group.main.subject.source_files()])
        capture.save(group, Path(folder), Path(trees.own), trees.files_used())
    serve(SimpleNamespace(runtime="", opening=Sample(0, 0)))


def host(
    serve: Serve,
    test: dict[str, Any],
    trees: dict[str, Any],
    interpreter: dict[str, Any],
    temporary: str,
    spec: dict[str, Any] | None = None,
    report: str | None = None,
    capture_folder: str | None = None,
) -> None:
    """Serves the test's call by `spec`, or else saves its subject, of any kind, in `capture_folder`.

    The random generators are seeded, so that both sides draw the same weights and inputs.
    """
    wanted, places, heap_padding = TestToRun(**test), RevisionGuard(**trees), _shuffle_heap()
    places.enter(wanted, Interpreter(**interpreter))
    for framework in REGISTRY.values() if spec else ():
        os.environ.update(framework.set_up_worker((spec or {})["threads"]))
    watcher = UsageWatcher()
    if report:
        watcher.start()
    seed_everything(0, is_worker=True)
    file = places.moved(wanted.file)
    if not os.path.exists(file):
        raise RunnerError(f"{_NO_SUCH_TEST}.", code=NO_SUCH_TEST)
    arguments = [file, f"--rootdir={places.moved(wanted.root)}", f"--basetemp={temporary}"]
    if wanted.config_file and os.path.exists(config_file := places.moved(wanted.config_file)):
        arguments += ["-c", config_file]
    if capture_folder:
        plugin = _Host(wanted, partial(_capture, serve, places, capture_folder))
    else:
        assert spec
        started = Sample(time.perf_counter(), time.thread_time())
        plugin = _Host(wanted, partial(_serve_call, serve, places, CallSpec(**spec), wanted.part, started))
    with using_threads(spec["threads"]) if spec else contextlib.nullcontext():
        pytest.main(
            [*arguments, *wanted.options, *_FIXED_OPTIONS.split(), *(f"-pno:{name}" for name in _UNUSED_PLUGINS)],
            [plugin],
        )
    del heap_padding
    if not plugin.has_served:
        places.check()  # It may have failed on being refused a file of the working tree.
        raise plugin.refusal or RunnerError(f"{plugin.problem.rstrip('.')}.", code=plugin.error_code)
    if report:
        Path(report).write_bytes(pickle.dumps(watcher.result(places.files_used())))
