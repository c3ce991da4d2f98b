"""The log shows why a verdict came out as it did."""

import logging
import re

from tests import models


def test_each_round_and_each_decision_is_logged(project):
    project.record()
    project.save(models.mlp((32, 4096, 16)))
    text = project.run("--nnperf", "--log-level=DEBUG").words
    assert "latency is REPLAYED" in text and "stopping after 8 rounds" in text
    assert re.search(r"round 8: old [\d.]+ s, new [\d.]+ s, ratio 1\.\d+", text)
    assert re.search(r"latency \(baseline\) is fail: ratio 1\.\d+, interval \(.*\), tolerance 0\.05", text)
    assert "round 8" not in project.run("--nnperf").words


def test_the_command_logs_on_request(project, cli, caplog):
    try:
        cli("--log-level=info", "diff", "model.onnx", "model.onnx")
    finally:
        logging.getLogger("pytest_nnperf").setLevel(logging.NOTSET)
    assert "latency (baseline) is pass" in caplog.text and "round 1:" not in caplog.text
