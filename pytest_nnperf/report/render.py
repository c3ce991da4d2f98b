"""Choosing the view and the format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.checks import Comparison, OpChange, Part, Record
from ..core.errors import NnperfError, suggest
from ..core.results import DECODE, PREFILL, Result
from . import views
from .formats import data, markdown, page, text, timeline
from .options import FORMATS, VIEWS, Options, parse_options
from .summary import summary, summary_of_parts
from .tables import Block, Table, Text
from .verdict import status, verdict_blocks, with_lead
from .whole_run import Run, overview, run_blocks, to_json

_DIFF_ROWS = 25
MAX_COMMENT_BYTES = 60_000
"""GitHub refuses comments over 65,536 characters."""


def _check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise NnperfError(f"Unknown {what} {value!r}. {suggest(value, choices)}")


def render_blocks(
    blocks: Sequence[Block], format: str, options: Options, facts: Mapping[str, Any] | None = None
) -> str:
    """Renders tables and text. `facts` are further fields for JSON."""
    if format == "json":
        return json.dumps({**(facts or {}), **data.as_data(blocks)}, indent=1) + "\n"
    if format == "html":
        return page.render_blocks("nnperf", blocks)
    if format == "text":
        return text.render(blocks, options.width)
    return markdown.render(blocks) if format == "markdown" else data.render_csv(blocks)


def _filtered(comparison: Comparison, options: Options) -> Comparison:
    """The comparison with only those changed ops that the options show."""

    def shown(change: OpChange) -> bool:
        new, old = ([op] if op else [] for op in (change.new, change.old))
        return options.accounts_for(change.op) and options.shows(change.op.label, new, old)

    parts = tuple(replace(part, comparison=_filtered(part.comparison, options)) for part in comparison.parts)
    return replace(comparison, op_diff=tuple(filter(shown, comparison.op_diff)), parts=parts)


def _old_name(comparison: Comparison) -> str | None:
    sides = (each.reference for each in (comparison, *(part.comparison for part in comparison.parts)))
    return next((side.model for side in sides if side), None)


def _at_step(comparison: Comparison, options: Options) -> Comparison:
    if comparison.parts:
        parts = (replace(part, comparison=_at_step(part.comparison, options)) for part in comparison.parts)
        return replace(comparison, parts=tuple(parts))
    old = comparison.reference and options.at_step(comparison.reference)
    return replace(comparison, result=options.at_step(comparison.result), reference=old)


def _tracks(comparison: Comparison) -> list[tuple[str, Result]]:
    if comparison.parts:
        return [(f"{each.label}, {name}", side) for each in comparison.parts for name, side in _tracks(each.comparison)]
    result, old = comparison.result, comparison.reference
    return [("old", old), ("new", result)] if old else [(result.model, result)]


def _view_blocks(kind: str, comparison: Comparison, options: Options, *, in_full: bool = False) -> list[Block]:
    result, old = comparison.result, comparison.reference
    if kind == "diff":
        title = with_lead(f"{result.model} {status(comparison).value} against {_old_name(comparison)}", comparison)
        limit = _DIFF_ROWS if options.top is None else options.top
        in_full = in_full or options.top is not None
        hint = " (--top lists them)" if options.top is None else ""
        return [title, *verdict_blocks(_filtered(comparison, options), limit, hint, in_full=in_full)]
    if comparison.parts and kind == "summary":
        return summary_of_parts(comparison, options)
    if comparison.parts:
        blocks: list[Block] = []
        for part in comparison.parts:
            blocks += [Text(part.label, "heading"), *_view_blocks(kind, part.comparison, options)]
        return blocks
    return summary(result, old, options) if kind == "summary" else views.view(kind, result, old, options)


def _as_comparison(result: Result) -> Comparison:
    phases = ((PREFILL, result.prefill), (DECODE, result.decode))
    return Comparison(result, parts=tuple(Part(label, Comparison(phase)) for label, phase in phases if phase))


def view(shown: Comparison | Result, kind: str, format: str, given: Mapping[str, Any]) -> str:
    """A view of one model or, if there is a reference, of the change between two."""
    comparison = shown if isinstance(shown, Comparison) else _as_comparison(shown)
    options = parse_options(given)
    _check_choice("view", kind, (*VIEWS, "diff") if comparison.has_reference else VIEWS)
    _check_choice("format", format, FORMATS)
    comparison = _at_step(comparison, options)
    result, old = comparison.result, _old_name(comparison)
    if format == "trace":
        return timeline.render(_tracks(comparison), options)
    if format == "html":
        record = Record(comparison, nodeid=result.model, outcome="passed" if comparison.passed else "failed")
        return page.render(Run([record]), options, f"{result.model} against {old}" if old else result.model)
    facts = None
    if format == "json":
        facts = comparison.to_dict() if old or comparison.is_sweep else result.to_dict()
    is_data = format in ("json", "csv")
    blocks = _view_blocks(kind, comparison, options, in_full=is_data)
    blocks = [each for each in blocks if not (is_data and isinstance(each, Table) and each.name == "edits")]
    return render_blocks(blocks, format, options, facts)


def comment(run: Run) -> str:
    """Markdown for a pull request: failures first, and as many of them as fit."""
    for limit, rows in ((40, 12), (20, 10), (10, 8), (5, 6), (2, 4), (1, 2)):
        content = markdown.render(run_blocks(run, limit, rows))
        if len(content.encode()) <= MAX_COMMENT_BYTES:
            break
    return content.encode()[:MAX_COMMENT_BYTES].decode(errors="ignore")


def render_run(run: Run, format: str, options: Options, kind: str | None = None) -> str:
    """The verdicts of a run or, given a kind, that view of each of its models."""
    if format in data.TRACKERS:
        return data.TRACKERS[format](run)
    _check_choice("format", format, FORMATS)
    if format == "html":
        return page.render(run, options)
    if format == "trace":
        return timeline.render([each for record in run.in_order() for each in record.results().items()], options)
    if kind:
        blocks: list[Block] = []
        for record in run.in_order():
            shown = record.comparison if record.comparison.op_diff else replace(record.comparison, reference=None)
            blocks += [Text(record.title, "heading"), *_view_blocks(kind, shown, options)]
        return render_blocks(blocks, format, options)
    run = replace(run, records=[replace(x, comparison=_filtered(x.comparison, options)) for x in run.records])
    if format in ("json", "markdown"):
        return to_json(run) if format == "json" else comment(run)
    return render_blocks([overview(run.in_order())] if format == "csv" else run_blocks(run), format, options)
