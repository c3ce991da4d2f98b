"""Tests that need something optional skip without it, with the reason. CI sets NNPERF_NO_SKIPS, and they fail."""

import importlib.util
import os
import shutil

import pytest
from packaging.version import Version


def lacking(reason):
    if os.environ.get("NNPERF_NO_SKIPS"):
        pytest.fail(f"CI must not skip this: {reason}")
    pytest.skip(reason, allow_module_level=True)


def packages(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            lacking(f"{name} is not installed")


def release(name, version, why):
    if Version(importlib.import_module(name).__version__).release < Version(version).release:
        pytest.skip(f"before {name} {version}, {why}")


def program(name):
    if shutil.which(name) is None:
        lacking(f"{name} is not on PATH")


def scripted(module):
    """A torch module as TorchScript, in the releases that have it."""
    if (script := getattr(importlib.import_module("torch").jit, "script", None)) is None:
        pytest.skip("this release of torch has no torch.jit.script")
    return script(module)
