import contextlib
import json
import random
from dataclasses import replace
from importlib import resources
from xml.etree import ElementTree

import jsonschema
import pytest

from pytest_nnperf.report import render, whole_run
from pytest_nnperf.report.options import FORMATS, Options
from tests import models
from tests.plugin.test_damaged_baselines import mutated

SUITE = """
def test_fine(nnperf): nnperf("model.onnx")
def test_worse(nnperf): nnperf("other.onnx")
"""


@pytest.fixture
def regressed(project):
    project.test(SUITE)
    (project.path / "net.py").touch()
    project.save(models.mlp(), "other.onnx")
    project.record_or_copy()
    project.save(models.mlp((32, 64, 16, 900), source="net.py"), "other.onnx")
    return project


def test_the_json_report_follows_its_schema_and_is_written_without_a_summary(regressed):
    result = regressed.check("--no-summary")
    schema = json.loads((resources.files("pytest_nnperf") / "schemas" / "report.schema.json").read_text())
    jsonschema.validate(result.report, schema)
    fine, worse = result.tests
    assert (fine["nodeid"], fine["outcome"], worse["outcome"]) == ("test_it.py::test_fine", "passed", "failed")
    assert {(each["name"], each["change"]) for each in worse["op_diff"]} >= {("net/layer.2/MatMul", "added")}
    assert len(fine["result"]["ops"]) == 6 and fine["result"]["timing"]["device"] == "cpu"


def test_github_gets_a_step_summary_and_an_annotation_on_the_blamed_line(regressed, monkeypatch):
    summary = regressed.path / "summary.md"
    summary.write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(regressed.path.parent))
    result = regressed.run("--nnperf", "--nnperf-tolerance=latency=off", "--nnperf-report=out/comment.md")
    result.stdout.fnmatch_lines(
        [f"::error file={regressed.path.name}/net.py,line=12,title=nnperf::*test_worse*layer.2/MatMul*"]
    )
    text = summary.read_text()
    assert text.startswith("earlier step\n") and "1 failed, 1 passed" in text
    comment = (regressed.path / "out" / "comment.md").read_text()
    assert comment in text and comment.index("test_worse") < comment.index("test_fine")


def test_metrics_reach_junit_xml(regressed):
    regressed.run("--nnperf", "--junitxml=junit.xml", "-Werror")
    case = ElementTree.parse(regressed.path / "junit.xml").find(".//testcase[@name='test_fine']")
    properties = {each.get("name"): each.get("value") for each in case.iter("property")}
    assert (properties["nnperf.flops"], properties["nnperf.device"]) == ("24576", "cpu")
    assert "nnperf.latency_ratio" not in properties, "an unchanged model is not compared"
    worse = ElementTree.parse(regressed.path / "junit.xml").find(".//testcase[@name='test_worse']")
    assert float(worse.find(".//property[@name='nnperf.latency_ratio']").get("value")) > 1


def test_shards_merge_and_render_in_every_format(regressed, cli):
    for name in ("fine", "worse"):
        regressed.run("--nnperf", "-k", name, f"--nnperf-report={name}.json")
    assert cli("report", "fine.json")[0] == 0
    for format in FORMATS:
        code, out, _ = cli("report", "fine.json", "worse.json", "fine.json", "--format", format)
        assert code == 1 and "test_fine" in out and "test_worse" in out
    cli("report", "fine.json", "worse.json", "fine.json", "--output", "all.json")
    shards = [json.loads((regressed.path / f"{name}.json").read_text())["tests"][0] for name in ("fine", "worse")]
    assert json.loads((regressed.path / "all.json").read_text())["tests"] == shards
    assert "layer.2" in cli("report", "all.json", "--view", "scope")[1]


def test_the_comment_stays_small_with_hundreds_of_failures(regressed):
    regressed.check()
    fine, worse = whole_run.read([regressed.path / "report.json"]).records
    many = [
        replace(each, nodeid=f"{each.nodeid}[{'x' * 300}{index}]") for index in range(400) for each in (fine, worse)
    ]
    comment = render.comment(whole_run.Run(many))
    assert len(comment.encode()) <= render.MAX_COMMENT_BYTES
    assert "400 failed, 400 passed" in comment and "test_fine" not in comment and "more to look at" in comment


def test_a_report_that_cannot_be_written_fails_the_run(project):
    (project.path / "taken").touch()
    result = project.run("--nnperf-report=taken/report.json")
    assert result.ret == 1 and "Could not write" in result.text


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "truncated"), ("[]", "schema"), ('{"schema_version": 2}', "newer"), (None, "Could not read")],
)
def test_a_faulty_report_is_an_error(project, cli, content, message):
    if content:
        (project.path / "report.json").write_text(content)
    code, _, err = cli("report", "report.json")
    assert code == 2 and message in err


def test_a_mutated_report_is_refused_or_renders(regressed):
    rng, original, read = random.Random(0), regressed.check().report, 0
    original["tests"] = original["tests"][1:]
    for index in range(600):
        parsed = None
        with contextlib.suppress(ValueError):
            parsed = whole_run.parse(json.dumps(original | {"tests": mutated(original["tests"], rng)}).encode())
        if parsed:
            read += 1
            assert render.render_run(parsed, FORMATS[index % len(FORMATS)], Options())
    assert 30 < read < 570


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def test_early(nnperf): raise RuntimeError('export failed')", "RuntimeError: export failed"),
        ("import absent_package", "No module named 'absent_package'"),
        ("", "fail_on includes 'stale'"),
    ],
    ids=["before measuring", "collection", "stale"],
)
def test_a_run_that_failed_with_no_failed_model_never_reads_as_passed(project, cli, source, cause):
    project.test("def test_old(nnperf): nnperf('model.onnx')", "test_other.py")
    project.record()
    project.test(source, "test_other.py")
    assert project.check(*["--nnperf-fail-on=stale"] * (not source)).ret != 0
    code, out, _ = cli("report", "report.json", "--width", 200)
    assert code == 1 and cause in out
