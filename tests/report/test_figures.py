"""Reports say nothing that is empty, and give each figure once."""

from dataclasses import replace

import pytest

from pytest_nnperf.core.checks import Check, Comparison, Part, Record
from pytest_nnperf.core.results import Op, Profile, Result, Roofline, Service, TensorInfo, describe_tensors
from pytest_nnperf.core.timings import Timing, summarize
from pytest_nnperf.core.units import format_rough_seconds, format_seconds
from pytest_nnperf.gate.diff.changes import op_diff
from pytest_nnperf.plugin.summary import model_line
from pytest_nnperf.report import charts, subject_tables
from pytest_nnperf.report.options import Options
from pytest_nnperf.report.render import render_run
from pytest_nnperf.report.tables import signed
from pytest_nnperf.report.whole_run import Run


def timed(*samples_s, ops=(), **fields):
    timing = Timing("cpu", "Python 3.11", 1, 0.01234, 0.01234, 1, **summarize(samples_s))
    return Result("work", sum(op.macs for op in ops), 0, 0, 0, 0, ops, timing=timing, **fields)


SLOWER = Check("latency", "baseline", "fail", 1e-3, 2e-3, 2.0, 0.05)


@pytest.mark.parametrize("options", [{}, {"top": 9}, {"format": "html"}])
def test_counts_are_listed_only_if_an_op_was_counted(options):
    checks = (SLOWER, Check("weight_bytes", "baseline", "pass", 0, 0, 1.0, 0.01))
    for ops in ((), (Op("relu", "relu"),)):
        result = timed(2e-3, 2e-3, ops=ops)
        assert (
            "weight_bytes" in Comparison(result, result, checks).view(**options).partition("<details><")[0]
        ) == bool(ops)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.01234, "12 ms"), (1.234, "1.2 s"), (0.1049, "100 ms"), (0.01, "10 ms")]
)
def test_a_time_from_one_sample_has_two_digits(seconds, text):
    assert format_rough_seconds(seconds) == text
    assert f" {text} on cpu" in model_line(Record(Comparison(timed(seconds))), updating=False, verbose=False)


def test_small_figures_read_as_words():
    assert [signed(format_seconds)(each) for each in (-1e-9, -1e-7)] == ["0", "-0.10 us"]
    inputs = TensorInfo("arg0", "int=20000", ()), TensorInfo("rate", "float", ()), TensorInfo("x", "int8", (2,))
    assert describe_tensors(inputs) == "arg0=20000, rate float, x int8[2]"


def test_a_test_that_was_not_compared_draws_no_old_side():
    checks = Check.not_compared("latency", "another Python", ""), Check("leak_bytes", "baseline", "fail", 0, 9000)
    page = Comparison(timed(6e-4, 6e-4), timed(6e-4, 6e-4), checks).view(format="html")
    assert "600 us, 2 runs" in page and "old: 600 us" not in page


def test_the_overview_names_every_check_that_did_not_pass():
    checks = SLOWER, Check.not_compared("startup", "no twin", ""), Check("leak_bytes", "baseline", "fail", 0, 9000)
    record = Record(Comparison(timed(2e-3), timed(1e-3), checks), "test_it.py::test", outcome="failed")
    overview = (
        render_run(Run([record]), "html", Options()).partition('data-table="overview"')[2].partition("</table>")[0]
    )
    assert "latency +100.0%" in overview and "startup not compared, leak_bytes" in overview


def test_a_page_gives_one_change_for_a_row():
    op = Op("mm", "mm", macs=1, time_s=900e-6)
    old = timed(1e-3, 1e-3, ops=(op,), profile=Profile((1e-3,), {}))
    new = timed(2e-3, 2e-3, ops=(replace(op, macs=2, time_s=2e-3),), profile=old.profile)
    page = Comparison(new, old, (SLOWER,), op_diff(old, new, (SLOWER,))).view(format="html")
    assert page.count("+1.10 ms") > 2 and "+1.00 ms" not in page


def test_decoding_has_one_time_on_the_verdicts_clock():
    step = timed(9e-3, 9e-3, per_token_s=9e-3, tokens_per_s=1 / 9e-3)
    step = replace(step, timing=replace(step.timing, own_samples_s=(3e-3, 5e-3)))
    first = timed(0.02, 0.02, first_token_s=0.03)
    found = Comparison(first, parts=(Part("prefill", Comparison(first)), Part("decode", Comparison(step))))
    rows = {row["name"]: row.get("decode") for row in subject_tables.phases_table(found).rows}
    assert (rows["time"], rows["tokens per second"]) == ("4.00 ms", "250.0")
    assert "first token 20.0 ms, 250.0 tokens/s" in model_line(Record(found), updating=False, verbose=False)


def test_no_float_op_is_drawn_above_the_machines_peak():
    long = Op("long", "MatMul", dtype="float32", macs=10**6, output_bytes=100, time_s=1e-3)
    ops, profile = (long, replace(long, name="short", time_s=1e-6)), Profile((), {}, roofline=Roofline(1e9, 1e9))
    chart = charts.roofline(timed(1e-3, ops=ops, profile=profile), set(), 9)
    assert [mark.tip[:4] for mark in chart.marks if mark.tip] == ["long"] and "2.00 GFLOP/s in" in chart.caption


def test_a_slower_first_token_is_explained_on_the_clock_of_the_other_tables():
    op = Op("mm", "mm", macs=1, time_s=1e-3, mean_time_s=1.2e-3)
    old, new = timed(1e-3, ops=(op,)), timed(2e-3, ops=(replace(op, macs=2, time_s=2e-3, mean_time_s=2.5e-3),))
    checks = replace(SLOWER, metric="first_token"), replace(SLOWER, metric="mean_latency")
    text = Comparison(new, old, checks, op_diff(old, new, checks)).view()
    assert "+1.00 ms" in text and "mean time" not in text


def test_a_sweep_names_the_checks_that_fail_at_every_size_once():
    sizes = tuple(Part(f"n={n}", Comparison(timed(2e-3), timed(1e-3), (SLOWER,)), {"n": n}) for n in (1, 2))
    sweep = Comparison(timed(2e-3), timed(1e-3), parts=sizes)
    assert "At every size: latency." in sweep.view()
    assert sweep.view(format="csv").count(",FAIL,latency") == 2


def test_a_service_with_no_ops_has_a_page_of_lines_and_requests():
    waiting = Op("waiting in answer (lib.py:5)", "Waiting", kind="python", time_s=1e-3)
    load = dict(service=Service(8, None, 3), requests_per_s=1e3, cpu_s_per_request=1e-4)
    page = timed(1e-3, 1e-3, profile=Profile((1e-3,), {}, (waiting,)), **load).view(format="html")
    assert "Top lines of Python" in page and "2 requests</span>" in page
    assert not any(words in page for words in ("Top ops", "By op type", "undisturbed", "Counts are"))
