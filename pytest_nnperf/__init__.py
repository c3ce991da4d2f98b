"""Counts, times and compares neural networks that run on onnxruntime, torch or JAX.

pytest imports this package in every run, so its names are loaded on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .core import clocks  # noqa: F401  The clocks must be bound before a test can freeze them.

if TYPE_CHECKING:
    from .api import analyze, compare, generate, profile, serve, sweep
    from .core.checks import Check, Comparison, OpChange, Sweep
    from .core.errors import NnperfError, NnperfWarning
    from .core.results import Op, Result
    from .core.timings import Timing
    from .subjects.arithmetic import Cost
    from .subjects.onnx.counting.registry import register_formula
    from .subjects.onnx.counting.values import OpCall

__version__ = "0.1.0"
__all__ = [
    "Check",
    "Comparison",
    "Cost",
    "NnperfError",
    "NnperfWarning",
    "Op",
    "OpCall",
    "OpChange",
    "Result",
    "Sweep",
    "Timing",
    "analyze",
    "compare",
    "generate",
    "profile",
    "register_formula",
    "serve",
    "sweep",
]
_HOMES = (
    "core.errors",
    "core.checks",
    "core.results",
    "subjects.arithmetic",
    "subjects.onnx.counting.values",
    "subjects.onnx.counting.registry",
    "api",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
