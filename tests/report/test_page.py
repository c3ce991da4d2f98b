"""The HTML report in a real browser."""

import itertools
import re
import shutil
from dataclasses import replace

import pytest

from pytest_nnperf import analyze, compare
from pytest_nnperf.core.checks import Record
from pytest_nnperf.report import charts, options, render, whole_run
from tests import decoders, models, needs
from tests.conftest import per_session
from tests.generation.test_sweeps import linear
from tests.report.test_views import HOSTILE, hostile_model

needs.packages("playwright")
import playwright.sync_api  # noqa: E402

pytestmark = pytest.mark.slow
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        needs.lacking("there is no chromium on PATH")
    with playwright.sync_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file. Afterwards, checks that the page logged no error, opened no dialog and fetched nothing."""
    page, trouble = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: trouble.append(happening))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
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

    worse.locator("summary", has_text="Every op that changed").click()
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
    assert page.locator("figure h3").all_text_contents() == [
        "Latency, as a multiple of today's",
        "FLOPs",
        "Params",
        "Memory",
    ]
    assert page.locator("details.model[open]").count() == 0
    assert page.locator("[data-state=costliest]").count() == 1
    assert "The costliest commit, with flops +100.0%" in page.content()
    point = page.locator("figure").nth(1).locator("circle.much-worse").bounding_box()
    page.mouse.click(point["x"] - 20, point["y"] + 30)  # A finger is not exact.
    assert "32x64 -> 32x128" in page.locator("details.model[open]").text_content()


def test_each_point_of_the_trend_has_its_own_figures_colour_and_a_phone_shows_the_edit(repo, cli, visit):
    repo.of_a_graph().record()
    repo.project.save(models.mlp((32, 16, 16), batch=32))
    repo.record()
    assert cli("log", "--output", "log.html")[0] == 0
    page = on_a_phone(visit(repo.path / "log.html"))
    newest = [figure.locator("circle").first.get_attribute("class") for figure in page.locator("figure").all()]
    assert newest == ["much-worse", "better", "better"]
    cells = page.locator("[data-table=log] tbody tr").first.locator("td:visible")
    assert "MatMul" in cells.last.text_content() and all(map(is_in_sight, cells.all()))


def a_regression(project, clock):
    project.save(models.mlp(source="net.py"))
    project.record_or_copy()
    project.save(models.mlp((32, 9000, 16), source="net.py"))
    return "regressed", "mostly from net/layer.0/MatMul"


def an_improvement(project, clock):
    project.save(models.mlp((32, 9000, 16)))
    project.record()
    project.save(models.mlp())
    return "improved", "mostly from net/layer.0/MatMul"


def a_budget(project, clock):
    project.test("@pytest.mark.flops_budget(1000)\ndef test_model(nnperf): nnperf('model.onnx', baseline=False)")
    return "is over budget", "the costliest op is net/layer.0/MatMul"


def an_inconclusive_test(project, clock):
    project.record()
    project.configure("optimization = 'none'")
    luck = itertools.cycle((0.8, 1.4))
    seconds = per_session(lambda spec: 1e-3 * next(luck))
    clock.seconds = lambda spec: seconds(spec) if spec.optimization == "none" else 1e-3
    return "is inconclusive", None


def a_skipped_test(project, clock):
    project.test("def test_model(nnperf):\n    nnperf('model.onnx', baseline=False)\n    pytest.skip()")
    return "skipped", None


def a_call(project, clock):
    project.test("def test_model(nnperf): nnperf(sorted, list(range(9)), baseline=False)")
    return None, None


def a_sweep(project, clock):
    project.save(linear())
    project.test("def test_model(nnperf): nnperf.sweep('model.onnx', dims={'length': [4, 16, 64]})")
    project.record()
    project.save(linear(4096))
    return "regressed", "mostly from"


def a_generation(project, clock):
    project.configure("tolerance = { latency = 'off' }\nruns = 2")
    project.save(decoders.fused())
    project.test("def test_model(nnperf): nnperf.generate('model.onnx', prompt_tokens=9, new_tokens=3)")
    project.record()
    project.save(decoders.fused(every_position=True))
    return "regressed", "mostly from head/MatMul"


def on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    return page


def is_in_sight(element):
    box = element.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= 360


def tab_to(page, selector):
    for _ in range(300):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return page.locator(":focus")
    pytest.fail(f"the keyboard does not reach {selector}")


def page_of(project, visit):
    project.run("--nnperf", "--nnperf-report=page.html", "--nnperf-report=run.json")
    return visit(project.path / "page.html")


@pytest.mark.parametrize(
    "scene",
    [a_regression, an_improvement, a_budget, an_inconclusive_test, a_skipped_test, a_call, a_sweep, a_generation],
)
def test_each_outcome_reads_on_a_phone_and_by_keyboard(project, clock, visit, scene):
    badge, cause = scene(project, clock)
    page = on_a_phone(page_of(project, visit))
    assert page.locator(".badge").all_text_contents() == ([badge] if badge else [])
    assert all(map(is_in_sight, page.locator(".badge, .lead, [data-table=checks] td:first-child").all()))
    assert all(map(is_in_sight, page.locator("[data-table^=top] td:visible").all()))
    if cause:
        assert cause in page.locator(".lead").text_content()
    tab_to(page, ".model > summary").press("Enter")
    assert not page.locator(".model").evaluate("model => model.open")


def test_an_unmeasurable_test_and_a_stale_baseline_have_rows(project, visit):
    project.test("def test_old(nnperf): nnperf('model.onnx')")
    project.record()
    project.test("def test_broken(nnperf): nnperf('absent.onnx')\ndef test_skips(): pytest.skip()")
    page = on_a_phone(page_of(project, visit))
    assert page.locator("h1").text_content() == "nnperf: 1 could not be measured"
    assert "absent.onnx" in page.locator("[data-table=overview] [data-state=error]").text_content()
    project.test("def test_other(nnperf): nnperf(sorted, [2, 1], baseline=False)")
    page = on_a_phone(page_of(project, visit))
    assert "test_old" in page.locator("[data-table=stale]").text_content()
    assert "--nnperf-prune" in tab_to(page, "button").locator("..").text_content()


def test_a_test_that_fails_its_own_assertion_gives_the_reason(project, visit):
    project.test("def test_model(nnperf):\n    nnperf('model.onnx', baseline=False)\n    assert False, 'too vague'")
    page, reason = page_of(project, visit), "The test itself failed: AssertionError: too vague"
    assert page.locator(".lead").text_content().startswith(reason)
    assert reason in page.locator("[data-table=overview]").text_content()


def test_a_failed_check_is_not_the_tests_own_failure(project, clock, visit):
    a_regression(project, clock)
    assert "The test itself" not in page_of(project, visit).content()


def test_the_keyboard_copies_the_command_and_reads_each_picture(project, clock, visit):
    a_regression(project, clock)
    page = page_of(project, visit)
    tab_to(page, "button").press("Enter")
    playwright.sync_api.expect(page.locator("button")).to_have_text("Copied")
    assert page.evaluate("getSelection().toString()").startswith("pytest --nnperf-update")
    tab_to(page, ".flame div").press("ArrowRight")
    assert re.match(r"net: .* \(100.0%\)", page.locator(".flame + .readout").text_content())
    memory, roofline = (page.locator("figure", has_text=title) for title in ("Memory over the run", "Roofline"))
    assert memory.locator("polyline").count() == 2
    tab_to(page, "circle").press("ArrowRight")
    assert memory.locator(".readout").text_content() == "old: net/layer.0/Add (Add): 2.00 KiB alive"
    roofline.locator("circle").last.click()
    assert "FLOPs per byte" in roofline.locator(".readout").text_content()


def test_each_check_has_the_colour_of_its_own_verdict(project, visit):
    project.record_or_copy()
    project.save(models.mlp((32, 4, 200, 4, 16)))
    page = page_of(project, visit)
    rows = (page.locator(f"[data-table=checks] [data-state={state}]").first for state in ("fail", "improved", "pass"))
    assert len({row.locator("td").last.evaluate("cell => getComputedStyle(cell).color") for row in rows}) == 3


def test_sorting_and_searching_keep_numbers_paths_and_totals_true(project, clock, visit):
    a_regression(project, clock)
    page = page_of(project, visit)
    checks = page.locator("[data-table=checks]")
    checks.locator("th", has_text="current").press("Enter")
    assert column(checks, 2)[:2] == ["flops", "weight_bytes"]
    page.locator("summary", has_text="By scope").click()
    scopes = page.locator("[data-table=scope]")
    scopes.locator("input").fill("matmul")
    assert sorted(column(scopes, 1)) == ["net/layer.0/MatMul", "net/layer.1/MatMul"]
    scopes.locator("input").fill("")
    assert "MatMul" in column(scopes, 1)
    types = page.locator("[data-table=op]")
    types.locator("input").fill("relu")
    assert not types.locator("tfoot").is_visible() and types.locator(".found").text_content().startswith("1 of ")


def test_a_run_of_200_tests_opens_only_what_needs_a_look(project, clock, visit):
    project.record_or_copy()
    (passing,) = whole_run.read([page_of(project, lambda path: path.with_name("run.json"))]).records
    a_regression(project, clock)
    (failing,) = whole_run.read([page_of(project, lambda path: path.with_name("run.json"))]).records
    records = [replace(failing if at % 50 == 7 else passing, nodeid=f"test_it.py::test_{at}") for at in range(200)]
    path = project.path / "page.html"
    path.write_text(render.render_run(whole_run.Run(records), "html", options.Options()), encoding="utf-8")
    page = on_a_phone(visit(path))
    assert (page.locator("h1").text_content(), page.locator(".model[open]").count()) == (
        "nnperf: 4 failed, 196 passed",
        4,
    )
    page.locator("[data-table=overview] input").fill("test_199")
    tab_to(page, "a").press("Enter")
    assert page.locator(".model[open]").count() == 5 and path.stat().st_size < 5e6


def test_twenty_thousand_changed_ops_make_a_page_under_5_mb():
    old, new = (analyze(models.mlp((width,) * 6667, source="net.py")) for width in (8, 9))
    page = compare(old, new).view(format="html")
    assert len(page.encode()) < 5e6 and "largest of 19,998 rows" in page


def test_a_page_with_room_to_spare_cuts_no_table():
    found = compare(*(analyze(models.mlp((width,) * 20)) for width in (8, 9)))
    records = [Record(found, f"test_it.py::test_{at}", outcome="failed") for at in range(21)]
    assert " largest of " not in render.render_run(whole_run.Run(records), "html", options.Options())


def test_the_memory_axis_of_one_op_counts_in_whole_numbers():
    result = analyze(models.make([models.node("Relu", ["x"], ["y"])], {"x": [4]}))
    assert charts.memory(result, None, 300).x.ticks() == [0, 1]
