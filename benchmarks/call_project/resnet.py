"""ResNet-18 in eager torch."""

import time  # noqa: F401  An edit may sleep.

import torch
from torch import nn


def unit(given, made, kernel, stride):
    return nn.Sequential(nn.Conv2d(given, made, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(made))


class Block(nn.Module):
    def __init__(self, given, made):
        super().__init__()
        stride = made // given
        self.first, self.second = unit(given, made, 3, stride), unit(made, made, 3, 1)
        self.shortcut = unit(given, made, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        self.stem = nn.Sequential(unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)

    def classify(self, x):
        # edit
        return self.head(x.mean((2, 3)))

    def forward(self, x):
        return self.classify(self.blocks(self.stem(x)))


def build():
    return torch.no_grad()(ResNet18().eval().forward), (torch.randn(1, 3, 224, 224),), None
