"""What the `nnperf` fixture does."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..api import Result, as_result
from ..core.checks import Judgement, Record
from ..core.errors import NnperfError
from ..core.metrics import COUNTS
from ..core.progress import ProgressLine
from ..core.serial import recast
from ..gate import recorded
from ..gate.judge import judge_alone, judge_reference
from ..gate.trial import Subject, Trial, prepare
from ..gate.update import plan_update
from ..measure.machine import with_roofline
from ..references.baseline.naming import project_of, relative_path
from . import markers
from .flags import MODE
from .outcome import STATE, Measured, identify, relative_file


class Gate:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._config, self._mode = item, item.config, item.config.stash[MODE]

    def __repr__(self) -> str:
        return "<nnperf fixture>"

    def __call__(
        self,
        model: Any,
        inputs: Any = None,
        *,
        name: str | None = None,
        dims: dict[str, int] | None = None,
        reference: Any = None,
        **settings: Any,
    ) -> Result:
        __tracebackhide__ = True
        state, root = self._item.stash[STATE], self._config.rootpath
        if state.ended:
            raise NnperfError("nnperf was called in a teardown, where it cannot fail the test. Call it in the test.")
        if name is not None and (not isinstance(name, str) or not name):
            raise NnperfError(f"name={name!r} is not a name. Give a short string, such as name='decoder'.")
        taken = [each.record.name for each in state.measured]
        if name in taken or (name is None and taken):
            raise NnperfError("Each further call of nnperf in a test needs a name of its own, such as name='decoder'.")
        state.names.append(name)
        chosen = markers.settings_for(self._item).merged(settings, "nnperf()")
        if chosen.baseline and reference is None:
            state.baselines_used.append(name)
        if chosen.cache_dir is not None:
            chosen = replace(chosen, cache_dir=str(root / chosen.cache_dir))
        budgets = markers.budgets_for(self._item)
        subject = prepare(model, inputs, dims, chosen, root)
        if not self._mode.timed:
            measured = self._measured(judge_alone(subject, budgets, None), name)
        else:
            other = None if reference is None else prepare(reference, inputs, dims, chosen, root, is_old=True)
            with ProgressLine(self._terminal_writer()) as progress, Trial(subject, progress) as trial:
                if other:
                    measured = self._measured(judge_reference(subject, other, budgets, trial), name, other.model.name)
                elif chosen.baseline:
                    measured = self._against_baseline(subject, budgets, trial, name)
                else:
                    measured = self._measured(judge_alone(subject, budgets, trial), name)
        if any(path.suffix.lower() != ".md" for path in self._mode.reports):
            measured.record = replace(measured.record, result=with_roofline(measured.record.result))
        state.measured.append(measured)
        self._add_properties(measured.record)
        return as_result(measured.record.result)

    def _against_baseline(
        self, subject: Subject, budgets: dict[str, float], trial: Trial, name: str | None
    ) -> Measured:
        test, folder = identify(self._item), self._config.rootpath / subject.settings.baseline_dir
        path = folder / relative_path(test, name)
        found = recorded.find(subject, path, folder, self._mode.shown(path))
        project = project_of(self._config.rootpath, folder)
        theirs = found.baseline and found.baseline.project
        if theirs not in (None, project) and (folder / str(theirs) / test.partition("::")[0]).exists():
            raise NnperfError(
                f"{self._mode.shown(path)} belongs to a test of the same name in the project {theirs}. "
                "Give each project a baseline_dir of its own, or rename one of the tests."
            )
        judgement = recorded.judge_baseline(subject, found, budgets, trial)
        measured = self._measured(judgement, name, self._mode.shown(path))
        measured.folder = subject.settings.baseline_dir
        if not self._mode.update:
            file = Path(os.path.relpath(self._item.path, self._config.invocation_params.dir)).as_posix()
            target = f"{file}::{test.partition('::')[2]}"
            measured.record = replace(measured.record, accept=self._mode.update_command(target))
        elif not measured.fails:
            measured.update = plan_update(trial, found, judgement, test, name, project)
        return measured

    def _measured(self, judgement: Judgement, name: str | None, against: str = "") -> Measured:
        line = (self._item.location[1] or 0) + 1
        location = f"{relative_file(self._config, self._item.path)}:{line}"
        record = recast(judgement, Record, nodeid=self._item.nodeid, name=name, against=against, location=location)
        return Measured(record, any(check.kind == "budget" or not self._mode.update for check in record.failures))

    def _add_properties(self, record: Record) -> None:
        """They reach JUnit XML, under xdist too. A rerun replaces those of the try before it."""
        result, prefix = record.result, "nnperf." + f"{record.name}." * (record.name is not None)
        values: dict[str, object] = {metric.name: getattr(result, metric.name) for metric in COUNTS}
        if result.uncounted:
            values["uncounted"] = " ".join(result.uncounted)
        if result.timing:
            values |= {"median_s": result.timing.median_s, "device": result.timing.device}
        values |= {f"{check.metric}_ratio": check.ratio for check in record.checks if check.interval}
        properties = {prefix + key: value for key, value in values.items()}
        kept = [(key, value) for key, value in self._item.user_properties if key not in properties]
        self._item.user_properties[:] = [*kept, *properties.items()]

    def _terminal_writer(self) -> Any:
        plugins = self._config.pluginmanager
        reporter, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
        if reporter is None or hasattr(self._config, "workerinput"):
            return None
        if not (reporter.isatty() if callable(reporter.isatty) else reporter.isatty):
            return None

        def write(text: str) -> None:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal = self._config.get_terminal_writer()._file  # Past the writer, which counts columns.
                terminal.write(text)
                terminal.flush()

        return write
