"""Measuring a device's peak FLOP/s in one type, and its bandwidth. This module is also the worker's `Program`."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from ....core import clocks
from ....core.results import Roofline
from ....core.settings import Settings
from ...runners import Program, Recipe, RunnerError, Sample, StartWorker

_SIDES, _ENOUGH_S, _RUNS = (512, 2048, 8192), 2e-3, 8
_ELEMENTS, _SLOWEST_START_S = 1 << 26, 120.0


class _ProbeName(NamedTuple):
    name: str
    settings: Settings


class _Probe:
    runtime, opening = "", Sample(0.0, 0.0)

    def __init__(self, device: str, dtype: str, allows_tf32: bool) -> None:
        import torch

        torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
        self._torch, self._device, self._dtype = torch, device, getattr(torch, dtype)

    def _best_s(self, work: Any) -> float:
        times = []
        for _ in range(_RUNS):
            started = clocks.wall_s()
            work().view(-1)[0].item()  # Reading a value waits for the device.
            times.append(clocks.wall_s() - started)
        return min(times)

    def rates(self) -> tuple[float, float]:
        for side in _SIDES:
            matrix = self._torch.randn(side, side, device=self._device).to(self._dtype)
            if (product_s := self._best_s(lambda matrix=matrix: matrix @ matrix)) > _ENOUGH_S:
                break
        values = self._torch.ones(_ELEMENTS, device=self._device)
        return 2 * side**3 / product_s, 2 * values.nbytes / self._best_s(lambda: values.add_(1))

    def close(self) -> None:
        pass


def preload() -> None:
    import torch  # noqa: F401


def open_runner(**arguments: Any) -> _Probe:
    return _Probe(**arguments)


@cache
def _measured(device: str, dtype: str, allows_tf32: bool, start_worker: StartWorker) -> Roofline | None:
    arguments = {"device": device, "dtype": dtype, "allows_tf32": allows_tf32}
    recipe = Recipe(_ProbeName("The probe", Settings()), arguments, lambda failure, text: text, _SLOWEST_START_S)
    try:
        with start_worker(Program(__name__, may_fork=False)) as worker:
            return Roofline(*worker.open(recipe).ask("rates"))
    except RunnerError:  # The device has no plain product in that type.
        return None


def may_use_tf32(device: str, op_type: str) -> bool:
    """cuDNN's convolutions and recurrent layers have settings of their own, which allow TF32 by default."""
    import torch

    backend = settings = torch.backends.cuda.matmul
    if device.startswith("cuda") and (kind := next((each for each in ("conv", "rnn") if each in op_type), None)):
        backend, settings = torch.backends.cudnn, getattr(torch.backends.cudnn, kind, None)
    precision = getattr(settings, "fp32_precision", None)
    return bool(precision == "tf32" if precision else backend.allow_tf32)  # Older releases have only the flag.


def measure(device: str, dtype: str, start_worker: StartWorker, op_type: str = "") -> Roofline | None:
    """The limits for the kind of op that does most of a call's work."""
    return _measured(device, dtype, may_use_tf32(device, op_type), start_worker)
