"""A replay is skipped only if each difference from the old commit is shown to be harmless."""

import json
import os

import pytest

from pytest_nnperf.core import file_events
from tests import models
from tests.repos import ANSWER


def test_comments_and_prose_and_changes_elsewhere_start_no_replay(repo, sessions):
    repo.project.configure("")
    for name in ("README.md", "data/other.json", "other.py"):
        repo.write(name, "1")
    repo.project.test("import other\ndef test_other(): pass", "test_other.py")
    repo.record()
    repo.write("README.md", "2")
    repo.write("lib.py", "# A comment.\n\n\ndef answer( ):\n  return (1)\n")
    sessions.clear()
    before, result = repo.project.files(), repo.check()
    assert (result.verdicts["latency"], sessions) == ("pass", ["new"])
    assert "(unchanged)" in result.words and result.tests[0]["result"]["timing"]["median_s"] > 0
    for name in ("data/other.json", "other.py", "added.py", "added.csv"):
        repo.write(name, "2")
    assert "(unchanged)" in repo.check().words and "old" not in sessions
    repo.project.record()
    assert repo.project.files() == before


PREAMBLE = "import ctypes, itertools, os, subprocess\ncalls = itertools.count()\n"
USES = {
    "opened": ("open('data/a').read()", "data/a"),
    "read natively": ("ctypes.CDLL(None).fopen(b'data/' + b'a', b'r') * 0", "data/a"),
    "read by a child": ("subprocess.check_output(['cat', 'data/' + 'a'])", "data/a"),
    "listed": ("len(os.listdir('data'))", "data/new"),
    "looked for": ("os.path.exists('override.json')", "override.json"),
    "looked for by a composed name": ("os.path.exists(f'{os.name}.json')", f"{os.name}.json"),
    "looked for in a named folder": ("os.path.exists(os.path.join('conf', os.name))", f"conf/{os.name}"),
    "found in a new folder": ("len(list(os.walk('sh' + 'ards')))", "shards/new/b"),
    "read by a later call": ("len(open('da' + 'ta/a').read()) if next(calls) > 10 else 1", "data/a"),
    "imported late": ("__import__('la' + 'te').__name__", "late.py"),
    "a new conftest.py": ("1", "conftest.py"),
    "looked for natively": ("ctypes.CDLL(None).access(b'fl' + b'ag', 0)", "flag"),
    "looked for by a child": ("os.system('test -f fl' + 'ag')", "flag"),
    "prose that is data": ("open('data/a.md').read()", "data/a.md"),
    "also written": ("open('data/a', 'r+').write('') + int(open('data/a').read())", "data/a"),
}


@pytest.mark.parametrize("how", USES)
def test_a_change_to_what_it_uses_is_replayed(repo, sessions, how):
    expression, changed = USES[how]
    repo.write("lib.py", f"{PREAMBLE}def answer(): return {expression}")
    repo.write("shards/first/a", "1")
    repo.write("data/a", "1")
    repo.write("data/a.md", "1")
    repo.write("late.py", "1")
    repo.record()
    sessions.clear()
    assert repo.check().ret == 0
    assert sessions == ["new"]
    repo.write(changed, "2")
    assert "The old side is" in repo.check().words


def test_a_model_that_only_onnxruntime_reads_is_compared_and_never_taken_from_the_wrong_tree(repo):
    source = """
        import numpy, onnxruntime
        session = onnxruntime.InferenceSession({!r})
        def answer(): return session.run(None, {{"x": numpy.ones(session.get_inputs()[0].shape, "f4")}})
    """
    for path, verdict in (("model.onnx", "fail"), (str(repo.path / "model.onnx"), "missing")):
        repo.project.save(models.mlp(seed=0))
        repo.write("lib.py", source.format(path))
        repo.record()
        repo.project.save(models.mlp(seed=1))
        assert repo.check().verdicts["parity"] == verdict


def test_a_squash_merge_that_holds_later_code_than_was_recorded_passes(repo, sessions):
    repo.project.record()
    repo.write("lib.py", ANSWER.format(1) + "# Added in review.\n")
    repo.commit()
    repo.write("README.md", "Later.")
    sessions.clear()
    assert (repo.check().ret, sessions) == (0, ["new"])
    repo.write("lib.py", ANSWER.format(2))
    assert repo.check().verdicts["parity"] == "fail"


def test_a_slowdown_that_was_committed_with_the_baseline_is_named_and_held_to_the_stored_time(repo):
    repo.project.configure("tolerance = { peak_rss_bytes = 'off' }")
    repo.project.record()
    repo.write("lib.py", "import time\ndef answer():\n    time.sleep(0.02)\n    return 1")
    repo.commit()
    result = repo.check()
    assert (result.verdicts["drift"], result.ret) == ("fail", 1)
    assert "holds the baseline with another lib.py than was recorded" in result.words
    repo.record()
    result = repo.check()
    assert result.ret == 0 and "another lib.py" not in result.words


def test_an_update_records_code_that_was_committed_with_an_earlier_baseline(repo):
    repo.project.record()
    repo.write("lib.py", ANSWER.format(1) + "ADDED_IN_REVIEW = 1\n")
    repo.commit()
    before = repo.project.baseline.read_text()
    repo.project.record()
    assert repo.project.baseline.read_text() != before


def test_where_reads_cannot_be_watched_any_data_file_counts(repo, sessions, monkeypatch):
    repo.write("conftest.py", "from pytest_nnperf.core import file_events\nfile_events._OVERFLOW = -1")
    monkeypatch.setattr(file_events, "_OVERFLOW", file_events._OVERFLOW)
    repo.write("data.bin", "1")
    repo.record()
    sessions.clear()
    assert (repo.check().ret, sessions) == (0, ["new"])
    repo.write("data.bin", "2")
    assert "The old side is" in repo.check().words


def test_a_branch_that_only_todays_machine_takes_is_watched(repo, monkeypatch):
    source = "import os\ndef answer(): return in_ci() if 'OUR_CI' in os.environ else 1\ndef in_ci(): return {}"
    repo.write("lib.py", source.format(1))
    repo.record()
    repo.write("lib.py", source.format(2))
    assert repo.check().verdicts["parity"] == "pass"
    monkeypatch.setenv("OUR_CI", "1")
    assert repo.check().verdicts["parity"] == "fail"


def test_more_reads_than_the_kernel_queues_are_never_taken_for_all(tmp_path):
    for number in range(200):
        (tmp_path / str(number)).write_text("1")
    events, read = file_events.FileEvents([str(tmp_path)]), set()
    for repeats, is_complete in ((1, True), (50, False)):
        for path in [*tmp_path.iterdir()] * repeats:
            path.read_text()
        events.drain(read, set())
        assert (len(read), events.is_complete) == (200, is_complete)
    events.close()


def test_the_baseline_names_no_path_of_this_machine(repo):
    repo.record()
    text = repo.project.baseline.read_text()
    assert sorted(json.loads(text)["code"]["files"]) == ["lib.py", "pyproject.toml", "test_it.py"]
    assert str(repo.path.parent) not in text


def test_a_project_that_its_repository_ignores_is_not_taken_as_unchanged(repo, monkeypatch):
    repo.write(".git/info/exclude", "inner/\n")
    (repo.path / "inner").mkdir()
    for name in ("pyproject.toml", "test_it.py", "lib.py"):
        (repo.path / name).rename(repo.path / "inner" / name)
    repo.project.path = repo.path / "inner"
    monkeypatch.chdir(repo.path / "inner")
    repo.record()
    repo.write("inner/lib.py", ANSWER.format(2))
    assert "the repository around the rootdir ignores it" in repo.check().words


def test_a_baseline_cannot_have_a_file_outside_the_project_read(repo):
    repo.project.record()
    repo.project.edit_baseline(lambda data: data["code"]["files"].update({"/dev/zero": "0"}))
    assert repo.check().verdicts["parity"] == "missing"


def test_a_process_that_an_installed_plugin_starts_for_itself_causes_no_replay(repo, packages, sessions):
    packages.install("someplugin", "1.0", "import os\ndef pytest_configure(): os.system('exit')")
    repo.project.configure("")
    repo.record("-p", "someplugin")
    repo.write("added.csv", "1")
    sessions.clear()
    assert "(unchanged)" in repo.check("-p", "someplugin").words and "old" not in sessions


def test_a_test_does_not_depend_on_another_that_was_first_to_import_such_a_package(repo, packages):
    packages.install("somelib", "1.0", "import traceback\ntraceback.format_stack()")
    repo.project.configure("")
    repo.write("test_earlier.py", "import somelib\ndef test_it(nnperf): nnperf(lambda: 1)")
    repo.write("lib.py", "import somelib\n" + ANSWER.format(1))
    repo.record()
    baselines = [path for path in repo.project.path.rglob("baselines/*/*.json") if "earlier" not in path.parent.name]
    assert baselines and not any("test_earlier" in path.read_text() for path in baselines)


def test_a_module_is_no_data_of_a_package_that_formats_the_stack_on_import(repo, packages, sessions):
    packages.install("somelib", "1.0", "import traceback\ntraceback.format_stack()")
    repo.project.configure("")
    repo.write("lib.py", "import somelib\n" + ANSWER.format(1))
    repo.record()
    repo.write("lib.py", "import somelib  # A comment.\n" + ANSWER.format(1))
    sessions.clear()
    assert "(unchanged)" in repo.check().words and "old" not in sessions
