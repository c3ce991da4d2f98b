"""Gathering the results of a run, and writing baselines and reports. Under xdist this lives on the controller."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.errors import NnperfError, NnperfWarning
from ..report.tables import printable
from .collected import Collected
from .flags import REPORT_FORMATS, Mode
from .outcome import PAYLOAD, failure_line

if TYPE_CHECKING:
    from ..core.checks import Record


_UNFINISHED = "The run did not finish, so some tests have no verdict."


def _outcome(report: pytest.TestReport) -> str:
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome


class Results:
    def __init__(self, config: pytest.Config, mode: Mode, collected: Collected) -> None:
        self._config, self._mode, self._collected = config, mode, collected
        self._outcomes: dict[tuple[object, str], str] = {}
        self._records: dict[tuple[object, str], list[Record]] = {}
        self._errors: dict[str, str] = {}
        self._used_by_passed: dict[str, list[str | None]] = {}
        self._partly_run: set[str] = set()
        self._lines: list[str] = []
        self._problems: list[str] = []
        self._stale: list[str] = []
        self._finished: set[tuple[object, str]] = set()
        self._dead_workers: list[str] = []

    def pytest_sessionstart(self) -> None:
        """A run that is killed writes nothing, and must not leave an earlier run's report to be read as its own."""
        earlier = [path for path in self._mode.reports if path.is_file()]
        if earlier and not self._config.getoption("collectonly"):
            from ..core.files import write_output
            from ..report.options import Options
            from ..report.render import render_run
            from ..report.run import Run

            for path in earlier:
                with contextlib.suppress(NnperfError):
                    content = render_run(Run(problems=[_UNFINISHED]), REPORT_FORMATS[path.suffix.lower()], Options())
                    write_output(path, content)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._dead_workers.append(f"An xdist worker died ({node.gateway.id}), so its test has no verdict.")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["nnperf_width"] = shutil.get_terminal_size().columns

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._mode.asked:
            self._errors[report.nodeid] = failure_line(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        key = (getattr(report, "worker_id", None), report.nodeid)
        so_far = self._outcomes.pop(key, "passed")
        is_subtest = hasattr(report, "context")
        if is_subtest and not report.passed:
            self._partly_run.add(report.nodeid)
        outcome = so_far if is_subtest and not report.failed else _outcome(report)
        if report.when != "setup" and so_far != "passed" and not (report.failed and so_far != "failed"):
            outcome = so_far
        if report.when != "teardown":
            self._outcomes[key] = outcome
            return
        # pytest keeps every report until the run ends, so the payload is taken off it.
        payload = json.loads(vars(report).pop(PAYLOAD, "null")) or {"error": None, "used": [], "measured": []}
        if outcome == "rerun":
            return
        self._finished.add(key)
        if outcome == "passed" and hasattr(report, "nnperf_test") and report.nodeid not in self._partly_run:
            self._used_by_passed[report.nnperf_test] = payload["used"]
        self._errors.pop(report.nodeid, None)
        if payload["error"] and outcome in ("failed", "error"):
            self._errors[report.nodeid] = payload["error"]
        if payload["measured"]:
            self._records[key] = [
                self._receive(each, outcome, getattr(report, "nnperf_test", "")) for each in payload["measured"]
            ]

    def _receive(self, packed: dict[str, Any], outcome: str, test: str) -> Record:
        from ..core.checks import INCONCLUSIVE, Record
        from ..core.serial import from_plain

        record = replace(from_plain(Record, packed["record"]), outcome=outcome)
        if packed["files"] and outcome in ("passed", "xpassed"):
            self._write_baseline(packed, test, record.name)
        for check in record.checks:
            if check.verdict == INCONCLUSIVE and outcome == "passed" and not self._mode.update:
                self._warn(f"{record.title}: {check.metric} is inconclusive. {check.note}", record)
        return record

    def _write_baseline(self, packed: dict[str, Any], test: str, name: str | None) -> None:
        from ..references.baseline import naming, store

        folder = self._config.rootpath / packed["folder"]
        path = folder / naming.relative_path(test, name)
        content, twin = map(base64.b64decode, packed["files"])
        try:
            store.write(path, folder, store.Update(content, twin or None, packed["summary"]))
            self._lines.append(f"recorded {self._mode.shown(path)}: {packed['summary']}")
        except (NnperfError, OSError) as error:
            self._problems.append(str(error))

    def _warn(self, message: str, record: Record | None = None) -> None:
        """Straight into pytest's summary: only `fail_on`, and not `-W error`, makes "cannot tell" a failure."""
        file, _, line = record.location.rpartition(":") if record else ("nnperf", "", "0")
        warning = warnings.WarningMessage(NnperfWarning(printable(message)), NnperfWarning, file, int(line))
        arguments = {
            "warning_message": warning,
            "when": "runtest",
            "nodeid": record.nodeid if record else "",
            "location": None,
        }
        self._config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)

    @property
    def _all_records(self) -> list[Record]:
        return [record for records in self._records.values() for record in records]

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        mode, records = self._mode, self._all_records
        if self._config.getoption("collectonly"):
            return
        if mode.timed and not records:
            self._warn("--nnperf was given, but no test measured a model. Call the nnperf fixture in a test.")
        if mode.update and records and not self._lines and not self._problems:
            self._lines.append("no baseline was changed")
        try:
            if mode.timed or mode.prune:
                self._find_stale(session, exitstatus)
        except OSError as error:
            self._problems.append(f"Could not prune {error.filename}: {error.strerror}.")
        if mode.reports or ((records or self._errors) and os.environ.get("GITHUB_STEP_SUMMARY")):
            ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
            finished = ended and len(self._finished) >= session.testscollected
            self._write_reports(self._dead_workers or ([] if finished else [_UNFINISHED]))
        if self._problems and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._config.getoption("no_summary", False) and (
            reporter := self._config.pluginmanager.get_plugin("terminalreporter")
        ):
            for problem in self._problems:
                reporter.write_line("\n" + printable(problem), red=True)

    def _find_stale(self, session: pytest.Session, exitstatus: int) -> None:
        mode = self._mode
        folder = self._config.rootpath / mode.settings.baseline_dir
        if self._collected.is_partial(session, exitstatus):
            self._lines += ["nothing was pruned: this run selected or finished only some tests"] * mode.prune
            return
        if not mode.settings.baseline:
            self._lines += ["nothing was pruned: baselines are switched off"] * mode.prune
            return
        if not folder.is_dir():
            return
        from ..references.baseline import naming, store

        in_use = {self._config.rootpath / record.against for record in self._all_records}
        own = naming.project_of(self._config.rootpath, folder)
        for path, test, name, project in list(store.scan(folder, in_use)):
            if project != own:
                continue
            owner = self._collected.owner(path.relative_to(folder).as_posix(), test, name)
            if not self._collected.is_stale(owner, name, self._used_by_passed):
                continue
            if mode.prune:
                store.remove(path, folder)
                self._lines.append(f"pruned {mode.shown(path)}")
            else:
                self._stale.append(mode.shown(path))
        if self._stale and "stale" in mode.settings.fail_on:
            self._problems.append("The run fails because there are stale baselines, and fail_on includes 'stale'.")

    def _write_reports(self, endings: list[str]) -> None:
        from ..core.files import write_output
        from ..report.options import Options
        from ..report.render import comment, render_run
        from ..report.run import Run

        run = Run(self._all_records, self._errors, self._stale, [*self._problems, *endings])
        for path in self._mode.reports:
            content = render_run(run, REPORT_FORMATS[path.suffix.lower()], Options())
            try:
                write_output(path, content)
                self._lines.append(f"report: {self._mode.shown(path)}")
            except NnperfError as error:
                self._problems.append(str(error))
        if (step_summary := os.environ.get("GITHUB_STEP_SUMMARY")) and (run.records or run.errors):
            try:
                with open(step_summary, "a", encoding="utf-8") as file:
                    file.write("\n" + comment(run))
            except OSError as error:
                self._lines.append(f"could not add to GitHub's step summary: {error.strerror}")

    def _model_lines(self) -> Iterator[tuple[str, dict[str, bool]]]:
        from ..core.checks import IMPROVED, MISSING, PASS
        from ..report.run import has_failed
        from ..report.verdict import figures_line, moved_text

        remarks: dict[str, list[str]] = {}
        for record in sorted(self._all_records, key=lambda record: record.title):
            moved = "" if self._mode.update and record.outcome == "passed" else moved_text(record)
            if not self._mode.update and record.accept and any(check.verdict == IMPROVED for check in record.checks):
                moved += "; improved: update to lock it in" * (not has_failed(record))
            line = f"{record.outcome} {record.title}: {figures_line(record.result)}" + f" ({moved})" * bool(moved)
            yield line, {"red": has_failed(record)}
            if not has_failed(record):  # A failure has shown its own notes.
                noted = [
                    check.note
                    for check in record.checks
                    if check.verdict == PASS or not (self._mode.update or check.verdict == MISSING)
                ]
                for note in filter(None, (*noted, *record.notes, *record.result.notes)):
                    remarks.setdefault(note, []).append(record.title)
        for note, titles in remarks.items():
            yield f"note on {titles[0]}{f' and {len(titles) - 1} more' * (len(titles) > 1)}: {note}", {}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._records or self._lines or self._stale or self._problems):
            return
        terminalreporter.write_sep("=", "nnperf")
        lines = list(self._model_lines()) if self._records else []
        lines += [(line, {}) for line in self._lines]
        lines += [(f"stale baseline, which --nnperf-prune removes: {path}", {"yellow": True}) for path in self._stale]
        for line, style in (*lines, *((problem, {"red": True}) for problem in self._problems)):
            terminalreporter.write_line(printable(line), **style)
        if os.environ.get("GITHUB_ACTIONS") == "true" and self._records:
            from ..report.github import error_commands

            for line in error_commands(self._all_records, self._in_repository):
                terminalreporter.write_line(line)

    def _in_repository(self, file: str) -> str | None:
        path, workspace = (
            self._config.rootpath / file,
            Path(os.environ.get("GITHUB_WORKSPACE") or self._config.rootpath),
        )
        if not os.path.isfile(path):
            return None
        return path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else file
