"""The first sentence of a failure, and its annotation, start from what the author changed."""

from dataclasses import replace

import pytest

from pytest_nnperf.core.checks import ChangedFile, Check, Comparison, Record
from pytest_nnperf.core.results import Frame, Op, Profile, Result
from pytest_nnperf.gate.diff.changes import op_diff
from pytest_nnperf.report.github import error_commands
from pytest_nnperf.report.headline import lead

CALLER = Frame("app.py", 3, "work", "return [score() for _ in range(9)]")
CALLEE = Frame("scoring.py", 2, "score", "return sum(items)")


def line(*stack, us, calls=1):
    source = f"{stack[-1].file}:{stack[-1].line}"
    figures = {"source": source, "stack": stack, "time_s": us * 1e-6, "function_calls": calls}
    return Op.extra_row("python", f"{stack[-1].function} ({source})", "Python", **figures)


def slower(old_rows, new_rows, *files, packages=()):
    def side(rows):
        ops, lines = (tuple(row for row in rows if row.kind == kind) for kind in ("op", "python"))
        return Result("work", 0, 0, 0, 0, 0, ops, profile=Profile((), {}, lines))

    old, new = side(old_rows), side(new_rows)
    before, after = (sum(row.time_s for row in rows) for rows in (old_rows, new_rows))
    checks = (Check("latency", "baseline", "fail", before, after, after / before),)
    changed = tuple(ChangedFile(*each) for each in files)
    return Comparison(new, old, checks, op_diff(old, new, checks), changed_files=changed, changed_packages=packages)


def more_calls(*files, **more):
    return slower([line(CALLER, CALLEE, us=200, calls=2)], [line(CALLER, CALLEE, us=900, calls=9)], *files, **more)


def test_a_changed_caller_is_named_and_then_where_the_time_went():
    assert lead(more_calls(("other.py", (1,)), ("app.py", (3, 40)))) == (
        "latency +350.0%, mostly from the changed line app.py:3, `return [score() for _ in range(9)]`, "
        "which leads to score (scoring.py:2), now called 9 times instead of 2"
    )


def test_a_changed_line_that_takes_the_time_itself_is_named_once_even_in_a_call_of_a_microsecond():
    found = slower([line(CALLER, CALLEE, us=1)], [line(CALLER, CALLEE, us=1.5)], ("app.py", (3,)), ("scoring.py", (2,)))
    assert lead(found) == "latency +50.0%, mostly from the changed line scoring.py:2, `return sum(items)`"


@pytest.mark.parametrize(
    ("files", "packages", "named"),
    [
        ([("config.toml", (2,))], (), "config.toml:2"),
        ([("weights.bin",)], ("somelib 1.0 -> 1.1",), "somelib 1.0 -> 1.1 and weights.bin"),
        ([("a.py", (1,)), ("b.py", (1,)), ("app.py", (1, 70))], (), "app.py:1, a.py:1 and 1 more"),
    ],
)
def test_a_change_that_is_not_on_the_way_to_the_time_is_named_as_a_suspect(files, packages, named):
    expected = f"latency +350.0% after a change in {named}, mostly from score (scoring.py:2)"
    assert lead(more_calls(*files, packages=packages)).startswith(expected)


def test_time_that_is_spread_over_many_functions_leads_to_their_changed_caller():
    helpers = [line(CALLER, Frame("checks.py", 10 * at, f"check_{at}", "pass"), us=1) for at in range(1, 11)]
    kept = line(CALLEE, us=10)
    assert "mostly from the changed line app.py:3" in lead(slower([kept], [kept, *helpers], ("app.py", (3,))))


def test_a_rewritten_line_that_costs_the_same_is_not_blamed():
    rewritten = CALLER._replace(text="pass")
    found = slower([line(rewritten, us=100), line(CALLEE, us=10)], [line(CALLER, us=100), line(CALLEE, us=60)])
    assert lead(found).endswith("mostly from score (scoring.py:2)")


@pytest.mark.parametrize(
    ("figures", "ending"),
    [
        ({"collector_s": 600e-6}, "`, where the garbage collector takes most of the added time"),
        ({"page_faults": 700}, "`, with 700 more page faults"),
        ({"collector_s": 50e-6, "page_faults": 70}, "`return sum(items)`"),
    ],
)
def test_the_collector_and_page_faults_are_named_if_they_take_most_of_the_added_time(figures, ending):
    found = slower([line(CALLEE, us=100)], [replace(line(CALLEE, us=900), **figures)], ("scoring.py", (2,)))
    assert lead(found).endswith(ending)


def test_an_op_is_shown_with_the_text_of_its_line():
    op = Op("mm", "mm", "aten", source="scoring.py:2", stack=(CALLER, CALLEE), macs=1, time_s=1e-3)
    found = slower([op], [replace(op, macs=4, calls=4, time_s=4e-3)], ("app.py", (3,)))
    assert lead(found).endswith("range(9)]`, which leads to mm, now run 4 times instead of 1")
    assert "scoring.py:2: return sum(items)" in found.view(width=200)


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ([], "file=scoring.py,line=2"),
        ([("scoring.py", (9,)), ("app.py", (1, 3))], "file=app.py,line=3"),
        ([("weights.bin",), ("config.toml", (2,))], "file=config.toml,line=2"),
    ],
)
def test_an_annotation_lands_on_a_changed_line(files, place):
    (command,) = error_commands([Record(more_calls(*files), "test_it.py::test", outcome="failed")], str)
    assert command.startswith(f"::error {place},")


def test_the_changes_survive_a_report():
    record = Record(more_calls(("app.py", (3,)), packages=("somelib 1.0 -> 1.1",)))
    assert lead(Record.from_dict(record.to_dict()).comparison) == lead(record.comparison)


def test_a_count_that_fell_to_nothing_is_a_gain():
    checks = (
        Check("params", "baseline", "fail", 1, 2, 2.0),
        Check("elementwise_flops", "baseline", "improved", 9, 0, 0),
    )
    assert lead(replace(more_calls(), checks=checks, op_diff=())).endswith("in return, elementwise_flops -100.0%")
