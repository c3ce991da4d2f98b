"""Asking CUDA's driver about its GPUs, whichever library uses them. An index follows CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import ctypes
import os
import sys
import uuid
from functools import cache
from typing import Any

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def _driver() -> Any:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def is_loaded() -> bool:
    """Whether some library of this process has loaded the driver. Asking does not load it."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.GetModuleHandleW(_LIBRARY))
    try:
        return bool(ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD))
    except OSError:
        return False


def _device(index: int) -> ctypes.c_int | None:
    driver, device = _driver(), ctypes.c_int()
    return device if driver and not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), index) else None


def gpu_name(index: int) -> str | None:
    device, name = _device(index), ctypes.create_string_buffer(256)
    if device is None or _driver().cuDeviceGetName(name, len(name), device):
        return None
    return name.value.decode(errors="replace")


def gpu_id(index: int) -> str | None:
    """The GPU's UUID, in the form that NVML takes."""
    device, found = _device(index), ctypes.create_string_buffer(16)
    return None if device is None or _driver().cuDeviceGetUuid(found, device) else f"GPU-{uuid.UUID(bytes=found.raw)}"


def started() -> list[int]:
    """The GPUs on which this process has a primary context. It starts neither the driver nor a context."""
    driver, count, flags, is_active = _driver(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if not driver or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    state = ctypes.byref(flags), ctypes.byref(is_active)
    return [x for x in range(count.value) if not driver.cuDevicePrimaryCtxGetState(x, *state) and is_active.value]


def synchronize(index: int) -> None:
    """Waits for every stream of a GPU that has been started. Raises RuntimeError if a kernel has failed."""
    driver, context = _driver(), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
    driver.cuCtxPushCurrent_v2(context)
    error = driver.cuCtxSynchronize()
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(index)
    if error:
        raise RuntimeError(f"a kernel failed with CUDA error {error}")
