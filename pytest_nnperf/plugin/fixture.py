"""What the `nnperf` fixture does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..core.checks import Check, Comparison, Record
from ..core.metrics import COUNTS, METRICS, Rule
from ..core.progress import Progress, ProgressLine
from ..core.results import Result
from ..core.serial import to_plain
from ..core.settings import Settings, Source
from ..gate import update
from ..gate.evidence import Evidence
from ..gate.plan import Situation
from ..gate.proof import NOT_RUN, Proof, prove, prove_call
from ..gate.run import Finding, beside_baseline, check, open_side
from ..references.kinds import NoOldCode, Other, Unwanted
from ..references.recorded import Slot
from ..subjects.base import Side
from ..subjects.loading import Given
from . import markers
from .flags import MODE
from .outcome import STATE, Entry, identify, relative_file


def _is_paired(check: Check) -> bool:
    return check.kind == "baseline" and check.ratio is not None and METRICS[check.metric].rule is Rule.PAIRED


def _update_helps(finding: Finding) -> bool:
    """Where only history is lacking, an update would accept a change that nobody has measured."""
    old = finding.situation.recorded_side
    return not isinstance(old, NoOldCode) or old.update_helps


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
        setup: Callable[[], object] | None = None,
        **settings: Any,
    ) -> Result:
        __tracebackhide__ = True
        state, root = self._item.stash[STATE], self._config.rootpath
        state.claim(name)
        chosen = markers.settings_for(self._item).merged(settings, "nnperf()", Source.CALL)
        if chosen.cache_dir is not None:
            chosen = replace(chosen, cache_dir=str(root / chosen.cache_dir))
        uses_baseline = chosen.baseline and reference is None
        if uses_baseline:
            state.baselines_used.append(name)
        budgets, timed = markers.budgets_for(self._item), self._mode.timed
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(ProgressLine(self._terminal_writer()))
            new = self._open(Given(model, inputs, dims, setup), chosen, name, stack)
            if timed and uses_baseline:
                slot = Slot(root, root / chosen.baseline_dir, identify(self._item), name)
                situation = beside_baseline(new, slot, self._mode.shelf, budgets)
                finding = self._check(situation, new, progress)
                entry = self._baseline_entry(finding, new, slot, progress)
            elif timed and reference is not None:
                old = self._open(Given(reference, inputs, dims, setup, is_old=True), chosen, name, stack)
                finding = self._check(
                    Situation(new.counts, new.subject.settings, Other.of(old, new), budgets), new, progress
                )
                entry = self._entry(finding.comparison, name, old.subject.name)
            else:
                finding = self._check(
                    Situation(new.counts, new.subject.settings, Unwanted(), budgets, timed), new, progress
                )
                entry = self._entry(finding.comparison, name)
        state.entries.append(entry)
        self._add_properties(entry.record)
        return finding.comparison.result

    def _open(self, given: Given, settings: Settings, name: str | None, stack: contextlib.ExitStack) -> Side:
        """A call that is to be timed learns how a worker can make it again."""
        root = self._config.rootpath
        side = stack.enter_context(open_side(given, settings, root))
        if not (self._mode.timed and side.subject.is_call):
            return side
        from .rerun.origin import origin_of

        earlier = (entry.record for entry in self._item.stash[STATE].entries)
        timings = {each.name or "": to_plain(each.comparison.result.timing) for each in earlier}
        origin = origin_of(self._item, name, timings, is_reference=given.is_old)
        return self._mode.shelf.revisions(root).in_working_tree(side, origin)

    def _check(self, situation: Situation, new: Side, progress: Progress) -> Finding:
        may_become_a_page = any(path.suffix.lower() != ".md" for path in self._mode.reports)
        return check(replace(situation, is_updating=self._mode.update, is_reported=may_become_a_page), new, progress)

    def _baseline_entry(self, finding: Finding, new: Side, slot: Slot, progress: Progress) -> Entry:
        entry = self._entry(finding.comparison, slot.name, slot.shown)
        entry.folder = finding.situation.settings.baseline_dir
        if not self._mode.update and _update_helps(finding):
            file = Path(os.path.relpath(self._item.path, self._config.invocation_params.dir)).as_posix()
            command = self._mode.update_command(f"{file}::{slot.test.partition('::')[2]}")
            entry.record = replace(entry.record, accept=command)
        elif self._mode.update and not entry.fails:
            draft, proof = update.draft(finding, slot, new.subject.revisions()), None
            if update.needs_proof(finding, draft):
                proof = self._prove(finding.evidence, new, progress)
            entry.update = update.plan_update(finding, draft, proof)
        return entry

    def _prove(self, evidence: Evidence, new: Side, progress: Progress) -> Proof:
        if new.subject.is_call:
            return prove_call(new, self._config.rootpath, self._mode.shelf, progress)
        return NOT_RUN if evidence.cannot_run else prove(new, evidence.new.profile, self._mode.shelf, progress)

    def _entry(self, comparison: Comparison, name: str | None, against: str = "") -> Entry:
        line = (self._item.location[1] or 0) + 1
        location = f"{relative_file(self._config, self._item.path)}:{line}"
        record = Record(comparison, self._item.nodeid, name, against=against, location=location)
        return Entry(record, any(each.kind == "budget" or not self._mode.update for each in comparison.failures))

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
