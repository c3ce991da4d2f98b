"""Files that git ignores are recorded by their digests. An old one comes from `prepare`, or is not compared."""

import json
import sys

import pytest

from pytest_nnperf.core import files
from pytest_nnperf.core.files import cache_folder
from pytest_nnperf.references.code import landlock
from tests import models, needs
from tests.conftest import checks

FETCH = "mkdir -p models && cp pin models/weights"
PREPARE, STRICT = f"--nnperf-prepare={FETCH}", "--nnperf-fail-on=unmeasured"
READS = "def answer(): return int(open('models/weights').read())"


def pin(repo, number):
    for name in ("pin", "models/weights"):
        repo.write(name, str(number))


@pytest.fixture
def pinned(repo):
    with open(repo.path / ".gitignore", "a") as file:
        file.write("models/\nlogs/\n*.flag\n.env\n")
    repo.write("lib.py", READS)
    repo.write("models/unread", "1")
    pin(repo, 1)
    return repo


@pytest.fixture
def retrained(pinned):
    pinned.good = pinned.record_or_copy()
    pin(pinned, 2)
    return pinned


def test_new_weights_are_not_compared_until_prepare_gives_the_old_ones(retrained, tmp_path):
    result = retrained.check(STRICT)
    assert (result.ret, checks(result)["parity"]["unmeasured"]) == (1, "the ignored file models/weights has changed")
    (tmp_path / "runs").touch()
    for _ in range(2):
        result = retrained.check(f"{PREPARE} && echo >> {tmp_path}/runs; echo > {retrained.path}/pin; true")
        assert result.verdicts["parity"] == "fail" and "prepare gave the old side its own" in result.words
    assert (tmp_path / "runs").read_text() == "\n"
    assert (retrained.path / "pin").read_text() == "2" or not landlock.is_available()
    assert (retrained.path / "models/weights").read_text() == "2"
    assert "models/weights has changed" in retrained.project.record().words
    assert retrained.check(STRICT).ret == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo no such bucket; exit 3", "exit code 3 (no such bucket)"),
        ("true", "did not make the recorded file"),
        ("mkdir models && printf 2 > models/weights", "Have it fetch what that commit pins"),
    ],
    ids=["fails", "makes nothing", "fetches the latest"],
)
def test_a_prepare_that_does_not_give_the_old_file_is_not_compared(retrained, command, words):
    result = retrained.check(f"--nnperf-prepare={command}", STRICT)
    assert result.ret == 1 and checks(result)["parity"]["unmeasured"] and words in result.words
    assert not [each for each in cache_folder(None, "prepared").glob(f"{retrained.good}-*") if each.is_dir()]


def test_bisect_never_calls_the_commit_that_moved_a_pin_good(retrained, cli):
    moved = retrained.commit()
    retrained.commit()
    search = ("bisect", "test_it.py::test_model", "--good", retrained.good)
    code, out, _ = cli(*search)
    assert code == 2 and "not compared" in out and " good " not in out
    code, out, _ = cli(*search, f"--prepare={FETCH}")
    assert code == 1 and f"The first commit that fails is {moved[:10]}" in out


@pytest.mark.parametrize(
    ("expression", "changed"),
    [
        ("ctypes.CDLL(None).fopen(b'models/weights', b'r') * 0", "models/weights"),
        ("len(os.listdir('models'))", "models/newer"),
        ("os.path.exists('slow.flag')", "slow.flag"),
    ],
    ids=["read natively", "listed", "looked for"],
)
def test_other_uses_of_ignored_files_count_and_outputs_do_not(pinned, expression, changed):
    logging = "os.makedirs('logs', exist_ok=True)\nopen(f'logs/{len(os.listdir(\"logs\"))}', 'w').close()"
    pinned.write(".env", "TOKEN=1")
    pinned.write("lib.py", f"import ctypes, os\n{logging}\nopen('.env').close()\ndef answer(): return {expression}")
    pinned.record()
    for name in ("models/unread", ".env"):
        pinned.write(name, "2")
    assert pinned.check(STRICT).ret == 0
    pinned.write(changed, "2")
    assert pinned.check(STRICT).ret == 1


def test_the_digest_of_a_large_file_is_cached_until_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SLOW_TO_DIGEST_BYTES", 1)
    (path := tmp_path / "weights").write_text("1")
    first = files.digest(path)
    with monkeypatch.context() as patch:
        patch.delattr(files, "_digest_of_content")
        assert files.digest(path) == first
    path.write_text("22")
    assert files.digest(path) != first


def test_old_code_can_ask_git_for_its_commit_and_its_tag(repo):
    asks = "import subprocess\ndef answer(): return subprocess.check_output(['git', 'describe', '--tags'])[1]"
    repo.write("lib.py", asks)
    repo.commit()
    repo.git("tag", "v1")
    repo.record()
    repo.write("lib.py", f"{asks}\nLATER = 1")
    repo.commit()
    repo.git("tag", "v2")
    assert "largest difference 1)" in repo.check().words


@pytest.mark.parametrize("kept_in", ["git", "lfs", "prepare"])
def test_a_graph_with_no_twin_takes_its_old_file_from(repo, kept_in, tmp_path, cli):
    repo.of_a_graph().project.configure("parity = { atol = 0 }")
    flags = ["--nnperf-machine=new runner"]
    if kept_in == "lfs":
        needs.program("git-lfs")
        repo.git("lfs", "install", "--local")
        repo.git("lfs", "track", "*.onnx")
    if kept_in == "prepare":
        repo.write(".git/info/exclude", "model.onnx")
        repo.project.save(models.weight_shaped(), tmp_path / "first.onnx")
    repo.project.save(models.weight_shaped())
    first = repo.record()
    assert json.loads(repo.project.baseline.read_text())["twin_sha256"] is None
    repo.project.save(models.weight_shaped(seed=1))
    if kept_in == "prepare":
        assert repo.check(*flags).verdicts["latency"] == "missing"
        copy = f"import shutil; shutil.copy('{tmp_path}/first.onnx', 'model.onnx')"
        flags.append(f'--nnperf-prepare={sys.executable} -c "{copy}"')
    result = repo.check(*flags)
    assert f"the old side is the model of {first[:10]}" in result.words
    assert checks(result)["latency"]["interval"] and result.verdicts["parity"] != "missing"
    if kept_in == "lfs":
        assert "oid sha256" in repo.git("show", "HEAD:model.onnx")
        repo.project.configure("")
        repo.record()
        assert "not replayed" not in cli("log", "--replay")[1]
