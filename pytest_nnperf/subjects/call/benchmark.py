"""A call of the `benchmark` fixture. It is repeated as written, even if that leaves the later calls nothing to do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...core.results import Result
from ..runners import Sample
from .invocation import Invocation
from .stopwatch import ProcessStopwatch

_UNLIKE_RATIO, _MIN_FIRST_CALL_S = 30, 1e-3
"""A first call is unlike the later ones if it takes this many times as long, and at least this long."""
_LATER_CALLS_DIFFER = (
    "The first call does work that later ones skip: it compiles, fills a cache or uses up its input. The later calls "
    "are timed, as in pytest-benchmark. To time the first, renew its state in the setup of benchmark.pedantic."
)
_SINGLE_CALL = (
    "benchmark.pedantic asks for a single call, so each round times the first call of a new session. "
    "It has no counts and no profile. To get those, give it a setup or more rounds."
)


def _stand_in(name: str) -> Callable[[], None]:
    """What is counted and profiled in place of a call that may be made only once."""

    def nothing() -> None: ...

    nothing.__qualname__ = name
    return nothing


@dataclass(frozen=True, eq=False)
class BenchmarkCall(Invocation):
    is_as_written = True

    teardown: Callable[..., object] | None = None
    """It gets the arguments of the call that it follows."""
    is_single: bool = False
    first_s: float = 0.0
    has_emptied_input: bool = False
    _pending_teardowns: list[Callable[[], object]] = field(default_factory=list)

    def prepare(self, *, is_recorded: bool = False) -> None:
        self.close()
        self._copies.arguments = (self.setup and self.setup()) or None  # type: ignore[assignment]
        if self.teardown:
            args, kwargs = self._copies.arguments or (self.args, self.kwargs)
            self._pending_teardowns.append(partial(self.teardown, *args, **kwargs))

    def close(self) -> None:
        while self._pending_teardowns:
            self._pending_teardowns.pop()()

    def is_bare(self) -> bool:
        return not (self.setup or self.teardown)

    def _timed(self) -> tuple[Any, Sample]:
        results = list[Any]()
        self.prepare()
        sample = ProcessStopwatch().time(lambda: results.append(self()), 1)
        self.close()
        return results[0], sample

    def make_first_call(self) -> tuple[Any, BenchmarkCall]:
        """The test's own call, whose exceptions the test gets. Returns its result, and the call to measure."""
        filled = [x for x in (*self.args, *self.kwargs.values()) if type(x) in (list, dict, set, deque) and x]
        result, sample = self._timed()
        if self.is_single:
            return result, BenchmarkCall(_stand_in(self.name), (), {}, only_sample=sample)
        args, kwargs = self._copies.arguments or (self.args, self.kwargs)
        has_emptied_input = not (all(filled) or self.setup or self.teardown)
        return result, replace(
            self, args=tuple(args), kwargs=kwargs, first_s=sample.own_s, has_emptied_input=has_emptied_input
        )

    def completed(self, counts: Result, count: Callable[[Invocation], Result]) -> Result:
        if self.only_sample:
            return replace(counts, notes=(*counts.notes, _SINGLE_CALL))
        differs = self.has_emptied_input or (
            self.first_s > _MIN_FIRST_CALL_S and self.first_s > _UNLIKE_RATIO * self._timed()[1].own_s
        )
        return replace(counts, notes=(*counts.notes, _LATER_CALLS_DIFFER)) if differs else counts

    def advice(self, error: BaseException, *, is_in_own_code: bool) -> str:
        return "It is called many times: if a call uses something up, renew that in the setup of benchmark.pedantic."
