"""Nothing that old code does changes the user's files."""

import os
import subprocess
import sys

import pytest

from pytest_nnperf.references.code import checkout, landlock
from tests.repos import ANSWER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses links and Linux's Landlock")

VANDAL = """
import contextlib, os, pathlib, shutil, subprocess
HERE = pathlib.Path(__file__).parent
for folder in (HERE / "data", HERE / "shared", HERE / "committed", pathlib.Path({working!r}, "data")):
    subprocess.run(["sh", "-c", "echo toy > large.bin; echo toy >> small.txt; touch litter"], cwd=folder)
    for harm in (
        lambda: os.truncate(folder / "large.bin", 0),
        lambda: (folder / "small.txt").rename(folder / "moved.txt"),
        lambda: shutil.rmtree(folder / "runs"),
    ):
        with contextlib.suppress(OSError):
            harm()
def answer():
    return 1
"""


def fill(folder):
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    for name, size in (("large.bin", 5000), ("small.txt", 5), ("runs/first.csv", 5)):
        (folder / name).write_text("x" * size)


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


@pytest.fixture
def folders(repo, tmp_path, monkeypatch):
    """An ignored folder, one outside behind an ignored link, and one outside behind a committed link."""
    monkeypatch.setattr(checkout, "_LARGEST_COPIED_BYTES", 1000)
    found = repo.path / "data", tmp_path / "shared", tmp_path / "committed"
    repo.write(".git/info/exclude", "data/\nshared\n")
    for folder in found:
        fill(folder)
    for outside in found[1:]:
        (repo.path / outside.name).symlink_to(outside)
    return found


@pytest.fixture
def with_landlock():
    if not landlock.is_available():
        pytest.skip("this kernel has no Landlock")


def commit_harmful_code(repo, folders, source):
    """It is committed with the baseline, so it is the old side. Only workers ever run it."""
    repo.project.record()
    repo.write("lib.py", source)
    good = repo.commit()
    repo.write("lib.py", ANSWER.format(2))
    return good, contents(*folders)


@pytest.mark.usefixtures("with_landlock")
@pytest.mark.parametrize("command", ["pytest", "bisect", "log"])
def test_old_code_and_its_children_cannot_write_through_links_or_by_absolute_paths(repo, folders, cli, command):
    good, before = commit_harmful_code(repo, folders, VANDAL.format(working=str(repo.path)))
    if command == "pytest":
        assert repo.check().verdicts["parity"] == "fail"
    elif command == "bisect":
        repo.commit()
        assert cli("bisect", "test_it.py::test_model", "--good", good)[0] == 1
    else:
        repo.project.edit_baseline(lambda data: data["counts"].update(flops=2))
        repo.commit()
        code, out, _ = cli("log", "--replay", "--max-time=0.1s")
        assert code == 0 and "not replayed" not in out
    assert contents(*folders) == before


def test_where_writes_cannot_be_forbidden_nothing_is_linked(repo, folders, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    _, before = commit_harmful_code(repo, folders, VANDAL.replace('pathlib.Path({working!r}, "data")', ""))
    assert repo.check().verdicts["parity"] == "fail"
    assert contents(*folders) == before


def test_what_can_be_neither_linked_nor_copied_is_left_out_with_the_fix(repo, folders, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    monkeypatch.setattr(checkout, "_FREE_SPACE_SHARE", 0)
    commit_harmful_code(repo, folders, "def answer():\n    return len(open('data/large.bin').read())\n")
    result = repo.check()
    assert result.verdicts["parity"] == "missing"
    assert "The old side lacks" in result.words and "Give TMPDIR more room" in result.words


@pytest.mark.usefixtures("with_landlock")
def test_a_large_file_that_old_code_writes_becomes_its_own_copy(repo, folders):
    source = "open('data/large.bin', 'a').write('y')\n" + ANSWER.format("set(open('data/large.bin').read()) == {*'xy'}")
    _, before = commit_harmful_code(repo, folders, source)
    repo.write("lib.py", ANSWER.format(True))
    assert repo.check().verdicts["parity"] == "pass"
    assert contents(*folders) == before


@pytest.mark.usefixtures("with_landlock")
def test_a_folder_with_too_many_entries_is_one_read_only_link(tmp_path, monkeypatch):
    working, own = tmp_path / "working", tmp_path / "own"
    fill(working / "data")
    own.mkdir()
    monkeypatch.setattr(checkout, "_MAX_ENTRIES", 3)
    checkout.Mirror(working, own).add({own / "data": working / "data"})
    assert not (own / "data").is_symlink() and os.readlink(own / "data/runs") == str(working / "data/runs")
    script = f"""
from pathlib import Path
from pytest_nnperf.references.code import landlock
landlock.restrict([Path({str(own)!r})], set())
Path({str(own)!r}, "new").write_text("allowed")
Path({str(own)!r}, "data/runs/first.csv").unlink()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "PermissionError" in done.stderr and (own / "new").exists() and (working / "data/runs/first.csv").exists()


@pytest.mark.skipif(not landlock.is_available(), reason="only Landlock can refuse a child process a file")
def test_a_child_process_cannot_run_the_new_code_for_the_old_side(repo):
    repo.write("tool.py", "print(1)")
    command = [sys.executable, "-S", str(repo.path / "tool.py")]
    repo.write("lib.py", f"import subprocess\ndef answer(): return int(subprocess.check_output({command}))")
    repo.record()
    repo.write("tool.py", "print(2)")
    result = repo.check()
    assert result.verdicts["parity"] == "missing" and "may not read changed files" in result.words
