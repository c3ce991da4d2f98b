"""What the `nnperf` fixture does."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import replace
from typing import Any

import pytest

from ..core.checks import Check, Comparison, Record
from ..core.errors import NnperfError
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.progress import ProgressLine
from ..core.settings import Settings
from ..subjects.loading import loaders
from ..subjects.subject_arguments import SubjectArguments
from . import markers
from .fixture_interface import Fixture
from .flags import MODE
from .outcome import MEASURED, STATE, MeasuredCall, MeasuredTest, Measurement, identify

_IF_KNOWN = ("first_token_s", "per_token_s", "tokens_per_s", "requests_per_s", "cpu_s_per_request")


def _is_paired(check: Check) -> bool:
    return check.kind == "baseline" and check.ratio is not None and METRICS[check.metric].rule is Rule.PAIRED


class Gate(Fixture):
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._config = item, item.config

    def _measure(
        self, given: SubjectArguments, name: str | None, reference: Any, settings: dict[str, Any]
    ) -> Comparison:
        __tracebackhide__ = True
        state = self._item.stash[STATE]
        state.claim(name)
        chosen = markers.chosen_in_call(self._item, settings)
        if chosen.baseline and reference is None:
            state.baselines_used.append(name)
        measured = self._config.stash.get(MEASURED, {}).get(identify(self._item), MeasuredTest({}))
        entry, error = measured.calls.get(name, MeasuredCall())
        if error:
            raise NnperfError(error)
        if entry is None:
            entry = self._measure_here(given, name, reference, chosen, measured.problem)
        elif loaders.is_call(given, chosen):
            result = entry.record.comparison.result
            loaders.run_once(given, self._config.rootpath, is_exact=result.host_syncs is not None)
        state.entries.append(entry)
        self._add_properties(entry.record)
        return entry.record.comparison

    def _measure_here(
        self, given: SubjectArguments, name: str | None, reference: Any, settings: Settings, problem: str
    ) -> Measurement:
        """Gates a graph, or counts a call in a run that times nothing. `problem` is why no session got to a call."""
        from ..measure.starts import open_group
        from .fixture_call import FixtureCall

        is_timed, subjects = self._config.stash[MODE].timed, [given]
        earlier = [entry.record.name for entry in self._item.stash[STATE].entries]
        if is_timed and reference is not None:
            subjects.append(replace(given, source=reference, is_old=True))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._config.stash[MODE].within_time_budget())
            progress = stack.enter_context(progress_of(self._config))
            groups = [stack.enter_context(open_group(each, settings, self._config.rootpath)) for each in subjects]
            entry = FixtureCall(self._item, name, settings, earlier, progress).entry(*groups)
        if is_timed and loaders.is_call(given, settings):
            problem = problem or "The test did not ask for the fixture by name, or its baseline is that of a graph."
            note, comparison = f"It was timed in pytest's own process. {problem}", entry.record.comparison
            comparison = replace(comparison, notes=(*comparison.notes, note), warnings=(*comparison.warnings, note))
            entry.record = replace(entry.record, comparison=comparison)
        return entry

    def _add_properties(self, record: Record) -> None:
        """Adds the figures to JUnit XML, under xdist too. A rerun replaces those of the try before it."""
        result, prefix = record.comparison.result, "nnperf." if record.name is None else f"nnperf.{record.name}."
        values: dict[str, object] = {each.name: each.of(result) for each in COUNTS if each.of(result) is not None}
        if result.uncounted:
            values["uncounted"] = " ".join(result.uncounted)
        if result.peak_rss_bytes is not None:
            values["peak_rss_bytes"] = result.peak_rss_bytes
        if result.timing:
            values |= {"median_s": result.timing.median_s, "device": result.timing.device}
        values |= {name: value for name in _IF_KNOWN if (value := getattr(result, name)) is not None}
        for check in filter(_is_paired, record.comparison.checks):
            part = f"{check.part}." if record.comparison.is_sweep else ""
            values[f"{part}{check.metric}_ratio"] = check.ratio
        properties = {prefix + key: value for key, value in values.items()}
        kept = [(key, value) for key, value in self._item.user_properties if key not in properties]
        self._item.user_properties[:] = [*kept, *properties.items()]


def progress_of(config: pytest.Config) -> ProgressLine:
    """An xdist worker has no terminal, but its standard error reaches the user."""
    plugins, is_worker = config.pluginmanager, hasattr(config, "workerinput")
    reporter, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
    if reporter is None:
        return ProgressLine(None)

    def write(text: str) -> None:
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            terminal = sys.stderr if is_worker else config.get_terminal_writer()._file  # The writer counts columns.
            terminal.write(text)
            terminal.flush()

    is_terminal = not is_worker and (reporter.isatty() if callable(reporter.isatty) else reporter.isatty)
    return ProgressLine(write, is_log=not is_terminal)
