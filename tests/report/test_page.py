"""The HTML report in a real browser."""

import shutil

import pytest

from pytest_nnperf import analyze, compare
from tests import models, needs
from tests.report.test_views import HOSTILE, hostile_model

needs.packages("playwright")
import playwright.sync_api  # noqa: E402

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def visit():
    """Opens a file. Afterwards, checks that the page logged no error, opened no dialog and fetched nothing."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        needs.lacking("there is no chromium on PATH")
    with playwright.sync_api.sync_playwright() as driver:
        page, trouble = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: trouble.append(happening))
        page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
        yield lambda path: page.goto(path.as_uri()) and page
        assert not trouble


def column(table, index):
    return table.locator(f"tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


def test_a_runs_page_has_verdicts_first_and_sorts_searches_and_zooms(project, visit):
    project.test("def test_fine(nnperf): nnperf('model.onnx')\ndef test_worse(nnperf): nnperf('other.onnx')")
    project.save(models.mlp(), "other.onnx")
    project.record()
    project.save(models.mlp((32, 9000, 16)), "other.onnx")
    project.run("--nnperf", "--nnperf-report=page.html")
    page = visit(project.path / "page.html")
    assert page.locator("h1").text_content() == "nnperf: 1 failed, 1 passed"
    assert page.locator(".badge").all_text_contents() == ["regressed", "passed"]
    worse = page.locator(".model").first
    assert worse.locator("figure h3").all_text_contents() == ["Latency", "Memory over the run", "Roofline"]
    assert worse.locator("figure").first.locator("polyline").count() == 2

    diff = worse.locator("[data-table=op_diff]")
    original = column(diff, 2)
    for expected in (["+2.29 M", "+1.14 M", "0", "0"], ["0", "0", "+1.14 M", "+2.29 M"]):
        diff.locator("th", has_text="FLOPs").click()
        assert column(diff, 4) == expected
    diff.locator("th", has_text="FLOPs").click()
    assert column(diff, 2) == original
    diff.locator("input").fill("layer.1 matmul")
    assert column(diff, 2) == ["net/layer.1/MatMul"]

    bar = worse.locator(".flame .much-worse", has_text="layer.0")
    bar.click()
    assert bar.evaluate("bar => parseFloat(bar.style.width)") == pytest.approx(100)


def test_names_stay_text_on_the_page(tmp_path, visit):
    found = compare(analyze(hostile_model()), analyze(hostile_model(8)))
    (tmp_path / "page.html").write_text(found.view(format="html"), encoding="utf-8")
    assert HOSTILE[1] in column(visit(tmp_path / "page.html").locator("[data-table=op_diff]"), 2)


def test_five_thousand_ops_can_be_sorted_and_searched(tmp_path, visit):
    (tmp_path / "page.html").write_text(analyze(models.mlp((8,) * 1667 + (64,))).view(format="html"), encoding="utf-8")
    page = visit(tmp_path / "page.html")
    page.locator("summary", has_text="In run order").click()
    table = page.locator("[data-table=graph]")
    table.locator("th", has_text="FLOPs").click()
    assert table.locator("tbody tr").count() == 5001
    assert table.locator("tbody td").first.text_content() == "net/layer.1666/MatMul"
    table.locator("input").fill("layer.1234/")
    assert len(column(table, 1)) == 3


def test_a_point_of_the_trend_opens_its_commits_diff(repo, cli, visit):
    repo.of_a_graph().record()
    repo.project.save(models.mlp((32, 128, 16)))
    repo.record()
    assert cli("log", "--replay", "--output", "log.html")[0] == 0
    page = visit(repo.path / "log.html")
    assert page.locator("figure h3").all_text_contents() == ["Latency, against today's", "FLOPs", "Params", "Memory"]
    assert page.locator("details.model[open]").count() == 0
    page.locator("figure").nth(1).locator("circle.worse").click()
    assert "32x64 -> 32x128" in page.locator("details.model[open]").text_content()
