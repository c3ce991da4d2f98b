"""Counting and profiling the ONNX graphs that a call runs, in the same way as any other graph."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from ...core import clocks
from ...core.errors import NnperfError
from ...core.results import Result
from ...core.settings import Settings
from ..base import Side
from ..frameworks.onnx_sessions import GraphRun, model_key
from ..onnx.model.inputs import resolve
from ..onnx.runtime import session
from ..onnx.subject import OnnxSubject, load_onnx
from ..runners import PROFILER_WARMUP_RUNS, Recipe, Runner

_MIN_RUNS, _MAX_RUNS, _PROFILE_S = 3, 20, 0.3


class _LocalHost:
    """Opens runners in this process. The call has already run these graphs here, so a worker would protect nothing."""

    def open(self, recipe: Recipe) -> Runner:
        runner: Any = session.open_runner(**recipe.arguments)
        return runner  # type: ignore[no-any-return]


class SessionGraphs:
    """A call's graphs. Each is read once, and counted once for each set of shapes, or of values if those matter."""

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings = Settings(
            conv_transpose=settings.conv_transpose, custom_op_libraries=settings.custom_op_libraries
        )
        self._root = root
        self.subjects: dict[Hashable, OnnxSubject] = {}
        self._sides: dict[Hashable, Side | str] = {}
        self._profiles: dict[Hashable, Result | None] = {}

    def count(self, run: GraphRun) -> Result | str:
        """The counts of one run of a graph, or the reason why it cannot be counted."""
        side = self._cached_side(run.key, run)
        if isinstance(side, Side) and side.counts.depends_on_values and run.values is not None:
            side = self._cached_side((run.key, run.values), run)
        return side if isinstance(side, str) else side.counts

    def _cached_side(self, key: Hashable, run: GraphRun) -> Side | str:
        if key not in self._sides:
            try:
                self._sides[key] = self._side(run)
            except NnperfError as error:
                self._sides[key] = str(error).splitlines()[0]
        return self._sides[key]

    def _side(self, run: GraphRun) -> Side:
        model = model_key(run.session)
        if run.inputs is None and not all(
            type(size) is int for each in run.session.get_inputs() for size in each.shape
        ):
            raise NnperfError("Its inputs were bound before the call, so their shapes are unknown. Bind them in it.")
        if model not in self.subjects:
            self.subjects[model], _ = load_onnx(run.session, [run.inputs], self._settings, self._root)
        subject = self.subjects[model]
        case = resolve(subject.model, run.inputs, None, self._root)
        return Side(subject, case, subject.count(case, lambda program: contextlib.nullcontext(_LocalHost())))

    def profile(self, run: GraphRun) -> Result | None:
        """Profiles the graph in a new session, since the user's has no profiler. Returns None if that fails."""
        side = self._sides[run.key]
        if run.key not in self._profiles:
            self._profiles[run.key] = None
            with contextlib.suppress(Exception):  # The runtime's exceptions share no base class.
                self._profiles[run.key] = None if isinstance(side, str) else _profiled(side)
        return self._profiles[run.key]

    def close(self) -> None:
        for subject in self.subjects.values():
            subject.close()


def _profiled(side: Side) -> Result:
    with contextlib.closing(side.subject.open(side.case, _LocalHost(), profiling=True)) as runner:
        runner.run(PROFILER_WARMUP_RUNS + _MIN_RUNS, with_copies=True)
        deadline = clocks.wall_s() + _PROFILE_S
        for _ in range(_MAX_RUNS - _MIN_RUNS):
            if clocks.wall_s() < deadline:
                runner.run(1, with_copies=True)
        return side.subject.with_op_times(side.counts, Path(runner.profile()))
