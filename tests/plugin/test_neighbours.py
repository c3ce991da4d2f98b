"""Beside other plugins, and in runs that do not use this one."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import pytest

from tests import models
from tests.conftest import GIVEN_DEVICE_LIMITS

THREE = """
@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_model(nnperf, name):
    assert nnperf(f"{name}.onnx").timing.median_s > 0
"""
WATCH_WRITES = """
import os
def pytest_configure(config):
    if hasattr(config, "workerinput"):
        from pytest_nnperf.references.baseline import storage
        storage.write = storage.remove = lambda *arguments: os._exit(1)
"""
ROOMY = "tolerance = { latency = '100%', drift = 'off' }"


def test_a_run_that_does_not_use_the_plugin_imports_nothing_heavy(project):
    project.test("""
        import sys
        def test_imports(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("nnperf")
            assert not {"numpy", "onnx", "onnxruntime", "jsonschema", "jinja2", "filelock"} & set(sys.modules)
    """)
    result = project.run(in_subprocess=True)
    result.assert_outcomes(passed=1)
    assert "= nnperf =" not in result.text


def test_an_unchanged_graph_imports_nothing_that_only_calls_services_or_diffs_need(project):
    project.test("""
        import sys
        def test_model(nnperf):
            nnperf("model.onnx")
            slow = {"asyncio", "unittest.mock", "urllib.request", "packaging.requirements", "rapidfuzz"}
            assert not slow & set(sys.modules)
    """)
    for flag in ("--nnperf-update", "--nnperf"):
        project.run(flag, in_subprocess=True).assert_outcomes(passed=1)


@contextlib.contextmanager
def local_workers(folder):
    yield ["-n2"]


@contextlib.contextmanager
def socket_worker(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve = (
        "from execnet.script import socketserver as s; from execnet.gateway_base import get_execmodel;"
        f"s.execmodel = get_execmodel('thread'); s.startserver(s.bind_and_listen('127.0.0.1:{port}', s.execmodel))"
    )
    environment = os.environ | {"PYTEST_PLUGINS": "nnperf,xdist"}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", serve], cwd=folder, env=environment, stdout=subprocess.PIPE
    ) as server:
        try:
            server.stdout.readline()
            yield ["--dist=load", "--tx", f"socket=127.0.0.1:{port}//chdir={folder}"]
        finally:
            server.kill()


@pytest.mark.parametrize("start", [local_workers, socket_worker])
def test_xdist_workers_time_and_only_the_controller_writes(project, start):
    project.configure(ROOMY + "\ntwin = 'exact'")
    project.test(THREE)
    project.test(GIVEN_DEVICE_LIMITS + WATCH_WRITES, "conftest.py")
    for name in "abc":
        project.save(models.power(2), f"{name}.onnx")
    with start(project.path) as workers:
        project.record(*workers, keep=["xdist"], in_subprocess=True)
    assert sum(name.endswith(".json") for name in project.files()) == 3
    project.save(models.power(2.5), "b.onnx")
    project.test(THREE.replace(', "c"', ""))
    with start(project.path) as workers:
        result = project.check(*workers, "--nnperf-prune", "--junitxml=junit.xml", keep=["xdist"], in_subprocess=True)
    assert [test["outcome"] for test in result.tests] == ["passed", "failed"]
    assert "pruned baselines/test_it/test_model[c].json" in result.text
    assert (project.path / "junit.xml").read_text().count('name="nnperf.flops"') == 2


def test_with_coverage_benchmarks_random_order_strict_markers_and_warnings_as_errors(project):
    project.configure(ROOMY)
    project.test("""
        @pytest.mark.flops_budget(1e9)
        @pytest.mark.nnperf(threads=1)
        def test_model(nnperf, benchmark):
            nnperf("model.onnx")
            benchmark.pedantic(int)
    """)
    strict = ["-Werror", "--strict-markers", "--cov=.", "--junitxml=junit.xml", "--nnperf-report=page.html"]
    for flag in ("--nnperf-update", "--nnperf"):
        project.run(flag, *strict, keep=["pytest_cov", "benchmark", "randomly"], in_subprocess=True).assert_outcomes(
            passed=1
        )


def test_a_rerun_is_reported_once_with_its_last_outcome(project):
    project.test("""
        tries = []
        def test_model(nnperf):
            nnperf("model.onnx")
            tries.append(1)
            assert len(tries) > 1
    """)
    project.record("--reruns=1", keep=["rerunfailures"])
    result = project.check("--reruns=1", "--junitxml=junit.xml", keep=["rerunfailures"])
    assert [test["outcome"] for test in result.tests] == ["passed"]
    assert len(re.findall("^passed test_it", result.text, re.MULTILINE)) == 1


def test_no_session_or_scratch_folder_outlives_its_test(project, monkeypatch, tmp_path):
    import gc

    import onnxruntime

    def sessions():
        return {each for each in gc.get_objects() if type(each) is onnxruntime.InferenceSession}

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = sessions()
    gc.disable()
    try:
        project.record()
        project.check()
        alive = sessions() - before
    finally:
        gc.enable()
    assert not alive and not list(tmp_path.glob("nnperf-*/*"))
