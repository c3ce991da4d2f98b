"""The `benchmark` fixture, with the interface that pytest-benchmark and pytest-codspeed document."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from ...core.checks import Comparison
from ...core.errors import NnperfError
from ...subjects.subject_arguments import SubjectArguments
from ..fixture_interface import Fixture
from ..outcome import STATE
from .results_file import Stats


class Benchmark:
    def __init__(self, item: pytest.Item, gate: Fixture, group: str | None, enabled: bool) -> None:
        self._item, self._gate, self._was_used = item, gate, False
        self._comparison: Comparison | None = None
        self.name, self.fullname, self.group, self.extra_info = item.name, item.nodeid, group, dict[str, Any]()
        self.enabled, self.disabled = enabled, not enabled
        callspec: Any = getattr(item, "callspec", None)
        self.param: str | None = callspec and callspec.id
        self.params: dict[str, Any] | None = callspec and callspec.params

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gates `function(*args, **kwargs)`, and returns its result."""
        __tracebackhide__ = True
        return self._run(function, args, kwargs)

    def pedantic(
        self,
        target: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., object] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        """Gates a call with an untimed `setup`, which may return its `(args, kwargs)`, and an untimed `teardown`.

        The gate chooses the number of calls, unless a single one with no `setup` is asked for.
        """
        __tracebackhide__ = True
        is_single = (setup, rounds, warmup_rounds, iterations) == (None, 1, 0, 1)
        return self._run(target, tuple(args), kwargs or {}, setup=setup, teardown=teardown, is_single=is_single)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], **more: Any) -> Any:
        __tracebackhide__ = True
        from ...subjects.call.benchmark import BenchmarkCall

        if self._was_used:
            raise NnperfError("The benchmark fixture can be used only once in a test. Parametrize the test instead.")
        self._was_used = True
        result, call = BenchmarkCall(function, args, kwargs, **more).make_first_call()
        if self.enabled:
            name = "benchmark" if "nnperf" in self._item._fixtureinfo.argnames else None  # type: ignore[attr-defined]
            self._comparison = self._gate._measure(SubjectArguments(call, is_benchmark=True), name, None, {})
        return result

    @property
    def stats(self) -> Stats | None:
        """The wall times of the new side. None if it has not been timed."""
        timing = self._comparison and self._comparison.result.timing
        return Stats(timing) if timing else None

    def note_group(self) -> None:
        """Gives the group to the test's entries in the report. A test may set it after its call."""
        for entry in self._item.stash[STATE].entries:
            entry.record = replace(entry.record, group=str(self.group or ""))
