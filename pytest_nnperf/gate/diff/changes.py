"""Which ops changed, largest cause first."""

from __future__ import annotations

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from ...core.checks import FAIL, IMPROVED, INCONCLUSIVE, Check, OpChange
from ...core.metrics import BREAKS, LATENCIES, SYNCS, TIME
from ...core.results import Op, Result
from . import edits
from .align import Pair, align, either
from .edits import ModelEdit
from .likeness import signature

_EVENT_FIELDS = ("graph_breaks", "host_syncs", "collective_bytes")
_COUNT_FIELDS = (*_EVENT_FIELDS, "flops", "weight_bytes", "params", "activation_bytes", "elementwise_flops")
_SECONDARY_TOTALS = ("elementwise_flops", "params", "weight_bytes")
_TIERS: dict[str | None, int] = {
    BREAKS.op_field: 0,
    SYNCS.op_field: 0,
    None: 1,
    TIME.op_field: 1,
    "flops": 2,
    "collective_bytes": 2,
    **dict.fromkeys(_SECONDARY_TOTALS, 3),
    "activation_bytes": 4,
}
"""The rank of a check, most important first, by the field of `Op` that explains it. Any other field ranks last."""
_TIME_NOISE = 0.1
_LINE_NOISE = 0.03
"""The relative noise in a line's time. It is low, since a line that is the entire call moves only as much."""
_LIKE_TEXT = 0.6
_PROFILER_NOISE_S = 2e-6
# Fractions of the change in the model's total time.
_EXPLAINED_SHARE = 0.5
"""If the edited ops account for this fraction, no unedited op is blamed."""
_NOTABLE_SHARE = 0.2
GLUE = ("runtime", "unattributed")
Group = list[ModelEdit]


def _function_of(op: Op) -> tuple[str, str, str] | None:
    """The file and the function of a line's row, and whether it runs or waits there."""
    return (op.stack[-1].file, op.stack[-1].function, op.op_type) if op.kind == "python" and op.stack else None


def _by_name(rows: Sequence[Op]) -> dict[tuple[object, int], Op]:
    """Keys rows by name and occurrence. A line goes by its text, since any edit above it shifts its number."""
    named: dict[tuple[object, int], Op] = {}
    taken: Counter[object] = Counter()
    for op in sorted(rows, key=lambda op: op.stack[-1].line if _function_of(op) else 0):
        name = (_function_of(op), op.stack[-1].text) if _function_of(op) else op.name
        named[name, taken[name]] = op
        taken[name] += 1
    return named


def _with_edited_lines_paired(pairs: list[Pair]) -> list[Pair]:
    """Pairs a line that is gone with a new one of the same function that reads much like it, or has its number."""
    gone = [old for old, new in pairs if old and not new and _function_of(old)]
    paired: list[Pair] = []
    for old, new in [pair for pair in pairs if pair[1] or not (pair[0] and _function_of(pair[0]))]:
        if new and not old and (function := _function_of(new)):
            texts = {each.stack[-1].text: each for each in gone if _function_of(each) == function}
            least_s = _NOTABLE_SHARE * (new.time_s or 0)  # A smaller one may only be too small for a row now.
            in_place = [text for text, x in texts.items() if x.source == new.source and (x.time_s or 0) > least_s]
            for text in difflib.get_close_matches(new.stack[-1].text, texts, 1, _LIKE_TEXT) or in_place[:1]:
                gone.remove(old := texts[text])
        paired.append((old, new))
    return paired + [(old, None) for old in gone]


def pair_rows(old: Result, new: Result) -> list[Pair]:
    """Pairs the rows of two results: ops by their order, then the other rows by name."""
    old_rest, new_rest = (_by_name(side.rows[len(side.ops) :]) for side in (old, new))
    rest = [(old_rest.get(name), new_rest.get(name)) for name in new_rest | old_rest]
    return align(old.ops, new.ops) + _with_edited_lines_paired(rest)


def is_edited(change: OpChange) -> bool:
    """Whether the op itself changed. Always False for a line's row, which holds only a time."""
    old, new = change.old, change.new
    if change.op.kind == "python":
        return False
    return old is None or new is None or signature(old) != signature(new) or not edits.is_minor(change)


def _exceeds_noise(change: OpChange, field: str, direction: int) -> bool:
    """Whether the op's time moved in `direction` by more than the profiler's noise plus its spread between profiles."""
    delta, quicker = direction * (change.delta(field) or 0.0), change.old if direction > 0 else change.new
    if quicker is None:
        return delta > 0
    share, floor_s = (_LINE_NOISE, 0.0) if change.op.kind == "python" else (_TIME_NOISE, _PROFILER_NOISE_S)
    return delta > share * (getattr(quicker, field) or 0.0) + quicker.time_spread_s + floor_s


def time_field(checks: Sequence[Check]) -> str:
    """The field of `Op` that explains the time checks. An occasional slow call shows only in the mean."""
    failed = {check.metric for check in checks if check.kind == "baseline" and check.verdict == FAIL}
    return "mean_time_s" if "mean_latency" in failed and failed.isdisjoint(LATENCIES) else TIME.op_field


def _all_changes(old: Result, new: Result) -> list[OpChange]:
    """A change for each row, whether or not it differs. The runtime's own rows count only if both sides have them."""
    changes = []
    for before, after in pair_rows(old, new):
        op = either((before, after))
        if op.kind in ("op", "unused") or (old.profile and new.profile):
            kind: Literal["added", "removed", "changed"] = "added" if not before else "changed" if after else "removed"
            changes.append(OpChange(op.name, op.op_type, kind, before, after))
    return changes


def precedence(check: Check) -> tuple[int, float]:
    """A sort key that puts the most important check first. Among secondary totals, that is the one that moved most."""
    tier = _TIERS.get("activation_bytes" if check.metric == "state_bytes" else check.op_field, len(_TIERS))
    if check.op_field not in _SECONDARY_TOTALS:
        return tier, 0.0
    if check.ratio is None or check.ratio <= 0:
        return tier, -math.inf
    return tier, -round(abs(math.log(check.ratio)), 2)  # Rounded, since parameters and weights move together.


def moved_checks(checks: Sequence[Check]) -> dict[str, Check]:
    """The failed checks, or else the improved ones, most important first, by the `Op` field that explains each."""
    moved = sorted((check for check in checks if check.moved and check.op_field), key=precedence)
    by_field: dict[str, Check] = {}
    for check in [each for each in moved if each.verdict == FAIL] or moved:
        assert check.op_field
        by_field.setdefault(time_field(checks) if check.op_field == TIME.op_field else check.op_field, check)
    return by_field


def moved_fields(checks: Sequence[Check]) -> tuple[list[str], int]:
    """The fields of `moved_checks`, and the direction in which they moved."""
    moved = moved_checks(checks)
    return list(moved), -1 if any(check.verdict == IMPROVED for check in moved.values()) else 1


def total_change(changes: Iterable[OpChange], field: str) -> float:
    """The sum of the known changes in a field of `Op`."""
    return sum(change.delta(field) or 0 for change in changes)


def _changes_of(group: Group) -> list[OpChange]:
    return [change for edit in group for change in edit.changes]


def change_under_load_s(old: Result, new: Result, direction: int) -> float:
    """The total of a service's rows that moved in `direction`. They are per request, unlike a rate or a percentile."""
    deltas = (direction * (change.delta(TIME.op_field) or 0.0) for change in _all_changes(old, new))
    return direction * sum(each for each in deltas if each > 0)


def _time_change_s(old: Result, new: Result, checks: Sequence[Check], has_edits: bool) -> float:
    """The change in total time that the ops have to account for, or 0 if no time check moved."""
    verdicts = (FAIL, IMPROVED) if has_edits else (FAIL, IMPROVED, INCONCLUSIVE)
    timed = [each for each in checks if each.kind == "baseline" and each.op_field == TIME.op_field and each.ratio]
    check = next((each for verdict in verdicts for each in timed if each.verdict == verdict), None)
    if not (check and check.ratio and isinstance(check.baseline, float)):
        return 0.0
    if new.service:
        is_known = check.moved and old.profile and new.profile
        return change_under_load_s(old, new, moved_fields(checks)[1]) if is_known else 0.0
    return min(sum(getattr(op, time_field(checks)) or 0.0 for op in old.rows), check.baseline) * (check.ratio - 1)


def _unedited_time_changes(changes: Iterable[OpChange], field: str, change_s: float) -> list[Group]:
    """Groups by type the unedited ops whose time moved beyond noise. Keeps groups that make up 20% of `change_s`.

    If those explain too little, as when the time is spread over many functions, all lines of Python form one group.
    """
    direction, by_type = 1 if change_s > 0 else -1, defaultdict[object, list[OpChange]](list)
    for change in changes:
        if _exceeds_noise(change, field, direction):
            by_type[change.op_type if change.op.kind == "op" else _function_of(change.op) or change.name].append(change)
    groups = []
    for alike in by_type.values():
        largest = max(alike, key=lambda each: abs(each.delta(field) or 0))
        stands_out = abs(largest.delta(field) or 0) > 2 * abs(total_change(alike, field)) / 3
        groups.append([ModelEdit([each], None, each.op_type) for each in ([largest] if stands_out else alike)])
    groups = [group for group in groups if total_change(_changes_of(group), field) / change_s >= _NOTABLE_SHARE]
    lines = [each for alike in by_type.values() for each in alike if _function_of(each.op)]
    explained = sum(total_change(_changes_of(group), field) for group in groups) / change_s
    if explained <= _EXPLAINED_SHARE < total_change(lines, field) / change_s:
        others = [group for group in groups if not _function_of(group[0].changes[0].op)]
        return [*others, [ModelEdit([each], None, each.op_type) for each in lines]]
    return groups


def _joins_an_edit(lines: Group, groups: Sequence[Group], field: str) -> bool:
    """Adds lines of Python to the edit whose new ops they start, since starting ops is what takes their time."""
    largest = max(_changes_of(lines), key=lambda each: abs(each.delta(field) or 0)).op
    for group in groups if _function_of(largest) else ():
        added = [each for each in _changes_of(group) if each.change == "added"]
        is_theirs = any(frame[:2] == largest.stack[-1][:2] for each in added for frame in each.op.stack)
        if is_theirs and total_change(added, field) > _NOTABLE_SHARE * total_change(_changes_of(lines), field) > 0:
            group += lines
            return True
    return False


def op_diff(old: Result, new: Result, checks: Sequence[Check]) -> tuple[OpChange, ...]:
    """The edited ops, grouped by edit, plus the ops whose time moved if the edits leave the change unexplained."""
    changes, (fields, direction), time = _all_changes(old, new), moved_fields(checks), time_field(checks)
    fields += [field for field in (*_COUNT_FIELDS, time) if field not in fields]  # Time is otherwise a tie-break.

    def rank(members: Sequence[OpChange]) -> list[tuple[bool, float]]:
        return [((delta := total_change(members, field)) * direction > 0, abs(delta)) for field in fields]

    def ranked(groups: Iterable[Group]) -> list[Group]:
        return sorted(groups, key=lambda group: rank(_changes_of(group)), reverse=True)

    own = [each for each in changes if each.op.kind in ("op", "unused")]
    groups = edits.repeats(edits.find(own, new.ops))
    glue = [each for each in changes if each.op.kind in GLUE and is_edited(each)]
    reported = {id(change) for change in (*glue, *(each for group in groups for each in _changes_of(group)))}
    change_s = _time_change_s(old, new, checks, bool(groups))
    edited = [each for each in changes if id(each) in reported]
    # An op whose time is unknown, as in JAX, would leave the blame to the line that called it.
    has_untimed_work = any(each.delta(time) is None and (each.delta("flops") or 0) * change_s > 0 for each in edited)
    if change_s and not has_untimed_work and total_change(edited, time) / change_s < _EXPLAINED_SHARE:
        others = _unedited_time_changes((each for each in changes if id(each) not in reported), time, change_s)
        groups += [each for each in others if not _joins_an_edit(each, groups, time)]
    # Rows that the runtime adds are consequences of an edit, so they are never listed first.
    leading = ranked(group for group in groups if group[0].changes[0].op.kind not in GLUE)[:1]
    groups += [[ModelEdit([change], None, change.op_type)] for change in glue]
    listed: list[OpChange] = []
    for group in (*leading, *ranked(each for each in groups if not any(each is first for first in leading))):
        members = sorted(_changes_of(group), key=lambda each: (each.op.kind != "python", rank([each])), reverse=True)
        title = edits.title([each for each in group if each.kind is not None] or group, members[0])
        reported.update(map(id, members))
        listed += [replace(change, edit=title) for change in members]
    minor = (replace(each, is_minor=True) for each in changes if id(each) not in reported and is_edited(each))
    return (*listed, *minor)


def blames_unedited(old: Result, new: Result, checks: Sequence[Check]) -> bool:
    changes = op_diff(old, new, checks)
    return any(edits.is_minor(change) != change.is_minor or change.op.kind == "python" for change in changes)
