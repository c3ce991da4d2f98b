"""The library: `analyze`, `profile` and `compare`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .core.checks import Judgement
from .core.results import Measurement
from .core.serial import recast
from .core.settings import Settings
from .gate import counts
from .gate.judge import conclude, judge_reference
from .gate.trial import Trial, prepare
from .measure.machine import with_roofline
from .measure.timing import Progress, quiet
from .report.options import parse_options
from .report.render import render_model


def _view(judgement: Judgement, kind: str, format: str, options: dict[str, Any]) -> str:
    if format == "html":
        judgement = replace(judgement, result=with_roofline(judgement.result))
    return render_model(judgement, kind, format, parse_options(options))


@dataclass(frozen=True, repr=False)
class Result(Measurement):
    """The counts of one model, and its times if it was run. Totals leave out the ops in `uncounted`."""

    def view(self, kind: str = "summary", *, format: str = "text", **options: Any) -> str:
        """One of the views op, scope, code, graph and summary, as text, markdown, csv, json, html or trace."""
        return _view(Judgement(self), kind, format, options)


@dataclass(frozen=True)
class Comparison(Judgement):
    """The checks of a new model against an old one, and the ops that changed, largest cause first."""

    @property
    def old(self) -> Result:
        assert self.reference
        return as_result(self.reference)

    @property
    def new(self) -> Result:
        return as_result(self.result)

    def view(self, kind: str = "diff", *, format: str = "text", **options: Any) -> str:
        """The checks and the changed ops, or any view of `Result` with the change beside each figure."""
        return _view(self, kind, format, options)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"passed": self.passed}

    def __str__(self) -> str:
        return self.view()


def as_result(measurement: Measurement) -> Result:
    return recast(measurement, Result)


def measure(model: Any, inputs: Any, dims: Any, settings: Settings, timed: bool, progress: Progress = quiet) -> Result:
    subject = prepare(model, inputs, dims, settings, Path.cwd())
    if not timed:
        return as_result(subject.counts)
    with Trial(subject, progress) as trial:
        return as_result(trial.results()[0])


def contrast(
    old: Any, new: Any, inputs: Any, dims: Any, settings: Settings, timed: bool, progress: Progress = quiet
) -> Comparison:
    if isinstance(old, Measurement) or isinstance(new, Measurement):
        before, after = (
            side if isinstance(side, Measurement) else measure(side, inputs, dims, settings, False)
            for side in (old, new)
        )
        return recast(conclude(before, after, counts.against_baseline(before, after, settings), settings), Comparison)
    subject = prepare(new, inputs, dims, settings, Path.cwd())
    reference = prepare(old, inputs, dims, settings, Path.cwd(), is_old=True)
    if not timed:
        return recast(judge_reference(subject, reference, {}, None), Comparison)
    with Trial(subject, progress) as trial:
        return recast(judge_reference(subject, reference, {}, trial), Comparison)


def analyze(model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, **settings: Any) -> Result:
    """Counts a model. It is run, once, only if shapes, branches or trips depend on values."""
    return measure(model, inputs, dims, Settings().merged(settings, "analyze()"), timed=False)


def profile(model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, **settings: Any) -> Result:
    """Counts a model, times it, and then times each op."""
    return measure(model, inputs, dims, Settings().merged(settings, "profile()"), timed=True)


def compare(
    old: Any, new: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, timing: bool = True, **settings: Any
) -> Comparison:
    """Checks `new` against `old` as the gate does. Given `timing=False` or a `Result`, it checks counts only."""
    return contrast(old, new, inputs, dims, Settings().merged(settings, "compare()"), timing)
