"""Choosing the view and the format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..core.checks import Judgement, OpChange, Record
from ..core.errors import NnperfError, suggest
from ..core.serial import recast
from . import views
from .formats import data, markdown, page, text, timeline
from .options import FORMATS, VIEWS, Options
from .run import Run, overview, run_blocks, to_json
from .summary import summary
from .tables import Block, Text
from .verdict import status, verdict_blocks

J = TypeVar("J", bound=Judgement)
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


def _filtered(judgement: J, options: Options) -> J:
    """The verdict stands, and its list of changed ops is cut down."""

    def shown(change: OpChange) -> bool:
        new, old = ([op] if op else [] for op in (change.new, change.old))
        return options.accounts_for(change.op) and options.shows(change.op.label, new, old)

    return replace(judgement, op_diff=tuple(filter(shown, judgement.op_diff)))


def _view_blocks(kind: str, judgement: Judgement, options: Options) -> list[Block]:
    result, old = judgement.result, judgement.reference
    if kind == "diff":
        assert old
        title = Text(f"{result.model} {status(judgement)} against {old.model}", "heading")
        return [title, *verdict_blocks(_filtered(judgement, options), 25 if options.top is None else options.top)]
    return summary(result, old, options) if kind == "summary" else views.view(kind, result, old, options)


def render_model(judgement: Judgement, kind: str, format: str, options: Options) -> str:
    """A view of one model or, if there is a reference, of the change between two."""
    _check_choice("view", kind, (*VIEWS, *["diff"] * (judgement.reference is not None)))
    _check_choice("format", format, FORMATS)
    result, old = options.at_step(judgement.result), judgement.reference and options.at_step(judgement.reference)
    judgement = replace(judgement, result=result, reference=old)
    if format == "trace":
        return timeline.render([("old", old), ("new", result)] if old else [(result.model, result)], options)
    if format == "html":
        record = recast(judgement, Record, nodeid=result.model, outcome="passed" if judgement.passed else "failed")
        return page.render(Run([record]), options, f"{result.model} against {old.model}" if old else result.model)
    facts = None
    if format == "json":
        facts = judgement.to_dict() | {"passed": judgement.passed} if old else result.to_dict()
    return render_blocks(_view_blocks(kind, judgement, options), format, options, facts)


def comment(run: Run) -> str:
    """Markdown for a pull request: failures first, and as many of them as fit."""
    for limit, rows in ((40, 12), (20, 10), (10, 8), (5, 6), (2, 4), (1, 2)):
        content = markdown.render(run_blocks(run, limit, rows))
        if len(content.encode()) <= MAX_COMMENT_BYTES:
            break
    return content.encode()[:MAX_COMMENT_BYTES].decode(errors="ignore")


def render_run(run: Run, format: str, options: Options, kind: str | None = None) -> str:
    """The verdicts of a run or, given a kind, that view of each of its models."""
    _check_choice("format", format, FORMATS)
    if format == "html":
        return page.render(run, options)
    if format == "trace":
        return timeline.render([(record.title, record.result) for record in run.in_order()], options)
    if kind:
        blocks: list[Block] = []
        for record in run.in_order():
            shown = record if record.op_diff else replace(record, reference=None)
            blocks += [Text(record.title, "heading"), *_view_blocks(kind, shown, options)]
        return render_blocks(blocks, format, options)
    run = replace(run, records=[_filtered(record, options) for record in run.records])
    if format in ("json", "markdown"):
        return to_json(run) if format == "json" else comment(run)
    return render_blocks([overview(run.in_order())] if format == "csv" else run_blocks(run), format, options)
