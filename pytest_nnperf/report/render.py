"""Choosing the view and the format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.checks import Comparison, OpChange, Record
from ..core.errors import NnperfError, suggest
from . import views
from .formats import data, markdown, page, text, timeline, trackers
from .options import FORMATS, VIEWS, Options, parse_options
from .run import Run, overview, run_blocks, to_json
from .summary import summary
from .tables import Block, Text
from .verdict import status, verdict_blocks

_DIFF_ROWS = 25
MAX_COMMENT_BYTES = 60_000
"""GitHub refuses comments over 65,536 characters."""


def _check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise NnperfError(f"Unknown {what} {value!r}. {suggest(value, choices)}")


def render_blocks(
    blocks: Sequence[Block], format: str, options: Options, facts: Mapping[str, Any] | None = None
) -> str:
    """`facts` are further fields for JSON."""
    if format == "json":
        return json.dumps({**(facts or {}), **data.as_data(blocks)}, indent=1) + "\n"
    if format == "html":
        return page.render_blocks("nnperf", blocks)
    if format == "text":
        return text.render(blocks, options.width)
    return markdown.render(blocks) if format == "markdown" else data.render_csv(blocks)


def _filtered(comparison: Comparison, options: Options) -> Comparison:
    """The verdict stands, and its list of changed ops is cut down."""

    def shown(change: OpChange) -> bool:
        new, old = ([op] if op else [] for op in (change.new, change.old))
        return options.accounts_for(change.op) and options.shows(change.op.label, new, old)

    return replace(comparison, op_diff=tuple(filter(shown, comparison.op_diff)))


def _view_blocks(kind: str, comparison: Comparison, options: Options) -> list[Block]:
    result, old = comparison.result, comparison.reference
    if kind == "diff":
        assert old
        title = Text(f"{result.model} {status(comparison).value} against {old.model}", "heading")
        return [
            title,
            *verdict_blocks(_filtered(comparison, options), _DIFF_ROWS if options.top is None else options.top),
        ]
    return summary(result, old, options) if kind == "summary" else views.view(kind, result, old, options)


def view(comparison: Comparison, kind: str, format: str, given: Mapping[str, Any]) -> str:
    """A view of one model or, if there is a reference, of the change between two."""
    options = parse_options(given)
    _check_choice("view", kind, (*VIEWS, "diff") if comparison.reference else VIEWS)
    _check_choice("format", format, FORMATS)
    result, old = options.at_step(comparison.result), comparison.reference and options.at_step(comparison.reference)
    comparison = replace(comparison, result=result, reference=old)
    if format == "trace":
        return timeline.render([("old", old), ("new", result)] if old else [(result.model, result)], options)
    if format == "html":
        record = Record(comparison, nodeid=result.model, outcome="passed" if comparison.passed else "failed")
        return page.render(Run([record]), options, f"{result.model} against {old.model}" if old else result.model)
    facts = None
    if format == "json":
        facts = comparison.to_dict() if old else result.to_dict()
    return render_blocks(_view_blocks(kind, comparison, options), format, options, facts)


def comment(run: Run) -> str:
    """Markdown for a pull request: failures first, and as many of them as fit."""
    for limit, rows in ((40, 12), (20, 10), (10, 8), (5, 6), (2, 4), (1, 2)):
        content = markdown.render(run_blocks(run, limit, rows))
        if len(content.encode()) <= MAX_COMMENT_BYTES:
            break
    return content.encode()[:MAX_COMMENT_BYTES].decode(errors="ignore")


def render_run(run: Run, format: str, options: Options, kind: str | None = None) -> str:
    """The verdicts of a run or, given a kind, that view of each of its models."""
    if format in trackers.RENDERERS:
        return trackers.RENDERERS[format](run)
    _check_choice("format", format, FORMATS)
    if format == "html":
        return page.render(run, options)
    if format == "trace":
        return timeline.render([(record.title, record.comparison.result) for record in run.in_order()], options)
    if kind:
        blocks: list[Block] = []
        for record in run.in_order():
            shown = record.comparison if record.comparison.op_diff else replace(record.comparison, reference=None)
            blocks += [Text(record.title, "heading"), *_view_blocks(kind, shown, options)]
        return render_blocks(blocks, format, options)
    run = replace(
        run, records=[replace(record, comparison=_filtered(record.comparison, options)) for record in run.records]
    )
    if format in ("json", "markdown"):
        return to_json(run) if format == "json" else comment(run)
    return render_blocks([overview(run.in_order())] if format == "csv" else run_blocks(run), format, options)
