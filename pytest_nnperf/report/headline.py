"""The sentence that says what got worse or better, by how much, and why."""

from __future__ import annotations

from ..core.checks import FAIL, IMPROVED, Check, Comparison, OpChange, Part
from ..core.metrics import METRICS, TIME
from ..core.units import format_change, format_rate, plural, some_of
from ..gate.checks.growth import power_name
from ..gate.diff.changes import GLUE, moved_checks, moved_fields, precedence
from ..gate.parts import worst
from . import origins
from .diff import edits_of, share_of_change
from .words import check_name

_MOST = 0.5
"""An edit is named as the cause only if it explains this share of the change."""


def main_cause(comparison: Comparison) -> tuple[Check | None, str]:
    """The most important check that one edit explains for the most part, and words for that edit."""
    if comparison.op_diff and comparison.op_diff[0].error_added is not None:
        parity = next((check for check in comparison.checks if check.metric == "parity"), None)
        return parity, comparison.op_diff[0].op.label
    edits, direction = edits_of(comparison), moved_fields(comparison.checks)[1]
    titles = [title for title, changes in edits.items() if changes[0].op.kind not in GLUE] or list(edits)
    for field, check in moved_checks(comparison.checks).items():
        sizes = {title: direction * sum(change.delta(field) or 0 for change in edits[title]) for title in titles}
        largest = sorted((title for title in sizes if sizes[title] > 0), key=lambda title: -sizes[title])
        # Widening a layer changes two products alike, and neither is most of it.
        is_a_pair = len(largest) > 1 and sizes[largest[1]] > _MOST * sizes[largest[0]]
        for named in filter(None, (largest[:1], largest[: 2 * is_a_pair])):
            rows = {id(x): x for title in named for x in _with_consequences(comparison, edits, title)}
            share = share_of_change(comparison, field, [*rows.values()])
            if share is None or share > _MOST:
                return check, " and ".join(_cause_text(comparison, edits, title, direction) for title in named)
    return None, ""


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
    def told(title: str) -> str:
        kinds = {change.change for change in edits[title] if change.op.kind != "python"}
        verb = "adding " if kinds == {"added"} else "removing " if kinds == {"removed"} else ""
        return title if edits[title][0].op.kind != "op" else verb + title

    if (origin := origins.reshaping_edit(comparison, edits[title])) in edits and origin != title:
        return f"{told(origin)}, and so other shapes for {title}"
    if parent := origins.runner(comparison, edits[title]):
        return f"{parent.label} running {title} {'more' if direction > 0 else 'less'} often"
    return told(title)


def _told(check: Check) -> str:
    name, by = check_name(check), format_change(check.ratio) if check.ratio else ""
    if check.metric == "growth":
        return f"{name} is now {power_name(int(check.current or 0))}"
    if check.kind == "budget" and check.metric == "throughput" and isinstance(check.baseline, float):
        return f"throughput is {by.lstrip('-')} short of {format_rate(check.baseline)}"
    if check.kind == "budget":
        return f"{by.lstrip('+')} over the {name}" if by else f"the {name}"
    if not by and isinstance(check.current, int | float) and check.baseline == 0 and check.metric in METRICS:
        return f"{name} from 0 to {METRICS[check.metric].format(check.current)}"
    return f"{name} {by}" if by else f"{name} {'changed' if check.metric in ('inputs', 'outputs') else 'failed'}"


def gains(comparison: Comparison) -> str:
    """A clause on what a change that fails has bought, if anything."""
    improved = sorted((check for check in comparison.checks if check.verdict == IMPROVED), key=precedence)
    if not any(check.verdict == FAIL for check in comparison.checks) or not improved:
        return ""
    times, others = ([each for each in improved if each.is_speed == wanted] for wanted in (True, False))
    return f"; in return, {' and '.join(map(_told, times[:1] + others[:1]))}"


def lead(comparison: Comparison) -> str:
    """What got worse or better, by how much, and why: the end of a sentence. Empty if nothing moved."""
    return _change_and_cause(comparison) + gains(comparison)


def _change_and_cause(comparison: Comparison) -> str:
    verdict = FAIL if any(check.verdict == FAIL for check in comparison.checks) else IMPROVED
    worst_part = worst(comparison.parts) if comparison.parts else Part("", comparison)

    def order(check: Check) -> tuple[object, ...]:
        is_count = check.op_field not in (TIME.op_field, None) or check.metric == "state_bytes"
        return is_count, check.part != worst_part.label, check.kind == "budget", precedence(check)

    moved = sorted((check for check in comparison.checks if check.verdict == verdict), key=order)
    if not moved:
        return ""
    first, *others = moved
    text = _told(first) + (f" and {plural(len(others), 'more check')}" if others else "")
    if first.op_field is None and first.metric != "parity":
        return text
    if settings := comparison.changed_settings:
        return f"{text}, after a change of {some_of(settings, 2)}"
    if first.kind == "budget" and not any(check.moved for check in moved):
        field, ops = first.op_field or "", comparison.result_for(first).ops
        top = max(ops, key=lambda op: getattr(op, field) or 0, default=None)
        return f"{text}; the costliest op is {top.label}" if top and getattr(top, field) else text
    explained, cause = main_cause(worst_part.comparison)
    if explained and explained.op_field == first.op_field and first.part in ("", explained.part):
        return f"{text}, mostly from {cause}"
    if explained:
        return f"{text}; the change in {check_name(explained)} is mostly from {cause}"
    return f"{text}, with no one op to blame" if first.op_field == TIME.op_field else text
