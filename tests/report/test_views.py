import csv
import io
import json
import re

import pytest

from examples import networks
from pytest_nnperf import NnperfError, analyze, compare, profile
from pytest_nnperf.report.options import FORMATS, VIEWS
from tests import models
from tests.models import make, node, rand

MODEL = models.mlp((32, 64, 16, 8), source="net.py")
ADDITIVE = ("time", "flops", "params", "weight_bytes", "bytes", "occurrences")


@pytest.fixture(scope="module")
def timed():
    return profile(MODEL, device="cpu", runs=4)


def table(subject, kind, **options):
    return json.loads(subject.view(kind, format="json", **options))["tables"][0]


def names(subject, kind, **options):
    return [row["name"] for row in table(subject, kind, **options)["rows"]]


def totals(result):
    return {
        "time": pytest.approx(sum(op.time_s for op in result.rows)),
        "flops": result.flops,
        "params": result.params,
        "weight_bytes": result.weight_bytes,
        "bytes": sum(op.output_bytes for op in result.ops),
        "occurrences": len(result.rows),
    }


@pytest.mark.parametrize("kind", ["op", "graph"])
def test_flat_rows_add_up_to_the_totals(timed, kind):
    found = table(timed, kind, select=ADDITIVE)
    assert {key: sum(row[key] for row in found["rows"]) for key in ADDITIVE} == totals(timed)
    assert {key: found["total"][key] for key in ADDITIVE} == totals(timed)
    assert found["rows"][-1]["cumulative"] == pytest.approx(1)


@pytest.mark.parametrize("kind", ["scope", "code"])
def test_in_a_tree_each_total_is_its_own_share_plus_its_children(timed, kind):
    rows = table(timed, kind, select=ADDITIVE)["rows"]
    assert {key: rows[0][key] for key in ADDITIVE} == totals(timed)
    for index, row in enumerate(rows):
        end = next((at for at in range(index + 1, len(rows)) if rows[at]["depth"] <= row["depth"]), len(rows))
        for key in ADDITIVE[:-1]:
            assert row[key] == pytest.approx(sum(each[f"self_{key}"] for each in rows[index:end]))


def test_the_summarys_tables_add_up_too(timed):
    tables = {each["name"]: each for each in json.loads(timed.view("summary", format="json"))["tables"]}
    assert list(tables) == ["totals", "latency", "top_time", "top_memory", "op"]
    assert sum(row["time"] for row in tables["op"]["rows"]) == totals(timed)["time"]
    assert [row["name"] for row in tables["latency"]["rows"]] == ["profiler off", "profiler on"]


@pytest.mark.parametrize("kind", ["op", "graph", "scope", "code"])
def test_a_diffs_rows_add_up_to_the_change(kind):
    found = compare(MODEL, models.mlp((32, 128, 16), source="net.py"), timing=False)
    rows = [row for row in table(found, kind)["rows"] if row.get("depth", 1) == 1]
    assert sum(row["delta_flops"] for row in rows) == found.new.flops - found.old.flops


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", VIEWS)
def test_every_view_in_every_format_timed_or_not_alone_or_as_a_diff(timed, kind, format):
    counted, wider = analyze(MODEL), analyze(models.mlp((32, 128, 16), source="net.py"))
    for subject in (timed, counted, compare(counted, wider), compare(timed, timed), compare(timed, wider)):
        assert ("net.py" if kind == "code" and format != "trace" else "MatMul") in subject.view(kind, format=format)


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("width", [80, 200])
def test_text_fits_the_terminal_and_never_cuts_a_name(kind, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    model = models.mlp(source="net.py")
    model.graph.node[0].name = "a_rather_long_module_name/" * 2 + "注意力" * 3
    for options in ({}, {"select": [*ADDITIVE, "shapes", "device", "cpu_time", "accelerator_time"]}):
        text = profile(model, device="cpu", runs=2).view(kind, **options)
        assert max(len(line) + len(re.findall("[注意力]", line)) for line in text.splitlines()) <= width
        assert kind != "graph" or model.graph.node[0].name in text


def test_a_wide_terminal_gets_more_columns(timed):
    assert "kernel" in timed.view("graph", width=200) and "kernel" not in timed.view("graph", width=80)


def test_hidden_rows_still_add_up_in_their_parents(timed):
    rows = table(timed, "scope", hide="layer.0", depth=2, order_by="name")["rows"]
    assert [row["name"] for row in rows] == ["(model)", "net", "net/layer.1", "net/layer.2"]
    assert rows[1]["flops"] == timed.flops


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("op", {"top": 1, "order_by": "flops"}, ["MatMul"]),
        ("graph", {"min_flops": "8k"}, ["net/layer.0/MatMul", "net/layer.1/MatMul"]),
        ("graph", {"min_params": 2000}, ["net/layer.0/MatMul"]),
        ("graph", {"min_bytes": "1 KiB", "show": "Relu"}, ["net/layer.0/Relu"]),
        ("graph", {"min_time": "10 s"}, []),
        ("graph", {"start": "2/MatMul", "hide": ["Add"]}, ["net/layer.2/MatMul", "net/layer.2/Relu"]),
        ("scope", {"start": r"layer\.1$", "op_types": "Add"}, ["net/layer.1", "net/layer.1/Add"]),
        ("scope", {"top": 1, "order_by": "params"}, ["(model)", "net", "net/layer.0", "net/layer.0/MatMul"]),
        ("op", {"devices": "cuda"}, []),
        ("code", {"order_by": "name", "top": 1}, ["(model)", "net.py:5:forward", "net.py:10:body"]),
    ],
)
def test_filters(timed, kind, options, expected):
    assert names(timed, kind, **options) == expected


def test_accounting_for_some_types_changes_the_totals(timed):
    assert table(timed, "scope", op_types="Add,Relu")["rows"][0]["params"] == 64 + 16 + 8


def test_one_step_shows_that_runs_times(timed):
    assert table(timed, "op", step=2)["total"]["time"] == pytest.approx(
        sum(span.cpu_s for span in timed.profile.steps[2])
    )


def test_the_code_view_folds_torchs_frames_and_shows_source_text(timed):
    assert "x = self.layer1(x)" in timed.view("code") and "linear.py" not in timed.view("code")
    assert "linear.py:134:forward" in timed.view("code", all_frames=True)
    assert "dynamo=True" in analyze(models.mlp()).view("code")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("scopes", {}, "Did you mean 'scope'"),
        ("op", {"format": "pdf"}, "Unknown format"),
        ("op", {"order_by": "flop"}, "Did you mean 'flops'"),
        ("op", {"dpeth": 1}, "Did you mean 'depth'"),
        ("op", {"show": "("}, "not a valid regex"),
        ("op", {"top": -1}, "whole number"),
        ("op", {"order_by": "time"}, "needs times"),
        ("op", {"step": 0}, "no step 0"),
    ],
)
def test_wrong_options(kind, options, message):
    with pytest.raises(NnperfError, match=message):
        analyze(MODEL).view(kind, **options)


def test_advice_appears_only_where_the_figures_support_it(clock):
    clock.slow_down_powers()
    assert re.search(
        r"Advice: Pow takes \d+% of the time for 0% of the FLOPs", profile(models.power(2.5), device="cpu").view()
    )
    assert "Advice: Pow" not in analyze(models.power(2.5)).view()
    shuffle = make([node("Transpose", ["x"], ["y"], perm=[2, 1, 0])], {"x": [64, 64, 64]})
    assert "Layout changes and copies (Transpose)" in profile(shuffle, device="cpu").view()


def test_the_timeline_has_the_users_names_lanes_arrows_and_memory():
    result = profile(networks.transformer(), (1, 8, 128), device="cpu", runs=3)
    events = json.loads(result.view(format="trace"))["traceEvents"]
    by_phase = {phase: [each for each in events if each["ph"] == phase] for phase in "XsfCM"}
    assert "block.1/ffn/up/MatMul" in {each["name"] for each in by_phase["X"]}
    assert [each["id"] for each in by_phase["s"]] == [each["id"] for each in by_phase["f"]] != []
    assert all(start["ts"] < end["ts"] for start, end in zip(by_phase["s"], by_phase["f"], strict=True))
    assert 0 < max(each["args"]["bytes"] for each in by_phase["C"]) <= result.peak_activation_bytes
    filtered = json.loads(result.view(format="trace", show="ffn", op_types="MatMul"))["traceEvents"]
    assert {each["name"] for each in filtered if each["ph"] == "X"} == {
        f"block.{i}/ffn/{p}/MatMul" for i in (0, 1) for p in ("up", "down")
    }


HOSTILE = [
    "=cmd|'/c calc'!A1",
    "<script>alert(1)</script>",
    "\x1b[2Jwipe\nline\u202e",
    "[x](http://a.b) @team *b* `c`",
    "::error::x" * 9,
]


def hostile_model(width=4):
    nodes = [node("MatMul", [f"t{i}", "w"], [f"t{i + 1}"], name) for i, name in enumerate(HOSTILE)]
    return make(nodes, {"t0": [2, width]}, {"w": rand(width, width)}, [f"t{len(HOSTILE)}"])


@pytest.mark.parametrize("kind", ["graph", "scope", "summary", "diff"])
def test_names_stay_text_in_every_format(kind):
    found = compare(analyze(hostile_model()), analyze(hostile_model(8)))
    text, markdown, page = (found.view(kind, format=format) for format in ("text", "markdown", "html"))
    assert not re.search("[\x1b\u202e]", text + markdown + page) and not re.search(r"^\s*::", text, re.MULTILINE)
    assert "<script>alert" not in markdown + page
    assert not re.search(r"(?<!\\)\]\(|@team|http://|(?<![\\*])\*b|(?<!\\)`c", markdown)
    for block in filter(lambda each: each.startswith("|"), markdown.split("\n\n")):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in block.strip().splitlines()}) == 1
    cells = [cell for row in csv.reader(io.StringIO(found.view(kind, format="csv"))) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells) and not any(cell.startswith(("=", "@")) for cell in cells)
