"""One self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ...core.checks import PASS, Comparison, Part, Record
from ...core.results import THREAD_POOL, Result
from ...gate.diff.align import either
from ...gate.parts import worst
from .. import charts, op_groups, subject_tables
from ..headline import lead
from ..options import FIGURES, Options
from ..phrases import moved_text, parts_of
from ..summary import advice, headline, totals
from ..tables import Block, Table, Text, printable
from ..verdict import Standing, accepted_line, record_blocks, status
from ..views import View, has_times
from ..whole_run import Run, largest_changes, needs_attention, overview, stale_blocks, tally

_FULL_DETAIL_UP_TO = 20
"""The most models that a page shows in full. Beyond that, one that simply passed lists only its costliest ops."""
_ROWS_PER_PAGE, _MIN_ROWS = 5200, 25
"""The rows shared among each model's longest table. With the others in proportion, a page stays under 5 MB."""
_MAX_BYTES = 5_000_000
_MAX_POINTS, _TOP_OPS = 300, 10
_RUN_ORDER_COLUMNS = {
    "time": ("type", "time", "flops", "bytes", "kernel"),
    "flops": ("type", "flops", "params", "bytes"),
}


@cache
def _template() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("pytest_nnperf.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    environment.tests["table"] = lambda block: isinstance(block, Table)
    return environment.get_template("page.html")


def _cut(table: Table, limit: int) -> Table:
    """Keeps the `limit` rows that changed or cost most, in order. A parent costs at least as much, so it stays."""
    if len(table.rows) <= limit:
        return table

    def size(index: int) -> tuple[bool, float, int]:
        row = table.rows[index]
        return bool(row.get("delta_flops")) and table.name == "graph", row["share"] or 0, -index

    kept = sorted(sorted(range(len(table.rows)), key=size, reverse=True)[:limit])
    footnote = f"The {limit:,} largest of {len(table.rows):,} rows. The JSON report and the nnperf command have all."
    return replace(table, rows=[table.rows[index] for index in kept], footnote=footnote)


def _old_side(comparison: Comparison) -> Result | None:
    """The old side, with its runs in step with the latency check. It has none if that did not compare them."""
    new, old = comparison.result, comparison.reference
    if not (old and old.timing):
        return old
    if any(check.is_speed and check.unmeasured for check in comparison.checks):
        return replace(old, timing=None)
    ratio = next((check.ratio for check in comparison.checks if check.is_latency), None)
    if not (ratio and new.shown_s and old.shown_s):
        return old
    return replace(old, timing=old.timing.scaled(new.shown_s / ratio / old.shown_s))


def _top_tables(view: Table, key: str, lines: set[str]) -> Iterator[Table]:
    """The costliest ops, and apart from them the costliest lines of Python. `lines` has their names."""
    # A line has no time today if it is gone, or is now too quick to have a row.
    ordered = sorted((row for row in view.rows if row[key] or row["name"] not in lines), key=lambda x: -(x[key] or 0))
    for name, what, is_python in (("top", "ops", False), ("top_lines", "lines of Python", True)):
        if rows := [row for row in ordered if (row["name"] in lines) == is_python][:_TOP_OPS]:
            columns = [x for x in view.columns if x.key != "cumulative" and any(r.get(x.key, "") != "" for r in rows)]
            columns = [x for x in columns if not (is_python and x.key in ("type", "shapes", "source"))]
            columns = [replace(x, title="line") if is_python and x.key == "name" else x for x in columns]
            yield Table(name, f"Top {what} by {FIGURES[key].title}", columns, rows)


def _detail(part: Part, options: Options, rows: int) -> dict[str, Any]:
    """The charts and tables of one model, size or phase. `rows` limits the longest table, and the rest scale to it."""
    comparison = replace(part.comparison, reference=_old_side(part.comparison))
    result, old = comparison.result, comparison.reference
    pairs, points = op_groups.accounted_pairs(result, old, options), min(rows, _MAX_POINTS)
    changed = {change.name for change in comparison.op_diff if not change.is_minor}
    figure, bars = charts.flame(result, old, pairs, changed, max(rows // 3, _MIN_ROWS))
    drawn = (charts.latency(comparison), charts.memory(result, old, points), charts.roofline(result, changed, points))
    # The old model's ops have times only if there was something to explain.
    compared = old if comparison.op_diff else None
    own = pairs if compared else [(None, op) for _, op in pairs if op]
    key = "time" if has_times(result, compared) else "flops"
    of_top = replace(options, select=("type", key, "shapes", "source"), order_by=key)
    lines = {op.label for op in map(either, own) if op.kind == "python" and op.op_type != THREAD_POOL}

    def view(kind: str, columns: Sequence[str] = ()) -> Table:
        return View(kind, result, compared, replace(options, select=options.select or columns), own).table()

    tables = [
        *_top_tables(View("graph", result, compared, of_top, own).table(), key, lines),
        replace(totals(result, old), title="Totals"),
        *(replace(each, title="The training step") for each in subject_tables.training_totals(result, compared)),
    ]
    # With no op, these views would only repeat the lines of Python, beside columns of zeros.
    has_ops, tree_rows = bool(result.ops or (compared and compared.ops)), max(rows // 6, _MIN_ROWS)
    if has_ops:
        by_type = view("op")  # The cost goes before the number of ops, so that a phone shows it.
        tables.append(replace(by_type, columns=sorted(by_type.columns, key=lambda x: x.key.endswith("occurrences"))))
    if has_ops and rows > _MIN_ROWS:
        tables += [_cut(view("graph", _RUN_ORDER_COLUMNS[key]), rows), _cut(view("scope"), tree_rows)]
    if rows > _MIN_ROWS and any(op.stack for op in result.rows):
        tables.append(_cut(view("code", () if has_ops else (key,)), tree_rows))
    depth = max((bar.depth for bar in bars), default=0) + 1
    flame = {"figure": figure, "bars": bars, "depth": depth, "diff": bool(old)}
    label = part.label and f"{'At' if part.sizes else 'In'} {part.label}, in detail"
    return {"label": label, "flame": flame, "charts": [chart for chart in drawn if chart], "tables": tables}


def _overall(comparison: Comparison) -> list[Any]:
    """The blocks that follow the verdict. A nested list is a row of charts."""
    if comparison.is_sweep:
        return [subject_tables.growth_line(comparison), charts.against_size(comparison)]
    if comparison.parts:
        phases = replace(subject_tables.phases_table(comparison), title="The phases of the generation")
        rates = map(Text, subject_tables.phase_rates(comparison))
        return [phases, *rates, *subject_tables.generation_advice(comparison)]
    return [*subject_tables.service_cost(comparison.result, comparison.reference), *advice(comparison.result)]


def _parts(comparison: Comparison) -> Sequence[Part]:
    return [worst(comparison.parts)] if comparison.is_sweep else parts_of(comparison)


def _explained(record: Record) -> Comparison:
    """The comparison that a card explains. For an accepted regression, that is the one with the merge base."""
    has_accepted = record.accepted and record.comparison.passed and record.base
    return (record.base.comparison if has_accepted and record.base else None) or record.comparison


def _section(record: Record, options: Options, rows: int, is_open: bool) -> dict[str, Any]:
    comparison = record.comparison
    checks_decided = comparison.checks and (record.outcome == "passed" or not comparison.passed)
    state = status(comparison).value if checks_decided else record.outcome
    is_good = record.outcome == "passed" and (state == Standing.IMPROVED.value or not needs_attention(record))
    sentence, limit = lead(explained := _explained(record)), max(rows // 6, _MIN_ROWS)
    blocks = record_blocks(record, limit, in_full=is_open)
    if not sentence:  # The test's own failure becomes the lead sentence, so it is not repeated.
        blocks = [each for each in blocks if each != Text(record.own_failure)]
    commands = [each for each in blocks if isinstance(each, Text) and each.kind == "command"]
    return {
        "title": record.title,
        "status": "accepted" if record.accepted and comparison.passed else state,
        "style": "fail" if record.failed else "pass" if is_good and not record.accepted else "look",
        "has_verdict": bool(comparison.checks) or record.outcome != "passed",
        "open": is_open,
        "lead": f"{sentence}." if sentence else record.own_failure,
        "headline": headline(comparison.result, is_sweep=comparison.is_sweep),
        "blocks": [*commands, *(each for each in blocks if each not in commands), *_overall(comparison)],
        "details": [_detail(part, options, rows) for part in _parts(explained)],
    }


def _checks_text(record: Record) -> str:
    """The lead sentence, and the name of every check that did not pass, so that a search finds each."""
    comparison = _explained(record)
    if not (sentence := lead(comparison)):
        return moved_text(record.comparison)
    moved = [check for check in comparison.checks if check.verdict != PASS]
    return f"{sentence}. Checks: {moved_text(comparison, moved, with_figures=False)}" if moved[1:] else sentence


def render_blocks(title: str, blocks: Sequence[Block], sections: Sequence[dict[str, Any]] = ()) -> str:
    return str(_template().render(title=title, blocks=blocks, sections=sections, geometry=charts))


def _row_limits(records: Sequence[Record], opened: Sequence[bool]) -> list[int]:
    """The row limits to try for an expanded model: with the rows that small models leave unused, then an even share."""
    sizes = [[len(part.comparison.result.rows) for part in _parts(record.comparison)] for record in records]
    shares = sum(len(parts) * (10 if is_open else 1) for parts, is_open in zip(sizes, opened, strict=True))
    even = max(10 * _ROWS_PER_PAGE // (shares or 1), _MIN_ROWS + 1)
    shown = [size for parts, is_open in zip(sizes, opened, strict=True) if is_open for size in parts]
    spare = _ROWS_PER_PAGE - sum(size for size in shown if size <= even)
    generous = spare // max(sum(size > even for size in shown), 1)
    return [generous, even] if generous > even else [even]


def render(run: Run, options: Options, title: str | None = None) -> str:
    """Renders a run as a page. With a title, the page shows one model and has no overview."""
    records = run.in_order()
    opened = [len(records) <= _FULL_DETAIL_UP_TO or needs_attention(record) for record in records]
    blocks: list[Block] = [*map(Text, run.problems), *(Text(accepted_line(each)) for each in records if each.accepted)]
    blocks += largest_changes(records)
    blocks += [overview(records, None, run.errors, _checks_text)] if (records or run.errors) and title is None else []
    blocks += [*run.coverage_tables(), *stale_blocks(run.stale)]
    for rows in _row_limits(records, opened):
        sections = [
            _section(record, options, rows if is_open else _MIN_ROWS, is_open)
            for record, is_open in zip(records, opened, strict=True)
        ]
        content = render_blocks(title or tally(run), blocks, sections)
        if len(content.encode()) <= _MAX_BYTES:
            break
    return content
