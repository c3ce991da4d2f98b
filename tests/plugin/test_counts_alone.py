"""Counts alone."""

import os

import onnx
import pytest

from tests import models


@pytest.mark.parametrize("why", ["unknown op", "absent weights"])
def test_a_model_that_cannot_run_here_gets_a_baseline_of_counts_alone(project, why):
    def save(width):
        model = models.mlp((32, width, 16))
        if why == "unknown op":
            model.graph.node[-1].op_type, model.graph.node[-1].domain = "Mystery", "com.example"
            model.opset_import.add(domain="com.example", version=1)
        onnx.save(model, "model.onnx", save_as_external_data=why != "unknown op", location="weights.bin")
        if os.path.exists("weights.bin"):
            os.remove("weights.bin")

    save(64)
    assert project.run("--nnperf-update").ret == 1
    project.configure("tolerance = { latency = 'off', drift = 'off' }")
    assert "counts alone" in project.record().text
    assert "no baseline was changed" in project.record().text
    result = project.check()
    assert result.ret == 0 and "Only counts were taken" in result.words
    save(128)
    assert project.check().verdicts["flops"] == "fail"


def test_a_model_that_ran_when_it_was_recorded_must_still_load(project):
    project.configure("tolerance = { latency = 'off', drift = 'off' }")
    project.record()
    model = models.mlp()
    model.ir_version = 99
    project.save(model)
    assert project.check().ret == 1
    assert "it no longer runs here" in project.record().words and project.check().ret == 0
