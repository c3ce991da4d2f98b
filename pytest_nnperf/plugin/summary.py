"""The plugin's lines in pytest's terminal summary."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, MISSING, PASS, Comparison, Record
from ..core.units import plural, some_of
from ..gate.diff.changes import precedence
from ..report.formats import text
from ..report.phrases import change_text, check_name, figures_line, moved_text, needless_remarks, notes_of
from ..report.verdict import accepted_blocks, is_worth_locking_in
from ..report.whole_run import FEW_TESTS, by_cause, same_cause, standing_word

_MAX_CHANGES = 2


def _changes(comparison: Comparison, verbose: bool) -> str:
    """The checks that did not simply pass. Unless `verbose`, only the most important, and how many more there are."""
    moved = [each for each in comparison.checks if each.verdict != PASS or (each.is_speed and each.interval)]
    if verbose or len(moved) <= _MAX_CHANGES or not comparison.has_reference:
        return moved_text(comparison) or "unchanged" * any(each.is_unchanged for each in comparison.checks)
    moved.sort(
        key=lambda x: (x not in comparison.failures, x.verdict == PASS, not x.is_speed, precedence(x), -(x.ratio or 1))
    )
    first = [*{each.metric: each for each in reversed(moved)}.values()]
    first = sorted(first, key=moved.index)[: 1 if moved[0].verdict == IMPROVED else _MAX_CHANGES]
    more = sum(each.verdict != PASS and each not in first for each in moved)
    return moved_text(comparison, first) + (f", and {more} more" if more else "")


def model_line(record: Record, *, updating: bool, verbose: bool) -> str:
    comparison = record.comparison
    moved = _changes(comparison, verbose)
    if updating and record.outcome == "passed":
        replayed = (check for check in comparison.checks if check.is_speed and check.interval)
        moved = ", ".join(f"{'accepted ' * (x.verdict == FAIL)}{check_name(x)} {change_text(x)}" for x in replayed)
        moved = "" if comparison.is_sweep and not verbose else moved  # The line about the update has each size.
    if record.base and record.base.is_new and moved == "unchanged":
        moved = "new"
    if record.accepted and not record.failed:
        moved = "accepted a regression"
    if "--nnperf-update" in record.accept and not record.failed and is_worth_locking_in(comparison):
        moved += "; improved: update to lock it in"
    sizes = f"{plural(len(comparison.parts), 'size')}, the largest " if comparison.is_sweep else ""
    line = f"{record.outcome} {record.title}: {sizes}{figures_line(comparison, in_full=verbose)}"
    return f"{line} ({moved})" if moved else line


def listed(records: Sequence[Record], *, verbose: bool) -> list[Record]:
    """The records that get a line each. In a large run, those that simply passed are only counted."""
    is_short = verbose or len(records) <= FEW_TESTS
    return [each for each in records if is_short or standing_word(each) != "passed"]


def tell_each_cause_once(reports: Iterable[Any], records: Sequence[Record], errors: Mapping[str, str]) -> None:
    """Of pytest's failure reports that have one cause, the first lists the others, and those are cut to one line."""
    by_test = {each.nodeid: each for each in reports if getattr(each, "when", "") == "call"}
    counts = Counter(record.nodeid for record in records)

    def merge(first: str, others: Sequence[str], listing: str) -> None:
        by_test[first].sections.append(("nnperf", listing))
        for nodeid in others:
            by_test[nodeid].longrepr = f"for the same cause as {first}"
            by_test[nodeid]._pdbshown = True  # pytest leaves such a report out of its FAILURES section.

    for record, *others in by_cause(x for x in records if x.nodeid in by_test and counts[x.nodeid] == 1):
        if others:
            merge(record.nodeid, [each.nodeid for each in others], text.render(same_cause(others), None).rstrip())
    by_message = defaultdict[str, list[str]](list)
    for nodeid in by_test:
        if nodeid in errors and errors[nodeid] == by_test[nodeid].longreprtext:  # It is ours, with no traceback.
            by_message[errors[nodeid]].append(nodeid)
    for first, *tests in by_message.values():
        if tests:
            merge(first, tests, "\n".join([f"{plural(len(tests), 'more test')} failed with this message:", *tests]))


def _notes(record: Record, *, updating: bool, verbose: bool) -> Iterator[str]:
    comparison = record.comparison
    needless = needless_remarks(comparison)
    causes = [*(each.path for each in comparison.changed_files), *comparison.changed_packages]
    if verbose and causes and any(each.is_speed and each.ratio for each in comparison.checks):
        yield f"It was replayed, since it uses what has changed: {some_of(causes)}."
    if record.failed:  # Its failure has shown the others.
        yield from (note for note in comparison.result.notes if verbose and note in needless)
        return
    warned_of = (MISSING, INCONCLUSIVE)
    checks = (x for x in comparison.checks if x.verdict == PASS or not (updating or x.verdict in warned_of))
    yield from notes_of(checks, with_standing=verbose)
    if record.base and not record.accepted:  # That has shown it.
        yield record.base.note
    left_out = {*comparison.warnings, *(() if verbose else needless)}
    yield from (note for note in (*comparison.notes, *comparison.result.notes) if note not in left_out)


def note_lines(records: Sequence[Record], *, updating: bool, verbose: bool) -> Iterator[str]:
    """A line for each distinct note that has not been shown yet."""
    titles: dict[str, list[str]] = {}
    for record in records:
        for note in dict.fromkeys(filter(None, _notes(record, updating=updating, verbose=verbose))):
            titles.setdefault(note, []).append(record.title)
    for note, (first, *others) in titles.items():
        yield f"note on {first} and {len(others)} more: {note}" if others else f"note on {first}: {note}"


def accepted_lines(records: Sequence[Record], limit: int | None) -> Iterator[str]:
    """The regressions that passing tests have accepted. A failed test has shown its own."""
    for record in records:
        if not record.failed and (blocks := accepted_blocks(record, limit)):
            yield from (*text.render(blocks, None).rstrip().split("\n"), "")
