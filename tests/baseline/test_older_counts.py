"""A baseline that was counted by earlier rules gates as a new one would."""

from tests import models
from tests.conftest import checks

LIB = """
import numpy, onnxruntime
SESSION = onnxruntime.InferenceSession("model.onnx")
def answer():
    for _ in range({}):
        SESSION.run(None, {{"x": numpy.ones((4, 32), "f4")}})
"""


def as_if_counted_by_earlier_rules(data):
    data["revisions"] = dict.fromkeys(data["revisions"], 0)
    data["counts"]["flops"] = 2
    data["graph_sha256"] = "0" * 64


def test_a_call_is_counted_again_by_its_old_code(repo):
    repo.project.save(models.mlp())
    repo.project.configure("tolerance = { latency = 'off', peak_rss_bytes = 'off', finite = 'off' }")
    repo.write("lib.py", LIB.format(1))
    repo.project.record()
    repo.project.edit_baseline(as_if_counted_by_earlier_rules)
    repo.commit()
    assert repo.check().ret == 0
    repo.write("lib.py", LIB.format(2))
    flops = checks(repo.check())["flops"]
    assert (flops["verdict"], flops["ratio"]) == ("fail", 2)


def test_a_count_that_cannot_be_taken_again_is_left_out_and_fails_nothing(project):
    project.save(models.weight_shaped())
    project.record()
    project.edit_baseline(as_if_counted_by_earlier_rules)
    result = project.check()
    assert result.ret == 0 and "cannot be counted again" in checks(result)["flops"]["note"]
