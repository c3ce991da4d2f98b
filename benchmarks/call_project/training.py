"""A training step of a small transformer, with AdamW."""

import time  # noqa: F401  An edit may sleep.

import torch
from torch import nn


def loss_of(scores, labels):
    # edit
    return nn.functional.cross_entropy(scores.mean(1), labels)


def build():
    model = nn.Sequential(
        nn.Embedding(500, 64), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), nn.Linear(64, 10)
    )
    optimiser = torch.optim.AdamW(model.parameters())

    def step(tokens, labels):
        loss_of(model(tokens), labels).backward()
        optimiser.step()

    return step, (torch.randint(500, (8, 24)), torch.randint(10, (8,))), optimiser.zero_grad
