"""What every accelerator shares, whichever library runs on it: its lock, and what NVML tells of an NVIDIA GPU."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from . import cuda
from .base import Device
from .lock import accelerator_lock

T = TypeVar("T")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
"""NVML's reasons for a lower clock: the hardware's, heat, and the power brake. A power cap is left out: it is
usual under load, and both sides share it."""
_IDLE_PERCENT, _UTILISATION_LAG_S, _POLL_S = 10, 1.2, 0.1
"""NVML averages utilisation over up to a second, so our own work takes that long to leave it."""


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
