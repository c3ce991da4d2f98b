"""From whatever the user passes to a subject and its case."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..core.settings import Settings
from .base import Case, Subject


def load(
    source: Any, inputs: Any, dims: Any, settings: Settings, root: Path, *, is_old: bool = False
) -> tuple[Subject, Case]:
    """Each kind of subject is imported only when it is needed. `dims` is written for the new side of a pair."""
    from .onnx.subject import load_onnx

    return load_onnx(source, inputs, dims, settings, root, is_old=is_old)
