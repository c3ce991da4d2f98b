"""A graph whose work depends on what it draws, as a speech synthesiser's does."""

import numpy as np

from pytest_nnperf import compare
from tests import models


def synthesiser(bias, width=8):
    """Keeps the rows whose noise exceeds `bias`, and multiplies only those."""
    nodes = [
        models.node("RandomNormal", [], ["noise"], shape=[400]),
        models.node("Greater", ["noise", "bias"], ["kept"]),
        models.node("Compress", ["x", "kept"], ["rows"], axis=0),
        models.node("MatMul", ["rows", "w"], ["y"]),
    ]
    stored = {"bias": np.float32(bias), "w": models.rand(8, width)}
    return models.make(nodes, {"x": [400, 8]}, stored=stored)


def flops(old, new):
    return next(each for each in compare(old, new, timing=False).checks if each.metric == "flops")


def test_a_change_within_the_spread_between_draws_passes_and_says_so():
    check = flops(synthesiser(0), synthesiser(-0.06))
    assert (check.verdict, check.ratio > 1.01) == ("pass", True) and "random draws" in check.note


def test_twice_the_work_still_fails():
    assert flops(synthesiser(0), synthesiser(0, width=16)).verdict == "fail"
