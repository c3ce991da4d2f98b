"""The table of checks."""

import json
import re

import pytest

from pytest_nnperf import analyze
from pytest_nnperf.core.checks import Check, Comparison
from tests import models


@pytest.mark.parametrize(
    ("metric", "ratio", "note", "word"),
    [
        ("mean_latency", 3.0, "That is only a note.", "note"),
        ("elementwise_flops", 3.0, "The runtime fuses them.", "note"),
        ("elementwise_flops", 1.1, "", "ok"),
    ],
)
def test_a_check_that_passes_beyond_its_tolerance_is_a_note(metric, ratio, note, word):
    result = analyze(models.mlp())
    found = Comparison(result, result, (Check(metric, "baseline", "pass", 1, ratio, ratio, 0.25, note=note),))
    assert re.search(rf"{metric} .* \+25% +{word}\n", found.view(top=5, width=200))
    data = json.loads(found.view(format="json"))
    assert data["checks"][0]["verdict"] == data["tables"][0]["rows"][0]["verdict"] == "pass"
