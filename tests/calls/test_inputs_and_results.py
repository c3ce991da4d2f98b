"""The names of a call's inputs and outputs, and the limits on walking through them."""

import collections
import dataclasses
import enum
import json
import logging
from pathlib import Path

import numpy as np
import pytest

from pytest_nnperf import NnperfError, analyze, compare
from pytest_nnperf.subjects.call import values

pytestmark = pytest.mark.usefixtures("whole_heap")
X = np.ones(2)
SECRET = bytes.fromhex("686570617469746973").decode()
"""A word that stands in no source file."""


def names(tensors):
    return [each.name for each in tensors]


class Part(enum.Enum):
    BODY = 1


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"input_ids": X, "attention_mask": X}, ["input_ids", "attention_mask"]),
        (json.loads('{"input_ids": 1, "val/loss": 2}'), ["input_ids", "val/loss"]),
        ({Part.BODY: X}, ["Part.BODY"]),
        ({SECRET: X}, ["<key 0>"]),
        ({"input_ids": X, SECRET: X}, ["input_ids", "<key 0>"]),
        ({"a patient has a name": 1}, ["<key 0>"]),
        ({4711: X, 12: X}, ["<key 1>", "<key 0>"]),
        ({Path("/records", SECRET).name: X}, ["<key 0>"]),
        (dict.fromkeys(SECRET[:2].upper() + "\N{SNOWMAN}", 1), ["<key 1>", "<key 0>", "<key 2>"]),
        (dict.fromkeys(f"input_ids {SECRET}".split(), 1), ["<key 1>", "<key 0>"]),
        (collections.Counter(["input_ids"]), ["<key 0>"]),
    ],
)
def test_keys_that_are_code_are_kept_and_those_that_are_data_are_not(mapping, expected):
    result = analyze(lambda given: given, (mapping,))
    assert names(result.inputs) == [f"arg0.{name}" for name in expected]
    assert names(result.outputs) == [f"output.{name}" for name in expected]


def test_a_key_that_only_a_library_names_is_code():
    returned = {key: 1 for key in vars(logging.makeLogRecord({})) if key.startswith("relative")}
    assert names(analyze(lambda: returned).outputs) == [f"output.{key}" for key in returned] != []


def test_keywords_are_kept_unless_they_are_data():
    function = eval(f"lambda {SECRET}: None")
    assert names(analyze(function, {SECRET[::-1][::-1]: X}).inputs) == [SECRET]
    assert names(analyze(lambda **counts: None, {SECRET[1:]: 1}).inputs) == ["<key 0>"]


def test_hidden_keys_still_show_that_the_inputs_changed_and_are_still_compared_by_value():
    def halved(table):
        return {key: value / 2 for key, value in table.items()}

    assert not compare(lambda table: table, halved, ({SECRET[1:]: X},), parity={"atol": 0}, timing=False).passed
    old, new = (analyze(len, ({SECRET[1:]: np.ones(size)},)) for size in (2, 3))
    assert [check.metric for check in compare(old, new).failures] == ["inputs"]


def test_a_baseline_that_holds_keys_passes_keeps_them_out_of_reports_and_is_cleaned_by_an_update(repo):
    repo.write(".git/info/exclude", "notes.txt")
    repo.write("notes.txt", f"{SECRET} x{SECRET}")
    repo.project.test("""
        WORDS = dict.fromkeys(open("notes.txt").read().split(), 1.0)
        def test_model(nnperf):
            nnperf(lambda seen: dict(seen), (WORDS,))
    """)
    repo.project.record()
    baseline = repo.project.baseline
    assert SECRET not in baseline.read_text()
    baseline.write_text(baseline.read_text().replace("<key 0>", SECRET).replace("<key 1>", f"x{SECRET}"))
    repo.project.edit_baseline(lambda data: (data.update(schema_version=3), data["code"].update(modules={})))
    repo.commit()
    result = repo.check()
    assert result.ret == 0 and SECRET not in result.text + json.dumps(result.report)
    assert "now in format 4" in repo.project.record().words and SECRET not in baseline.read_text()


@dataclasses.dataclass(eq=False)
class Node:
    text: str
    others: list


@pytest.mark.parametrize("size", [10, 60, 200])
def test_objects_that_all_refer_to_each_other_are_walked_once(size):
    nodes = []
    nodes += [Node("hello", nodes) for _ in range(size)]
    result = analyze(lambda given: given, (Node("top", nodes),))
    assert len(result.inputs) == len(result.outputs) == (size + 1 if size <= 64 else 2)
    assert values.as_array(nodes).size == size


def test_a_small_container_that_is_passed_several_times_is_listed_each_time():
    assert names(analyze(len, ([{"x": X}] * 2,)).inputs) == ["arg0[0].x", "arg0[1].x"]


def test_shared_lists_do_not_multiply():
    nested = [X]
    for _ in range(7):
        nested = [nested] * 60
    assert len(analyze(len, (nested,)).inputs) == 60 * 60


def test_a_list_that_holds_itself_is_an_input():
    circle = [1]
    circle.append(circle)
    assert names(analyze(len, (circle,)).inputs) == ["arg0[0]"]


def deep_list():
    nested = [1]
    for _ in range(5000):
        nested = [nested]
    return nested


def test_a_structure_past_a_limit_is_described_up_to_that_limit(monkeypatch):
    monkeypatch.setattr(values, "_MAX_NAMED_VALUES", 10)
    assert [each.dtype for each in analyze(len, (deep_list(),)).inputs] == ["list"]
    assert len(analyze(len, ([X] * 64,)).inputs) == 10


def test_an_error_of_ours_is_not_told_as_the_users(monkeypatch):
    monkeypatch.setattr(values.ContainerWalk, "leaves", None)
    with pytest.raises(NnperfError, match=r"^pytest-nnperf itself raised TypeError.*not in your code"):
        analyze(len, ([1],))
