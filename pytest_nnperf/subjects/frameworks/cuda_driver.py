"""CUDA's driver as a `Framework`. It runs no op, but CuPy, Triton, Numba and captured graphs all launch through it."""

from __future__ import annotations

from collections.abc import Sequence

from ..devices import cuda
from .interface import Framework, Wait


class CudaDriver(Framework):
    name = "libcuda"

    def is_loaded(self) -> bool:
        return cuda.is_loaded()

    def version(self) -> str:
        return ""

    def hardware(self, device: str) -> str | None:
        kind, _, index = device.partition(":")
        return cuda.gpu_name(int(index or 0)) if kind == "cuda" else None

    def started_devices(self) -> list[str]:
        return [f"cuda:{index}".removesuffix(":0") for index in cuda.started()]

    def waiter(self, devices: Sequence[str]) -> Wait | None:
        indexes = cuda.started()
        return (lambda result: [*map(cuda.synchronize, indexes)]) if indexes else None
