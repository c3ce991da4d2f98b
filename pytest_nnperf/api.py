"""The library: `analyze`, `profile`, `compare`, `sweep`, `generate` and `serve`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .core.checks import Comparison, Sweep
from .core.errors import NnperfError, NnperfWarning
from .core.progress import Progress, quiet
from .core.results import Result
from .core.settings import Settings, SettingSource
from .gate.plan import Situation
from .gate.run import check, check_group
from .measure.starts import open_group
from .references.reference import Reference
from .references.reproduction import Reproduction
from .subjects.base import SubjectGroup
from .subjects.runners import Interpreter
from .subjects.subject_arguments import Lengths, Load, SubjectArguments

Setup = Callable[[], object] | None
_OF_BASELINES = ("baseline_dir", "machine", "twin", "against")
_OF_COMPARISONS = ("parity", "fail_on", "allow_unmeasured", "baseline_python")


@dataclass(frozen=True)
class Request:
    """What the library and the command are given."""

    given: SubjectArguments
    settings: Settings
    timed: bool
    progress: Progress = quiet
    is_reported: bool = True
    """Whether the result may be shown as a page."""
    root: Path = field(default_factory=Path.cwd)

    def _open(self, model: Any, *, is_old: bool = False) -> contextlib.AbstractContextManager[SubjectGroup]:
        return open_group(replace(self.given, source=model, is_old=is_old), self.settings, self.root)

    def _check(self, new: SubjectGroup, references: Sequence[Reference] | None, *, timed: bool) -> Comparison:
        comparison = check_group(new, references, self.progress, timed=timed, is_reported=self.is_reported).comparison
        for note in comparison.warnings:
            warnings.warn(note, NnperfWarning, stacklevel=4)
        return comparison

    def measure(self, *, must_be_timed: bool = False) -> Comparison:
        with self._open(self.given.source) as group:
            if must_be_timed and (why := group.main.subject.untimeable):
                raise NnperfError(f"{group.main.subject.name} can be counted and not timed: {why.reason}. Use analyze.")
            return self._check(group, None, timed=self.timed)

    def compare(self, old: Any) -> Comparison:
        """Checks the subject against `old`. Either may be a `Result`, which cannot be timed again."""
        new = self.given.source
        with contextlib.ExitStack() as stack:
            group = None if isinstance(new, Result) else stack.enter_context(self._open(new))
            olds = None if isinstance(old, Result) else stack.enter_context(self._open(old, is_old=True))
            if group and olds:
                in_old_python = Reproduction(Interpreter(self.settings.baseline_python if self.timed else None))
                return self._check(group, Reference.of_sides(olds, group, in_old_python.applied_to), timed=self.timed)
            reference = Reference(olds.main.counts if olds else old)
            if group:
                return self._check(group, [reference], timed=False)
            return check(Situation(new, self.settings, reference, timed=False), None).comparison


def ignored_settings(settings: Settings, *, compares: bool) -> Iterator[str]:
    """Each setting that was given for this subject and can have no effect, with the reason."""
    for name in settings.given_in_call():
        if name in _OF_BASELINES:
            yield f"{name}, which is for baselines. Give it to the nnperf fixture."
        elif name in _OF_COMPARISONS and not compares:
            yield f"{name}, which is for comparing two models."


def _request(given: SubjectArguments, settings: dict[str, Any], function: str, *, timed: bool) -> Request:
    merged = Settings().merged(settings, f"{function}()", SettingSource.CALL)
    for reason in ignored_settings(merged, compares=function == "compare"):
        warnings.warn(f"{function}() ignores {reason}", NnperfWarning, stacklevel=3)
    return Request(given, merged, timed)


def analyze(
    model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, setup: Setup = None, **settings: Any
) -> Result:
    """Counts the FLOPs, parameters and memory of a model or a callable, and times nothing.

    A callable is run. An ONNX model is run only if its shapes, branches or loops depend on values.

    Example: `analyze("models/encoder.onnx", dims={"batch": 1, "sequence": 16}).flops`
    """
    return _request(SubjectArguments(model, inputs, dims, setup), settings, "analyze", timed=False).measure().result


def profile(
    model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, setup: Setup = None, **settings: Any
) -> Result:
    """Counts a model or a callable, times it, and then times each of its ops.

    Example: `print(profile("models/encoder.onnx", dims={"batch": 1, "sequence": 16}).view("op"))`
    """
    request = _request(SubjectArguments(model, inputs, dims, setup), settings, "profile", timed=True)
    return request.measure(must_be_timed=True).result


def compare(
    old: Any,
    new: Any,
    inputs: Any = None,
    *,
    dims: dict[str, int] | None = None,
    timing: bool = True,
    setup: Setup = None,
    **settings: Any,
) -> Comparison:
    """Checks `new` against `old` as the fixture does. Given `timing=False` or a `Result`, it checks counts only.

    Example: `print(compare("models/encoder_v1.onnx", "models/encoder.onnx", dims={"batch": 1, "sequence": 16}))`
    """
    return _request(SubjectArguments(new, inputs, dims, setup), settings, "compare", timed=timing).compare(old)


def sweep(
    model: Any,
    inputs: Any = None,
    *,
    dims: Mapping[str, Any] | None = None,
    timing: bool = True,
    setup: Setup = None,
    **settings: Any,
) -> Sweep:
    """Counts and times each combination of the sizes listed in `dims`. `inputs` may be a function of those sizes.

    Example: `sweep("models/encoder.onnx", dims={"batch": 1, "sequence": [16, 64]}).growth`
    """
    given = SubjectArguments.sweep(model, inputs, dims, setup)
    return Sweep(_request(given, settings, "sweep", timed=timing).measure())


def generate(
    model: Any,
    inputs: Any = None,
    *,
    prompt_tokens: int = Lengths.prompt_tokens,
    new_tokens: int = Lengths.new_tokens,
    batch: int = Lengths.batch,
    dims: dict[str, int] | None = None,
    timing: bool = True,
    **settings: Any,
) -> Result:
    """Counts and times a language model's greedy generation.

    The prompt is generated. `inputs` and `dims` are only for other inputs, such as an image or audio.

    Example: `generate("models/smollm2", prompt_tokens=32, new_tokens=8).tokens_per_s`
    """
    given = SubjectArguments(model, inputs, dims, lengths=Lengths(prompt_tokens, new_tokens, batch))
    return _request(given, settings, "generate", timed=timing).measure().result


def serve(
    model: Any,
    requests: Iterable[Any],
    *,
    clients: int = 4,
    rate: float | str | None = None,
    expected_statuses: Iterable[int] = (),
    **settings: Any,
) -> Result:
    """Measures a model or a function while several clients send it `requests`. With `rate`, so many arrive in a second.

    Each request is an `inputs` or, for a graph, a `dims`. A response with an HTTP status of 400 or more is an error,
    unless that status is in `expected_statuses`.

    Example: `serve("models/encoder.onnx", [{"batch": 1, "sequence": n} for n in (16, 64)], clients=4).requests_per_s`
    """
    given = SubjectArguments(model, load=Load.of(requests, clients, rate, expected_statuses))
    comparison = _request(given, settings, "serve", timed=True).measure(must_be_timed=True)
    findings = (check.note for check in comparison.checks if check.note)
    return replace(comparison.result, notes=(*comparison.result.notes, *findings))
