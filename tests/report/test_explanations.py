"""Explanations that agree with their figures, and lines that say only what matters."""

from dataclasses import replace

import pytest

from pytest_nnperf import compare
from pytest_nnperf.core import remarks
from pytest_nnperf.core.checks import Check, Comparison, Record
from pytest_nnperf.core.results import Op, Result
from pytest_nnperf.gate.diff.align import align
from pytest_nnperf.gate.diff.changes import op_diff
from pytest_nnperf.plugin.summary import model_line, note_lines
from pytest_nnperf.report.headline import lead
from tests import models


def result(*ops, **fields):
    return Result("model", sum(op.macs for op in ops), 0, 0, 0, 0, ops, **fields)


@pytest.mark.parametrize(("added_s", "is_named"), [(0.9e-3, True), (0.02e-3, False)])
def test_the_headline_names_a_cause_only_if_it_explains_most_of_the_change(added_s, is_named):
    kept = Op("mm", "mm", macs=10, time_s=1e-3)
    old, new = result(kept), result(kept, Op("add_", "add_", elementwise_flops=99, output_bytes=9, time_s=added_s))
    checks = (Check("latency", "baseline", "fail", 1e-3, 2e-3, 2.0),)
    assert ("adding add_" in lead(Comparison(new, old, checks, op_diff(old, new, checks)))) == is_named


def test_the_headline_gives_both_sides_of_a_trade():
    checks = Check("params", "baseline", "fail", 1000, 1012, 1.012), Check("latency", "baseline", "improved", 1, 1, 0.7)
    assert lead(Comparison(result(), result(), checks)) == "params +1.2%; in return, latency -30.0%"


@pytest.mark.parametrize("name", ["Conv_{}", "/dec/block{}/Conv"])
def test_ops_that_only_moved_stay_paired(name):
    ops = [Op(name.format(at), "Conv", scope=name.format(at)[1:-5] * ("/" in name), macs=at + 1) for at in range(12)]
    reordered = ops[1::3] + ops[0::3] + ops[2::3]
    assert all(old is new for old, new in align(ops, reordered))


def test_a_passing_test_gets_a_short_line_and_standing_remarks_need_v():
    found = compare(models.mlp((32, 640, 16)), models.mlp(), timing=False)
    noted = replace(found, result=replace(found.result, notes=(remarks.ONLY_OPS, remarks.TRAINS)))
    record = Record(noted, "test_it.py::test_model")
    assert "and 4 more" in model_line(record, updating=False, verbose=False)
    assert "weight_bytes" in model_line(record, updating=False, verbose=True)
    assert [len([*note_lines([record], updating=False, verbose=each)]) for each in (False, True)] == [0, 2]
    with_budget = replace(record, comparison=replace(noted, checks=(Check("flops", "budget", "pass"),)))
    (line,) = note_lines([with_budget], updating=False, verbose=False)
    assert remarks.ONLY_OPS in line


def test_a_note_is_printed_once_with_the_names_of_its_checks():
    checks = tuple(Check(name, "baseline", "inconclusive", note="Try again.") for name in ("latency", "startup"))
    text = Comparison(result(), result(), checks).view()
    assert text.count("Try again.") == 1 and "latency, startup: Try again." in text


def test_log_shows_the_latency_that_updates_accepted_with_no_replay(project, repo, clock, cli):
    repo.of_a_graph().record()
    clock.seconds = lambda spec: {"all": 1e-3, "extended": 1.3e-3, "basic": 2.6e-3, "none": 3.9e-3}[spec.optimization]
    project.configure('optimization = "extended"')
    repo.record()
    for level in ("basic", "none"):  # Two updates in one commit.
        project.configure(f'optimization = "{level}"')
        project.record()
    repo.commit()
    out = cli("log")[1]
    assert out.index("latency +200.0%") < out.index("latency +30.0%")
    page = cli("log", "--format", "html")[1]
    assert page.count('class="model fail"') == 2 and "Latency, as a multiple of today" in page


def test_inspect_says_that_its_sizes_are_guesses(project, cli):
    project.save(models.mlp(batch="n"))
    assert "The sizes of n below are guesses" in cli("inspect", "model.onnx")[1]
    assert "guesses" not in cli("inspect", "model.onnx", "--dim", "n=3")[1]
