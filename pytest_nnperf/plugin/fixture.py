"""What the `nnperf` fixture does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import pytest

from ..core.checks import Check, Record
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.progress import ProgressLine
from ..core.results import Result
from ..subjects.loading import Given
from . import markers
from .outcome import STATE
from .verdicts import Verdicts


def _is_paired(check: Check) -> bool:
    return check.kind == "baseline" and check.ratio is not None and METRICS[check.metric].rule is Rule.PAIRED


class Gate:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._config = item, item.config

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
        setup: Callable[[], object] | None = None,
        **settings: Any,
    ) -> Result:
        __tracebackhide__ = True
        state = self._item.stash[STATE]
        state.claim(name)
        chosen = markers.chosen_in_call(self._item, settings)
        if chosen.baseline and reference is None:
            state.baselines_used.append(name)
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(ProgressLine(self._terminal_writer()))
            entry = Verdicts(self._item, name, chosen, stack, progress).entry(
                Given(model, inputs, dims, setup), reference
            )
        state.entries.append(entry)
        self._add_properties(entry.record)
        return entry.record.comparison.result

    def _add_properties(self, record: Record) -> None:
        """They reach JUnit XML, under xdist too. A rerun replaces those of the try before it."""
        result, prefix = record.comparison.result, "nnperf." if record.name is None else f"nnperf.{record.name}."
        values: dict[str, object] = {each.name: each.of(result) for each in COUNTS if each.of(result) is not None}
        if result.uncounted:
            values["uncounted"] = " ".join(result.uncounted)
        if result.peak_rss_bytes is not None:
            values["peak_rss_bytes"] = result.peak_rss_bytes
        if result.timing:
            values |= {"median_s": result.timing.median_s, "device": result.timing.device}
        values |= {f"{each.metric}_ratio": each.ratio for each in record.comparison.checks if _is_paired(each)}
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
