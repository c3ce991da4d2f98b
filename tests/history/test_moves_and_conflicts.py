"""An update says what it accepts, also of a test that moved and of a baseline in conflict."""

import contextlib
import json
import re
import shutil

import pytest

from pytest_nnperf.references import moves
from pytest_nnperf.references.baseline.storage import BaselineHeader
from pytest_nnperf.references.code.revisions import Revisions
from tests.history.conftest import accept, widened
from tests.repos import ANSWER


def test_an_update_prints_a_latency_change_that_is_within_tolerance(graph):
    graph.project.save(widened(65))
    assert re.search(r"recorded \S+: flops \+1\.6%.*latency \+1\.6% \(", graph.project.record().words)


def test_an_update_says_when_latency_was_not_compared(graph):
    graph.project.save(widened(128))
    assert "latency not compared" in graph.project.record("--nnperf-tolerance=latency=off").words


def test_an_update_of_an_edited_function_says_that_its_code_changed(repo):
    repo.record_or_copy()
    repo.write("lib.py", ANSWER.format(2))
    assert re.search(r"recorded \S+: parity changed.*the code changed", repo.project.record().words)


@pytest.mark.parametrize("how", ["git mv", "committed", "no git", "function", "one test alone"])
def test_a_pure_move_passes_and_an_update_moves_the_files(graph, how):
    new, chosen = "test_moved/test_model", ()
    if how in ("function", "one test alone"):
        graph.project.test("def test_renamed(nnperf): nnperf('model.onnx')")
        new, chosen = "test_it/test_renamed", ("test_it.py::test_renamed",) if how != "function" else ()
    else:
        graph.git("mv", "test_it.py", "test_moved.py")
    if how == "committed":
        graph.commit()
    if how == "no git":
        shutil.rmtree(graph.path / ".git")
    result = graph.check("--nnperf-fail-on=stale", *chosen)
    assert (result.ret, result.tests[0]["against"]) == (0, "baselines/test_it/test_model.json")
    assert "The test was test_it.py::test_model" in result.words
    assert "moved from baselines/test_it/test_model.json" in graph.project.record(*chosen).words
    assert {name.partition(".")[0] for name in graph.project.files()} == {new}


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_move_does_not_hide_a_regression(graph, is_committed):
    graph.git("mv", "test_it.py", "test_moved.py")
    graph.project.save(widened(80))
    if is_committed:
        graph.commit()
    assert graph.check().verdicts["latency"] == "fail"
    assert "flops +25.0%" in graph.project.record().words


def test_a_test_that_still_exists_keeps_its_baseline(graph):
    graph.project.test("def test_copy(nnperf): nnperf('model.onnx')", "test_copy.py")
    assert graph.check("test_copy.py").verdicts["flops"] == "missing"


def test_an_ambiguous_match_is_said_to_be_and_loses_nothing(graph):
    graph.project.test("def test_model(nnperf): nnperf('model.onnx')\ndef test_twin(nnperf): nnperf('model.onnx')")
    graph.record()
    graph.project.test("def test_either(nnperf): nnperf('model.onnx')")
    doubt = (
        "ambiguous which of these it was renamed from: "
        + "baselines/test_it/test_model.json, baselines/test_it/test_twin.json"
    )
    result = graph.check()
    assert result.ret == 1 and doubt in result.words
    assert doubt in graph.project.record().words
    assert len(graph.project.files()) == 6


@pytest.mark.parametrize("with_its_baseline", [False, True])
def test_a_moved_call_is_timed_against_the_test_that_it_was(repo, with_its_baseline):
    repo.record_or_copy()
    repo.git("mv", "test_it.py", "test_moved.py")
    if with_its_baseline:
        repo.git("mv", "baselines/test_it", "baselines/test_moved")
    repo.write("lib.py", ANSWER.format(2))
    repo.commit()
    assert repo.check().verdicts["parity"] == "fail"


@pytest.mark.parametrize("called", ["answer", "other"])
def test_a_call_with_no_ops_is_followed_only_if_its_test_has_the_same_code(repo, cli, called):
    repo.write("lib.py", ANSWER.format(1) + "def other():\n    return 2\n")
    repo.project.test("import lib\ndef test_model(nnperf): nnperf(lib.answer)")
    start = repo.record()
    repo.project.test(f"import lib\ndef test_next(nnperf):\n    nnperf(lib.{called})  # A comment.")
    repo.commit()
    is_renamed = called == "answer"
    assert ("moved from" in repo.project.record("--nnperf-prune").words) == is_renamed
    repo.commit()
    result = repo.check(f"--nnperf-against={start}", "--nnperf-fail-on=accepted")
    diffed = cli("diff", start, "HEAD", "--no-timing", "--format", "json")[1]
    lists = ([], []) if is_renamed else (["test_it.py::test_next"], ["test_it.py::test_model"])
    assert result.ret == 0
    for report in (result.report, json.loads(diffed)):
        assert (report["new_tests"], report["removed_tests"]) == lists
    for text in (result.words, cli("diff", start, "HEAD", "--no-timing")[1], cli("log")[1]):
        assert ("was test_it.py::test_model" in " ".join(text.split())) == is_renamed


PARAMETRISED = "@mark.parametrize('f', CASES{})\ndef test_{}(nnperf, f): nnperf(f)"


@pytest.mark.parametrize(
    ("source", "test", "is_followed"),
    [
        (PARAMETRISED.format("", "b"), "test_b[x]", True),
        (PARAMETRISED.format("", "b"), "test_b[y]", False),
        (PARAMETRISED.format("", "a"), "test_a[y]", False),
        (PARAMETRISED.format(", ids=['y']", "a"), "test_a[y]", True),
        ("class TestIt:\n  " + PARAMETRISED.format("", "a").replace("\n", "\n  "), "TestIt::test_a[x]", True),
        ("def test_b(", "test_b[x]", False),
    ],
)
def test_what_counts_as_the_same_code(repo, source, test, is_followed):
    repo.write("test_it.py", PARAMETRISED.format("", "a"))
    start = repo.commit()
    repo.write("test_it.py", source)
    end, revisions = repo.commit(), Revisions(repo.path)
    old, new = (
        BaselineHeader(repo.path, f"test_it.py::{each}", None, None, "", None, (), False)
        for each in ("test_a[x]", test)
    )
    for sources in (moves.Sources(revisions), moves.Sources(revisions, start, end)):
        assert moves.likeliest_predecessors(new, [old], sources) == [old] * is_followed


@pytest.mark.parametrize("flag", ["--nnperf-fail-on=accepted", "--nnperf-fail-on=stale", "--nnperf-baseline=false"])
def test_a_regression_under_another_name_says_which(graph, flag):
    start = graph.git("rev-parse", "HEAD")
    graph.git("mv", "test_it.py", "test_moved.py")
    accept(graph, 128)
    words = graph.check(f"--nnperf-against={start}", flag).words
    assert "it was test_it.py::test_model, and" in words and "NnperfWarning" not in words


@pytest.mark.parametrize("state", ["merging", "rebasing", "committed", "no git"])
def test_a_conflict_is_repaired_against_both_parents(graph, state):
    graph.git("branch", "other")
    ours = accept(graph, 80)
    graph.git("switch", "--quiet", "other")
    theirs = accept(graph, 100)
    graph.git("switch", "--quiet", "main")
    with contextlib.suppress(AssertionError):
        graph.git("-c", "merge.conflictStyle=diff3", "rebase" if state == "rebasing" else "merge", "other")
    graph.project.save(widened(130))
    if state == "committed":
        graph.commit()
    if state == "no git":
        shutil.rmtree(graph.path / ".git")
        ours, theirs = "ours", "theirs"
    assert "merge-conflict markers" in graph.check().words
    words = graph.project.record().words
    for parent, change in ((ours, "62.5"), (theirs, "30.0")):
        assert re.search(rf"against {parent[:10]} it accepts flops \+{change}%[^;]*latency \+{change}%", words), words
    assert (graph.check().ret, len(graph.project.files())) == (0, 2)
