"""`nnperf log`, and `nnperf diff` on baselines and revisions."""

import csv
import io
import json
import shutil

import pytest

from tests.gate.test_edits import blocks, dense, forest, relu, silu
from tests.history.conftest import accept, clone_shallowly, move_below_the_top, widened
from tests.repos import ANSWER, TEST_OF_ANSWER, TWO_ROUNDS


def rows(cli, *arguments):
    code, out, errors = cli("log", "--format", "json", *arguments)
    assert code == 0, errors
    return json.loads(out)["tables"][0]["rows"]


@pytest.mark.quick
def test_log_follows_a_baseline_through_renames_and_names_the_op(graph, cli, monkeypatch):
    first, wider = graph.git("rev-parse", "HEAD"), accept(graph, 128, "Widen <it>")
    graph.commit(message="Nothing to do with it")
    graph.git("mv", "test_it.py", "test_moved.py")
    renamed = accept(graph, 96)
    found = rows(cli)
    assert [(row["commit"], row["flops"]) for row in found] == [(renamed, 36864), (wider, 49152), (first, 24576)]
    assert [row["flops_change"] for row in found] == [-0.25, 1, None]
    assert found[1]["cause"] in ("net/layer.0/MatMul (MatMul)", "net/layer.1/MatMul (MatMul)")  # By their real times.
    assert [row["note"] for row in found] == ["was test_it.py::test_model", "", "first recorded"]
    assert [row["commit"] for row in rows(cli, "test_moved.py::test_model", "--since", wider)] == [renamed]
    assert next(csv.DictReader(io.StringIO(cli("log", "--format", "csv")[1])))["flops"] == "36864"
    for format in ("text", "markdown", "html"):
        out = cli("log", "--format", format)[1]
        assert wider[:10] in out and "flops +100.0%" in out
        assert format == "text" or "<it>" not in out


def test_log_names_the_edit_and_keeps_its_main_op_for_programs(graph, cli):
    for activation in (relu, silu):
        graph.project.save(blocks(5, dense, activation))
        graph.record()
    edit, newest = "5x Relu -> Sigmoid, Mul in net/block.*/activation", rows(cli)[0]
    assert (newest["edit"], newest["cause"]) == (edit, "net/block.0/activation/Sigmoid (Sigmoid)")
    assert edit in " ".join(cli("log")[1].split())


def test_log_tells_a_tree_ensemble_in_trees(graph, cli, clock):
    clock.seconds = lambda spec: 1e-3
    graph.project.save(forest(5, 3))
    graph.record()
    assert "5 trees, 75 nodes, depth 3" in cli("log")[1] and rows(cli)[0]["flops"] == 0


def test_log_below_the_top_and_on_a_detached_head(graph, cli, monkeypatch):
    move_below_the_top(graph, monkeypatch)
    accept(graph, 128)
    graph.git("switch", "--quiet", "--detach")
    assert [row["flops"] for row in rows(cli, "test_it.py")] == [49152, 24576, 24576]
    monkeypatch.chdir(graph.path)
    assert len(rows(cli, "service/test_it.py::test_model")) == 3


def test_log_tells_each_branchs_change_and_a_file_that_cannot_be_read(graph, cli):
    graph.git("switch", "--quiet", "--create", "work")
    wider = accept(graph, 128)
    graph.git("switch", "--quiet", "main")
    graph.git("merge", "--no-ff", "--message=Merge", "work")
    graph.project.baseline.write_text("{")
    graph.commit()
    accept(graph, 256)
    found = rows(cli)
    assert [row["flops_change"] for row in found] == [1, None, 1, None]
    assert (found[2]["commit"], found[1]["note"][:14]) == (wider, "cannot be read")


def test_replay_times_each_twin_beside_todays_with_no_model_at_hand(graph, cli):
    accept(graph, 256)
    accept(graph, 128)
    (graph.path / "model.onnx").unlink()
    found = rows(cli, "--replay")
    assert [row["latency"] for row in found] == pytest.approx([1, 2, 0.5])
    assert found[1]["latency_low"] == pytest.approx(2)
    assert "2.00x (2.00..2.00)" in cli("log", "--replay")[1]


def test_replay_says_why_a_revision_was_not_timed(graph, cli):
    graph.project.twin.unlink()
    graph.git("commit", "--all", "--amend", "--no-edit")
    accept(graph, 128)
    assert "not replayed: its twin cannot be used: it was not committed" in rows(cli, "--replay")[1]["note"]


def test_diff_of_two_revisions(graph, cli):
    graph.project.save(widened(8), "small.onnx")
    graph.project.test("def test_renamed(nnperf): nnperf('model.onnx')\ndef test_fresh(nnperf): nnperf('small.onnx')")
    graph.record()
    accept(graph, 128)
    code, out, _ = cli("diff", "HEAD~1", "main", "--format", "json")
    report = json.loads(out)
    assert (code, [test["outcome"] for test in report["tests"]]) == (1, ["passed", "failed"])
    assert "latency" in {each["metric"] for each in report["tests"][1]["checks"] if each["verdict"] == "fail"}
    code, out, _ = cli("diff", "HEAD~2", "HEAD~1", "--no-timing", "--format", "json")
    assert (code, json.loads(out)["new_tests"], json.loads(out)["removed_tests"]) == (0, ["test_it.py::test_fresh"], [])
    assert cli("diff", "HEAD~1", "HEAD", "--test", "test_it.py::test_fresh")[0] == 0


def test_diff_of_two_revisions_of_a_call_runs_both(repo, cli):
    repo.project.configure(TWO_ROUNDS + "\ntolerance = { peak_rss_bytes = 'off', finite = 'off' }")
    repo.record()
    repo.write("lib.py", "import time\n" + ANSWER.format("time.sleep(0.01) or 1"))
    repo.commit()
    code, out, _ = cli("diff", "HEAD~", "HEAD")
    assert code == 1 and "answer (lib.py:3)" in out


def test_diff_reads_each_revisions_baselines_from_its_own_folder(graph, cli):
    graph.project.configure("baseline_dir = 'perf'")
    graph.git("mv", "baselines", "perf")
    accept(graph, 128)
    assert "flops" in failures(cli, "HEAD~", "HEAD", "--no-timing")
    assert "1 new test" in cli("diff", "HEAD~", "HEAD", "--baseline-dir=perf")[1]
    graph.git("switch", "--quiet", "--detach", "HEAD~")
    assert "latency" in failures(cli, "HEAD", "main")


def failures(cli, *revisions):
    code, out, errors = cli("diff", *revisions, "--format", "json", "--allow-unmeasured=true")
    (test,) = json.loads(out)["tests"]
    failed = {each["metric"] for each in test["checks"] if each["verdict"] == "fail"}
    assert code == bool(failed), errors
    return failed


def test_diff_gives_a_call_the_gates_checks_with_its_own_tolerances(repo, cli):
    repo.project.configure("runs = 2\ntolerance = { latency = 'off', peak_rss_bytes = 'off' }")
    repo.write("lib.py", ANSWER.format(1.0))
    start = repo.record()
    repo.write("lib.py", ANSWER.format("float('nan')"))
    assert failures(cli, start, repo.commit()) == {"finite"}
    repo.project.test(TEST_OF_ANSWER.replace("(answer)", "(answer, tolerance={'finite': 'off'})"))
    assert failures(cli, start, repo.commit()) == set()


def rewrite_baseline(repo, **fields):
    path = repo.project.baseline
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return repo.commit()


@pytest.mark.parametrize("has_a_twin", [True, False])
def test_diff_takes_a_graphs_finite_outputs_from_its_baselines(graph, cli, has_a_twin):
    lost = dict.fromkeys(json.loads(graph.project.baseline.read_text())["finite"], False)
    if not has_a_twin:
        graph.project.twin.unlink()
    rewrite_baseline(graph, finite=lost)
    assert (failures(cli, "HEAD~", "HEAD"), failures(cli, "HEAD", "HEAD~")) == ({"finite"}, set())


def test_diff_allows_for_how_each_twin_differs_from_its_model(graph, cli, monkeypatch):
    start, wider = graph.git("rev-parse", "HEAD"), accept(graph, 128)
    slower = rewrite_baseline(graph, twin_factors={"startup": 4})
    faster = rewrite_baseline(graph, twin_factors={"startup": 0.25})
    monkeypatch.setattr("pytest_nnperf.gate.checks.process.best", lambda metric, starts: (1.0, 1.0))
    assert failures(cli, wider, slower) == set()
    monkeypatch.setattr("pytest_nnperf.gate.checks.process.best", lambda metric, starts: (1.0, 3.0))
    assert {"mean_latency", "startup"} <= failures(cli, start, wider)
    assert "startup" not in failures(cli, start, faster)


def test_diff_of_two_baseline_files_needs_no_git(graph, cli):
    shutil.copytree(graph.project.baseline.parent, graph.path / "before")
    accept(graph, 128)
    shutil.rmtree(graph.path / ".git")
    code, out, _ = cli("diff", "before/test_model.json", graph.project.baseline)
    assert code == 1 and "32x64 -> 32x128" in out and "latency" in out
    graph.project.twin.unlink()
    assert (
        "latency was not compared: its twin cannot be used"
        in cli("diff", "before/test_model.json", graph.project.baseline)[1]
    )


BISECT = ("bisect", "test_it.py::test_model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("log", "--since=--output=written"), "git knows no revision '--output=written'"),
        (("log", "test_it.py::test_modle"), "Did you mean 'test_it.py::test_model'?"),
        (("diff", "main", "nowhere"), "git knows no revision 'nowhere'"),
        (("diff", "--", "--output=written", "main"), "git knows no revision"),
        (("diff", "model.onnx", "absent.onnx"), "The model 'absent.onnx' was not found"),
        (("diff", "a.json", "model.onnx"), "A baseline can be compared only with another"),
        (("diff", "a.json", "b.json"), "The baseline a.json was not found"),
        ((*BISECT, "--good=--output=written"), "--good: git knows no revision"),
        ((*BISECT, "--good=HEAD"), "HEAD does not come before HEAD"),
        (("report", "baselines/test_it/test_model.json"), "it is a baseline"),
        (("bisect", "test_it.py", "--good=HEAD"), "Name one test"),
    ],
)
def test_a_mistake_gets_its_fix(graph, cli, arguments, message):
    code, _, errors = cli(*arguments)
    assert code == 2 and message in errors
    assert not (graph.path / "written").exists()


def test_a_shallow_clone_and_no_git_give_the_fix(graph, cli, tmp_path, monkeypatch):
    accept(graph, 128)
    clone_shallowly(graph, tmp_path / "clone", monkeypatch)
    assert "This shallow clone lacks the earlier history" in cli("log")[1]
    commands = [("log", "--since=HEAD~"), ("diff", "HEAD~", "HEAD"), (*BISECT, "--good=HEAD~")]
    for command in commands:
        assert "git fetch --unshallow" in cli(*command)[2]
    shutil.rmtree(tmp_path / "clone/.git")
    for command in commands:
        assert "Run it in a git clone" in cli(*command)[2]
