"""Gated by this project's own CI: `pytest examples/pipeline --nnperf`."""

import pytest
import torch
from pipeline import embed, encode, encoder

TEXTS = ["The cat sat on the mat, and the dog lay by the door. " * 2] * 8


def test_embed(nnperf):
    nnperf(embed, (TEXTS,))


@pytest.mark.flops_budget("200 MFLOPs")
def test_training_step(nnperf):
    optimizer = torch.optim.AdamW(encoder.train().parameters())

    def step(texts):
        encode(texts).square().mean().backward()
        optimizer.step()

    nnperf(step, (TEXTS,), setup=optimizer.zero_grad)
