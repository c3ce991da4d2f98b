"""The plugin's lines in pytest's terminal summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..core.checks import IMPROVED, MISSING, PASS, Record
from ..report.verdict import figures_line, moved_text


def model_line(record: Record, *, updating: bool) -> str:
    comparison = record.comparison
    moved = "" if updating and record.outcome == "passed" else moved_text(comparison)
    if record.accept and not record.failed and any(check.verdict == IMPROVED for check in comparison.checks):
        moved += "; improved: update to lock it in"
    line = f"{record.outcome} {record.title}: {figures_line(comparison.result)}"
    return f"{line} ({moved})" if moved else line


def _notes(record: Record, *, updating: bool) -> Iterator[str]:
    comparison = record.comparison
    for check in comparison.checks:
        if check.verdict == PASS or not (updating or check.verdict == MISSING):
            yield check.note
    yield from (*comparison.notes, *comparison.result.notes)


def note_lines(records: Sequence[Record], *, updating: bool) -> Iterator[str]:
    """Each note once. A failure has shown its own."""
    titles: dict[str, list[str]] = {}
    for record in records:
        for note in () if record.failed else dict.fromkeys(filter(None, _notes(record, updating=updating))):
            titles.setdefault(note, []).append(record.title)
    for note, (first, *others) in titles.items():
        yield f"note on {first} and {len(others)} more: {note}" if others else f"note on {first}: {note}"
