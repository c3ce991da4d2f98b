"""Running torch's profiler, which slows a call far less than a dispatch mode does."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Collection, Iterator

import torch

from ....core import scratch
from ....core.files import standard_error_to
from ...call.recording import Activity
from . import kineto


def _on_all_threads() -> object:
    with contextlib.suppress(TypeError):  # Older releases see only this thread and autograd's.
        return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with standard_error_to(os.devnull), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def profiled(op_types: Collection[str], device: str, activity: Activity) -> Iterator[None]:
    """Adds the block's ops and kernels to `activity`. It adds none while the user's own profiler is running."""
    if torch.autograd._profiler_enabled():
        yield
        return
    backend = device.partition(":")[0]
    with _quietly():
        profiler = torch.autograd.profiler.profile(
            use_device=None if backend == "cpu" else backend, use_kineto=True, experimental_config=_on_all_threads()
        )
        profiler.__enter__()
    try:
        yield
    finally:
        with _quietly():
            profiler.__exit__(None, None, None)
    with scratch.folder() as folder, _quietly():
        profiler.kineto_results.save(str(path := folder / "trace.json"))
        found = kineto.read(json.loads(path.read_text("utf-8", "replace"), strict=False), op_types)
    activity.ops += found.ops
    activity.kernels += found.kernels
    activity.sees_kernels |= found.sees_kernels
