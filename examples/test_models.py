"""Gated by this project's own CI: `pytest examples --nnperf`. The baselines are in baselines/examples/."""

import networks
import pytest


@pytest.mark.flops_budget("150 MFLOPs")
@pytest.mark.memory_budget("4 MiB")
def test_transformer(nnperf):
    nnperf(networks.transformer(), dims={"batch": 2, "sequence": 64})


@pytest.mark.params_budget("600k")
def test_lstm(nnperf):
    result = nnperf(networks.lstm(), dims={"steps": 50, "batch": 1})
    assert not result.uncounted


@pytest.mark.parametrize("name", networks.PUBLISHED)
def test_published(nnperf, name):
    nnperf(networks.published(name))
