"""No way of renaming a test hides a regression from `against`, or stops `bisect`."""

import pytest

from tests.history.conftest import accept, widened

SAME_CODE = "def test_renamed(nnperf):\n    nnperf('model.onnx')"
OTHER_CODE = "def test_renamed(nnperf):\n    path = 'model.onnx'\n    nnperf(path)"


@pytest.mark.parametrize(
    ("steps", "source"),
    [
        ("update commit rename commit", OTHER_CODE),
        ("update rename", OTHER_CODE),
        ("update commit rename update", OTHER_CODE),
        ("update commit rename update commit", OTHER_CODE),
        ("rename update commit", SAME_CODE),
    ],
)
def test_an_accepted_regression_is_found_under_the_earlier_name(graph, steps, source):
    graph.git("checkout", "--quiet", "-b", "change")
    graph.project.save(widened(80))
    actions = {"update": graph.project.record, "commit": graph.commit, "rename": lambda: graph.project.test(source)}
    for step in steps.split():
        actions[step]()
    result = graph.check("--nnperf-against=main", "--nnperf-fail-on=accepted")
    assert result.ret == 1 and "has accepted a regression since main: flops +25.0%" in result.words
    assert result.report["new_tests"] == result.report["removed_tests"] == []


@pytest.mark.parametrize(("source", "has_baseline"), [(OTHER_CODE, True), (SAME_CODE, False)])
def test_bisect_follows_a_rename_that_left_the_baseline_behind(graph, cli, source, has_baseline):
    good, culprit = graph.git("rev-parse", "HEAD"), accept(graph, 80)
    graph.project.test(source)
    if not has_baseline:
        graph.git("rm", "--quiet", "-r", "baselines")
    graph.commit()
    code, out, _ = cli("bisect", "test_it.py::test_renamed", "--good", good)
    assert code == 1 and culprit[:10] in out


def test_a_renamed_test_with_no_baseline_must_still_pass_against_the_merge_base(repo):
    repo.of_a_graph().project.configure("baseline = false")
    repo.commit()
    repo.project.test(SAME_CODE)
    repo.project.save(widened(80))
    assert repo.check("--nnperf-against=main").verdicts["flops"] == "fail"
