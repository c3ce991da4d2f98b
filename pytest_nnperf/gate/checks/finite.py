"""The check that outputs hold no NaN or infinity."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.checks import FAIL, PASS, Check
from ...core.units import some_of


def check(recorded: Mapping[str, bool] | None, outputs: Mapping[str, bool]) -> Check:
    """Fails if a finite output no longer is. A new output must be finite unless some old one was not."""
    was_finite = recorded or {}
    lost = [name for name, finite in outputs.items() if not finite and was_finite.get(name, all(was_finite.values()))]
    before, now = sum(was_finite.values()) if recorded else None, sum(outputs.values())
    note = f"These outputs hold NaN or infinity: {some_of(lost)}. Check the weights and the inputs." if lost else ""
    return Check("finite", "baseline", FAIL if lost else PASS, before, now, note=note)
