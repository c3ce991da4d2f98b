import compileall
import functools
import gc
import json
import os
import re
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import pytest_nnperf.cli
from pytest_nnperf.core.results import Roofline
from pytest_nnperf.measure import worker
from pytest_nnperf.measure.session import SideSession
from pytest_nnperf.subjects.call import keys
from pytest_nnperf.subjects.onnx import subject
from pytest_nnperf.subjects.onnx.runtime import devices, session
from tests import models, needs
from tests.repos import Repo
from tests.wheels import Packages

ONE_TEST = """
def test_model(nnperf):
    nnperf("model.onnx")
"""
GIVEN_DEVICE_LIMITS = f"""
import {subject.__name__} as subject
from {Roofline.__module__} import Roofline
subject.device_limits = lambda *arguments: Roofline(1e11, 1e10)
"""
"""A conftest.py that spares a run in a subprocess from measuring the device's limits, as `no_workers` does here."""
ONLY_OUR_PLUGIN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "nnperf"}
"""Workers and child processes inherit these variables, so they too start without the other installed plugins."""
UNUSED_BUILTIN_PLUGINS = (
    "debugging doctest faulthandler legacypath pastebin setuponly setupplan stepwise threadexception unittest "
    "unraisableexception"
)
"""Registering plugins is much of the time of a small run, and every worker repeats it."""
NEEDS_A_FRAMEWORK = re.compile(r'^needs\.packages\("(torch|tensorflow|jax)"', re.M)
SLOW_FIXTURES = {"project", "exporter", "started"}
"""They run pytest, export from torch, or start workers. A test that uses one is slow, unless it is marked `quick`."""
LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(pytest_nnperf.__file__),
)


class SnapshotThatKeepsLibraries:
    """Replaces pytester's snapshot of `sys.modules`, which unloads everything that a test or an inner run imported.

    This one unloads only the project's modules. Native modules cannot be loaded twice, and others are slow to.
    """

    def __init__(self, preserve=None):
        self._saved = dict(sys.modules)

    def restore(self):
        added = sys.modules.keys() - self._saved.keys()
        for name in [name for name in added if not self._is_library(name.partition(".")[0])]:
            del sys.modules[name]
        sys.modules.update(self._saved)

    @staticmethod
    def _is_library(package):
        attributes = getattr(sys.modules.get(package), "__dict__", {})
        location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
        return location is None or location.startswith(LIBRARY_FOLDERS)


def pytest_configure(config):
    """Makes inner runs quick to start, and lets WebGPU run without a GPU."""
    # Inner runs write no bytecode, so each new process would compile whatever has none yet.
    import filelock  # noqa: F401
    import jinja2  # noqa: F401
    import jsonschema  # noqa: F401
    import onnxruntime  # noqa: F401
    import tomli  # noqa: F401

    compileall.compile_dir(os.path.dirname(pytest_nnperf.__file__), quiet=2)

    gc.set_threshold(50_000)  # The default is 700, and there is a full collection before each test anyway.
    patch = pytest.MonkeyPatch()
    patch.setattr("_pytest.pytester.SysModulesSnapshot", SnapshotThatKeepsLibraries)
    # This only warns about misplaced decorators, and it inspects every attribute of every plugin in every run.
    patch.setattr("_pytest.fixtures.FixtureManager._check_for_wrapped_fixture", lambda *_: None, raising=False)
    config.add_cleanup(patch.undo)

    software_vulkan = "/usr/lib/chromium/vk_swiftshader_icd.json"
    if os.path.exists(software_vulkan) and not os.path.exists("/dev/dri"):
        os.environ.setdefault("VK_ICD_FILENAMES", software_vulkan)
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


@functools.cache
def needs_a_framework(path):
    return path.match("test_*.py") and bool(NEEDS_A_FRAMEWORK.search(path.read_text("utf-8")))


def pytest_ignore_collect(collection_path, config):
    """Deselecting a module would still import it, and with it torch or TensorFlow."""
    return (config.getoption("markexpr").startswith("not frameworks") and needs_a_framework(collection_path)) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_a_framework(item.path):
            item.add_marker(pytest.mark.frameworks)
        if SLOW_FIXTURES.intersection(item.fixturenames) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hides all older objects from the garbage collector, and so from `gc.get_objects`.

    The package scans that list for each torch call that it counts, and the frameworks put a million objects in it.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def whole_heap():
    """For a test in which the package must find objects that are older than the test, such as a library's functions."""
    gc.unfreeze()
    keys._names_in_functions.cache_clear()


@pytest.fixture(scope="session")
def exporter():
    """torch builds the same table of ONNX ops for each export, which is most of the time that a small one takes."""
    needs.packages("torch", "onnxscript")
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith("GITHUB_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


class FakeClock:
    """A session's calls take a time that follows from its model's size, times `factor`. The model still runs once."""

    def __init__(self):
        self.factor = 1.0
        self.seconds = lambda spec: 1e-3 + 1e-9 * os.path.getsize(spec.model)
        self.waiting = lambda spec: 0.0
        """Wall time in which the thread does not run."""
        self.kernel_us = None
        """If set, it gives each kernel's time in a profile, from the spec and the op type."""
        self.calls = []
        """The session of each request to run."""

    def run(self, real, running, calls, dropped=0, with_copies=False):
        if running._spec.profile_folder or running not in self.calls:
            real(running, 1, 0, with_copies)
        self.calls.append(running)
        times = (self.seconds(running._spec) * self.factor for _ in range(calls))
        return [(seconds + self.waiting(running._spec), seconds) for seconds in times]

    def profile(self, real, running):
        path = Path(real(running))
        if self.kernel_us:
            events = sorted(json.loads(path.read_text()), key=lambda event: event["ts"] + event["dur"])
            now = run_start = 0
            for event in events:
                if event["name"].endswith("_kernel_time"):
                    event.update(ts=now, dur=self.kernel_us(running._spec, event["args"]["op_name"]))
                    now += event["dur"] + 1
                elif event["name"] == "model_run":
                    event.update(ts=run_start, dur=now - run_start)
                    now = run_start = now + 1
            path.write_text(json.dumps(events))
        return str(path)

    def slow_down_powers(self):
        """As on a real machine, `models.power(2.5)` takes many times as long as `models.power(2)`, all in its Pow."""

        def power_us(spec):
            return 1000 if np.float32(2.5).tobytes() in Path(spec.model).read_bytes() else 10

        self.kernel_us = lambda spec, op_type: power_us(spec) if op_type == "Pow" else 50
        self.seconds = lambda spec: (100 + power_us(spec)) / 1e6


def per_session(draw):
    """Calls `draw(spec)` once for each session, which then keeps that value."""
    drawn = {}

    def value(spec):
        if id(spec) not in drawn:
            drawn[id(spec)] = (spec, draw(spec))  # Holding the spec keeps its id from being used again.
        return drawn[id(spec)][1]

    return value


@pytest.fixture
def no_workers(monkeypatch):
    """Runners are hosted in this process, where a test can reach them, and a device's limits are given."""
    monkeypatch.setattr(worker, "_connect", lambda program, huge_pages: worker._ThisProcess(program))
    monkeypatch.setattr(subject, "device_limits", lambda *arguments: Roofline(1e11, 1e10))


@pytest.fixture
def clock(monkeypatch, no_workers):
    fake, run, profile = FakeClock(), session.Session.run, session.Session.profile
    monkeypatch.setattr(session.Session, "run", lambda *arguments: fake.run(run, *arguments))
    monkeypatch.setattr(session.Session, "profile", lambda running: fake.profile(profile, running))
    monkeypatch.setattr("pytest_nnperf.measure.timing._MAX_RUNS", 12)
    return fake


@pytest.fixture
def fresh_devices():
    caches = (devices.choose, devices.problem)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


def checks(result):
    """Those of the first test of `Project.check`, by metric."""
    return {check["metric"]: check for check in result.tests[0]["checks"]}


class Project:
    """A user's repository: model.onnx and a test of it."""

    def __init__(self, pytester, recordings):
        self.pytester, self.path, self._recordings = pytester, pytester.path, recordings
        self.baseline = self.path / "baselines" / "test_it" / "test_model.json"
        self.save(models.mlp())
        self.test(ONE_TEST)
        self.configure("")

    def save(self, model, name="model.onnx"):
        onnx.save(model, self.path / name)

    def test(self, source, name="test_it.py"):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text("import pytest\n" + textwrap.dedent(source), encoding="utf-8")

    def configure(self, settings):
        text = f'[tool.pytest.ini_options]\n[tool.nnperf]\ndevice = "cpu"\n{textwrap.dedent(settings)}'
        (self.path / "pyproject.toml").write_text(text, encoding="utf-8")

    def run(self, *arguments, keep=(), in_subprocess=False):
        """`keep` names other plugins to load. `in_subprocess` uses a process of its own, and so the real clock."""
        off = [f"-pno:{name}" for name in UNUSED_BUILTIN_PLUGINS.split() if not (keep or in_subprocess)]
        runner = self.pytester.runpytest_subprocess if in_subprocess else self.pytester.runpytest_inprocess
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTEST_PLUGINS", ",".join(["nnperf", *keep]))
            result = runner("-rN", *off, *map(str, arguments))
        result.text = result.stdout.str() + "\n" + result.stderr.str()
        result.words = " ".join(result.text.split())
        assert "INTERNALERROR" not in result.text
        assert "pytest_nnperf/" not in result.text, "our traceback reached the user"
        assert "During handling of the above" not in result.text, "a message was shown twice"
        return result

    def record(self, *arguments, **options):
        result = self.run("--nnperf-update", *arguments, **options)
        assert result.ret == 0, result.text
        return result

    def record_or_copy(self):
        """Records, or copies the baselines from an earlier test of this module whose project had the same files.

        Use it only for a first recording that is made before the test sets the clock or patches anything.
        """
        paths = (path for path in self.path.rglob("*") if path.is_file() and ".git" not in path.parts)
        key = frozenset((path.relative_to(self.path), path.read_bytes()) for path in paths)
        if key not in self._recordings:
            self.record()
            self._recordings[key] = self.files()
        for name, content in self._recordings[key].items():
            (self.path / "baselines" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / "baselines" / name).write_bytes(content)

    def check(self, *arguments, **options):
        """Runs the gate. The result has the report's entries, and the first one's verdicts by metric."""
        result = self.run("--nnperf", "--nnperf-report=report.json", *arguments, **options)
        result.report = json.loads((self.path / "report.json").read_text())
        result.tests = result.report["tests"]
        result.verdicts = {each["metric"]: each["verdict"] for test in result.tests[:1] for each in test["checks"]}
        return result

    def files(self):
        folder = self.path / "baselines"
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def edit_baseline(self, edit):
        data = json.loads(self.baseline.read_text())
        edit(data)
        self.baseline.write_text(json.dumps(data))

    @property
    def twin(self):
        return next(self.baseline.parent.glob("test_model.*.twin"))


@pytest.fixture(scope="module")
def recordings():
    """See `Project.record_or_copy`."""
    return {}


@pytest.fixture
def project(pytester, clock, monkeypatch, recordings):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # A test file may be rewritten within one tick of the clock.
    for name, value in ONLY_OUR_PLUGIN.items():
        monkeypatch.setenv(name, value)
    return Project(pytester, recordings)


@pytest.fixture
def cli(capsys):
    """Runs the nnperf command. Returns its exit code, its output and its errors."""

    def run(*arguments):
        capsys.readouterr()
        code = pytest_nnperf.cli.main(list(map(str, arguments)))
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def repo(project):
    needs.program("git")
    return Repo(project)


@pytest.fixture
def packages(tmp_path, monkeypatch):
    return Packages(tmp_path, monkeypatch)


@pytest.fixture
def sessions(monkeypatch):
    """For each side's session that is started, whether it is in the working tree ("new") or in a commit ("old")."""
    started, start = [], SideSession.__init__

    def noting(session, spec, *arguments):
        started.append("old" if spec.tree else "new")
        start(session, spec, *arguments)

    monkeypatch.setattr(SideSession, "__init__", noting)
    return started
