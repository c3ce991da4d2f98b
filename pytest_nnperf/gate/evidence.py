"""What was measured, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..core.results import Result
from ..measure.closeness import OutputPair
from ..measure.paired import Replay
from ..measure.starts import Starts
from ..measure.timing import Samples
from ..subjects.base import Leak
from ..subjects.runners import Output


@dataclass(frozen=True)
class Errors:
    """How the two sides' values differ."""

    outputs: Sequence[OutputPair]
    by_op: Mapping[int, float] = field(default_factory=dict)
    """If the outputs are too far apart: the relative error at each aligned op, by its position on the new side."""
    reweighted: frozenset[int] = frozenset()
    """The new ops whose stored values are not those of the old op in their place."""


@dataclass(frozen=True)
class Evidence:
    new: Result
    """The new side's counts, with its times if it was timed."""
    old: Result | None = None
    replay: Replay | None = None
    undisturbed_s: float | None = None
    """The new side's time as a baseline stores it."""
    attempts: Sequence[Samples] = ()
    """Each time that the new side was timed by itself for its budgets."""
    starts: Sequence[Starts] = ()
    leaks: Sequence[Leak | None] = ()
    """The old and the new side's, if a short look at the new side found that it keeps memory."""
    compile_times: Sequence[Sequence[float]] = ()
    """The old and the new side's, for each try."""
    outputs: Sequence[Output] | None = None
    errors: Errors | None = None
    cannot_run: str | None = None
    """Why nothing was timed, where the plan allowed that."""
