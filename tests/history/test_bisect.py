"""`nnperf bisect`."""

import json

import pytest

from pytest_nnperf.core.checks import Check, Comparison
from pytest_nnperf.core.errors import NnperfError
from pytest_nnperf.history.bisection import Search
from pytest_nnperf.references.code.git import Commit
from tests.history.conftest import accept, move_below_the_top, widened
from tests.repos import ANSWER

TEST = "test_it.py::test_model"


def search(times, wrong=()):
    """`times` has each commit's time, or None if it does not run. `wrong` are those whose first verdict is."""
    commits, misleading = [Commit(str(index), ("parent",), "", "") for index in range(len(times))], set(wrong)

    def compare(old, new):
        if times[int(new.id)] is None:
            raise NnperfError("it does not run")
        ratio = times[int(new.id)] / times[int(old.id)]
        fails = (ratio > 1.05) != (int(new.id) in misleading)
        misleading.discard(int(new.id))
        return Comparison(None, None, (Check("latency", "baseline", "fail" if fails else "pass", ratio=ratio),))

    searching = Search(commits[0], compare, None, None)
    searching.test_commit(commits[-1])
    return searching.run(commits[1:], commits[0])


@pytest.mark.parametrize("first", range(1, 65))
def test_it_finds_the_commit_wherever_it_is_in_a_logarithmic_number_of_steps(first):
    found = search([1.0] * first + [1.1] * (65 - first))
    assert (found.commit.id, found.is_spread) == (str(first), False)
    assert len(found.steps) <= 7


@pytest.mark.parametrize("wrong", [8, 12, 10, 11])
def test_one_wrong_verdict_does_not_mislead_it(wrong):
    found = search([1.0] * 11 + [1.1] * 6, [wrong])
    assert (found.commit.id, found.is_spread) == ("11", False)


def test_a_rise_that_is_spread_is_said_to_be():
    found = search([1.007**step for step in range(16)])
    assert (found.commit.id, found.is_spread) == ("7", True)


def test_commits_that_do_not_run_are_skipped_and_named_if_they_may_be_the_cause():
    assert search([1, None, None, 1, 1.1, None, 1.1]).skipped == ()
    found = search([1, 1, None, None, 1.1, 1.1])
    assert (found.commit.id, [each.id for each in found.skipped]) == ("4", ["2", "3"])


def bisect(cli, good, *arguments, test=TEST):
    code, out, errors = cli("bisect", test, "--good", good, "--format", "json", *arguments)
    assert code != 2, errors
    return code, json.loads(out)


def test_a_graph_with_a_broken_commit_a_merge_and_an_accepted_baseline(graph, cli, monkeypatch):
    good = move_below_the_top(graph, monkeypatch)
    (graph.project.path / "model.onnx").write_text("broken")
    graph.commit()
    graph.project.save(widened(64, seed=1))
    graph.commit()
    graph.git("switch", "--quiet", "--create", "work")
    graph.project.save(widened(128))
    culprit = graph.commit(message="Widen it")
    accept(graph, 128)
    graph.git("switch", "--quiet", "--detach", "main")
    graph.git("merge", "--no-ff", "--message=Merge", "work")
    graph.project.save(widened(8))
    graph.git("add", "--all")

    def state():
        return graph.git("status", "--porcelain"), graph.git("reflog", "--all"), graph.git("worktree", "list")

    before, (code, found) = state(), bisect(cli, good)
    assert (code, found["first_bad"], found["is_spread"]) == (1, culprit, False)
    assert found["op_diff"][0]["op_type"] == "MatMul"
    assert "skipped" in [row["verdict"] for row in found["tables"][0]["rows"]]
    assert state() == before
    assert bisect(cli, good, "--bad", "main")[1]["first_bad"] is None


def test_a_spread_rise_ends_with_the_whole_diff_across_a_rename(graph, cli):
    good, tolerances = graph.git("rev-parse", "HEAD"), "flops=9%,params=9%,weight_bytes=9%,peak_activation_bytes=9%"
    accept(graph, 66)
    graph.git("mv", "test_it.py", "test_moved.py")
    last = accept(graph, 68)
    code, out, _ = cli("bisect", "test_moved.py::test_model", "--good", good, "--tolerance", tolerances)
    words = " ".join(out.split())
    assert code == 1 and f"The first commit that fails is {last[:10]}" in words
    assert "The rise is spread over several commits" in words and "32x64 -> 32x68" in words


def test_a_call_with_no_baseline(repo, cli):
    good = repo.commit()
    repo.write("lib.py", ANSWER.format(1) + "# Harmless.\n")
    repo.commit()
    repo.write("lib.py", ANSWER.format(2))
    culprit = repo.commit()
    repo.commit()
    assert bisect(cli, good)[1]["first_bad"] == culprit


def test_a_parametrised_test_without_its_id_gets_the_ids(graph, cli):
    graph.project.test(
        "import pytest\n@pytest.mark.parametrize('n', 'ab')\ndef test_model(nnperf, n): nnperf('model.onnx')"
    )
    graph.commit()
    assert "with its [id] if it has parameters" in " ".join(cli("bisect", TEST, "--good=HEAD~")[2].split())
    graph.record()
    code, _, errors = cli("bisect", TEST, "--good=HEAD~")
    assert code == 2 and "one of its ids: [a], [b]." in " ".join(errors.split())


@pytest.mark.quick
def test_a_good_revision_on_a_merged_branch(graph, cli):
    graph.git("switch", "--quiet", "--create", "release")
    good = accept(graph, 32)
    graph.git("switch", "--quiet", "main")
    graph.commit(message="Harmless, and from before the model was made smaller")
    graph.git("merge", "--no-ff", "--message=Merge", "release")
    culprit = accept(graph, 128)
    assert bisect(cli, good)[1]["first_bad"] == culprit


def test_a_culprit_on_the_third_parent_of_a_merge(graph, cli):
    good = graph.commit()
    graph.git("switch", "--quiet", "--create", "harmless")
    graph.write("notes.txt", "Nothing")
    graph.commit()
    graph.git("switch", "--quiet", "--create", "work", "main")
    culprit = accept(graph, 128)
    graph.git("switch", "--quiet", "main")
    graph.git("merge", "--no-ff", "--message=Merge", "harmless", "work")
    assert bisect(cli, good)[1]["first_bad"] == culprit
