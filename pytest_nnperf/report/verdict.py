"""What the gate says about one model: its checks, the ops to blame, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Check, Comparison, Part, Record
from ..core.metrics import METRICS, PROCESS_METRICS, TIME
from ..core.results import Result
from ..core.units import format_rough_seconds, plural
from ..gate.checks.growth import power_name
from ..gate.parts import worst
from . import subject_tables
from .causes import causes_of_failures, device_memory_table, edit_blocks, error_table, op_tables
from .headline import gains, lead, main_cause
from .phrases import (
    FEW_SAMPLES,
    change_text,
    check_name,
    clock_note,
    has_counts,
    is_count,
    metric_name,
    needless_remarks,
    notes_of,
    parts_of,
    ratio_text,
    shown_figures,
    verdict_word,
)
from .tables import Block, Column, Row, Table, Text
from .views import caveats

_WORTHWHILE_GAIN = 0.05
_PASSING_GAINS = ("startup", "compile_time", "mean_latency", "drift", "elementwise_flops", "peak_activation_bytes")


def _amount(check: Check, value: float | str | None) -> str:
    if check.metric == "growth" and isinstance(value, int):
        return power_name(value)
    if value is None or isinstance(value, str):
        return "-" if value is None else "see below"
    if check.metric == "finite":
        return plural(int(value), "output")
    if check.metric in FEW_SAMPLES and check.kind == "baseline":
        return format_rough_seconds(value)
    return METRICS[check.metric].format(value) if check.metric in METRICS else str(value)


def _allowed(check: Check) -> str:
    """The tolerance or, where that allows more, the metric's floor."""
    if check.tolerance is None:
        return ""
    metric = METRICS.get(check.metric)
    old = 0 if check.baseline is None and check.metric == "leak_bytes" else check.baseline
    if metric and isinstance(old, int | float) and metric.floor > abs(old) * check.tolerance:
        return f"+{metric.format(metric.floor)}"
    return f"{'-' if metric and metric.higher_is_better else '+'}{check.tolerance * 100:.4g}%"


def _is_only_a_note(check: Check) -> bool:
    """Whether it passes though it is beyond its tolerance, for the reason in its note."""
    if check.verdict != PASS or not check.note:
        return False
    return check.ratio is not None and check.tolerance is not None and check.ratio > 1 + check.tolerance


def _passed_line(checks: Sequence[Check]) -> str:
    """The line that names what passed. A metric that passed in only some sizes or phases is left to the table."""
    others = {check.metric for check in checks if check.verdict != PASS}
    passed = [x for x in checks if x.verdict == PASS and (x.metric not in others or x.kind == "budget")]
    names = (f"{check_name(x)} {ratio_text(x)}".strip() if x.is_speed else metric_name(x) for x in passed)
    return f"Passed: {', '.join(dict.fromkeys(names))}." if passed else ""


def _counts_nothing(check: Check, result: Result) -> bool:
    return is_count(check) and (check.kind, check.verdict) == ("baseline", PASS) and not has_counts(result)


def _checks_blocks(comparison: Comparison, checks: Sequence[Check], *, in_full: bool) -> list[Block]:
    """The table of checks. Those that passed share one line, unless `in_full`."""
    checks = [check for check in checks if not _counts_nothing(check, comparison.result_for(check))]
    listed = checks if in_full else [check for check in checks if check.verdict != PASS]
    single = () if comparison.result.service else listed
    timed = next((check for check in single if check.op_field == TIME.op_field and check.kind == "baseline"), None)
    lines = ["" if in_full else _passed_line(checks), clock_note(comparison.result_for(timed)) if timed else ""]
    if timed and timed.metric != "per_token" and any(check.metric == "per_token" for check in listed):
        lines.append("per_token is a mean.")
    if not listed:
        return [Text(line) for line in lines if line]
    return [replace(_checks_table(comparison, listed), footnote=" ".join(filter(None, lines)))]


def _checks_table(comparison: Comparison, checks: Sequence[Check]) -> Table:
    rows: list[Row] = []
    for check in checks:
        before, after = (_amount(check, each) for each in shown_figures(check, comparison.result_for(check)))
        if before == after and check.verdict == FAIL and is_count(check) and check.ratio:  # Rounding hides the breach.
            before, after = f"{check.baseline:,}", f"{check.current:,}"
        word = "note" if _is_only_a_note(check) else verdict_word(check)
        rows.append({
            "name": check_name(check),
            "baseline": before,
            "current": after,
            "change": change_text(check),
            "allowed": _allowed(check),
            "verdict": word.upper() if check in comparison.failures else word,
            "raw": {
                "baseline": check.baseline, "current": check.current, "allowed": check.tolerance,
                "change": None if check.ratio is None else check.ratio - 1, "verdict": check.verdict,
            },
        })  # fmt: skip
    kinds = {check.kind for check in checks}
    columns = [
        Column("name", "check"),
        Column("baseline", kinds.pop() if len(kinds) == 1 else "against", numeric=True),
        Column("current", "current", numeric=True),
        Column("change", "change"),
        Column("allowed", "allowed"),
        Column("verdict", ""),
    ]
    return Table("checks", "", columns, rows)


class Standing(Enum):
    """The outcome in a few words, most severe first."""

    REGRESSED = "regressed"
    OVER_BUDGET = "is over budget"
    MISSING = "has no usable baseline"
    UNMEASURED = "was not compared"
    INCONCLUSIVE = "is inconclusive"
    IMPROVED = "improved"
    PASSED = "passed"


def status(comparison: Comparison) -> Standing:
    def of(check: Check) -> Standing:
        if check.verdict == FAIL:
            return Standing.REGRESSED if check.kind == "baseline" else Standing.OVER_BUDGET
        others = {MISSING: Standing.MISSING, INCONCLUSIVE: Standing.INCONCLUSIVE, IMPROVED: Standing.IMPROVED}
        return Standing.UNMEASURED if check.unmeasured else others.get(check.verdict, Standing.PASSED)

    standings = set(map(of, comparison.failures or comparison.checks))
    return next((standing for standing in Standing if standing in standings), Standing.PASSED)


def _needs_a_reference(check: Check) -> bool:
    """Whether it lacks the real old model, which no update would give it."""
    return check.metric == "parity" and check.verdict == MISSING


def _in_the_table(comparison: Comparison) -> tuple[Check, ...]:
    """The checks to list. A sweep has a table of its own, so only those of its worst size are among them."""
    parts = parts_of(comparison)
    unrecorded = {part.label for part in parts if not part.comparison.reference}
    checks = [each for each in comparison.checks if not (each.verdict == MISSING and each.part in unrecorded)]
    if comparison.is_sweep:
        sizes, shown = {part.label for part in parts}, worst(parts).label
        checks = [each for each in checks if each.part not in sizes or (each.part == shown and each.verdict != PASS)]
    return tuple(checks)


def _to_explain(comparison: Comparison) -> list[Part]:
    """The size or phase that did worst, and the other phase if it failed for another cause."""
    if not comparison.parts:
        return [Part("", comparison)]
    first = worst(comparison.parts)

    def is_news(part: Part) -> bool:
        has_failed = any(each.metric not in PROCESS_METRICS for each in part.comparison.failures)
        return has_failed and main_cause(part.comparison).text != main_cause(first.comparison).text

    others = [each for each in comparison.parts if each is not first and not each.sizes and is_news(each)]
    over_budget = tuple(check for check in comparison.failures if check.kind == "budget" and not check.part)
    return [first, *others, *([Part("", Comparison(comparison.result, checks=over_budget))] if over_budget else [])]


def _explanation(comparison: Comparison, limit: int | None, hint: str, in_full: bool) -> Iterator[Block]:
    yield from error_table(comparison, limit, hint)
    yield from device_memory_table(comparison, limit)
    yield from edit_blocks(comparison, limit, hint)
    if any(check.moved and check.op_field in ("time_s", "flops") for check in comparison.checks):
        yield from subject_tables.training_totals(comparison.result, comparison.reference)
    yield from op_tables(comparison, limit, hint) if in_full else ()
    yield from causes_of_failures(comparison, limit)


def with_lead(words: str, comparison: Comparison) -> Text:
    return Text(f"{words}: {sentence}." if (sentence := lead(comparison)) else words, "heading")


def verdict_blocks(
    comparison: Comparison, limit: int | None = 12, hint: str = "", accept: str = "", *, in_full: bool = False
) -> list[Block]:
    """A verdict in full. `limit` bounds each table's rows, and `accept` is the command that would record the state.

    With no limit, or `in_full`, each check that passed and each op that changed has a row too.
    """
    checks, in_full = comparison.checks, in_full or limit is None
    blocks: list[Block] = [subject_tables.sizes_table(comparison)] if comparison.is_sweep else []
    blocks += _checks_blocks(comparison, _in_the_table(comparison), in_full=in_full)
    notes = dict.fromkeys([*notes_of(checks, with_standing=in_full), *comparison.notes])
    blocks += map(Text, notes)
    for part in _to_explain(comparison):
        for block in _explanation(part.comparison, limit, hint, in_full):
            if part.label and isinstance(block, Table):
                where = f"{'At' if part.sizes else 'In'} {part.label}"
                block = replace(block, title=f"{where}: {block.title[:1].lower()}{block.title[1:]}")
            blocks.append(block)
    left_out = {*notes, *(() if in_full else needless_remarks(comparison))}
    blocks += [note for note in caveats(comparison.result) if note.text not in left_out]
    verdicts = {check.verdict for check in checks if check.kind == "baseline" and not _needs_a_reference(check)}
    leads = {
        "Intended? Accept it with:": FAIL in verdicts,
        "Record it with:": MISSING in verdicts and "--nnperf-update" in accept,
        "To accept it without measuring it:": any(check.unmeasured for check in comparison.failures),
        "Improved: update to lock it in:": is_worth_locking_in(comparison) and "--nnperf-update" in accept,
    }
    words = next((words for words, applies in leads.items() if applies), None)
    return [*blocks, Text(accept, "command", words)] if accept and words else blocks


def is_worth_locking_in(comparison: Comparison) -> bool:
    """Whether to advise an update. Not for a small gain, nor for one in a proxy or in a noisy figure."""
    gains = [check for check in comparison.checks if check.verdict == IMPROVED]
    if IMPROVED in comparison.fail_on:
        return bool(gains)
    return any(each.metric not in _PASSING_GAINS and abs((each.ratio or 0) - 1) >= _WORTHWHILE_GAIN for each in gains)


def accepted_line(record: Record) -> str:
    assert record.base
    in_return = gains(record.base.comparison) if record.base.comparison else ""
    changes = (" ".join(filter(None, (check_name(check), change_text(check)))) for check in record.accepted)
    return f"{record.title} has accepted a regression since {record.base.revision}: {', '.join(changes)}{in_return}"


def accepted_blocks(record: Record, limit: int | None, hint: str = "") -> list[Block]:
    """What the pull request has accepted since the merge base, with the ops to blame."""
    base = record.base
    if not (base and base.comparison and record.accepted):
        return []
    moved = replace(base.comparison, checks=tuple(each for each in base.comparison.checks if each.verdict != PASS))
    names = {*map(check_name, record.accepted), *(check.part for check in record.accepted)}

    def as_accepted(block: Block) -> Block:
        if not (isinstance(block, Table) and block.name in ("checks", "sizes")):
            return block
        rows = [{**row, "verdict": "accepted"} if row["name"] in names else row for row in block.rows]
        return replace(block, rows=rows)

    blocks: list[Block] = [Text(accepted_line(record), "heading"), *([Text(base.note)] if base.note else [])]
    blocks += map(as_accepted, verdict_blocks(moved, limit, hint))
    if "accepted" in record.comparison.fail_on:
        blocks.append(Text("That fails, since fail_on has 'accepted'. Undo it, or name a later revision in `against`."))
    return blocks


def record_blocks(record: Record, limit: int | None, hint: str = "", *, in_full: bool = False) -> list[Block]:
    """A test's own verdict and what it has accepted. The verdict comes first if it is a failure."""
    own = verdict_blocks(record.comparison, limit, hint, record.accept, in_full=in_full)
    if not (accepted := accepted_blocks(record, limit, hint)):
        return [Text(record.base.note), *own] if record.base and record.base.note else own
    if record.base and record.against == record.base.revision and record.comparison.passed:
        return accepted
    own = [each for each in own if not (isinstance(each, Text) and each in accepted)]
    if record.comparison.passed:
        return [*accepted, Text(f"Against {record.against}", "heading"), *own]
    return [*own, *accepted]


def heading(record: Record) -> Text:
    name = record.title.partition("::")[2] or record.title
    outcome = status(record.comparison)
    if outcome is Standing.MISSING and record.comparison.has_reference:
        return Text(f"{name} could not be fully checked against {record.against}", "heading")
    if record.against and outcome not in (Standing.OVER_BUDGET, Standing.MISSING):
        return with_lead(f"{name} {outcome.value} against {record.against}", record.comparison)
    return with_lead(f"{name} {outcome.value}", record.comparison)
