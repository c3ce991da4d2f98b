"""`--nnperf-against`: a pull request beside its merge base."""

import json
import shutil

import pytest

from tests.history.conftest import accept, clone_shallowly, move_below_the_top, widened
from tests.repos import ANSWER, TEST_OF_ANSWER

pytestmark = pytest.mark.quick
AGAINST = "--nnperf-against=main"


@pytest.fixture
def branch(graph):
    graph.git("switch", "--quiet", "--create", "work")
    return graph


def accepted(result):
    return [check["metric"] for check in result.tests[0]["accepted"]]


def test_a_regression_that_the_baseline_accepted_passes_and_leads_every_report(branch, cli):
    accept(branch, 128)
    result = branch.check(AGAINST)
    assert result.ret == 0
    assert {"flops", "latency"} <= set(accepted(result))
    assert result.tests[0]["base"]["comparison"]["op_diff"][0]["op_type"] == "MatMul"
    code, comment, _ = cli("report", "report.json", "--format", "markdown")
    assert code == 0
    for text in (result.words, comment):
        assert "has accepted a regression since main: flops +100.0%" in text
        assert "32x64 -" in text
    assert comment.index("32x64 -") < comment.index("| test |")
    assert ">accepted</span>" in cli("report", "report.json", "--format", "html")[1]
    failed = branch.check(AGAINST, "--nnperf-fail-on=accepted")
    assert (failed.ret, failed.tests[0]["outcome"]) == (1, "failed")
    assert "32x64 -> 32x128" in failed.words


def test_creep_since_a_release_fails_though_each_step_was_within_tolerance(graph):
    graph.git("tag", "--annotate", "--message=One", "v1")
    graph.project.configure(
        "against = 'v1'\nfail_on = ['accepted']\n"
        "tolerance = { flops = 'off', elementwise_flops = 'off', "
        "params = '9%', weight_bytes = '9%', peak_activation_bytes = '9%' }"
    )
    accept(graph, 66)
    assert graph.check().ret == 0
    accept(graph, 68)
    result = graph.check()
    assert (result.ret, accepted(result)) == (1, ["latency"])


def test_what_the_baseline_has_not_accepted_fails_as_ever(branch):
    branch.project.save(widened(128))
    result = branch.check(AGAINST)
    assert (result.ret, accepted(result)) == (1, [])


def test_it_is_the_merge_base_that_counts_from_a_detached_head_too(branch):
    start = branch.git("rev-parse", "HEAD")
    branch.git("switch", "--quiet", "main")
    accept(branch, 32)
    branch.git("switch", "--quiet", "--detach", "work")
    result = branch.check(AGAINST, "--nnperf-fail-on=accepted")
    assert (result.ret, result.tests[0]["base"]["commit"]) == (0, start)


def test_a_rootdir_below_the_top(graph, monkeypatch):
    start = move_below_the_top(graph, monkeypatch)
    accept(graph, 128)
    assert "flops" in accepted(graph.check(f"--nnperf-against={start}"))


@pytest.mark.parametrize("source", ["'model.onnx'", "open('model.onnx', 'rb').read()"])
def test_with_no_baseline_there_that_revisions_test_is_run(repo, source):
    repo.of_a_graph().project.test(f"def test_model(nnperf): nnperf({source})")
    start = repo.commit()
    repo.project.save(widened(1024))
    result = repo.check(f"--nnperf-against={start}")
    assert (result.ret, result.verdicts["flops"], result.verdicts["latency"]) == (1, "fail", "fail"), result.text


def test_parity_gets_the_real_old_model_and_no_baseline_can_accept_its_failure(branch):
    parity = "--nnperf-parity=cosine=0.999"
    assert branch.check(AGAINST, parity).verdicts["parity"] == "pass"
    branch.project.save(widened(64, seed=5))
    branch.record()
    result = branch.check(AGAINST, parity)
    assert (result.ret, result.verdicts["parity"], accepted(result)) == (1, "fail", [])
    assert "Where the error enters" in result.words


def test_a_call_is_judged_against_the_code_of_the_merge_base(repo):
    start = repo.record()
    repo.write("lib.py", ANSWER.format(2))
    repo.record()
    result = repo.check(f"--nnperf-against={start}")
    assert (result.ret, accepted(result)) == (0, ["parity"])


def test_new_and_removed_tests_are_listed_and_a_renamed_one_is_neither(graph):
    three = "def test_{}(nnperf): nnperf('model.onnx')\ndef test_{}(nnperf): nnperf({!r})"
    graph.project.save(widened(8), "small.onnx")
    graph.project.save(widened(16), "other.onnx")
    graph.project.test(three.format("model", "gone", "small.onnx"))
    start = graph.record()
    graph.project.test(three.format("renamed", "fresh", "other.onnx"))
    graph.record("--nnperf-prune")
    result = graph.check(f"--nnperf-against={start}")
    assert (result.report["new_tests"], result.report["removed_tests"]) == (
        ["test_it.py::test_fresh"],
        ["test_it.py::test_gone"],
    )
    assert "new test: test_it.py::test_fresh removed test: test_it.py::test_gone" in result.words


def calls(*models):
    """Each is a file's stem and a name."""
    return "def test_model(nnperf):\n" + "".join(f"    nnperf('{file}.onnx', name={name!r})\n" for file, name in models)


@pytest.mark.parametrize(("before", "after"), [(None, "enc"), ("enc", None), ("enc", "encoder")])
def test_a_tests_only_model_is_followed_through_a_change_of_name(graph, cli, before, after):
    graph.project.test(calls(("model", before)))
    start = graph.record("--nnperf-prune")
    graph.project.test(calls(("model", after)))
    graph.project.save(widened(128))
    graph.record()
    result = graph.check(f"--nnperf-against={start}")
    assert "flops" in accepted(result) and "it was test_it.py::test_model" in result.words
    assert (result.report["new_tests"], result.report["removed_tests"]) == ([], [])
    graph.git("reset", "--soft", start)
    graph.record("--nnperf-prune")
    assert cli("diff", start, "HEAD", "--no-timing")[0] == 1
    assert "flops +100.0%" in cli("log")[1]


@pytest.mark.parametrize(
    ("before", "after", "new", "removed"),
    [
        ([("model", "a")], [("wide", "b"), ("model", "a")], ["b"], []),
        ([("model", None)], [("model", None), ("wide", "b")], ["b"], []),
        ([("model", None)], [("wide", "b"), ("model", "a")], ["b"], []),
        ([("model", "a"), ("model", "b")], [("model", "a"), ("wide", "c")], ["c"], ["b"]),
    ],
    ids=["put first", "put last", "beside the newly named", "one of two"],
)
def test_another_model_of_a_test_is_new(graph, cli, before, after, new, removed):
    graph.project.save(widened(128), "wide.onnx")
    graph.project.test(calls(*before))
    start = graph.record("--nnperf-prune")
    graph.project.test(calls(*after))
    graph.record("--nnperf-prune")
    result = graph.check(f"--nnperf-against={start}", "--nnperf-fail-on=accepted")
    assert result.ret == 0 and "NnperfWarning" not in result.words
    for report in (result.report, json.loads(cli("diff", start, "HEAD", "--no-timing", "--format", "json")[1])):
        for key, names in (("new_tests", new), ("removed_tests", removed)):
            assert report[key] == [f"test_it.py::test_model ({name})" for name in names]


def test_with_no_baselines_a_first_call_that_gains_a_name_is_still_judged(repo):
    start = repo.commit()
    repo.write("lib.py", ANSWER.format(2))
    repo.project.test(TEST_OF_ANSWER.replace("(answer)", "(answer, name='a')"))
    assert repo.check(f"--nnperf-against={start}", "--nnperf-baseline=false").verdicts["parity"] == "fail"


def test_a_test_that_does_not_run_there_is_no_silent_pass(repo):
    repo.of_a_graph().project.test("import gone\ndef test_model(nnperf): pass")
    start = repo.commit()
    repo.of_a_graph()
    result = repo.check(f"--nnperf-against={start}")
    assert result.ret == 1 and "latency was not compared" in result.words and "No module named 'gone'" in result.words
    assert repo.check(f"--nnperf-against={start}", "--nnperf-allow-unmeasured=true").ret == 0


@pytest.mark.parametrize("revision", ["nowhere", "--output=written", "-h", "^main", "main..work", "main:model.onnx"])
def test_an_unknown_revision_is_named_and_never_taken_for_an_option(branch, revision):
    result = branch.check(f"--nnperf-against={revision}")
    assert result.ret == 1
    assert f"git knows no revision {revision!r}" in result.words
    assert "No test measured a model" not in result.words
    assert not (branch.path / "written").exists()


def test_the_flag_to_fail_on_accepted_warns_if_there_is_no_revision(branch):
    flag, warning = "--nnperf-fail-on=stale,accepted", "does nothing without a revision"
    result = branch.check(flag)
    assert result.ret == 0 and warning in result.words
    assert warning not in branch.check(flag, AGAINST).words
    branch.project.configure("fail_on = ['accepted']")
    assert warning not in branch.check().words


def test_a_shallow_clone_and_no_git_give_the_fix(branch, tmp_path, monkeypatch):
    accept(branch, 128)
    clone_shallowly(branch, tmp_path / "clone", monkeypatch)
    assert "no merge base here. Fetch the history" in branch.check("--nnperf-against=origin/main").words
    shutil.rmtree(tmp_path / "clone/.git")
    assert "Run it in a git clone" in branch.check(AGAINST).words


def rename_the_test(repo, monkeypatch):
    repo.project.test("def test_encoder(nnperf):\n    nnperf('model.onnx')")
    repo.record()


@pytest.mark.parametrize("move", [rename_the_test, move_below_the_top])
def test_a_move_in_an_earlier_commit_does_not_hide_a_later_regression(branch, cli, monkeypatch, move):
    move(branch, monkeypatch)
    accept(branch, 128)
    result = branch.check(AGAINST, "--nnperf-fail-on=accepted")
    assert result.ret == 1 and "flops" in accepted(result)
    assert (result.report["new_tests"], result.report["removed_tests"]) == ([], [])
    code, out, _ = cli("diff", "main", "HEAD", "--no-timing")
    assert code == 1 and "32x64 -> 32x128" in out
