"""Which ops changed, largest cause first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, Check, OpChange
from ...core.metrics import BREAKS, RESIDENT, TIME
from ...core.results import Op, Result
from .align import Pair, align, signature

_COUNT_FIELDS = ("graph_breaks", "flops", "weight_bytes", "params", "activation_bytes", "elementwise_flops")
_TIME_NOISE = 0.1
_FUNCTION_NOISE = 0.03
"""One function may be the whole call, and then moves by no more than the call did."""
_PROFILER_NOISE_S = 2e-6
_LEAST_SHARE_OF_LARGEST = 0.05
"""An op that was not edited is listed only if its change is at least this share of the largest."""


def _by_name(rows: Sequence[Op]) -> dict[tuple[str, int], Op]:
    """A function's name ends in its line, which moves with any edit above it. Namesakes are told by their order."""
    named: dict[tuple[str, int], Op] = {}
    taken: Counter[str] = Counter()
    for op in rows:
        name = op.name.rpartition(":")[0] if op.kind == "python" and op.source else op.name
        named[name, taken[name]] = op
        taken[name] += 1
    return named


def pair_rows(old: Result, new: Result) -> list[Pair]:
    """The ops in order, then the rows that are not ops, which are paired by name."""
    old_rest, new_rest = (_by_name(side.rows[len(side.ops) :]) for side in (old, new))
    return align(old.ops, new.ops) + [(old_rest.get(name), new_rest.get(name)) for name in new_rest | old_rest]


def _is_edited(change: OpChange) -> bool:
    """A function's row is only ever a time, which counts if a check of time moved."""
    old, new = change.old, change.new
    if change.op.kind == "python":
        return False
    if old is None or new is None:
        return True
    moved = bool(old.kernel and new.kernel and old.device != new.device)
    return moved or signature(old) != signature(new)


def _time_beyond_noise(change: OpChange, field: str) -> float:
    """An op that was not edited must move by more than the profiler's noise to count as a cause."""
    delta = change.delta(field) or 0.0
    if _is_edited(change) or change.old is None:
        return delta
    share = _FUNCTION_NOISE if change.op.kind == "python" else _TIME_NOISE
    noise = share * (getattr(change.old, field) or 0.0) + _PROFILER_NOISE_S
    return delta - max(min(delta, noise), -noise)


def time_field(checks: Sequence[Check]) -> str:
    """The field of `Op` that explains the time checks. An occasional slow call shows only in the mean."""
    failed = {check.metric for check in checks if check.kind == "baseline" and check.verdict == FAIL}
    return "mean_time_s" if "mean_latency" in failed and "latency" not in failed else TIME.op_field


def _all_changes(old: Result, new: Result) -> list[OpChange]:
    """A change for each row, whether or not it differs. The runtime's own rows count only if both sides have them."""
    changes = []
    for before, after in pair_rows(old, new):
        op = after or before
        assert op
        if op.kind in ("op", "unused") or (old.profile and new.profile):
            changes.append(
                OpChange(
                    op.name, op.op_type, "added" if not before else "changed" if after else "removed", before, after
                )
            )
    return changes


def op_diff(old: Result, new: Result, checks: Sequence[Check]) -> tuple[OpChange, ...]:
    """Edited ops, and, if a time check moved, those whose time did. They are ranked by the checks that moved."""
    changes, time_of = _all_changes(old, new), partial(_time_beyond_noise, field=time_field(checks))
    explained = [check for check in checks if check.kind == "baseline" and check.op_field]
    listed = list(filter(_is_edited, changes))
    if any(check.op_field == TIME.op_field and check.verdict in (FAIL, IMPROVED, INCONCLUSIVE) for check in explained):
        least = _LEAST_SHARE_OF_LARGEST * max((abs(time_of(change)) for change in changes), default=0.0)
        listed += [each for each in changes if not _is_edited(each) and abs(time_of(each)) > least]
    worse = {check.op_field for check in explained if check.verdict == FAIL}
    better = {check.op_field for check in explained if check.verdict == IMPROVED}
    moved, direction = (better, -1) if better and not worse else (worse, 1)
    # Time leads if it moved, and is otherwise only a tie-break.
    order = [field for field in (BREAKS.op_field, TIME.op_field, *_COUNT_FIELDS, RESIDENT.op_field) if field in moved]
    order += [field for field in (*_COUNT_FIELDS, TIME.op_field) if field not in moved]

    def rank(change: OpChange) -> list[tuple[bool, float]]:
        deltas = (time_of(change) if field == TIME.op_field else change.delta(field) or 0 for field in order)
        return [(delta * direction > 0, abs(delta)) for delta in deltas]

    return tuple(sorted(listed, key=rank, reverse=True))
