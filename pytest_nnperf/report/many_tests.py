"""What keeps a run of hundreds of tests readable: its failures by cause, and its largest changes by group."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ..core.checks import FAIL, Check, Record
from ..core.units import plural
from ..gate.parts import worst
from . import origins
from .headline import main_cause
from .phrases import change_text, verdict_word
from .tables import Block, Column, Table, Text, first_rows

FEW_TESTS = 10
"""Up to this many tests, each is shown by itself."""
_MAX_GROUPS, _ROWS_PER_GROUP = 10, 8
_MAX_GAP_LINES = 10
"""Changed lines that are no further apart are one edit."""
_ACCEPT_EACH = "The command above accepts one test. To accept these too, name each, or give a pattern that covers them."


def _cause(record: Record) -> Hashable:
    """The edit that is to blame, or else why the test was not compared. Any other failure stands by itself."""
    comparison, failures = record.comparison, record.comparison.failures
    if record.own_failure or not failures or any(check.kind == "budget" for check in failures):
        return id(record)
    if all(check.verdict != FAIL for check in failures):
        return tuple(check.unmeasured for check in failures) if all(x.unmeasured for x in failures) else id(record)
    cause = main_cause(worst(comparison.parts).comparison if comparison.parts else comparison)
    frame, _ = origins.changed_line(comparison.changed_files, cause.changes, cause.field)
    edits = [(file.path, line) for file in comparison.changed_files for line in _first_lines(file.lines)]
    if frame:
        return max(edit for edit in edits if edit[0] == frame.file and edit[1] <= frame.line)
    changes = [*edits, *comparison.changed_packages, *comparison.changed_settings]
    return changes[0] if len(changes) == 1 else id(record)


def _first_lines(lines: Sequence[int]) -> list[int]:
    """The first line of each edit of a file, or 0 if the file has no lines."""
    pairs = itertools.pairwise([-math.inf, *sorted(lines)])
    return [int(line) for before, line in pairs if line - before > _MAX_GAP_LINES] or [0]


def _speed(record: Record) -> Check | None:
    """Its check of latency or throughput that moved the most."""
    return max((x for x in record.comparison.checks if x.is_speed and x.ratio), key=_size, default=None)


def _size(check: Check | None) -> float:
    return abs(math.log(check.ratio)) if check and check.ratio else 0.0


def _largest_first(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: -_size(_speed(record)))


def by_cause(records: Iterable[Record]) -> list[list[Record]]:
    """The records in sets that failed for one cause. Each set starts with its largest change."""
    sets = defaultdict[Hashable, list[Record]](list)
    for record in records:
        sets[_cause(record) if record.failed else id(record)].append(record)
    return list(map(_largest_first, sets.values()))


def _changes_table(name: str, title: str, records: Sequence[Record], limit: int | None) -> Table:
    rows = [
        {"name": record.title, "change": change_text(check), "verdict": verdict_word(check)}
        if (check := _speed(record))
        else {"name": record.title}
        for record in records
    ]
    shown, footnote = first_rows(rows, limit)
    columns = [Column("name", "test"), Column("change", "change", numeric=True), Column("verdict", "")]
    return Table(name, title, columns, shown, None, footnote)


def same_cause(others: Sequence[Record], limit: int | None = None) -> list[Block]:
    title = f"{plural(len(others), 'more test')} failed for the same cause"
    blocks: list[Block] = [_changes_table("same_cause", title, others, limit)] if others else []
    return [*blocks, Text(_ACCEPT_EACH)] if any(each.accept for each in others) else blocks


def largest_changes(records: Sequence[Record]) -> list[Block]:
    """A table for each group, in either direction of change. A test with no group is listed under its file."""
    groups = defaultdict[str, list[Record]](list)
    for record in _largest_first(filter(_speed, records)) if len(records) > FEW_TESTS else ():
        groups[record.group or record.nodeid.partition("::")[0]].append(record)
    shown = list(groups.items())[:_MAX_GROUPS]
    return [_changes_table("largest_changes", f"Largest changes in {x}", rows, _ROWS_PER_GROUP) for x, rows in shown]
