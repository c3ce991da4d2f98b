import contextlib
import gzip
import hashlib
import json
import random

import numpy as np
import onnx
import pytest

from pytest_nnperf.references.baseline import document

HARMLESS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "reformatted": lambda text: json.dumps(dict(reversed(json.loads(text).items())), indent="\t").encode(),
}
HARMFUL = {
    "merge-conflict markers": lambda text: text.replace(
        '  "runtime"', '<<<<<<< HEAD\n=======\n>>>>>>> main\n  "runtime"'
    ),
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "newer pytest-nnperf": lambda text: text.replace('"schema_version": 4', '"schema_version": 99'),
    "schema (counts.flops": lambda text: text.replace('"flops": 24576', '"flops": "many"'),
    "the number NaN": lambda text: text.replace('"flops": 24576', '"flops": NaN'),
    "schema (twin_sha256": lambda text: text.replace('"twin_sha256": "', '"twin_sha256": "../../'),
    "nested deeper": lambda text: "[" * 100_000,
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_baseline_saved_another_way_gives_the_same_result(project, change):
    project.record_or_copy()
    project.baseline.write_bytes(HARMLESS[change](project.baseline.read_text()))
    project.check().assert_outcomes(passed=1)
    assert "no baseline was changed" in project.record().text


def assert_refused_then_repaired(project, cause):
    before, result = project.files(), project.check()
    result.assert_outcomes(failed=1)
    assert cause in result.words and "pytest --nnperf-update test_it.py::test_model" in result.text
    assert project.files() == before
    assert "repaired" in project.record().text
    assert len(project.files()) == 2
    project.check().assert_outcomes(passed=1)


@pytest.mark.parametrize("cause", HARMFUL)
def test_a_damaged_baseline_is_explained_and_repaired(project, cause):
    project.record_or_copy()
    project.baseline.write_text(HARMFUL[cause](project.baseline.read_text()))
    assert_refused_then_repaired(project, cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "it is missing"), (b"other", "does not match"), (b"version https://git-lfs", "Git LFS pointer")],
)
def test_a_twin_that_is_missing_or_does_not_match(project, content, cause):
    project.record_or_copy()
    project.twin.unlink() if content is None else project.twin.write_bytes(content)
    assert_refused_then_repaired(project, cause)


def test_a_link_out_of_the_folder_is_neither_read_nor_written_through(project):
    project.record_or_copy()
    outside = project.path / "outside.json"
    project.baseline.rename(outside)
    project.baseline.symlink_to(outside)
    content = outside.read_bytes()
    assert_refused_then_repaired(project, "leaves the baselines folder")
    assert outside.read_bytes() == content


def test_a_twin_that_would_allocate_without_bound_is_not_run(project):
    project.record_or_copy()
    proto = onnx.load_from_string(gzip.decompress(project.twin.read_bytes()))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([10**9, 4, 16]), "huge"))
    proto.graph.node[-1].op_type = "Expand"
    proto.graph.node[-1].input.append("huge")
    content = gzip.compress(proto.SerializeToString())
    digest = hashlib.sha256(content).hexdigest()
    project.twin.rename(project.baseline.with_name(f"test_model.{digest[:8]}.twin")).write_bytes(content)
    project.edit_baseline(lambda data: (data.update(twin_sha256=digest), data["ops"][-1].update(op_type="Expand")))
    assert_refused_then_repaired(project, "more memory than the limit of 4.00 GiB")


def mutated(data, rng):
    """A copy with one value, somewhere, replaced or removed."""
    data = holder = json.loads(json.dumps(data))
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key]) or rng.random() < 0.15:
            break
        holder = holder[key]
    holder[key] = rng.choice([None, True, -1, 0, 1.5, 10**60, 1e308, "", "x\x1b", [], [[]], [None], {}, {"a": 1}])
    if rng.random() < 0.2:
        del holder[key]
    return data


def test_a_mutated_baseline_is_refused_or_can_be_compared_and_shown(project):
    from pytest_nnperf import analyze, compare
    from tests import models

    project.record()
    rng, original, read = random.Random(0), json.loads(project.baseline.read_text()), 0
    current = analyze(models.mlp((32, 65, 16)))
    for _ in range(800):
        baseline = None
        with contextlib.suppress(ValueError):
            baseline = document.parse(json.dumps(mutated(original, rng)).encode())
        if baseline:
            read += 1
            assert "\x1b" not in compare(baseline.counts, current).view()
            assert document.parse(document.dump(baseline)) == baseline
    assert 50 < read < 750
