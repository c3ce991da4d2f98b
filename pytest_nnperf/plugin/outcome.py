"""One test's measurements: how they decide its outcome, and how they travel to whoever writes the results."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import pytest

from ..core.checks import Comparison, Record
from ..core.errors import NnperfError, brief
from ..core.files import relative_to
from ..core.serial import to_plain
from ..report.tables import Block, printable
from . import markers
from .flags import MODE

if TYPE_CHECKING:
    from ..references.baseline.storage import Update

PAYLOAD = "nnperf_payload"
ROWS = 12


def identify(item: pytest.Item | pytest.Collector) -> str:
    """Like a node id, but the same whatever the working directory, and without the suffix that xdist's groups add."""
    names = [
        node.name for node in item.listchain() if not isinstance(node, pytest.Session | pytest.Directory | pytest.File)
    ]
    return "::".join([relative_file(item.config, item.path), *names])


def relative_file(config: pytest.Config, path: os.PathLike[str]) -> str:
    return relative_to(path, config.rootpath)


def failure_line(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return brief(crash.message if crash else report.longreprtext.strip().rpartition("\n")[2].removeprefix("E "))


def _without_ops(comparison: Comparison) -> Comparison:
    """The comparison with only those ops that the summary's line needs."""
    new, old = comparison.result, comparison.reference
    new = replace(new, ops=tuple(op for op in new.ops if op.uncounted or op.trees), profile=None)
    parts = tuple(replace(part, comparison=_without_ops(part.comparison)) for part in comparison.parts)
    return replace(comparison, result=new, reference=old and replace(old, ops=(), profile=None), parts=parts)


class PackedUpdate(NamedTuple):
    content: str
    twin_base64: str
    summary: str
    folder: str
    moved_from: str | None


class PackedEntry(NamedTuple):
    record: Record
    update: PackedUpdate | None


class Payload(NamedTuple):
    """What a test hands to whoever writes the results."""

    test: str = ""
    error: str | None = None
    baselines_used: tuple[str | None, ...] = ()
    entries: tuple[PackedEntry, ...] = ()
    unreached: tuple[str, ...] = ()
    ignored_the_fixture: bool = False


@dataclass
class Measurement:
    """The outcome of one call of the fixture."""

    record: Record
    fails: bool
    folder: str = ""
    update: Update | None = None


class MeasuredCall(NamedTuple):
    """What was found before the tests started, for one call of the fixture."""

    measurement: Measurement | None = None
    error: str = ""


class MeasuredTest(NamedTuple):
    calls: dict[str | None, MeasuredCall]
    problem: str = ""
    """Why its session made no further call of the fixture."""
    unreached: tuple[str, ...] = ()
    """The changed functions that no test of the run has reached."""


@dataclass
class TestState:
    __test__ = False

    item: pytest.Item
    entries: list[Measurement] = field(default_factory=list)
    baselines_used: list[str | None] = field(default_factory=list)
    error: str | None = None
    own_failure: str | None = None
    """Why it failed after it had measured a model, if not for a check."""
    was_called: bool = False
    told: bool = False
    ended: bool = False

    def claim(self, name: str | None) -> None:
        """Notes a call of the fixture. Raises NnperfError if it could not fail the test, or be told from another."""
        __tracebackhide__ = True
        if self.ended:
            raise NnperfError("nnperf was called in a teardown, where it cannot fail the test. Call it in the test.")
        if name is not None and (not isinstance(name, str) or not name):
            raise NnperfError(f"name={name!r} is not a name. Give a short string, such as name='decoder'.")
        taken = [each.record.name for each in self.entries]
        if name in taken or (name is None and taken):
            raise NnperfError("Each further call of nnperf in a test needs a name of its own, such as name='decoder'.")
        self.was_called = True

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Fails the test with the message of an `NnperfError`, and with no traceback."""
        try:
            yield
        except NnperfError as error:
            self.error = "\n".join(map(printable, str(error).split("\n")))
            raise pytest.fail.Exception(self.error, pytrace=False) from None

    def failure_text(self) -> str:
        failed = [each.record for each in self.entries if each.fails]
        if not failed:
            return ""
        from ..report.formats import text
        from ..report.verdict import accepted_blocks, heading, record_blocks

        config = self.item.config
        limit = None if config.get_verbosity() >= 2 else ROWS
        hint = " (-vv shows all)"
        blocks: list[Block] = []
        for record in failed:
            if record.comparison.passed:
                blocks += accepted_blocks(record, limit, hint)
            else:
                blocks += [heading(record), *record_blocks(record, limit, hint)]
        return text.render(blocks, getattr(config, "workerinput", {}).get("nnperf_width")).rstrip()

    def enforce(self) -> None:
        budgets = markers.budgets_for(self.item)
        if budgets and not self.entries:
            names = " and a ".join(budget.marker for budget in budgets)
            raise NnperfError(f"This test has a {names}, but measured no model. Call the nnperf fixture in it.")
        if message := self.failure_text():
            self.told = True
            pytest.fail(message, pytrace=False)

    def attach_to(self, report: pytest.TestReport) -> None:
        """Adds the measurements to pytest's report, as JSON, since only built-in types reach xdist's controller."""
        if report.when == "call" and report.failed and not self.told and (message := self.failure_text()):
            # The test's own failure came first. Ours belongs in the same report.
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("nnperf", message)  # type: ignore[union-attr]
            else:
                report.sections.append(("nnperf", message))
        if report.failed and not (self.entries or self.error) and "nnperf" in getattr(self.item, "fixturenames", ()):
            self.error = failure_line(report)
        is_ours = self.error or (self.told and report.when == "call")
        if report.failed and not (is_ours or self.own_failure):
            self.own_failure = failure_line(report)
        if report.when == "teardown" and (self.was_called or self.error or self.item.config.stash[MODE].asked):
            test, entries = identify(self.item), tuple(map(self._packed, self.entries))
            unreached = self.item.config.stash.get(MEASURED, {}).get(test, MeasuredTest({})).unreached
            takes_fixture = "nnperf" in getattr(getattr(self.item, "_fixtureinfo", None), "argnames", ())
            is_idle = takes_fixture and not self.was_called
            payload = Payload(test, self.error, tuple(self.baselines_used), entries, unreached, is_idle)
            setattr(report, PAYLOAD, json.dumps(to_plain(payload)))

    def _packed(self, entry: Measurement) -> PackedEntry:
        comparison, update = entry.record.comparison, entry.update
        if comparison.passed and not comparison.op_diff and not self.item.config.stash[MODE].reports:
            # Nothing will show its ops, and a run may hold thousands of models.
            comparison = _without_ops(comparison)
        if own_failure := f"The test itself failed: {self.own_failure}" if self.own_failure else "":
            comparison = replace(comparison, notes=(own_failure, *comparison.notes))
        base = entry.record.base
        if base and base.comparison and not entry.record.accepted:
            base = replace(base, comparison=_without_ops(base.comparison))
        files = None
        if update:
            twin = base64.b64encode(update.twin or b"").decode()
            files = PackedUpdate(update.content.decode(), twin, update.summary, entry.folder, update.moved_from)
        return PackedEntry(replace(entry.record, comparison=comparison, base=base, own_failure=own_failure), files)


STATE = pytest.StashKey[TestState]()
MEASURED = pytest.StashKey[dict[str, MeasuredTest]]()
