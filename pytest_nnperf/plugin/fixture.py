"""What the `nnperf` fixture does."""

from __future__ import annotations

import contextlib
from typing import Any

import pytest

from ..core.checks import Check, Comparison, Record
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.progress import ProgressLine
from ..subjects.given import SubjectArguments
from . import markers
from .outcome import STATE
from .surface import Fixture
from .verdicts import FixtureCall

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
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(ProgressLine(self._terminal_writer()))
            entry = FixtureCall(self._item, name, chosen, stack, progress).entry(given, reference)
        state.entries.append(entry)
        self._add_properties(entry.record)
        return entry.record.comparison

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
            values[f"{check.part}.{check.metric}_ratio" if record.comparison.is_sweep else f"{check.metric}_ratio"] = (
                check.ratio
            )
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
