"""A variable that a change sets for its own job is not given to both sides."""

import pytest

from pytest_nnperf.measure import processes
from pytest_nnperf.references.packages.variables import between
from pytest_nnperf.subjects.runners import Interpreter, Program

WORKFLOW = ".github/workflows/ci.yml"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("Dockerfile", "ENV A=b \\\n    SIZE={} C=d"),
        ("ci/Dockerfile.gpu", "ENV SIZE {}\n# ENV SIZE=3"),
        ("Dockerfile", "ARG SIZE={}\nENV SIZE=$SIZE"),
        (WORKFLOW, "env:\n  SIZE: '{}' # rows"),
        (WORKFLOW, "steps:\n  - run: SIZE={} pytest"),
        ("compose.yaml", 'environment:\n  - "SIZE={}"'),
        ("job.yaml", 'env:\n  - name: SIZE\n    value: "{}"'),
        (".env", "SIZE={}"),
        ("test.sh", 'export SIZE="{}"; pytest'),
        ("Makefile", "export SIZE ?= {}"),
        ("tox.ini", "setenv =\n    SIZE = {}"),
    ],
)
def test_each_way_to_set_a_variable(path, text):
    found = between([(path, text.format(1))], [(path, text.format(8))], {"SIZE": "8"})
    assert (found.interpreter.variables, list(map(str, found.changed))) == ((("SIZE", "1"),), ["SIZE 1 -> 8"])


@pytest.mark.parametrize(
    ("old", "new", "today", "shown", "given"),
    [
        ([], ["8"], "8", "unset -> 8", [None]),
        (["1"], [], None, "1 -> unset", ["1"]),
        (["-a -b"], ["-c -d"], "-c -d", "-a -b -> -c -d", ["-a -b"]),
        (["1"], ["8"], "1", None, []),
        (["1"], ["8"], None, None, []),
        (["8"], ["8", "8"], "8", None, []),
        (["1"], ["${{ vars.A }}"], "private", "1 -> ${{ vars.A }}", ["1"]),
        (["${{ vars.A }}"], ["8"], "8", "unknown -> 8", []),
        (["1", "2"], ["8", "8"], "8", "unknown -> 8", []),
        (["1"], ["1", "8"], "8", "unknown -> 8", []),
        ([], ["${{ secrets.A }}"], "private", None, []),
    ],
)
def test_the_old_value_is_given_or_else_the_variable_is_named(old, new, today, shown, given):
    then, now = ([(WORKFLOW, f"env:\n  SIZE: {value}") for value in values] for values in (old, new))
    found = between(then, now, {"SIZE": today} if today else {})
    assert list(map(str, found.changed)) == [f"SIZE {shown}"] * bool(shown)
    assert [value for _, value in found.interpreter.variables] == given
    assert bool(found.lacking) == bool(shown and not given)


def test_a_scripts_own_variable_and_another_workflow_do_not_count():
    then, now = [("build.sh", "FOLDER=$(pwd)")], [(".github/workflows/docs.yml", "env:\n  SIZE: 8")]
    assert not between(then, now, {"SIZE": "8", "GITHUB_WORKFLOW_REF": f"a/b/{WORKFLOW}@main"}).changed


def test_a_graphs_worker_gets_the_old_values(monkeypatch):
    monkeypatch.setenv("ADDED", "1")
    found = processes._variables(Program("", Interpreter(variables=(("ADDED", None), ("SIZE", "1")))), False)
    assert "ADDED" not in found and found["SIZE"] == "1"


def test_the_old_side_of_a_call_runs_with_the_old_value(repo, monkeypatch):
    repo.write("lib.py", "import os\nSIZE = int(os.environ['SIZE'])\ndef answer(): return SIZE")
    repo.write("Dockerfile", "ENV SIZE=1")
    base = repo.commit()
    repo.write("Dockerfile", "ENV SIZE=8")
    monkeypatch.setenv("SIZE", "8")
    result = repo.check(f"--nnperf-against={base}")
    assert result.verdicts["parity"] == "fail" and "SIZE 1 -> 8" in result.words
