"""Refusing to time a call that does its work only once: it is memoised, or it empties or marks its input.

Every timed run of such a call would do nothing, on both sides, so any slowdown would pass. A first call that only
sets something up, by an import, a compilation or loading weights, is not refused.

Only the counted call shows the work: a lone run and a replay both follow it, and see the later calls alone. So for
a call with no ops, the time of that first call is the only evidence.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ...core.errors import NnperfError
from ...core.results import Result
from ...core.units import format_seconds
from .invocation import Invocation
from .recorder import Recorder
from .stopwatch import Stopwatch
from .values import ContainerWalk, is_scalar, or_else

_SUSPICIOUS_RATIO, _MIN_FIRST_CALL_S = 30, 200e-6
"""A call is looked into if its first run took this many times as long as the later ones, and at least this long."""
_MAX_LOOKUP_S = 200e-6
"""A later run that takes longer does more than look its result up."""
_NOTHING_S, _MIN_LOST_S = 5e-6, 1e-3
"""A run that takes so little more than an empty function does nothing. It is refused if the first took 1 ms."""
_LATER_RUNS = 5
_SHARED_INTEGERS = range(-5, 257)
_MAX_FINGERPRINTED = 10_000


class FirstCall(NamedTuple):
    """What the first run of a call did."""

    seconds: float
    counts: Result
    changed_inputs: bool
    result: list[object] | None
    """Its fingerprint. None if it returned None."""
    has_set_up: bool
    """Whether it imported a module, or had an event loop found for it."""


def fingerprint(value: Any) -> list[object]:
    """Plain data that changes when a container, a scalar or an attribute inside the value does."""

    def of(leaf: Any) -> object:
        if is_scalar(leaf):
            return leaf if type(leaf) in (int, str, bytes) else repr(leaf)
        attributes = getattr(leaf, "__dict__", {})
        return type(leaf), [(name, repr(each) if is_scalar(each) else id(each)) for name, each in attributes.items()]

    leaves = itertools.islice(ContainerWalk().flat(value), _MAX_FINGERPRINTED)
    return [or_else(None, of, leaf) for leaf in leaves]


def refusal(call: Invocation, evidence: str) -> NnperfError:
    return NnperfError(
        f"{call.name} does its work only once: {evidence}. Every timed call would do nothing, so any slowdown would "
        "pass. Renew its input or clear its cache in setup=. To time the later calls all the same, call it once first."
    )


def emptied_input(call: Invocation) -> str | None:
    """The name of an input that held something before the first call, and is empty now."""
    filled = () if call.setup or call.is_as_written else call.filled_inputs
    return next((call.path_of(container) for container in filled if not or_else(1, len, container)), None)


def _timed(call: Invocation) -> tuple[float, Any]:
    call.prepare()
    watch = Stopwatch()
    result = call()
    return watch.lap_s(), result


def _is_constant(call: Invocation, result: Any) -> bool:
    """Whether Python would return that same object each time, with no cache."""
    constants = getattr(getattr(call.function, "__code__", None), "co_consts", ())
    return (type(result) is int and result in _SHARED_INTEGERS) or any(result is each for each in constants)


def _evidence_without_ops(call: Invocation, first: FirstCall) -> str | None:
    runs = [_timed(call)]
    if runs[0][0] > first.seconds / 2:
        return None
    times, results = zip(*runs, *(_timed(call) for _ in range(_LATER_RUNS - 1)), strict=True)
    later_s, result = min(times), results[-1]
    if first.seconds < _SUSPICIOUS_RATIO * later_s:
        return None
    timings = f"the first call took {format_seconds(first.seconds)}, and later ones {format_seconds(later_s)}"
    is_shared = result is None or isinstance(result, bool) or id(result) in call.input_ids
    is_shared |= first.has_set_up and is_scalar(result)  # A constant, returned after a slow import.
    is_shared |= _is_constant(call, result) and first.seconds < _MIN_LOST_S
    if result is results[-2] and not is_shared and later_s < _MAX_LOOKUP_S:
        return f"{timings} and return one and the same object"
    if first.changed_inputs and (result is None or result is results[-2] or fingerprint(result) != first.result):
        return f"it changes its input; {timings}"
    empty_s = min(_timed(Invocation(lambda: None, (), {}))[0] for _ in range(_LATER_RUNS))
    does_nothing = later_s < empty_s + _NOTHING_S and (result is results[-2] or is_scalar(result))
    return timings if does_nothing and first.seconds > _MIN_LOST_S and not first.has_set_up else None


def check(call: Invocation, first: FirstCall, recorder: Recorder) -> None:
    """Raises NnperfError if later runs skip the work of the first. To tell, it makes more calls."""
    if first.counts.ops:
        if skips_its_ops(first.counts, recorder.count(call)):
            raise refusal(call, "later calls run none of the ops that made up the first")
    elif first.seconds > _MIN_FIRST_CALL_S:
        with call.running(recorder.root):
            evidence = _evidence_without_ops(call, first)
        if evidence:
            raise refusal(call, evidence)


def skips_its_ops(first: Result, later: Result) -> bool:
    return bool(first.macs and not later.macs) or bool(first.ops and not later.ops)
