"""The sentence that says what got worse or better, by how much, and why."""

from __future__ import annotations

from typing import NamedTuple

from ..core.checks import FAIL, IMPROVED, Check, Comparison, OpChange
from ..core.metrics import METRICS, TIME
from ..core.units import format_rate, plural, some_of
from ..gate.checks.growth import power_name
from ..gate.diff.changes import GLUE, moved_checks, moved_fields, precedence, total_change
from ..gate.parts import worst
from . import origins
from .causes import edits_of, share_of_change
from .phrases import check_name, parts_of, ratio_text

_MOST = 0.5
"""An edit is named as the cause only if it explains this share of the change."""
_MAX_QUOTED = 60
_PAGE_FAULT_S = 1e-6
"""About what a minor page fault costs, with the clearing of its page."""


class Cause(NamedTuple):
    check: Check | None = None
    text: str = ""
    changes: tuple[OpChange, ...] = ()
    field: str = TIME.op_field
    """The field of `Op` in which `changes` explain the check."""
    clause: str = ""
    """What `text` says of its first op or line, after the name."""


def main_cause(comparison: Comparison) -> Cause:
    """The most important check that one edit explains for the most part, and that edit, in the worst size or phase."""
    comparison = worst(parts_of(comparison)).comparison
    if comparison.op_diff and comparison.op_diff[0].error_added is not None:
        parity = next((check for check in comparison.checks if check.metric == "parity"), None)
        return Cause(parity, comparison.op_diff[0].op.label, comparison.op_diff[:1])
    edits, direction = edits_of(comparison), moved_fields(comparison.checks)[1]
    titles = [title for title, changes in edits.items() if changes[0].op.kind not in GLUE] or list(edits)
    for field, check in moved_checks(comparison.checks).items():
        sizes = {title: direction * total_change(edits[title], field) for title in titles}
        largest = sorted((title for title in sizes if sizes[title] > 0), key=lambda title: -sizes[title])
        # Widening a layer changes two products alike, and neither is most of it.
        is_a_pair = len(largest) > 1 and sizes[largest[1]] > _MOST * sizes[largest[0]]
        for named in filter(None, (largest[:1], largest[: 2 * is_a_pair])):
            rows = {id(x): x for title in named for x in _with_consequences(comparison, edits, title)}
            share = share_of_change(comparison, field, [*rows.values()])
            if share is None or share > _MOST:
                text = " and ".join(_cause_text(comparison, edits, title, direction) for title in named)
                changes = tuple(change for title in named for change in edits[title])
                return Cause(check, text, changes, field, _clause(changes[0], direction))
    field = next(iter(moved_checks(comparison.checks)), TIME.op_field)
    return Cause(changes=tuple(change for title in titles for change in edits[title]), field=field)


def _with_consequences(comparison: Comparison, edits: dict[str, list[OpChange]], title: str) -> list[OpChange]:
    """An edit's rows, with those that the runtime added and those that the same upstream edit resized."""
    origin = origins.reshaping_edit(comparison, edits[title]) or title
    return [
        change
        for other, changes in edits.items()
        if other in (title, origin)
        or changes[0].op.kind in GLUE
        or origins.reshaping_edit(comparison, changes) == origin
        for change in changes
    ]


def _cause_text(comparison: Comparison, edits: dict[str, list[OpChange]], title: str, direction: int) -> str:
    def action(title: str) -> str:
        kinds = {change.change for change in edits[title] if change.op.kind != "python"}
        verb = "adding " if kinds == {"added"} else "removing " if kinds == {"removed"} else ""
        return title if edits[title][0].op.kind != "op" else verb + title

    if (origin := origins.reshaping_edit(comparison, edits[title])) in edits and origin != title:
        return f"{action(origin)}, and so other shapes for {title}"
    if parent := origins.runner(comparison, edits[title]):
        return f"{parent.label} running {title} {'more' if direction > 0 else 'less'} often"
    return action(title) + _clause(edits[title][0], direction)


def _clause(change: OpChange, direction: int) -> str:
    return _calls_text(change, direction) or _allocation_text(change)


def _allocation_text(change: OpChange) -> str:
    """A clause on the garbage collector or on page faults, if either accounts for most of a line's added time."""

    def added(field: str) -> float:
        return float((getattr(change.new, field, 0) or 0) - (getattr(change.old, field, 0) or 0))

    if (least_s := _MOST * added("time_s")) <= 0:
        return ""
    if added("collector_s") > least_s:
        return ", where the garbage collector takes most of the added time"
    faults = int(added("page_faults"))
    return f", with {faults:,} more page faults" if faults * _PAGE_FAULT_S > least_s else ""


def _calls_text(change: OpChange, direction: int) -> str:
    """A clause on how often the op runs, or the line's function is called, if that moved as the check did."""
    if not (change.old and change.new):
        return ""
    was, now = (op.function_calls if op.kind == "python" else op.calls for op in (change.old, change.new))
    if not (was and now and direction * (now - was) > 0):
        return ""
    return f", now {'called' if change.op.kind == 'python' else 'run'} {plural(now, 'time')} instead of {was:,}"


def _after_changes(comparison: Comparison, cause: Cause) -> str:
    """A clause that names what changed, for when no changed line is known to lead to the cause."""
    places = origins.changed_places(comparison.changed_files, cause.changes, cause.field)
    names = [f"{file}:{line}" if line else file for file, line in places]
    is_near = places and any(x.file == places[0][0] for each in cause.changes[:1] for x in origins.frames_of(each.op))
    names[bool(is_near) : bool(is_near)] = comparison.changed_packages
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return f" after a change in {(', ' if more else ' and ').join(names[:2])}{more}" if names else ""


def _from_changed_line(comparison: Comparison, cause: Cause) -> str:
    """The changed line that leads to most of the cause, and then the cause. Empty if no line does."""
    frame, share = origins.changed_line(comparison.changed_files, cause.changes, cause.field)
    if not (frame and cause.check and share > _MOST):
        return ""
    place, leader = f"{frame.file}:{frame.line}", cause.changes[0].op
    code = frame.text if len(frame.text) <= _MAX_QUOTED else f"{frame.text[: _MAX_QUOTED - 3]}..."
    text = f"the changed line {place}, `{code}`" if code else f"the changed line {place}"
    if len(cause.changes) == 1 and leader.kind == "python" and leader.source == place:
        return text + cause.clause
    return f"{text}, which leads to {cause.text}"


def _check_text(check: Check) -> str:
    name, by = check_name(check), ratio_text(check)
    if check.metric == "growth":
        return f"{name} is now {power_name(int(check.current or 0))}"
    if check.kind == "budget" and check.metric == "throughput" and isinstance(check.baseline, float):
        return f"throughput is {by.lstrip('-')} short of {format_rate(check.baseline)}"
    if check.kind == "budget":
        return f"{by.lstrip('+')} over the {name}" if by else f"the {name}"
    if not by and isinstance(check.current, int | float) and check.baseline == 0 and check.metric in METRICS:
        return f"{name} from 0 to {METRICS[check.metric].format(check.current)}"
    word = "improved" if check.verdict == IMPROVED else "changed" if check.metric in ("inputs", "outputs") else "failed"
    return f"{name} {by or word}"


def gains(comparison: Comparison) -> str:
    """A clause on what a change that fails has bought, if anything."""
    improved = sorted((check for check in comparison.checks if check.verdict == IMPROVED), key=precedence)
    if not any(check.verdict == FAIL for check in comparison.checks) or not improved:
        return ""
    times, others = ([each for each in improved if each.is_speed == wanted] for wanted in (True, False))
    return f"; in return, {' and '.join(map(_check_text, times[:1] + others[:1]))}"


def lead(comparison: Comparison) -> str:
    """What got worse or better, by how much, and why: the end of a sentence. Empty if nothing moved."""
    return _change_and_cause(comparison) + gains(comparison)


def _change_and_cause(comparison: Comparison) -> str:
    verdict = FAIL if any(check.verdict == FAIL for check in comparison.checks) else IMPROVED
    worst_part = worst(parts_of(comparison))

    def order(check: Check) -> tuple[object, ...]:
        is_count = check.op_field not in (TIME.op_field, None) or check.metric == "state_bytes"
        return is_count, check.part != worst_part.label, check.kind == "budget", precedence(check)

    moved = sorted((check for check in comparison.checks if check.verdict == verdict), key=order)
    if not moved:
        return ""
    first, *others = moved
    text = _check_text(first) + (f" and {plural(len(others), 'more check')}" if others else "")
    if first.op_field is None and first.metric != "parity":
        return text + _after_changes(comparison, Cause())
    if settings := comparison.changed_settings:
        return f"{text}, after a change of {some_of(settings, 2)}"
    if first.kind == "budget" and not any(check.moved for check in moved):
        field, ops = first.op_field or "", comparison.result_for(first).ops
        top = max(ops, key=lambda op: getattr(op, field) or 0, default=None)
        return f"{text}; the costliest op is {top.label}" if top and getattr(top, field) else text
    cause = main_cause(comparison)
    if not (words := _from_changed_line(comparison, cause)):
        text, words = text + _after_changes(comparison, cause), cause.text
    if cause.check and cause.check.op_field == first.op_field and first.part in ("", cause.check.part):
        return f"{text}, mostly from {words}"
    if cause.check:
        return f"{text}; the change in {check_name(cause.check)} is mostly from {words}"
    return f"{text}, with no one op or line to blame" if first.op_field == TIME.op_field else text
