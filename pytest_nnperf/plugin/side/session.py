"""The program of a side: an ordinary pytest session, which runs the tests that its owner asks for.

After collection, each pass over the tests is a fork, if the session holds nothing that forks would share. That spares
importing the same packages again. Otherwise the session makes one pass, and ends.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import itertools
import os
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any

import pytest

from ...core import clocks
from ...core.errors import NnperfError
from ...measure import system
from ...measure.protocol import PassEnd, PassStart, RunTests, StartSession, TestEnd
from ...measure.server import Server
from ...subjects.frameworks.torch.hooks import keep_uncompiled
from ...subjects.runners import NO_SUCH_CALL, NO_SUCH_TEST, Sample
from ..fixture_interface import Fixture
from ..flags import SIDE
from ..outcome import failure_line, identify, relative_file
from .pause import Pause, PausingFixture
from .trees import RevisionGuard
from .watcher import SESSION, UsageWatcher, absolute

_OPTIONS = (
    "--nnperf --assert=plain -p no:randomly -p no:rerunfailures -p no:timeout -p no:faulthandler -o log_file= "
    "-o required_plugins= -o strict=false -o strict_config=false -W ignore::pytest.PytestConfigWarning "
    "-p no:unraisableexception"
)
_UNSET = (
    "cov_source numprocesses tx looponfail xmlpath htmlpath report_log json_report pastebin debug log_file usepdb "
    "trace maxfail keyword markexpr deselect lf failedfirst stepwise stepwise_skip cacheclear"
)
"""The options that select tests, start processes, trace the code, or write to the files of the user's own session."""
_WRITES = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2, "os.symlink": 2, "os.link": 2}
"""The audit events that change a folder's entries, with how many of their first arguments are paths."""
_REWRITES = ("os.truncate", "os.chmod", "os.utime", "shutil.rmtree", "sqlite3.connect")
_NOT_STARTED = "pytest did not start there; check its configuration"
_USE_THREADS = ("numpy", "torch", "jax")


def _seed(module: str) -> None:
    """Both sides must draw the same weights and inputs."""
    if module == "torch":
        sys.modules[module].manual_seed(0)
    else:
        sys.modules[module].seed(0)


class SidePlugin:
    __name__ = SIDE

    def __init__(self, server: Server, request: StartSession) -> None:
        self.server, self.spec, self.name = server, request.spec, request.name
        os.makedirs(self.spec.launch.shared, exist_ok=True)
        self.trees = RevisionGuard(self.spec)
        self.watcher = UsageWatcher(() if self.spec.tree else self.spec.launch.watched_folders, self.spec.launch.shared)
        self._scopes: list[Hashable] = []
        """Those that the current test starts from."""
        self._items, self._files, self.has_served = dict[str, pytest.Item](), list[str](), False
        self._problems = {"": _NOT_STARTED}
        """Why each file, or the session, did not get as far as its tests."""
        self._end, self._collecting, self._own_files = TestEnd(""), contextlib.ExitStack(), set[int]()
        self._collection = Sample(0.0, 0.0)
        self._start_clocks()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Both sides have this hook, so that it costs them alike."""
        if event == "open":
            if path := absolute(arguments[0]):
                self._on_open(path, arguments[2])
        elif event in _WRITES:
            for path in filter(None, map(absolute, arguments[: _WRITES[event]])):
                self.trees.before_writing(os.path.dirname(path), True)
        elif event in _REWRITES:
            if path := absolute(arguments[0]):
                self.trees.before_writing(path, True)
        elif handler := self.watcher.handlers.get(event):
            handler(*arguments)

    def _on_open(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.trees.before_writing(path, not flags & os.O_TRUNC)
        if not flags & os.O_WRONLY:
            self.trees.opened.add(path)
        if self.watcher.handlers and not path.startswith("/proc/"):
            self.watcher.on_open(path, flags)

    def start_threads(self) -> None:
        """`threads` is a starting value. It is set as late as can be, so that the user's and the program's own win."""
        for name in ("OMP_NUM_THREADS", "PJRT_NPROC"):
            os.environ.setdefault(name, str(self.spec.threads))
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of a GPU for each side.

    def _loading(self, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noting(spec: Any) -> Any:
            if spec.name in _USE_THREADS:
                self.start_threads()
            with self.watcher.importing(spec):
                module = load(spec)
            if spec.name in ("numpy.random", "torch"):
                _seed(spec.name)
            elif spec.name == "onnxruntime.capi._pybind_state":
                self.trees.note_sessions()
            elif spec.name == "torch._dynamo":
                keep_uncompiled(self.audit, builtins.__import__)
            elif spec.name == "jax":  # What the test compiles before its call counts too.
                importlib.import_module("pytest_nnperf.subjects.frameworks.jax.framework").Jax().compilations()
            return module

        return noting

    def main(self) -> None:
        launch, moved = self.spec.launch, self.trees.moved
        try:
            self.trees.enter()
        except NnperfError as error:
            self._problems[""] = str(error)
            return
        files = [file for name in self.spec.files if os.path.exists(file := moved(os.path.join(launch.root, name)))]
        if not files:
            self._problems.clear()
            return
        self._files = files
        temporary = os.path.join(tempfile.mkdtemp(dir=launch.shared), "pytest")
        arguments = [moved(each) for each in launch.arguments if each != "--"]
        arguments += [*files, f"--rootdir={moved(launch.root)}", f"--basetemp={temporary}", *_OPTIONS.split()]
        if launch.config_file and os.path.exists(config_file := moved(launch.config_file)):
            arguments += ["-c", config_file]
        bootstrap: Any = sys.modules["importlib._bootstrap"]
        bootstrap._load_unlocked = self._loading(bootstrap._load_unlocked)
        sys.addaudithook(self.audit)
        random.seed(0)
        with self._collecting:
            self._collecting.enter_context(self.watcher.watching())
            pytest.main(arguments, [self])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, None, None]:
        vars(early_config.known_args_namespace)["cov_source"] = []
        self._own_files = set(system.open_files())  # pytest has begun to capture.
        self._start_clocks()
        try:
            yield
        except Exception as error:
            self._problems[""] = f"a conftest.py failed: {getattr(error, 'cause', error)!r}"
            raise
        unknown = parser.parse_known_and_unknown_args(args)[1]  # This commit may lack an option of today's.
        args[:] = [each for each in args if not (each in unknown and each.startswith("-"))]

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        options, defaults = vars(config.option), vars(config._parser.parse_known_args([]))
        options |= {name: defaults.get(name) for name in (*_UNSET.split(), "dist") if name in options}
        config.args = self._files
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        is_module = isinstance(collector, pytest.Module)
        with self.watcher.scope(str(collector.path)) if is_module else contextlib.nullcontext():
            report = yield
        if not report.passed:
            problem = f"it failed: {failure_line(report)}" if report.failed else "it was skipped"
            self._problems[relative_file(collector.config, collector.path) if is_module else ""] = problem
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[identify(item)] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        with self.watcher.scope(fixturedef, is_new=True):
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._end.code:
            self._end = TestEnd(f"it failed: {failure_line(report)}" if report.failed else "it was skipped")

    def fixture(self, request: pytest.FixtureRequest) -> Fixture:
        session = self.server, self.trees, self.watcher, self._scopes
        return PausingFixture(request, Pause(*session, self.start_threads, self._opening, self.spec.launch.shared))

    def _start_clocks(self) -> None:
        """They go on from the end of collection. A fork's CPU clock starts anew."""
        self._started = clocks.wall_s() - self._collection.wall_s, clocks.thread_cpu_s() - self._collection.cpu_s

    def _opening(self) -> Sample:
        return Sample(clocks.wall_s() - self._started[0], clocks.thread_cpu_s() - self._started[1])

    def _can_fork(self) -> bool:
        """Forks would share any thread, child process, socket or open file that collection has left."""
        if sys.platform != "linux":
            return False
        files = [file for number, file in system.open_files().items() if number not in self._own_files]
        is_quiet = len(system.threads(os.getpid())) == 1 and not system.descendants(os.getpid())
        return is_quiet and set(files) <= {os.devnull, "/dev/urandom"}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._collection = self._opening()
        self._collecting.close()
        if self._problems[""] == _NOT_STARTED:
            del self._problems[""]
        if "numpy" in sys.modules:  # Each pass would import it otherwise.
            importlib.import_module("pytest_nnperf.plugin.side.calls")
        gc.collect()  # Importing leaves a full collection due, and it would land in one side's timed calls.
        can_fork, self.has_served = self._can_fork(), True
        while isinstance(request := self.server.serve(), RunTests):
            if not can_fork:
                self.run_tests(request, session)
                break
            if not (child := os.fork()):
                code = 1
                try:
                    self.run_tests(request, session)
                    code = 0
                finally:
                    os._exit(code)
            if status := os.waitpid(child, 0)[1]:  # The owner learns what happened from how this process ends.
                _end_as(os.waitstatus_to_exitcode(status))
            for orphan in system.descendants(os.getpid()):
                _kill(orphan)
            self.server.send(PassEnd(True))
        return True

    def run_tests(self, request: RunTests, session: pytest.Session | None) -> None:
        self.server.send(PassStart(os.getpid()))
        self._start_clocks()
        items = [self._items.get(test) for test in request.tests]
        with self.watcher.watching() if request.watches else contextlib.nullcontext(), _tearing_down(session):
            for at, (test, item) in enumerate(zip(request.tests, items, strict=True)):
                problem = self._problems.get(test.partition("::")[0]) or self._problems.get("")
                self._end = TestEnd(problem) if problem else TestEnd("it has no such test", NO_SUCH_TEST)
                if item:
                    self._run_test(item, next(filter(None, itertools.islice(items, at + 1, None)), None))
                try:
                    self.trees.check()  # It may have failed on being refused a file of the working tree.
                except NnperfError as error:
                    self._end = TestEnd(str(error))
                self.server.send(self._end)

    def _run_test(self, item: pytest.Item, following: pytest.Item | None) -> None:
        self._end = TestEnd("the test ended without that call", NO_SUCH_CALL)
        for module in {"random", "numpy.random", "torch"} & sys.modules.keys():
            _seed(module)
        conftests = (file for folder in item.path.parents if os.path.exists(file := str(folder / "conftest.py")))
        self._scopes = [SESSION, *conftests, str(item.path), pytest.Item]
        self.watcher.start_test()
        with self.watcher.scope(pytest.Item, is_new=True):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)


@contextlib.contextmanager
def _tearing_down(session: Any) -> Iterator[None]:
    """After an interrupt, the fixtures that are still set up must be torn down."""
    try:
        yield
    except BaseException:
        session._setupstate.teardown_exact(None)
        raise


def _kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _end_as(code: int) -> None:
    for orphan in system.descendants(os.getpid()):
        _kill(orphan)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def run(server: Server, request: StartSession) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    side = SidePlugin(server, request)
    side.main()
    if not side.has_served and isinstance(tests := server.serve(), RunTests):  # Each test is told why.
        side.run_tests(tests, None)
    server.send(PassEnd(False))
