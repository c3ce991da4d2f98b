"""Tests that need something optional skip without it, with the reason. CI sets NNPERF_NO_SKIPS, and they fail."""

import importlib.util
import os
import shutil

import pytest


def lacking(reason):
    if os.environ.get("NNPERF_NO_SKIPS"):
        pytest.fail(f"CI must not skip this: {reason}")
    pytest.skip(reason, allow_module_level=True)


def packages(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            lacking(f"{name} is not installed")


def torch_from(version, why):
    import torch

    if torch.__version__ < version:
        pytest.skip(f"before torch {version}, {why}")


def program(name):
    if shutil.which(name) is None:
        lacking(f"{name} is not on PATH")
