"""A training step of a small convolutional network, whose page faults vary from process to process."""

import time  # noqa: F401  An edit may sleep.

import torch
from torch import nn


def loss_of(scores, labels):
    # edit
    return nn.functional.cross_entropy(scores.mean((2, 3)), labels)


def build():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, 10, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images, labels):
        loss_of(model(images), labels).backward()
        optimiser.step()

    return step, (torch.randn(8, 3, 32, 32), torch.randint(10, (8,))), optimiser.zero_grad
