"""What git can refuse, and the advice that is given then."""

import re
import shlex

from tests.history.conftest import accept
from tests.repos import ANSWER


def test_a_checkout_of_another_owner_gets_gits_own_fix(repo, cli, monkeypatch):
    repo.record_or_copy()
    repo.write("lib.py", ANSWER.format(2))
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(repo.path / "absent"))
    fix = "Run: git config --global --add safe.directory"
    assert fix in repo.check().words and fix in cli("log")[2]


def test_the_advice_for_a_single_branch_clone_works(graph, tmp_path, monkeypatch):
    graph.git("checkout", "--quiet", "-b", "change")
    graph.commit()
    graph.git("clone", "--quiet", "--depth=1", "--branch=change", graph.path.as_uri(), str(tmp_path))
    graph.project.path = tmp_path
    monkeypatch.chdir(tmp_path)
    command = re.search(r"fetch it with `git (.*?)`", graph.check("--nnperf-against=origin/main").words)[1]
    graph.git(*shlex.split(command), folder=tmp_path)
    assert graph.check("--nnperf-against=origin/main").ret == 0


def test_control_characters_in_a_subject_are_listed(graph, cli):
    accept(graph, 80, ":Pasted \x01 text \x1b[2J \x0c")
    code, out, _ = cli("log", "--format=json")
    assert code == 0 and "Pasted" in out and out.count('"commit":') == 2
