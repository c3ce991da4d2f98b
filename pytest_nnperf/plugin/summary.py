"""The plugin's lines in pytest's terminal summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.checks import INCONCLUSIVE, MISSING, PASS, Record
from ..core.units import plural
from ..report.formats import text
from ..report.verdict import accepted_blocks, is_worth_locking_in
from ..report.words import change_text, check_name, figures_line, moved_text


def model_line(record: Record, *, updating: bool) -> str:
    comparison = record.comparison
    moved = moved_text(comparison)
    if updating and record.outcome == "passed":
        replayed = (check for check in comparison.checks if check.is_latency and check.interval)
        moved = ", ".join(f"{check_name(check)} {change_text(check)}" for check in replayed)
    if record.accept and not record.failed and is_worth_locking_in(comparison):
        moved += "; improved: update to lock it in"
    sizes = f"{plural(len(comparison.parts), 'size')}, the largest " if comparison.is_sweep else ""
    line = f"{record.outcome} {record.title}: {sizes}{figures_line(comparison.result)}"
    return f"{line} ({moved})" if moved else line


def _notes(record: Record, *, updating: bool) -> Iterator[str]:
    comparison = record.comparison
    for check in comparison.checks:
        if check.verdict == PASS or not (updating or check.verdict in (MISSING, INCONCLUSIVE)):  # That is a warning.
            yield check.note
    if record.base and (record.base.comparison or updating) and not record.accepted:  # That has shown it.
        yield record.base.note
    yield from (note for note in (*comparison.notes, *comparison.result.notes) if note not in comparison.warnings)


def note_lines(records: Sequence[Record], *, updating: bool) -> Iterator[str]:
    """A line for each distinct note, except those of failed tests, which have shown theirs."""
    titles: dict[str, list[str]] = {}
    for record in records:
        for note in () if record.failed else dict.fromkeys(filter(None, _notes(record, updating=updating))):
            titles.setdefault(note, []).append(record.title)
    for note, (first, *others) in titles.items():
        yield f"note on {first} and {len(others)} more: {note}" if others else f"note on {first}: {note}"


def accepted_lines(records: Sequence[Record], limit: int | None) -> Iterator[str]:
    """The regressions that passing tests have accepted. A failed test has shown its own."""
    for record in records:
        if not record.failed and (blocks := accepted_blocks(record, limit)):
            yield from (*text.render(blocks, None).rstrip().split("\n"), "")
