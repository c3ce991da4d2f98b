"""One attempt at one test, gathered from the reports of its phases and its subtests."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace

import pytest

from ..core.checks import Outcome, Record
from ..core.serial import from_plain
from .outcome import PAYLOAD, Payload

_MOST_SEVERE_FIRST: tuple[Outcome, ...] = ("failed", "error", "skipped", "xfailed", "xpassed")


def is_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def _outcome(report: pytest.TestReport) -> Outcome:
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return "skipped" if report.skipped else "passed"


@dataclass
class Attempt:
    nodeid: str
    payload: Payload = field(default_factory=Payload)
    is_finished: bool = False
    is_retried: bool = False
    """Whether pytest-rerunfailures has put another attempt in its place."""
    ran_to_end: bool = True
    """Whether every subtest passed. One that stopped early may have skipped a call of the fixture."""
    _outcomes: set[Outcome] = field(default_factory=set)

    def add(self, report: pytest.TestReport) -> None:
        self.is_retried |= str(report.outcome) == "rerun"
        self.is_finished |= report.when == "teardown"
        if is_subtest(report) and not report.passed:
            self.ran_to_end = False
        if report.failed or not is_subtest(report):
            self._outcomes.add(_outcome(report))
        if PAYLOAD in vars(report):  # pytest keeps every report until the run ends, so the payload is removed.
            self.payload = from_plain(Payload, json.loads(vars(report).pop(PAYLOAD)))

    @property
    def outcome(self) -> Outcome:
        return next((each for each in _MOST_SEVERE_FIRST if each in self._outcomes), "passed")

    @property
    def error(self) -> str | None:
        """Why the test failed before a model could be measured, if it did."""
        return self.payload.error if self.outcome in ("failed", "error") else None

    @property
    def records(self) -> list[Record]:
        return [replace(entry.record, outcome=self.outcome) for entry in self.payload.entries]
