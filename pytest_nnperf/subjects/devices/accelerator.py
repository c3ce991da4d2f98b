"""What every accelerator shares, whichever library runs on it: its lock, and what NVML tells of an NVIDIA GPU."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...core.errors import NnperfError
from ..base import Device
from . import cuda

T = TypeVar("T")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
"""NVML's reasons for a lower clock: the hardware's, heat, and the power brake. A power cap is left out: it is
usual under load, and both sides share it."""
_IDLE_PERCENT, _UTILISATION_LAG_S, _POLL_S = 10, 1.2, 0.1
"""NVML averages utilisation over up to a second, so our own work takes that long to leave it."""
_stacks, _holders = dict[object, contextlib.ExitStack](), Counter[object]()


@contextlib.contextmanager
def accelerator_lock(identity: str) -> Iterator[None]:
    """Keeps other processes on this host, such as xdist workers, from timing on the same accelerator.

    The tests that one thread measures together share the lock, and the last to finish releases it.
    """
    if (key := (identity, threading.get_ident())) not in _stacks:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_locked(identity))
            _stacks[key] = stack.pop_all()
    _holders[key] += 1
    try:
        yield
    finally:
        _holders[key] -= 1
        if not _holders[key]:
            _stacks.pop(key).close()


@contextlib.contextmanager
def _locked(identity: str) -> Iterator[None]:
    path = Path(tempfile.gettempdir()) / f"nnperf-accelerator-{identity}.lock"
    if sys.platform == "win32":
        import filelock

        with filelock.FileLock(path):
            yield
        return
    import fcntl

    with contextlib.suppress(OSError):  # It exists, or else opening it will say what is wrong.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        os.chmod(path, 0o666)
    try:  # The file may be another user's. Reading is enough to lock it, where filelock would need to write.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise NnperfError(f"The lock {path} cannot be opened: {error.strerror}. Remove it, or set TMPDIR.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@cache
def _nvml(gpu: str | None) -> tuple[Any, Any] | None:
    """The module, and the GPU's handle."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return (pynvml, pynvml.nvmlDeviceGetHandleByUUID(gpu)) if gpu else None
    return None


class Accelerator(Device):
    """A device that may be an accelerator. A subclass gives `index` and `is_nvidia`."""

    if TYPE_CHECKING:

        @property
        def index(self) -> int: ...

        @property
        def is_nvidia(self) -> bool: ...

    def _gpu_id(self) -> str | None:
        return cuda.gpu_id(self.index) if self.is_nvidia else None

    def identity(self) -> str:
        """The same in every process that uses this device, whichever devices each may see."""
        visible = next((os.environ[name].split(",") for name in _VISIBLE if os.environ.get(name)), [])
        listed = visible[self.index].strip() if self.index < len(visible) else str(self.index)
        return self._gpu_id() or re.sub(r"[^\w.-]", "_", listed)

    def exclusive(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self.is_cpu else accelerator_lock(self.identity())

    def _ask(self, question: Callable[[Any, Any], T]) -> T | None:
        if self.is_nvidia and (found := _nvml(self._gpu_id())):
            with contextlib.suppress(found[0].NVMLError):
                return question(*found)
        return None

    def used_bytes(self) -> int | None:
        return self._ask(lambda nvml, gpu: int(nvml.nvmlDeviceGetMemoryInfo(gpu).used))

    def is_throttled(self) -> bool:
        reasons = self._ask(lambda nvml, gpu: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)) or 0
        return bool(reasons & _SLOWDOWNS)

    def is_used_by_others(self) -> bool:
        """Whether the GPU stays busy while we are idle. In a container, NVML does not list the others' processes."""
        deadline = time.monotonic() + _UTILISATION_LAG_S
        while (self._ask(lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu) or 0) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return True
            time.sleep(_POLL_S)
        return False
