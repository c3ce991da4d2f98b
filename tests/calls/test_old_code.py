"""The old side of a call is the old code, wherever imports lead, or there is no verdict.

Each side returns its own number, so a `parity` that passes means that one code ran twice.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_nnperf.plugin.side.trees import RevisionGuard
from pytest_nnperf.subjects.runners import OldTree, SideSpec
from tests import needs
from tests.repos import ANSWER, TEST_OF_ANSWER

OLD, NEW = ANSWER.format(1), ANSWER.format(2)
READS = "def answer():\n    return int(open({}).read())\n"


def ran_both(result):
    assert result.verdicts["parity"] == "fail", result.text
    assert "largest difference 1)" in result.words
    return result


def is_missing(result, *words):
    assert (result.ret, result.verdicts["parity"]) == (1, "missing"), result.text
    assert [each for each in words if each not in result.words] == []


@pytest.mark.quick
def test_the_old_side_is_the_commit_that_last_changed_the_baseline(repo):
    commit = repo.record()
    repo.write("lib.py", NEW)
    repo.commit()
    repo.write("lib.py", NEW + "# Later, and not committed.\n")
    assert f"The old side is {commit[:10]}" in ran_both(repo.check()).words
    repo.record()
    assert repo.check().ret == 0


def test_the_tree_index_refs_and_stash_are_left_alone(repo, monkeypatch):
    repo.record_or_copy()
    repo.write("stashed.txt", "1")
    repo.git("stash", "--include-untracked")
    repo.write("lib.py", NEW)
    repo.git("add", "lib.py")
    repo.write(".git/hooks/post-index-change", "#!/bin/sh\ntouch .git/hook-ran\n")
    (repo.path / ".git/hooks/post-index-change").chmod(0o755)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git/index"))  # As in a commit hook.

    def files():
        paths = (path for path in repo.path.rglob("*") if path.is_file() and ".pytest_cache" not in path.parts)
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths if path.name != "report.json"}

    before = files()
    ran_both(repo.check())
    assert files() == before


LEADS_BACK = {
    "PYTHONPATH": "",
    "a path that conftest.py adds": "import sys\nsys.path.insert(0, {src!r})",
    "an import hook": """
        import importlib.util, sys
        class Finder:
            def find_spec(name, path, target=None):
                return importlib.util.spec_from_file_location(name, {src!r} + "/lib.py") if name == "lib" else None
        sys.meta_path.append(Finder)
    """,
}


@pytest.mark.parametrize("way", LEADS_BACK)
def test_imports_that_lead_to_the_working_tree_are_led_to_the_old_one(repo, monkeypatch, way):
    (repo.path / "lib.py").unlink()
    repo.write("src/lib.py", OLD)
    repo.write("conftest.py", LEADS_BACK[way].format(src=str(repo.path / "src")))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(repo.path / "src"))
        monkeypatch.syspath_prepend(repo.path / "src")
    repo.record()
    repo.write("src/lib.py", NEW)
    ran_both(repo.check())


@pytest.fixture
def environment(tmp_path):
    """An interpreter with a site-packages of its own. It has our packages too, unless ONLY_PIP is set.

    setuptools would import the build plugins among those, which takes seconds.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    ours = Path(sysconfig.get_path("purelib"))
    (packages / "ours.pth").write_text(f"import os, site; 'ONLY_PIP' in os.environ or site.addsitedir({str(ours)!r})\n")
    for pattern in ("pip", "setuptools", "setuptools-*", "_distutils_hack"):
        for path in ours.glob(pattern):
            (packages / path.name).symlink_to(path)
    return tmp_path / "env" / "bin" / "python"


@pytest.mark.parametrize(
    ("flags", "source", "layout"),
    [
        (["-e"], "src/lib", ""),
        (["-e"], "sources", "[tool.setuptools]\npackages = ['lib']\npackage-dir = { lib = 'sources' }"),
        ([], "src/lib", ""),
    ],
    ids=["editable src layout", "editable with a finder", "installed copy"],
)
def test_a_project_that_pip_installed(repo, environment, flags, source, layout):
    (repo.path / "lib.py").unlink()
    slow = "import time\ndef answer():\n    time.sleep({0} ** 4 / 1000)\n    return {0}\n"
    repo.write(f"{source}/__init__.py", "from .inner import answer")
    repo.write(f"{source}/inner.py", slow.format(1))
    with open(repo.path / "pyproject.toml", "a") as file:
        file.write(f"\n[project]\nname = 'lib'\nversion = '1'\n{layout}")
    with open(repo.path / ".gitignore", "a") as file:
        file.write("build/\n*.egg-info/\n")

    def run(*words):
        variables = os.environ | ({"ONLY_PIP": "1", "PYTHONDONTWRITEBYTECODE": ""} if words[0] == "pip" else {})
        return subprocess.run([environment, "-m", *words], cwd=repo.path, env=variables, capture_output=True, text=True)

    def install():
        shutil.rmtree(repo.path / "build", ignore_errors=True)
        done = run("pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--no-compile", *flags, ".")
        assert done.returncode == 0, done.stderr

    install()
    assert run("pytest", "--nnperf-update").returncode == 0
    repo.commit()
    repo.write(f"{source}/inner.py", slow.format(2))
    if not flags:
        install()
    timed = ["--nnperf-tolerance=latency=5%", "--nnperf-max-time=0.1"] if flags and not layout else []
    done = run("pytest", "--nnperf", "--nnperf-report=report.json", *timed)
    (test,) = json.loads((repo.path / "report.json").read_text())["tests"]
    failed = {check["metric"] for check in test["checks"] if check["verdict"] == "fail"}
    assert failed >= ({"parity", "latency"} if timed else {"parity"}), done.stdout


def test_a_child_process_gets_the_old_code_too(repo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repo.path / "src"))
    repo.write("src/tool.py", "print(1)")
    repo.write(
        "lib.py",
        "import subprocess, sys\ndef answer(): return int(subprocess.check_output([sys.executable, '-Sm', 'tool']))",
    )
    repo.record()
    repo.write("src/tool.py", "print(2)")
    ran_both(repo.check())


def test_a_variable_that_the_new_code_sets_does_not_reach_the_old(repo, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    repo.write("lib.py", "import os\ndef answer(): return int(os.environ.get('ANSWER', 1))")
    repo.record()
    repo.write("conftest.py", "import os\nos.environ['ANSWER'] = '2'")
    ran_both(repo.check())


@pytest.mark.parametrize("loads", ["int(open(FILE).read())", "runpy.run_path(FILE + '.py')['NUMBER']"])
def test_what_still_comes_from_the_working_tree_is_refused(repo, loads):
    repo.write("lib.py", f"import runpy\nFILE = {str(repo.path / 'number')!r}\ndef answer(): return {loads}")
    repo.write("number", "1")
    repo.write("number.py", "NUMBER = 1")
    repo.record()
    repo.write("number", "2")
    repo.write("number.py", "NUMBER = 2")
    is_missing(repo.check(), "took number", "from the working tree", "timed twice")


def test_a_module_that_was_since_removed_or_added_is_as_it_was(repo):
    repo.write("lib.py", "try:\n    from fast import answer\nexcept ImportError:\n    from slow import answer\n")
    repo.write("slow.py", OLD)
    repo.record()
    repo.write("fast.py", NEW)
    ran_both(repo.check())
    (repo.path / "slow.py").unlink()
    ran_both(repo.check())


def test_ignored_files_that_were_read_are_named_and_the_old_test_cannot_write_to_them(repo):
    repo.write(".git/info/exclude", "weights/\n")
    repo.write("weights/one", "1")
    repo.write("lib.py", "open('weights/by', 'w').write('old')\n" + READS.format("'weights/one'"))
    repo.record()
    repo.write("lib.py", "def answer(): return 2")
    repo.write("weights/by", "user")
    assert "read the same copy of these files, which git ignores: weights/one." in ran_both(repo.check()).words
    assert (repo.path / "weights/by").read_text() == "user"


def test_an_lfs_file_has_its_old_content(repo):
    needs.program("git-lfs")
    store = repo.path / ".git/lfs/objects"
    repo.git("lfs", "install", "--local")
    repo.git("lfs", "track", "*.bin")
    repo.write("weights.bin", "1")
    repo.write("lib.py", READS.format("'weights.bin'"))
    repo.record()
    assert hashlib.sha256(b"1").hexdigest() in repo.git("show", "HEAD:weights.bin")
    repo.write("weights.bin", "2")
    ran_both(repo.check())
    shutil.rmtree(store)
    is_missing(repo.check(), "lacks the LFS file weights.bin", "git lfs fetch")
    repo.write("weights.bin", "1")
    repo.write("lib.py", NEW)
    ran_both(repo.check())


def test_a_submodule_is_at_its_old_commit(repo, tmp_path):
    repo.write(tmp_path / "upstream/inner.py", OLD)
    repo.git("init", "--quiet", folder=tmp_path / "upstream")
    repo.commit(tmp_path / "upstream")
    repo.git("submodule", "add", str(tmp_path / "upstream"), "vendor")
    repo.write("lib.py", "from vendor.inner import answer")
    repo.record()
    repo.write("vendor/inner.py", NEW)
    repo.commit("vendor")
    ran_both(repo.check())


def test_a_rootdir_below_the_top_of_the_repository(repo, monkeypatch):
    (repo.path / "service").mkdir()
    for name in ("pyproject.toml", "test_it.py"):
        (repo.path / name).rename(repo.path / "service" / name)
    repo.project.path = repo.path / "service"
    monkeypatch.chdir(repo.path / "service")
    repo.record("-o", "pythonpath=..")
    repo.write("lib.py", NEW)
    ran_both(repo.check("-o", "pythonpath=.."))


def test_a_shallow_clone_is_missing_and_is_not_told_to_update(repo, tmp_path, monkeypatch):
    repo.record()
    repo.write("lib.py", NEW)
    repo.commit()
    repo.git("clone", "--quiet", "--depth=1", repo.path.as_uri(), str(tmp_path / "clone"))
    repo.project.path = tmp_path / "clone"
    monkeypatch.chdir(tmp_path / "clone")
    result = repo.check("--nnperf-tolerance=latency=5%")
    is_missing(result, "shallow clone", "git fetch --unshallow")
    assert result.verdicts["latency"] == "missing"
    assert "--nnperf-update" not in result.words
    repo.git("fetch", "--quiet", "--unshallow", folder=tmp_path / "clone")
    ran_both(repo.check())


@pytest.mark.parametrize(
    ("lacks", "cause"), [("repository", "not a git repository"), ("program", "git is not installed")]
)
def test_with_no_git_changed_code_is_missing(repo, monkeypatch, lacks, cause):
    repo.record_or_copy()
    shutil.rmtree(repo.path / ".git") if lacks == "repository" else monkeypatch.setenv("PATH", "")
    assert repo.check().ret == 0
    repo.write("lib.py", NEW)
    is_missing(repo.check(), cause, "reference=")


def test_a_baseline_that_is_not_committed_needs_its_code_to_be(repo):
    repo.project.record_or_copy()
    repo.write("lib.py", NEW)
    is_missing(repo.check(), "no commit holds the code as it was", "Record it again")
    repo.write("lib.py", OLD)
    repo.git("add", "lib.py", "test_it.py", "pyproject.toml")
    repo.git("commit", "--message=The code alone")
    repo.write("lib.py", NEW)
    ran_both(repo.check())


@pytest.mark.parametrize(
    ("old_test", "cause"),
    [
        ("import gone\n" + TEST_OF_ANSWER, "No module named 'gone'"),
        ("def test_model(nnperf): assert 1 == 2, 'out of date'", "out of date"),
        ("def test_other(nnperf): pass", "it has no such test"),
        ("def test_model(nnperf): pytest.skip()", "it was skipped"),
        ("import os\ndef test_model(nnperf): nnperf(os.abort)", "SIGABRT"),
    ],
    ids=["import", "assertion", "renamed", "skipped", "crash"],
)
def test_an_old_test_that_no_longer_runs_is_missing(repo, old_test, cause):
    repo.project.record_or_copy()
    repo.project.test(old_test)
    repo.commit()
    repo.project.test(TEST_OF_ANSWER)
    repo.write("lib.py", NEW)
    is_missing(repo.check("--nnperf-tolerance=latency=5%"), "The old code cannot be timed", cause, "--nnperf-update")


@pytest.mark.parametrize(
    "holds",
    ["", "_thread.start_new_thread(time.sleep, (60,))", "FILE = open(__file__)"],
    ids=["nothing", "a thread", "a file"],
)
def test_a_session_forks_its_passes_only_if_it_holds_nothing_that_they_would_share(repo, sessions, holds):
    repo.project.test(f"import _thread, time\n{holds}\n{TEST_OF_ANSWER}")
    repo.record()
    repo.write("lib.py", NEW)
    sessions.clear()
    ran_both(repo.check())
    assert (len(sessions) > 2) == bool(holds)


def test_parameters_fixtures_options_and_several_calls_under_xdist(repo, tmp_path):
    repo.write("conftest.py", f"""
        import os, pytest
        def pytest_addoption(parser):
            parser.addoption("--scale", type=int, default=0)
        @pytest.fixture
        def scale(request, tmp_path):
            (lease := request.config.rootpath / {str(tmp_path)!r} / f"{{os.getpid()}}.lease").touch()
            yield request.config.getoption("--scale")
            lease.unlink()
    """)  # fmt: skip
    repo.project.test("""
        from lib import answer
        class TestIt:
            @pytest.mark.parametrize("factor", [0, 1], ids=["a [b]", "c::d"])
            def test_model(self, nnperf, scale, factor):
                assert nnperf(int, baseline=False).timing.median_s > 0
                nnperf(lambda: answer() * scale * factor, name="second")
    """)
    flags = ("-n2", "--scale", "1", "--junitxml=report.xml")
    repo.record(*flags, keep=["xdist"])
    repo.write("lib.py", NEW)
    result = repo.check(*flags, keep=["xdist"])
    assert [test["outcome"] for test in result.tests if test["name"]] == ["passed", "failed"], result.text
    assert list(tmp_path.glob("*.lease")) == []


def test_a_repository_inside_pythons_prefix():
    """As /usr/src/app is, with the system's Python."""

    def guard(top):
        launch = SimpleNamespace(top=top, installed_copies={})
        return RevisionGuard(SideSpec(launch, (), tree=OldTree("/old/app", frozenset(), None)))

    trees = guard(os.path.join(os.path.realpath(sys.prefix), "src", "app"))
    assert trees.moved(os.path.join(sys.prefix, "src", "app", "lib.py")) == "/old/app/lib.py"
    around = guard(os.path.dirname(os.path.realpath(sys.prefix)))
    assert around.moved(os.path.join(sys.prefix, "share")) == os.path.join(sys.prefix, "share")


def test_a_link_in_an_ignored_folder_does_not_open_it_to_the_old_test(repo):
    repo.write(".git/info/exclude", "cache/\n")
    repo.write("cache/one", "1")
    (repo.path / "cache/latest").symlink_to("one")
    repo.write("lib.py", "open('cache/by', 'w').write('old')\n" + READS.format("'cache/latest'"))
    repo.record()
    repo.write("lib.py", NEW)
    repo.write("cache/by", "user")
    ran_both(repo.check())
    assert (repo.path / "cache/by").read_text() == "user"


def test_each_side_has_its_own_addopts(repo):
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--answer', type=int)")
    repo.project.test("def test_model(nnperf, request): nnperf(lambda: request.config.getoption('--answer'))")
    settings = (repo.path / "pyproject.toml").read_text().replace("ini_options]", "ini_options]\naddopts='--answer={}'")
    repo.write("pyproject.toml", settings.replace("={}", "=1"))
    repo.record()
    repo.write("pyproject.toml", settings.replace("={}", "=2"))
    ran_both(repo.check())
    assert repo.check("-o", "addopts=--answer=3").verdicts["parity"] == "pass"


def test_a_project_that_has_moved_within_its_repository(repo, monkeypatch):
    repo.record_or_copy()
    for folder, earlier in (("app", "."), ("services/app", "app")):
        (repo.path / folder).mkdir(parents=True)
        for name in ("pyproject.toml", "test_it.py", "lib.py", "baselines"):
            repo.git("mv", f"{earlier}/{name}", f"{folder}/{name}")
        repo.commit()
    repo.project.path = repo.path / "services/app"
    monkeypatch.chdir(repo.project.path)
    assert repo.check().ret == 0
    repo.write("services/app/lib.py", NEW)
    ran_both(repo.check())
