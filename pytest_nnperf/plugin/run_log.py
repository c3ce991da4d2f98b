"""Gathering the results of a run, and writing baselines and reports. Under xdist this lives on the controller."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.checks import INCONCLUSIVE, Outcome, Record
from ..core.config_files import unread_settings
from ..core.errors import NnperfError, NnperfWarning
from ..core.files import write_output
from ..core.serial import from_plain
from ..core.units import some_of
from ..history.acceptance import matches
from ..references.baseline import naming
from ..report.phrases import check_name
from ..report.tables import printable
from .collected import ORDINARY_ENDS, Collected
from .flags import REPORT_FORMATS, Mode
from .outcome import PAYLOAD, ROWS, PackedUpdate, Payload, failure_line

if TYPE_CHECKING:
    from ..report.whole_run import Run

_UNFINISHED = "The run did not finish, so some tests have no verdict."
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


def _passed(attempts: list[Attempt]) -> list[Payload]:
    return [attempt.payload for attempt in attempts if attempt.outcome == "passed" and attempt.ran_to_end]


def _write_report(path: Path, run: Run) -> None:
    from ..report.options import Options
    from ..report.render import render_run

    write_output(path, render_run(run, REPORT_FORMATS[path.suffix.lower()], Options()))


class RunLog:
    """The plugin that gathers each test's attempts. It decides and writes everything when the run ends."""

    def __init__(self, config: pytest.Config, mode: Mode, collected: Collected) -> None:
        self._config, self._mode, self._collected = config, mode, collected
        self._attempts: list[Attempt] = []
        self._running: dict[tuple[object, str], Attempt] = {}
        self._errors: dict[str, str] = {}
        self._dead_workers: list[str] = []
        self._records: list[Record] = []
        self._lines: list[str] = []
        self.warnings: list[str] = []
        """Those that other parts of the plugin have for the whole run."""
        self._problems: list[str] = []
        self._stale: list[str] = []
        self._removed: list[str] = []

    def pytest_sessionstart(self) -> None:
        """Marks earlier reports as unfinished, so that a killed run does not leave them to be read as its own."""
        for path in () if self._config.getoption("collectonly") else filter(Path.is_file, self._mode.reports):
            from ..report.whole_run import Run

            with contextlib.suppress(NnperfError):
                _write_report(path, Run(problems=[_UNFINISHED]))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["nnperf_width"] = shutil.get_terminal_size().columns

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._dead_workers.append(f"An xdist worker died ({node.gateway.id}), so its test has no verdict.")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._mode.asked:
            self._errors[report.nodeid] = failure_line(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        key = (getattr(report, "worker_id", None), report.nodeid)
        if key not in self._running or (report.when == "setup" and not is_subtest(report)):
            self._running[key] = Attempt(report.nodeid)
            self._attempts.append(self._running[key])
        self._running[key].add(report)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.getoption("collectonly"):
            return
        mode = self._mode
        attempts = [each for each in self._attempts if each.is_finished and not each.is_retried]
        self._records = sorted((record for each in attempts for record in each.records), key=lambda each: each.title)
        self._errors |= {each.nodeid: each.error for each in attempts if each.error}
        if mode.update:
            self._write_baselines(attempts)
            self._warn_of_unpinned_versions(attempts)
        self._warn_of_gaps()
        if mode.timed and self._records and (idle := [x.test for x in _passed(attempts) if x.ignored_the_fixture]):
            self._warn(f"These tests take the nnperf fixture and never call it: {some_of(idle)}.")
        if mode.timed and mode.settings.against and not mode.update:
            self._find_removed(mode.settings.against, attempts)
        if mode.timed or mode.prune:
            self._find_stale(attempts, self._collected.is_partial(session, exitstatus))
        is_finished = exitstatus in ORDINARY_ENDS and len(attempts) >= session.testscollected
        self._write_reports(self._dead_workers or ([] if is_finished else [_UNFINISHED]))
        if self._problems and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and len(reporter.stats.get("failed", ())) > 1 and mode.asked and self._config.get_verbosity() < 2:
            from .summary import tell_each_cause_once

            tell_each_cause_once(reporter.stats["failed"], self._records, self._errors)
        if reporter and self._config.getoption("no_summary", False):
            for problem in self._problems:
                reporter.write_line("\n" + printable(problem), red=True)

    def _write_baselines(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            for record, update in attempt.payload.entries:
                if update and attempt.outcome in ("passed", "xpassed"):
                    self._write_baseline(update, attempt.payload.test, record.name)
        if self._records and not self._lines and not self._problems:
            self._lines.append("no baseline was changed")

    def _write_baseline(self, update: PackedUpdate, test: str, name: str | None) -> None:
        from ..references.baseline import storage

        folder = self._config.rootpath / update.folder
        path = folder / naming.relative_path(test, name)
        twin = base64.b64decode(update.twin_base64) or None
        try:
            storage.write(path, folder, storage.Update(update.content.encode(), twin, update.summary))
            if update.moved_from and (earlier := self._config.rootpath / update.moved_from).exists():
                storage.remove(earlier, folder)
            self._lines.append(f"recorded {self._mode.shown(path)}: {update.summary}")
        except (NnperfError, OSError) as error:
            self._problems.append(str(error))

    def _warn_of_unpinned_versions(self, attempts: list[Attempt]) -> None:
        from ..references.baseline import storage

        root, cache, used = self._config.rootpath, self._mode.cache, set[str]()
        for test, (record, update) in ((x.payload.test, entry) for x in attempts for entry in x.payload.entries):
            folder = root / (update.folder if update else self._mode.settings.baseline_dir)
            with contextlib.suppress(ValueError):  # The test has reported that its baseline is damaged.
                baseline = storage.read(folder / naming.relative_path(test, record.name), folder)
                used.update(baseline.environment.packages if baseline and baseline.environment else ())
        if used and (warning := cache.packages.unpinned_versions(cache.revisions(root), used)):
            self._warn(warning)

    def _warn_of_gaps(self) -> None:
        if self._mode.timed and not (self._records or self._errors):
            message = "No test measured a model. Call the nnperf fixture in a test, and select that test."
            if self._mode.must_measure:
                self._problems.append(f"{message} To let such a run pass, add --nnperf-allow-unmeasured=true.")
            else:
                self._warn(message)
        revisions = {record.base.revision for record in self._records if record.base}
        patterns = (pattern for revision in revisions or [None] for pattern in self._mode.accepting_patterns(revision))
        known = [*(record.nodeid for record in self._records if record.base), *self._collected.deselected]
        for pattern in set(patterns) if self._records else ():
            if not any(matches([pattern], nodeid) for nodeid in known):
                self._warn(f"The pattern {pattern!r} matches no test that was compared with a merge base.")
        if self._mode.asks_to_fail_on_accepted and not (self._mode.settings.against or revisions):
            self._warn("--nnperf-fail-on=accepted does nothing without a revision. Add --nnperf-against=origin/main.")
        root, tests = self._config.rootpath, [*(record.location for record in self._records), *self._errors]
        folders = {(root / test.partition(":")[0]).parent for test in tests}
        for message in (*self.warnings, *(unread_settings(root, folders, self._config.inipath) if tests else ())):
            self._warn(message)
        for note in dict.fromkeys(note for record in self._records for note in record.comparison.warnings):
            self._warn(note)
        gaps = defaultdict[str, list[Record]](list)
        for record in () if self._mode.update else self._records:
            checks = record.comparison.checks if record.outcome == "passed" else ()
            if unmeasured := dict.fromkeys(check.note for check in checks if check.unmeasured):
                gaps[" ".join(unmeasured)].append(record)
            if unsure := [check for check in checks if check.verdict == INCONCLUSIVE and not check.unmeasured]:
                names = some_of([check_name(check) for check in unsure])
                why = " ".join(dict.fromkeys(check.note for check in unsure))
                gaps[f"{names} {'are' if unsure[1:] else 'is'} inconclusive. {why}"].append(record)
        for gap, records in gaps.items():
            self._warn(f"{some_of([each.title for each in records])}: {gap}", records[0])

    def _warn(self, message: str, record: Record | None = None) -> None:
        """Adds a warning to pytest's summary directly, so that only `fail_on`, and not `-W error`, makes it fail."""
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
    def _new(self) -> list[str]:
        return [record.title for record in self._records if record.base and record.base.is_new]

    @property
    def _unreached(self) -> list[str]:
        return list(next((each.payload.unreached for each in self._attempts if each.payload.unreached), ()))

    def _find_removed(self, revision: str, attempts: list[Attempt]) -> None:
        from ..history.earlier_test import baselines_at

        root, judged = self._config.rootpath, {record.base.test for record in self._records if record.base}
        measured = {payload.test: [entry.record.name for entry in payload.entries] for payload in _passed(attempts)}
        revisions, folder = self._mode.cache.revisions(root), root / self._mode.settings.baseline_dir
        with contextlib.suppress(NnperfError):  # Each test has told of it.
            earlier = baselines_at(revisions, revisions.merge_base(revision), folder)
            ours = [each for each in earlier if each.project == naming.project_of(root, folder)]
            models = Counter(each.test for each in ours)

            def is_removed(test: str, name: str | None) -> bool:
                if test in measured:
                    return name not in measured[test] and not (test in judged and models[test] == 1)
                return test not in judged and self._collected.is_gone(test)

            self._removed = [each.title for each in ours if is_removed(each.test, each.name)]

    def _find_stale(self, attempts: list[Attempt], is_partial: bool) -> None:
        mode, root = self._mode, self._config.rootpath
        folder = root / mode.settings.baseline_dir
        if is_partial or not mode.settings.baseline:
            why = "this run selected or finished only some tests" if is_partial else "baselines are switched off"
            if mode.prune:
                self._lines.append(f"nothing was pruned: {why}")
            return
        if not folder.is_dir():
            return
        from ..references.baseline import storage

        used_by_passed = {payload.test: payload.baselines_used for payload in _passed(attempts)}
        in_use = {root / record.against for record in self._records}
        try:
            for path, test, name, project, *_ in list(storage.scan(folder, in_use)):
                owner = self._collected.owner(path.relative_to(folder).as_posix(), test, name)
                is_ours = project == naming.project_of(root, folder)
                if not (is_ours and self._collected.is_stale(owner, name, used_by_passed)):
                    continue
                if mode.prune:
                    storage.remove(path, folder)
                    self._lines.append(f"pruned {mode.shown(path)}")
                else:
                    self._stale.append(mode.shown(path))
        except OSError as error:
            self._problems.append(f"Could not prune {error.filename}: {error.strerror}.")
        if self._stale and "stale" in mode.settings.fail_on:
            self._problems.append("The run fails because there are stale baselines, and fail_on includes 'stale'.")

    def _write_reports(self, endings: list[str]) -> None:
        """Writes the reports. `endings` say why the run is incomplete, which pytest has printed already."""
        step_summary = os.environ.get("GITHUB_STEP_SUMMARY") if self._records or self._errors else None
        if not self._mode.reports and not step_summary:
            return
        from ..report.render import comment
        from ..report.whole_run import Run

        problems = [*self._problems, *endings]
        run = Run(self._records, self._errors, self._stale, problems, self._new, self._removed, self._unreached)
        for path in self._mode.reports:
            try:
                _write_report(path, run)
                self._lines.append(f"report: {self._mode.shown(path)}")
            except NnperfError as error:
                self._problems.append(str(error))
        if step_summary:
            try:
                with open(step_summary, "a", encoding="utf-8") as file:
                    file.write("\n" + comment(run))
            except OSError as error:
                self._lines.append(f"could not add to GitHub's step summary: {error.strerror}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._records or self._lines or self._stale or self._problems or self._removed):
            return
        from ..report.github import error_commands
        from .summary import accepted_lines, listed, model_line, note_lines

        def write(line: str, **style: bool) -> None:
            terminalreporter.write_line(printable(line), **style)

        terminalreporter.write_sep("=", "nnperf")
        for line in accepted_lines(self._records, None if self._config.get_verbosity() >= 2 else ROWS):
            write(line, yellow=True)
        flags = {"updating": self._mode.update, "verbose": self._config.get_verbosity() >= 1}
        for record in (shown := listed(self._records, verbose=flags["verbose"])):
            write(model_line(record, **flags), red=record.failed)
        if len(shown) < len(self._records):
            write(f"{len(self._records) - len(shown)} {'more ' * bool(shown)}passed, which -v lists")
        for line in (*note_lines(self._records, **flags), *self._lines):
            write(line)
        for kind, titles in (("new", self._new), ("removed", self._removed)):
            for title in titles:
                write(f"{kind} test: {title}")
        if self._unreached:
            write(f"changed, and run by no measured test: {some_of(self._unreached, ROWS)}")
        for path in self._stale:
            write(f"stale baseline, which --nnperf-prune removes: {path}", yellow=True)
        for problem in self._problems:
            write(problem, red=True)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            for line in error_commands(self._records, self._in_repository):
                terminalreporter.write_line(line)

    def _in_repository(self, file: str) -> str | None:
        path = self._config.rootpath / file
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or self._config.rootpath)
        if not os.path.isfile(path):
            return None
        return path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else file
