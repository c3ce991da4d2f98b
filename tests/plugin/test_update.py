import errno
import json
import os
import re
from importlib import resources

import jsonschema
import pytest

from tests import models


def test_a_baseline_is_fit_for_review(project):
    project.save(models.mlp(source=str(project.path / "net.py")))
    project.record()
    text = project.baseline.read_text()
    schema = json.loads((resources.files("pytest_nnperf") / "schemas" / "baseline.schema.json").read_text())
    jsonschema.validate(json.loads(text), schema)
    assert sum('"op_type"' in line for line in text.splitlines()) == 6 and text.endswith("}\n")
    assert str(project.path) not in text and not re.search(r"20\d\d-\d\d", text)
    assert '"source":"net.py:10"' in text


def test_new_weights_or_a_moved_line_leave_the_files_as_they_are(project, clock):
    project.save(models.mlp(source="old.py"))
    project.record()
    before = project.files()
    project.save(models.mlp(seed=3, source="new.py"))
    clock.factor = 1.3
    assert "no baseline was changed" in project.record().text
    assert project.files() == before


def test_an_update_accepts_a_regression_and_says_what_changed(project):
    project.record()
    old_twin = project.twin
    project.save(models.mlp((32, 128, 16)))
    assert re.search(r"recorded \S+test_model.json: flops \+100.0%.*ops changed", project.record().text)
    assert len(project.files()) == 2 and project.twin != old_twin
    project.check().assert_outcomes(passed=1)


def test_another_machine_rewrites_nothing_for_its_time_and_a_new_graph_drops_the_others(project):
    def machines():
        return [key.split(",")[0] for key in json.loads(project.baseline.read_text())["times"]]

    project.record("--nnperf-machine=laptop")
    before = project.files()
    project.check("--nnperf-machine=runner").assert_outcomes(passed=1, warnings=0)
    project.record("--nnperf-machine=runner")
    assert (machines(), project.files()) == (["laptop"], before)
    project.save(models.mlp((32, 65, 16)))
    project.record("--nnperf-machine=runner")
    assert machines() == ["runner"]


@pytest.mark.parametrize(
    "source",
    [
        "@pytest.mark.flops_budget(1)\ndef test_model(nnperf): nnperf('model.onnx')",
        "def test_model(nnperf): assert not nnperf('model.onnx')",
        "def test_model(nnperf): nnperf('model.onnx'); pytest.skip()",
        "@pytest.mark.xfail\ndef test_model(nnperf): assert not nnperf('model.onnx')",
        "def test_model(nnperf, request): nnperf('model.onnx'); request.addfinalizer(lambda: 1 / 0)",
    ],
    ids=["budget", "assertion", "skip", "xfail", "teardown"],
)
def test_a_test_that_does_not_pass_records_nothing(project, source):
    project.test(source)
    assert "test_it.py::test_model: 24.6 kFLOPs" in project.run("--nnperf-update").text
    assert not project.files()


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_full_disk_leaves_the_old_baseline_as_it_was(project, monkeypatch, failing_write):
    project.record()
    before, writes = project.files(), []
    project.save(models.mlp((32, 128, 16)))

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    result = project.run("--nnperf-update")
    assert result.ret == 1 and "No space left on device" in result.text
    assert project.files() == before


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_during_an_update_leaves_a_usable_baseline(project, renames):
    project.record()
    project.save(models.mlp((32, 128, 16)))
    killer = f"""
        import os
        from pytest_nnperf.measure.worker import _HostedRunner, Sample
        _HostedRunner.run = lambda self, calls, *rest, **named: [Sample(1e-3, 1e-3)] * calls
        real, done = os.replace, []
        def replace(source, target):
            if len(done) < {renames} or "baselines" not in str(target):
                real(source, target)
            done.extend([target] * ("baselines" in str(target)))
            if len(done) > {renames} or len(done) == 2:
                os._exit(137)
        os.replace = replace
    """
    project.test(killer, "conftest.py")
    assert project.run("--nnperf-update", in_subprocess=True).ret == 137
    (project.path / "conftest.py").unlink()
    project.save(models.mlp((32, 128, 16) if renames == 2 else (32, 64, 16)))
    project.check().assert_outcomes(passed=1)


def test_odd_parameter_ids_and_paths_with_spaces(project):
    source = """
        @pytest.mark.parametrize("x", ["a/b", "../../up", "模型", "x" * 300, "Case", "case", "a::b", "it's"])
        def test_model(nnperf, x): nnperf("model.onnx")
    """
    project.test(source, "my tests/test_odd.py")
    project.record("my tests")
    assert len({name.lower() for name in project.files()}) == 16
    assert all(name.startswith("my tests/test_odd/") for name in project.files())
    result = project.run("--nnperf", "my tests")
    result.assert_outcomes(passed=8)
    assert "stale" not in result.text
