"""A baseline holds no name or number that is data, and still notices when one changes."""

import hashlib
import json

import numpy as np
import pytest

from pytest_nnperf.core.files import digest, slow_digest
from pytest_nnperf.core.key_names import named_like, without_private_numbers
from pytest_nnperf.core.results import TensorInfo
from pytest_nnperf.references import recorded_model
from pytest_nnperf.references.baseline.document import Code
from pytest_nnperf.references.code import private_paths
from pytest_nnperf.references.code.tree import Tree
from pytest_nnperf.subjects.base import Identity
from pytest_nnperf.subjects.onnx.model.digests import arrays_digest
from tests.conftest import checks

WORDS = private_paths.words_in([b"open('data/pin'); size = 20_000"])
FILES = ("data/pin", "data/ann/a.txt", "data/ann/b.txt", "data/overdue.txt")


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "data" / "ann").mkdir(parents=True)
    for name in FILES:
        (tmp_path / name).write_text("48213")
    return Tree(tmp_path, {"lib.py"})


def recorded(tree):
    plain = Code({}, absent=("data/bob.cfg",), ignored={name: tree.digest_of_ignored(name) for name in FILES})
    return private_paths.hidden(plain, WORDS)


def test_only_names_that_the_source_spells_out_are_stored_and_no_plain_digest(tree):
    code = recorded(tree)
    assert (sorted(code.ignored), code.absent) == (["data/*", "data/*/*", "data/pin"], ("data/*",))
    assert all(len(stored) == 5 and stored not in digest(tree.top / "data/pin") for stored in code.ignored.values())


@pytest.mark.parametrize(
    ("edited", "named"),
    [("data/unread.txt", []), *((name, [name]) for name in FILES[::3]), ("data/ann/b.txt", ["data/ann/"])],
)
def test_a_changed_file_is_noticed_and_named(tree, edited, named):
    code = recorded(tree)
    (tree.top / edited).write_text("48214")
    assert list(tree.ignored_differences(code, FILES)) == named


def test_a_hidden_file_that_is_gone_or_has_appeared_is_noticed(tree):
    assert list(tree.ignored_differences(recorded(tree), FILES[:3])) == ["data/*"]
    (tree.top / "data/bob.cfg").write_text("")
    assert Tree(tree.top, {"data/bob.cfg"}).differences(recorded(tree), ["data/bob.cfg"]) == {"data/bob.cfg"}


def test_a_number_is_stored_only_if_it_is_code_and_another_does_not_match():
    def inputs(pin):
        return tuple(
            TensorInfo(f"arg{at}", kind, ()) for at, kind in enumerate(("int=20000", "bool=True", f"int={pin}"))
        )

    stored = without_private_numbers(inputs(-48213), WORDS)
    assert stored[:2] == inputs(0)[:2] and "48213" not in repr(stored)
    assert named_like(stored, inputs(-48213)) == inputs(-48213)
    assert named_like(stored, inputs(48213)) == stored


def test_input_arrays_have_no_plain_digest(project):
    project.test("import numpy\ndef test_model(nnperf): nnperf('model.onnx', {'x': numpy.ones((4, 32), 'f4')})")
    project.record()
    assert hashlib.sha256(np.ones((4, 32), "f4").tobytes()).hexdigest()[:5] not in project.baseline.read_text()
    assert checks(project.check())["latency"]["interval"] is None


def test_a_recorded_call_keeps_its_secrets_and_fails_when_they_change(repo):
    repo.write(".git/info/exclude", "records")
    repo.write("records/account-overdue", "48213")
    repo.project.configure("")
    repo.project.test("""
        import pathlib
        def test_model(nnperf):
            nnperf(abs, (int(next(pathlib.Path("records").iterdir()).read_text()),))
    """)
    repo.record()
    text = repo.project.baseline.read_text()
    assert not [x for x in ("overdue", "48213", hashlib.sha256(b"48213").hexdigest()[:5]) if x in text]
    assert "no baseline was changed" in repo.project.record("--nnperf-machine=other").text
    repo.write("records/account-overdue", "48213 ")
    assert "records/account-overdue has changed" in checks(repo.check())["latency"]["unmeasured"]
    repo.write("records/account-overdue", "48214")
    assert json.dumps(checks(repo.check())["inputs"]["current"]) == '"arg0=48214"'


@pytest.mark.parametrize("arrays", [[], [np.arange(3)]])
def test_the_stored_digest_of_inputs_is_the_slow_one_with_or_without_arrays(arrays):
    plain = arrays_digest(arrays)
    assert recorded_model.inputs_digest(Identity("", inputs_sha256=plain)) == slow_digest(plain, "inputs")
