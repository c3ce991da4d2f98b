"""Asking NVIDIA's driver for a GPU's name."""

from __future__ import annotations

import ctypes
import sys


def gpu_name(index: int) -> str | None:
    """The name of the GPU at CUDA's index, which follows CUDA_VISIBLE_DEVICES. None without a driver or that GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    return None if driver.cuDeviceGetName(name, len(name), device) else name.value.decode(errors="replace")
