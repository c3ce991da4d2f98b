"""The `growth` check: cost must not grow with a higher power of an axis than it did before."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.checks import FAIL, IMPROVED, PASS, Check
from ...core.results import Curve, Result
from ...core.units import some_of

_TOTALS = {"flops": "FLOPs", "elementwise_flops": "Elementwise FLOPs", "activation_bytes": "Activations"}
_POWERS = ("constant", "linear", "quadratic", "cubic")


def power_name(power: int) -> str:
    return _POWERS[power] if power < len(_POWERS) else f"of power {power}"


def overtakes_at(old: Curve, new: Curve) -> int:
    """The smallest size from which the new curve is always above the old."""
    gap = [now - was for now, was in itertools.zip_longest(new.coefficients, old.coefficients, fillvalue=0.0)]
    crossings = [root.real for root in np.polynomial.polynomial.polyroots(gap).astype(complex) if abs(root.imag) < 1e-6]
    return math.floor(round(max([0, *crossings]), 6)) + 1


def _check(axis: str, old: dict[str, Curve], new: dict[str, Curve]) -> Check:
    def allowed(quantity: str) -> int:
        """The highest power that passes: the old one. Elementwise FLOPs may also grow as fast as the old FLOPs."""
        return max(old[each].power for each in (quantity, "flops" if quantity == "elementwise_flops" else quantity))

    for quantity, total in _TOTALS.items():
        was, now = old[quantity], new[quantity]
        if now.power > allowed(quantity):
            note = (
                f"{total} were {power_name(was.power)} in {axis}, and are now {power_name(now.power)}, in "
                f"{some_of(now.ops)}. They overtake the old model's at {axis}={overtakes_at(was, now)}."
            )
            return Check("growth", "baseline", FAIL, was.power, now.power, note=note, part=axis)
    before, after = old["flops"].power, new["flops"].power
    return Check("growth", "baseline", IMPROVED if after < before else PASS, before, after, part=axis)


def _by_axis(curves: Sequence[Curve]) -> dict[str, dict[str, Curve]]:
    found: dict[str, dict[str, Curve]] = {}
    for curve in curves:
        found.setdefault(curve.axis, {})[curve.quantity] = curve
    return {axis: totals for axis, totals in found.items() if set(_TOTALS) <= set(totals)}


def checks(old: Result, new: Result) -> Iterator[Check]:
    before = _by_axis(old.curves)
    for axis, totals in _by_axis(new.curves).items():
        if axis in before:
            yield _check(axis, before[axis], totals)
