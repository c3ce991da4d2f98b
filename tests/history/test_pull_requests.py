"""With `--nnperf-against`, a pull request is judged by its own change, and needs no baseline."""

import pytest

from pytest_nnperf.history.acceptance import matches
from pytest_nnperf.references.code.todays_tests import differs_for, differs_in_settings
from tests import models
from tests.repos import TEST_OF_WORK, WORK

AGAINST = "--nnperf-against=main"


def start_branch(repo):
    repo.commit()
    repo.git("switch", "--quiet", "--create", "work")
    return repo


@pytest.fixture
def branch(repo):
    return start_branch(repo.of_work())


def test_a_slowdown_fails_until_its_own_pull_request_accepts_it(branch):
    branch.write("lib.py", WORK.format(3))
    result = branch.check(AGAINST, "--nnperf-accept=test_other")
    assert (result.ret, result.verdicts["latency"]) == (1, "fail")
    assert "lib.py:3" in result.words and "'Nnperf-Accept: test_it.py::test_model'" in result.words
    assert "The pattern 'test_other' matches no test" in result.words
    assert not (branch.path / "baselines").exists()
    branch.commit(message="Check more\n\nNnperf-Accept: test_it.py::*model")
    result = branch.check(AGAINST)
    assert result.ret == 0 and "has accepted a regression since main: latency +200.0%" in result.words
    branch.git("branch", "--force", "main")
    branch.write("lib.py", WORK.format(9))
    assert branch.check(AGAINST).ret == 1


def test_the_flag_accepts_a_regression_and_lifts_no_budget(branch):
    branch.write("lib.py", WORK.format(3))
    branch.project.test(TEST_OF_WORK.replace("def ", "@pytest.mark.latency_budget('2 ms')\ndef "))
    result = branch.check(AGAINST, "--nnperf-accept=*")
    failed = [each["kind"] for each in result.tests[0]["checks"] if each["verdict"] == "fail"]
    assert (result.ret, failed, result.tests[0]["accepted"][0]["metric"]) == (1, ["budget"], "latency")


def test_a_new_test_runs_on_the_old_code_and_its_first_baseline_accepts_nothing(repo):
    repo.of_work(test="")
    start_branch(repo).of_work(WORK.format(3)).record()
    result = repo.check(AGAINST)
    assert (result.ret, result.verdicts["latency"]) == (1, "fail")
    assert result.report["new_tests"] == ["test_it.py::test_model"]


def test_a_new_test_of_new_code_passes_and_the_others_in_its_file_are_still_compared(branch):
    branch.write("lib.py", WORK.format(3) + "def added():\n    spend(1)\n")
    branch.project.test(f"from lib import added\n{TEST_OF_WORK}def test_new(nnperf):\n    nnperf(added)\n")
    result = branch.check(AGAINST)
    assert [each["outcome"] for each in result.tests] == ["failed", "passed"]
    assert result.report["new_tests"] == ["test_it.py::test_new"] and "cannot import name 'added'" in result.words


def test_a_new_test_is_not_compared_if_the_old_code_needs_a_package_that_is_gone(repo):
    start_branch(repo.of_work("import removed_package\n" + WORK.format(1), test="")).of_work(WORK.format(3))
    result = repo.check(AGAINST)
    assert result.ret == 1 and "not compared" in result.words and "removed_package" in result.words


def test_adding_a_test_or_a_readme_replays_nothing(branch, sessions):
    branch.write("README.md", "Hello")
    branch.project.test(f"import math\n{TEST_OF_WORK}def test_new(nnperf):\n    nnperf(lambda: lib.work(math.e))\n")
    result = branch.check(AGAINST)
    assert (result.ret, sessions) == (0, ["new"])


def test_the_report_says_which_changed_functions_no_test_ran_and_why_a_test_was_replayed(repo):
    source = """
        from fake_clock import spend
        class Model:
            def __init__(self): self.size = {0}
            @staticmethod
            def unused(): return {0}
            def documented(self): "{0}"
        def in_thread(): return {0}
        def unchanged(): pass
        def work():
            spend(1)
    """
    test = "import lib, threading\n@pytest.fixture\ndef model():\n    threading.Thread(target=lib.in_thread).start()\n"
    test += "    return lib.Model()\ndef test_model(nnperf, model):\n    nnperf(lib.work)"
    start_branch(repo.of_work(source.format(1), test)).write("lib.py", source.format(2))
    result = repo.check(AGAINST, "-v", "--nnperf-report=report.md")
    assert (result.ret, result.report["unreached_functions"]) == (0, ["Model.unused (lib.py:5)"])
    assert "run by no measured test: Model.unused" in result.words and "what has changed: lib.py" in result.words
    assert "1 changed function that no measured test ran" in (repo.path / "report.md").read_text()


def test_a_lighter_test_hides_nothing(repo):
    test = "import lib\ndef test_model(nnperf):\n    nnperf(lib.work, {})\n"
    start_branch(repo.of_work(test=test.format(8))).of_work(WORK.format(3), test.format(1))
    (latency,) = (each for each in repo.check(AGAINST).tests[0]["checks"] if each["metric"] == "latency")
    assert (latency["verdict"], latency["ratio"]) == ("fail", pytest.approx(3))
    repo.write("lib.py", WORK.format(1))
    assert repo.check(AGAINST).ret == 0


def test_a_model_that_a_fixture_builds_is_compared_as_it_was(repo):
    conftest = "import lib, pytest\n@pytest.fixture\ndef model():\n    return lambda: lib.work({})\n"
    repo.of_work(test="def test_model(nnperf, model):\n    nnperf(model)\n").write("conftest.py", conftest.format(1))
    start_branch(repo).write("conftest.py", conftest.format(3))
    assert repo.check(AGAINST).verdicts["latency"] == "fail"


def test_giving_back_a_gain_is_accepted_by_nobody_and_a_changed_baseline_must_be_met(repo):
    repo.of_work(WORK.format(9)).record()
    repo.write("lib.py", WORK.format(3))
    start_branch(repo).write("lib.py", WORK.format(8))
    result = repo.check(AGAINST)
    assert result.ret == 1 and "Accept it with: pytest --nnperf-update" in result.words
    repo.write("lib.py", WORK.format(1))
    repo.record()
    repo.write("lib.py", WORK.format(3))
    result = repo.check(AGAINST)
    assert result.ret == 1 and "regressed against baselines/test_it/test_model.json" in result.words


def test_a_model_that_git_ignores_is_not_compared_with_itself(repo):
    repo.of_a_graph().write(".git/info/exclude", "model.onnx")
    start_branch(repo).write("export.py", "WIDTH = 128")
    result = repo.check(AGAINST)
    assert result.ret == 1 and "git does not hold model.onnx" in result.words and "Nnperf-Accept" in result.words
    assert repo.check(AGAINST, "--nnperf-allow-unmeasured=true").ret == 0
    repo.record()
    repo.git("branch", "--force", "main")
    repo.write("export.py", "WIDTH = 256")
    repo.project.save(models.mlp((32, 256, 16)))
    assert repo.check(AGAINST).verdicts["flops"] == "fail"


def test_a_call_is_not_compared_if_the_script_that_fetches_its_weights_changed(repo):
    repo.of_work(WORK.format("SIZE") + "SIZE = int(open('weights.bin').read())").write("weights.bin", "1")
    repo.write(".git/info/exclude", "weights.bin")
    start_branch(repo).write("notes.txt", "Nothing about it")
    assert repo.check(AGAINST).ret == 0
    repo.write("fetch.sh", "download v2 weights.bin")
    result = repo.check(AGAINST)
    assert result.ret == 1 and "git does not hold weights.bin" in result.words


def test_a_gate_that_measured_nothing_fails_if_the_command_line_asked_for_it(project):
    project.test("def test_ordinary(): pass")
    result = project.run("--nnperf")
    assert result.ret == 1 and "No test measured a model" in result.words
    assert project.run("--nnperf", "--nnperf-allow-unmeasured=true").ret == 0
    assert project.run("--nnperf", "--nnperf-allow-unmeasured=true", "--nnperf-fail-on=unmeasured").ret == 1
    project.pytester.makepyprojecttoml("[tool.pytest.ini_options]\naddopts = '--nnperf'")
    assert project.run().ret == 0


def test_bisect_and_diff_take_a_test_that_is_newer_than_the_regression(repo, cli):
    for step, factor in enumerate((1, 3, 3)):
        repo.of_work(WORK.format(factor) + f"STEP = {step}", test="").commit(message=f"Step {step}")
    repo.project.test(TEST_OF_WORK)
    code, out, _ = cli("bisect", "test_it.py::test_model", "--good", "HEAD~2")
    assert code == 1 and "Step 1" in out
    code, out, _ = cli("diff", "HEAD~2", "HEAD", "--test", "test_it.py::test_model")
    assert code == 1 and "latency +200.0%" in out


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("test_a[8]", True), ("a.py::*[8]", True), ("test_a[4]", False), ("?", False), ("", False)],
)
def test_only_a_star_is_special_in_a_pattern(pattern, expected):
    assert matches([pattern], "tests/a.py::test_a[8]") is expected


MODULE = '''
"""Doc."""
import os, lib
import tracing
SIZE, OTHER = 1, 2
WIDTH = 3
DEPTH = 4
os.environ["MODE"] = "5"
@pytest.fixture(name="model")
def build(): return lib.Model(WIDTH)
@pytest.fixture
def unused(): return 6
@pytest.fixture(autouse=True)
def always(): return 7
class TestIt:
    def helper(self): return 8
    def test_a(self, model): return 9
    def test_b(self, unused): return DEPTH
'''


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        *((text, "0", True) for text in "135789"),
        *((text, "0", False) for text in "46"),
        ("Doc", "Words", False),
        ("import tracing", "", True),
        ("import os, lib", "import os, lib, torch\ndef test_c(): torch.ones(1)", False),
        ("DEPTH = 4", "DEPTH = (", True),
    ],
)
def test_a_test_has_changed_only_if_something_that_it_reaches_has(old, new, differs):
    assert differs_for({"TestIt", "test_a", "model"}, MODULE.encode(), MODULE.replace(old, new).encode()) is differs


def test_a_new_version_number_is_no_change_to_the_tests():
    config = b"[project]\nversion = '1'\n[tool.nnperf]\nthreads = 2"
    assert [differs_in_settings(config, config.replace(each, b"3")) for each in (b"1", b"2")] == [False, True]


def test_a_run_says_which_tests_are_new_or_idle_and_a_deselected_test_keeps_its_pattern(branch):
    source = "def test_new(nnperf): nnperf(sum, ([1, 2],))\ndef test_idle(nnperf): pass\n"
    branch.write("test_more.py", source)
    words = branch.check(AGAINST, "-k", "new or idle", "--nnperf-accept=test_model").words
    assert "(new)" in words and "never call it: test_more.py::test_idle." in words and "matches no test" not in words


def test_a_missing_remote_suggests_the_local_branch(branch):
    assert "no remote 'origin'. Did you mean 'main'?" in branch.check("--nnperf-against=origin/main").words
