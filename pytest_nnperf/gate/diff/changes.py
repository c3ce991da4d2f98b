"""Which ops changed, largest cause first."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, Check, OpChange
from ...core.metrics import METRICS, TIMES
from ...core.results import Measurement
from .align import Pair, align, signature

_COUNT_FIELDS = ("flops", "weight_bytes", "params", "activation_bytes", "elementwise_flops")
_TIME_NOISE = 0.1
_PROFILER_NOISE_S = 2e-6


def pair_rows(old: Measurement, new: Measurement) -> list[Pair]:
    """The ops in order, then the rows that are not ops, which are paired by name."""
    old_rest, new_rest = ({op.name: op for op in side.rows[len(side.ops) :]} for side in (old, new))
    return align(old.ops, new.ops) + [(old_rest.get(name), new_rest.get(name)) for name in new_rest | old_rest]


def _is_edited(change: OpChange) -> bool:
    old, new = change.old, change.new
    if old is None or new is None:
        return True
    moved = bool(old.kernel and new.kernel and old.device != new.device)
    return moved or signature(old) != signature(new)


def _time_beyond_noise(change: OpChange) -> float:
    """An op that was not edited must move by more than the profiler's noise to count as a cause."""
    delta = change.delta("time_s") or 0.0
    if _is_edited(change) or change.old is None:
        return delta
    noise = _TIME_NOISE * (change.old.time_s or 0.0) + _PROFILER_NOISE_S
    return delta - max(min(delta, noise), -noise)


def op_diff(old: Measurement, new: Measurement, checks: Sequence[Check]) -> tuple[OpChange, ...]:
    """Edited ops, and, if a time check moved, those whose time did. They are ranked by the checks that moved."""
    changes = []
    for before, after in pair_rows(old, new):
        op = after or before
        assert op
        is_glue = op.domain in ("runtime", "unattributed")
        if not is_glue or (old.profile and new.profile):
            kind = "added" if before is None else "removed" if after is None else "changed"
            changes.append(OpChange(op.name, op.op_type, kind, before, after))
    moved = [check for check in checks if check.kind == "baseline" and check.metric in METRICS]
    moved = [check for check in moved if check.verdict == FAIL] or [
        check for check in moved if check.verdict == IMPROVED
    ]
    times = [check for check in checks if check.kind == "baseline" and METRICS.get(check.metric) in TIMES]
    direction = -1 if moved and moved[0].verdict == IMPROVED else 1
    listed = list(filter(_is_edited, changes))
    if any(check.verdict in (FAIL, IMPROVED, INCONCLUSIVE) for check in times):
        largest = max((abs(_time_beyond_noise(change)) for change in changes), default=0.0)
        listed += [each for each in changes if not _is_edited(each) and abs(_time_beyond_noise(each)) > largest / 20]
    fields = {METRICS[check.metric].op_field for check in moved}
    order = sorted(
        ("time_s", *_COUNT_FIELDS), key=lambda field: (field not in fields, field == "time_s" and field not in fields)
    )

    def rank(change: OpChange) -> list[tuple[bool, float]]:
        deltas = (_time_beyond_noise(change) if field == "time_s" else change.delta(field) or 0 for field in order)
        return [(delta * direction > 0, abs(delta)) for delta in deltas]

    return tuple(sorted(listed, key=rank, reverse=True))
