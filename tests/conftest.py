import importlib
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime  # noqa: F401  pytester unloads what a run imports, and native modules cannot be loaded twice.
import pytest

import pytest_nnperf.cli.commands
import pytest_nnperf.plugin.fixture
from pytest_nnperf.core.results import Roofline
from pytest_nnperf.measure import processes, worker
from pytest_nnperf.subjects.onnx import subject
from pytest_nnperf.subjects.onnx.runtime import devices, session
from tests import models
from tests.repos import Repo

ONE_TEST = """
def test_model(nnperf):
    nnperf("model.onnx")
"""
ON_FIRST_USE = (
    "history.against history.conflicts plugin.rerun.origin plugin.summary references.code.old_side report.github "
    "report.render subjects.call.graphs subjects.call.subject subjects.generation.loading"
)
OTHER_PLUGINS = ("randomly", "benchmark", "xdist", "pytest_cov", "rerunfailures", "anyio")


def pytest_configure():
    """Loads what the plugin imports on first use, for the same reason, and lets WebGPU run without a GPU."""
    import filelock  # noqa: F401
    import jinja2  # noqa: F401
    import jsonschema  # noqa: F401
    import tomli  # noqa: F401

    for name in ON_FIRST_USE.split():
        importlib.import_module(f"pytest_nnperf.{name}")

    software_vulkan = "/usr/lib/chromium/vk_swiftshader_icd.json"
    if os.path.exists(software_vulkan) and not os.path.exists("/dev/dri"):
        os.environ.setdefault("VK_ICD_FILENAMES", software_vulkan)
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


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
    real = worker._connect

    def connect(program, huge_pages):
        return real(program, huge_pages) if program.is_single_use else worker._ThisProcess(program)

    monkeypatch.setattr(worker, "_connect", connect)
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

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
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
        """`keep` names other plugins to leave on. `in_subprocess` uses a process of its own, and so the real clock."""
        off = [f"-pno:{name}" for name in OTHER_PLUGINS if name not in keep]
        runner = self.pytester.runpytest_subprocess if in_subprocess else self.pytester.runpytest_inprocess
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


@pytest.fixture
def project(pytester, clock, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # A test file may be rewritten within one tick of the clock.
    return Project(pytester)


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
    return Repo(project)


@pytest.fixture
def workers(monkeypatch):
    """The program of each worker that is started."""
    started, start = [], processes.start

    def noting(program, *arguments, **options):
        if program.is_single_use:
            started.append(program)
        return start(program, *arguments, **options)

    monkeypatch.setattr(processes, "start", noting)
    return started
