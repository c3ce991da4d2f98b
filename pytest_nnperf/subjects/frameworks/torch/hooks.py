"""Keeping torch.compile away from our hooks. A side's session needs this before it has imported numpy."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable


def keep_uncompiled(*hooks: Callable[..., object]) -> None:
    """torch compiles every Python frame that starts inside a compiled call, also that of a trace or an audit hook."""
    with contextlib.suppress(KeyError, AttributeError):  # Its compiler is not loaded, or is of an unknown release.
        dynamo = sys.modules["torch._dynamo"]
        skip = dynamo.types.FrameAction.SKIP
        for hook in hooks:
            dynamo.eval_frame.set_code_exec_strategy(hook.__code__, dynamo.types.FrameExecStrategy(skip, skip))
