"""One self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ...core.checks import Comparison, Part, Record
from ...gate.parts import worst
from .. import charts, generation, grouping, sweep
from ..options import Options
from ..run import Run, needs_a_look, overview, stale_blocks, tally
from ..summary import advice, headline, totals
from ..tables import Block, Table, Text, printable
from ..verdict import accepted_line, record_blocks, status
from ..views import View

_FULL_DETAIL_UP_TO = 20
"""In a larger run, tests that simply passed list their costliest ops only."""


@cache
def _template() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("pytest_nnperf.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    environment.tests["table"] = lambda block: isinstance(block, Table)
    return environment.get_template("page.html")


def _detail(label: str, comparison: Comparison, options: Options, in_full: bool) -> dict[str, Any]:
    """The pictures and tables of one model, size or phase."""
    result, old = comparison.result, comparison.reference
    pairs = grouping.accounted_pairs(result, old, options)
    figure, bars = charts.flame(result, old, pairs)
    changed = {change.name for change in comparison.op_diff if change.new}
    drawn = (charts.latency(result, old), charts.memory(result, old), charts.roofline(result, changed))
    # The old model's ops have times only if there was something to explain.
    compared = old if comparison.op_diff else None
    own = pairs if compared else [(None, op) for _, op in pairs if op]
    kinds = ["op", "graph"]
    if in_full:
        kinds += ["scope", "code"] if any(op.stack for op in result.rows) else ["scope"]
    listed = options if in_full else replace(options, top=25, order_by="time" if result.profile else "flops")
    return {
        "label": label,
        "flame": {
            "figure": figure,
            "bars": bars,
            "depth": max((bar.depth for bar in bars), default=0) + 1,
            "diff": bool(old),
        },
        "charts": [chart for chart in drawn if chart],
        "tables": [
            replace(totals(result, old), title="Totals"),
            *(View(kind, result, compared, listed, own).table() for kind in kinds),
        ],
    }


def _overall(comparison: Comparison) -> list[Any]:
    """What follows the verdict. A list stands for a row of charts."""
    if comparison.is_sweep:
        return [sweep.growth_line(comparison), charts.against_size(comparison)]
    if comparison.parts:
        rates = map(Text, generation.rates(comparison))
        return [generation.phases_table(comparison), *rates, *generation.advice(comparison)]
    return [Text(f"Advice: {line}") for line in advice(comparison.result)]


def _section(record: Record, options: Options, in_full: bool) -> dict[str, Any]:
    comparison = record.comparison
    checks_decided = comparison.checks and (record.outcome == "passed" or not comparison.passed)
    state = status(comparison).value if checks_decided else record.outcome
    parts = [worst(comparison.parts)] if comparison.is_sweep else comparison.parts or [Part("", comparison)]
    return {
        "title": record.title,
        "status": "accepted" if record.accepted and comparison.passed else state,
        "style": "fail" if record.failed else "look" if needs_a_look(record) else "pass",
        "has_verdict": bool(comparison.checks) or record.outcome != "passed",
        "open": in_full,
        "headline": headline(comparison.result),
        "blocks": [*record_blocks(record, None), *_overall(comparison)],
        "details": [_detail(part.label, part.comparison, options, in_full) for part in parts],
    }


def render_blocks(title: str, blocks: Sequence[Block], sections: Sequence[dict[str, Any]] = ()) -> str:
    return str(_template().render(title=title, blocks=blocks, sections=sections, geometry=charts))


def render(run: Run, options: Options, title: str | None = None) -> str:
    """With a title, the page is of one model and has no overview."""
    records = run.in_order()
    few = len(records) <= _FULL_DETAIL_UP_TO
    sections = [_section(record, options, few or needs_a_look(record)) for record in records]
    blocks: list[Block] = [*run.trouble(), *(Text(accepted_line(each)) for each in records if each.accepted)]
    blocks += [overview(records)] if records and title is None else []
    return render_blocks(title or tally(run), [*blocks, *run.comings_and_goings(), *stale_blocks(run.stale)], sections)
