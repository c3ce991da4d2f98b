"""The library: `analyze`, `profile` and `compare`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .core.checks import Comparison
from .core.progress import Progress, quiet
from .core.results import Result
from .core.settings import Settings, Source
from .gate.plan import Situation
from .gate.run import check
from .gate.sides import open_side
from .references.kinds import Other, Unwanted
from .subjects.base import Side
from .subjects.loading import Given

Setup = Callable[[], object] | None


@dataclass(frozen=True)
class Request:
    """Everything but the models that the library and the command are given."""

    inputs: Any
    dims: Any
    settings: Settings
    timed: bool
    progress: Progress = quiet
    is_reported: bool = True
    """Whether the result may be shown as a page."""
    setup: Setup = None

    def _open(self, model: Any, *, is_old: bool = False) -> contextlib.AbstractContextManager[Side]:
        return open_side(Given(model, self.inputs, self.dims, self.setup, is_old), self.settings, Path.cwd())

    def measure(self, model: Any) -> Result:
        with self._open(model) as side:
            situation = Situation(
                side.counts, side.subject.settings, Unwanted(), timed=self.timed, is_reported=self.is_reported
            )
            return check(situation, side, self.progress).comparison.result

    def compare(self, old: Any, new: Any) -> Comparison:
        """Either may be a `Result`, which cannot be timed again."""
        with contextlib.ExitStack() as stack:
            new_side = None if isinstance(new, Result) else stack.enter_context(self._open(new))
            old_side = None if isinstance(old, Result) else stack.enter_context(self._open(old, is_old=True))
            reference = (
                Other.of(old_side, new_side) if old_side and new_side else Other(old_side.counts if old_side else old)
            )
            timed = self.timed and bool(old_side and new_side)
            counts, settings = (new_side.counts, new_side.subject.settings) if new_side else (new, self.settings)
            situation = Situation(counts, settings, reference, timed=timed, is_reported=self.is_reported)
            return check(situation, new_side, self.progress).comparison


def analyze(
    model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, setup: Setup = None, **settings: Any
) -> Result:
    """Counts a model. It is run, once, only if shapes, branches or trips depend on values. A call is always run."""
    return Request(
        inputs, dims, Settings().merged(settings, "analyze()", Source.CALL), timed=False, setup=setup
    ).measure(model)


def profile(
    model: Any, inputs: Any = None, *, dims: dict[str, int] | None = None, setup: Setup = None, **settings: Any
) -> Result:
    """Counts a model, times it, and then times each op."""
    return Request(
        inputs, dims, Settings().merged(settings, "profile()", Source.CALL), timed=True, setup=setup
    ).measure(model)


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
    """Checks `new` against `old` as the gate does. Given `timing=False` or a `Result`, it checks counts only."""
    return Request(inputs, dims, Settings().merged(settings, "compare()", Source.CALL), timing, setup=setup).compare(
        old, new
    )
