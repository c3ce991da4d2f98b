"""The old side's packages are those that its commit pins, from the indexes that it names."""

import pytest

from pytest_nnperf.core.progress import quiet
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.references.baseline.document import Environment
from pytest_nnperf.references.code.revisions import Revisions
from pytest_nnperf.references.packages.old_environment import PackageCache
from pytest_nnperf.references.packages.pins import Pins, changes_between
from pytest_nnperf.subjects.runners import OURS
from tests.repos import ANSWER

R, URL = "requirements.txt", "https://index.example/simple"
LOCKED = '[[package]]\nname = "Some_Lib"\nversion = "{}"\n'
ONE, TWO = LOCKED.format("1.0"), LOCKED.format("2.0")
NEVER = "python_version < '3'"


class Commits(Revisions):
    """Each keyword is a commit, with the text of its files."""

    def __init__(self, folder, **commits):
        super().__init__(folder)
        self.paths, self.path_at = commits.get, lambda commit, path: "."
        self.text = lambda commit, path: commits[commit].get(path, "")


@pytest.mark.parametrize(
    "files",
    [
        {R: "Some.Lib[a,b] == 1.0  # not 3.0\n# some-lib==4.0\n-e .\n./wheels/x.whl"},
        {R: "some-lib==1.0 ; os_name != 'x' \\\n  --hash=sha256:00 \\\n  --hash=sha256:11\n  # via other"},
        {R: f"some-lib==0.9; {NEVER}\nsome-lib===1.0; python_version >= '3'\nsome-lib==3.*"},
        {R: "-r deps/base.in", "deps/base.in": f"-r../{R}\n--constraint=../pins", "pins": "some-lib==1.0"},
        {"requirements/ci.txt": "some-lib==1.0"},
        {"pyproject.toml": "[project]\ndependencies = ['some-lib==1.0', 'other>=1']"},
        {"pyproject.toml": "[dependency-groups]\ndev = [{ include-group = 'a' }, 'some-lib==1.0']"},
        {"uv.lock": f'{ONE}{TWO}resolution-markers = ["{NEVER}"]', R: "some-lib==3.0"},
        {"pylock.ci.toml": ONE.replace("package", "packages") + "marker = \"'dev' in dependency_groups\""},
        {"poetry.lock": f'{ONE}{TWO}markers = {{ main = "{NEVER}" }}'},
        {"poetry.lock": f"{ONE}markers = \"extra == 'a'\"\n{TWO}markers = \"{NEVER} and extra == 'a'\""},
        {"pylock.toml": f"{ONE}{TWO}marker = \"{NEVER} and 'a' in extras\"".replace("package", "packages")},
        {"pdm.lock": f'{ONE}{TWO}marker = "{NEVER}"', "uv.lock": "<<<<<<< HEAD"},
    ],
)
def test_each_format_gives_its_pin(tmp_path, files):
    assert Pins(Commits(tmp_path, old=files), "old").of("some-lib", "9") == {"1.0"}


@pytest.mark.parametrize(
    "line",
    [
        "some-lib @ git+https://git.example/lib@v{}",
        "-e git+https://git.example/lib@v{}#egg=some_lib&subdirectory=src",
        "https://index.example/some_lib-{}.0%2Bcpu-py3-none-any.whl ; os_name != 'x' \\\n  --hash=sha256:00",
    ],
)
def test_another_url_is_another_pin(tmp_path, line):
    commits = Commits(tmp_path, old={R: line.format(1)}, new={R: line.format(2)})
    installed = {"some-lib": "2.0 (path or URL 0)"}
    (change,) = changes_between(Pins(commits, "old"), Pins(commits, "new"), installed)
    assert change.now == installed["some-lib"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_wrote(tmp_path, encoding):
    (tmp_path / R).write_bytes("some-lib==1.0 \\\r\n --hash=sha256:00\r\n".encode(encoding))
    assert Pins(Revisions(tmp_path), None).of("some-lib", "9") == {"1.0"}


@pytest.mark.parametrize(
    ("old", "new", "installed", "expected"),
    [
        ({R: "some-lib==1.0"}, {R: "some-lib==2"}, "2.0", "1.0 -> 2.0"),
        ({R: "some-lib==1.0"}, {R: "some-lib==1.0"}, "2.0", None),
        ({R: "some-lib==1.0"}, {R: "some-lib==2.0"}, "1.0", "1.0 -> 2.0"),
        ({R: "some-lib==1.0"}, {R: "some-lib"}, "2.0", "1.0 -> 2.0"),
        ({R: "some-lib==1.0"}, {}, "1.0", None),
        ({R: "some-lib"}, {R: "some-lib==2.0"}, "2.0", None),
        ({"uv.lock": ""}, {"uv.lock": TWO}, "2.0", "not installed -> 2.0"),
        ({}, {"uv.lock": TWO}, "2.0", None),
        ({R: "some-lib==1.0"}, {"uv.lock": TWO}, "2.0", "1.0 -> 2.0"),
        ({R: "some-lib==1.0"}, {R: "some-lib==2.0"}, "2.0+cpu", "1.0+cpu -> 2.0+cpu"),
        ({R: "some-lib==2.0+cu128"}, {R: "some-lib==2.0+cpu"}, "2.0+cpu", "2.0+cu128 -> 2.0+cpu"),
        ({f"api/{R}": "some-lib==1.0"}, {f"api/{R}": "some-lib==2.0"}, "2.0", "1.0 -> 2.0"),
        ({f"docs/{R}": "some-lib==1.0"}, {f"docs/{R}": "some-lib==2.0"}, "3.0", None),
        ({"uv.lock": TWO, f"docs/{R}": "some-lib==1.0"}, {"uv.lock": TWO, f"docs/{R}": "some-lib==2.0"}, "2.0", None),
        ({"uv.lock": ONE + LOCKED.format("1.1")}, {"uv.lock": TWO}, "2.0", "1.0 or 1.1 -> 2.0"),
    ],
)
def test_what_counts_as_a_changed_pin(tmp_path, old, new, installed, expected):
    commits = Commits(tmp_path, old=old, new=new)
    found = changes_between(Pins(commits, "old"), Pins(commits, "new"), {"some-lib": installed})
    assert [f"{each.then} -> {each.now}" for each in found] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("files", "option"),
    [
        ({R: f"-i {URL}"}, "--index-url"),
        ({R: f"--extra-index-url={URL} # wheels"}, "--extra-index-url"),
        ({R: f"--pre -f '{URL}'"}, "--find-links"),
        ({"uv.lock": f'{ONE}source = {{ registry = "{URL}" }}', R: "-i https://other.example"}, "--index-url"),
        ({"poetry.lock": f'{ONE}source = {{ type = "legacy", url = "{URL}" }}'}, "--index-url"),
        ({"pyproject.toml": f'[[tool.uv.index]]\nurl = "{URL}"'}, "--extra-index-url"),
        ({"pyproject.toml": f'[[tool.pdm.source]]\nname = "pypi"\nurl = "{URL}"'}, "--index-url"),
        ({"pyproject.toml": f'[[tool.uv.index]]\nurl = "{URL}"\nexplicit = true'}, None),
        ({"uv.lock": f'{ONE}source = {{ registry = "https://pypi.org/simple" }}'}, None),
    ],
)
def test_the_indexes_that_files_name(tmp_path, files, option):
    assert Pins(Commits(tmp_path, old=files), "old").index_options("some-lib") == [f"{option}={URL}"] * bool(option)


def test_what_the_old_side_lacks_and_the_warning_of_an_update(repo, packages):
    packages.install("somelib", "2.0", "")
    repo.write(R, "somelib==1.0\nunused==1.0\ngone==1.0")
    commit = repo.commit()

    def found(pins, missing=()):
        repo.write(R, pins)
        used = Environment("", {"somelib": "2.0"}, "3", missing=missing)
        return PackageCache().of_commit(Revisions(repo.path), commit, used, Settings(), quiet)

    same = found("somelib==1.0\nunused==2.0")
    assert (same.interpreter, same.changed) == (OURS, ())
    assert "somelib 2.0 (requirements.txt has 1.0)" in PackageCache().unpinned_versions(
        Revisions(repo.path), ["somelib"]
    )
    assert found("somelib==1.0", ("gone",)).gap.reason == "gone 1.0 -> not installed"
    assert found("somelib==3.0").gap.fix.endswith("since this environment has somelib 2.0.")
    assert found("somelib==2.0").gap.fix.endswith("--nnperf-baseline-python.")
    assert PackageCache().unpinned_versions(Revisions(repo.path), ["somelib"]) is None


def test_against_and_bisect_follow_the_pins_and_their_index_with_no_baseline(repo, packages, cli, monkeypatch):
    for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS"):
        monkeypatch.delenv(name)
    packages.publish("somelib", "1.0+cpu", ANSWER.format(1))
    packages.install("somelib", "2.0+cpu", ANSWER.format(2))
    repo.write("lib.py", "from somelib import answer")
    repo.write(R, f"-f {packages.index}\nsomelib==1.0")
    good = repo.commit()
    assert repo.project.record().words.count("that the project does not pin: somelib 2.0+cpu") == 1
    repo.project.baseline.unlink()
    repo.write(R, "somelib==2.0")
    bad = repo.commit()
    result = repo.check(f"--nnperf-against={good}", "--nnperf-install-old-packages=true")
    assert result.verdicts["parity"] == "fail" and "somelib 1.0+cpu -> 2.0+cpu" in result.words
    code, out, _ = cli("bisect", "test_it.py::test_model", "--good", good, "--install-old-packages=true")
    assert code == 1 and f"The first commit that fails is {bad[:10]}" in out


def test_old_code_gets_a_removed_package_and_an_added_one_that_todays_test_needs(repo, packages):
    packages.publish("some_lib", "1.0", ANSWER.format(1))
    packages.install("added", "1.0", "")
    repo.write("lib.py", "from some_lib import answer")
    repo.write("uv.lock", ONE)
    base = repo.commit()
    repo.write("lib.py", ANSWER.format(1))
    repo.write("uv.lock", ONE.replace("Some_Lib", "added"))
    repo.project.test("import added, lib\ndef test_new(nnperf): nnperf(lib.answer)")
    result = repo.check(f"--nnperf-against={base}", "--nnperf-install-old-packages=true")
    assert result.verdicts.get("parity") == "pass" and result.ret == 0, result.text


@pytest.mark.parametrize(("today", "is_compared"), [("<<<<<<< HEAD", True), (TWO, False)])
def test_an_edit_to_a_lock_file_that_could_not_be_read_is_not_compared(repo, today, is_compared):
    repo.write("uv.lock", "<<<<<<< HEAD")
    commit = repo.commit()
    repo.write("uv.lock", today)
    old = PackageCache().of_commit(Revisions(repo.path), commit, Environment("", {}, "3"), Settings(), quiet)
    assert (old.gap is None) == is_compared
