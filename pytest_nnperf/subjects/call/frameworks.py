"""The known frameworks, and what is done to all of them at once."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Collection, Iterator

import numpy as np

from ..frameworks.cuda_driver import CudaDriver
from ..frameworks.interface import Framework
from ..frameworks.jax.framework import Jax
from ..frameworks.onnx_sessions import OnnxRuntime
from ..frameworks.torch.framework import Torch

REGISTRY: dict[str, Framework] = {each.name: each for each in (Torch(), OnnxRuntime(), Jax(), CudaDriver())}


def register(framework: Framework) -> None:
    """Adds a framework. Do so in conftest.py, which a call's workers run too."""
    REGISTRY[framework.name] = framework


def loaded() -> list[Framework]:
    """The frameworks that the user's code has imported."""
    return [framework for framework in REGISTRY.values() if framework.is_loaded()]


def versions(names: Collection[str]) -> str:
    """The versions of those frameworks, such as "torch 2.8.0". With none of them loaded, it is Python's."""
    found = sorted(f"{each.name} {each.version()}" for each in loaded() if each.name in names and each.version())
    return ", ".join(found) or f"Python {sys.version_info.major}.{sys.version_info.minor}"


def imported_modules() -> set[str]:
    """The imported modules that decide how a call is watched."""
    return {name for each in loaded() for name in (each.name, *each.lazy_modules) if name in sys.modules}


class _ThreadCounts:
    """The runners of two sides are open together and close in any order, so the last puts back what the first found."""

    def __init__(self) -> None:
        self._changes, self._users = contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def using(self, count: int) -> Iterator[None]:
        """Sets the thread count of every framework, and of the BLAS and OpenMP libraries that are loaded.

        A change may empty kernel caches, so hold it for all of a timing.
        """
        from threadpoolctl import threadpool_limits

        self._users += 1
        try:
            for framework in loaded():  # First, since torch takes OpenMP's count for its own.
                self._changes.enter_context(framework.using_threads(count))
            with warnings.catch_warnings():  # It warns if two kinds of OpenMP are loaded, which `-W error` would raise.
                warnings.simplefilter("ignore")
                self._changes.enter_context(threadpool_limits(count))
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._changes.close()


using_threads = _ThreadCounts().using


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    for framework in loaded():
        framework.seed(seed)
