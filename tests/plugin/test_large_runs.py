"""The time limit and the output of a run with many tests."""

from dataclasses import replace

import pytest

from pytest_nnperf import analyze
from pytest_nnperf.core import clocks, progress
from pytest_nnperf.core.checks import FAIL, PASS, ChangedFile, Check, Comparison, Record
from pytest_nnperf.measure.rounds import TimeBudget
from pytest_nnperf.report.whole_run import by_cause, largest_changes


def record(name, ratio, group="", files=()):
    check = Check("latency", "baseline", FAIL if ratio > 1.05 else PASS, 1.0, ratio, ratio, 0.05)
    result = analyze(lambda: None)
    comparison = Comparison(result, result, (check,), changed_files=files)
    return Record(comparison, f"test_it.py::{name}", outcome="passed" if comparison.passed else "failed", group=group)


def test_the_second_half_of_a_budget_is_for_tests_near_failing_and_shared_rounds_count_once(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clocks, "wall_s", lambda: now[0])
    budget = TimeBudget(10)
    now[0] += 100
    with budget.spending("steady"):
        with budget.spending("slower"):
            now[0] += 4
            assert [budget.has_room_for("slower", each, is_near_failing=True) for each in (6, 7)] == [True, False]
            assert [budget.has_room_for("steady", each, is_near_failing=False) for each in (1, 2)] == [True, False]
        assert [budget.has_room_for("steady", each, is_near_failing=False) for each in (6, 7)] == [True, False]


def test_a_test_that_the_budget_leaves_undecided_is_inconclusive(project):
    project.test("def test_model(nnperf):\n    nnperf('model.onnx', reference='model.onnx')")
    assert project.check().verdicts["latency"] == "pass"
    result = project.check("--nnperf-time-budget=1us")
    assert result.verdicts["latency"] == "inconclusive" and "time_budget ran out" in result.words


def test_a_log_gets_a_line_of_progress_every_30_seconds(monkeypatch):
    now, written = [0.0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.ProgressLine(written.append, is_log=True) as show:
        for now[0] in range(70):
            show(f"round {now[0] // 20}")
    assert "".join(written) == "\nnnperf: round 1 (30 s)\nnnperf: round 3 (60 s)\n"


def test_failures_share_a_cause_only_if_one_edit_is_to_blame():
    one, other, both = ((ChangedFile("app.py", lines),) for lines in ((3, 5), (90,), (3, 90)))
    records = [record(f"t{at}", 2 + at, files=files) for at, files in enumerate((one, one, other, both, both))]
    assert [[each.nodeid[-2:] for each in found] for found in by_cause(records)] == [
        ["t1", "t0"],
        ["t2"],
        ["t3"],
        ["t4"],
    ]


def test_the_largest_changes_in_either_direction_come_first_by_group():
    steady = record("steady", 1.0)
    records = [
        *(replace(steady, name=str(at)) for at in range(9)),
        record("slower", 2, "b"),
        record("faster", 0.1, "a"),
    ]
    tables = largest_changes([*records, record("slowest", 3, "b")])
    assert [table.title.split()[-1] for table in tables] == ["a", "b", "test_it.py"]
    assert [row["name"] for row in tables[1].rows] == ["test_it.py::slowest", "test_it.py::slower"]


@pytest.mark.parametrize(("flags", "lines"), [((), 0), (("-v",), 11)])
def test_many_passing_tests_are_a_count_unless_verbose(project, flags, lines):
    project.test("@pytest.mark.parametrize('n', range(11))\ndef test_it(nnperf, n):\n    nnperf('model.onnx')")
    result = project.run(*flags)
    assert result.text.count("\npassed test_it.py") == lines and ("11 passed, which -v lists" in result.text) == (
        not lines
    )


def test_one_error_in_many_tests_is_told_once(project):
    project.test("@pytest.mark.parametrize('n', range(3))\ndef test_it(nnperf, n):\n    nnperf('absent.onnx')")
    result = project.run("--nnperf-baseline=false")
    result.assert_outcomes(failed=3)
    assert result.text.count("_ test_it[") == 1 and "2 more tests failed with this message" in result.text
