"""The fixture's entry points. pytest's own process and a call's worker each implement `_measure`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.checks import Comparison, Sweep
from ..core.results import Result
from ..subjects.given import Lengths, Load, SubjectArguments


class Fixture:
    def __repr__(self) -> str:
        return "<nnperf fixture>"

    def _measure(
        self, given: SubjectArguments, name: str | None, reference: Any, settings: dict[str, Any]
    ) -> Comparison:
        raise NotImplementedError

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
        return self._measure(SubjectArguments(model, inputs, dims, setup), name, reference, settings).result

    def sweep(
        self,
        model: Any,
        inputs: Any = None,
        *,
        dims: Mapping[str, Any] | None = None,
        name: str | None = None,
        reference: Any = None,
        setup: Callable[[], object] | None = None,
        **settings: Any,
    ) -> Sweep:
        """Measures each combination of the sizes listed in `dims`. `inputs` may be a function of the dims."""
        __tracebackhide__ = True
        return Sweep(self._measure(SubjectArguments.sweep(model, inputs, dims, setup), name, reference, settings))

    def generate(
        self,
        model: Any,
        inputs: Any = None,
        *,
        prompt_tokens: int = Lengths.prompt_tokens,
        new_tokens: int = Lengths.new_tokens,
        batch: int = Lengths.batch,
        dims: dict[str, int] | None = None,
        name: str | None = None,
        reference: Any = None,
        **settings: Any,
    ) -> Result:
        """Measures greedy generation. `inputs` and `dims` are only for inputs that are not derived from the tokens."""
        __tracebackhide__ = True
        given = SubjectArguments(model, inputs, dims, lengths=Lengths(prompt_tokens, new_tokens, batch))
        return self._measure(given, name, reference, settings).result

    def serve(
        self,
        model: Any,
        requests: Iterable[Any],
        *,
        clients: int = 4,
        rate: float | str | None = None,
        name: str | None = None,
        reference: Any = None,
        **settings: Any,
    ) -> Result:
        """Gates throughput, p99 latency and CPU time per request, with several clients sending `requests` at once.

        Example: `nnperf.serve(embed, [(text,) for text in texts], clients=4)`
        """
        __tracebackhide__ = True
        given = SubjectArguments(model, load=Load.of(requests, clients, rate))
        return self._measure(given, name, reference, settings).result
