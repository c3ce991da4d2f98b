"""GitHub Actions annotations on the lines to blame."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..core.checks import Record
from . import origins
from .headline import main_cause
from .phrases import moved_text
from .tables import printable

_MAX_SHOWN = 10
"""The number of error annotations that GitHub shows for a step. It silently drops the rest."""


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(char):02X}" if char in "%" + also else char for char in printable(text))


def error_commands(records: list[Record], in_repository: Callable[[str], str | None]) -> list[str]:
    """An `::error` command per failed model. `in_repository` gives a file's path in the repository, or else None."""
    commands = list(_commands(records, in_repository))
    if len(commands) > _MAX_SHOWN:
        more = len(commands) - _MAX_SHOWN + 1
        commands[_MAX_SHOWN - 1 :] = [f"::error title=nnperf::{more} more models failed. The step summary has them."]
    return commands


def _commands(records: list[Record], in_repository: Callable[[str], str | None]) -> Iterator[str]:
    for record in records:
        comparison = record.comparison
        if comparison.passed and record.accepted and record.base and record.base.comparison:
            comparison = record.base.comparison
        if not record.failed or comparison.passed:
            continue
        message = f"{record.title}: {moved_text(comparison)}."
        suspects = [change.new for change in comparison.op_diff if change.new]
        if not comparison.op_diff and any(check.kind == "budget" for check in comparison.failures):
            suspects = sorted(comparison.result.ops, key=lambda op: (op.macs or 0, op.params), reverse=True)[:1]
        if suspects:
            message += f" Largest cause: {suspects[0].label} ({suspects[0].op_type})."
        # Changed lines come first, since a reviewer reads those. A line in a library gives way to its caller.
        cause = main_cause(comparison)
        changed = origins.changed_places(comparison.changed_files, cause.changes, cause.field)
        places = [f"{file}:{line}" for file, line in changed if line]
        for op in suspects[:1]:
            places += [op.source or "", *(f"{frame.file}:{frame.line}" for frame in reversed(op.stack))]
        where = ""
        for place in (*places, record.location):
            file, _, line = place.rpartition(":")
            if line.isdecimal() and (path := in_repository(file)):
                where = f"file={_escaped(path, ':,')},line={line},"
                break
        yield f"::error {where}title=nnperf::{_escaped(message)}"
